"""Bundles of records that travel between machines: building one, checking one, and importing one.

Both the server and its clients check what they are given.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import lmdb
from msgspec import Struct, ValidationError, convert, msgpack, structs

from barca.errors import UsageError
from barca.planner import observed
from barca.planner.block_parts import blocks_in
from barca.planner.hashing import definition_hash
from barca.planner.records import RUN_SHIFT, Artifact, NodeHistory, Record
from barca.store.ledger import timeline
from barca.store.ledger.blocks import load_block
from barca.store.ledger.ledger import ENTRY, MAX_CANDIDATES, Ledger, decode_history, decode_record, name_key
from barca.store.ledger.partition_indexes import reopen_rows
from barca.store.packs import FORMATS
from barca.store.remote import catalog
from barca.store.team.wire import Bundle
from barca.store.values import EXTENSIONS

_HASH = re.compile(r"[0-9a-f]{32}").fullmatch
_DIGEST = re.compile(r"[0-9a-f]{64}").fullmatch
_PACK = re.compile(r"([0-9a-f]{32}\.zip)?").fullmatch
_LOCAL_PACK = re.compile(r"([0-9a-f]{16})?").fullmatch
_OBJECT = re.compile(r"[^./\\\0][^/\\\0]{0,254}/[0-9a-f]{32}").fullmatch
_MAX_TEXT = 1 << 16
_MAX_SHAPE = 1 << 20
_MAX_NUMBER = 1 << 62
_MAX_SECONDS = 1 << 35
_encode = msgpack.Encoder().encode


def ledger_name(ledger: Ledger) -> str:
    """Return a name for this ledger, or "" if it does not exist.

    A restore changes it, since results may be lost.
    """
    with suppress(FileNotFoundError):
        if ledger.exists:
            return f"{ledger.identity.hex()}-{os.stat(f'{ledger.folder}/data.mdb').st_ino:x}"
    return ""


class Bundler:
    """Builds a bundle from records, with the reads and definitions that they refer to."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.bundle = Bundle()

    def add(self, record: Record, pack: str) -> None:
        bundle = self.bundle
        for name in record.outcome.reads:
            while name and name not in bundle.reads:
                reads = bundle.reads[name] = self._ledger.reads(name)
                name = reads.parent
        if record.definition not in bundle.definitions:
            parts = bundle.definitions[record.definition] = self._ledger.definition(record.definition)
            for name in blocks_in(parts):
                if name not in bundle.definitions and (block := load_block(self._ledger, name)):
                    bundle.definitions[name] = block
        bundle.records.append(record)
        bundle.packs.append(pack)


class _Column(Struct):
    name: str
    type: str


class _Shape(Struct):
    """The parts of an artifact's shape that `status` relies on."""

    type: str
    rows: int = 0
    columns: list[_Column] = []
    keys: list[Any] = []
    key_count: int = 0
    files: int = 0


def check(bundle: Bundle, state_folder: str) -> None:
    """Raise a `UsageError` unless a bundle is well-formed. The sender and the receiver may be any machine."""
    for name, parts in bundle.definitions.items():
        if definition_hash(parts) != name:
            raise _malformed(f"the definition {name[:40]!r} does not have that hash")
    for name, reads in bundle.reads.items():
        if observed.reads_id(reads) != name or (reads.parent and reads.parent not in bundle.reads):
            raise _malformed(f"the reads {name[:40]!r} are incomplete")
        if any("\0" in item[1] or ".." in item[1].split("/") for item in reads.items):
            raise _malformed(f"the reads {name!r} have a path that is not in its normal form")
    for record in bundle.records:
        if problem := _problem_in(record, bundle):
            raise _malformed(f"a record of {record.node[:200]!r} {problem}")
    check_artifacts([record.artifact for record in bundle.records], bundle.packs, state_folder)


def check_artifacts(artifacts: list[Artifact], packs: list[str], state_folder: str) -> None:
    """Raise unless each artifact's path leads to a file under `.barca/` and an object in the store."""
    if len(packs) != len(artifacts) or not all(map(_PACK, set(packs))):
        raise _malformed("each artifact needs the name of its pack, or an empty one")
    for artifact in artifacts:
        if problem := _problem_in_artifact(artifact, state_folder):
            raise _malformed(f"{artifact.path[:200]!r} {problem}")


def _problem_in_artifact(artifact: Artifact, state_folder: str) -> str | None:
    if artifact.format not in EXTENSIONS or not _DIGEST(artifact.digest):
        return "has no valid format and digest"
    start, end = f"{state_folder}/artifacts/", artifact.digest[:16] + EXTENSIONS[artifact.format]
    path = artifact.path
    if not (path.startswith(start) and path.endswith(end) and _OBJECT(path[len(start) : -len(end)])):
        return f"is not the path of an artifact in {start}"
    if not _LOCAL_PACK(artifact.pack) or (artifact.pack and artifact.format not in FORMATS):
        return "names a pack that it cannot be in"
    if not 0 <= artifact.size < _MAX_NUMBER or not 0 <= artifact.stamp < 2 * _MAX_NUMBER:
        return "has a size out of range"
    return None


def shape_to_keep(artifact: Artifact) -> dict[str, Any] | None:
    """Return an artifact's shape, or a minimal one if it is malformed, since it only describes."""
    if (shape := artifact.shape) is None and artifact.format == "json":
        return None
    with suppress(ValidationError, OverflowError, RecursionError):
        is_complete = convert(shape, _Shape).type != "table" or {"rows", "columns"} <= set(shape or ())
        if is_complete and len(msgpack.encode(shape)) <= _MAX_SHAPE:
            return shape
    return {"type": artifact.format}


def _problem_in(record: Record, bundle: Bundle) -> str | None:
    outcome = record.outcome
    if outcome.failure or not outcome.artifact:
        return "is not a success"
    if not 0 < len(record.node) < _MAX_TEXT or "\0" in record.node or len(record.key) >= _MAX_TEXT:
        return "has no valid node and key"
    if not (_HASH(record.run_hash) and _HASH(record.result) and (not outcome.value or _HASH(outcome.value))):
        return "has an invalid hash"
    if not all(_DIGEST(token) or _HASH(token) for token in (*record.inputs, record.token(False))):
        return "has an input that is not a hash"
    if record.definition not in bundle.definitions or any(r and r not in bundle.reads for r in outcome.reads):
        return "comes without its definition or its reads"
    in_range = (
        0 <= record.created < _MAX_SECONDS
        and 0 <= outcome.elapsed < _MAX_SECONDS
        and 0 <= outcome.cpu < _MAX_SECONDS
        and 0 <= outcome.memory < _MAX_NUMBER
        and 0 <= record.attempts < _MAX_NUMBER
        and 0 < record.id < _MAX_NUMBER
    )
    return None if in_range else "has a number out of range"


def _malformed(cause: str) -> UsageError:
    return UsageError(
        f"malformed results: {cause}", "Use the same version of Barca on the server and on its clients."
    )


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
            if len(entries) > 1 and not record.id >> RUN_SHIFT:  # a copy may be older than what it displaces
                timeline.note(self._ledger, self._transaction, [record.id])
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
