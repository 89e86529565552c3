"""The results of `list` and `plan`."""

import math
import time
from datetime import datetime

from barca.commands.reports import checks
from barca.commands.reports.steps import phases, plan_notes
from barca.commands.reports.wording import Document
from barca.planner.graph import Graph
from barca.planner.plan import Plan
from barca.settings.config import Settings

LIST_FIELDS = (
    *("id", "kind", "freshness", "schedule", "inputs", "env", "next_fire", "description", "tags"),
    *("check", "checks"),
)


def list_report(settings: Settings, graph: Graph) -> Document:
    nodes = []
    for node in graph.nodes.values():
        entry: Document = {
            "id": node.id,
            "kind": node.kind,
            "freshness": node.freshness,
            "inputs": graph.inputs(node.id),
            "env": node.env,
        } | checks.declared(graph, node)
        if node.schedule:
            from barca.planner.declarations.cron import next_fire

            entry |= {
                "schedule": node.schedule.cron,
                "next_fire": str(datetime.fromtimestamp(next_fire(node.schedule.cron, time.time()))),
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
    for node, state in plan.states.items():
        steps[found[node]] += [node] * len(state.rows)
    return {
        "plan_version": 1,
        "total_steps": sum(map(len, steps)),
        "pool_size": None if settings.follows_cluster else settings.pool_size,
        "pool_source": settings.pool_source,
        "capacity": None if settings.follows_cluster else settings.capacity,
        "capacity_source": settings.capacity_source,
        "weights": {node: state.node.weight for node, state in plan.states.items() if state.node.weight > 1},
        "phases": [
            {
                "reason": {"type": "fan_in", "node_id": each[0]} if number else {"type": "initial"},
                "streams": [{"stream_id": f"p{number}-w0", "steps": each}],
            }
            for number, each in enumerate(steps)
            if each
        ],
    } | plan_notes(plan)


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
