"""`barca stats`: the time and memory of a node's recorded executions, over all its partition keys."""

import math
from collections.abc import Sequence
from typing import TypeVar

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.report import JsonObject
from barca.planner.records import Record
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger
from barca.text.formats import utc

_RECENT = 10
_Number = TypeVar("_Number", int, float)


class Execution(JsonObject):
    run_id: str | None
    partition_key: str | None
    status: str
    created_at: str
    elapsed_seconds: float
    cpu_seconds: float
    max_rss_bytes: int | None
    attempts: int
    error_message: str | None


class StatsReport(JsonObject):
    """Times and memory cover only successes, since a step that failed at once would skew them."""

    id: str
    total_runs: int
    failed_runs: int
    cache_hit_rate: float
    avg_elapsed_seconds: float | None
    median_elapsed_seconds: float | None
    p95_elapsed_seconds: float | None
    max_elapsed_seconds: float | None
    median_cpu_seconds: float | None
    max_cpu_seconds: float | None
    median_max_rss_bytes: int | None
    max_rss_bytes: int | None
    recent_runs: list[Execution]


class Stats(ProjectCommand[StatsReport], frozen=True, kw_only=True):
    target: str

    def execute(self, context: CommandContext) -> StatsReport:
        with context.project(self.files) as project:
            ledger, node = project.cache.ledger, project.graph.find(self.target).id
            records = [record for record in history.records_of_node(ledger, node) if not record.accepted]
            recent = [_execution(ledger, record) for record in reversed(records[-_RECENT:])]
        successes = [record.outcome for record in records if record.outcome.artifact]
        elapsed = sorted(outcome.elapsed for outcome in successes)
        cpu = sorted(outcome.cpu for outcome in successes)
        memory = sorted(filter(None, (outcome.peak_memory for outcome in successes)))
        repeats = len(records) - len({record.run_hash for record in records})
        return StatsReport(
            id=node,
            total_runs=len(records),
            failed_runs=sum(bool(record.outcome.failure) for record in records),
            cache_hit_rate=repeats / len(records) if records else 0.0,
            avg_elapsed_seconds=sum(elapsed) / len(elapsed) if elapsed else None,
            median_elapsed_seconds=_percentile(elapsed, 50),
            p95_elapsed_seconds=_percentile(elapsed, 95),
            max_elapsed_seconds=_percentile(elapsed, 100),
            median_cpu_seconds=_percentile(cpu, 50),
            max_cpu_seconds=_percentile(cpu, 100),
            median_max_rss_bytes=_percentile(memory, 50),
            max_rss_bytes=_percentile(memory, 100),
            recent_runs=recent,
        )


def _execution(ledger: Ledger, record: Record) -> Execution:
    outcome = record.outcome
    return Execution(
        run_id=ledger.run_id_of(record.id),
        partition_key=record.key or None,
        status=outcome.status,
        created_at=utc(record.created),
        elapsed_seconds=outcome.elapsed,
        cpu_seconds=outcome.cpu,
        max_rss_bytes=outcome.peak_memory,
        attempts=record.attempts,
        error_message=outcome.failure.type_and_message[1] if outcome.failure else None,
    )


def _percentile(ordered: Sequence[_Number], percent: int) -> _Number | None:
    """Return the nearest-rank percentile, which is always a value that was measured."""
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else None
