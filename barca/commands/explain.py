"""What several reports say about a plan: why a node will run, its checks, and what to run next."""

import shlex

from barca.commands.report import JsonObject
from barca.planner.graph import Graph
from barca.planner.keys import text_of
from barca.planner.node_state import NodeState, StaleReason
from barca.planner.node_status import CHECK_FAILED, NodeStatus, node_statuses
from barca.planner.nodes import Mode, Node
from barca.planner.plan import EXPLAINED_KEYS, Plan
from barca.planner.records import Record
from barca.planner.scope import Request
from barca.runtime.project import Project

_STALE_REASONS = {
    "task": "a task runs every time",
    "sensor": "a sensor is polled on every run",
    "refresh": "named in --refresh",
    "refresh_all": "--refresh-all",
    "artifact_missing": "its cached result is missing or damaged, and is needed",
    "evicted": "its cached result was evicted to stay under the cache limit, and is needed",
    "not_materialized": "nothing is cached for this code and these inputs",
}
_UNKNOWN_REASONS = {
    "partitions_unknown": "its keys come from '{}', which has to run first",
    "sensor_output_unknown": "it depends on the value of the sensor '{}', which has none yet",
    "cutoff_pending": "it depends on whether '{}' gives a new value",
    CHECK_FAILED: "it is stopped until the check '{}' passes",
}


class CheckInfo(JsonObject):
    """What a data check tests and, in a report that has a plan, how it did on the current result."""

    of: str
    blocking: bool
    state: str | None = None
    failures: int | None = None
    error: str | None = None
    failed_keys: list[str] | None = None


class PlanWarning(JsonObject):
    kind: str
    node: str
    param: str
    message: str


class SelectedKeys(JsonObject):
    id: str
    selected: int | None  # None until the node's keys are known
    skipped: int | None


class PartitionSelection(JsonObject):
    """What `--partition` selected, and the nodes that it leaves out."""

    selection: dict[str, list[str]]
    nodes: list[SelectedKeys]
    skipped_nodes: list[str]


def describe_reason(plan: Plan, node: str, why: StaleReason) -> str:
    """Say in words why a step has to run."""
    if why.changed:
        more = f" (+{len(why.changed) - 1} more)" if len(why.changed) > 1 else ""
        return f"changed: {why.changed[0]}{more}"
    if node in plan.scope.conditional_tasks and node not in plan.scope.retried_tasks:
        return "it has not succeeded with this code and these inputs"
    if why.reason == "refresh_cascade":
        refreshed = plan.scope.graph.nodes[plan.scope.forced[node][1]]
        return f"downstream of '{refreshed.name}', which is refreshed"
    return _STALE_REASONS[why.reason]


def describe_status(plan: Plan, node: str, status: NodeStatus) -> str:
    """Say in words why a node will run, or why that is not known yet."""
    if status.unknown:
        cached = status.total - status.will_run
        why = _UNKNOWN_REASONS[status.unknown].format(plan.scope.graph.nodes[status.waits_for].name)
        return f"{cached} of {status.total} keys cached; for the rest, {why}" if cached else why
    return describe_reason(plan, node, status.why) if status.reasons else "it has no keys"


def sensor_assumption(plan: Plan, node: str) -> str:
    """Name the sensors that could still make a cached node stale, since a preview polls none."""
    names = sorted(f"'{sensor.node.name}'" for sensor in plan.states[node].sensors)
    return f"assumes no new value from {', '.join(names)}" if names else ""


def stale_manual_assets(project: Project, plan: Plan) -> dict[str, str]:
    """Map each Manual asset that would otherwise be recomputed to the reason."""
    pinned = [
        n for n in plan.scope.order if n in plan.scope.pinned and project.graph.nodes[n].kind == "asset"
    ]
    if not pinned or plan.scope.tick:
        return {}
    unpinned = project.plan(Request(command="status", targets=pinned), pins=False)
    found = node_statuses(unpinned)
    return {
        n: describe_status(unpinned, n, found[n])
        for n in pinned
        if found[n].action != "cached" and not found[n].failed_check
    }


