"""The results of `list`, `plan` and `history`."""

import math
from datetime import datetime
from itertools import islice

from barca.config import Settings
from barca.planner.graph import Graph
from barca.planner.plan import Plan
from barca.runtime.reports import wording
from barca.runtime.reports.steps import phases, plan_notes
from barca.runtime.reports.wording import Document
from barca.store.ledger import Ledger
from barca.store.runs import Run

LIST_FIELDS = ("id", "kind", "freshness", "schedule", "inputs", "env", "next_fire", "description", "tags")
RUN_FIELDS = (
    *(
        "run_id",
        "command",
        "target",
        "job",
        "files",
        "status",
        "started_at",
        "finished_at",
        "elapsed_seconds",
    ),
    *(
        "steps_total",
        "steps_executed",
        "steps_cached",
        "attempts",
        "triggered_by",
        "failure",
        "failed_node",
        "error",
    ),
)
RUN_STATUSES = ("success", "failed", "cancelled", "error", "running", "interrupted")


def list_report(settings: Settings, graph: Graph) -> Document:
    nodes = []
    for node in graph.nodes.values():
        entry: Document = {
            "id": node.id,
            "kind": node.kind,
            "freshness": node.freshness,
            "inputs": graph.inputs(node.id),
            "env": node.env,
        }
        if node.schedule:
            from barca.planner.cron import next_fire

            entry |= {
                "schedule": node.schedule.cron,
                "next_fire": str(next_fire(node.schedule.cron, datetime.now())),
            }
        tags = {str(name): str(value) for name, value in node.tags.items()}
        nodes.append(
            entry
            | {name: value for name, value in (("description", node.description), ("tags", tags)) if value}
        )
    return {"root": settings.root, "nodes": nodes}


def plan_report(settings: Settings, plan: Plan) -> Document:
    """Of a plan against an empty cache. A node whose keys come from a result is listed once."""
    found = phases(plan)
    steps: list[list[str]] = [[] for _ in range(max(found.values(), default=-1) + 1)]
    for node, table in plan.tables.items():
        steps[found[node]] += [node] * len(table.rows)
    return {
        "plan_version": 1,
        "total_steps": sum(map(len, steps)),
        "pool_size": settings.pool_size,
        "pool_source": settings.pool_source,
        "capacity": settings.capacity,
        "capacity_source": settings.capacity_source,
        "weights": {node: table.node.weight for node, table in plan.tables.items() if table.node.weight > 1},
        "phases": [
            {
                "reason": {"type": "fan_in", "node_id": each[0]} if number else {"type": "initial"},
                "streams": [{"stream_id": f"p{number}-w0", "steps": each}],
            }
            for number, each in enumerate(steps)
            if each
        ],
    } | plan_notes(plan)


def history_report(ledger: Ledger, statuses: list[str], limit: int | None) -> Document:
    runs = ledger.runs()
    matching = [run for run in runs if run.status in statuses] if statuses else list(islice(runs, limit))
    total = len(matching) if statuses else ledger.count("runs")
    return bounded({"runs": list(map(_run, matching[:limit]))}, "runs", limit, total)


def bounded(report: Document, key: str, limit: int | None, total: int | None = None) -> Document:
    total = len(report[key]) if total is None else total
    report |= {
        key: report[key][:limit],
        "total": total,
        "truncated": total > (math.inf if limit is None else limit),
    }
    if report["truncated"]:
        report["hint"] = f"showing {limit} of {total} {key}; pass --limit N, or --all"
    return report


def _run(run: Run) -> Document:
    return {
        "run_id": run.run_id,
        "command": run.command,
        "target": run.target,
        "job": run.job,
        "files": run.files,
        "status": run.status,
        "started_at": wording.utc(run.started),
        "finished_at": run.finished and wording.utc(run.finished),
        "elapsed_seconds": run.finished and run.finished - run.started,
        "steps_total": run.steps_total,
        "steps_executed": run.steps_executed,
        "steps_cached": run.steps_cached,
        "attempts": run.attempts,
        "triggered_by": run.triggered_by,
        "failure": run.failed_node and {"node": run.failed_node, "error": run.error},
        "failed_node": run.failed_node,
        "error": run.error,
    }
