"""`history`, `logs` and `stats`: what past and current runs did."""

import json
import time
from typing import Any

import click
from msgspec import structs

from barca.cli import render_history
from barca.cli.context import (
    Context,
    env_option,
    format_options,
    limit_options,
    names,
    output_options,
    server_options,
)
from barca.commands.history import LISTED_STEPS, History, Logs, Reconcile, RunDetail, Stats
from barca.commands.reports import history as reports
from barca.commands.reports.stats import EXECUTION_FIELDS
from barca.commands.reports.wording import Document
from barca.errors import Cancelled, StepFailed, UsageError

_POLL_SECONDS = 0.1


@click.command()
@click.argument("run_id", required=False)
@click.option("--status", "statuses", metavar="A,B", help=f"Only these: {', '.join(reports.RUN_STATUSES)}.")
@click.option("--target", metavar="NAME", help="Only the runs that were asked for this node.")
@click.option("--triggered-by", metavar="A,B", help=f"Only these: {', '.join(reports.TRIGGERS)}.")
@click.option("--since", metavar="WHEN", help="Only from then on: 30m, 24h, 7d, 2w, a UTC date or a time.")
@click.option("--reconcile", metavar="RUN_ID", help="Confirm that a run was killed, and show it.")
@output_options
@limit_options
@env_option
@server_options
@click.pass_obj
def history(
    context: Context,
    /,
    run_id: str | None,
    statuses: str | None,
    target: str | None,
    triggered_by: str | None,
    since: str | None,
    reconcile: str | None,
    limit: int | None,
    everything: bool,
    env: str | None,
    **output: Any,
) -> None:
    """Show past and current runs, newest first. With RUN_ID, that run's steps and errors."""
    context.choose_output(**output, valid=reports.RUN_FIELDS)
    wanted = History(
        statuses=names(statuses, "--status"),
        target=target,
        triggers=names(triggered_by, "--triggered-by"),
        since=since,
    )
    filtered = wanted != History()
    if run_id is not None and (filtered or reconcile is not None or context.fields):
        raise UsageError("a RUN_ID cannot go with filters, --fields or --reconcile", "Leave them out.")
    if reconcile is not None and (filtered or limit is not None or everything):
        raise UsageError("--reconcile cannot go with filters, --limit or --all", "Leave them out.")
    if run_id is not None:
        most = None if everything else LISTED_STEPS if limit is None else limit
        report = context.ask(RunDetail(run_id=run_id, limit=most), env)
    elif reconcile is not None:
        report = context.ask(Reconcile(run_id=reconcile), env, here=True)
    else:
        report = context.ask(structs.replace(wanted, limit=context.limit(limit, everything, 10)), env)
    context.show(report, "runs", render_history.runs if run_id is None else render_history.one_run)


@click.command()
@click.argument("run_id", required=False)
@click.option("--step", metavar="NAME", help="Only this node, or one key of it: sales[region=emea].")
@click.option("--stream", type=click.Choice(["stdout", "stderr"]), help="Only this stream.")
@click.option("--timestamps", is_flag=True, help="Put its time, in UTC, before each line.")
@click.option("-f", "--follow", is_flag=True, help="Print lines as they come, and exit as the run does.")
@format_options
@env_option
@server_options
@click.pass_obj
def logs(
    context: Context,
    /,
    run_id: str | None,
    step: str | None,
    stream: str | None,
    timestamps: bool,
    follow: bool,
    env: str | None,
    **output: Any,
) -> int:
    """Print what a run's steps wrote to stdout and stderr. With no RUN_ID, the latest run."""
    context.choose_output(**output)
    console = context.console

    def show_text(lines: list[Document]) -> None:
        if lines:
            console.result("\n".join(f"{e['ts']} {e['line']}" if timestamps else e["line"] for e in lines))

    report = context.ask(Logs(run_id=run_id, step=step, stream=stream, prefer_running=follow), env)
    if run_id is None:
        console.say(
            f"barca: logs of the most recent run: {report['run_id']} ({report['command']} "
            f"{report['target'] or 'all'}, {report['status']}, started {report['started_at']} UTC)"
        )
    if report["dropped"]:
        console.say("barca: the lines of runs this old were dropped to keep within [history] keep_log_mb")
    if not follow:
        (console.result_json if console.json else show_text)(report["logs"])
        return 0
    console.flush()
    while True:
        if console.json and report["logs"]:
            console.result("\n".join(json.dumps(each, ensure_ascii=False) for each in report["logs"]))
        elif not console.json:
            show_text(report["logs"])
        if report["status"] not in ("pending", "running"):
            break
        time.sleep(_POLL_SECONDS)
        question = Logs(run_id=report["run_id"], step=step, stream=stream, after=report["next"])
        report = context.ask_again(question)
    console.say(f"barca: run {report['run_id']} ended: {report['status']}")
    return {"success": 0, "cancelled": Cancelled.code}.get(report["status"], StepFailed.code)


@click.command()
@click.argument("target")
@click.argument("files", nargs=-1, metavar="[FILE|FOLDER/]...")
@output_options
@env_option
@server_options
@click.pass_obj
def stats(context: Context, /, target: str, files: tuple[str, ...], env: str | None, **output: Any) -> None:
    """Show the time, CPU time and peak memory of a node's executions."""
    context.choose_output(**output, valid=EXECUTION_FIELDS)
    report = context.ask(Stats(target=target, files=list(files)), env)
    context.show(report, "recent_runs", render_history.stats)
