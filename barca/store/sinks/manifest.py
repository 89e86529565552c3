"""The list of what Barca has written to one sink, kept in step with other runs and machines.

The ledger has an entry per key, with the files that were written for it. A dataset repeats its
entries in a marker file, with its environment, for another machine or a new ledger.
"""

from collections.abc import Iterable

import msgspec
from msgspec import Struct, structs

from barca.planner.declarations.discovery import DATASET_MARKER
from barca.planner.hashing import bytes_digest
from barca.planner.nodes import Node, Sink
from barca.store.ledger.ledger import Ledger
from barca.store.sinks import entries
from barca.store.sinks.entries import Entry, Header
from barca.store.sinks.intents import Intents
from barca.store.sinks.places import Place, Written
from barca.store.values import ValueFault
from barca.system.files import write_bytes


class _Marker(Struct):
    asset: str
    entries: list[Entry] = []
    env: str = ""  # empty until a key has been written
    code: str = ""  # a digest of it, by which the asset is recognised under another name
    as_of: float = 0  # see `Header`


class Manifest:
    def __init__(self, ledger: Ledger, node: Node, code: str, sink: Sink, place: Place, staging: str) -> None:
        self._ledger, self._id, self._is_dataset = ledger, entries.sink_id(node, sink), sink.is_dataset
        self._asset, self._code, self._place, self._staging = node.id, code, place, staging
        self.intents = Intents(ledger.folder, self._id.decode())
        self.header, self._saved_header = Header(version=-1), Header()
        self.entries: dict[str, Entry] = {}
        self._changed: set[str] = set()
        self.inherited: list[Entry] | None = None  # until a sink that is taken over is this run's
        self.other_asset = ""  # whose dataset it is
        self.disturbed = False  # another run has changed it, since this was last reset
        self.wrote_marker = False

    def inherit(self, theirs: list[Entry]) -> None:
        """Have the next refresh add these entries of another environment."""
        self.inherited, self.header.version = theirs, -1

    def is_outdated(self) -> bool:
        """Whether another run has saved changes that this one has not read."""
        return entries.load_header(self._ledger, self._id).version != self.header.version

    def put(self, entry: Entry) -> None:
        self.entries[entry.stem] = entry
        self._changed.add(entry.stem)

    def remove(self, stems: list[str]) -> None:
        for stem in stems:
            del self.entries[stem]
        self._changed.update(stems)
        self.header.behind |= bool(stems)

    def refresh(self) -> None:
        """Learn what other runs have written: from the ledger, and from a dataset's marker."""
        header = entries.load_header(self._ledger, self._id)
        if header.version != self.header.version:
            self.header, self._saved_header = header, structs.replace(header)
            self.entries = entries.load_entries(self._ledger, self._id)
            self._changed.clear()
            self.disturbed = True
            for stem, files in self.intents.abandoned() if self._is_dataset else ():
                self.expect(stem, files)
            self._adopt(self.inherited or ())
        if self._is_dataset:
            self._read_marker()

    def save(self) -> None:
        if self._changed or self.header != self._saved_header:
            self.header.version += 1
            entries.save(self._ledger, self._id, self.header, self.entries, self._changed)
            self._saved_header = structs.replace(self.header)
            self._changed.clear()
            self.intents.clear()

    def marker_is_behind(self) -> bool:
        return self._is_dataset and (self.header.behind or self.header.asset != self._asset)

    def write_marker(self) -> None:
        header, staged = self.header, f"{self._staging}/marker"
        marker = _Marker(self._asset, list(self.entries.values()), header.env, self._code, header.as_of)
        write_bytes(staged, data := msgspec.json.encode(marker))
        (header.marker,) = self._place.publish(DATASET_MARKER, [("", staged, bytes_digest(data))], ())
        header.asset, header.behind = self._asset, False
        self.wrote_marker = True

    def _read_marker(self) -> None:
        header, known = self.header, self.header.marker
        (signature,) = self._place.signatures([DATASET_MARKER])
        if not signature:
            header.behind = True
            return
        if known and signature == known.signature:
            return
        data = self._place.read(DATASET_MARKER)
        if not known or bytes_digest(data) != known.digest:
            try:
                marker = msgspec.json.decode(data, type=_Marker)
            except msgspec.DecodeError:
                if not known:
                    raise ValueFault(
                        f"its {DATASET_MARKER} cannot be read. Empty it, or choose another folder"
                    ) from None
                header.behind = True
            else:
                ours = marker.asset in (self._asset, header.asset) or marker.code == self._code
                self.other_asset = "" if ours else marker.asset
                header.asset, header.env = marker.asset, marker.env
                header.as_of = max(header.as_of, marker.as_of)
                self._adopt(marker.entries)
        header.marker = Written(DATASET_MARKER, signature, bytes_digest(data))

    def _adopt(self, theirs: Iterable[Entry]) -> None:
        """Take the entries of another ledger, whose record ids mean nothing here."""
        for entry in theirs:
            ours = self.entries.get(entry.stem)
            if ours and (ours.source, ours.recipe, ours.files) == (entry.source, entry.recipe, entry.files):
                ours.as_of = max(ours.as_of, entry.as_of)
                continue
            files = [file for file in entry.files if ".." not in file.name.split("/")]
            self.put(structs.replace(entry, record=0, files=files))
            self.disturbed = True

    def expect(self, stem: str, meant: list[Written]) -> list[Written]:
        """If writing stops half-way, these are still known to be Barca's. Returns the key's earlier files."""
        before = self.entries[stem].files if stem in self.entries else []
        self.put(Entry(stem, 0, "", "", [*before, *meant]))
        self.header.behind = True
        return before
