"""What a tick of a schedule is about.

Its run updates the scheduled node as `get` or `run` would, and every `Always` node below it. The
walk down passes a `Manual` node and stops at one with a schedule of its own. Any task beyond the
scheduled node's own cone only *follows*: it runs if its code or inputs differ from its last success.
"""

from barca.planner.graph import Graph
from barca.planner.nodes import Node


def updated_by(graph: Graph, scheduled: Node) -> list[str]:
    """The scheduled node, then the `Always` nodes below it."""
    reached = {scheduled.id: scheduled}
    for node in graph.nodes.values():
        if node.kind == "check":  # it joins whichever run has its node
            continue
        if not node.schedule and any(edge.upstream in reached for edge in graph.edges[node.id]):
            reached[node.id] = node
    return [node.id for node in reached.values() if node is scheduled or node.freshness == "always"]


def keeps_to_its_own_ticks(node: Node, scheduled: Node) -> bool:
    """Another schedule's task acts only at its own times, so a tick reads its last result."""
    return node.kind == "task" and node.schedule is not None and node is not scheduled
