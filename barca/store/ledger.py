"""The ledger: every run and every result, in LMDB.

    runs         run number            -> Run
    records      record id             -> Record
    index        node and key          -> its recent successes: run hash and record id, newest first
    nodes        node                  -> NodeHistory
    definitions  definition hash       -> the digests of its parts, to say what changed
    reads        reads id              -> Reads
    digests      file name             -> its signature and digest
    sheets       node, then a page     -> a partitioned node's columns (derived; see planner/sheet.py)

Records are held in memory and committed in batches. Reads see held records as if committed.
A ledger that does not exist yet reads as empty, and is created by the first write.
"""

import os
import re
import struct
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import lmdb
from msgspec import msgpack

from barca.errors import InfraError
from barca.planner.evidence import Digests
from barca.planner.records import RUN_SHIFT, NodeHistory, Reads, Record
from barca.store.database import FORMAT, damaged, open_environment
from barca.store.locks import Locks
from barca.store.runs import Run

MAX_CANDIDATES = 64
"""Results of one key that stay reusable. Going back further than this computes it again."""
_DATABASES = ("meta", "runs", "records", "index", "nodes", "definitions", "reads", "digests", "sheets")
_DATABASES += ("logs", "uploads", "sinks", "usage")
_ENTRY = struct.Struct(">32sQ")
_EACH_ENTRY = re.compile(b".{%d}" % _ENTRY.size, re.DOTALL)
_MAX_KEY = 400
_encode = msgpack.Encoder().encode
_decode_record = msgpack.Decoder(Record).decode
_decode_history = msgpack.Decoder(NodeHistory).decode
_decode_run = msgpack.Decoder(Run).decode


