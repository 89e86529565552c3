"""`graph` and `list --groups`: how a project's nodes are joined and arranged."""

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.reports.lineage import groups_report, lineage_report
from barca.commands.reports.status import status_report
from barca.commands.reports.wording import Document
from barca.planner.graph import Graph
from barca.planner.scope import Request


class ListGroups(ProjectCommand, frozen=True, kw_only=True):
    def answer(self, occasion: CommandContext) -> Document:
        settings = occasion.settings
        return groups_report(Graph(settings, self.files, tolerant=settings.served))


class Lineage(ProjectCommand, frozen=True, kw_only=True):
    """The targets and all above them, each with its state."""

    targets: list[str] = []

    def answer(self, occasion: CommandContext) -> Document:
        with occasion.project(self.files) as project:
            plan = project.plan(Request(command="status", targets=self.targets))
            return lineage_report(project.graph, status_report(project, plan, 0))
