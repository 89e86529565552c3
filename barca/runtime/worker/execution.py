"""Running the jobs of a chunk in order, and reporting each one's result."""

import os
import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn

from barca import branches, current_worker
from barca.errors import BranchResultError, NotReady
from barca.isolation import NeedsFreshWorker, WorkerState
from barca.markers import Failed
from barca.planner.hashing import digest
from barca.planner.observed import MISSED
from barca.planner.records import BREAKPOINT, Failure, Outcome
from barca.planner.variables import quoted_words
from barca.runtime.messages import (
    Began,
    BranchJob,
    Chunk,
    Earlier,
    FanOut,
    Job,
    NodeSpec,
    Result,
    Secrets,
    Setup,
    WriteJob,
)
from barca.runtime.worker import nesting
from barca.runtime.worker.channel import Channel
from barca.runtime.worker.failures import failure_of, pack_exception
from barca.runtime.worker.inputs import Inputs, Made, ObjectLost, fetch_shared
from barca.runtime.worker.meter import Meter
from barca.runtime.worker.results import per_key, stored_value, value_digest, why_not_ready
from barca.store import artifacts, packs, values
from barca.store.redactor import secrets_in
from barca.system import log
from barca.tracking import hooks, importing
from barca.tracking.hooks import patching
from barca.tracking.hooks.breakpoints import Breakpoint
from barca.tracking.watcher import Watcher

if TYPE_CHECKING:
    from barca.runtime.worker.lazy import LazyInputs
    from barca.runtime.worker.step_folders import Resume, StepFolders

LARGE = 4 << 20
"""From this many bytes on, a result with a reader goes to the object store and a writer persists it."""
_KEPT_IN_MEMORY = 64 << 10
_UNRETURNABLE = "BranchResultError"