def plan_warnings(plan: Plan) -> list[PlanWarning]:
    """Warn about each input that a step loads and never uses."""
    found = []
    for node_id, state in sorted(each for each in plan.states.items() if each[1].node.unused):
        for edge in state.edges:
            # A relation may be read through its view, and a sensor is often there only to trigger.
            exempt = edge.wanted.reader == "duckdb" or plan.scope.graph.nodes[edge.upstream].kind == "sensor"
            if edge.parameter in state.node.unused and not exempt:
                message = (
                    f"{node_id} never uses its input `{edge.parameter}`, which is still loaded. "
                    f"Remove it, or call it `_{edge.parameter}` to keep only the ordering"
                )
                found.append(PlanWarning("unused_input", node_id, edge.parameter, message))
    return found


def partition_selection(plan: Plan) -> PartitionSelection | None:
    scope = plan.scope
    if not scope.request.selection:
        return None
    return PartitionSelection(
        selection={
            name: [piece for text in texts for piece in text.split(",")]
            for name, texts in scope.request.selection.items()
        },
        nodes=[
            SelectedKeys(node, None, None)
            if state.selected is None
            else SelectedKeys(node, len(state.selected), len(state.keys) - len(state.selected))
            for node, state in plan.states.items()
            if node in scope.narrowed
        ],
        skipped_nodes=[node for node in scope.order if node in scope.skipped],
    )


def phases(plan: Plan) -> dict[str, int]:
    """Map each node to its phase: how many times the plan waits for a whole result before reaching it."""
    found: dict[str, int] = {}
    by_value = {node for node, state in plan.states.items() if state.node.by_value}
    waiting = (Mode.COLLECT, Mode.SOURCE)
    for node, state in plan.states.items():
        phase = 0
        for edge in state.edges:
            if edge.upstream in found:
                after = found[edge.upstream] + (edge.mode in waiting or edge.upstream in by_value)
                phase = after if after > phase else phase
        found[node] = phase
    return found


def declared_check(graph: Graph, node: Node) -> CheckInfo | None:
    """Describe a check from its source alone. Any other node gives None."""
    return CheckInfo(graph.checked(node.id).id, node.blocking) if node.kind == "check" else None


def check_result(plan: Plan, state: NodeState) -> CheckInfo | None:
    """Describe a check with its outcome on the current result. Any other node gives None."""
    if check := declared_check(plan.scope.graph, state.node):
        check.state = "failed" if state.failures else "passed" if state.ended else "pending"
        check.failures = len(state.failures)
        if state.failures:
            check.error = error_of(state.failures[min(state.failures)])
        if state.failures and state.node.dimensions:
            check.failed_keys = list(map(state.keys.label, sorted(state.failures)[:EXPLAINED_KEYS]))
    return check


def error_of(failed: Record) -> str:
    assert failed.outcome.failure
    return failed.outcome.failure.error


def command_to_compute(project: Project, node: Node) -> str:
    """Return the command line that brings a node up to date, for the user to copy."""
    name = _unique_name(project, node)
    manual = node.kind == "asset" and node.freshness == "manual"
    return _command(project, ["run" if node.kind == "task" else "get", name, *["--refresh", name] * manual])


def command_to_debug(project: Project, state: NodeState, row: int) -> str:
    """Return the command line that debugs one step, for the user to copy."""
    words = ["debug", _unique_name(project, state.node)]
    for dimension, part in zip(state.keys.dimensions, state.keys.parts(row), strict=True):
        words += ["--partition", f"{dimension}={text_of(part)}"]
    return _command(project, words)


def _unique_name(project: Project, node: Node) -> str:
    uses = sum(node.name in (each.name, each.function) for each in project.graph.nodes.values())
    return node.id if uses > 1 else node.name


def _command(project: Project, words: list[str]) -> str:
    settings = project.settings
    return shlex.join(["barca", *words, *["--env", settings.env] * (settings.env_source == "--env")])
