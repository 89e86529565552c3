"""Telling people how a run ended: the project's `@on_failure` functions, and Slack.

Nothing that goes wrong here changes the run. A server sends its runs' alerts itself, since a run that it
stops or gives up on cannot.
"""

from collections.abc import Mapping

from msgspec import to_builtins

from barca.commands.base import CommandContext, ProjectCommand
from barca.errors import BarcaError
from barca.runtime.project import open_ledger
from barca.store.ledger.database import translate_errors
from barca.store.ledger.history import find_run
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run


class SendAlerts(ProjectCommand[None], frozen=True, kw_only=True):
    """Send the alerts of a server's run that has ended."""

    run_id: str

    def execute(self, context: CommandContext) -> None:
        with open_ledger(context.settings) as ledger:
            run = find_run(ledger, self.run_id)
            if run.has_failed:
                ledger.resume(run)  # so that its log can be added to
            send_alerts(context, ledger, run, self.files)
            context.export_and_back_up(ledger)


def may_alert(environ: Mapping[str, str], status: str) -> bool:
    return status in ("failed", "error", "interrupted") or (
        status == "success" and bool(environ.get("BARCA_SLACK_WEBHOOK_URL"))
    )


def send_alerts(context: CommandContext, ledger: Ledger, run: Run, files: list[str]) -> None:
    """Post to Slack and call the hooks. What they print, and any warning, is added to a failed run's log."""
    from barca.commands.history import run_entry
    from barca.runtime.failure_hooks import call_hooks
    from barca.telemetry.slack import post_run

    observer = context.observer

    def printed(hook: str, lines: list[str]) -> None:
        observer.printed(hook, "stderr", lines)
        ledger.log.add(hook, "stderr", lines)

    def warn(problem: str) -> None:
        observer.note(f"warning: {problem}")
        ledger.log.add(None, "stderr", f"[barca] warning: {problem}".split("\n"))

    try:
        with translate_errors(ledger.folder):
            ledger.locks.release_claims()  # or other runs would wait for the hooks
            for problem in post_run(context.settings, ledger, run):
                warn(problem)
            if run.has_failed:
                for problem in call_hooks(context.settings, files, to_builtins(run_entry(run)), printed):
                    warn(problem)
            if ledger.log.buffered and ledger.current_run:
                with ledger.writing() as transaction:
                    ledger.commit(transaction)
    except BarcaError as error:
        observer.note(f"warning: while sending the alerts of run {run.run_id}: {error.message}")
    except KeyboardInterrupt:
        observer.note(f"warning: the alerts of run {run.run_id} were interrupted")
