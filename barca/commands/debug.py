"""`barca debug`: call one step under pdb, in the user's own process. Nothing is recorded.

`prepare` chooses the call and finds a result for each input. A stale input is no reason to refuse, since
adding a `breakpoint()` to a shared helper is enough to make it stale: its last result is used, with a
warning. `debug` then imports the project and loads the inputs as a worker does.
"""

import inspect
import os
import pdb
import reprlib
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, NoReturn

from barca import current_worker
from barca.commands.explain import command_to_compute, command_to_debug
from barca.errors import InfraError, StepFailed, UsageError, join_truncated
from barca.markers import Failed
from barca.planner.cache_reader import FetchMode
from barca.planner.node_state import NodeState, Step, step_id
from barca.planner.nodes import LAZY_READERS
from barca.planner.outputs import group_by_call
from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT, Outcome, Record
from barca.planner.scope import Request
from barca.planner.selection import Selection, select, unmatched
from barca.planner.snapshot import Snapshot
from barca.runtime.dispatch.jobs import Jobs
from barca.runtime.events import Observer
from barca.runtime.messages import Job, NodeSpec
from barca.runtime.project import Project
from barca.runtime.worker.execution import awaited
from barca.runtime.worker.failures import Unreadable, failure_of
from barca.runtime.worker.inputs import Inputs
from barca.runtime.worker.lazy import LazyInputs
from barca.runtime.worker.results import per_key, stored_value
from barca.settings.config import ENV_VARIABLES, Settings
from barca.store import artifacts, values
from barca.store.ledger import history
from barca.tracking import importing, registry


class Prepared(NamedTuple):
    name: str
    snapshot: Snapshot
    spec: NodeSpec
    job: Job


def prepare(project: Project, target: str, selection: Selection, observer: Observer) -> Prepared:
    node = project.graph.find(target)
    # Refreshing unpins a Manual asset. Keys are chosen later, so that an upstream fan-in has them all.
    refresh = [node.id] if node.kind == "asset" and not node.dimensions else []
    plan = project.plan(Request(command="status", targets=[node.id], refresh=refresh))
    state = plan.states[node.id]
    needed = [state, *(plan.states[edge.upstream] for edge in state.edges)]
    for each in needed:
        if not each.has_keys:
            raise _keys_unknown(project, plan, each)
    if not state.opened:
        plan.expander.link(state)
    rows = _chosen_rows(project, state, selection, observer)
    _provide_inputs(project, state, rows, observer)
    jobs = Jobs(plan, project.settings.state_folder, may_share=False)
    job = jobs.job([Step(state, row) for row in rows], {}, [])
    name = step_id(node.id, join_truncated([state.keys.label(row) for row in rows], 3))
    return Prepared(name if node.dimensions else node.id, project.snapshot, jobs.spec(state), job)


def _keys_unknown(project: Project, plan: Plan, state: NodeState) -> UsageError:
    sources = [plan.states[node] for node in project.graph.wirings[state.node.id].key_sources.values()]
    source = next(
        each for each in sources if not (each.has_keys if each.node.dimensions else each.barrier.ended)
    )
    if source.node.dimensions:
        return _keys_unknown(project, plan, source)
    return UsageError(
        f"the keys of '{state.node.name}' are not known until '{source.node.name}' is up to date",
        f"Run `{command_to_compute(project, source.node)}`.",
    )


