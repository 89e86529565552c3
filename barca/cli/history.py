"""The command lines of `barca history`, `barca logs` and `barca stats`, and their reports as text."""

import json
import time
from collections.abc import Iterator
from typing import Any

import click
from msgspec import structs, to_builtins

from barca.cli.context import (
    Context,
    env_option,
    format_options,
    limit_options,
    names,
    output_options,
    server_options,
)
from barca.commands.history import (
    LISTED_STEPS,
    RUN_STATUSES,
    TRIGGERS,
    History,
    HistoryReport,
    Reconcile,
    RecordedStep,
    RunDetail,
    RunDetailReport,
    RunEntry,
)
from barca.commands.logs import LogLine, Logs
from barca.commands.stats import Execution, Stats, StatsReport
from barca.errors import Cancelled, StepFailed, UsageError, join_truncated
from barca.settings.sizes import format_size
from barca.text.formats import count
from barca.text.tables import table
from barca.text.terminal import escape_controls

_POLL_SECONDS = 0.1
_SWITCHES = {
    "refresh_all": "--refresh-all",
    "cascade": "--no-cascade",
    "prune": "--prune",
    "take_over": "--take-over",
}


@click.command()
@click.argument("run_id", required=False)
@click.option("--status", "statuses", metavar="A,B", help=f"Only these: {', '.join(RUN_STATUSES)}.")
@click.option("--target", metavar="NAME", help="Only runs that had this node as a target.")
@click.option("--triggered-by", metavar="A,B", help=f"Only these: {', '.join(TRIGGERS)}.")
@click.option("--since", metavar="WHEN", help="Only runs since: 30m, 24h, 7d, 2w, a UTC date or a time.")
@click.option("--until", metavar="WHEN", help="Only runs that started before then.")
@click.option("--search", metavar="TEXT", help="Only runs with this in a target or their failed step.")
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
    until: str | None,
    search: str | None,
    reconcile: str | None,
    limit: int | None,
    everything: bool,
    env: str | None,
    **output: Any,
) -> None:
    """Show past and current runs, newest first.

    With RUN_ID, show that run's steps and errors.
    """
    context.choose_output(**output, valid=RunEntry.__struct_fields__)
    command = History(
        status=names(statuses, "--status"),
        target=target,
        triggered_by=names(triggered_by, "--triggered-by"),
        since=since,
        until=until,
        search=search,
    )
    filtered = command != History()
    if run_id is not None and (filtered or reconcile is not None or context.fields):
        raise UsageError("a RUN_ID cannot go with filters, --fields or --reconcile", "Leave them out.")
    if reconcile is not None and (filtered or limit is not None or everything):
        raise UsageError("--reconcile cannot go with filters, --limit or --all", "Leave them out.")
    if run_id is not None:
        most = None if everything else LISTED_STEPS if limit is None else limit
        detail = context.execute(RunDetail(run_id=run_id, limit=most), env)
        if context.console.json:
            context.console.result_records(detail)
        else:
            context.show(detail, "steps", _run_text)
        return
    if reconcile is not None:
        report = context.execute(Reconcile(run_id=reconcile), env, here=True)
    else:
        report = context.execute(structs.replace(command, limit=context.limit(limit, everything, 10)), env)
    context.show(report, "runs", _runs_text)


