"""Repeating a recorded run, either whole or only what it left undone."""

import json

from msgspec import convert, structs

from barca.commands.base import Command, CommandContext
from barca.commands.history import UNSUCCESSFUL, why_not_repeatable
from barca.commands.run import RunCommand
from barca.errors import Conflict
from barca.planner.scope import Request
from barca.store.ledger import history


class Rerun(Command[RunCommand], frozen=True, kw_only=True):
    """Return the command that repeats a run's request with today's code. It starts nothing."""

    run_id: str
    only_failed: bool

    def execute(self, context: CommandContext) -> RunCommand:
        with context.ledger() as ledger:
            run = history.find_run(ledger, self.run_id)
        if why := why_not_repeatable(run):
            raise Conflict(f"run {run.run_id} cannot be repeated: {why}", "Start a new run instead.")
        if self.only_failed and run.status not in UNSUCCESSFUL:
            raise Conflict(f"nothing failed in run {run.run_id}", "Repeat it whole instead.")
        given = json.loads(run.request)
        request = convert(given, Request)
        first_try = (request.retry_of or run.run_id) if self.only_failed else None
        return RunCommand(files=given.get("files", []), request=structs.replace(request, retry_of=first_try))
