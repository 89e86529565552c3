"""`barca history`: the list of runs, and one run in detail."""

import json
import shlex
import sys
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from barca.commands.base import Command, CommandContext, Count
from barca.commands.report import JsonObject, Page, check_choices, paginate
from barca.errors import UsageError, join_truncated
from barca.planner.node_state import step_id
from barca.planner.records import Record
from barca.settings.durations import parse_duration
from barca.store.backups.automatic import export_at_end
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Attempt, Run
from barca.text.formats import precise, utc
from barca.text.redaction import REDACTED

RUN_STATUSES = ("success", "skipped", "failed", "cancelled", "error", "running", "interrupted")
UNSUCCESSFUL = ("failed", "cancelled", "error", "interrupted")
TRIGGERS = ("manual", "api", "schedule", "client")
LISTED_STEPS = 1000
_TAIL_LINES = 20


class RunFailure(JsonObject):
    node: str
    error: str | None  # only its first line


class AttemptEntry(JsonObject):
    started_at: str
    elapsed_seconds: float | None  # None while it is running
    status: str
    stopped: list[str] = []  # the steps that it left unfinished


class RunEntry(JsonObject):
    run_id: str
    command: str
    target: str | None
    job: str
    files: list[str]
    status: str
    started_at: str
    finished_at: str | None
    elapsed_seconds: float | None
    steps_total: int
    steps_executed: int
    steps_cached: int
    attempts: int
    triggered_by: str
    scheduled_at: str | None
    schedule_id: str | None
    client_run_id: str | None
    failure: RunFailure | None
    failed_node: str | None
    error: str | None
    params: dict[str, Any] = {}  # its `--set` overrides
    git_commit: str | None = None
    git_branch: str | None = None
    git_dirty: bool | None = None
    request: dict[str, Any] | None = None  # the targets and flags that were given, if they are known
    run_attempts: list[AttemptEntry] = []
    skipped: dict[str, str] = {}  # by node, the reason
    queued: bool = False  # only a server knows it


class HistoryReport(Page):
    runs: list[RunEntry]


class RecordedStep(JsonObject, gc=False):
    node_id: str
    partition_key: str | None
    status: str
    attempts: int
    elapsed_seconds: float
    cpu_seconds: float
    max_rss_bytes: int | None
    run_hash: str
    artifact_path: str | None
    artifact_format: str | None
    artifact_size_bytes: int | None
    error: str | None
    error_type: str | None
    error_message: str | None
    error_traceback: str | None
    worker_exit: str | None
    output_tail: list[str] | None


class StepFailure(JsonObject):
    step: str
    key: str
    error: str
    traceback: str | None
    created_at: str
    run_id: str | None


class StepsPage(JsonObject):
    total: int
    truncated: bool


class RunDetailReport(JsonObject):
    run: RunEntry
    steps: list[RecordedStep]
    steps_page: StepsPage
    note: str | None = None  # see `note_on_rerun`
    hint: str | None = None  # the command that prints the first failed step's stderr


class History(Command[HistoryReport], frozen=True, kw_only=True):
    """List runs, newest first. With no filter, only the listed runs are read."""

    status: list[str] = []
    target: str | None = None
    triggered_by: list[str] = []
    search: str | None = None
    since: str | None = None
    until: str | None = None
    limit: Count | None = None

    def execute(self, context: CommandContext) -> HistoryReport:
        statuses = check_choices(self.status, "--status", RUN_STATUSES)
        triggers = check_choices(self.triggered_by, "--triggered-by", TRIGGERS)
        since = None if self.since is None else _parse_time(self.since, "--since")
        until = None if self.until is None else _parse_time(self.until, "--until")

        def matches(run: Run) -> bool:
            return (
                (not statuses or run.status in statuses)
                and (not triggers or run.triggered_by in triggers)
                and (since is None or run.started >= since)
                and (until is None or run.started < until)
                and (self.search is None or _mentions(run, self.search))
                and (self.target is None or _has_target(run, self.target))
            )

        with context.ledger() as ledger:
            export_at_end(ledger, context.observer.note)  # so that SQL agrees about a run that was killed
            if self == History(limit=self.limit):
                runs = list(islice(ledger.runs(), self.limit and min(self.limit, sys.maxsize)))
                total = ledger.count("runs")
            else:
                runs = list(filter(matches, ledger.runs()))
                total = len(runs)
        return paginate(HistoryReport(list(map(run_entry, runs[: self.limit]))), "runs", self.limit, total)


