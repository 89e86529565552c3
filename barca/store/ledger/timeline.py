"""Which result of each key was current at an earlier time.

A record is its key's current result from when it is made. The ledger's `timeline` database has the other
changes, under the record's id and the time: an older record became current again, as when an edit was undone,
or its key was removed from the node.
"""

import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import lmdb

from barca.planner.records import RUN_SHIFT, Record
from barca.store.ledger.history import records_of_node
from barca.store.ledger.ledger import Ledger

_KEY, _VALUE = struct.Struct(">Qd"), struct.Struct(">Q?")


class Change(NamedTuple):
    """A record became its key's current result or, if `is_removal`, the node lost that key."""

    time: float
    run: int  # the run's number, or 0 for a result that came from the team
    record: Record
    is_removal: bool = False


def note(ledger: Ledger, transaction: lmdb.Transaction, ids: Iterable[int], is_removal: bool = False) -> None:
    """Note that these records have just become current again, or have lost their keys."""
    value = _VALUE.pack(ledger.current_run.number if ledger.current_run else 0, is_removal)
    for record_id in ids:
        transaction.put(_KEY.pack(record_id, time.time()), value, db=ledger.database("timeline"))


def changes_of(ledger: Ledger, node: str) -> list[Change]:
    """Return all that the ledger still knows of how a node's results changed, oldest first."""
    records = {each.id: each for each in records_of_node(ledger, node) if each.outcome.artifact}
    found = [Change(each.created, each.id >> RUN_SHIFT, each) for each in records.values()]
    for key, value in ledger.scan("timeline"):
        (record_id, when), (run, is_removal) = _KEY.unpack(key), _VALUE.unpack(value)
        if record_id in records:
            found.append(Change(when, run, records[record_id], is_removal))
    return sorted(found, key=lambda change: (change.time, change.record.id))


def in_force(changes: list[Change], counts: Callable[[Change], bool], run: int = 0) -> dict[str, Change]:
    """Return each key's last change among those that count. One that `run` made wins over other runs'."""
    counted = list(filter(counts, changes))
    last = {change.record.key: change for change in counted}
    last |= {change.record.key: change for change in counted if run and change.run == run}
    return {key: change for key, change in last.items() if not change.is_removal}


def entries_of(ledger: Ledger, record_id: int) -> Iterator[tuple[bytes, int]]:
    """Yield the key and the run's number of each entry about a record, oldest first."""
    for key, value in ledger.between("timeline", record_id.to_bytes(8), (record_id + 1).to_bytes(8)):
        yield key, _VALUE.unpack(value)[0]
