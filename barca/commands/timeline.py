"""The timeline of one run, for its page in the web UI."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate

from barca.commands.base import Command, CommandContext
from barca.commands.history import (
    UNSUCCESSFUL,
    RunEntry,
    StepFailure,
    note_on_rerun,
    run_entry,
    step_failure,
    why_not_repeatable,
)
from barca.commands.report import JsonObject
from barca.planner.node_state import split_step_id
from barca.planner.records import Record
from barca.store.ledger import history
from barca.store.ledger.runs import Run

_MAX_BARS, _MAX_FAILURES = 60, 10


class Bar(JsonObject):
    start: float  # in seconds of run time, which leaves out the time between attempts
    end: float
    key: str
    steps: int
    status: str  # an outcome's, or for a step that was stopped "cancelled" or "interrupted"


class Lane(JsonObject):
    node: str
    status: str
    steps: int
    elapsed_seconds: float
    bars: list[Bar]


class TimelineReport(JsonObject):
    run: RunEntry
    lanes: list[Lane]
    failures: list[StepFailure]
    failed: int
    note: str | None
    can_retry: bool  # it left something undone
    not_repeatable: str | None  # the reason


class Timeline(Command[TimelineReport], frozen=True, kw_only=True):
    """Report when each node of a run was running. Its size grows with the nodes, not with their keys."""

    run_id: str

    def execute(self, context: CommandContext) -> TimelineReport:
        with context.ledger() as ledger:
            run = history.find_run(ledger, self.run_id)
            records = list(history.records_of_run(ledger, run.number))
            failed = [record for record in records if record.outcome.failure]
            failures = [step_failure(ledger, record) for record in failed[:_MAX_FAILURES]]
            note = note_on_rerun(ledger, run, records)
        return timeline_report(run, records, failures, note)


def timeline_report(
    run: Run, records: list[Record], failures: list[StepFailure], note: str | None
) -> TimelineReport:
    entry, run_time = run_entry(run), _RunTime(run)
    by_node: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        by_node[record.node].append(record)
    lanes = {node: _lane(node, each, run_time) for node, each in by_node.items()}
    if lane := lanes.get(split_step_id(run.failed_node or "")[0]):
        lane.status = "failed"  # it may be its sink that failed
    for attempt, shown in zip(run.run_attempts, entry.run_attempts, strict=True):
        status = "cancelled" if shown.status == "cancelled" else "interrupted"
        for step in shown.stopped:
            node, key = split_step_id(step)
            bar = Bar(run_time(attempt.steps[step]), run_time(attempt.until), key[1:-1], 1, status)
            lane = lanes.setdefault(node, Lane(node, status, 0, 0, []))
            lane.bars.append(bar)
            lane.elapsed_seconds += bar.end - bar.start
            if attempt is run.run_attempts[-1] and lane.status == "success":
                lane.status = status
    return TimelineReport(
        run=entry,
        lanes=sorted(lanes.values(), key=lambda lane: min(bar.start for bar in lane.bars)),
        failures=failures,
        failed=sum(bool(record.outcome.failure) for record in records),
        note=note,
        can_retry=run.status in UNSUCCESSFUL,
        not_repeatable=why_not_repeatable(run),
    )


class _RunTime:
    """Converts a moment to the seconds for which the run had been running by then."""

    def __init__(self, run: Run) -> None:
        self._starts = [each.started for each in run.run_attempts] or [run.started]
        self._before = list(accumulate((each.until - each.started for each in run.run_attempts), initial=0.0))

    def __call__(self, moment: float) -> float:
        attempt = max(0, bisect_right(self._starts, moment) - 1)
        return self._before[attempt] + max(0, moment - self._starts[attempt])


def _lane(node: str, records: list[Record], run_time: _RunTime) -> Lane:
    """Lay out a node's steps as bars. If there are too many, consecutive steps share a bar."""
    records.sort(key=lambda record: record.started)
    size = -(-len(records) // _MAX_BARS)
    return Lane(
        node=node,
        status=_status(records),
        steps=len(records),
        elapsed_seconds=sum(record.outcome.elapsed for record in records),
        bars=[
            Bar(
                start=run_time(steps[0].started),
                end=run_time(max(record.created for record in steps)),
                key=steps[0].key,
                steps=len(steps),
                status=_status(steps),
            )
            for steps in (records[first : first + size] for first in range(0, len(records), size))
        ],
    )


def _status(records: list[Record]) -> str:
    return min((record.outcome.status for record in records), key=("failed", "not_ready", "success").index)
