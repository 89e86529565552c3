"""Retention: dropping the oldest runs with their logs and records, a few after each run.

A record outlives its run while the cache can still serve it or `status` show it: while the index has it or
its node's history names it. It also stays while it has a tag, or a kept run made it current again. Such
survivors are revisited in rotation, since newer results push them out of the index in time. Deletions reach
the export through the journal, like any other change.
"""

import os
import time
from itertools import islice

import lmdb
from msgspec import Struct, msgpack

from barca.planner.block_parts import blocks_in
from barca.planner.records import RUN_SHIFT, Reads, Record
from barca.settings.config import Retention
from barca.store.ledger import timeline
from barca.store.ledger.ledger import UPLOAD_STATE_KEY, Ledger, decode_record, decode_run, name_key
from barca.store.ledger.tags import tagged_records

_AT_A_TIME = 500
"""Runs, chunks of lines or records that one small run pays for. A large run pays in proportion."""
_SHARED = ("reads", "definitions", "digests", "uploads")
_MIN_SHARED = 2000


class RetentionProgress(Struct, array_like=True):
    """How far retention has come. It is stored by position."""

    examined: int = 1 << RUN_SHIFT  # every record with a smaller id has been looked at once
    revisit: int = 0  # the next survivor to look at again
    shared: int = 0  # how many shared entries were left when they were last collected
    logs_from: int = 0  # the lines of parent runs were dropped for their size


def retention_progress(ledger: Ledger) -> RetentionProgress:
    """Return the stored progress of retention."""
    data = ledger.get("meta", b"retention")
    return msgpack.decode(data, type=RetentionProgress) if data else RetentionProgress()


def prune(ledger: Ledger, keep: Retention, recorded: int) -> None:
    """Apply the limits after a run that made `recorded` records. Usually this only reads a few entries."""
    if not _is_due(ledger, keep):
        return
    budget = _AT_A_TIME + 2 * recorded
    with ledger.writing() as transaction:
        progress = retention_progress(ledger)  # again, now that no other command can move it
        first = _drop_runs(ledger, transaction, keep)
        _drop_logs(ledger, transaction, keep, first, progress)
        start, horizon = progress.examined, first << RUN_SHIFT
        progress.examined, seen = _drop_records(ledger, transaction, start, horizon, budget, first)
        progress.revisit, _ = _drop_records(ledger, transaction, progress.revisit, start, 2 * seen, first)
        if progress.revisit >= start:
            progress.revisit = 0
        if (
            _count_shared(ledger, transaction) > max(_MIN_SHARED, 2 * progress.shared)
            and ledger.locks.is_alone()
        ):
            _collect_shared(ledger, transaction)
            progress.shared = _count_shared(ledger, transaction)
        ledger.put(transaction, "meta", b"retention", progress)


def _is_due(ledger: Ledger, keep: Retention) -> bool:
    """Return whether there is anything to drop.

    Runs may exceed their limit by 1%, so that few pay for a commit.
    """
    with ledger.reading() as transaction:
        runs, logs = (transaction.cursor(ledger.database(name)) for name in ("runs", "logs"))
        if not runs.first():
            return False
        oldest = decode_run(runs.value())
        return (
            transaction.stat(ledger.database("runs"))["entries"] > keep.runs + keep.runs // 100
            or oldest.started < _earliest(keep)
            or retention_progress(ledger).examined < oldest.number << RUN_SHIFT
            or (logs.first() and bytes(logs.key()) < bytes(runs.key()))
            or _log_bytes(ledger, transaction) > keep.log_bytes
        )


def _earliest(keep: Retention) -> float:
    return time.time() - keep.days * 86400 if keep.days else 0


