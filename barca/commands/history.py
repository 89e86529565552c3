"""`history`, `logs` and `stats`: what past and current runs did."""

from barca.commands.base import Command, CommandContext, Count, ProjectCommand
from barca.commands.reports import history as reports
from barca.commands.reports.logs import logs_report
from barca.commands.reports.stats import stats_report
from barca.commands.reports.wording import Document, check_choices
from barca.runtime.backups import export_at_end

LISTED_STEPS = 1000


class History(Command[Document], frozen=True, kw_only=True):
    statuses: list[str] = []
    target: str | None = None
    triggers: list[str] = []
    since: str | None = None
    limit: Count | None = None

    def execute(self, context: CommandContext) -> Document:
        wanted = reports.RunFilter(
            check_choices(self.statuses, "--status", reports.RUN_STATUSES),
            self.target,
            check_choices(self.triggers, "--triggered-by", reports.TRIGGERS),
            None if self.since is None else reports.parse_since(self.since),
        )
        with context.ledger() as ledger:
            export_at_end(ledger, context.observer)  # so that SQL agrees about a run that was killed
            return reports.history_report(ledger, wanted, self.limit)


class RunDetail(Command[Document], frozen=True, kw_only=True):
    run_id: str
    limit: Count | None = LISTED_STEPS

    def execute(self, context: CommandContext) -> Document:
        settings = context.settings
        with context.ledger() as ledger:
            export_at_end(ledger, context.observer)
            env = settings.env if settings.env_source == "--env" and not settings.served else None
            return reports.run_detail(ledger, self.run_id, self.limit, env)


class Reconcile(Command[Document], frozen=True, kw_only=True):
    run_id: str

    def execute(self, context: CommandContext) -> Document:
        with context.ledger() as ledger:
            export_at_end(ledger, context.observer)
            return reports.reconciled_report(ledger, self.run_id)


class Logs(Command[Document], frozen=True, kw_only=True):
    """With no `run_id`, of the latest run. To follow one, ask again `after` the answer's `next`."""

    run_id: str | None = None
    step: str | None = None
    stream: str | None = None
    prefer_running: bool = False
    after: Count | None = None

    def execute(self, context: CommandContext) -> Document:
        check_choices([self.stream] if self.stream else [], "--stream", ("stdout", "stderr"))
        with context.ledger() as ledger:
            return logs_report(ledger, self.run_id, self.prefer_running, self.step, self.stream, self.after)


class Stats(ProjectCommand[Document], frozen=True, kw_only=True):
    target: str

    def execute(self, context: CommandContext) -> Document:
        with context.project(self.files) as project:
            return stats_report(project.cache.ledger, project.graph.find(self.target).id)
