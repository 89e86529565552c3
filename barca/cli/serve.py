"""`serve` and `queue`."""

import os
from typing import Any

import click

from barca.cli.context import Context, env_option, format_options, ray_option, server_options
from barca.cli.progress import Progress
from barca.cli.server_log import ServerLog
from barca.commands.report import Document
from barca.errors import UsageError
from barca.planner.declarations.discovery import find_files
from barca.runtime.project import check_environment
from barca.system.limits import cores
from barca.text.tables import table

_SECONDS = click.FloatRange(0, 10**9)


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE|FOLDER/]...")
@click.option("-p", "--port", type=click.IntRange(0, 65535), default=8274, show_default=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 or :: listens everywhere.")
@click.option("--read-only", is_flag=True, help="Serve reports only: no runs and no schedules.")
@click.option("--no-schedule", is_flag=True, help="Do not run schedules.")
@click.option(
    "--timezone",
    default="local",
    metavar="ZONE",
    help="The schedules' time zone: utc or an IANA name. [local]",
)
@click.option("--watch", is_flag=True, help="Follow new and edited schedules as the files change.")
@click.option(
    "--capacity", type=click.IntRange(min=1), metavar="N", help="Total weight of the steps running at once."
)
@click.option("--max-runs", type=click.IntRange(min=1), metavar="N", help="Runs at once. [one per core]")
@click.option(
    "--run-timeout", type=_SECONDS, metavar="SECONDS", help="Stop a run after this long. [0: never]"
)
@click.option(
    "--drain-timeout", type=_SECONDS, metavar="SECONDS", help="How long runs may go on after SIGTERM. [30]"
)
@env_option
@ray_option
@click.pass_obj
def serve(context: Context, /, files: tuple[str, ...], env: str | None, **given: Any) -> int:
    """Start a server with a web UI, schedules and a run queue.

    It also serves the team's ledger and metrics. Requests need the bearer token in BARCA_TOKEN, or else the
    one that is written to .barca/token.
    """
    from barca.server import serving
    from barca.server.options import Options
    from barca.server.scheduler.timetable import zone_named

    context.local = True
    settings = context.settings(env)
    log = ServerLog(context.console, settings)
    check_environment(settings, Progress(context.console))
    find_files(settings, files)  # a path that is wrong is refused, where a broken file is only left out

    def chosen(flag: str, key: str) -> tuple[Any, str]:
        if given[flag] is not None:
            return given[flag], f"--{flag.replace('_', '-')}"
        return getattr(settings.serving, key), f"[server] {key}"

    options = Options(
        host=given["host"],
        port=given["port"],
        files=[os.path.relpath(os.path.join(settings.cwd, file), settings.root) for file in files],
        read_only=given["read_only"],
        drain_timeout=chosen("drain_timeout", "drain_timeout")[0],
        max_runs=chosen("max_runs", "max_runs")[0] or cores(),
        run_timeout=chosen("run_timeout", "run_timeout_seconds"),
        capacity=chosen("capacity", "capacity"),
        schedule=not given["no_schedule"],
        watch=given["watch"],
        zone=zone_named(given["timezone"]),
    )
    return serving.serve(settings, options, log.say, log.show)


@click.command()
@click.argument("action", type=click.Choice(["pause", "resume"]), required=False)
@format_options
@env_option
@server_options
@click.pass_obj
def queue(context: Context, /, action: str | None, env: str | None, **output: Any) -> None:
    """Show, pause or resume a server's run queue.

    While it is paused, no queued run starts.
    """
    from barca.client.http import Server

    context.choose_output(**output)
    if not (settings := context.settings(env)).server:
        raise UsageError(
            "`barca queue` needs a server", "Pass --server URL, or set BARCA_SERVER or [server] url."
        )
    server = Server(settings)
    server.announce(Progress(context.console).note)
    report = server.request("POST", f"/queue/{action}") if action else server.request("GET", "/queue")
    context.show(report, "queued", _as_text)


def _as_text(report: Document) -> str:
    state = (
        "draining"
        if report["draining"]
        else f"paused since {report['paused_at']}"
        if report["paused"]
        else "open"
    )
    summary = (
        f"The queue is {state}: {len(report['running'])} of {report['max_runs']} running, "
        f"{len(report['queued'])} queued"
    )
    if shared := report["capacity"]:
        summary += (
            f"; weight {shared['in_use']} of {shared['total']} in use, {len(shared['waiting'])} waiting"
        )
    keys = ("position", "run_id", "status", "command", "target", "triggered_by", "queued_at")
    rows = [[run[key] for key in keys] for run in (*report["running"], *report["queued"])]
    header = ("#", "RUN", "STATUS", "COMMAND", "TARGET", "TRIGGER", "QUEUED")
    return f"{table(header, rows)}\n\n{summary}" if rows else summary
