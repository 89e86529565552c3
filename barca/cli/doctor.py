"""The command line of `barca doctor`, and its check of the engine."""

import os
from typing import TYPE_CHECKING

import click

from barca.cli.context import Context, env_option, format_options, server_options
from barca.commands.base import CommandContext
from barca.errors import InfraError, UsageError, join_truncated
from barca.runtime.events import Observer
from barca.settings.config import load_settings
from barca.settings.sizes import format_size
from barca.text.terminal import escape_controls

if TYPE_CHECKING:
    from barca.commands.doctor import Check, DoctorReport

_ENGINE_SECONDS = 10
_RESTART = "Run `barca engine stop`: the next run starts a new one. That loses no result."


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE|FOLDER/]...")
@format_options
@env_option
@server_options
@click.pass_obj
def doctor(context: Context, files: tuple[str, ...], as_json: bool, pretty: bool, env: str | None) -> None:
    """Check that this machine can run this project.

    It checks the configuration, the source files, Python, the engine, the ledger, the disk, the remote
    store and the server. It runs no step and changes nothing. It exits with 3 if a check fails.
    """
    from barca.commands.doctor import Doctor, Probe, fallback_settings

    context.choose_output(as_json, pretty)
    try:
        settings = load_settings(context.cwd, context.environ, env, context.server_flag, context.local)
        config_error = None
    except UsageError as error:
        settings, config_error = fallback_settings(context.cwd, context.environ, env), error
    engine = Probe("engine", _check_engine, _RESTART, _ENGINE_SECONDS)
    command = Doctor(files=list(files), engine=engine, config_error=config_error)
    report = command.execute(CommandContext(settings, Observer()))
    context.show(report, "checks", _as_text)
    if failed := [check.name for check in report.checks if not check.ok]:
        raise InfraError(
            f"doctor found failed checks: {join_truncated(failed)}", "Fix them, and run `barca doctor` again."
        )


def _check_engine() -> "Check":
    """Check that the engine, if one is up, answers a command. This never starts one."""
    from barca.commands.doctor import Check
    from barca.daemon import control, thin_client

    private, folder = control.is_private_mode(), control.checked_folder(create=False)
    engines = control.describe()
    data = {"running": bool(engines), "folder": folder, "pids": [each["pid"] for each in engines]}
    if private:
        return Check("engine", True, "off: each run starts a Ray of its own", data)
    if not engines:
        return Check("engine", True, "not up; the next run that has a step to execute starts it", data)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    if thin_client.send(thin_client.engine_socket(), ["version"]):
        return Check.failed("engine", InfraError("it is up, but a command sent to it failed", _RESTART), data)
    detail = ", ".join(f"pid {each['pid']} holds {format_size(each['memory_bytes'])}" for each in engines)
    return Check("engine", True, f"up: {detail}", data)


def _as_text(report: "DoctorReport") -> str:
    lines = (f"[{'ok' if check.ok else 'error'}] {check.name}: {check.detail}" for check in report.checks)
    return "\n".join(escape_controls(line.replace("\n", "; ")) for line in lines)
