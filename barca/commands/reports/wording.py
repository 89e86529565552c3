"""The sentences and warnings that several reports share."""

from collections.abc import Sequence
from typing import Any

from barca.errors import UsageError, suggest
from barca.planner.node_state import StaleReason
from barca.planner.node_status import CHECK_FAILED, NodeStatus, node_statuses
from barca.planner.plan import Plan
from barca.planner.scope import Request
from barca.planner.variables import shown
from barca.runtime.project import Project

Document = dict[str, Any]
_DETAILS = {
    "task": "a task runs every time",
    "sensor": "a sensor is polled on every run",
    "refresh": "named in --refresh",
    "refresh_all": "--refresh-all",
    "artifact_missing": "its cached result is missing or damaged, and is needed",
    "evicted": "its cached result was evicted to stay under the cache limit, and is needed",
    "not_materialized": "nothing is cached for this code and these inputs",
}
_UNKNOWN = {
    "partitions_unknown": "its keys come from '{}', which has to run first",
    "sensor_output_unknown": "it depends on the value of the sensor '{}', which has not been polled",
    "cutoff_pending": "it depends on whether '{}' gives a new value",
    CHECK_FAILED: "it is stopped until the check '{}' passes",
}


def check_choices(given: list[str], option: str, valid: Sequence[str]) -> list[str]:
    found = [name.replace("-", "_") for name in given]
    for name in found:
        if name not in valid:
            raise UsageError(
                f"invalid value '{name}' for {option}",
                f"Use any of: {', '.join(valid)}.{suggest(name, list(valid))}",
            )
    return found


def detail(plan: Plan, node: str, why: StaleReason) -> str:
    if why.changed:
        more = f" (+{len(why.changed) - 1} more)" if len(why.changed) > 1 else ""
        return f"changed: {why.changed[0]}{more}"
    if node in plan.scope.following:
        return "it has not succeeded with this code and these inputs"
    if why.reason == "refresh_cascade":
        return f"below '{plan.scope.graph.nodes[plan.scope.forced[node][1]].name}', which is refreshed"
    return _DETAILS[why.reason]


def verdict_detail(plan: Plan, node: str, verdict: NodeStatus) -> str:
    if verdict.unknown:
        cached = verdict.total - verdict.will_run
        why = _UNKNOWN[verdict.unknown].format(plan.scope.graph.nodes[verdict.waits_for].name)
        return f"{cached} of {verdict.total} keys cached; for the rest, {why}" if cached else why
    return detail(plan, node, verdict.why) if verdict.reasons else "it has no keys"


def sensor_assumption(plan: Plan, node: str) -> str:
    names = sorted(f"'{sensor.node.name}'" for sensor in plan.states[node].sensors)
    return f"assumes no new value from {', '.join(names)}" if names else ""


def drift(project: Project, plan: Plan) -> dict[str, str]:
    """For each pinned node that would be computed again were it not Manual, the cause."""
    pinned = [
        n for n in plan.scope.order if n in plan.scope.pinned and project.graph.nodes[n].kind == "asset"
    ]
    if not pinned or plan.scope.tick:
        return {}
    unpinned = project.plan(Request(command="status", targets=pinned), pins=False)
    found = node_statuses(unpinned)
    return {
        n: verdict_detail(unpinned, n, found[n])
        for n in pinned
        if found[n].action != "cached" and not found[n].failed_check
    }


def warnings(plan: Plan) -> list[Document]:
    found = []
    for node_id, state in sorted(plan.states.items()):
        for edge in state.edges if state.node.unused else ():
            # A relation may be read through its view, and a sensor is often there only to trigger.
            excused = edge.wanted.reader == "duckdb" or plan.scope.graph.nodes[edge.upstream].kind == "sensor"
            if edge.parameter in state.node.unused and not excused:
                message = (
                    f"{node_id} never uses its input `{edge.parameter}`, which is loaded all the same. "
                    f"Remove it, or call it `_{edge.parameter}` to keep only the ordering"
                )
                found.append(
                    {"kind": "unused_input", "node": node_id, "param": edge.parameter, "message": message}
                )
    return found


def shown_env(values: dict[str, str | None]) -> dict[str, str | None]:
    return {name: shown(name, value) for name, value in values.items()}
