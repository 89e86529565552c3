"""One sink of one node: what it holds for each key, and making that the current result.

The ledger's `sinks` database has an entry per key, with the files that were written for it. Only
those are ever deleted. A dataset repeats its entries in a marker file, from which another
environment, another machine or a new ledger learns which files are Barca's.
"""

import os
from collections.abc import Callable
from itertools import compress

import lmdb
import msgspec
from msgspec import Struct, msgpack

from barca.planner.declaring.discovery import DATASET_MARKER
from barca.planner.hashing import bytes_digest, digest
from barca.planner.keys import Keys
from barca.planner.nodes import Node, Sink
from barca.planner.records import Record
from barca.store.artifacts import write_bytes
from barca.store.ledger import Ledger, name_key
from barca.store.sinks import naming
from barca.store.sinks.intents import Intents
from barca.store.sinks.places import Place, Written, without
from barca.store.sinks.rendering import Staged
from barca.store.values import ValueFault


class Entry(Struct, array_like=True, gc=False):
    stem: str  # the key's file, or its folder in a dataset
    record: int
    source: str  # the digest of the artifact
    recipe: str
    files: list[Written]


class _Header(Struct, array_like=True):
    marker: Written | None = None
    asset: str = ""  # that the marker names
    behind: bool = False  # the marker lacks some entries


class _Marker(Struct):
    asset: str
    entries: list[Entry] = []


_decode_entry = msgpack.Decoder(Entry).decode
_HEADER, _ENTRY = b"h", b"k"


