"""The timeline of one run, for its page in the web UI."""

from collections import defaultdict

from barca.commands.base import Command, CommandContext
from barca.commands.history import RunEntry, StepFailure, run_entry, step_failure
from barca.commands.report import JsonObject
from barca.planner.records import Record
from barca.store.ledger import history

_MAX_BARS, _MAX_FAILURES = 60, 10


class Bar(JsonObject):
    start: float  # in seconds since the run began
    end: float
    key: str
    steps: int
    failed: bool


class Lane(JsonObject):
    node: str
    steps: int
    failed: int
    elapsed_seconds: float
    bars: list[Bar]


class TimelineReport(JsonObject):
    run: RunEntry
    started: float
    lanes: list[Lane]
    failures: list[StepFailure]
    failed: int


class Timeline(Command[TimelineReport], frozen=True, kw_only=True):
    """Report when each node of a run was running. Its size grows with the nodes, not with their keys."""

    run_id: str

    def execute(self, context: CommandContext) -> TimelineReport:
        with context.ledger() as ledger:
            run = history.find_run(ledger, self.run_id)
            records = list(history.records_of_run(ledger, run.number))
            failed = [record for record in records if record.outcome.failure]
            failures = [step_failure(ledger, record) for record in failed[:_MAX_FAILURES]]
        by_node: dict[str, list[Record]] = defaultdict(list)
        for record in records:
            by_node[record.node].append(record)
        lanes = [_lane(node, each, run.started) for node, each in by_node.items()]
        lanes.sort(key=lambda lane: lane.bars[0].start)
        return TimelineReport(run_entry(run), run.started, lanes, failures, len(failed))


def _lane(node: str, records: list[Record], origin: float) -> Lane:
    """Lay out a node's steps as bars. If there are too many, consecutive steps share a bar."""
    records.sort(key=lambda record: record.started)
    size = -(-len(records) // _MAX_BARS)
    return Lane(
        node=node,
        steps=len(records),
        failed=sum(bool(record.outcome.failure) for record in records),
        elapsed_seconds=sum(record.outcome.elapsed for record in records),
        bars=[
            Bar(
                start=max(0, steps[0].started - origin),
                end=max(record.created for record in steps) - origin,
                key=steps[0].key,
                steps=len(steps),
                failed=any(record.outcome.failure for record in steps),
            )
            for steps in (records[first : first + size] for first in range(0, len(records), size))
        ],
    )
