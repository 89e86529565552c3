"""A summary per node of a plan that has not run, as shown by `--dry-run` and `status`."""

from itertools import islice

from msgspec import Struct

from barca.planner.node_state import NodeState, StaleReason, State
from barca.planner.nodes import Mode
from barca.planner.plan import EXPLAINED_KEYS, Plan
from barca.planner.planning import make_plan
from barca.planner.progress import Progress
from barca.planner.staleness import differences

CHECK_FAILED = "check_failed"


class NodeStatus(Struct):
    action: str  # "cached", "run", "partial" or "unknown"
    total: int = 1
    will_run: int = 0  # for "unknown", the number that may run
    reasons: dict[int, StaleReason] = {}  # for the first of the rows that will run
    waits_for: str = ""  # the upstream node that has to run first
    unknown: str = ""  # why the action is unknown until then

    @property
    def why(self) -> StaleReason:
        """The reason for the first row that will run."""
        return next(iter(self.reasons.values()), StaleReason(self.unknown))

    @property
    def failed_check(self) -> str:
        """The id of the upstream check that has failed, if any."""
        return self.waits_for if self.unknown == CHECK_FAILED else ""


def node_statuses(plan: Plan) -> dict[str, NodeStatus]:
    found = _statuses(plan)
    if plan.scope.not_cascaded:
        # With --no-cascade, downstream nodes are pending in the plan, but will ignore the new results.
        after = _statuses(make_plan(plan.scope, plan.cache, Progress(as_if_refreshed=True)))
        found |= {n: after[n] for n in plan.scope.not_cascaded if n in found and not found[n].unknown}
    return found


def _statuses(plan: Plan) -> dict[str, NodeStatus]:
    found: dict[str, NodeStatus] = {}
    for node_id, state in plan.states.items():
        found[node_id] = _status_of(plan, state, found)
    return found


def _status_of(plan: Plan, state: NodeState, upstream: dict[str, NodeStatus]) -> NodeStatus:
    node = state.node
    may_be_skipped = node.is_cached or (state.reusable and plan.scope.request.command != "accept")
    if state.ended and may_be_skipped:
        return NodeStatus("cached", len(state.rows))
    unsettled = [
        edge
        for edge in state.edges
        if edge.upstream in upstream and not state.waits_at(plan.states[edge.upstream]).ended
    ]
    has_keys = state.has_keys
    if not state.opened or any(step.state is State.BLOCKED for step in state.steps.values()):
        for edge in unsettled:
            if (
                check := state.waits_at(plan.states[edge.upstream]).failed_check
                or upstream[edge.upstream].failed_check
            ):
                return _unknown(state, check, CHECK_FAILED)
    if not may_be_skipped and has_keys:
        return NodeStatus(
            "run",
            len(state.rows),
            len(state.rows),
            dict.fromkeys(state.rows[:EXPLAINED_KEYS], StaleReason(node.kind)),
        )
    undecided = not state.opened or any(not step.run_hash for step in state.steps.values())
    for edge in unsettled if undecided and (node.id not in plan.scope.forced or not has_keys) else ():
        source = plan.states[edge.upstream].node
        by_value = (
            "sensor_output_unknown" if source.kind == "sensor" else "cutoff_pending" if source.cutoff else ""
        )
        if reason := upstream[edge.upstream].unknown or (
            "partitions_unknown" if edge.mode is Mode.SOURCE else by_value
        ):
            first = upstream[edge.upstream]
            return _unknown(state, first.waits_for if first.unknown else edge.upstream, reason)
    rows = state.steps if state.opened else state.rows
    decided = plan.reasons.get(node.id, {})
    waits_for = unsettled[0].upstream if unsettled else ""
    reasons = {
        row: decided.get(row) or _pending_reason(plan, state, row, waits_for)
        for row in islice(rows, EXPLAINED_KEYS)
    }
    action = "run" if len(rows) == len(state.rows) else "partial"
    return NodeStatus(action, len(state.rows), len(rows), reasons, waits_for)


def _unknown(state: NodeState, waits_for: str, reason: str) -> NodeStatus:
    total = len(state.rows) if state.has_keys else 1
    return NodeStatus("unknown", total, len(state.steps) if state.opened else total, {}, waits_for, reason)


def _pending_reason(plan: Plan, state: NodeState, row: int, waits_for: str) -> StaleReason:
    if state.node.id in plan.scope.forced:
        return StaleReason(plan.scope.forced[state.node.id][0])
    if not state.node.is_cached:
        return StaleReason(state.node.kind)
    candidates = plan.cache.candidates(state.node.id, state.keys.label(row))
    if not candidates:
        return StaleReason("not_materialized")
    if candidates[0][1] in plan.progress.lost and plan.cache.evicted(candidates[0][1]):
        return StaleReason("evicted")  # it was a hit until its file was looked for
    changed = differences(plan.cache, state, plan.cache.record(candidates[0][1]), row)
    return StaleReason(
        "not_materialized", tuple(dict.fromkeys((*changed, *([f"input {waits_for}"] if waits_for else ()))))
    )
