"""The runs that a client made for the team and that the server has yet to record.

A result goes only once the store has confirmed it. One that is still on its way keeps the run here,
and the rest of the run goes without it. One that is lost is left out for good.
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
from barca.store.team.bundling import Bundler, ledger_name
from barca.store.team.wire import PART, Post, PostedRun

SHARED, _OWED = b"r", b"p"
_MAX_ERROR = 10_000


class PendingUpload(Struct, array_like=True):
    private: list[str]  # the run's sensors and tasks, whose results are this machine's
    pins: list[str]
    left: list[int] | None = None  # the records still to send, once some have been
    error: str | None = None


def enter(ledger: Ledger, transaction: lmdb.Transaction, run: int, debt: PendingUpload) -> None:
    transaction.put(SHARED + run.to_bytes(8), b"1", db=ledger.database("team"))
    keep(ledger, transaction, run, debt)


def keep(ledger: Ledger, transaction: lmdb.Transaction, run: int, debt: PendingUpload) -> None:
    ledger.put(transaction, "team", _OWED + run.to_bytes(8), debt)


def settle(ledger: Ledger, transaction: lmdb.Transaction, run: int, has_records: bool) -> None:
    for kind in (_OWED,) if has_records else (_OWED, SHARED):
        transaction.delete(kind + run.to_bytes(8), db=ledger.database("team"))


def owed(ledger: Ledger) -> dict[int, PendingUpload]:
    """By run number, oldest first. Runs that are still going are among them."""
    entries = ledger.between("team", _OWED, _OWED + b"\xff") if ledger.exists else ()
    return {int.from_bytes(key[1:]): msgpack.decode(data, type=PendingUpload) for key, data in entries}


def unsent_records(ledger: Ledger, run: int, debt: PendingUpload) -> Iterator[Record]:
    private, left = set(debt.private), None if debt.left is None else set(debt.left)
    for record in history.records_of_run(ledger, run):
        if record.outcome.artifact and record.node not in private and (left is None or record.id in left):
            yield record


def unsent_by_node(ledger: Ledger) -> dict[str, list[Record]]:
    found: dict[str, list[Record]] = {}
    for run, debt in owed(ledger).items():
        for record in unsent_records(ledger, run, debt):
            found.setdefault(record.node, []).append(record)
    return found


class Sending:
    """One run, sorted into what can go now and what cannot."""

    def __init__(self, ledger: Ledger, store: str, run: Run, debt: PendingUpload, sent: set[int]) -> None:
        self._ledger, self._store, self._run, self._pins = ledger, store, run, debt.pins
        self.ready: list[tuple[Record, str]] = []  # each with its pack
        self.waiting: list[Record] = []  # for their upload
        self.has_records = next(history.records_of_run(ledger, run.number), None) is not None
        has_store = catalog.account_of(ledger).store == store
        for record in unsent_records(ledger, run.number, debt):
            if record.id in sent:
                continue
            if has_store and (copy := catalog.copy_of(ledger, record.artifact)):
                self.ready.append((record, copy.pack))
            elif artifacts.intact(ledger.root, record.artifact):
                self.waiting.append(record)

    def next_post(self) -> Post:
        """Of the first of `ready`. The caller takes them off once they are recorded."""
        bundler, run = Bundler(self._ledger), self._run
        for record, pack in self.ready[:PART]:
            bundler.add(record, pack)
        fields = structs.asdict(run) | {"error": run.error and run.error[:_MAX_ERROR]}
        fields |= {"status": "interrupted"} if run.status == "running" else {}
        return Post(
            ledger=ledger_name(self._ledger),
            sent=time.time(),
            run=convert(fields, PostedRun),
            bundle=bundler.bundle,
            pins=self._pins,
        )

    def upload_again(self, paths: list[str]) -> None:
        """The store has lost these, so the next run's uploads look at this run again."""
        account, number = catalog.account_of(self._ledger), self._run.number
        if number < account.next_run:
            account = structs.replace(account, open_runs=tuple(sorted({*account.open_runs, number})))
        if account.store == self._store:
            catalog.save(self._ledger, self._store, dict.fromkeys(paths), account)
