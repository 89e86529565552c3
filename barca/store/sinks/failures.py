"""The keys of a node that its sinks lack because writing failed, until a later run writes them.

The step itself has succeeded, so its records do not say this.
"""

import time

from msgspec import msgpack, structs

from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT, SINK_ERROR, Record
from barca.store.ledger.ledger import Ledger, name_key


def is_sink_failure(record: Record) -> bool:
    return bool((failure := record.outcome.failure) and failure.error.startswith(SINK_ERROR))


def sink_failures(ledger: Ledger, node: str) -> dict[str, Record]:
    """Return a node's failures by key. An empty key stands for all of them."""
    data = ledger.get("sinks", _name(node))
    return msgpack.decode(data, type=dict[str, Record]) if data else {}


def update_sink_failures(ledger: Ledger, plan: Plan, node: str) -> None:
    """Store this run's failures of a node's sinks, and forget those of the keys that it has written."""
    state, before = plan.states[node].barrier, sink_failures(ledger, node)
    after = dict(before)
    if before and state.opened:
        for key in ("", *(state.keys.label(row) for row in state.rows if row not in state.steps)):
            after.pop(key, None)
    assert ledger.current_run
    own_id = ledger.current_run.number << RUN_SHIFT  # names this run, and not the one that made the result
    for record in plan.progress.failed.values():
        if record.node == node and is_sink_failure(record):
            after[record.key] = structs.replace(record, id=own_id, created=time.time())
    if after != before:
        with ledger.writing() as transaction:
            ledger.put(transaction, "sinks", _name(node), after)


def _name(node: str) -> bytes:
    return name_key(f"\0{node}")  # a sink's id starts with no such byte
