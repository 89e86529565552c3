"""Artifacts on their way to and from the nodes.

A small input travels inside its task, and a large one as a parcel, unless the node can download it.
A result arrives ahead of its report, so nothing is recorded that is only on a node.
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
from barca.runtime.cluster.head.blobs import pieces_of, post
from barca.runtime.cluster.protocol import INLINE
from barca.runtime.messages import Chunk, Gathered, Job, Piece, Result
from barca.runtime.project import Project
from barca.store import artifacts
from barca.system.files import StagedFile

_KEPT = 4
"""Parcels that no task in flight needs, in case the next one does."""


class Posted:
    def __init__(self, path: str) -> None:
        self.pieces = post(pieces_of(path)).pieces


class Outgoing:
    def __init__(self, project: Project) -> None:
        self._settings, self._store = project.settings, project.cache.remote
        self._posted = WeakValueDictionary[tuple[str, int], Posted]()
        self._recent = deque[Posted](maxlen=_KEPT)

    def load(self, chunk: Chunk, shared: list[Any]) -> list[Posted]:
        """Fills `chunk.cargo`, and adds to `shared`. What it returns is to be kept while the task runs."""
        held = []
        for artifact in _inputs(chunk):
            if artifact.path in chunk.cargo or (self._store and self._store.leaves_to_nodes(artifact)):
                continue
            path = f"{self._settings.root}/{artifact.path}"
            with suppress(OSError):  # the worker will report it missing
                if artifact.size <= INLINE:
                    chunk.cargo[artifact.path] = b"".join(pieces_of(path))
                    continue
                version = (path, os.stat(path).st_ctime_ns)  # a damaged file may have been mended
                if not (posted := self._posted.get(version)):
                    self._recent.append(posted := self._posted.setdefault(version, Posted(path)))
                chunk.cargo[artifact.path] = range(len(shared), len(shared) + len(posted.pieces))
                shared += posted.pieces
                held.append(posted)
        return held


def _inputs(chunk: Chunk) -> Iterator[Artifact]:
    for job in chunk.jobs:
        for source in job.inputs if isinstance(job, Job) else ():
            parts = source.parts if isinstance(source, Gathered) else [source]
            yield from (part for part in parts if isinstance(part, Artifact))


class Incoming:
    """One worker's results."""

    def __init__(self, project: Project) -> None:
        self._settings, self._store = project.settings, project.cache.remote
        self._staged: StagedFile | None = None
        self._content = sha256()
        self._arrived: set[str] = set()

    def take(self, piece: Piece) -> None:
        """A failure ends the run: steps that were fused below this one have gone on from its result."""
        path = f"{self._settings.root}/{piece.path}"
        if not piece.offset:
            self.abandon()  # the rest of one whose step was interrupted
        self._content.update(piece.data)
        if piece.digest and piece.digest != self._content.hexdigest():
            raise InfraError(f"{piece.path} was damaged on its way from a node", "Run the command again.")
        try:
            if piece.digest and not self._staged:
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

    def settle(self, result: Result) -> None:
        """Make the result's artifacts those of this machine. One that has not arrived is in the store."""
        for outcome in result.outcomes:
            if not (artifact := outcome.artifact):
                continue
            if artifact.path not in self._arrived:
                assert self._store
                self._store.note_uploaded(artifact)
                outcome.artifact = structs.replace(artifact, stamp=0)
            elif artifact.stamp:
                stamp = 0
                with suppress(OSError):  # whoever needs it will find it missing
                    stamp = os.stat(f"{self._settings.root}/{artifact.path}").st_ctime_ns
                outcome.artifact = structs.replace(artifact, stamp=stamp)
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
