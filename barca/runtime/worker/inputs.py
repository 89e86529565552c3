"""Loading a job's inputs. Each is checked against its record, and each step gets a copy of its own."""

import copy
import dis
import inspect
import os
import re
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from mmap import mmap
from types import CodeType
from typing import TYPE_CHECKING, Any

from barca.planner.nodes import Edge, Mode
from barca.planner.records import Artifact
from barca.runtime.messages import OBJECT_LOST, Earlier, Gathered, Input, Job, Literal, NodeSpec, Shared
from barca.runtime.worker.results import staging_file
from barca.store import artifacts, values
from barca.store.sql.models import KeyedValues
from barca.tracking import hooks

if TYPE_CHECKING:
    from barca.runtime.worker.lazy import LazyInputs
    from barca.runtime.worker.step_folders import Resume, StepFolders

_IMMUTABLE = (str, int, float, bool, type(None))
Made = dict[int, tuple[Artifact, bytes | None]]
"""By position in the chunk: what a job wrote, with its bytes if it is small."""


class Inputs:
    def __init__(
        self, root: str, made: Made, shared: Callable[[int], values.Packed], lazy: "LazyInputs | None"
    ) -> None:
        self._lazy = lazy
        self._root, self._made, self._shared = root, made, shared
        self.libraries: set[str] = set()
        self.tables: list[Artifact] = []  # read by a library, which may find them damaged only later
        self.folders: StepFolders | None = None  # of the last step, if it has used any
        self.scratch: Callable[[], tuple[str, Resume]] | None = None
        self._mapped: list[Artifact] = []  # each with the stamp that it had when it was verified
        self._lock = threading.Lock()

    def step_folders(self) -> "StepFolders":
        """Return the folders of the step whose arguments were loaded last."""
        with self._lock, hooks.paused():
            from barca.runtime.worker.step_folders import StepFolders

            self.folders = self.folders or StepFolders(self._root, self._step[1], self.scratch)
            return self.folders

    def staging_file(self) -> str:
        """Return a path for a temporary file, which is removed when the step ends."""
        return self._step[1].enter_context(staging_file(self._root))

    def check_maps(self) -> None:
        """Raise `Damaged` if a mapped input was overwritten during the step, which may have seen that."""
        while self._mapped and self._step[0].kind != "task":  # a task must not be repeated
            artifact = self._mapped.pop()
            with hooks.paused():
                is_there = os.path.exists(
                    f"{self._root}/{artifact.path}"
                )  # a map outlasts its file's removal
                if is_there and not artifacts.intact(self._root, artifact):
                    raise artifacts.Damaged(artifact)

    def digests(self) -> list[str]:
        """Return the digest of each result that the step has loaded, wherever it came from."""
        found = []
        for edge, source in zip(self._step[0].edges, self._job.inputs, strict=True):
            for part in source.parts if isinstance(source, Gathered) else [source] * edge.loaded:
                if isinstance(part, Shared):
                    with tempfile.TemporaryDirectory(dir=f"{self._root}/.barca") as folder:
                        found.append(self._shared(part.position).write(f"{folder}/input"))
                elif isinstance(part, Artifact | Earlier):
                    found.append((self._made[part.position][0] if isinstance(part, Earlier) else part).digest)
        return found

    def arguments(
        self, function: Callable[..., Any], spec: NodeSpec, job: Job, cleanup: ExitStack
    ) -> dict[str, Any]:
        self.libraries.clear()
        self.tables.clear()
        self._mapped.clear()
        self._step, self._job, self.folders = (spec, cleanup), job, None
        if len(spec.dimensions) == 1:
            arguments = {spec.dimensions[0]: job.keys[:] if spec.batched else job.keys[0]}
        else:
            columns = zip(spec.dimensions, zip(*job.keys, strict=True), strict=True)
            arguments = {name: list(column) if spec.batched else column[0] for name, column in columns}
        for name in spec.untaken:
            del arguments[name]
        for each in spec.params:
            arguments[each.parameter] = None if each.parameter.startswith("_") else copy.deepcopy(each.value)
        for edge, source in zip(spec.edges, job.inputs, strict=True):
            if edge.parameter:
                value = arguments[edge.parameter] = self._value(source, edge)
                if edge.wanted.reader == "duckdb" and values.library_of(value) == "duckdb":
                    _bind_view(edge.parameter, value, function, cleanup)
        return arguments

    def _value(self, source: Input, edge: Edge) -> Any:
        if source is None or not edge.loaded:
            return None
        if not isinstance(source, Gathered):
            return self._one(source, edge.wanted.reader)
        form, reader = edge.wanted
        parts = [part for part in source.parts if isinstance(part, Artifact)]
        if form == "view" and parts and not any(part.is_table for part in parts):
            return KeyedValues([self._one(part, None) for part in parts], _key_columns(source))
        if form in ("table", "view") and parts == source.parts:
            files = [
                (self._bytes(part) if part.pack else self._checked(part, reader), part.format)
                for part in parts
            ]
            return self._noted(values.combine(files, _key_columns(source), reader))
        loaded = [self._one(part, reader) for part in source.parts]
        collects = edge.mode is Mode.COLLECT or (edge.mode is Mode.WINDOW and not self._step[0].batched)
        as_list = form == "list" or (collects and form != "dict")
        return loaded if as_list else dict(zip(source.keys, loaded, strict=True))

    def _one(self, source: Artifact | Earlier | Shared | Literal, reader: Any) -> Any:
        if isinstance(source, Literal):
            return source.value if isinstance(source.value, _IMMUTABLE) else copy.deepcopy(source.value)
        if isinstance(source, Shared):
            return self._noted(self._shared(source.position).unpack(reader))
        artifact, data = self._made[source.position] if isinstance(source, Earlier) else (source, None)
        if artifact.format == "files":
            return self.step_folders().load(self._checked(artifact, None))
        if artifact.format in ("parquet", "csv"):
            return self._noted(values.load(self._checked(artifact, reader), artifact.format, reader))
        content = data or self._map(artifact) or self._bytes(artifact)
        value = values.decode(content, artifact.format, reader)
        return value if artifact.format == "json" else self._noted(value)

    def _map(self, artifact: Artifact) -> mmap | None:
        if not artifacts.may_be_mapped(artifact):
            return None
        with hooks.paused():
            mapped, stamped = artifacts.map_arrays(self._root, self._here(artifact, None))
        self._mapped += [stamped] if mapped else []
        return mapped

    def _bytes(self, artifact: Artifact) -> bytes:
        with hooks.paused():
            return artifacts.read_bytes(self._root, self._here(artifact, None))

    def _checked(self, artifact: Artifact, reader: str | None) -> str:
        with hooks.paused():
            if artifacts.intact(self._root, artifact := self._here(artifact, reader)):
                self.tables.append(artifact)
            elif self._lazy and self._lazy.can_read(artifact, reader):
                spec, cleanup = self._step
                cleanup.enter_context(self._lazy.opened(artifact, spec.kind == "task"))
            else:
                raise artifacts.Damaged(artifact)
        return f"{self._root}/{artifact.path}"

    def _here(self, artifact: Artifact, reader: str | None) -> Artifact:
        """Return the artifact once it is on this machine, which in a local run it already is."""
        return artifact

    def _noted(self, value: Any) -> Any:
        if library := values.library_of(value):
            self.libraries.add(library)
        return value