@click.command()
@click.argument("run_id", required=False)
@click.option("--step", metavar="NAME", help="Only this node, or one key of it: sales[region=emea].")
@click.option("--stream", type=click.Choice(["stdout", "stderr"]), help="Only this stream.")
@click.option("--timestamps", is_flag=True, help="Start each line with its time, in UTC.")
@click.option(
    "-f", "--follow", is_flag=True, help="Print lines as they arrive, and exit with the run's code."
)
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
    """Print what a run's steps wrote to stdout and stderr.

    With no RUN_ID, print the latest run's.
    """
    context.choose_output(**output)
    console = context.console

    def show(lines: list[LogLine]) -> None:
        if console.json and not follow:
            console.result_records(lines)
        elif console.json and lines:
            console.result("\n".join(json.dumps(each, ensure_ascii=False) for each in to_builtins(lines)))
        elif lines:
            console.result("\n".join(f"{e.ts} {e.line}" if timestamps else e.line for e in lines))

    report = context.execute(Logs(run_id=run_id, step=step, stream=stream, prefer_running=follow), env)
    if run_id is None:
        console.say(
            f"barca: logs of the most recent run: {report.run_id} ({report.command} "
            f"{report.target or 'all'}, {report.status}, started {report.started_at} UTC)"
        )
    if report.dropped:
        console.say("barca: the lines of runs this old were dropped to keep within [history] keep_log_mb")
    show(report.logs)
    if not follow:
        return 0
    console.flush()
    while report.status in ("pending", "running"):
        time.sleep(_POLL_SECONDS)
        report = context.execute_again(
            Logs(run_id=report.run_id, step=step, stream=stream, after=report.next)
        )
        show(report.logs)
    console.say(f"barca: run {report.run_id} ended: {report.status}")
    return {"success": 0, "skipped": 0, "cancelled": Cancelled.code}.get(report.status, StepFailed.code)


@click.command()
@click.argument("target")
@click.argument("files", nargs=-1, metavar="[FILE|FOLDER/]...")
@output_options
@env_option
@server_options
@click.pass_obj
def stats(context: Context, /, target: str, files: tuple[str, ...], env: str | None, **output: Any) -> None:
    """Show a node's run time, CPU time and peak memory."""
    context.choose_output(**output, valid=Execution.__struct_fields__)
    report = context.execute(Stats(target=target, files=list(files)), env)
    context.show(report, "recent_runs", _stats_text)


def _runs_text(report: HistoryReport) -> str:
    rows = [
        (
            *(run.run_id, run.command, run.target or "all", run.status),
            *(run.steps_executed, run.steps_cached, _seconds(run.elapsed_seconds), f"{run.started_at} UTC"),
            _trouble(run),
        )
        for run in report.runs
    ]
    header = ("RUN_ID", "CMD", "TARGET", "STATUS", "STEPS", "CACHED", "TIME", "STARTED", "ERROR")
    return table(header, rows) if rows or report.total else "No runs."


def _trouble(run: RunEntry) -> str | None:
    return ": ".join(filter(None, (run.failed_node, run.error))) if run.error else next(_skips(run), None)


def _skips(run: RunEntry) -> Iterator[str]:
    return (f"skipped {node}: {why}" for node, why in run.skipped.items())


def _flags(run: RunEntry) -> Iterator[str]:
    """Yield the options of a run's request, as the command line spells them."""
    request = run.request or {}
    partition = request.get("partition", {})
    if isinstance(partition, list):
        yield f"--partition '{json.dumps(partition, ensure_ascii=False)}'"
    else:
        yield from (f"--partition {name}={','.join(texts)}" for name, texts in partition.items())
    if "refresh" in request:
        yield f"--refresh {','.join(request['refresh'])}"
    yield from (flag for name, flag in _SWITCHES.items() if name in request)
    yield from (f"--set {name}={value}" for name, value in run.params.items())


