"""Results that consist of files: a value that holds paths into a step's own folders.

Such a result is one uncompressed tar, so it is verified, uploaded and evicted like any other artifact. Its
first member is the pickled value, in which each of those paths is the name of a member. Every reader unpacks
a copy of its own. Times and owners are left out, so the same files always give the same bytes.
"""

import io
import os
import pickle
import stat
import tarfile
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path, PurePath
from typing import Any

from barca.store.values import pickles
from barca.store.values.fault import ValueFault
from barca.store.values.packing import Packed

_VALUE = "value.pkl"
_MODIFIED = 946_684_800
"""The year 2000, since `tar` warns of a time of 0."""
_BLOCK = 4 << 20
_LISTED = 20
_Member = tuple[str, str, os.stat_result]
"""A name in the tar, the path of the file or folder, and its status."""


class PackedFiles(Packed):
    """A value with paths in any of the folders `roots`, which must stay as they are until it is written."""

    __slots__ = ("_members", "value")

    def __init__(self, value: Any, roots: Container[str]) -> None:
        paths = _Paths(roots)
        self.value = Packed("pickle", pickles.encode(value, paths.reference))
        found = (member for name, path in paths.found.items() for member in _walk(name, path, ()))
        self._members = sorted({member[0]: member for member in found}.values(), key=lambda each: each[0])
        files = [member for member in self._members if stat.S_ISREG(member[2].st_mode)]
        shape = {
            "type": "files",
            "files": len(files),
            "bytes": sum(status.st_size for _, _, status in files),
            "names": [_printable(name.partition("/")[2]) for name, _, _ in files[:_LISTED]],
        }
        super().__init__("files", None, shape, portable=False)

    @property
    def nbytes(self) -> int:
        return int(self.shape()["bytes"])

    def has_text(self, text: str, at_the_end: bool = False) -> bool:
        return self.value.has_text(text, at_the_end)

    def has_path(self, path: str) -> bool:
        return self.value.has_path(path)

    def write(self, path: str) -> str:
        """Write the tar and return its digest. One thread writes a block while this one digests the next."""
        content = sha256()
        with open(path, "wb") as file, ThreadPoolExecutor(1) as writer:
            writing = writer.submit(file.write, b"")
            for block in _in_blocks(self._pieces()):
                content.update(block)
                writing.result()
                writing = writer.submit(file.write, block)
            writing.result()
        return content.hexdigest()

    def _pieces(self) -> Iterator[bytes]:
        data = self.value.data or b""
        yield from (_header(_VALUE, stat.S_IFREG, len(data)), data, bytes(-len(data) % 512))
        for name, path, status in self._members:
            left = 0 if stat.S_ISDIR(status.st_mode) else status.st_size
            yield _header(name, status.st_mode, left)
            if left:
                with open(path, "rb", buffering=0) as file:
                    while left and (piece := file.read(min(left, _BLOCK))):
                        left -= len(piece)
                        yield piece
                    if left or file.read(1):
                        raise ValueFault(f"{name} changed after the step returned. Close it first.")
                yield bytes(-status.st_size % 512)
        yield bytes(1024)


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


def _walk(name: str, path: str, parents: tuple[tuple[int, int], ...]) -> Iterator[_Member]:
    """Yield a file, or a folder with all that is in it. A symbolic link is stored as what it leads to."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise ValueFault(f"its result names {_shown(name)}, which does not exist. Write it first.") from None
    identity = status.st_dev, status.st_ino
    if identity in parents or not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise ValueFault(f"{_shown(name)} is a special file or a link to its own parent. Remove it.")
    yield name, path, status
    for each in os.listdir(path) if stat.S_ISDIR(status.st_mode) else ():
        yield from _walk(f"{name}/{each}", f"{path}/{each}", (*parents, identity))


def _shown(name: str) -> str:
    return f"`{name.partition('/')[2] or '.'}` in the step's folder"


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _header(name: str, mode: int, size: int) -> bytes:
    info, is_folder = tarfile.TarInfo(name), stat.S_ISDIR(mode)
    info.type = tarfile.DIRTYPE if is_folder else tarfile.REGTYPE
    info.mode, info.size, info.mtime = 0o755 if is_folder or mode & stat.S_IXUSR else 0o644, size, _MODIFIED
    return info.tobuf(tarfile.GNU_FORMAT)


def _in_blocks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Join small pieces, so that the writing thread is woken seldom."""
    waiting, size = [], 0
    for piece in pieces:
        waiting.append(piece)
        if (size := size + len(piece)) >= _BLOCK:
            yield b"".join(waiting)
            waiting, size = [], 0
    yield b"".join(waiting)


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

    with tarfile.open(path, "r:") as tar:
        content = tar.extractfile(tar.next() or _VALUE)
        return Unpickler(io.BytesIO(content.read() if content else b"")).load()