def _key_columns(source: Gathered) -> dict[str, list[Any]]:
    columns = (
        [source.keys] if len(source.dimensions) == 1 else list(map(list, zip(*source.keys, strict=True)))
    )
    return dict(zip(source.dimensions, columns or [[] for _ in source.dimensions], strict=True))


class ObjectLost(artifacts.Damaged):
    """A large input was lost from the object store."""

    def __init__(self) -> None:
        self.path = OBJECT_LOST


def fetch_shared(references: list[Any], position: int) -> values.Packed:
    """Fetch a large input. This imports pyarrow, so it must wait until the run's environment is set."""
    import ray

    try:
        with hooks.paused():
            packed: values.Packed = ray.get(references[position])
    except (ray.exceptions.ObjectLostError, ray.exceptions.NodeDiedError, ray.exceptions.WorkerCrashedError):
        raise ObjectLost from None
    return packed


def _bind_view(name: str, relation: Any, function: Callable[..., Any], cleanup: ExitStack) -> None:
    """Register a relation as a view for the step's SQL, unless the step assigns to that name.

    The view would hide the effect of `orders = orders.filter(...)`.
    """
    import duckdb

    code = getattr(inspect.unwrap(function), "__code__", None)
    if not code or name not in _assigned(code):
        duckdb.register(name, relation)
        cleanup.callback(duckdb.unregister, name)


@cache
def _assigned(code: CodeType) -> set[str]:
    names: set[str] = set()
    for step in dis.get_instructions(code):
        # From Python 3.13 one instruction may do two things, as STORE_FAST_LOAD_FAST does.
        actions = re.findall("(?:STORE|LOAD)_(?:FAST|DEREF)", step.opname)
        variables = step.argval if len(actions) > 1 else [step.argval]
        names |= {name for action, name in zip(actions, variables, strict=False) if "STORE" in action}
    return names
