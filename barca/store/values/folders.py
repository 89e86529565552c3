"""Results that consist of files: a value that holds paths into a step's own folders.

Such a result is one uncompressed tar, so it is verified, uploaded and evicted like any other artifact. Its
first member is the pickled value, in which each of those paths is the name of a member. Every reader unpacks
a copy of its own. Times and owners are left out, so the same files always give the same bytes.
"""

import io
import os
import pickle
import shutil
import stat
import tarfile
from collections import deque
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from hashlib import file_digest, sha256
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from barca.store.values import pickles
from barca.store.values.fault import ValueFault
from barca.store.values.packing import Packed

_VALUE = "value.pkl"
_MODIFIED = 946_684_800
"""The year 2000, since `tar` warns of a time of 0."""
_BLOCK, _BLOCKS_AHEAD = 1 << 20, 16
_LISTED = 20
_Member = tuple[str, str, os.stat_result]
"""A name in the tar, the path of the file or folder, and its status."""


class PackedFiles(Packed):
    """A value with paths in any of the folders `roots`, which must stay as they are until it is written."""

    __slots__ = ("_members", "_removable", "value")

    def __init__(self, value: Any, roots: Container[str], removable: str = "") -> None:
        """Writing may remove the files whose paths start with `removable`."""
        paths = _Paths(roots)
        self.value = Packed("pickle", pickles.encode(value, paths.reference))
        links = [path for path in paths.found.values() if os.path.realpath(path) != path]
        found = [member for name, path in paths.found.items() for member in _walk(name, path, (), links)]
        self._removable = "" if links else removable  # a link may lead anywhere, also to another member
        self._members = sorted({member[0]: member for member in found}.values(), key=lambda each: each[0])
        files = [member for member in self._members if stat.S_ISREG(member[2].st_mode)]
        shape = {
            "type": "files",
            "files": len(files),
            "bytes": sum(status.st_size for _, _, status in files),
            "names": [_printable(name.partition("/")[2]) for name, _, _ in files[:_LISTED]],
        }
        if isinstance(value, str | PurePath):  # the one file or folder that it is
            shape["path"] = _printable(min(paths.found, default=""))
        super().__init__("files", None, shape, portable=False)

    @property
    def nbytes(self) -> int:
        return int(self.shape()["bytes"])

    def has_text(self, text: str, at_the_end: bool = False) -> bool:
        return self.value.has_text(text, at_the_end)

    def has_path(self, path: str) -> bool:
        return self.value.has_path(path)

    def write(self, path: str) -> str:
        """Write the tar and return its digest. This thread digests while another one writes.

        Removing each file once it is in the tar hands its memory on to the next, which halves the time.
        """
        content, data = sha256(), self.value.data or b""
        pieces, done, size = [_header(_VALUE, stat.S_IFREG, len(data)), data, bytes(-len(data) % 512)], [], 0
        with open(path, "wb") as tar, ThreadPoolExecutor(1) as writer:
            writing: deque[Future[None]] = deque()
            for member in self._members:
                name, source, status = member
                is_file = stat.S_ISREG(status.st_mode)
                pieces.append(_header(name, status.st_mode, length := status.st_size * is_file))
                if 0 < length < _BLOCK:
                    pieces.append(_read(member))
                if is_file and self._removable and source.startswith(self._removable):
                    done.append(source)
                if (size := size + length + 512) >= _BLOCK:
                    content.update(block := b"".join(pieces))
                    if length < _BLOCK:
                        writing.append(writer.submit(_append, tar, block, None, done))
                    else:
                        with open(source, "rb", buffering=0) as file:  # before the writer can remove it
                            writing.append(writer.submit(_append, tar, block, member, done))
                            file_digest(file, lambda: content)
                            _check(member, file.fileno())
                    pieces, done, size = [], [], 0
                    if len(writing) > _BLOCKS_AHEAD:
                        writing.popleft().result()
                pieces.append(bytes(-length % 512))
            content.update(block := b"".join([*pieces, bytes(1024)]))
            for each in (*writing, writer.submit(_append, tar, block, None, done)):
                each.result()
        return content.hexdigest()


def _read(member: _Member) -> bytes:
    descriptor = os.open(member[1], os.O_RDONLY)
    try:
        data = os.read(descriptor, member[2].st_size + 1)
        if len(data) != member[2].st_size:
            raise _changed(member)
        return data
    finally:
        os.close(descriptor)


def _append(tar: BinaryIO, block: bytes, large: _Member | None, done: list[str]) -> None:
    """Write a block and then a large file, and remove the files that are done."""
    tar.write(block)
    if large:
        with open(large[1], "rb", buffering=0) as file:
            shutil.copyfileobj(file, tar, 1 << 18)
            _check(large, file.fileno())
    for path in done:
        with suppress(OSError):
            os.unlink(path)


