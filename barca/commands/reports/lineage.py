"""The results of `graph` and of `list --groups`."""

from collections.abc import Container

from msgspec import structs

from barca.commands.reports.wording import Document
from barca.planner.graph import Graph


def groups_report(graph: Graph) -> Document:
    return {"groups": groups_of(graph, graph.nodes)}


def lineage_report(graph: Graph, status: Document) -> Document:
    nodes = [_node(graph, entry) for entry in status["nodes"]]
    groups = groups_of(graph, {node["id"] for node in nodes})
    return {"targets": status["targets"], "nodes": nodes, "groups": groups}


def _node(graph: Graph, entry: Document) -> Document:
    cache, last = entry["cache"], entry["last_materialization"]
    state, detail = cache["state"], cache["detail"]
    if (check := entry.get("check")) and check["state"] != "pending":
        state, detail = check["state"], check.get("error", detail)
    elif cache["reason"] == "failed" or (state == "always_runs" and last and "error" in last):
        state, detail = "failed", last.get("error", detail).partition("\n")[0]
    node = {key: entry[key] for key in ("id", "name", "kind", "inputs")} | {"state": state, "detail": detail}
    if "partitions" in entry:
        node["partitions"] = {key: entry["partitions"][key] for key in ("total", "cached")}
    return node | ({"group": graph.parents[entry["id"]]} if entry["id"] in graph.parents else {})


def groups_of(graph: Graph, nodes: Container[str]) -> list[Document]:
    """Each comes after the groups in it, and keeps only the members that hold some of these nodes."""
    found: dict[str, Document] = {}
    for group in graph.groups.values():
        if members := [member for member in group.members if member in nodes or member in found]:
            found[group.id] = structs.asdict(group) | {"members": members}
    return list(found.values())