class Executor:
    def __init__(self, channel: Channel, setup: Setup, watcher: Watcher, folder: str) -> None:
        """Artifacts are under `folder`, which on the run's own machine is the project's root."""
        self._channel, self._root, self._folder = channel, setup.snapshot.root, folder
        self._watcher, self._files = watcher, setup.snapshot.files
        self._meter = Meter()
        self._libraries_sent: set[str] = set()
        self._large: values.Packed | None = None
        self._pack_writers = defaultdict[int, packs.Writer](packs.Writer)  # by node
        self._is_fresh = True  # it has run none of the project's code
        self._ran_a_task = False
        self._lazy: LazyInputs | None = None
        if setup.store:
            from barca.runtime.worker import lazy

            self._lazy = lazy.LazyInputs(setup.store)
        importing.install(setup.snapshot, self._watcher.loaded)
        hooks.install(self._watcher)
        self._state = WorkerState(setup.snapshot, watcher.imported)
        self._secrets: set[str] = set()  # that the run has been told of
        patching.watch([patching.Hook("os", "putenv", self._announce_secrets)])
        self._serves_nested_tasks = False
        self._step: tuple[Job, NodeSpec, Inputs] | None = None  # that is running
        current_worker.register(self)
        current_worker.step_folders = self._step_folders

    def run(self, task: int, chunk: Chunk, shared: list[Any]) -> values.Packed | None:
        """Run a chunk's jobs. A large result ends the chunk, and is returned for the object store."""
        channel, deadline = self._channel, time.monotonic() + chunk.time_slice
        made: Made = {}
        inputs = self._inputs(chunk, made, shared)
        inputs.scratch = self._scratch
        if channel.interrupted:  # it is about to be killed, so the task goes back unstarted
            return None
        channel.send(Began(task))
        log.debug("started task %d, with %d jobs", task, len(chunk.jobs))
        self._meter.start_chunk()
        self._state.start_task()
        for position, job in enumerate(chunk.jobs):
            # The run relies on this check following the last report: see `Timeouts.check`.
            if position and (channel.interrupted or time.monotonic() > deadline):
                break
            isolated = False
            if not isinstance(job, WriteJob):
                spec = chunk.nodes[job.node]
                if not self._is_fresh and self._needs_fresh_worker(spec):
                    self.hand_over()
                if not self._state.prepare(spec.code):
                    self.hand_over()
                self._is_fresh, isolated = False, spec.isolated
                self._ran_a_task |= spec.kind == "task"
            channel.streams.start(task, position)
            if isinstance(job, WriteJob):
                result = self._write(job, shared)
            elif isinstance(job, BranchJob):
                spec = chunk.nodes[job.node]
                nesting.step = job.node, spec.kind
                result = self._watched(spec, 1, inputs, self._run_branch, job, spec)
            elif len(made) < position and _lacks_an_input(job, made):
                result = Result([])
            else:
                spec = chunk.nodes[job.node]
                nesting.step = job.node, spec.kind
                result = self._watched(
                    spec, len(job.keys), inputs, self._run_job, job, spec, inputs, made, position
                )
            channel.streams.end()
            channel.send(result)
            if isolated:
                self._retire()
            if self._large:
                break
        for writer in self._pack_writers.values():
            writer.close()
        self._state.is_running = False
        large, self._large = self._large, None
        return large

    def serve_nested(self) -> None:
        """Set this worker up to run a step's own Ray tasks in place of steps."""
        os.chdir(self._root)
        self._serves_nested_tasks = True
        words = (word for file in self._files.values() for word in quoted_words(file.data))
        nesting.watch(self._watcher, self._channel, frozenset(words))

    def _announce_secrets(self, name: str | bytes, value: str | bytes) -> None:
        """Have the run redact a credential that the project puts into a variable itself, as from a vault."""
        new = set(secrets_in({os.fsdecode(name): os.fsdecode(value)})) - self._secrets
        if new and self._state.is_running and not self._channel.forked:
            self._channel.ask(Secrets(list(map(os.fsencode, new))))
            self._secrets |= new

    def _needs_fresh_worker(self, spec: NodeSpec) -> bool:
        """Return whether this worker, which has run other jobs, must leave a job of this node to another."""
        return spec.isolated or self._watcher.needs_fresh_worker(spec)

    def hand_over(self) -> NoReturn:
        """Leave the remaining jobs to another worker. This one stays if a @task started a server in it."""
        if self._ran_a_task:
            with hooks.paused():
                self._channel.stay_for_servers()
        log.debug("exiting, since the next step needs a fresh worker")
        self._retire()

    def _retire(self) -> NoReturn:
        self._channel.retire()

    def _inputs(self, chunk: Chunk, made: Made, shared: list[Any]) -> Inputs:
        return Inputs(self._folder, made, partial(fetch_shared, shared), self._lazy)

    def _write(self, job: WriteJob, shared: list[Any]) -> Result:
        try:
            return Result([self._written(Outcome(), job.folder, job.run_hash, fetch_shared(shared, 0))])
        except ObjectLost as error:
            return Result([], damaged=error.path)

    def _watched(
        self, spec: NodeSpec, count: int, inputs: Inputs, work: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Call `work`, and put its reads, its time and any failure into each of `count` outcomes."""
        watcher, channel = self._watcher, self._channel
        log.debug("calling %s.%s", spec.module, spec.function)
        self._meter.start()
        watcher.begin(spec)
        try:
            with channel.interruptible:
                result = work(*arguments)
            if channel.interrupted:
                raise KeyboardInterrupt  # the step swallowed it, so what it returned may be partial
        except NeedsFreshWorker:
            self.hand_over()
        except BaseException as error:
            if channel.forked:
                channel.end_fork(error)
            self._large = None
            with hooks.paused():
                result = Result([Outcome(failure=failure_of(error)) for _ in range(count)])
                result.raised = pack_exception(error)
                unreadable = (
                    a.path for a in inputs.tables if not artifacts.intact(self._folder, a, thorough=True)
                )
                started_task = spec.kind == "task" and not isinstance(error, artifacts.Damaged)
                result.damaged = (
                    error.path
                    if isinstance(error, artifacts.Damaged)
                    else ""
                    if started_task
                    else next(unreadable, "")
                )
        self._step = None
        with hooks.paused():
            for library in inputs.libraries:
                watcher.uses_package(library)
            reads = watcher.end(_identity(arguments[0]))
            self._meter.stop(result.outcomes)
        for outcome in result.outcomes:
            outcome.reads = reads
        nesting.add_accesses(watcher, result)
        libraries = inputs.libraries
        if self._large and self._large.is_table_in_memory:
            libraries = libraries | {"pyarrow"}  # which takes any table through the object store
        if not libraries <= self._libraries_sent:
            self._libraries_sent |= libraries
            result.libraries = sorted(libraries)
        return result

    def _run_job(self, job: Job, spec: NodeSpec, inputs: Inputs, made: Made, position: int) -> Result:
        function = self._state.function(job.node, spec)
        if not self._state.is_as_planned:  # its file was edited during the run, say
            self._watcher.branched([self._watcher.ids.of(MISSED)])
        self._step = job, spec, inputs
        with ExitStack() as cleanup:
            try:
                returned = awaited(function(**inputs.arguments(function, spec, job, cleanup)))
            except NotReady as error:
                returned = error
            if self._channel.forked:
                self._channel.end_fork(None)
            if reason := why_not_ready(spec, returned):
                return Result([Outcome(not_ready=reason)])
            outcomes = []
            results = per_key(spec, job.keys, returned)
            for key, run_hash, value in zip(job.keys, job.run_hashes, results, strict=True):
                outcomes.append(outcome := Outcome())
                if isinstance(value, Failed):
                    outcome.failure = Failure(f"BatchKeyFailed: {value.reason}")
                    continue
                value = stored_value(spec, value, outcome)
                value = values.drained(value) if spec.compares_value else value
                packed = self._packed(value, spec)
                inputs.check_maps()
                self._watcher.returned(packed)
                if packed.format != "json":
                    outcome.reader = values.reader_of(value)
                if spec.compares_value and not outcome.value and packed.format != "files":
                    # A query is not run twice: the second time it might give other rows.
                    outcome.value = value_digest(
                        spec,
                        packed.unpack("arrow") if packed.data is None and values.is_query(value) else value,
                    )
                if job.share and packed.nbytes >= LARGE and packed.portable:
                    self._large = packed
                    continue
                parts = (key,) if len(spec.dimensions) == 1 else key
                folder = spec.folder + artifacts.key_suffix(spec.dimensions, parts)
                writer = self._pack_writers[job.node] if spec.uses_packs else None
                self._written(outcome, folder, run_hash, packed, writer)
                if outcome.artifact:
                    made[position] = (
                        outcome.artifact,
                        packed.data if packed.nbytes <= _KEPT_IN_MEMORY else None,
                    )
            if inputs.folders and not any(outcome.failure for outcome in outcomes):
                inputs.folders.succeeded()
        return Result(outcomes)

    def _step_folders(self) -> "StepFolders":
        if not self._step:
            raise values.ValueFault(
                "output_dir() and scratch_dir() belong to a step, and not to an import, a parallel() branch "
                "or a Ray task. Call it in the step's function, and pass the path on."
            )
        return self._step[2].step_folders()

    def _scratch(self) -> "tuple[str, Resume]":
        """Return the running step's scratch folder, of which there is one for each node and key."""
        assert self._step
        job, spec, inputs = self._step
        state, _, node = spec.folder.rpartition("/artifacts/")
        folder = f"{self._scratch_root()}/{state}/scratch/{node}-{digest(repr(job.keys))[:16]}"
        return folder, partial(self._watcher.resume, digest(*job.run_hashes, *inputs.digests()))

    def _scratch_root(self) -> str:
        return self._folder

    def _packed(self, value: Any, spec: NodeSpec) -> values.Packed:
        assert self._step
        job, _, inputs = self._step
        packed = values.pack(value, spec.serializer, None if spec.compares_value else inputs.staging_file)
        if inputs.folders:
            return inputs.folders.with_files(value, packed, is_only=len(job.keys) == 1)
        return packed

    def _written(
        self,
        outcome: Outcome,
        folder: str,
        run_hash: str,
        packed: values.Packed,
        writer: packs.Writer | None = None,
    ) -> Outcome:
        try:
            with hooks.paused():
                outcome.artifact = artifacts.write(self._folder, folder, run_hash, packed, writer)
        except Exception as error:
            cause = getattr(error, "strerror", None) or error
            outcome.failure = Failure(f"cannot write its result to {folder}: {cause}", machine=True)
        return outcome

    def _run_branch(self, job: BranchJob, spec: NodeSpec) -> Result:
        from ray import cloudpickle

        self._state.function(job.node, spec)  # a branch starts from the same state as its step
        value = values.drained(awaited(pickle.loads(job.call)()))
        try:
            is_relation = values.library_of(value) == "duckdb"
            returned = cloudpickle.dumps((is_relation, values.pack(value, None) if is_relation else value))
        except Exception as error:
            failure = Failure(
                f"{_UNRETURNABLE}: it returned a {type(value).__name__}, which cannot be passed back: {error}"
            )
            return Result([Outcome(failure=failure)], returned=b"!")
        return Result([Outcome()], returned=returned)

    def file_versions(self, pattern: str) -> dict[str, str]:
        """Implement `file_versions`. Its reads are not tracked, so each key depends only on its own file."""
        if self._watcher.kind in ("asset", "check"):
            raise values.ValueFault(
                "a cached step called file_versions(), and would never look again. Call it in a @sensor."
            )
        with hooks.paused():
            from barca.store.file_versions import versions_of

            return versions_of(pattern, self._root, self._watcher.fingerprints, hooks.paused)

    def run_branches(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
        if self._serves_nested_tasks:
            return branches.call_in_turn(calls)
        from ray import cloudpickle

        sys.stdout.flush()
        returned = []
        for number, result in enumerate(
            self._channel.ask(FanOut([cloudpickle.dumps(call) for call in calls]))
        ):
            (outcome,) = result.outcomes
            self._watcher.branched(outcome.reads)
            if not outcome.failure:
                is_relation, value = pickle.loads(result.returned)
                returned.append(value.unpack("duckdb") if is_relation else value)
            elif outcome.failure.error == BREAKPOINT:
                raise Breakpoint
            elif result.returned:
                raise BranchResultError(
                    f"parallel() branch {number}{outcome.failure.error.removeprefix(_UNRETURNABLE)}"
                )
            else:
                returned.append(
                    branches.ParallelError(
                        "\n".join(filter(None, (outcome.failure.error, outcome.failure.traceback)))
                    )
                )
        return returned


def awaited(returned: Any) -> Any:
    if type(returned) is not CoroutineType:
        return returned
    import asyncio

    return asyncio.run(returned)


def _lacks_an_input(job: Job, made: Made) -> bool:
    return any(type(source) is Earlier and source.position not in made for source in job.inputs)


def _identity(job: Job | BranchJob) -> object:
    """Return what distinguishes a job from the others of its node."""
    return job.keys if isinstance(job, Job) else job.call