class RunDetail(Command[RunDetailReport], frozen=True, kw_only=True):
    """Show one run and its steps. Failed steps are listed whatever the limit."""

    run_id: str
    limit: Count | None = LISTED_STEPS

    def execute(self, context: CommandContext) -> RunDetailReport:
        with context.ledger() as ledger:
            export_at_end(ledger, context.observer.note)
            run = history.find_run(ledger, self.run_id)
            records = list(history.records_of_run(ledger, run.number))
            failed = [record for record in records if record.outcome.failure]
            tails = _output_tails(ledger, run, failed)
            note = note_on_rerun(ledger, run, records)
        spare = len(records) if self.limit is None else self.limit - len(failed)
        listed = [record for record in records if record.outcome.failure or (spare := spare - 1) >= 0]
        report = RunDetailReport(
            run=run_entry(run),
            steps=[_recorded_step(record, tails) for record in listed],
            steps_page=StepsPage(len(records), truncated=len(listed) < len(records)),
            note=note,
        )
        if failed:
            settings, step = context.settings, step_id(failed[0].node, failed[0].key)
            env = ("--env", settings.env) if settings.env_source == "--env" and not settings.served else ()
            command = ["barca", "logs", run.run_id, "--step", step if tails[step] else failed[0].node]
            report.hint = shlex.join([*command, "--stream", "stderr", *env])
        return report


class Reconcile(Command[HistoryReport], frozen=True, kw_only=True):
    """Confirm that a run was killed. Nothing needs repair: a run whose lock is free reads as interrupted."""

    run_id: str

    def execute(self, context: CommandContext) -> HistoryReport:
        with context.ledger() as ledger:
            export_at_end(ledger, context.observer.note)
            run = history.find_run(ledger, self.run_id)
        if run.status == "running":
            raise UsageError(f"run {run.run_id} is still running", "Stop it with Ctrl-C, or wait for it.")
        if run.status != "interrupted":
            raise UsageError(f"run {run.run_id} has ended: {run.status}", "There is nothing to reconcile.")
        return paginate(HistoryReport([run_entry(run)]), "runs", None)


def run_entry(run: Run) -> RunEntry:
    first_line = run.error and run.error.partition("\n")[0]
    return RunEntry(
        run_id=run.run_id,
        command=run.command,
        target=run.target,
        job=run.job,
        files=run.files,
        status=run.status,
        started_at=utc(run.started),
        finished_at=utc(run.finished) if run.finished else None,
        elapsed_seconds=run.elapsed,
        steps_total=run.steps_total,
        steps_executed=run.steps_executed,
        steps_cached=run.steps_cached,
        attempts=run.attempts,
        triggered_by=run.triggered_by,
        scheduled_at=run.scheduled_at,
        schedule_id=run.schedule_id,
        client_run_id=run.client_run_id,
        failure=RunFailure(run.failed_node, first_line) if run.failed_node else None,
        failed_node=run.failed_node,
        error=run.error,
        params=_overrides(run),
        git_commit=run.git_commit,
        git_branch=run.git_branch,
        git_dirty=run.git_dirty,
        request=_shown_request(run),
        run_attempts=[_attempt_entry(run, each) for each in run.run_attempts],
        skipped=run.skipped,
    )


def note_on_rerun(ledger: Ledger, run: Run, records: list[Record]) -> str | None:
    """Say what a new run would keep and repeat of one that did not succeed, or None if nothing finished."""
    definitions = {each.node: each.definition for each in records if not each.outcome.failure}
    if run.status not in UNSUCCESSFUL or not definitions:
        return None
    kinds = {node: ledger.definition(each).get("kind") for node, each in definitions.items()}
    notes = ["The assets that had finished are cached."] if "asset" in kinds.values() else []
    tasks = [node.rpartition(":")[2] for node, kind in kinds.items() if kind == "task"]
    if tasks:
        notes.append(
            f"Running it again repeats the finished task{'s' * (len(tasks) > 1)} {join_truncated(tasks)}."
        )
    return " ".join(notes) or None


