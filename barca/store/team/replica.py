"""A client's copy of the team's records, and which of its ledger's records a run for the team may use.

The `team` database has:

    s              -> ReplicaState
    m, node        -> the definition that was last looked up, and its Mark
    r, run number  -> that run was made for the team
    p, run number  -> and the server has yet to record it: see outbox.py

A copied record is like any other, in the run numbered 0. What `--local` runs made is left out, so
that a private refresh or pin never passes for the team's. When the server turns out to have another
ledger, all that came from the old one or went to it is left out as well.
"""

import os
from collections.abc import Iterable
from functools import partial

import lmdb
from msgspec import Struct, msgpack

from barca.planner.records import RUN_SHIFT, Record
from barca.store.ledger.ledger import ENTRY, Ledger, index_of, name_key
from barca.store.team import outbox
from barca.store.team.bundles import Importer, note_copies
from barca.store.team.outbox import SHARED, PendingRun
from barca.store.team.wire import Listing, Mark, Receipt, Want

_STATE, _MARK = b"s", b"m"
_decode_mark = msgpack.Decoder(tuple[str, Mark]).decode


class ReplicaState(Struct, array_like=True):
    ledger: str = ""  # the server's, unless it has none yet
    epoch: str = ""  # changes when the server has another ledger
    first_copy: int = 1  # of this epoch
    next_copy: int = 1


class Replica:
    def __init__(self, ledger: Ledger, store: str, definitions: dict[str, str], pending: PendingRun) -> None:
        """Look up `definitions`, which are by asset. `pending` is the outbox entry for this command's run."""
        self._ledger, self._store, self._definitions, self._pending = ledger, store, definitions, pending
        self.state = _state(ledger.get("team", _STATE))
        self._shared: dict[int, bool] = {}  # by run number
        self._entered = False

    def wants(self) -> list[Want]:
        """Return what to ask the server for: each node's definition, and how much of it has been seen."""
        found = []
        for node, definition in self._definitions.items():
            data = self._ledger.get("team", _MARK + name_key(node))
            seen, mark = _decode_mark(data) if data else (None, Mark())
            found.append(Want(node, definition, mark if seen == definition else Mark()))
        return found

    def take(self, listing: Listing) -> None:
        """Copy a listing's records into the ledger. Nothing is written if it has nothing new."""
        ledger, bundle = self._ledger, listing.bundle
        if not (bundle.records or listing.marks or self.state.ledger not in ("", listing.ledger)):
            return
        note_copies(ledger, self._store, bundle)
        with ledger.writing() as transaction:
            state = self._state_for(transaction, listing.ledger)
            importer, unsent = Importer(ledger, transaction, bundle), outbox.pending_runs(ledger).keys()
            for record in bundle.records:
                twins = (each for each in importer.with_same_hash(record) if each.result == record.result)
                twin = next((each for each in twins if self._is_shared(each.id)), None)
                if not twin:
                    importer.store(record, state.next_copy)
                    state.next_copy += 1
                importer.insert(twin or record, partial(_is_later_and_unsent, record, unsent))
            importer.finish()
            for node in listing.marks.keys() & self._definitions.keys():
                self._put_mark(transaction, node, self._definitions[node], listing.marks[node])
            ledger.put(transaction, "team", _STATE, state)
        ledger.locks.enter()

    def note_receipt(self, receipt: Receipt) -> None:
        """Advance the marks of nodes that nobody else added to, so that own results do not come back."""
        if not receipt.grown:
            return
        with self._ledger.writing() as transaction:
            self._ledger.put(transaction, "team", _STATE, self._state_for(transaction, receipt.ledger))
            for node in receipt.grown.keys() & self._definitions.keys():
                before, after = receipt.grown[node]
                data = transaction.get(_MARK + name_key(node), db=self._ledger.database("team"))
                definition, mark = _decode_mark(data) if data else (self._definitions[node], Mark())
                if mark.results == before:
                    mark = Mark(after.results, max(after.newest, mark.newest))
                    self._put_mark(transaction, node, definition, mark)

    def enter_run(self, transaction: lmdb.Transaction) -> None:
        """Put the run in the outbox at its first commit, so that it is posted even if it is killed."""
        if (run := self._ledger.current_run) and not self._entered:
            outbox.enter(self._ledger, transaction, run.number, self._pending)
            self._entered = True

    def candidates(self, node: str, key: str) -> list[tuple[str, int]]:
        found = self._ledger.candidates(node, key)
        if node not in self._definitions:
            return found
        return [entry for entry in found if self._is_shared(entry[1])]

    def has_result(self, node: str) -> bool:
        if node not in self._definitions or not self._ledger.exists:
            return True
        with self._ledger.reading() as transaction:
            rows = index_of(self._ledger, transaction, node)
            return any(self._is_shared(each) for _, row in rows for _, each in ENTRY.iter_unpack(row))

    def _is_shared(self, record_id: int) -> bool:
        if not (run := record_id >> RUN_SHIFT):
            return record_id >= self.state.first_copy
        if run not in self._shared:
            self._shared[run] = self._ledger.get("team", SHARED + run.to_bytes(8)) is not None
        return self._shared[run]

    def _state_for(self, transaction: lmdb.Transaction, name: str) -> ReplicaState:
        """Read the state in this transaction, starting a new epoch if the server has another ledger."""
        ledger, database = self._ledger, self._ledger.database("team")
        state = self.state = _state(transaction.get(_STATE, db=database))
        if state.ledger not in ("", name):
            state.epoch, state.first_copy = os.urandom(8).hex(), state.next_copy
            unsent = outbox.pending_runs(ledger)
            for key, _ in list(ledger.scan("team")):
                if key[:1] == SHARED and (run := int.from_bytes(key[1:])) not in unsent:
                    self._shared[run] = False
                    transaction.delete(key, db=database)
                elif key[:1] == _MARK:
                    transaction.delete(key, db=database)
        state.ledger = name
        return state

    def _put_mark(self, transaction: lmdb.Transaction, node: str, definition: str, mark: Mark) -> None:
        self._ledger.put(transaction, "team", _MARK + name_key(node), (definition, mark))


def _state(data: bytes | memoryview | None) -> ReplicaState:
    return msgpack.decode(data, type=ReplicaState) if data else ReplicaState()


def _is_later_and_unsent(record: Record, unsent: Iterable[int], other: Record) -> bool:
    return other.id >> RUN_SHIFT in unsent and other.created > record.created