class Ledger:
    def __init__(self, root: str, state_folder: str | None) -> None:
        """With no `state_folder`, an empty ledger."""
        self.root = root
        self.folder = os.path.join(root, state_folder, "ledger") if state_folder else ""
        self.new_reads: dict[str, Reads] = {}
        self.new_digests: Digests = {}
        self._environment: lmdb.Environment | None = None
        self._databases: dict[str, Any] = {}
        self._locks: Locks | None = None
        self._run: Run | None = None
        self._next_id = 0
        self._records: dict[int, Record] = {}
        self._entries: dict[bytes, bytes] = {}
        self._results: Counter[str] = Counter()
        self._definitions: dict[str, dict[str, str]] = {}
        if self.folder and os.path.exists(os.path.join(self.folder, "data.mdb")):
            self._open(create=False)

    def close(self) -> None:
        if self._locks:
            self._locks.close()
        if self._environment:
            self._environment.close()

    @property
    def locks(self) -> Locks:
        if self._locks is None:
            self._locks = Locks(os.path.join(self.folder, "claims"))
        return self._locks

    @property
    def has_uncommitted(self) -> bool:
        return bool(self._records)

    def history(self, node: str) -> NodeHistory:
        data = self.get("nodes", name_key(node))
        history = _decode_history(data) if data else NodeHistory()
        history.results += self._results.get(node, 0)
        return history

    def candidates(self, node: str, key: str) -> list[tuple[str, int]]:
        name = name_key(f"{node}\0{key}")
        entries = self._entries.get(name, b"") + (self.get("index", name) or b"")
        return [(run_hash.decode(), record_id) for run_hash, record_id in _ENTRY.iter_unpack(entries)]

    def record(self, record_id: int) -> Record:
        return self._records.get(record_id) or _decode_record(self._require("records", record_id.to_bytes(8)))

    def reads(self, reads_id: str) -> Reads:
        return self.new_reads.get(reads_id) or msgpack.decode(
            self._require("reads", reads_id.encode()), type=Reads
        )

    def definition(self, definition_hash: str) -> dict[str, str]:
        held = self._definitions.get(definition_hash)
        return held or msgpack.decode(
            self._require("definitions", definition_hash.encode()), type=dict[str, str]
        )

    def digests(self) -> Digests:
        rows = (msgpack.decode(data, type=tuple[str, str, str]) for _, data in self.scan("digests"))
        return {name: (signature, digest) for name, signature, digest in rows}

    def runs(self) -> Iterator[Run]:
        """Newest first. A run that says it is running but holds no lock was killed."""
        for key, data in self.scan("runs", backwards=True):
            run = _decode_run(data)
            if (
                run.status == "running"
                and not (self._run and self._run.number == run.number)
                and not self.locks.is_held(run.number)
            ):
                run = _decode_run(self._require("runs", key))  # it may have ended since the scan began
                run.status = "interrupted" if run.status == "running" else run.status
            yield run

    def count(self, database: str) -> int:
        if not self._environment:
            return 0
        with self._environment.begin() as transaction:
            return int(transaction.stat(self._databases[database])["entries"])

    def add(self, record: Record, parts: dict[str, str]) -> None:
        self._next_id += 1
        record.id = self._next_id
        self._records[record.id] = record
        self._definitions[record.definition] = parts
        if record.outcome.artifact:
            self.promote(record)
            self._results[record.node] += 1

    def promote(self, record: Record) -> None:
        name = name_key(f"{record.node}\0{record.key}")
        self._entries[name] = _ENTRY.pack(record.run_hash.encode(), record.id) + self._entries.get(name, b"")

    def begin(self, run: Run) -> None:
        """The next commit gives the run its number, which its records need."""
        self._run = run

    def commit(self, transaction: lmdb.Transaction) -> None:
        """Write what is held, and the run as it stands now."""
        databases = self._databases
        if self._run and not self._run.number:
            cursor = transaction.cursor(databases["runs"])
            self._run.number = int.from_bytes(cursor.key()) + 1 if cursor.last() else 1
            self._next_id = self._run.number << RUN_SHIFT
            self.locks.take(self._run.number)
        rows = [(record_id.to_bytes(8), _encode(record)) for record_id, record in self._records.items()]
        transaction.cursor(databases["records"]).putmulti(rows)
        index = databases["index"]
        for name, entries in self._entries.items():
            if earlier := transaction.get(name, db=index):
                entries = b"".join(
                    list(dict.fromkeys(_EACH_ENTRY.findall(entries + earlier)))[:MAX_CANDIDATES]
                )
            transaction.put(name, entries, db=index)
        latest = {record.node: record.id for record in self._records.values()}
        changed = {record.node: record.id for record in self._records.values() if record.bytes_changed}
        for node, last in latest.items():
            data = transaction.get(name_key(node), db=databases["nodes"])
            before = _decode_history(data) if data else NodeHistory()
            history = NodeHistory(
                before.results + self._results[node], last, changed.get(node, before.bytes_changed)
            )
            self.put(transaction, "nodes", name_key(node), history)
        for database, held in (("definitions", self._definitions), ("reads", self.new_reads)):
            for key, value in held.items():
                transaction.put(key.encode(), _encode(value), overwrite=False, db=databases[database])
        for file, (signature, digest) in self.new_digests.items():
            self.put(transaction, "digests", name_key(file), (file, signature, digest))
        if self._run:
            self.put(transaction, "runs", self._run.number.to_bytes(8), self._run)
        for each in (
            self._records,
            self._entries,
            self._results,
            self._definitions,
            self.new_reads,
            self.new_digests,
        ):
            each.clear()

    def writing(self) -> lmdb.Transaction:
        """A transaction that commits when its `with` block ends."""
        return (self._environment or self._open(create=True)).begin(write=True)

    def reading(self) -> lmdb.Transaction:
        assert self._environment
        return self._environment.begin()

    def database(self, name: str) -> Any:
        return self._databases[name]

    def put(self, transaction: lmdb.Transaction, database: str, key: bytes, value: object) -> None:
        transaction.put(key, _encode(value), db=self._databases[database])

    def get(self, database: str, key: bytes) -> bytes | None:
        if not self._environment:
            return None
        with self._environment.begin(self._databases[database]) as transaction:
            return transaction.get(key)

    def scan(self, database: str, backwards: bool = False) -> Iterator[tuple[bytes, bytes]]:
        if self._environment:
            with self._environment.begin(self._databases[database]) as transaction:
                yield from transaction.cursor().iterprev() if backwards else transaction.cursor()

    def _require(self, database: str, key: bytes) -> bytes:
        data = self.get(database, key)
        if data is None:
            raise damaged(self.folder, f"an entry of `{database}` is missing")
        return data

    def _open(self, create: bool) -> lmdb.Environment:
        environment = self._environment = open_environment(self.folder, len(_DATABASES), create)
        with environment.begin(write=True) as transaction:  # costs no sync when nothing is new
            meta = environment.open_db(b"meta", transaction)
            found = transaction.get(b"format", db=meta)
            if found is None:
                transaction.put(b"format", str(FORMAT).encode(), db=meta)
            elif int(found) > FORMAT:
                raise InfraError(
                    f"the ledger {self.folder} has format {int(found)}, and this Barca reads up to {FORMAT}",
                    "Upgrade Barca.",
                )
            self._databases = {name: environment.open_db(name.encode(), transaction) for name in _DATABASES}
        if not os.path.exists(ignore := os.path.join(self.root, ".barca", ".gitignore")):
            with open(ignore, "w") as file:
                file.write("*\n")
        return environment


def name_key(name: str) -> bytes:
    """LMDB limits a key's length. Short names stay as they are, so a node's keys share pages."""
    key = name.encode("utf-8", "surrogatepass")
    return key if len(key) <= _MAX_KEY else key[: _MAX_KEY - 32] + sha256(key).digest()
