"""Telling people how a run ended: the project's `@on_failure` functions, and Slack.

Nothing that goes wrong here changes the run. A server sends its runs' alerts itself, since a run that it
stops or gives up on cannot.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from msgspec import to_builtins

from barca.commands.base import CommandContext
from barca.errors import BarcaError
from barca.store.ledger.database import translate_errors
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run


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

    @contextmanager
    def going_on() -> Iterator[None]:
        """One way of alerting must not depend on another, or on the disk."""
        try:
            with translate_errors(ledger.folder):
                yield
        except BarcaError as error:
            warn(f"while sending the alerts of run {run.run_id}: {error.message}")

    try:
        with going_on():
            ledger.locks.release_claims()  # or other runs would wait for the hooks
            for problem in post_run(context.settings, ledger, run):
                warn(problem)
        with going_on():
            if run.has_failed:
                for problem in call_hooks(context.settings, files, to_builtins(run_entry(run)), printed):
                    warn(problem)
        with going_on():
            if ledger.log.buffered and ledger.current_run:
                with ledger.writing() as transaction:
                    ledger.commit(transaction)
    except KeyboardInterrupt:
        observer.note(f"warning: the alerts of run {run.run_id} were interrupted")