def _chosen_rows(project: Project, state: NodeState, selection: Selection, observer: Observer) -> list[int]:
    node, keys, matched = state.node, state.keys, set[tuple[str, str]]()
    for name in selection.keys() - set(keys.dimensions):
        raise UsageError(
            f"--partition names `{name}`, which is not a partition dimension of '{node.name}'",
            f"Its dimensions are: {join_truncated(list(keys.dimensions))}.",
        )
    rows = select(keys, selection, matched)
    for name, text in unmatched(selection, matched):
        raise UsageError(
            f"--partition {name}={text} names a key that does not exist",
            f"The keys are: {join_truncated(list(map(str, keys.axes[name])))}.",
        )
    if not rows:
        raise UsageError(f"'{node.name}' has no keys, so there is no step to debug", "Give it one first.")
    if node.outputs:  # one call gives them all
        rows = [call[0] for call in group_by_call(keys, rows)]
    if len(rows) == 1 or (selection and node.batch is not None and not node.outputs):
        return rows
    labels = {keys.label(row): row for row in rows}
    if failed := next((key for key in _failed_keys(project, node.id) if key in labels), None):
        observer.note(f"taking {failed}, which failed when {node.name} last ran; --partition names another")
        return [labels[failed]]
    raise UsageError(
        f"'{node.name}' has {len(rows):,} keys to choose from: {join_truncated(list(labels), 5)}",
        f"Name one, as in `{command_to_debug(project, state, rows[0])}`.",
    )


def _failed_keys(project: Project, node: str) -> list[str]:
    """Return the partition keys that failed in the last run that executed the node."""
    last = project.cache.history(node).last
    records = history.records_of_run(project.cache.ledger, last >> RUN_SHIFT) if last else ()
    return [record.key for record in records if record.node == node and record.outcome.failure]


def _provide_inputs(project: Project, state: NodeState, rows: list[int], observer: Observer) -> None:
    """Make each input's artifact available on this machine, using its last result if it is stale."""
    cache = project.cache
    read: dict[tuple[NodeState, int], FetchMode] = {}
    for link in state.links:
        need = FetchMode.RANGES if link.edge.wanted.reader in LAZY_READERS else FetchMode.WHOLE
        for place in {(link.source, each) for row in rows for each in link.rows_read(row)}:
            read[place] = FetchMode.WHOLE if read.get(place) is FetchMode.WHOLE else need
    records = {place: _record(project, *place) for place in sorted(read, key=lambda p: (p[0].rank, p[1]))}
    absent = {
        place: record.artifact for place, record in records.items() if not cache.intact(record.artifact)
    }
    recovered = cache.recover([(artifact, read[place]) for place, artifact in absent.items()], fetch=True)
    for (source, row), artifact in absent.items():
        if artifact.path not in recovered:
            raise _not_cached(project, source, row, "was evicted, or its file is missing or damaged")
    warned = set()
    for (source, row), record in records.items():
        if not _is_current(source, row):
            source.steps.setdefault(row, Step(source, row)).outcome = record.outcome
            if source not in warned:
                warned.add(source)
                why = "is a task" if source.node.kind == "task" else "is out of date"
                observer.note(f"warning: the input {source.steps[row].id} {why}, so this is its last result")


def _is_current(state: NodeState, row: int) -> bool:
    return state.opened and row not in state.steps


def _record(project: Project, source: NodeState, row: int) -> Record:
    if _is_current(source, row):
        return project.cache.record(source.index.ids[row])
    for _, record_id in project.cache.candidates(source.node.id, source.keys.label(row)):
        return project.cache.record(record_id)
    raise _not_cached(project, source, row, "has no result yet")


def _not_cached(project: Project, source: NodeState, row: int, why: str) -> UsageError:
    return UsageError(
        f"the input {step_id(source.node.id, source.keys.label(row))} {why}, and `debug` runs no other step",
        f"Run `{command_to_compute(project, source.node)}` first.",
    )


class _Quit(BaseException):
    """Ends the session. pdb's `BdbQuit` is an `Exception`, which a step could catch and so keep running."""


