"""`barca state`: backups, and replacing the history."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from barca.cli.context import Context, env_option, format_options, options
from barca.cli.progress import Progress
from barca.commands.reports.wording import Document
from barca.errors import UsageError
from barca.runtime.backups import take_backup
from barca.runtime.project import check_environment, open_ledger
from barca.settings.config import Settings
from barca.settings.sizes import human
from barca.store.ledger.database import translate_errors
from barca.text.tables import table

_state_options = options(format_options, env_option, click.pass_obj)


@click.group()
def state() -> None:
    """List, take and restore backups of the history and cache records, or start over."""


@state.command()
@_state_options
def backups(context: Context, /, env: str | None, **output: Any) -> None:
    """List the backups here and in the remote store, newest first."""
    from barca.commands.state import backups_report

    with _working(context, env, output) as (settings, progress):
        context.show(backups_report(settings, progress), "backups", _as_text)


@state.command()
@_state_options
def backup(context: Context, /, env: str | None, **output: Any) -> None:
    """Take a backup now. With no remote store it is only kept here."""
    context.choose_output(**output)
    settings, progress = context.settings(env), Progress(context.console)
    with open_ledger(settings, progress) as ledger:
        name = take_backup(settings, ledger, progress)
    context.show({"name": f"{name}.db"}, "name", lambda report: str(report["name"]))


@state.command()
@click.option(
    "--from", "choice", metavar="N|NAME|PATH", help="A backup's number or name, or a metadata.db file."
)
@_state_options
def restore(context: Context, /, choice: str | None, env: str | None, **output: Any) -> None:
    """Replace the history and cache records with a backup: by default, the newest taken here.

    The backup is checked first, and what it replaces is kept as metadata.db.pre-restore.
    """
    from barca.commands import state

    with _working(context, env, output) as (settings, progress):
        _show_if_json(context, state.restore(settings, choice, progress))


@state.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Required when stdin is not a terminal.")
@_state_options
def reset(context: Context, /, yes: bool, env: str | None, **output: Any) -> None:
    """Start over with no history and no cache records. The old ones are moved aside, not deleted."""
    from barca.commands import state

    with _working(context, env, output) as (settings, progress):
        if not yes:
            if not (sys.stdin and sys.stdin.isatty()):
                raise UsageError(
                    "`barca state reset` cannot ask, since stdin is not a terminal", "Pass --yes."
                )
            context.console.flush()
            question = f"Start env {settings.env} over, so that every asset is computed again? [y/N] "
            click.echo(question, nl=False, err=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                progress.note("nothing was changed")
                return
        _show_if_json(context, state.reset(settings, progress))


@contextmanager
def _working(
    context: Context, env: str | None, output: dict[str, Any]
) -> Iterator[tuple[Settings, Progress]]:
    """As `open_ledger`, but the ledger may be damaged and is left closed."""
    context.choose_output(**output)
    settings, progress = context.settings(env), Progress(context.console)
    check_environment(settings, progress)
    with translate_errors(f"{settings.state_path}/ledger"):
        yield settings, progress


def _show_if_json(context: Context, report: Document) -> None:
    if context.console.json:
        context.console.result_json(report)


def _as_text(report: Document) -> str:
    if not report["backups"]:
        return "No backups." if report["store"] else "No backups. With [remote] uri set, runs take them."
    rows = [
        (
            *(each["index"], each["name"], each["where"] + " (they differ)" * (each["agree"] is False)),
            *(human(each["size_bytes"]), each["rows"], each["run_id"]),
            "here" if each["mine"] else each["host"] and f"{each['host']}:{each['project']}",
        )
        for each in report["backups"]
    ]
    return table(("#", "NAME", "WHERE", "SIZE", "ROWS", "RUN", "TAKEN"), rows)
