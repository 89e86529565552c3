"""The outbox: the runs that a client made for the team and that the server has yet to record.

A result is posted only once the store has confirmed it. While one is still being uploaded, the run stays in
the outbox and its other results are posted. A result that is lost is left out for good.
"""

import time
from collections.abc import Iterator

import lmdb
from msgspec import Struct, convert, msgpack, structs

from barca.planner.records import Record
from barca.store import artifacts
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run
from barca.store.remote import catalog
from barca.store.team.bundles import Bundler, ledger_name
from barca.store.team.wire import PART, Post, PostedRun

SHARED, _PENDING = b"r", b"p"
_MAX_ERROR = 10_000


class PendingRun(Struct, array_like=True):
    """A run's entry in the outbox. It is stored by position."""

    private: list[str]  # the run's sensors and tasks, whose results are this machine's
    pins: list[str]
    left: list[int] | None = None  # the records still to send, once some have been
    error: str | None = None


def enter(ledger: Ledger, transaction: lmdb.Transaction, run: int, pending: PendingRun) -> None:
    """Mark a run as made for the team, and put it in the outbox."""
    transaction.put(SHARED + run.to_bytes(8), b"1", db=ledger.database("team"))
    update(ledger, transaction, run, pending)


def update(ledger: Ledger, transaction: lmdb.Transaction, run: int, pending: PendingRun) -> None:
    """Store a run's entry in the outbox."""
    ledger.put(transaction, "team", _PENDING + run.to_bytes(8), pending)


def remove(ledger: Ledger, transaction: lmdb.Transaction, run: int, has_records: bool) -> None:
    """Remove a run from the outbox, once the server has recorded all of it."""
    for kind in (_PENDING,) if has_records else (_PENDING, SHARED):
        transaction.delete(kind + run.to_bytes(8), db=ledger.database("team"))


def pending_runs(ledger: Ledger) -> dict[int, PendingRun]:
    """Return the outbox by run number, oldest first. It includes runs that are still running."""
    entries = ledger.between("team", _PENDING, _PENDING + b"\xff") if ledger.exists else ()
    return {int.from_bytes(key[1:]): msgpack.decode(data, type=PendingRun) for key, data in entries}


def unsent_records(ledger: Ledger, run: int, pending: PendingRun) -> Iterator[Record]:
    private, left = set(pending.private), None if pending.left is None else set(pending.left)
    for record in history.records_of_run(ledger, run):
        if record.outcome.artifact and record.node not in private and (left is None or record.id in left):
            yield record


def unsent_by_node(ledger: Ledger) -> dict[str, list[Record]]:
    found: dict[str, list[Record]] = {}
    for run, pending in pending_runs(ledger).items():
        for record in unsent_records(ledger, run, pending):
            found.setdefault(record.node, []).append(record)
    return found


class RunToPost:
    """The unsent records of one run, sorted into those that can be posted now and those that must wait."""

    def __init__(self, ledger: Ledger, store: str, run: Run, pending: PendingRun, sent: set[int]) -> None:
        self._ledger, self._store, self._run, self._pins = ledger, store, run, pending.pins
        self.ready: list[tuple[Record, str]] = []  # each with its pack
        self.waiting: list[Record] = []  # for their upload
        self.has_records = next(history.records_of_run(ledger, run.number), None) is not None
        has_store = catalog.upload_state(ledger).store == store
        for record in unsent_records(ledger, run.number, pending):
            if record.id in sent:
                continue
            if has_store and (copy := catalog.copy_of(ledger, record.artifact)):
                self.ready.append((record, copy.pack))
            elif artifacts.intact(ledger.root, record.artifact):
                self.waiting.append(record)

    def next_post(self) -> Post:
        """Build a post from the first records of `ready`. The caller removes them once they are recorded."""
        bundler, run = Bundler(self._ledger), self._run
        for record, pack in self.ready[:PART]:
            bundler.add(record, pack)
        fields = structs.asdict(run) | {"error": run.error and run.error[:_MAX_ERROR]}
        fields["skipped"] = {node: why[:_MAX_ERROR] for node, why in run.skipped.items()}
        fields |= {"status": "interrupted"} if run.status == "running" else {}
        return Post(
            ledger=ledger_name(self._ledger),
            sent=time.time(),
            run=convert(fields, PostedRun),
            bundle=bundler.bundle,
            pins=self._pins,
        )

    def upload_again(self, paths: list[str]) -> None:
        """Note that the store has lost these artifacts, so that the next run uploads them again."""
        state, number = catalog.upload_state(self._ledger), self._run.number
        if number < state.next_run:
            state = structs.replace(state, open_runs=tuple(sorted({*state.open_runs, number})))
        if state.store == self._store:
            catalog.save(self._ledger, self._store, dict.fromkeys(paths), state)
