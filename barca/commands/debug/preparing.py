"""Choosing the call to debug, and finding a result for each of its inputs.

An input that is out of date is no reason to refuse, since adding a `breakpoint()` to a shared helper
is enough to make it so. Its last result stands in, and the user is told.
"""

from typing import NamedTuple

from barca.commands.explain import command_to_compute, command_to_debug
from barca.errors import UsageError, join_truncated
from barca.planner.cache_reader import Need
from barca.planner.node_state import NodeState, Step, step_id
from barca.planner.nodes import LAZY_READERS
from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT, Record
from barca.planner.scope import Request
from barca.planner.selection import Selection, select, unmatched
from barca.planner.snapshot import Snapshot
from barca.runtime.dispatch.jobs import Jobs
from barca.runtime.events import Observer
from barca.runtime.messages import Job, NodeSpec
from barca.runtime.project import Project
from barca.store.ledger import history


class Prepared(NamedTuple):
    name: str
    snapshot: Snapshot
    spec: NodeSpec
    job: Job


def prepare(project: Project, target: str, selection: Selection, observer: Observer) -> Prepared:
    node = project.graph.find(target)
    # Naming it unpins a Manual asset. Keys are chosen afterwards, so that a fan-in above has them all.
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
            f"--partition names `{name}`, which is no dimension of '{node.name}'",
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
    if len(rows) == 1 or (selection and node.batch is not None):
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
    """In the last run that ran the node."""
    last = project.cache.history(node).last
    records = history.records_of_run(project.cache.ledger, last >> RUN_SHIFT) if last else ()
    return [record.key for record in records if record.node == node and record.outcome.failure]


def _provide_inputs(project: Project, state: NodeState, rows: list[int], observer: Observer) -> None:
    cache = project.cache
    read: dict[tuple[NodeState, int], Need] = {}
    for link in state.links:
        need = Need.RANGES if link.edge.wanted.reader in LAZY_READERS else Need.WHOLE
        for place in {(link.source, each) for row in rows for each in link.rows_read(row)}:
            read[place] = Need.WHOLE if read.get(place) is Need.WHOLE else need
    records = {place: _record(project, *place) for place in sorted(read, key=lambda p: (p[0].rank, p[1]))}
    absent = {
        place: record.artifact for place, record in records.items() if not cache.intact(record.artifact)
    }
    if cache.remote:
        cache.remote.previewing = False
    recovered = cache.recover([(artifact, read[place]) for place, artifact in absent.items()])
    for (source, row), artifact in absent.items():
        if artifact.path not in recovered:
            raise _not_cached(project, source, row, "was evicted, or its file is missing or damaged")
    told = set()
    for (source, row), record in records.items():
        if not _is_current(source, row):
            source.steps.setdefault(row, Step(source, row)).outcome = record.outcome
            if source not in told:
                told.add(source)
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
