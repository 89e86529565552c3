"""Sending inputs to the nodes, and receiving their results.

A small input is sent inside its task, and a large one as a blob, unless the node can download it. One
that would crowd the object store is read from its file, a piece at a time as the worker asks. A result
arrives ahead of its report, so nothing is recorded that is only on a node.
"""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any
from weakref import WeakValueDictionary

from msgspec import structs

from barca.errors import InfraError
from barca.planner.records import Artifact
from barca.runtime.cluster.blobs import pieces_of, put_blob
from barca.runtime.cluster.protocol import INLINE
from barca.runtime.messages import Chunk, Gathered, Job, Piece, PieceRequest, Result
from barca.runtime.project import Project
from barca.store import artifacts
from barca.system.files import StagedFile

_KEPT = 4
"""How many blobs are kept that no running task needs, in case the next one does."""
_LARGEST_BLOB, _PIECE = 64 << 20, 1 << 20


class InputBlob:
    """A large input in the object store, where it stays for as long as this object is referenced."""

    def __init__(self, path: str) -> None:
        self.pieces = put_blob(pieces_of(path)).pieces


class Outgoing:
    def __init__(self, project: Project) -> None:
        self._settings, self._store = project.settings, project.cache.remote
        self._blobs = WeakValueDictionary[tuple[str, int], InputBlob]()
        self._recent = deque[InputBlob](maxlen=_KEPT)
        self._offered: set[str] = set()  # the paths that workers may ask for

    def load(self, chunk: Chunk, shared: list[Any]) -> list[InputBlob]:
        """Fill `chunk.inputs`, and add to `shared`. The caller keeps the result while the task runs."""
        held = []
        for artifact in _inputs(chunk):
            if artifact.path in chunk.inputs or (self._store and self._store.leaves_to_nodes(artifact)):
                continue
            path = f"{self._settings.root}/{artifact.path}"
            with suppress(OSError, artifacts.Damaged):  # the worker will report it missing
                if artifact.size <= INLINE:
                    chunk.inputs[artifact.path] = artifacts.read_bytes(self._settings.root, artifact)
                    continue
                if artifact.size > _LARGEST_BLOB:
                    chunk.inputs[artifact.path] = range(0)
                    self._offered.add(artifact.path)
                    continue
                version = (path, os.stat(path).st_ctime_ns)  # a damaged file may have been repaired
                if not (blob := self._blobs.get(version)):
                    self._recent.append(blob := self._blobs.setdefault(version, InputBlob(path)))
                chunk.inputs[artifact.path] = range(len(shared), len(shared) + len(blob.pieces))
                shared += blob.pieces
                held.append(blob)
        return held

    def piece(self, request: PieceRequest) -> bytes:
        """Return a part of an input, or nothing if it cannot be read. The worker verifies the whole."""
        if request.path in self._offered:
            with suppress(OSError), open(f"{self._settings.root}/{request.path}", "rb", buffering=0) as file:
                return os.pread(file.fileno(), _PIECE, request.offset)
        return b""


def _inputs(chunk: Chunk) -> Iterator[Artifact]:
    for job in chunk.jobs:
        for source in job.inputs if isinstance(job, Job) else ():
            parts = source.parts if isinstance(source, Gathered) else [source]
            yield from (part for part in parts if isinstance(part, Artifact))


class Incoming:
    """The artifacts that one worker is sending."""

    def __init__(self, project: Project) -> None:
        self._settings, self._store = project.settings, project.cache.remote
        self._staged: StagedFile | None = None
        self._content = sha256()
        self._arrived: set[str] = set()

    def take(self, piece: Piece) -> None:
        """Write a piece. A failure ends the run, since later steps of the task have already used this
        result.
        """
        path = f"{self._settings.root}/{piece.path}"
        if not piece.offset:
            self.abandon()  # the rest of one whose step was interrupted
        self._content.update(piece.data)
        if piece.digest and piece.digest != self._content.hexdigest():
            raise InfraError(f"{piece.path} was damaged on its way from a node", "Run the command again.")
        try:
            if piece.packed:
                artifacts.put(self._settings.root, piece.packed, piece.data)
            elif piece.digest and not self._staged:
                artifacts.restore(path, piece.data)
            else:
                self._append(path, piece)
        except OSError as error:
            self.abandon()
            raise InfraError(
                f"cannot write {piece.path}: {error.strerror}",
                "Free some disk space, or make the folder writable, and run the command again.",
            ) from None
        if piece.digest:
            self._staged = None
            self._arrived.add(piece.path)

    def adopt(self, result: Result) -> None:
        """Point a result's artifacts at this machine's copies. One that was not sent is in the remote
        store.
        """
        for outcome in result.outcomes:
            if not (artifact := outcome.artifact):
                continue
            if artifact.path not in self._arrived:
                assert self._store
                self._store.note_uploaded(artifact)
                outcome.artifact = structs.replace(artifact, stamp=0)
            elif artifact.stamp:
                ctime = 0
                with suppress(OSError):  # whoever needs it will find it missing
                    ctime = os.stat(f"{self._settings.root}/{artifact.path}").st_ctime_ns
                outcome.artifact = structs.replace(artifact, stamp=ctime)
        self._arrived.clear()

    def abandon(self) -> None:
        if self._staged:
            self._staged.discard()
        self._staged, self._content = None, sha256()

    def _append(self, path: str, piece: Piece) -> None:
        self._staged = self._staged or StagedFile(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(self._staged.path, "ab") as file:
            file.write(piece.data)
        if piece.digest:
            artifacts.commit(self._staged, path)
            artifacts.link_to_equal(self._settings.root, piece.path, piece.digest)
