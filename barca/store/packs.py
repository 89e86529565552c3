"""Packs: files that each hold many small artifacts of one node, where a file apiece would take 8 KB.

A pack is `artifacts/.packs/<name>.pack`, and an artifact's record has that name. A member is eight bytes
that follow from its file name, and then its content. It is found by searching, which in so small a file
takes microseconds. With no index and no offset, members can be appended or removed and no record changes,
and what a killed writer leaves behind hides no other member. A writer holds a shared lock, and whoever
replaces or removes a pack must hold the exclusive one.

Readers go through `artifacts`. The remote store has packs of its own: see `remote/packs.py`.
"""

import fcntl
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from hashlib import sha256
from typing import BinaryIO

from barca.planner.hashing import bytes_digest
from barca.planner.records import Artifact
from barca.system.files import StagedFile, write_bytes

FROM_KEYS = 1000
"""The small results of a node with more keys than this are packed."""
FORMATS = ("json", "pickle")
"""Libraries read the other formats by path."""
MARKER_BYTES = 8
_MAX_BYTES = 32 << 10


class Writer:
    """Fills one pack after another with the results that one worker makes of one node."""

    def __init__(self) -> None:
        self._name, self._free = "", 0
        self._file: BinaryIO | None = None

    def pack_for(self, size: int) -> str:
        """Return the pack that the next result has to name."""
        if size + MARKER_BYTES > self._free:
            self.close()
            self._name, self._free = os.urandom(8).hex(), _MAX_BYTES
        self._free -= size + MARKER_BYTES
        return self._name

    def append(self, root: str, artifact: Artifact, data: bytes) -> None:
        self._file = self._file or _open_locked(f"{root}/{path_of(artifact)}")
        member = _marker(artifact) + data
        while member:
            member = member[self._file.write(member) :]

    def close(self) -> None:
        """Close the pack's file. The next result opens it again."""
        if self._file:
            self._file.close()
        self._file = None


def _open_locked(path: str) -> BinaryIO:
    """Open a pack for appending, and again if eviction replaced it before the lock was taken."""
    while True:
        try:
            file = open(path, "a+b", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = open(path, "a+b", buffering=0)  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_SH)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                return file
        file.close()


def path_of(artifact: Artifact) -> str:
    """Return the path of an artifact's pack, relative to the project root."""
    return f"{artifact.path.rsplit('/', 2)[0]}/.packs/{artifact.pack}.pack"


def append(root: str, artifact: Artifact, data: bytes) -> None:
    """Add a result that was made elsewhere to the pack that it names."""
    with closing(Writer()) as writer:
        writer.append(root, artifact, data)


def read(path: str) -> bytes:
    """Return a pack's content. One that is missing has none."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return b""


def find(content: bytes, artifact: Artifact) -> bytes | None:
    """Return an artifact's bytes from a pack's content, if they are there with the recorded digest."""
    marker, start = _marker(artifact), 0
    while (start := content.find(marker, start)) >= 0:
        start += MARKER_BYTES
        if bytes_digest(data := content[start : start + artifact.size]) == artifact.digest:
            return data
    return None


def keep_only(path: str, members: Iterable[Artifact]) -> None:
    """Replace a pack with one that has only these members, synced so that a power cut cannot cost them."""
    content = read(path)
    with StagedFile(path) as staged:
        kept = [_marker(each) + data for each in members if (data := find(content, each))]
        write_bytes(staged.path, b"".join(kept))
        staged.commit(sync=True)


def _marker(artifact: Artifact) -> bytes:
    return sha256(artifact.path.rpartition("/")[2].encode()).digest()[:MARKER_BYTES]
