"""The executor on a node: it fetches a step's inputs, confines it to the copy, and sends its result."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import structs

from barca.errors import InfraError
from barca.planner.hashing import digest
from barca.planner.records import Artifact, Failure, Outcome
from barca.runtime.cluster.blobs import write_pieces
from barca.runtime.cluster.node.bootstrap import NodeSession
from barca.runtime.cluster.node.guard import GuardedWatcher
from barca.runtime.cluster.protocol import INLINE
from barca.runtime.messages import (
    BranchJob,
    Chunk,
    Ended,
    NodeSpec,
    Piece,
    PieceRequest,
    Ready,
    Result,
    Setup,
)
from barca.runtime.worker.channel import Channel
from barca.runtime.worker.execution import Executor
from barca.runtime.worker.inputs import Inputs, Made, fetch_shared
from barca.settings.config import Settings
from barca.store import artifacts, packs, values
from barca.store.remote import connections
from barca.tracking import hooks

if TYPE_CHECKING:
    from barca.runtime.worker.lazy import LazyInputs

_PIECE = 1 << 20


class NodeExecutor(Executor):
    def __init__(self, session: NodeSession, setup: Setup) -> None:
        self._session = session
        self._store = setup.store and connections.for_worker(setup.store, hooks.paused)
        self._guard = GuardedWatcher(setup, session)
        self._codes: dict[int, Any] = {}
        super().__init__(session.channel, setup, self._guard, session.scratch)

    def run(self, task: int, chunk: Chunk, shared: list[Any]) -> values.Packed | None:
        for rank, spec in chunk.nodes.items():
            if rank not in self._codes:
                self._codes[rank] = self._session.copy.code(spec.code)
            spec.code = self._codes[rank]
        # A task's result is always read from the head, and a sensor's is seldom new.
        self._uploads = all(spec.kind == "asset" for spec in chunk.nodes.values())
        try:
            return super().run(task, chunk, shared)
        finally:
            self._channel.send(Ended(task))
            self._remove_artifacts()

    def _scratch_root(self) -> str:
        return self._session.node_folder + "/scratch/" + digest(self._session.copy.original)

    def _retire(self) -> NoReturn:
        self._remove_artifacts()
        super()._retire()

    def _remove_artifacts(self) -> None:
        for folder in ("artifacts", "envs"):
            shutil.rmtree(f"{self._session.scratch}/.barca/{folder}", ignore_errors=True)

    def _inputs(self, chunk: Chunk, made: Made, shared: list[Any]) -> Inputs:
        self._reading = _NodeInputs(self._session, made, shared, self._lazy, chunk.inputs, self._store)
        return self._reading

    def _watched(
        self, spec: NodeSpec, count: int, inputs: Inputs, work: Callable[..., Result], *arguments: Any
    ) -> Result:
        parts = (each for each in spec.code.parts.items() if each[0].startswith("package "))
        if fault := self._guard.other_version((name.removeprefix("package "), v) for name, v in parts):
            error = f"cannot run: {fault}\nInstall the same packages on every node."
            return Result([Outcome(failure=Failure(error, machine=True)) for _ in range(count)])
        if spec.kind == "task":  # so that the run knows which one may have started, should this node vanish
            self._channel.ask(Ready())
        result = super()._watched(spec, count, inputs, work, *arguments)
        result.digests = {}  # they go by this node's inodes
        copy = self._session.copy
        for outcome in result.outcomes:
            if failure := outcome.failure:
                error = failure.error.replace(copy.root, copy.original)
                frames = failure.traceback and failure.traceback.replace(copy.root, copy.original)
                outcome.failure = structs.replace(failure, error=error, traceback=frames)
        return result

    def _packed(self, value: Any, spec: NodeSpec) -> values.Packed:
        packed = super()._packed(value, spec)
        for library in self._reading.libraries:
            self._guard.check_package(library)
        self._guard.check(packed)
        return packed

    def file_versions(self, pattern: str) -> dict[str, str]:
        self._guard.check_listing(pattern)
        return super().file_versions(pattern)

    def _run_branch(self, job: BranchJob, spec: NodeSpec) -> Result:
        result = super()._run_branch(job, spec)
        self._guard.check(None)
        return result

    def _written(
        self,
        outcome: Outcome,
        folder: str,
        run_hash: str,
        packed: values.Packed,
        writer: packs.Writer | None = None,
    ) -> Outcome:
        artifact = super()._written(outcome, folder, run_hash, packed, writer).artifact
        if artifact and artifact.pack and packed.data:
            with self._channel.interruptible.deferred():
                self._channel.send(Piece(artifact.path, packed.data, artifact.digest, 0, artifact))
        elif artifact:
            path = f"{self._session.scratch}/{artifact.path}"
            with hooks.paused():
                if not self._uploaded(artifact):
                    self._send(artifact, path)
                if artifact.size > INLINE:
                    self._session.blobs.keep(artifact.digest, path)
        return outcome

    def _uploaded(self, artifact: Artifact) -> bool:
        """Try to upload a result to the remote store. If that fails, the head will upload it."""
        if not (self._store and self._uploads):
            return False
        from barca.store.remote.downloads import goes_by_store
        from barca.store.remote.uploads import send

        try:
            return goes_by_store(self._store, artifact) and bool(send(self._store, [artifact]))
        except Exception:
            self._store = None
            return False

    def _send(self, artifact: Artifact, path: str) -> None:
        with open(path, "rb") as file:
            for start in range(0, artifact.size or 1, _PIECE):
                whole = artifact.digest if start + _PIECE >= artifact.size else ""
                with self._channel.interruptible.deferred():  # or a part of a report would be sent
                    self._channel.send(Piece(artifact.path, file.read(_PIECE), whole, start))


class _NodeInputs(Inputs):
    def __init__(
        self,
        session: NodeSession,
        made: Made,
        shared: list[Any],
        lazy: "LazyInputs | None",
        sent: dict[str, bytes | range],
        store: Settings | None,
    ) -> None:
        super().__init__(session.scratch, made, partial(fetch_shared, shared), lazy)
        self._references, self._channel = shared, session.channel
        self._blobs, self._sent, self._store = session.blobs, sent, store
        self._verified: dict[str, Artifact] = {}  # as they were when their digests were checked

    def _here(self, artifact: Artifact, reader: str | None) -> Artifact:
        """Fetch an input to this node. One that cannot be fetched is left missing, for the run to recover."""
        path, sent = f"{self._root}/{artifact.path}", self._sent.get(artifact.path)
        if os.path.exists(path):
            return self._verified.get(path, artifact)
        if isinstance(sent, bytes):
            artifacts.restore(path, sent)
            return artifact
        fetch: Callable[[str], None] | None = None
        if sent:
            fetch = partial(write_pieces, [self._references[position] for position in sent])
        elif sent is not None:
            fetch = partial(_ask_for, self._channel, artifact)
        elif self._store and not (self._lazy and self._lazy.can_read(artifact, reader)):
            fetch = partial(_download, self._store, artifact)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with suppress(InfraError, FileNotFoundError):
            if self._blobs.link(artifact.digest, path, fetch):
                self._verified[path] = structs.replace(artifact, stamp=os.stat(path).st_ctime_ns)
        return self._verified.get(path, artifact)


def _ask_for(channel: Channel, artifact: Artifact, path: str) -> None:
    with open(path, "wb") as file:
        while piece := channel.ask(PieceRequest(artifact.path, file.tell())):
            file.write(piece)


def _download(store: Settings, artifact: Artifact, path: str) -> None:
    from barca.store.remote.downloads import object_url

    connections.get(object_url(store, artifact), path, store)
