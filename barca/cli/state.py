"""The command line of `barca state`."""

import sys
from typing import TYPE_CHECKING, Any

import click
from msgspec import to_builtins

from barca.cli.context import Context, env_option, format_options, options
from barca.errors import UsageError
from barca.settings.sizes import format_size
from barca.text.tables import table

if TYPE_CHECKING:
    from barca.commands.state import BackupsReport

_state_options = options(format_options, env_option, click.pass_obj)


@click.group()
def state() -> None:
    """Back up, restore or reset the history and cache records."""


@state.command()
@_state_options
def backups(context: Context, /, env: str | None, **output: Any) -> None:
    """List the local and remote backups, newest first."""
    from barca.commands.state import ListBackups

    context.choose_output(**output)
    context.show(context.execute(ListBackups(), env, here=True), "backups", _backups_text)


@state.command()
@_state_options
def backup(context: Context, /, env: str | None, **output: Any) -> None:
    """Take a backup now.

    With no remote store, it is only kept on this machine.
    """
    from barca.commands.state import TakeBackup

    context.choose_output(**output)
    context.show(context.execute(TakeBackup(), env, here=True), "name", lambda report: report.name)


@state.command()
@click.option(
    "--from", "choice", metavar="N|NAME|PATH", help="A backup's number or name, or a metadata.db file."
)
@_state_options
def restore(context: Context, /, choice: str | None, env: str | None, **output: Any) -> None:
    """Replace the history and cache records with a backup.

    The default is the newest backup taken here. It is checked first, and what it replaces is kept as
    metadata.db.pre-restore.
    """
    from barca.commands.state import Restore

    context.choose_output(**output)
    report = context.execute(Restore(choice=choice), env, here=True)
    if context.console.json:
        context.console.result_json(to_builtins(report))


@state.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Required when stdin is not a terminal.")
@_state_options
def reset(context: Context, /, yes: bool, env: str | None, **output: Any) -> None:
    """Start over with no history and no cache records.

    The old ones are moved aside, not deleted.
    """
    from barca.commands.state import Reset

    context.choose_output(**output)
    if not (yes or _confirm_reset(context, context.settings(env).env)):
        context.console.say("[barca] nothing was changed")
        return
    report = context.execute(Reset(), env, here=True)
    if context.console.json:
        context.console.result_json(to_builtins(report))


def _confirm_reset(context: Context, env: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError("`barca state reset` cannot ask, since stdin is not a terminal", "Pass --yes.")
    context.console.flush()
    click.echo(f"Start env {env} over, so that every asset is computed again? [y/N] ", nl=False, err=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _backups_text(report: "BackupsReport") -> str:
    if not report.backups:
        return "No backups." if report.store else "No backups. With [remote] uri set, runs take them."
    rows = [
        (
            *(each.index, each.name, each.where + " (they differ)" * (each.agree is False)),
            *(format_size(each.size_bytes), each.rows, each.run_id),
            "here" if each.mine else each.host and f"{each.host}:{each.project}",
        )
        for each in report.backups
    ]
    return table(("#", "NAME", "WHERE", "SIZE", "ROWS", "RUN", "TAKEN"), rows)
