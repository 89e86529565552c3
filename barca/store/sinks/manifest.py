"""The manifest of a sink: the files that Barca has written there, shared with other runs and machines.

The ledger's `sinks` database has a header per sink and an entry per key. A dataset repeats its entries
in a marker file, with its environment, for another machine or a new ledger. `Entry` and `Header` are
stored by position: add fields at the end, with a default.
"""

import glob
import os
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import DecodeError, Struct, json, msgpack, structs

from barca.planner.declarations.discovery import DATASET_MARKER
from barca.planner.hashing import bytes_digest, digest
from barca.planner.nodes import Node, Sink
from barca.store.eviction.disk_scan import is_running
from barca.store.ledger.ledger import Ledger, name_key
from barca.store.sinks.destination import Destination, Written
from barca.store.values import ValueFault
from barca.system.files import write_bytes

_HEADER, _ENTRY, _AFTER_ENTRIES = b"h", b"k", b"l"
_decode_planned = json.Decoder(tuple[str, list[Written]]).decode


class Entry(Struct, array_like=True, gc=False):
    """The files that hold one key's result."""

    stem: str  # the key's file, or its folder in a dataset
    record: int
    source: str  # the digest of the artifact
    layout: str  # the sink's format and its options for splitting files
    files: list[Written]
    as_of: float = 0  # the start of the latest run that wrote it or found it current
    definition: str = ""  # of the record
    refreshed: float = 0  # when the result was computed, if a refresh asked for it


class Header(Struct, array_like=True):
    """What the ledger knows of a sink as a whole."""

    marker: Written | None = None
    asset: str = ""  # that the marker names
    marker_outdated: bool = False  # the marker lacks some entries
    env: str = ""  # that the marker names
    as_of: float = 0  # the start of the latest run that found the whole sink current
    version: int = 0  # rises with every save, which tells other runs to read the entries again


_decode_entry = msgpack.Decoder(Entry).decode
_decode_header = msgpack.Decoder(Header).decode


def sink_id(node: Node, sink: Sink) -> bytes:
    """Return the prefix of a sink's keys in the ledger. It leaves out the node's name, which may change."""
    return digest(sink.path, "" if sink.is_dataset else min(node.dimensions, default="")).encode()


def load_header(ledger: Ledger, sink: bytes) -> Header:
    data = ledger.get("sinks", sink + _HEADER)
    return _decode_header(data) if data else Header()


def load_entries(ledger: Ledger, sink: bytes) -> dict[str, Entry]:
    rows = ledger.between("sinks", sink + _ENTRY, sink + _AFTER_ENTRIES) if ledger.exists else ()
    return {(entry := _decode_entry(data)).stem: entry for _, data in rows}


def _save(
    ledger: Ledger, sink: bytes, header: Header, entries: dict[str, Entry], changed: Iterable[str]
) -> None:
    """Write the header and the changed entries. A changed stem that has no entry is deleted."""
    with ledger.writing() as transaction:
        ledger.put(transaction, "sinks", sink + _HEADER, header)
        for stem in changed:
            key = sink + _ENTRY + name_key(stem)
            if stem in entries:
                ledger.put(transaction, "sinks", key, entries[stem])
            else:
                transaction.delete(key, db=ledger.database("sinks"))


class PlannedWrites:
    """A log of the files that a command is about to put in a dataset, kept until the ledger has them.

    If the command is killed in between, the next still knows that they are Barca's. Otherwise a surplus
    file would never be deleted, and readers of the dataset would count its rows.
    """

    def __init__(self, folder: str, sink: str) -> None:
        self._start = f"{folder}/sink.{sink}."
        self._own = f"{self._start}{os.getpid()}"
        self._taken: set[str] = set()

    def abandoned(self) -> list[tuple[str, list[Written]]]:
        """Return the stems and files that killed commands were about to write."""
        found = []
        for path in glob.glob(glob.escape(self._start) + "*"):
            if path == self._own or not is_running(path.removeprefix(self._start)):
                self._taken.add(path)
                with suppress(FileNotFoundError, DecodeError), open(path, "rb") as file:
                    for line in file:  # the last may be cut short
                        found.append(_decode_planned(line))
        return found

    def note(self, stem: str, files: list[Written]) -> None:
        self._taken.add(self._own)
        with open(self._own, "ab", buffering=0) as file:
            file.write(json.encode((stem, files)) + b"\n")

    def clear(self) -> None:
        while self._taken:
            with suppress(FileNotFoundError):
                os.unlink(self._taken.pop())


class _Marker(Struct):
    asset: str
    entries: list[Entry] = []
    env: str = ""  # empty until a key has been written
    code: str = ""  # a digest of the asset's code, by which the asset is recognised under another name
    as_of: float = 0  # see `Header`