def _drop_runs(ledger: Ledger, transaction: lmdb.Transaction, keep: Retention) -> int:
    """Drop the oldest runs, and return the number of the first one left.

    The last stays, to number the next.
    """
    cursor = transaction.cursor(ledger.database("runs"))
    left = transaction.stat(ledger.database("runs"))["entries"]
    least, earliest = max(1, left - max(_AT_A_TIME, keep.runs // 50)), _earliest(keep)
    while cursor.first() and left > least:
        run = decode_run(cursor.value())
        if run.status == "running" or (left <= keep.runs and run.started >= earliest):
            break
        cursor.delete()
        left -= 1
    return int.from_bytes(cursor.key())


def _drop_logs(
    ledger: Ledger, transaction: lmdb.Transaction, keep: Retention, first: int, progress: RetentionProgress
) -> None:
    """Drop the logs of dropped runs, then the oldest until the rest fit.

    Running runs and the latest keep theirs.
    """
    runs, cursor = (transaction.cursor(ledger.database(name)) for name in ("runs", "logs"))
    runs.last()
    spared = min([int.from_bytes(runs.key()), *ledger.running()])
    for _ in range(_AT_A_TIME):
        if not cursor.first():
            return
        number = int.from_bytes(cursor.key()[:8])
        if number >= first:
            if number >= spared or _log_bytes(ledger, transaction) <= keep.log_bytes * 0.99:
                return
            progress.logs_from = number + 1
        while cursor.first() and int.from_bytes(cursor.key()[:8]) == number:
            cursor.delete()


def _log_bytes(ledger: Ledger, transaction: lmdb.Transaction) -> int:
    pages = transaction.stat(ledger.database("logs"))
    return int(pages["psize"] * (pages["leaf_pages"] + pages["overflow_pages"]))


def _drop_records(
    ledger: Ledger, transaction: lmdb.Transaction, start: int, end: int, budget: int, first_run: int
) -> tuple[int, int]:
    """Drop unneeded records among `budget` ids from `start`.

    Return the next id, and how many were examined.
    """
    entries = list(islice(ledger.between("records", start.to_bytes(8), end.to_bytes(8)), budget + 1))
    tagged = tagged_records(ledger) if entries else set()
    for key, data in entries[:budget]:
        record = decode_record(data)
        changes = list(timeline.entries_of(ledger, record.id))
        outdated = [entry for entry, run in changes if run < first_run]
        if len(outdated) < len(changes) or record.id in tagged or _is_needed(ledger, record):
            outdated = outdated[:-1]  # the last may still be in force
        else:
            transaction.delete(key, db=ledger.database("records"))
        for entry in outdated:
            transaction.delete(entry, db=ledger.database("timeline"))
    return (int.from_bytes(entries[-1][0]), budget) if len(entries) > budget else (end, len(entries))


def _is_needed(ledger: Ledger, record: Record) -> bool:
    indexed = ledger.failures if record.outcome.failure else ledger.candidates
    if any(record_id == record.id for _, record_id in indexed(record.node, record.key)):
        return True
    history = ledger.history(record.node)
    return record.id in (history.last, history.bytes_changed, ledger.last_failure(record.node, record.key))


def _count_shared(ledger: Ledger, transaction: lmdb.Transaction) -> int:
    return sum(transaction.stat(ledger.database(name))["entries"] for name in _SHARED)


def _collect_shared(ledger: Ledger, transaction: lmdb.Transaction) -> None:
    """Drop the reads, definitions and uploads that no record names, and the digests of missing files.

    It reads every record, so it waits until their number has doubled. No other command may be
    running, since a run stores its reads ahead of the records that name them.
    """
    reads, definitions, artifacts = set[str](), set[str](), {UPLOAD_STATE_KEY}
    for _, data in transaction.cursor(ledger.database("records")):
        record = decode_record(data)
        definitions.add(record.definition)
        reads.update(record.outcome.reads)
        if record.outcome.artifact:
            artifacts.add(name_key(record.artifact.path))
    definitions.update([block for each in definitions for block in blocks_in(ledger.definition(each))])
    waiting = list(reads)
    while waiting:
        if (reads_id := waiting.pop()) and (parent := _parent(ledger, reads_id)) not in reads:
            reads.add(parent)
            waiting.append(parent)
    for name, used in (
        ("reads", set(map(str.encode, reads))),
        ("definitions", set(map(str.encode, definitions))),
        ("uploads", artifacts),
    ):
        for key in [key for key, _ in ledger.scan(name) if key not in used]:
            transaction.delete(key, db=ledger.database(name))
    for key, data in ledger.scan("digests"):
        if not os.path.exists(os.path.join(ledger.root, msgpack.decode(data)[0])):
            transaction.delete(key, db=ledger.database("digests"))


def _parent(ledger: Ledger, reads_id: str) -> str:
    data = ledger.get("reads", reads_id.encode())
    return msgpack.decode(data, type=Reads).parent if data else ""
