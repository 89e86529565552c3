"""What only the web UI asks. None runs a step, writes, or opens a pickle."""

import re
from contextlib import suppress

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.history import RunDetail
from barca.commands.reports.grid import first_states, grid_report, planned_states
from barca.commands.reports.overview import NO_NODES, overview_report
from barca.commands.reports.preview import preview_report
from barca.commands.reports.timeline import timeline_report
from barca.commands.reports.wording import Document
from barca.errors import NotFound, UsageError
from barca.planner.graph import NoNodes
from barca.planner.node_state import NodeState
from barca.planner.nodes import Node
from barca.planner.plan import Plan
from barca.planner.scope import Request
from barca.planner.selection import Selection
from barca.runtime.project import Project


class Overview(ProjectCommand[Document], frozen=True, kw_only=True):
    def execute(self, context: CommandContext) -> Document:
        try:
            with context.project(self.files) as project:
                return overview_report(project, project.plan(Request(command="status")))
        except NoNodes:
            return NO_NODES


class Grid(ProjectCommand[Document], frozen=True, kw_only=True):
    node: str
    known_keys: str = ""

    def execute(self, context: CommandContext) -> Document:
        with context.project(self.files) as project:
            ledger = project.cache.ledger
            going = set(filter(ledger.locks.is_held, numbers)) if (numbers := ledger.running()) else set()
            node = project.graph.find(self.node)
            # A run saves its sheets as it ends. Until then, a plan would look at each key's records.
            if going and node.is_cached and node.dimensions:
                plan = _narrowed(project, node, {dimension: [] for dimension in node.dimensions})
                if plan and (states := first_states(ledger, plan, plan.states[node.id], going)):
                    return grid_report(plan.states[node.id], states, self.known_keys)
            plan, state = _planned(project, self.node)
            return grid_report(state, planned_states(ledger, plan, state, going), self.known_keys)


class Preview(ProjectCommand[Document], frozen=True, kw_only=True):
    """`key` is a label, such as `month=3`."""

    node: str
    key: str = ""
    rows: int

    def execute(self, context: CommandContext) -> Document:
        with context.project(self.files) as project:
            plan, state = _planned(project, self.node, self.key)
            rows = state.rows if state.has_keys else ()
            row = next((row for row in rows if state.keys.label(row) == self.key), None)
            if row is None:
                raise NotFound(
                    f"{state.node.name} has no key {self.key!r}",
                    "Give key= as name=value, with commas between dimensions in the order of their names.",
                )
            return preview_report(project, plan, state, row, self.rows)


class Timeline(RunDetail, frozen=True, kw_only=True):
    def execute(self, context: CommandContext) -> Document:
        with context.ledger() as ledger:
            return timeline_report(ledger, self.run_id)


def _planned(project: Project, name: str, key: str = "") -> tuple[Plan, NodeState]:
    """With `key`, of that key alone where `--partition` could select it."""
    node = project.graph.find(name)
    dimensions = sorted(node.dimensions)
    parts = re.fullmatch(",".join(f"{re.escape(each)}=([^,]*)" for each in dimensions), key)
    plan = None
    if key and parts:
        selection = {each: [text] for each, text in zip(dimensions, parts.groups(), strict=True)}
        plan = _narrowed(project, node, selection)
    plan = plan or project.plan(Request(command="status", targets=[node.id]))
    return plan, plan.states[node.id]


def _narrowed(project: Project, node: Node, selection: Selection) -> Plan | None:
    with suppress(UsageError):
        return project.plan(Request(command="status", targets=[node.id], selection=selection))
    return None