class Manifest:
    """One sink's header and entries, as this run has read and changed them."""

    def __init__(
        self, ledger: Ledger, node: Node, code: str, sink: Sink, destination: Destination, staging: str
    ) -> None:
        self._ledger, self._id, self._is_dataset = ledger, sink_id(node, sink), sink.is_dataset
        self._asset, self._code, self._destination, self._staging = node.id, code, destination, staging
        self.planned_writes = PlannedWrites(ledger.folder, self._id.decode())
        self.header, self._saved_header = Header(version=-1), Header()
        self.entries: dict[str, Entry] = {}
        self._changed: set[str] = set()
        self.inherited: list[Entry] | None = None  # until a sink that is taken over is this run's
        self.other_asset = ""  # the asset that the dataset belongs to, if it is not this one
        self.changed_by_others = False  # another run has changed it, since this was last reset
        self.wrote_marker = False

    def inherit(self, theirs: list[Entry]) -> None:
        """Have the next refresh add these entries of another environment."""
        self.inherited, self.header.version = theirs, -1

    def is_outdated(self) -> bool:
        """Return whether another run has saved changes that this one has not read."""
        return load_header(self._ledger, self._id).version != self.header.version

    def put(self, entry: Entry) -> None:
        self.entries[entry.stem] = entry
        self._changed.add(entry.stem)

    def remove(self, stems: list[str]) -> None:
        for stem in stems:
            del self.entries[stem]
        self._changed.update(stems)
        self.header.marker_outdated |= bool(stems)

    def refresh(self) -> None:
        """Read what other runs have written, from the ledger and from a dataset's marker."""
        header = load_header(self._ledger, self._id)
        if header.version != self.header.version:
            self.header, self._saved_header = header, structs.replace(header)
            self.entries = load_entries(self._ledger, self._id)
            self._changed.clear()
            self.changed_by_others = True
            for stem, files in self.planned_writes.abandoned() if self._is_dataset else ():
                self.expect(stem, files)
            self._adopt(self.inherited or ())
        if self._is_dataset:
            self._read_marker()

    def save(self) -> None:
        if self._changed or self.header != self._saved_header:
            self.header.version += 1
            _save(self._ledger, self._id, self.header, self.entries, self._changed)
            self._saved_header = structs.replace(self.header)
            self._changed.clear()
            self.planned_writes.clear()

    def marker_is_outdated(self) -> bool:
        return self._is_dataset and (self.header.marker_outdated or self.header.asset != self._asset)

    def write_marker(self) -> None:
        header, staged = self.header, f"{self._staging}/marker"
        marker = _Marker(self._asset, list(self.entries.values()), header.env, self._code, header.as_of)
        write_bytes(staged, data := msgspec.json.encode(marker))
        (header.marker,) = self._destination.publish(DATASET_MARKER, [("", staged, bytes_digest(data))], ())
        header.asset, header.marker_outdated = self._asset, False
        self.wrote_marker = True

    def _read_marker(self) -> None:
        header, known = self.header, self.header.marker
        (signature,) = self._destination.signatures([DATASET_MARKER])
        if not signature:
            header.marker_outdated = True
            return
        if known and signature == known.signature:
            return
        data = self._destination.read(DATASET_MARKER)
        if not known or bytes_digest(data) != known.digest:
            try:
                marker = msgspec.json.decode(data, type=_Marker)
            except msgspec.DecodeError:
                if not known:
                    raise ValueFault(
                        f"its {DATASET_MARKER} cannot be read. Empty it, or choose another folder"
                    ) from None
                header.marker_outdated = True
            else:
                ours = marker.asset in (self._asset, header.asset) or marker.code == self._code
                self.other_asset = "" if ours else marker.asset
                header.asset, header.env = marker.asset, marker.env
                header.as_of = max(header.as_of, marker.as_of)
                self._adopt(marker.entries)
        header.marker = Written(DATASET_MARKER, signature, bytes_digest(data))

    def _adopt(self, theirs: Iterable[Entry]) -> None:
        """Add the entries of another ledger, without their record ids, which mean nothing here."""
        for entry in theirs:
            ours = self.entries.get(entry.stem)
            if ours and (ours.source, ours.layout, ours.files) == (entry.source, entry.layout, entry.files):
                ours.as_of = max(ours.as_of, entry.as_of)
                continue
            files = [file for file in entry.files if ".." not in file.name.split("/")]
            self.put(structs.replace(entry, record=0, files=files))
            self.changed_by_others = True

    def expect(self, stem: str, planned: list[Written]) -> list[Written]:
        """List files as Barca's before they are written, in case that fails.

        Return the key's earlier files.
        """
        before = self.entries[stem].files if stem in self.entries else []
        self.put(Entry(stem, 0, "", "", [*before, *planned]))
        self.header.marker_outdated = True
        return before
