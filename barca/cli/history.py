"""`history`, `logs` and `stats`: what past and current runs did."""

import json
from typing import Any

import click

from barca.cli import render_history
from barca.cli.context import Context, choices, env_option, format_options, limit_options, output_options
from barca.cli.progress import Progress
from barca.errors import Cancelled, StepFailed, UsageError
from barca.formats import utc
from barca.runtime.keeping import export_at_end
from barca.runtime.project import open_ledger
from barca.runtime.reports import history as reports
from barca.runtime.reports.logs import RunLog, latest_run
from barca.runtime.reports.stats import EXECUTION_FIELDS, stats_report
from barca.runtime.reports.wording import Document
from barca.store import past
from barca.store.retention import place_of

_LISTED_STEPS = 1000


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
    wanted = reports.RunFilter(
        choices(statuses, "--status", reports.RUN_STATUSES),
        target,
        choices(triggered_by, "--triggered-by", reports.TRIGGERS),
        None if since is None else reports.parse_since(since),
    )
    filtered = wanted != reports.RunFilter()
    if run_id is not None and (filtered or reconcile is not None or context.fields):
        raise UsageError("a RUN_ID cannot go with filters, --fields or --reconcile", "Leave them out.")
    if reconcile is not None and (filtered or limit is not None or everything):
        raise UsageError("--reconcile cannot go with filters, --limit or --all", "Leave them out.")
    progress = Progress(context.console)
    with open_ledger(context.settings(env), progress) as ledger:
        export_at_end(ledger, progress)  # so that SQL agrees with this about a run that was killed
        if run_id is not None:
            most = None if everything else _LISTED_STEPS if limit is None else limit
            report = reports.run_detail(ledger, run_id, most, env)
        elif reconcile is not None:
            report = reports.reconciled_report(ledger, reconcile)
        else:
            report = reports.history_report(ledger, wanted, context.limit(limit, everything, 10))
    context.show(report, "runs", render_history.runs if run_id is None else render_history.one_run)


@click.command()
@click.argument("run_id", required=False)
@click.option("--step", metavar="NAME", help="Only this node, or one key of it: sales[region=emea].")
@click.option("--stream", type=click.Choice(["stdout", "stderr"]), help="Only this stream.")
@click.option("--timestamps", is_flag=True, help="Put its time, in UTC, before each line.")
@click.option("-f", "--follow", is_flag=True, help="Print lines as they come, and exit as the run does.")
@format_options
@env_option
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

    with open_ledger(context.settings(env), Progress(console)) as ledger:
        run = latest_run(ledger, follow) if run_id is None else past.find_run(ledger, run_id)
        if run_id is None:
            console.say(
                f"barca: logs of the most recent run: {run.run_id} ({run.command} {run.target or 'all'}, "
                f"{run.status}, started {utc(run.started)} UTC)"
            )
        if run.number < place_of(ledger).logs_from:
            console.say("barca: the lines of runs this old were dropped to keep within [history] keep_log_mb")
        log = RunLog(ledger, run, step, stream)
        if not follow:
            (console.result_json if console.json else show_text)(log.read())
            return 0
        console.flush()
        for lines in log.follow():
            if console.json:
                console.result("\n".join(json.dumps(each, ensure_ascii=False) for each in lines))
            else:
                show_text(lines)
    console.say(f"barca: run {run.run_id} ended: {log.run.status}")
    return {"success": 0, "cancelled": Cancelled.code}.get(log.run.status, StepFailed.code)


@click.command()
@click.argument("target")
@click.argument("files", nargs=-1, metavar="[FILE|FOLDER/]...")
@output_options
@env_option
@click.pass_obj
def stats(context: Context, /, target: str, files: tuple[str, ...], env: str | None, **output: Any) -> None:
    """Show the time, CPU time and peak memory of a node's executions."""
    context.choose_output(**output, valid=EXECUTION_FIELDS)
    with context.project(env, files) as project:
        report = stats_report(project.cache.ledger, project.graph.find(target).id)
    context.show(report, "recent_runs", render_history.stats)
