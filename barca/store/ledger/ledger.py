"""The ledger: every run and every result, in these LMDB databases.

    runs         run number            -> Run
    records      record id             -> Record
    index        node and key          -> its recent successes: run hash and record id, newest first
                 (and under other names, a check's recent failures and any other step's last failure)
    nodes        node                  -> NodeHistory
    identities   node                  -> what identifies it after a rename (see identities.py)
    definitions  definition hash       -> the digests of its parts, to say what changed
    reads        reads id              -> Reads
    digests      file name             -> its signature and digest
    sheets       node, then a page     -> its partition index (see partition_indexes.py)
    logs         run number and chunk  -> what its steps printed (see logs.py)
    uploads      artifact path         -> where the remote store has it (see remote/catalog.py)
    sinks        sink, then a key      -> the files written for it (see sinks/manifest.py)
    usage        see usage.py          -> what eviction needs to know
    team         see team/replica.py   -> what a client has received from its server, and has yet to post
    timeline     record id and a time  -> it became current again, or lost its key (see timeline.py)
    tags         a tag and a record id -> the records that it names (see tags.py)
    journal      transaction number    -> the keys that it touched (see journal.py)
    meta         the format, the ledger's identity, the unfinished runs and the progress of retention

Records are buffered in memory and committed in batches. Reads see buffered records as if committed.
A ledger that does not exist yet reads as empty, and is created by the first write.
"""

import os
import re
import struct
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import takewhile
from typing import Any, cast

import lmdb
from msgspec import msgpack

from barca.planner.observed import Digests
from barca.planner.records import RUN_SHIFT, NodeHistory, Reads, Record
from barca.store.ledger.database import FORMAT, damaged, open_environment, too_new
from barca.store.ledger.journal import DERIVED, Journalled, Written
from barca.store.ledger.locks import Locks
from barca.store.ledger.logs import Log, chunk_key
from barca.store.ledger.runs import Run
from barca.store.ledger.written_files import WrittenFiles

MAX_CANDIDATES = 64
"""Results of one key that stay reusable. Going back further than this computes it again."""
_DATABASES = (
    *("meta", "runs", "records", "index", "nodes", "definitions", "reads", "digests", "sheets"),
    *("logs", "uploads", "sinks", "usage", "team", "identities", "timeline", "tags", "journal"),
)
EXPORTED = tuple(name for name in _DATABASES if name not in DERIVED)
ENTRY = struct.Struct(">32sQ")
_EACH_ENTRY = re.compile(b".{%d}" % ENTRY.size, re.DOTALL)
_MAX_KEY = 400
_FAILED, _LAST_FAILED = "\0", "\1"
INDEX_PREFIXES = ("", _FAILED, _LAST_FAILED)
"""What may come before a node's id in the name of an index entry."""
_FIRST_PROVISIONAL = 1 << 62
UPLOAD_STATE_KEY = b"\0"
"""The one entry of `uploads` that is not about an artifact."""
_encode = msgpack.Encoder().encode
decode_record = msgpack.Decoder(Record).decode
decode_history = msgpack.Decoder(NodeHistory).decode
decode_run = msgpack.Decoder(Run).decode


