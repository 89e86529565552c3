"""When each node of a run was at work. Its size follows the nodes, not the keys."""

from collections import defaultdict

from barca.commands.reports.failures import failure_entry
from barca.commands.reports.history import run_entry
from barca.commands.reports.wording import Document
from barca.planner.records import Record
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger

_MOST_BARS, _MOST_FAILURES = 60, 10


def timeline_report(ledger: Ledger, run_id: str) -> Document:
    """Times are seconds since the run began."""
    run = history.find_run(ledger, run_id)
    by_node: dict[str, list[Record]] = defaultdict(list)
    failures = []
    for record in history.records_of_run(ledger, run.number):
        by_node[record.node].append(record)
        if record.outcome.failure:
            failures.append(record)
    lanes = [_lane(node, records, run.started) for node, records in by_node.items()]
    return {
        "run": run_entry(run),
        "started": run.started,
        "lanes": sorted(lanes, key=lambda lane: lane["bars"][0]["start"]),
        "failures": [failure_entry(ledger, record) for record in failures[:_MOST_FAILURES]],
        "failed": len(failures),
    }


def _lane(node: str, records: list[Record], origin: float) -> Document:
    """With too many steps for a bar each, neighbours share one."""
    records.sort(key=lambda record: record.started)
    size = -(-len(records) // _MOST_BARS)
    shares = [records[first : first + size] for first in range(0, len(records), size)]
    return {
        "node": node,
        "steps": len(records),
        "failed": sum(bool(record.outcome.failure) for record in records),
        "elapsed_seconds": sum(record.outcome.elapsed for record in records),
        "bars": [
            {
                "start": max(0, share[0].started - origin),
                "end": max(record.created for record in share) - origin,
                "key": share[0].key,
                "steps": len(share),
                "failed": any(record.outcome.failure for record in share),
            }
            for share in shares
        ],
    }
