"""Entering records that another machine made, within one transaction."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import lmdb
from msgspec import msgpack, structs

from barca.planner.records import RUN_SHIFT, NodeHistory, Record
from barca.store.ledger.ledger import ENTRY, MAX_CANDIDATES, Ledger, decode_history, decode_record, name_key
from barca.store.ledger.partition_indexes import reopen_rows
from barca.store.remote import catalog
from barca.store.team.checking import shape_to_keep
from barca.store.team.wire import Bundle

_encode = msgpack.Encoder().encode


def note_copies(ledger: Ledger, store: str, bundle: Bundle) -> None:
    """Enter a bundle's artifacts in the catalog.

    Do it before the records, or they count as pending uploads.
    """
    is_known, copies = catalog.upload_state(ledger).store == store, dict[str, catalog.RemoteCopy | None]()
    for record, pack in zip(bundle.records, bundle.packs, strict=True):
        copy = catalog.copy_of(ledger, record.artifact) if is_known else None
        if not copy or copy.pack != pack:
            copies[record.artifact.path] = catalog.RemoteCopy(pack, copy.stamp if copy else 0)
    if copies:
        catalog.save(ledger, store, copies)


class Importer:
    """Adds the records of another machine to the ledger, within one transaction."""

    def __init__(self, ledger: Ledger, transaction: lmdb.Transaction, bundle: Bundle) -> None:
        self._ledger, self._transaction = ledger, transaction
        self._records, self._index = ledger.database("records"), ledger.database("index")
        self._inserted: defaultdict[str, list[Record]] = defaultdict(list)
        self._last: dict[str, int] = {}
        for database, held in (("definitions", bundle.definitions), ("reads", bundle.reads)):
            for key, value in held.items():
                transaction.put(key.encode(), _encode(value), overwrite=False, db=ledger.database(database))

    def with_same_hash(self, record: Record) -> Iterator[Record]:
        """Iterate over the candidates that have a record's run hash, newest first."""
        wanted = record.run_hash.encode()
        return (self._record(each) for run_hash, each in self._entries(record) if run_hash == wanted)

    def store(self, record: Record, record_id: int) -> bool:
        """Store a record under this id. Return False if the id is taken."""
        record.id, record.is_foreign = record_id, True
        if (artifact := record.artifact).stamp or artifact.shape is not None or artifact.format != "json":
            # The stamp is that of a file on the other machine.
            record.outcome.artifact = structs.replace(artifact, stamp=0, shape=shape_to_keep(artifact))
        return self._transaction.put(
            record_id.to_bytes(8), _encode(record), overwrite=False, db=self._records
        )

    def insert(self, record: Record, outranks: Callable[[Record], bool]) -> None:
        """Insert a record among its key's candidates, first unless others outrank it.

        It goes after the leading candidates that outrank it, since the first is a Manual node's pin, and
        after any such candidate with its run hash.
        """
        entries, run_hash = [e for e in self._entries(record) if e[1] != record.id], record.run_hash.encode()
        ahead = 0
        for position, (their_hash, each) in enumerate(entries):
            if (position == ahead or their_hash == run_hash) and outranks(self._record(each)):
                ahead = position + 1
        entries.insert(min(ahead, MAX_CANDIDATES - 1), (run_hash, record.id))
        packed = b"".join([ENTRY.pack(*entry) for entry in entries[:MAX_CANDIDATES]])
        self._transaction.put(_name(record), packed, db=self._index)
        self._inserted[record.node].append(record)
        if not ahead:
            self._last[record.node] = record.id
        for _, dropped in entries[MAX_CANDIDATES:]:
            # A copy belongs to no run, so retention would take long to reach it.
            if not (ahead or dropped >> RUN_SHIFT):
                self._transaction.delete(dropped.to_bytes(8), db=self._records)

    def finish(self) -> dict[str, tuple[int, list[Record]]]:
        """Update each node's history.

        Return, by node, its earlier count of results and the records inserted.
        """
        ledger, transaction, grown = self._ledger, self._transaction, {}
        for node, records in self._inserted.items():
            data = transaction.get(name_key(node), db=ledger.database("nodes"))
            before = decode_history(data) if data else NodeHistory()
            changed = [each.id for each in records if each.bytes_changed and each.id >> RUN_SHIFT]
            after = NodeHistory(
                before.results + len(records),
                self._last.get(node, before.last),
                changed[-1] if changed else before.bytes_changed,
                max(before.succeeded, *(each.created for each in records)),
            )
            ledger.put(transaction, "nodes", name_key(node), after)
            labels = [record.key for record in records]
            reopen_rows(ledger, transaction, node, labels, before.results, after.results)
            grown[node] = before.results, records
        return grown

    def _entries(self, record: Record) -> Iterator[tuple[bytes, int]]:
        return ENTRY.iter_unpack(self._transaction.get(_name(record), b"", db=self._index))

    def _record(self, record_id: int) -> Record:
        return decode_record(self._transaction.get(record_id.to_bytes(8), b"", db=self._records))


def _name(record: Record) -> bytes:
    return name_key(f"{record.node}\0{record.key}")
