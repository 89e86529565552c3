"""`list`, `plan` and `status`: they run no step and write nothing."""

from barca.commands.base import CommandContext, Count, ProjectCommand
from barca.commands.reports.listing import list_report, plan_report
from barca.commands.reports.status import STATES, needs_attention, status_report
from barca.commands.reports.wording import Document, check_choices
from barca.planner.graph import Graph
from barca.planner.scope import Request
from barca.planner.selection import Selection
from barca.runtime.project import Project
from barca.store.ledger.ledger import Ledger


class ListNodes(ProjectCommand[Document], frozen=True, kw_only=True):
    def execute(self, context: CommandContext) -> Document:
        settings = context.settings
        return list_report(settings, Graph(settings, self.files, tolerant=settings.served))


class ColdPlan(ProjectCommand[Document], frozen=True, kw_only=True):
    """The steps that would run with an empty cache."""

    selection: Selection = {}

    def execute(self, context: CommandContext) -> Document:
        settings = context.settings
        project = Project(settings, self.files, Ledger(settings.root, None))
        report = plan_report(settings, project.plan(Request(command="status", selection=self.selection)))
        for warning in report["warnings"]:
            context.observer.note(f"warning: {warning['message']}")
        return report


class Status(ProjectCommand[Document], frozen=True, kw_only=True):
    targets: list[str] = []
    sample: Count = 0
    states: list[str] = []
    problems: bool = False

    def execute(self, context: CommandContext) -> Document:
        check_choices(self.states, "--state", STATES)
        with context.project(self.files) as project:
            plan = project.plan(Request(command="status", targets=self.targets))
            return self.filtered(status_report(project, plan, self.sample))

    def filtered(self, report: Document) -> Document:
        states = check_choices(self.states, "--state", STATES)
        if not (states or self.problems):
            return report
        kept = [node for node in report["nodes"] if not states or node["cache"]["state"] in states]
        filters = {"states": states, "problems": self.problems}
        return report | {
            "nodes": list(filter(needs_attention, kept)) if self.problems else kept,
            "filter": {name: given for name, given in filters.items() if given},
        }