def _check(member: _Member, descriptor: int) -> None:
    then, now = member[2], os.fstat(descriptor)
    if (then.st_ino, then.st_size, then.st_mtime_ns) != (now.st_ino, now.st_size, now.st_mtime_ns):
        raise _changed(member)


def _changed(member: _Member) -> ValueFault:
    return ValueFault(f"{_shown(member[0])} changed after the step returned. Finish writing it first.")


class _Paths:
    """Finds the paths in a value while it is pickled, and gives each the name of a member."""

    def __init__(self, roots: Container[str]) -> None:
        self._roots = roots
        self._names: dict[str, str] = {}  # of the roots that are in use
        self.found: dict[str, str] = {}

    def reference(self, value: Any) -> tuple[str, bool] | None:
        """Return the member that a path stands for and whether it is a string, or None for other values."""
        if not isinstance(value, str | PurePath) or ".barca/" not in (text := str(value)):
            return None
        path = root = os.path.abspath(text)
        while root not in self._roots:
            if root == (root := os.path.dirname(root)):
                return None
        number = len(self._names) + 1
        name = self._names.setdefault(root, f"files{number if number > 1 else ''}") + path[len(root) :]
        self.found[name] = path
        return name + "/" * text.endswith("/"), isinstance(value, str)


def _walk(name: str, path: str, parents: tuple[tuple[int, int], ...], links: list[str]) -> Iterator[_Member]:
    """Yield a file, or a folder with all that is in it. A symbolic link is followed, and added to `links`."""
    try:
        if stat.S_ISLNK((status := os.lstat(path)).st_mode):
            links.append(path)
            status = os.stat(path)
    except FileNotFoundError:
        raise ValueFault(f"its result names {_shown(name)}, which does not exist. Write it first.") from None
    identity = status.st_dev, status.st_ino
    if identity in parents or not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise ValueFault(f"{_shown(name)} is a special file or a link to its own parent. Remove it.")
    yield name, path, status
    for each in os.listdir(path) if stat.S_ISDIR(status.st_mode) else ():
        yield from _walk(f"{name}/{each}", f"{path}/{each}", (*parents, identity), links)


def _shown(name: str) -> str:
    return f"`{name.partition('/')[2] or '.'}` in the step's folder"


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _header(name: str, mode: int, size: int) -> bytes:
    """Return a member's header. `tarfile` is as slow as digesting a small file, so most are patched."""
    if len(name) > 99 or not name.isascii() or size >= 8**11:
        return _whole_header(name, mode, size)
    blank = _blank_header(mode)
    encoded, digits = name.encode(), b"%011o" % size
    checksum = b"%06o" % (
        int(blank[148:154], 8) + sum(encoded) + sum(digits) - sum(blank[:2] + blank[124:135])
    )
    return b"".join(
        (encoded.ljust(100, b"\0"), blank[100:124], digits, blank[135:148], checksum, blank[154:])
    )


@cache
def _blank_header(mode: int) -> bytes:
    return _whole_header("", mode, 0)


def _whole_header(name: str, mode: int, size: int) -> bytes:
    info, is_folder = tarfile.TarInfo(name), stat.S_ISDIR(mode)
    info.type = tarfile.DIRTYPE if is_folder else tarfile.REGTYPE
    info.mode, info.size, info.mtime = 0o755 if is_folder or mode & stat.S_IXUSR else 0o644, size, _MODIFIED
    return info.tobuf(tarfile.GNU_FORMAT)


def unpack(path: str, into: str) -> list[tarfile.TarInfo]:
    """Copy the stored files and folders into a folder, and return them."""
    with tarfile.open(path, "r:") as tar:
        members = tar.getmembers()[1:]
    for member in members:
        if ".." in member.name.split("/") or not (member.isfile() or member.isdir()):
            raise ValueFault(f"{path} has the member {member.name}, which Barca would not write")
    for folder in {each.name if each.isdir() else os.path.dirname(each.name) for each in members}:
        os.makedirs(f"{into}/{folder}", exist_ok=True)
    with open(path, "rb") as source:
        for member in filter(tarfile.TarInfo.isfile, members):
            source.seek(member.offset_data)
            target = os.open(
                f"{into}/{member.name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o755
            )
            with open(target, "wb") as file:
                for start in range(0, member.size, _BLOCK):
                    file.write(source.read(min(_BLOCK, member.size - start)))
    return members


def value_of(path: str, unpacked: str, find_class: Callable[[str, str], Any] | None = None) -> Any:
    """Return the stored value, with its paths in the folder `unpacked`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> str | Path:
            name, is_text = reference
            return f"{unpacked}/{name}" if is_text else Path(unpacked, name)

        def find_class(self, module: str, name: str) -> Any:
            return (find_class or super().find_class)(module, name)

    return Unpickler(io.BytesIO(pickle_in(path))).load()


def pickle_in(path: str) -> bytes:
    """Return the pickled value of a result of files."""
    with tarfile.open(path, "r:") as tar:
        content = tar.extractfile(tar.next() or _VALUE)
        return content.read() if content else b""
