"""What a Python caller asks for, to end up with values: results to load, and a query's rows."""

from contextlib import chdir
from functools import partial

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.reports.results import results_report
from barca.commands.reports.wording import Document
from barca.planner.scope import Request
from barca.store.ledger import history


class ResultsOfRun(ProjectCommand[Document], frozen=True, kw_only=True):
    """What a run that has succeeded gave for its targets."""

    run_id: str
    command: str
    targets: list[str] = []
    selection: dict[str, list[str]] = {}

    def execute(self, context: CommandContext) -> Document:
        request = Request(command=self.command, targets=self.targets, selection=self.selection, dry_run=True)
        with context.project(self.files) as project:
            run = history.find_run(project.cache.ledger, self.run_id)
            return results_report(project, project.plan(request), run.number)


class Query(ProjectCommand[Document], frozen=True, kw_only=True):
    """The rows, if there are any, are written to the file `into`."""

    query: str
    limit: int | None = None
    into: str

    def execute(self, context: CommandContext) -> Document:
        from barca.commands.sql.querying import run_query
        from barca.store.sql.transfer import write_rows

        write = partial(write_rows, path=self.into, limit=self.limit)
        settings = context.settings
        with context.ledger() as ledger, chdir(settings.cwd):
            return run_query(settings, self.files, ledger, self.query, write, context.observer) or {}
