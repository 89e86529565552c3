"""The results of `history`: the list of runs, and one run in detail."""

import re
import shlex
import sys
import time
from collections import deque
from datetime import UTC, datetime
from itertools import islice

from msgspec import Struct

from barca.commands.reports.listing import bounded
from barca.commands.reports.wording import Document
from barca.errors import UsageError
from barca.planner.node_state import step_id
from barca.planner.records import Record
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run
from barca.text.formats import utc

RUN_FIELDS = (
    "run_id command target job files status started_at finished_at elapsed_seconds steps_total "
    "steps_executed steps_cached attempts triggered_by scheduled_at schedule_id client_run_id "
    "failure failed_node error"
).split()
RUN_STATUSES = ("success", "failed", "cancelled", "error", "running", "interrupted")
TRIGGERS = ("manual", "api", "schedule", "client")
_TAIL_LINES = 20
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class RunFilter(Struct):
    statuses: list[str] = []
    target: str | None = None
    triggers: list[str] = []
    since: float | None = None

    def keeps(self, run: Run) -> bool:
        return (
            (not self.statuses or run.status in self.statuses)
            and (not self.triggers or run.triggered_by in self.triggers)
            and (self.since is None or run.started >= self.since)
            and (self.target is None or _was_for(run, self.target))
        )


def names_node(name: str, node: str) -> bool:
    """Whether `name` is the node's id, or the end of it: its function, perhaps with its file."""
    return node == name or node.endswith((f":{name}", f"/{name}"))


def parse_since(text: str) -> float:
    if duration := re.fullmatch(r"(\d{1,9})([smhdw])", text):
        return time.time() - int(duration[1]) * _UNITS[duration[2]]
    try:
        moment = datetime.fromisoformat(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        raise UsageError(
            f"invalid value '{text}' for --since",
            "Give a duration (30m, 24h, 7d, 2w), a UTC date (2026-10-22) or a time (2026-10-22T08:00:00Z).",
        ) from None


def history_report(ledger: Ledger, wanted: RunFilter, limit: int | None) -> Document:
    """With no filter it reads only the runs that it shows."""
    if wanted == RunFilter():
        runs, total = list(islice(ledger.runs(), limit and min(limit, sys.maxsize))), ledger.count("runs")
    else:
        runs = list(filter(wanted.keeps, ledger.runs()))
        total = len(runs)
    return bounded({"runs": list(map(run_entry, runs[:limit]))}, "runs", limit, total)


def reconciled_report(ledger: Ledger, run_id: str) -> Document:
    """A killed run is recognised by its lock, so there is only that to confirm."""
    run = history.find_run(ledger, run_id)
    if run.status == "running":
        raise UsageError(f"run {run.run_id} is still running", "Stop it with Ctrl-C, or wait for it.")
    if run.status != "interrupted":
        raise UsageError(f"run {run.run_id} has ended: {run.status}", "There is nothing to reconcile.")
    return bounded({"runs": [run_entry(run)]}, "runs", None)


def run_detail(ledger: Ledger, run_id: str, limit: int | None, env: str | None) -> Document:
    """Failed steps are listed whatever the limit."""
    run = history.find_run(ledger, run_id)
    records = list(history.records_of_run(ledger, run.number))
    failed = [record for record in records if record.outcome.failure]
    room = len(records) if limit is None else limit - len(failed)
    listed = [record for record in records if record.outcome.failure or (room := room - 1) >= 0]
    tails = _tails(ledger, run, failed)
    report = {
        "run": run_entry(run),
        "steps": [_step(record, tails) for record in listed],
        "steps_page": {"total": len(records), "truncated": len(listed) < len(records)},
    }
    if failed:
        step = step_id(failed[0].node, failed[0].key)
        command = ["barca", "logs", run.run_id, "--step", step if tails[step] else failed[0].node]
        report["hint"] = shlex.join([*command, "--stream", "stderr", *(("--env", env) if env else ())])
    return report


def _was_for(run: Run, name: str) -> bool:
    return run.target is not None and (
        name in run.target.split(",") or any(names_node(name, node) for node in run.job.split(","))
    )


def _tails(ledger: Ledger, run: Run, failed: list[Record]) -> dict[str | None, deque[str]]:
    tails: dict[str | None, deque[str]] = {
        step_id(record.node, record.key): deque(maxlen=_TAIL_LINES) for record in failed
    }
    for chunk in history.log_chunks(ledger, run.number) if failed else ():
        for burst in chunk:
            if burst.step in tails:
                tails[burst.step].extend(burst.lines)
    return tails


def run_entry(run: Run) -> Document:
    return {
        "run_id": run.run_id,
        "command": run.command,
        "target": run.target,
        "job": run.job,
        "files": run.files,
        "status": run.status,
        "started_at": utc(run.started),
        "finished_at": run.finished and utc(run.finished),
        "elapsed_seconds": run.finished and run.finished - run.started,
        "steps_total": run.steps_total,
        "steps_executed": run.steps_executed,
        "steps_cached": run.steps_cached,
        "attempts": run.attempts,
        "triggered_by": run.triggered_by,
        "scheduled_at": run.scheduled_at,
        "schedule_id": run.schedule_id,
        "client_run_id": run.client_run_id,
        "failure": run.failed_node
        and {"node": run.failed_node, "error": run.error and run.error.partition("\n")[0]},
        "failed_node": run.failed_node,
        "error": run.error,
    }


def _step(record: Record, tails: dict[str | None, deque[str]]) -> Document:
    outcome, name = record.outcome, step_id(record.node, record.key)
    artifact, failure = outcome.artifact, outcome.failure
    kind, message = failure.type_and_message if failure else (None, None)
    return {
        "node_id": name,
        "partition_key": record.key or None,
        "status": "failed" if failure else "success",
        "attempts": record.attempts,
        "elapsed_seconds": outcome.elapsed,
        "cpu_seconds": outcome.cpu,
        "max_rss_bytes": outcome.peak_memory,
        "run_hash": record.run_hash,
        "artifact_path": artifact and artifact.path,
        "artifact_format": artifact and artifact.format,
        "artifact_size_bytes": artifact and artifact.size,
        "error": failure and failure.error,
        "error_type": kind,
        "error_message": message,
        "error_traceback": failure and failure.traceback,
        "worker_exit": failure and failure.worker_exit,
        "output_tail": list(tails[name]) if failure else None,
    }
