"""The interface of a folder that a sink writes to, and its implementation on a local disk.

A file is staged and then renamed, so no reader sees a part of one. A key with several files is exchanged as
one folder where the system can do that.
"""

import errno
import fcntl
import os
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple, Protocol

from barca.planner.declarations.discovery import DATASET_MARKER
from barca.planner.hashing import file_digest
from barca.store.sinks.rendering import Staged
from barca.system.files import StagedFile

LOCK = ".barca_sink.lock"
"""The lock in a dataset's folder while it is being changed. Readers skip a name that starts with a dot."""
Pause = Callable[[], None]
"""Waits a moment for another writer, and raises if the run has been cancelled."""
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Written(NamedTuple):
    """A file that Barca has written to a sink."""

    name: str
    signature: str  # changes whenever the file does
    digest: str


class Destination(Protocol):
    """A local folder or a folder in a bucket. Names are relative to it."""

    def signatures(self, names: list[str]) -> list[str]:
        """Return the signature of each file, or "" for one that is missing."""

    def publish(self, stem: str, staged: list[Staged], old: Collection[Written]) -> list[Written]:
        """Put a key's files in place of its `old` ones."""

    def remove(self, files: Collection[Written]) -> None:
        """Delete those of the files that are still as Barca wrote them."""

    def is_unchanged(self, file: Written) -> bool:
        """Return whether a file is still as Barca wrote it."""

    def dataset_files(self) -> dict[str, str]:
        """Return signatures by name, of at least the files in this folder and in its Hive partitions."""

    def locked(self, holder: str, pause: Pause) -> AbstractContextManager[None]:
        """Keep out every other writer of this folder, on whatever machine."""

    def read(self, name: str) -> bytes: ...

    def has_files(self) -> bool:
        """Return whether the folder has any file that is not hidden."""


def without(files: Collection[Written], names: list[str]) -> list[Written]:
    kept = set(names)
    return [file for file in files if file.name not in kept]


@contextmanager
def locked_path(path: str, pause: Pause) -> Iterator[None]:
    """Lock the file at this path, which is created if need be. Its holder may delete it."""
    while True:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                taken = os.path.samestat(os.stat(path), os.fstat(file.fileno()))
            except (BlockingIOError, FileNotFoundError):
                taken = False
            if taken:
                yield
                return
        pause()


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = path

    def signatures(self, names: list[str]) -> list[str]:
        start, found = self._path + "/", []
        for name in names:
            try:
                status = os.stat(start + name)
                found.append(f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}")
            except OSError:
                found.append("")
        return found

    def publish(self, stem: str, staged: list[Staged], old: Collection[Written]) -> list[Written]:
        names = [stem + ending for ending, _, _ in staged]
        gone = without(old, names)
        if len(names) + len(gone) > 1 and (written := self._exchange(stem, staged, old)):
            return written
        written = [
            Written(name, _move(path, f"{self._path}/{name}"), content)
            for name, (_, path, content) in zip(names, staged, strict=True)
        ]
        for file in gone:
            _unlink(self._path, file.name)
        return written

    def remove(self, files: Collection[Written]) -> None:
        for file in files:
            if self.is_unchanged(file):
                _unlink(self._path, file.name)

    def read(self, name: str) -> bytes:
        with open(f"{self._path}/{name}", "rb") as file:
            return file.read()

    def has_files(self) -> bool:
        return any(not name.startswith(".") and "/." not in name for name in _files_in(self._path))

    def dataset_files(self) -> dict[str, str]:
        names, folders = [], [""]
        for folder in folders:
            with suppress(FileNotFoundError, NotADirectoryError):
                for name in os.listdir(f"{self._path}/{folder}"):
                    if "=" in name:
                        folders.append(f"{folder}{name}/")
                    else:
                        names.append(folder + name)
        return dict(zip(names, self.signatures(names), strict=True))

    @contextmanager
    def locked(self, holder: str, pause: Pause) -> Iterator[None]:
        with locked_path(path := f"{self._path}/{LOCK}", pause):
            try:
                yield
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(path)

    def is_unchanged(self, file: Written) -> bool:
        """Compare the content too, since `touch` or a copy of the project changes only the signature."""
        path = f"{self._path}/{file.name}"
        if os.path.islink(path) or not os.path.isfile(path):
            return False
        return self.signatures([file.name]) == [file.signature] or file_digest(path) == file.digest

    def _exchange(self, stem: str, staged: list[Staged], old: Collection[Written]) -> list[Written]:
        """Replace a key's folder as a whole and return its files. Return nothing if that cannot be done."""
        folder = os.path.realpath(f"{self._path}/{stem}")
        ours = {DATASET_MARKER, LOCK, *(file.name for file in old)}
        if not staged or not ours.issuperset(stem + name for name in _files_in(folder)):
            return []
        new = staged[0][1] + ".folder"
        os.makedirs(os.path.dirname(folder), exist_ok=True)
        try:
            for ending, path, _ in staged:
                os.makedirs(os.path.dirname(f"{new}/{ending}"), exist_ok=True)
                os.link(path, f"{new}/{ending}")
            if not stem:
                shutil.copy2(f"{folder}/{DATASET_MARKER}", new)
                os.link(f"{folder}/{LOCK}", f"{new}/{LOCK}")  # the same file, so it stays locked
            if os.path.exists(folder):
                shutil.copymode(folder, new)
                _swap(new, folder)
            else:
                os.rename(new, folder)
        except OSError:  # another filesystem, or one that cannot do this
            return []
        for _, path, _ in staged:
            _set_precise_time(path)
            os.unlink(path)
        names = [stem + ending for ending, _, _ in staged]
        return list(map(Written, names, self.signatures(names), [content for _, _, content in staged]))