class _Debugger(pdb.Pdb):
    """A pdb that first stops inside the step's own function, past any decorator, and hides Barca's frames."""

    def __init__(self) -> None:
        super().__init__(skip=["barca", "barca.*"])
        self._first_stop: Callable[[CodeType], bool] | None = None

    def call(self, work: Callable[[], Any], is_step: Callable[[CodeType], bool]) -> Any:
        self._first_stop = is_step
        return self.runcall(work)

    def pause(self, **_: object) -> None:
        """Replace `pdb.set_trace`, which would start a second debugger."""
        self._first_stop = None
        self.set_trace(sys._getframe(1))

    def post_mortem(self, traceback: TracebackType | None) -> None:
        self._first_stop = None
        self.reset()
        self.interaction(None, traceback)

    def stop_here(self, frame: FrameType) -> bool:
        return self._first_stop(frame.f_code) if self._first_stop else super().stop_here(frame)

    def user_call(self, frame: FrameType, argument_list: Any) -> None:
        if self._first_stop:
            self._first_stop = None  # the first stop is at its first line
        else:
            super().user_call(frame, argument_list)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[Any], int]:
        stack, position = super().get_stack(f, t)
        own = [at for at, (frame, _) in enumerate(stack) if importing.is_users(frame.f_code.co_filename)]
        if not own:
            return stack, position
        # After an exception, start where the user's code called whatever library raised it.
        return stack[own[0] :], max(0, (position if f else own[-1]) - own[0])

    def set_quit(self) -> NoReturn:
        super().set_quit()
        raise _Quit


def debug(settings: Settings, prepared: Prepared, say: Callable[[str], None]) -> None:
    """Run the step under pdb, and raise `StepFailed` if it fails. The process cannot be reused afterwards."""
    os.chdir(settings.root)
    os.environ.update({name: settings.environ.get(name, "") for name in ENV_VARIABLES})
    sys.argv = ["barca"]
    debugger = _Debugger()
    pdb.set_trace = debugger.pause
    importing.install(prepared.snapshot, lambda path, data: None)
    say(f"debugging {prepared.name}; nothing is recorded. `c` continues, `q` quits, `h` lists the rest")
    try:
        with ExitStack() as cleanup:
            try:
                say(f"it returned {_describe(_call(settings, prepared, debugger, cleanup))}")
            except artifacts.Damaged as damaged:
                raise InfraError(
                    f"{damaged.path} is missing or damaged", "`barca get` computes it again."
                ) from None
            except (_Quit, Unreadable):
                raise
            except BaseException as error:
                _post_mortem(prepared, debugger, error, say)
    except _Quit:
        pass


def _call(settings: Settings, prepared: Prepared, debugger: _Debugger, cleanup: ExitStack) -> Any:
    spec, job = prepared.spec, prepared.job
    registry.start(prepared.snapshot)
    function, _ = registry.function_of(spec.module, spec.function, spec.code, prepared.snapshot)
    own = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    path = sys.modules[spec.module].__file__
    inputs = Inputs(settings.root, {}, _nothing_shared, LazyInputs(settings) if settings.remote else None)
    current_worker.step_folders = inputs.step_folders
    arguments = inputs.arguments(function, spec, job, cleanup)
    returned = debugger.call(
        lambda: awaited(function(**arguments)),
        lambda code: (
            code is own
            if spec.code.closure
            else (code.co_qualname, code.co_filename) == (spec.function, path)
        ),
    )
    returned = values.drained(returned)
    # A run would go on to do this, which executes a lazy query and refuses what cannot be stored.
    for value in per_key(spec, job.keys, returned):
        if not isinstance(value, Failed):
            values.pack(stored_value(spec, value, Outcome()), spec.serializer)
    return returned


def _post_mortem(
    prepared: Prepared, debugger: _Debugger, error: BaseException, say: Callable[[str], None]
) -> NoReturn:
    failure = failure_of(error)
    frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
    if any(importing.is_users(frame.filename) for frame in frames):
        say(f"it raised, and the debugger is now at the exception\n{failure.traceback}")
        with suppress(_Quit):
            debugger.post_mortem(error.__traceback__)
        traceback = None
    else:
        traceback = failure.traceback
    failed = StepFailed(prepared.name, failure.error, traceback, prepared.spec.folder)
    failed.remediation = "Nothing was recorded. Fix it, and debug or run it again."
    raise failed


def _describe(value: object) -> str:
    if values.library_of(value):
        return f"a table:\n{value}"
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 200
    return shortener.repr(value)


def _nothing_shared(position: int) -> NoReturn:
    raise AssertionError("no input comes from the object store")
