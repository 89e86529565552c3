"""`history` and `stats` as text for a person."""

from collections.abc import Iterator

from barca.cli.render import table
from barca.commands.reports.wording import Document
from barca.settings.sizes import human
from barca.text.formats import count
from barca.text.terminal import escape_controls

_MEASURES = {
    "time": [f"{each}_elapsed_seconds" for each in ("median", "avg", "p95", "max")],
    "CPU": ["median_cpu_seconds", "max_cpu_seconds"],
    "peak memory": ["median_max_rss_bytes", "max_rss_bytes"],
}


def runs(report: Document) -> str:
    rows = [
        (
            *(run["run_id"], run["command"], run["target"] or "all", run["status"]),
            *(run["steps_executed"], run["steps_cached"], _time(run["elapsed_seconds"])),
            run["started_at"] + " UTC",
            run["error"] and ": ".join(filter(None, (run["failed_node"], run["error"]))),
        )
        for run in report["runs"]
    ]
    header = ("RUN_ID", "CMD", "TARGET", "STATUS", "STEPS", "CACHED", "TIME", "STARTED", "ERROR")
    return table(header, rows) if rows or report["total"] else "No runs."


def one_run(report: Document) -> str:
    run, steps, page = report["run"], report["steps"], report["steps_page"]
    took = f" in {_time(run['elapsed_seconds'])}" if run["finished_at"] else ""
    lines = [
        f"Run {run['run_id']} | {run['command']} {escape_controls(run['target'] or 'all')} | {run['status']}"
        f"{took}",
        f"Started {run['started_at']} UTC ({run['triggered_by']}) | "
        f"{count(run['steps_executed'], 'step')} executed, {run['steps_cached']:,} cached",
    ]
    if run["error"] and not run["failed_node"]:
        lines.append(escape_controls(run["error"]))
    rows = [
        (
            step["node_id"],
            step["status"],
            *_costs(step),
            step["artifact_size_bytes"] and human(step["artifact_size_bytes"]),
        )
        for step in steps
    ]
    if rows:
        lines += ["", table(("STEP", "STATUS", "ATTEMPTS", "TIME", "CPU", "PEAK_RSS", "SIZE"), rows)]
    if page["truncated"]:
        lines.append(f"showing {len(steps):,} of {page['total']:,} steps; pass --limit N, or --all")
    for step in steps:
        lines += _failure(step) if step["error"] else ()
    return "\n".join(lines)


def stats(report: Document) -> str:
    if not report["total_runs"]:
        return f"{escape_controls(report['id'])} has no recorded execution."
    lines = [
        f"{escape_controls(report['id'])}: {count(report['total_runs'], 'execution')}, "
        f"{report['failed_runs']:,} failed, "
        f"{report['cache_hit_rate']:.0%} with the code and inputs of an earlier one"
    ]
    for label, keys in _MEASURES.items():
        shown = human if label == "peak memory" else _time
        figures = [f"{key.split('_')[0]} {shown(report[key])}" for key in keys if report[key] is not None]
        lines += [f"  {label:13}{', '.join(figures)}"] if figures else []
    rows = [
        (
            e["run_id"],
            e["partition_key"],
            e["status"],
            *_costs(e),
            e["created_at"] + " UTC",
            e["error_message"],
        )
        for e in report["recent_runs"]
    ]
    header = ("RUN_ID", "KEY", "STATUS", "ATTEMPTS", "TIME", "CPU", "PEAK_RSS", "RECORDED", "ERROR")
    return "\n".join([*lines, "", table(header, rows)])


def _failure(step: Document) -> Iterator[str]:
    """The log ends with the traceback, which is not shown twice."""
    error, tail = (step["error_traceback"] or step["error"]).split("\n"), step["output_tail"]
    if tail[-len(error) :] == error[-len(tail) :]:
        tail = tail[: -len(error)]
    yield from (
        "",
        f"{escape_controls(step['node_id'])} failed:",
        *(f"  {escape_controls(line)}" for line in error),
    )
    if tail:
        yield from ("Before that it printed:", *(f"  {escape_controls(line)}" for line in tail))


def _costs(step: Document) -> tuple[object, ...]:
    memory = step["max_rss_bytes"]
    return (
        step["attempts"],
        _time(step["elapsed_seconds"]),
        _time(step["cpu_seconds"]),
        memory and human(memory),
    )


def _time(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return f"{seconds * 1000:.1f}ms" if seconds < 0.1 else f"{seconds:.2f}s"
