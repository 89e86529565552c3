"""The result of `status`: each node's cache state and why, its last run, and the shape of its result."""

import json
from collections import Counter

from barca.commands.reports import checks, wording
from barca.commands.reports.wording import Document
from barca.planner.node_state import NodeState, step_id
from barca.planner.node_status import NodeStatus, node_statuses
from barca.planner.plan import Plan
from barca.planner.records import Artifact, Record
from barca.runtime.project import Project
from barca.store import artifacts
from barca.text.formats import utc

STATES = ("cached", "unsynced", "stale", "never_run", "partial", "unknown", "always_runs")
STATUS_FIELDS = (
    *("id", "name", "kind", "inputs", "partitioned", "cache", "partitions", "last_materialization"),
    *("last_bytes_change", "shape", "env", "schedule", "check", "checks", "local"),
)


def status_report(project: Project, plan: Plan, sample: int) -> Document:
    found, drift = node_statuses(plan), wording.drift(project, plan)
    nodes = [
        _node(project, plan, node_state, found[node], drift.get(node), sample)
        for node, node_state in plan.states.items()
    ]
    if project.settings.remote:
        from barca.runtime.uploads import mark_unsynced

        mark_unsynced(project, plan, nodes)
    if any(node_state.node.schedule for node_state in plan.states.values()):
        from barca.commands.schedule_status import add_schedules

        add_schedules(project, nodes)
    counts, targets = Counter(node["cache"]["state"] for node in nodes), list(plan.scope.targets)
    return {
        "target": targets[0] if len(targets) == 1 else None,
        "targets": targets,
        "root": project.settings.root,
        "nodes": nodes,
        "summary": {state: counts[state] for state in STATES},
    }


def needs_attention(node: Document) -> bool:
    state, last = node["cache"]["state"], node["last_materialization"]
    if (schedule := node.get("schedule")) and (schedule["failing"] or schedule["paused"]):
        return True
    return bool(last and last["status"] == "failed") if state == "always_runs" else state != "cached"


def _node(
    project: Project, plan: Plan, state: NodeState, verdict: NodeStatus, drift: str | None, sample: int
) -> Document:
    node, known = state.node, plan.cache
    history = known.history(node.id)
    last = state.record
    if history.last and not (last and last.id == history.last):
        last = known.record(history.last)
    served = state.record or last
    if node.dimensions and state.opened and (newest := max(state.index.ids, default=0)):
        served = known.record(newest)  # after a revert, the last result is no longer served
    entry: Document = {
        "id": node.id,
        "name": node.name,
        "kind": node.kind,
        "inputs": project.graph.inputs(node.id),
        "partitioned": bool(node.dimensions),
        "env": node.env,
        "cache": _cache(plan, state, verdict, last, drift),
        "last_materialization": last and materialization_of(last),
        "shape": None
        if node.kind == "check"
        else served and served.outcome.artifact and shape_of(project, served.artifact, sample),
    } | checks.judged(plan, state)
    if not node.dimensions and state.opened:
        if served and verdict.action == "cached":
            entry["cache"] |= {"run_hash": served.run_hash, "artifact": served.artifact.path}
        elif state.steps and state.steps[0].run_hash:
            entry["cache"]["run_hash"] = state.steps[0].run_hash
    if node.dimensions and state.has_keys and not verdict.unknown:
        missing = {state.keys.label(row): list(why.changed) for row, why in verdict.reasons.items()}
        entry["partitions"] = {
            "total": verdict.total,
            "cached": verdict.total - verdict.will_run,
            "missing": verdict.will_run,
            "missing_keys": list(missing),
        }
        if changed := {key: what for key, what in missing.items() if what}:
            entry["partitions"]["changed"] = changed
    if history.bytes_changed:
        record = known.record(history.bytes_changed)
        entry["last_bytes_change"] = {
            "node_id": step_id(record.node, record.key),
            "run_hash": record.run_hash,
            "content_hash": record.artifact.digest,
            "created_at": utc(record.created),
        }
    return entry


def _cache(
    plan: Plan, node_state: NodeState, verdict: NodeStatus, last: Record | None, drift: str | None
) -> Document:
    node, why = node_state.node, verdict.why

    def state(name: str, reason: str, detail: str) -> Document:
        return {"state": name, "reason": reason, "detail": detail} | (
            {"changed": list(why.changed)} if why.changed else {}
        )

    if drift and verdict.action == "cached":
        return state("stale", "changed", f"{drift}; Manual, so its last result is served until --refresh")
    if verdict.action == "cached":
        return state("cached", "materialized", wording.sensor_assumption(plan, node.id) or "up to date")
    detail = wording.verdict_detail(plan, node.id, verdict)
    if not node.is_cached and not verdict.failed_check:
        return state("always_runs", node.kind, detail)
    if verdict.unknown:
        return state("unknown", verdict.unknown, detail)
    if verdict.action == "partial":
        return state(
            "partial",
            "partitions_missing",
            f"{verdict.total - verdict.will_run} of {verdict.total} keys cached; {detail}",
        )
    if node.kind == "check":
        last = next(iter(node_state.failures.values()), None)
    if (
        last
        and last.outcome.failure
        and any(step.run_hash == last.run_hash for step in node_state.steps.values())
    ):
        return state(
            "stale" if node_state.results else "never_run", "failed", "failed: " + last.outcome.failure.error
        )
    if not node_state.results:
        return state("never_run", "no_record", "it has never succeeded")
    if why.reason in ("artifact_missing", "evicted"):
        return state("stale", why.reason, detail)
    if verdict.waits_for and all(cause.startswith("input ") for cause in why.changed):
        return state(
            "stale",
            "upstream_stale",
            f"its input '{plan.scope.graph.nodes[verdict.waits_for].name}' will run",
        )
    return state("stale", "changed", detail)


def materialization_of(record: Record) -> Document:
    outcome = record.outcome
    entry: Document = {
        "status": "failed" if outcome.failure else "success",
        "created_at": utc(record.created),
        "elapsed_seconds": outcome.elapsed,
        "run_hash": record.run_hash,
        **dict.fromkeys(("artifact", "format", "size_bytes")),
    }
    if artifact := outcome.artifact:
        entry |= {
            "artifact": artifact.path,
            "format": artifact.format,
            "size_bytes": artifact.size,
            "content_hash": artifact.digest,
        }
    if failure := outcome.failure:
        entry["error"] = "\n".join(filter(None, (failure.error, failure.traceback)))
    if record.key:
        entry["partition"] = record.key
    if record.accepted:
        entry["accepted"] = True
    return entry


def shape_of(project: Project, artifact: Artifact, sample: int) -> Document:
    from barca.store import values

    root = project.settings.root
    try:
        shape = artifact.shape or values.shape_of_json(json.loads(artifacts.read_bytes(root, artifact)))
        if sample and artifact.format != "pickle":
            if not artifacts.intact(root, artifact):
                raise artifacts.Damaged(artifact)
            shape = shape | {"sample": values.sample(f"{root}/{artifact.path}", artifact.format, sample)}
    except artifacts.Damaged:
        if project.cache.stored(artifact):
            return artifact.shape or {"note": "its file is in the store"}
        return {"note": "its file is missing or damaged"}
    return shape