def why_not_repeatable(run: Run) -> str | None:
    if run.status in ("pending", "running"):
        return "it has not ended"
    if run.command not in ("get", "run"):
        return f"it is a `barca {run.command}`"
    if not run.request:
        return "its request was not recorded on this machine"
    if REDACTED in run.params or REDACTED in json.loads(run.request).get("params", {}).values():
        return "an override holds a credential, which is not stored"
    return None


def _attempt_entry(run: Run, attempt: Attempt) -> AttemptEntry:
    status = run.status if attempt is run.run_attempts[-1] else "interrupted"
    if status == "running":
        return AttemptEntry(precise(attempt.started), None, status)
    return AttemptEntry(
        precise(attempt.started), attempt.until - attempt.started, status, list(attempt.steps)
    )


def _shown_request(run: Run) -> dict[str, Any] | None:
    if not run.request:
        return None
    given = json.loads(run.request)
    selection = given.pop("selection", None)
    partition = given.pop("keys", None) or selection
    return dict(given) | ({"partition": partition} if partition else {})


def step_failure(ledger: Ledger, record: Record) -> StepFailure:
    failure = record.outcome.failure
    assert failure
    return StepFailure(
        step=step_id(record.node, record.key),
        key=record.key,
        error=failure.error,
        traceback=failure.traceback,
        created_at=utc(record.created),
        run_id=ledger.run_id_of(record.id),
    )


def _overrides(run: Run) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):  # a team's client may have posted anything
        if run.params and isinstance(overrides := json.loads(run.params), dict):
            return overrides
    return {}


def matches_node(name: str, node: str) -> bool:
    """Tell whether `name` is the node's id or the end of it: its function, perhaps with its file."""
    return node == name or node.endswith((f":{name}", f"/{name}"))


def _parse_time(text: str, option: str) -> float:
    if (seconds := parse_duration(text)) is not None:
        return time.time() - seconds
    try:
        moment = datetime.fromisoformat(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        raise UsageError(
            f"invalid value '{text}' for {option}",
            "Give a duration (30m, 24h, 7d, 2w), a UTC date (2026-10-22) or a time (2026-10-22T08:00:00Z).",
        ) from None


def _has_target(run: Run, name: str) -> bool:
    return run.target is not None and (
        name in run.target.split(",") or any(matches_node(name, node) for node in run.job.split(","))
    )


def _mentions(run: Run, text: str) -> bool:
    """Tell whether the run's id starts with the text, or its targets or failed step contain it."""
    wanted, names = text.strip().lower(), (run.target, run.job, run.failed_node)
    return run.run_id.startswith(wanted) or any(wanted in name.lower() for name in names if name)


def _output_tails(ledger: Ledger, run: Run, failed: list[Record]) -> dict[str | None, deque[str]]:
    """Return the last lines that each failed step printed, by step id."""
    tails: dict[str | None, deque[str]] = {
        step_id(record.node, record.key): deque(maxlen=_TAIL_LINES) for record in failed
    }
    for chunk in history.log_chunks(ledger, run.number) if failed else ():
        for burst in chunk:
            if burst.step in tails:
                tails[burst.step].extend(burst.lines)
    return tails


def _recorded_step(record: Record, tails: dict[str | None, deque[str]]) -> RecordedStep:
    outcome, name = record.outcome, step_id(record.node, record.key)
    artifact, failure = outcome.artifact, outcome.failure
    error_type, error_message = failure.type_and_message if failure else (None, None)
    return RecordedStep(
        node_id=name,
        partition_key=record.key or None,
        status=outcome.status,
        attempts=record.attempts,
        elapsed_seconds=outcome.elapsed,
        cpu_seconds=outcome.cpu,
        max_rss_bytes=outcome.peak_memory,
        run_hash=record.run_hash,
        artifact_path=artifact.path if artifact else None,
        artifact_format=artifact.format if artifact else None,
        artifact_size_bytes=artifact.size if artifact else None,
        error=failure.error if failure else None,
        error_type=error_type,
        error_message=error_message,
        error_traceback=failure.traceback if failure else None,
        worker_exit=failure.worker_exit if failure else None,
        output_tail=list(tails[name]) if failure else None,
    )
