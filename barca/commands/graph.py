"""`graph` and `list --groups`: how a project's nodes are joined and arranged."""

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.reports.lineage import groups_report, lineage_report
from barca.commands.reports.status import status_report
from barca.commands.reports.wording import Document
from barca.planner.graph import Graph
from barca.planner.scope import Request


class ListGroups(ProjectCommand[Document], frozen=True, kw_only=True):
    def execute(self, context: CommandContext) -> Document:
        settings = context.settings
        return groups_report(Graph(settings, self.files, tolerant=settings.served))


class Lineage(ProjectCommand[Document], frozen=True, kw_only=True):
    """The targets and all above them, each with its state."""

    targets: list[str] = []

    def execute(self, context: CommandContext) -> Document:
        with context.project(self.files) as project:
            plan = project.plan(Request(command="status", targets=self.targets))
            return lineage_report(project.graph, status_report(project, plan, 0))
