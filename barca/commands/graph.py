"""`barca graph`: the targets and everything upstream of them, each with its state."""

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.list_nodes import groups_of
from barca.commands.report import JsonObject
from barca.commands.status import StatusEntry, status_entries
from barca.planner.declarations.groups import Group
from barca.planner.graph import Graph
from barca.planner.scope import Request


class KeyCounts(JsonObject):
    total: int
    cached: int


class GraphNode(JsonObject):
    id: str
    name: str
    kind: str
    inputs: list[str]
    state: str  # as in `barca status`
    detail: str
    partitions: KeyCounts | None = None
    group: str | None = None


class GraphReport(JsonObject):
    targets: list[str]
    nodes: list[GraphNode]
    groups: list[Group]


class Lineage(ProjectCommand[GraphReport], frozen=True, kw_only=True):
    targets: list[str] = []

    def execute(self, context: CommandContext) -> GraphReport:
        with context.project(self.files) as project:
            plan = project.plan(Request(command="status", targets=self.targets))
            nodes = [_node(project.graph, entry) for entry in status_entries(project, plan)]
        return GraphReport(list(plan.scope.targets), nodes, groups_of(project.graph, plan.states))


def key_counts(entry: StatusEntry) -> KeyCounts | None:
    return KeyCounts(entry.partitions.total, entry.partitions.cached) if entry.partitions else None


def _node(graph: Graph, entry: StatusEntry) -> GraphNode:
    group, keys = graph.parents.get(entry.id), key_counts(entry)
    return GraphNode(entry.id, entry.name, entry.kind, entry.inputs, entry.state, entry.detail, keys, group)
