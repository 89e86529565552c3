"""`make_plan`, which builds a plan and verifies that every artifact it will read exists.

Only needed artifacts are checked: the outputs, and the cached inputs of steps that will run. One that is
missing or damaged, both here and in the remote store, is *lost*. Its step has to run again, so that step's
inputs are needed in turn.
"""

from collections.abc import Iterable

from barca.planner.cache_reader import CacheReader, FetchMode
from barca.planner.node_state import NodeState, State
from barca.planner.nodes import LAZY_READERS
from barca.planner.outputs import rows_of_call
from barca.planner.plan import Plan
from barca.planner.progress import LISTED_KEYS, Progress
from barca.planner.records import Artifact
from barca.planner.scope import Scope

Row = tuple[NodeState, int]


def make_plan(scope: Scope, cache: CacheReader, progress: Progress) -> Plan:
    """Build a plan, and build it again for as long as that finds more lost artifacts."""
    while True:
        plan = Plan(scope, cache, progress)
        if has_needed_artifacts(plan):
            return plan


def has_needed_artifacts(plan: Plan) -> bool:
    """Return whether a plan that has not started has all its artifacts. If not, make a new plan."""
    if not plan.progress.executed:
        plan.expander.check_selection()
    return not find_lost(plan, [*output_rows(plan), *_inputs_of_due_steps(plan)]) and not plan.outdated


def output_rows(plan: Plan) -> list[Row]:
    """Return the results that the command delivers to the user, and which therefore have to exist."""
    rows: list[Row] = []
    for node_id in plan.scope.outputs:
        state = plan.states[node_id]
        if not state.opened or state.node.kind == "task":
            continue
        partly_evicted = node_id in plan.progress.partly_evicted or plan.cache.partly_evicted(node_id)
        if _is_loaded(plan, state) or partly_evicted or _sample_is_missing(plan, state):
            rows += [(state, index) for index in state.requested_rows]
    return rows


def is_listed(state: NodeState) -> bool:
    """Return whether the command's output lists the node's keys one by one."""
    return state.selected is not None or len(state.keys) <= LISTED_KEYS


def _is_loaded(plan: Plan, state: NodeState) -> bool:
    return plan.scope.request.loads or is_listed(state)


def _sample_is_missing(plan: Plan, state: NodeState) -> bool:
    """Check the first and last artifacts, which detects an emptied folder without checking every key."""
    cache, ids = plan.cache, state.index.ids
    samples = {next(filter(None, ids), 0), next(filter(None, reversed(ids)), 0)} - {0}
    found = [cache.record(record_id).artifact for record_id in samples]
    return not all(cache.stored(artifact) or cache.intact(artifact) for artifact in found)


def input_rows(state: NodeState, indexes: Iterable[int]) -> list[Row]:
    """Return the upstream results that these rows of a node load."""
    rows: list[Row] = []
    for link in state.links:
        if link.source.results and link.edge.loaded:
            for index in indexes:
                rows += [(link.source, row) for row in link.rows_read(index)]
                if not link.per_key:
                    break
    return rows


def is_run_here(plan: Plan, state: NodeState) -> bool:
    """Return whether the node is a task that this run executes, not one served from an earlier run."""
    served = state.node.id in plan.scope.pinned or (
        state.reusable and not plan.progress.has_run(state.node.id)
    )
    return state.node.kind == "task" and not served


def find_lost(plan: Plan, rows: list[Row], damaged: str = "") -> bool:
    """Check these results and the inputs of any that are lost, and return whether any was newly lost.

    `damaged` is the path of an artifact that is known to be damaged. A task is never rerun for its result:
    if that is gone, the downstream step fails.
    """
    cache, lost, checked = plan.cache, plan.progress.lost, set()
    before = len(lost)
    if damaged and cache.suspect(damaged):
        return False
    while rows:
        absent: list[tuple[NodeState, int, Artifact]] = []
        for state, index in rows:
            record_id = state.index.ids[index]
            if record_id and record_id not in checked and not is_run_here(plan, state):
                checked.add(record_id)
                artifact = (state.record or cache.record(record_id)).artifact
                if artifact.path == damaged or not cache.intact(artifact):
                    absent.append((state, index, artifact))
        if not absent:
            break
        needs, rows = _needs(plan), []
        wanted = [(artifact, needs[state]) for state, _, artifact in absent]
        recovered = cache.recover(wanted, fetch=plan.scope.request.executes)
        for state, index, artifact in absent:
            if artifact.path not in recovered:
                together = rows_of_call(state.keys, index) if state.node.outputs else [index]
                lost.update(filter(None, (state.index.ids[row] for row in together)))
                rows += input_rows(state, [index])
    return len(lost) > before


def _needs(plan: Plan) -> dict[NodeState, FetchMode]:
    """Return how much of each node's artifacts is needed. Newly lost steps are left to the next plan."""
    needs = dict.fromkeys(plan.states.values(), FetchMode.NOTHING)
    for link in (link for state in needs if state.steps for link in state.links if link.edge.loaded):
        lazy = link.edge.wanted.reader in LAZY_READERS and needs[link.source] is not FetchMode.INPUT
        needs[link.source] = FetchMode.RANGES if lazy else FetchMode.INPUT
    outputs = (plan.states[node] for node in plan.scope.outputs)
    return needs | {state: FetchMode.WHOLE for state in outputs if state.opened and _is_loaded(plan, state)}


def _inputs_of_due_steps(plan: Plan) -> list[Row]:
    rows: list[Row] = []
    for state in plan.states.values():
        if state.steps and any(link.source.results for link in state.links):
            rows += input_rows(
                state, [index for index, step in state.steps.items() if step.state is State.DUE]
            )
    return rows
