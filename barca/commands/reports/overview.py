"""The project as the web UI shows it: `status`, cut into a line for each node and the rest about it.

A check is part of the node that it checks, and no node of its own.
"""

from barca.commands.reports.failures import failed_rows, failure_entry, standing_failures
from barca.commands.reports.lineage import groups_of
from barca.commands.reports.status import status_report
from barca.commands.reports.wording import Document
from barca.planner.node_status import CHECK_FAILED
from barca.planner.nodes import Node
from barca.planner.observed import FILE, ON_DISK
from barca.planner.plan import Plan
from barca.runtime.project import Project

NO_NODES: Document = {"nodes": [], "groups": [], "load_errors": [], "details": {}, "watched": []}
_MOST_WATCHED = 2000


def overview_report(project: Project, plan: Plan) -> Document:
    """`watched` has what was read to decide all this, as the `(kind, name)` of evidence."""
    graph, ledger = project.graph, project.cache.ledger
    entries = {entry["id"]: entry for entry in status_report(project, plan, sample=0)["nodes"]}
    failures = standing_failures(ledger, plan)
    nodes, details = [], {}
    stopped: dict[str, str] = {}  # by node, the name of the failed one that it is or needs
    for node_id, entry in entries.items():
        node = graph.nodes[node_id]
        if node.kind == "check":
            continue
        failed = list(failed_rows(plan.states[node_id], failures).values())
        checks = [
            {"id": each, "name": graph.nodes[each].name} | entries[each]["check"]
            for each in entry.get("checks", ())
        ]
        details[node_id] = entry | {
            "place": node.place,
            "description": node.description,
            "tags": {str(name): str(value) for name, value in node.tags.items()},
            "freshness": node.freshness,
            "checks": checks,
            "failure": failure_entry(ledger, failed[0]) if failed else None,
        }
        line = _line(node, entry, checks) | {"failed": len(failed)}
        culprit = next((stopped[each] for each in entry["inputs"] if each in stopped), None)
        if failed:
            stopped[node_id] = node.name
        elif culprit and line["state"] in ("stale", "never_run", "partial", "unknown"):
            stopped[node_id] = culprit
            line |= {"state": "blocked", "detail": f"it needs '{culprit}', which failed"}
        nodes.append(line)
    read = [item for item in project.cache.changes.looked_at if item[0] in ON_DISK]
    return {
        "nodes": nodes,
        "groups": groups_of(graph, details),
        "load_errors": [{"file": fault.file, "error": fault.error.message} for fault in graph.faults],
        "details": details,
        "watched": [(FILE, path) for path in graph.modules.paths_read] + read[:_MOST_WATCHED],
    }


def _line(node: Node, entry: Document, checks: list[Document]) -> Document:
    cache, last, keys = entry["cache"], entry["last_materialization"], entry.get("partitions")
    state, detail = cache["state"], cache["detail"]
    if stopping := [check for check in checks if check["blocking"] and check["state"] == "failed"]:
        state, detail = CHECK_FAILED, f"{stopping[0]['name']}: {stopping[0]['error']}"
    elif cache["reason"] == CHECK_FAILED:
        state = "blocked"
    elif state == "unknown" and not last:
        state = "never_run"
    return {
        **{name: entry[name] for name in ("id", "name", "kind", "inputs", "partitioned")},
        "state": state,
        "detail": detail.partition("\n")[0][:200],
        "keys": keys and {name: keys[name] for name in ("total", "cached")},
        "last": last and {name: last[name] for name in ("created_at", "elapsed_seconds")},
        "schedule": node.schedule and node.schedule.cron,
        "checks": {check["id"]: check["state"] for check in checks} or None,
    }