def _move(staged: str, path: str) -> str:
    """Move a file into place and return its signature. A link at `path` stays, as do a file's permissions."""
    with suppress(FileNotFoundError):
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            path = os.path.realpath(path)
            mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            raise OSError(
                errno.EEXIST, f"{path} is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}"
            )
        os.chmod(staged, stat.S_IMODE(mode))
    modified = _set_precise_time(staged)
    try:
        _rename(staged, path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        _rename(staged, path)
    status = os.stat(path)
    # A later time is that of another writer. An earlier one is this one, on a coarser clock.
    return f"{status.st_size}:{min(modified, status.st_mtime_ns)}:{status.st_ctime_ns}"


def _set_precise_time(path: str) -> int:
    """Set a file's time precisely. By the kernel's coarse clock, a change just after it could go unseen."""
    now = time.time_ns()
    os.utime(path, ns=(now, now))
    return now


def _rename(staged: str, path: str) -> None:
    try:
        os.replace(staged, path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with StagedFile(path) as beside:
            shutil.copy2(staged, beside.path)
            beside.commit()
        os.unlink(staged)


def _swap(one: str, other: str) -> None:
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if not rename or rename(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE):
        raise OSError("folders cannot be exchanged here")


def _unlink(root: str, name: str) -> None:
    """Delete a file, and the folders that this leaves empty."""
    with suppress(FileNotFoundError):
        os.unlink(f"{root}/{name}")
    with suppress(OSError):
        while name := os.path.dirname(name):
            os.rmdir(f"{root}/{name}")


def _files_in(folder: str) -> Iterator[str]:
    """Yield the names of all files below a folder. A link to a folder counts as a file."""

    def unreadable(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError) and os.path.basename(error.filename) != "lost+found":
            raise error

    for parent, folders, files in os.walk(folder, onerror=unreadable):
        start = f"{parent}/"[len(folder) + 1 :]
        yield from (start + name for name in files)
        yield from (start + name for name in folders if os.path.islink(f"{parent}/{name}"))
