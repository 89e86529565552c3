"""What a server's scheduler asks: what the source schedules now, and how some of those nodes stand."""

from msgspec import Struct, to_builtins

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.reports.wording import Document
from barca.commands.schedule_status import running, sight
from barca.commands.timetable import Job, ScheduleStatus
from barca.errors import UsageError
from barca.planner.declarations.decorators import BadCron
from barca.runtime.project import Project, bare_ledger
from barca.store.schedules import JobState


class LoadError(Struct, frozen=True):
    file: str
    error: str
    remediation: str
    affected_nodes: list[str] = []


class Surveyed(Struct):
    jobs: list[Job] = []
    sightings: dict[str, ScheduleStatus] = {}  # of those asked about that are still scheduled
    load_errors: list[LoadError] = []


class Survey(ProjectCommand[Document], frozen=True, kw_only=True):
    """Its answer is a `Surveyed`."""

    about: dict[str, JobState] = {}
    refuse_bad_cron: bool = False

    def execute(self, context: CommandContext) -> Document:
        settings = context.settings
        # Not `context.ledger()`, which may end with a backup that no tick should wait for.
        with bare_ledger(settings) as ledger:
            try:
                project = Project(settings, self.files, ledger)
            except UsageError as error:  # a named file has gone, or there is no node at all
                surveyed = Surveyed(load_errors=[LoadError(".", error.message, error.remediation)])
            else:
                surveyed = self._survey(project)
        report: Document = to_builtins(surveyed)
        return report

    def _survey(self, project: Project) -> Surveyed:
        graph, surveyed = project.graph, Surveyed()
        for fault in graph.faults:
            error = fault.error
            if self.refuse_bad_cron and isinstance(error, BadCron):
                raise error
            surveyed.load_errors.append(LoadError(fault.file, error.message, error.remediation, fault.nodes))
        going = running(project.cache.ledger)
        for node in map(graph.nodes.__getitem__, graph.own):
            if given := node.schedule:
                job = Job(
                    node.id,
                    node.name,
                    node.kind,
                    given.cron,
                    given.max_failures,
                    given.timeout_seconds,
                    node.code.identity,
                )
                surveyed.jobs.append(job)
                if node.id in self.about:
                    surveyed.sightings[node.id] = sight(project, node, self.about[node.id], going)
        return surveyed