class Mirror:
    """Only `__init__` and `save` use the ledger, so the rest may run in another thread."""

    def __init__(
        self, ledger: Ledger, node: Node, sink: Sink, location: str, place_at: Callable[[str], Place]
    ) -> None:
        self.sink, self._ledger, self._node = sink, ledger, node
        folder, self._name = (location, "") if sink.is_dataset else os.path.split(location)
        self.place = place_at(folder)
        self.stems: list[str] = []
        self.held: list[int] = []  # for each row, the record whose files are in place
        self.fault = ""  # why nothing more can be written in this run
        self._recipe = repr((sink.format, sink.partition_by, sink.rows_per_file))
        self._prefix = digest(sink.path, "" if sink.is_dataset else min(node.dimensions, default="")).encode()
        self._entries: dict[str, Entry] = {}
        self._changed: set[str] = set()
        header = ledger.get("sinks", self._prefix + _HEADER)
        self._header = msgpack.decode(header, type=_Header) if header else _Header()
        self._saved_header = msgpack.encode(self._header)
        if ledger.count("sinks"):
            with ledger.reading() as transaction:
                self._load(transaction.cursor(ledger.database("sinks")))
        self._intents = Intents(ledger.folder, self._prefix.decode())
        for stem, files in self._intents.abandoned() if sink.is_dataset else ():
            self._expect(stem, files)

    def survey(self, keys: Keys, staging: str, prune: bool) -> int:
        """Find what is in place. With `prune`, remove the keys that are gone, and return how many."""
        self.stems = (
            naming.folder_names(keys) if self.sink.is_dataset else naming.file_names(self._name, keys)
        )
        if self.sink.is_dataset:
            self._claim(staging)
        removed = self._entries.keys() - self.stems if prune else set()
        self.place.remove([file for stem in removed for file in self._entries[stem].files])
        for stem in removed:
            del self._entries[stem]
        self._changed |= removed
        self._header.behind |= bool(removed)
        entries = [entry for entry in self._entries.values() if entry.recipe == self._recipe]
        altered = self._altered([file for entry in entries for file in entry.files])
        if altered:
            entries = [entry for entry in entries if altered.isdisjoint([file.name for file in entry.files])]
        held = {entry.stem: entry.record for entry in entries}
        self.held = [held.get(stem, 0) for stem in self.stems]
        return len(removed)

    def keep(self, row: int, record: Record) -> bool:
        """Whether the files in place will do: another record may have the very same bytes."""
        if self.held[row] != record.id:
            entry = self._entries.get(self.stems[row])
            if not entry or (entry.source, entry.recipe) != (record.artifact.digest, self._recipe):
                return False
            if self._altered(entry.files):
                return False
            entry.record = record.id
            self._changed.add(entry.stem)
        return True

    def write(self, row: int, record: Record, staged: list[Staged]) -> None:
        stem = self.stems[row]
        meant = [Written(stem + ending, "?", content) for ending, _, content in staged]
        if self.sink.is_dataset:
            self._intents.note(stem, meant)
        files = self.place.publish(stem, staged, self._expect(stem, meant))
        self._entries[stem] = Entry(stem, record.id, record.artifact.digest, self._recipe, files)

    def update_marker(self, staging: str) -> None:
        if self.sink.is_dataset and (self._header.behind or self._header.asset != self._node.id):
            data = msgspec.json.encode(_Marker(self._node.id, list(self._entries.values())))
            write_bytes(staging, data)
            (marker,) = self.place.publish(DATASET_MARKER, [("", staging, bytes_digest(data))], ())
            self._header = _Header(marker, self._node.id)

    def save(self) -> None:
        header = msgpack.encode(self._header)
        if not self._changed and header == self._saved_header:
            return
        ledger = self._ledger
        with ledger.writing() as transaction:
            ledger.put(transaction, "sinks", self._prefix + _HEADER, self._header)
            for stem in self._changed:
                key = self._prefix + _ENTRY + name_key(stem)
                if stem in self._entries:
                    ledger.put(transaction, "sinks", key, self._entries[stem])
                else:
                    transaction.delete(key, db=ledger.database("sinks"))
        self._saved_header = header
        self._changed.clear()
        self._intents.clear()

    def _expect(self, stem: str, meant: list[Written]) -> list[Written]:
        """If writing stops half-way, these are still known to be Barca's. Returns the key's earlier files."""
        before = self._entries[stem].files if stem in self._entries else []
        self._entries[stem] = Entry(stem, 0, "", "", [*before, *meant])
        self._changed.add(stem)
        self._header.behind = True
        return before

    def _load(self, cursor: lmdb.Cursor) -> None:
        start = self._prefix + _ENTRY
        for key, data in cursor if cursor.set_range(start) else ():
            if key[: len(start)] != start:
                break
            entry = _decode_entry(data)
            self._entries[entry.stem] = entry

    def _altered(self, files: list[Written]) -> set[str]:
        names = [file.name for file in files]
        found = self.place.signatures(names)
        return set(compress(names, [now != file.signature for now, file in zip(found, files, strict=True)]))

    def _claim(self, staging: str) -> None:
        """Make sure that the folder is this dataset's, and learn what others have written to it."""
        known = self._header.marker
        (signature,) = self.place.signatures([DATASET_MARKER])
        if not signature:
            if not known and self.place.has_files():
                if any(self.place.signatures([DATASET_MARKER])):
                    self._claim(staging)  # another command has just begun it
                    return
                raise ValueFault(
                    "it holds files that Barca did not write. Empty it, or choose another folder"
                )
            self._header.behind = True
            self.update_marker(staging)
        elif not known or signature != known.signature:
            data = self.place.read(DATASET_MARKER)
            if not known or bytes_digest(data) != known.digest:
                self._adopt(data)
            self._header.marker = Written(DATASET_MARKER, signature, bytes_digest(data))

    def _adopt(self, data: bytes) -> None:
        try:
            marker = msgspec.json.decode(data, type=_Marker)
        except msgspec.DecodeError:
            if not self._header.marker:
                raise ValueFault(
                    f"its {DATASET_MARKER} cannot be read. Empty it, or choose another folder"
                ) from None
            self._header.behind = True
            return
        if marker.asset not in (self._node.id, self._header.asset):
            raise ValueFault(f"it is the dataset of {marker.asset}. Empty it, or choose another folder")
        self._header.asset = marker.asset
        for entry in marker.entries:
            entry.record = 0  # of another ledger
            entry.files = [file for file in entry.files if ".." not in file.name.split("/")]
            if ours := self._entries.get(entry.stem):
                entry.files += without(ours.files, [file.name for file in entry.files])
            self._entries[entry.stem] = entry
            self._changed.add(entry.stem)
