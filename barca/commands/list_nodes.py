"""`barca list`: a project's nodes or groups, read from its source alone."""

import time
from collections.abc import Container
from datetime import datetime

from msgspec import structs

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.explain import CheckInfo, declared_check
from barca.commands.report import JsonObject, Page
from barca.planner.declarations.groups import Group
from barca.planner.graph import Graph
from barca.planner.nodes import Node
from barca.runtime.graphs import read_graph


class ListEntry(JsonObject):
    id: str
    kind: str
    freshness: str
    inputs: list[str]
    env: list[str]
    check: CheckInfo | None = None
    checks: list[str] | None = None
    schedule: str | None = None
    next_fire: str | None = None  # in local time
    description: str | None = None
    tags: dict[str, str] = {}
    params: list[str] = []


class ListReport(Page):
    root: str
    nodes: list[ListEntry]


class GroupsReport(JsonObject):
    groups: list[Group]


class ListNodes(ProjectCommand[ListReport], frozen=True, kw_only=True):
    def execute(self, context: CommandContext) -> ListReport:
        graph = read_graph(context.settings, self.files, tolerant=context.settings.served)
        return ListReport(context.settings.root, [_entry(graph, node) for node in graph.nodes.values()])


class ListGroups(ProjectCommand[GroupsReport], frozen=True, kw_only=True):
    def execute(self, context: CommandContext) -> GroupsReport:
        graph = read_graph(context.settings, self.files, tolerant=context.settings.served)
        return GroupsReport(groups_of(graph, graph.nodes))


def groups_of(graph: Graph, nodes: Container[str]) -> list[Group]:
    """Return the groups that contain any of `nodes`, without their other members, innermost first."""
    found: dict[str, Group] = {}
    for group in graph.groups.values():
        if members := [member for member in group.members if member in nodes or member in found]:
            found[group.id] = structs.replace(group, members=members)
    return list(found.values())


def tags_of(node: Node) -> dict[str, str]:
    return {str(name): str(value) for name, value in node.tags.items()}


def _entry(graph: Graph, node: Node) -> ListEntry:
    entry = ListEntry(
        id=node.id,
        kind=node.kind,
        freshness=node.freshness,
        inputs=graph.inputs(node.id),
        env=node.env,
        check=declared_check(graph, node),
        checks=graph.checks.get(node.id),
        description=node.description or None,
        tags=tags_of(node),
        params=[each.name for each in node.params],
    )
    if node.schedule:
        from barca.planner.declarations.cron import next_fire

        entry.schedule = node.schedule.cron
        entry.next_fire = str(datetime.fromtimestamp(next_fire(node.schedule.cron, time.time())))
    return entry
