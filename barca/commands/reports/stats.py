"""The result of `stats`: what a node's recorded executions cost, over all its keys."""

import math
from collections.abc import Sequence

from barca.commands.reports.wording import Document
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger
from barca.text.formats import utc

EXECUTION_FIELDS = (
    "run_id partition_key status created_at elapsed_seconds cpu_seconds max_rss_bytes attempts error_message"
).split()
_RECENT = 10


def stats_report(ledger: Ledger, node: str) -> Document:
    """Times and memory are those of successes: a step that failed at once would flatter them."""
    records = [record for record in history.records_of_node(ledger, node) if not record.accepted]
    successes = [record for record in records if not record.outcome.failure]
    elapsed = sorted(record.outcome.elapsed for record in successes)
    cpu = sorted(record.outcome.cpu for record in successes)
    memory = sorted(filter(None, (record.outcome.peak_memory for record in successes)))
    repeats = len(records) - len({record.run_hash for record in records})
    return {
        "id": node,
        "total_runs": len(records),
        "failed_runs": len(records) - len(successes),
        "cache_hit_rate": repeats / len(records) if records else 0.0,
        "avg_elapsed_seconds": sum(elapsed) / len(elapsed) if elapsed else None,
        "median_elapsed_seconds": _percentile(elapsed, 50),
        "p95_elapsed_seconds": _percentile(elapsed, 95),
        "max_elapsed_seconds": _percentile(elapsed, 100),
        "median_cpu_seconds": _percentile(cpu, 50),
        "max_cpu_seconds": _percentile(cpu, 100),
        "median_max_rss_bytes": _percentile(memory, 50),
        "max_rss_bytes": _percentile(memory, 100),
        "recent_runs": [
            {
                "run_id": ledger.run_id_of(record.id),
                "partition_key": record.key or None,
                "status": "failed" if record.outcome.failure else "success",
                "created_at": utc(record.created),
                "elapsed_seconds": record.outcome.elapsed,
                "cpu_seconds": record.outcome.cpu,
                "max_rss_bytes": record.outcome.peak_memory,
                "attempts": record.attempts,
                "error_message": record.outcome.failure and record.outcome.failure.type_and_message[1],
            }
            for record in reversed(records[-_RECENT:])
        ],
    }


def _percentile(ordered: Sequence[float], percent: int) -> float | None:
    """By nearest rank, so it is always a value that was measured."""
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else None
