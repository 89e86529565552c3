"""`doctor`."""

import click

from barca.cli.context import Context, env_option, format_options, server_options
from barca.commands.report import Document
from barca.errors import InfraError, join_truncated
from barca.text.terminal import escape_controls


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE|FOLDER/]...")
@format_options
@env_option
@server_options
@click.pass_obj
def doctor(context: Context, files: tuple[str, ...], as_json: bool, pretty: bool, env: str | None) -> None:
    """Check the configuration, the project, Python, the engine, the ledger, the disk, store and server.

    It runs no step and changes nothing. Exit 3 if a check fails.
    """
    from barca.commands.doctor import diagnose

    context.choose_output(as_json, pretty)
    checks = diagnose(context.cwd, context.environ, env, files, context.server_flag, context.local)
    failed = [check.name for check in checks if not check.ok]
    context.show({"ok": not failed, "checks": [check._asdict() for check in checks]}, "checks", _as_text)
    if failed:
        raise InfraError(
            f"doctor found failed checks: {join_truncated(failed)}", "Fix them, and run `barca doctor` again."
        )


def _as_text(report: Document) -> str:
    return "\n".join(
        escape_controls(
            f"[{'ok' if check['ok'] else 'error'}] {check['name']}: " + check["detail"].replace("\n", "; ")
        )
        for check in report["checks"]
    )
