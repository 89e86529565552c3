"""The failures that stand: those of steps which have not succeeded since."""

from collections import defaultdict
from itertools import islice

from barca.commands.reports.wording import Document
from barca.planner.node_state import NodeState, step_id
from barca.planner.plan import Plan
from barca.planner.records import Record
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger
from barca.text.formats import utc

_RUNS_LOOKED_AT, _RUNS_READ = 1000, 20
Failures = dict[str, dict[str, Record]]
"""By node and key."""


def standing_failures(ledger: Ledger, plan: Plan) -> Failures:
    """Failures have no index, so these are from the latest runs that had any, and each node's last record."""
    troubled = (run for run in islice(ledger.runs(), _RUNS_LOOKED_AT) if run.status != "success")
    records = [
        record
        for run in islice(troubled, _RUNS_READ)
        for record in history.records_of_run(ledger, run.number)
        if record.outcome.failure
    ]
    records += map(ledger.record, filter(None, (ledger.history(node).last for node in plan.states)))
    found: Failures = defaultdict(dict)
    for record in sorted(records, key=lambda record: record.created):
        if record.outcome.failure:
            latest = ledger.candidates(record.node, record.key)[:1]
            if not latest or ledger.record(latest[0][1]).created < record.created:
                found[record.node][record.key] = record
    return found


def failed_rows(state: NodeState, failures: Failures) -> dict[int, Record]:
    """A key that is cached all the same, or is no key any more, does not count."""
    mine = failures.get(state.node.id)
    if not mine or not state.has_keys:
        return {}
    return {row: record for row in open_rows(state) if (record := mine.get(state.keys.label(row)))}


def failure_entry(ledger: Ledger, record: Record) -> Document:
    failure = record.outcome.failure
    assert failure
    return {
        "step": step_id(record.node, record.key),
        "key": record.key,
        "error": failure.error,
        "traceback": failure.traceback,
        "created_at": utc(record.created),
        "run_id": ledger.run_id_of(record.id),
    }


def open_rows(state: NodeState) -> list[int] | range:
    return list(state.steps) if state.opened else state.rows