class Ledger:
    """One environment's ledger. With no `state_folder` it is empty, and must not be written."""

    def __init__(self, root: str, state_folder: str | None) -> None:
        self.root = root
        self.folder = os.path.join(root, state_folder, "ledger") if state_folder else ""
        self.new_reads: dict[str, Reads] = {}
        self.new_digests: Digests = {}
        self.new_identities: dict[bytes, bytes] = {}
        self.log = Log()
        self.written_files = WrittenFiles(root)
        self.identity = b""
        self.is_new = False  # this command created it
        self.changed = False  # by this command, since the last export
        self.last_written = deque[tuple[bytes, Written]](maxlen=4)  # for the export, by journal token
        self.needs_backup = False  # this command recorded something that a backup should have
        self._environment: lmdb.Environment | None = None
        self._databases: dict[str, Any] = {}
        self._locks: Locks | None = None
        self.current_run: Run | None = None
        self._next_id = 0
        self._records: dict[int, Record] = {}
        self._entries: dict[bytes, bytes] = {}
        self._results: Counter[str] = Counter()
        self._definitions: dict[str, dict[str, str]] = {}
        if self.folder and os.path.exists(os.path.join(self.folder, "data.mdb")):
            self._open(create=False)

    def close(self) -> None:
        self.written_files.close()
        if self._environment:
            self._environment.close()
        if self._locks:
            self._locks.close()

    @property
    def exists(self) -> bool:
        return self._environment is not None

    @property
    def locks(self) -> Locks:
        if self._locks is None:
            self._locks = Locks(os.path.join(self.folder, "claims"))
        return self._locks

    @property
    def has_uncommitted(self) -> bool:
        return bool(self._records or self.log.buffered)

    def history(self, node: str) -> NodeHistory:
        """Return a node's count of results and its latest records."""
        data = self.get("nodes", name_key(node))
        history = decode_history(data) if data else NodeHistory()
        history.results += self._results.get(node, 0)
        return history

    def candidates(self, node: str, key: str) -> list[tuple[str, int]]:
        """Return the run hash and record id of each recent success of a key, newest first."""
        name = name_key(f"{node}\0{key}")
        entries = self._entries.get(name, b"") + (self.get("index", name) or b"")
        return [(run_hash.decode(), record_id) for run_hash, record_id in ENTRY.iter_unpack(entries)]

    def failures(self, node: str, key: str) -> list[tuple[str, int]]:
        """Return the run hash and record id of each recent failure of a check, newest first."""
        return self.candidates(_FAILED + node, key)

    def last_failure(self, node: str, key: str) -> int:
        """Return the record id of a step's last execution here if that failed, or 0. A check has none."""
        return next((record_id for _, record_id in self.candidates(_LAST_FAILED + node, key)), 0)

    def last_failures(self, node: str) -> list[Record]:
        """Return the record of the `last_failure` of each of a node's keys."""
        if not self._environment:
            return []
        with self.reading() as transaction:
            ids = [ENTRY.unpack(entry)[1] for _, entry in index_of(self, transaction, _LAST_FAILED + node)]
        return [record for record in map(self.record, ids) if record.node == node]

    def record(self, record_id: int) -> Record:
        return self._records.get(record_id) or decode_record(self._require("records", record_id.to_bytes(8)))

    def reads(self, reads_id: str) -> Reads:
        return self.new_reads.get(reads_id) or msgpack.decode(
            self._require("reads", reads_id.encode()), type=Reads
        )

    def definition(self, definition_hash: str) -> dict[str, str]:
        buffered = self._definitions.get(definition_hash)
        return buffered or msgpack.decode(
            self._require("definitions", definition_hash.encode()), type=dict[str, str]
        )

    def digests(self) -> Digests:
        rows = (msgpack.decode(data, type=tuple[str, str, str]) for _, data in self.scan("digests"))
        return {name: (signature, digest) for name, signature, digest in rows}

    def runs(self) -> Iterator[Run]:
        """Yield all runs, newest first."""
        for _, data in self.scan("runs", backwards=True):
            run = decode_run(data)
            yield (self.run(run.number) or run) if run.status == "running" else run

    def run(self, number: int) -> Run | None:
        """Return a run by its number. One that is recorded as running but holds no lock is `interrupted`."""
        alive = self._is_alive(number)  # first, since a run records its end before it releases its lock
        data = self.get("runs", number.to_bytes(8))
        run = decode_run(data) if data else None
        if run and run.status == "running" and not alive:
            run.status = "interrupted"
        return run

    def run_id_of(self, record_id: int) -> str | None:
        """Return the id of the run that made a record, or None if retention has dropped that run."""
        data = self.get("runs", (record_id >> RUN_SHIFT).to_bytes(8))
        return decode_run(data).run_id if data else None

    def running(self) -> set[int]:
        """Return the numbers of the runs that have not recorded an end."""
        return _numbers(self.get("meta", b"running"))

    def close_killed_runs(self) -> None:
        """Record killed runs as interrupted. Nothing is written if there is none."""
        if not all(map(self._is_alive, self.running())):
            with self.writing() as transaction:
                self._track_running(transaction)

    def count(self, database: str) -> int:
        if not self._environment:
            return 0
        with self._environment.begin() as transaction:
            return int(transaction.stat(self._databases[database])["entries"])

    def add(self, record: Record, parts: dict[str, str]) -> None:
        """Give a record its id, and buffer it for the next commit with the `parts` of its definition."""
        self.needs_backup = self.needs_backup or not self._repeats_a_value(record)
        self._next_id += 1
        record.id = self._next_id
        self._records[record.id] = record
        self._definitions[record.definition] = parts
        if record.outcome.artifact:
            self._index(record.node, record)
            self._results[record.node] += 1
        elif parts.get("kind") == "check":
            self._index(_FAILED + record.node, record)

    def add_provisional(self, record: Record, parts: dict[str, str]) -> None:
        """Buffer a record that belongs to no run. Call `drop_buffered` before any commit."""
        self._next_id = max(self._next_id, _FIRST_PROVISIONAL)
        self.add(record, parts)

    def drop_buffered(self) -> None:
        """Forget the records and promotions that have not been committed."""
        for each in (self._records, self._entries, self._results, self._definitions):
            each.clear()

    def promote(self, record: Record) -> None:
        """Make a record the first candidate of its key."""
        self._index(record.node, record)

    def _index(self, node: str, record: Record) -> None:
        name = name_key(f"{node}\0{record.key}")
        self._entries[name] = ENTRY.pack(record.run_hash.encode(), record.id) + self._entries.get(name, b"")

    def begin(self, run: Run) -> None:
        """Make this the current run. The next commit gives it its number, which its records need."""
        self.current_run = run

    def resume(self, run: Run) -> None:
        """Continue a run that an earlier process began. The next commit marks it as running."""
        self.current_run, number = run, run.number
        self.locks.take(number)
        first, end = ((each << RUN_SHIFT).to_bytes(8) for each in (number, number + 1))
        self._next_id = int.from_bytes(
            max((key for key, _ in self.between("records", first, end)), default=first)
        )
        self.log.chunks = sum(1 for _ in self.between("logs", chunk_key(number, 0), chunk_key(number + 1, 0)))

    def commit(self, transaction: lmdb.Transaction) -> None:
        """Write everything that is buffered, and the current run as it stands now."""
        databases = self._databases
        if self.current_run and not self.current_run.number:
            cursor = transaction.cursor(databases["runs"])
            self.current_run.number = int.from_bytes(cursor.key()) + 1 if cursor.last() else 1
            self._next_id = self.current_run.number << RUN_SHIFT
            self.locks.take(self.current_run.number)
        rows = [(record_id.to_bytes(8), _encode(record)) for record_id, record in self._records.items()]
        transaction.cursor(databases["records"]).putmulti(rows)
        index, entries = transaction.cursor(databases["index"]), self._entries.copy()
        for name, earlier in cast(list[tuple[bytes, bytes]], index.getmulti(self._entries)):
            merged = dict.fromkeys(_EACH_ENTRY.findall(entries[name] + earlier))
            entries[name] = b"".join(list(merged)[:MAX_CANDIDATES])
        index.putmulti(entries.items())
        latest = {record.node: record.id for record in self._records.values()}
        self._index_last_failures(transaction, latest)
        changed = {record.node: record.id for record in self._records.values() if record.bytes_changed}
        succeeded = {r.node: r.created for r in self._records.values() if r.outcome.artifact}
        for node, last in latest.items():
            data = transaction.get(name_key(node), db=databases["nodes"])
            before = decode_history(data) if data else NodeHistory()
            history = NodeHistory(
                before.results + self._results[node],
                last,
                changed.get(node, before.bytes_changed),
                max(before.succeeded, succeeded.get(node, 0)),
            )
            self.put(transaction, "nodes", name_key(node), history)
        for database, buffered in (("definitions", self._definitions), ("reads", self.new_reads)):
            for key, value in buffered.items():
                transaction.put(key.encode(), _encode(value), overwrite=False, db=databases[database])
        for name, identity in self.new_identities.items():
            transaction.put(name, identity, db=databases["identities"])
        for file, (signature, digest) in self.new_digests.items():
            self.put(transaction, "digests", name_key(file), (file, signature, digest))
        if self.current_run:
            self.put(transaction, "runs", self.current_run.number.to_bytes(8), self.current_run)
            self._track_running(transaction)
            if self.log.buffered:
                transaction.put(*self.log.take_chunk(self.current_run.number), db=databases["logs"])
        self.drop_buffered()
        for each in (self.new_reads, self.new_digests, self.new_identities):
            each.clear()

    def _index_last_failures(self, transaction: lmdb.Transaction, nodes: Iterable[str]) -> None:
        """Enter the buffered failures of these nodes, and remove those of the keys that have succeeded."""
        index = self._databases["index"]
        failing = {node for node in nodes if any(index_of(self, transaction, _LAST_FAILED + node))}
        for record in self._records.values():
            if record.outcome.failure or record.node in failing:
                name = name_key(f"{_LAST_FAILED}{record.node}\0{record.key}")
                if not record.outcome.failure:
                    transaction.delete(name, db=index)
                elif self._definitions[record.definition].get("kind") != "check":
                    transaction.put(name, ENTRY.pack(record.run_hash.encode(), record.id), db=index)
                    failing.add(record.node)

    def writing(self) -> lmdb.Transaction:
        """Begin a write transaction, which commits when its `with` block ends."""
        transaction = (self._environment or self._open(create=True)).begin(write=True)
        return cast(lmdb.Transaction, Journalled(transaction, self._databases, self._note_change))

    def fill(self, databases: dict[str, Iterable[tuple[bytes, bytes]]]) -> None:
        """Create the ledger with these entries. Its export is yet to be built, so they skip the journal."""
        with self._open(create=True).begin(write=True) as transaction:
            for name, entries in databases.items():
                transaction.cursor(self._databases[name]).putmulti(entries)
        self.identity = self._require("meta", b"identity")
        with self.writing() as transaction:  # a first position for that export
            transaction.put(b"identity", self.identity, db=self._databases["meta"])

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

    def between(self, database: str, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the entries from the key `start` up to, but not including, `end`."""
        with self.reading() as transaction:
            cursor = transaction.cursor(self._databases[database])
            for key, data in cursor if cursor.set_range(start) else ():
                if bytes(key) >= end:
                    return
                yield bytes(key), bytes(data)

    def _repeats_a_value(self, record: Record) -> bool:
        """Return whether a record has the same value as its key's last, as most polls of a sensor do."""
        earlier = self.candidates(record.node, record.key) if record.outcome.value else []
        return (
            bool(earlier and record.outcome.artifact) and self.record(earlier[0][1]).result == record.result
        )

    def _note_change(self, token: bytes, written: Written) -> None:
        self.last_written.append((token, written))
        self.changed = True

    def _is_alive(self, number: int) -> bool:
        return bool(self.current_run and self.current_run.number == number) or self.locks.is_held(number)

    def _track_running(self, transaction: lmdb.Transaction) -> None:
        """Update the list of unfinished runs, and record those that were killed as interrupted."""
        before = _numbers(transaction.get(b"running", db=self._databases["meta"]))
        running = set(filter(self._is_alive, before))
        for number in before - running:
            data = transaction.get(number.to_bytes(8), db=self._databases["runs"])
            if data and (run := decode_run(data)).status == "running":
                run.status = "interrupted"
                self.put(transaction, "runs", number.to_bytes(8), run)
        if self.current_run and self.current_run.number:
            (running.add if self.current_run.status == "running" else running.discard)(
                self.current_run.number
            )
        if running != before:
            self.put(transaction, "meta", b"running", sorted(running))

    def _require(self, database: str, key: bytes) -> bytes:
        data = self.get(database, key)
        if data is None:
            raise damaged(self.folder, f"an entry of `{database}` is missing")
        return data

    def _open(self, create: bool) -> lmdb.Environment:
        try:
            if create:
                os.makedirs(self.folder, exist_ok=True)
            self.locks.share_ledger()
            environment = self._environment = open_environment(self.folder, len(_DATABASES))
            with environment.begin(write=True) as transaction:  # costs no sync when nothing is new
                meta = environment.open_db(b"meta", transaction)
                if int(found := transaction.get(b"format", str(FORMAT).encode(), db=meta)) > FORMAT:
                    raise too_new(self.folder, int(found))
                self.is_new = transaction.put(b"format", found, overwrite=False, db=meta)
                transaction.put(b"identity", os.urandom(8), overwrite=False, db=meta)
                self.identity = transaction.get(b"identity", b"", db=meta)
                self._databases = {
                    name: environment.open_db(name.encode(), transaction) for name in _DATABASES
                }
        except BaseException:
            self.close()  # or this process could never open it again
            self._environment = self._locks = None
            raise
        keep_out_of_git(self.root)
        return environment


def keep_out_of_git(root: str) -> None:
    if not os.path.exists(ignore := os.path.join(root, ".barca", ".gitignore")):
        with open(ignore, "w") as file:
            file.write("*\n")


def _numbers(data: bytes | memoryview | None) -> set[int]:
    return set(msgpack.decode(data)) if data else set()


def index_of(
    ledger: Ledger, transaction: lmdb.Transaction, node: str, start: bytes = b""
) -> Iterator[tuple[bytes, bytes]]:
    """Iterate over the index entries of a node's keys.

    A very long id may also match a node that starts alike.
    """
    prefix = f"{node}\0".encode("utf-8", "surrogatepass")[: _MAX_KEY - 32]
    cursor = transaction.cursor(ledger.database("index"))
    rows = cursor if cursor.set_range(max(prefix, start)) else ()
    return takewhile(lambda row: row[0].startswith(prefix), cast(Iterable[tuple[bytes, bytes]], rows))


def recorded_keys(ledger: Ledger, node: str) -> list[str]:
    """Return the label of each key of a node that has a committed result."""
    labels, start = [], len(name_key(node)) + 1
    if ledger.exists:
        with ledger.reading() as transaction:
            rows = [row for row in index_of(ledger, transaction, node) if row[1]]
        for name, entries in rows:
            if len(name) < _MAX_KEY:
                labels.append(name[start:].decode())
            elif (record := ledger.record(ENTRY.unpack_from(entries)[1])).node == node:
                labels.append(record.key)
    return labels


def name_key(name: str) -> bytes:
    """Turn a name into a key that LMDB accepts.

    Short names stay as they are, so a node's keys share pages.
    """
    key = name.encode("utf-8", "surrogatepass")
    return key if len(key) <= _MAX_KEY else key[: _MAX_KEY - 32] + sha256(key).digest()