def _run_text(report: RunDetailReport) -> str:
    run, steps, page = report.run, report.steps, report.steps_page
    took = f" in {_seconds(run.elapsed_seconds)}" if run.finished_at else ""
    lines = [
        f"Run {run.run_id} | {run.command} {escape_controls(run.target or 'all')} | {run.status}{took}",
        f"Started {run.started_at} UTC ({run.triggered_by}) | "
        f"{count(run.steps_executed, 'step')} executed, {run.steps_cached:,} cached",
    ]
    if run.git_commit:
        branch = f" on {run.git_branch}" if run.git_branch else ""
        dirty = ", with uncommitted changes" if run.git_dirty else ""
        lines.append(escape_controls(f"Commit {run.git_commit[:10]}{branch}{dirty}"))
    if flags := " ".join(_flags(run)):
        lines.append(escape_controls(f"With {flags}"))
    if run.request and "retry_of" in run.request:
        lines.append(f"Only what run {run.request['retry_of']} left undone")
    for number, attempt in enumerate(run.run_attempts, 1):
        if len(run.run_attempts) > 1 or attempt.stopped:
            after = "" if attempt.elapsed_seconds is None else f" after {_seconds(attempt.elapsed_seconds)}"
            stopped = f", while running {join_truncated(attempt.stopped)}" if attempt.stopped else ""
            lines.append(
                escape_controls(f"Attempt {number} at {attempt.started_at}: {attempt.status}{after}{stopped}")
            )
    if run.queued and run.run_attempts and run.status != "running":
        lines.append("It is queued to continue, which repeats no finished task.")
    notes = (None if run.failed_node else run.error, *_skips(run), report.note)
    lines += map(escape_controls, filter(None, notes))
    rows = [
        (
            step.node_id,
            step.status,
            *_costs(step),
            step.artifact_size_bytes and format_size(step.artifact_size_bytes),
        )
        for step in steps
    ]
    if rows:
        lines += ["", table(("STEP", "STATUS", "ATTEMPTS", "TIME", "CPU", "PEAK_RSS", "SIZE"), rows)]
    if page.truncated:
        lines.append(f"showing {len(steps):,} of {page.total:,} steps; pass --limit N, or --all")
    for step in steps:
        if step.error:
            lines += _failure_lines(step.node_id, step.error_traceback or step.error, step.output_tail or [])
    return "\n".join(lines)


def _failure_lines(step: str, traceback: str, tail: list[str]) -> list[str]:
    error = traceback.split("\n")
    if tail[-len(error) :] == error[-len(tail) :]:  # the log ends with the traceback too
        tail = tail[: -len(error)]
    lines = ["", f"{step} failed:", *(f"  {line}" for line in error)]
    if tail:
        lines += ["Before that it printed:", *(f"  {line}" for line in tail)]
    return list(map(escape_controls, lines))


def _stats_text(report: StatsReport) -> str:
    if not report.total_runs:
        return f"{escape_controls(report.id)} has no recorded execution."
    lines = [
        f"{escape_controls(report.id)}: {count(report.total_runs, 'execution')}, "
        f"{report.failed_runs:,} failed, "
        f"{report.cache_hit_rate:.0%} with the code and inputs of an earlier one"
    ]
    if report.median_elapsed_seconds is not None:
        lines += [
            f"  time         median {_seconds(report.median_elapsed_seconds)}, "
            f"avg {_seconds(report.avg_elapsed_seconds)}, p95 {_seconds(report.p95_elapsed_seconds)}, "
            f"max {_seconds(report.max_elapsed_seconds)}",
            f"  CPU          median {_seconds(report.median_cpu_seconds)}, "
            f"max {_seconds(report.max_cpu_seconds)}",
        ]
    if report.median_max_rss_bytes and report.max_rss_bytes:
        median, most = format_size(report.median_max_rss_bytes), format_size(report.max_rss_bytes)
        lines.append(f"  peak memory  median {median}, max {most}")
    rows = [
        (e.run_id, e.partition_key, e.status, *_costs(e), f"{e.created_at} UTC", e.error_message)
        for e in report.recent_runs
    ]
    header = ("RUN_ID", "KEY", "STATUS", "ATTEMPTS", "TIME", "CPU", "PEAK_RSS", "RECORDED", "ERROR")
    return "\n".join([*lines, "", table(header, rows)])


def _costs(step: RecordedStep | Execution) -> tuple[object, ...]:
    memory = step.max_rss_bytes and format_size(step.max_rss_bytes)
    return step.attempts, _seconds(step.elapsed_seconds), _seconds(step.cpu_seconds), memory


def _seconds(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return f"{seconds * 1000:.1f}ms" if seconds < 0.1 else f"{seconds:.2f}s"
