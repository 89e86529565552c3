"""`graph` and `list --groups`: how a project's nodes are joined and arranged."""

from barca.planner.graph import Graph
from barca.planner.scope import Request
from barca.runtime.questions import AboutSource, Occasion
from barca.runtime.reports.lineage import groups_report, lineage_report
from barca.runtime.reports.status import status_report
from barca.runtime.reports.wording import Document


class ListGroups(AboutSource, frozen=True, kw_only=True):
    def answer(self, occasion: Occasion) -> Document:
        settings = occasion.settings
        return groups_report(Graph(settings, self.files, tolerant=settings.served))


class Lineage(AboutSource, frozen=True, kw_only=True):
    """The targets and all above them, each with its state."""

    targets: list[str] = []

    def answer(self, occasion: Occasion) -> Document:
        with occasion.project(self.files) as project:
            plan = project.plan(Request(command="status", targets=self.targets))
            return lineage_report(project.graph, status_report(project, plan, 0))
