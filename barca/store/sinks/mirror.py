"""One sink of one node: what it holds for each key, and making that the current result.

The ledger has an entry per key, with the files that were written for it. A dataset repeats its
entries in a marker file, with its environment, for another machine or a new ledger.

Looking takes no lock. Whoever changes anything holds the sink's lock in `.barca/`, and for a dataset
also one in its folder, and first reads what others have written meanwhile. Of two runs that
overlap, the one that started later has the newer code and data, so the other leaves its keys alone.
The exception is a refresh, whose result is newer than the cached one that a later run is served.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import compress
from typing import NamedTuple
from urllib.parse import unquote

import msgspec
from msgspec import Struct, structs

from barca.formats import count
from barca.planner.declaring.discovery import DATASET_MARKER
from barca.planner.hashing import bytes_digest
from barca.planner.keys import Keys
from barca.planner.nodes import Node, Sink
from barca.planner.records import RUN_SHIFT, Record
from barca.store.artifacts import write_bytes
from barca.store.ledger import Ledger
from barca.store.sinks import entries, naming
from barca.store.sinks.entries import Entry, Header
from barca.store.sinks.intents import Intents
from barca.store.sinks.ownership import OwnerFile
from barca.store.sinks.places import Pause, Place, Written
from barca.store.sinks.rendering import Staged
from barca.store.values import ValueFault

_PART = re.compile(r"([^/=]+=[^/]*/)*part-\d+\.(parquet|csv|jsonl)")
"""The name of a dataset's file, as `rendering` gives it."""


class Writer(NamedTuple):
    """The run that a mirror works for."""

    env: str
    started: float
    refreshes: bool
    staging: str  # a folder of its own
    pause: Pause
    place_at: Callable[[str], Place]


class Removal(NamedTuple):
    """The files or folders of the keys that are gone, and how many keys the sink has with them."""

    stems: list[str]
    of: int

    @property
    def is_most(self) -> bool:
        gone = len(self.stems)
        return gone == self.of > 0 or gone > max(1, self.of / 2)


class _Marker(Struct):
    asset: str
    entries: list[Entry] = []
    env: str = ""  # empty until a key has been written
    code: str = ""  # a digest of it, by which the asset is recognised under another name
    as_of: float = 0  # see `Header`


class Mirror:
    def __init__(
        self, ledger: Ledger, node: Node, code: str, sink: Sink, location: str, writer: Writer
    ) -> None:
        self.sink, self.node, self.id = sink, node, entries.sink_id(node, sink)
        self._ledger, self._code, self._writer = ledger, code, writer
        folder, self._name = (location, "") if sink.is_dataset else os.path.split(location)
        self.place = writer.place_at(folder)
        self.stems: list[str] = []
        self.held: list[int] = []  # for each row, the record whose files are in place
        self.fault = ""  # why nothing more can be written in this run
        self.disturbed = False  # another run has changed it since the survey
        self.wrote_marker = False
        self.removed: list[str] = []  # the stems of the keys that this run removed
        self.refused: list[str] = []  # and of those that it may not
        self.replaced: list[str] = []  # files that it wrote over, which were not as Barca left them
        self.mended: list[str] = []  # files of no entry that it found in a key's folder, and deleted
        self.left: set[str] = set()  # stems for which another run has a newer result
        self._recipe = repr(
            (sink.format or (None if sink.is_dataset else "any"), sink.partition_by, sink.rows_per_file)
        )
        self._owner_file = OwnerFile(ledger.root, location)
        self._intents = Intents(ledger.folder, self.id.decode())
        self._header, self._saved_header = Header(version=-1), Header()
        self._entries: dict[str, Entry] = {}
        self._changed: set[str] = set()
        self._unknown: set[str] = set()  # files that the survey found, and no entry had as they were
        self._strays: dict[str, list[str]] = {}  # by stem, those of them that are named like a part
        self._inherited: list[Entry] | None = None  # until a sink that is taken over is this run's
        self.other_asset = ""  # whose dataset it is

    def owner(self) -> str:
        """The environment that the sink belongs to, or "" if neither its marker nor `.barca/` says."""
        self._refresh()
        return self._recorded_owner()

    def take_over(self, theirs: list[Entry]) -> None:
        """Have the next survey make the sink this environment's, with the files of these entries."""
        self._inherited = theirs
        self._header.version = -1

    def removal(self, keys: Keys) -> Removal:
        """What a survey with these keys would remove. It changes nothing."""
        self._refresh()
        self._name_keys(keys)
        return self._removal(self._gone())

    def survey(self, keys: Keys, prune: bool, guarded: bool) -> None:
        """Find what is in place. With `prune`, remove the keys that are gone: if `guarded`, only a few."""
        self._refresh()
        self._check_owner()
        self._name_keys(keys)
        if self.sink.is_dataset and not self._header.marker and self.place.has_files():
            self._refresh()  # another command may have just begun it
            if not self._header.marker:
                raise ValueFault(
                    "it holds files that Barca did not write. Empty it, or choose another folder"
                )
        gone = self._gone() if prune else []
        if gone or self._marker_is_behind() or self._is_unclaimed():
            with self.turn(), self.changing():
                self._remove(self._gone() if prune else [], guarded)
        self._find_held()
        self.disturbed = False

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keep out this project's other runs, learn what they wrote, and save the entries at the end."""
        with self._owner_file.locked(self._writer.pause):
            self._refresh()
            self._check_owner()
            try:
                yield
            finally:
                self._save()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Within a turn, keep other machines out too. At the end, record the owner and update the marker."""
        dataset = self.sink.is_dataset
        with self.place.locked(self._owner_file.holder(), self._writer.pause) if dataset else nullcontext():
            self._refresh()
            self._check_owner()
            yield
            if self._is_unclaimed():
                self._claim()
            if self._marker_is_behind() and not self.fault:
                self._write_marker()

    def keep(self, row: int, record: Record) -> bool:
        """Whether the files in place will do: they have the very same bytes, or a newer result."""
        entry = self._entries.get(stem := self.stems[row])
        same = entry and (entry.source, entry.recipe) == (record.artifact.digest, self._recipe)
        if self._holds_newer(stem, record):
            if not same:
                self.left.add(stem)
            return True
        if not (entry and same) or self._strays_of(stem):
            return False
        if not self.held[row] == entry.record == record.id:
            if self._altered(entry.files):
                return False
            self._enter(stem, record, entry.files)
        return True

    def write(self, row: int, record: Record, staged: list[Staged]) -> None:
        """Put a key's files in place, while `changing`."""
        stem, strays = self.stems[row], self._strays_of(self.stems[row])
        meant = [Written(stem + ending, "?", content) for ending, _, content in staged]
        if self.sink.is_dataset:
            self._intents.note(stem, meant)
        before = self._expect(stem, meant)
        foreign = [
            name
            for name in (file.name for file in meant if file.name in self._unknown)
            if not any(self.place.is_unchanged(file) for file in (*before, *meant) if file.name == name)
        ]
        files = self.place.publish(stem, staged, [*before, *(Written(name, "?", "") for name in strays)])
        self._enter(stem, record, files)
        self._strays.pop(stem, None)
        self.replaced += foreign
        self.mended += set(strays).difference(file.name for file in files)

    def has_changed(self) -> bool:
        """Whether another run has changed the sink since the survey, as far as the ledger says."""
        return self.disturbed or entries.load_header(self._ledger, self.id).version != self._header.version

    def confirm(self, rows: Iterable[int] | None) -> None:
        """Keep runs that started earlier off these rows, or with None off the whole sink.

        Other machines learn of it only if this run has changed the dataset, so one that has not is cheap.
        """
        started = self._writer.started
        with self.turn(), self.changing() if self.wrote_marker else nullcontext():
            self._header.behind |= self.wrote_marker
            if rows is None and not self._is_later(self._header.as_of):
                self._header.as_of = started
            for stem in map(self.stems.__getitem__, rows or ()):
                if stem in self._entries and not self._is_superseded(stem):
                    self._entries[stem].as_of = started
                    self._changed.add(stem)

    def _name_keys(self, keys: Keys) -> None:
        self.stems = (
            naming.folder_names(keys) if self.sink.is_dataset else naming.file_names(self._name, keys)
        )

    def _is_later(self, as_of: float) -> bool:
        """A time in the future is a wrong clock's, and must not keep every run from writing."""
        return self._writer.started < as_of <= time.time()

    def _is_superseded(self, stem: str) -> bool:
        entry = self._entries.get(stem)
        return self._is_later(self._header.as_of) or bool(entry and self._is_later(entry.as_of))

    def _holds_newer(self, stem: str, record: Record) -> bool:
        entry = self._entries.get(stem)
        if entry and entry.record and entry.definition in ("", record.definition):
            ours, theirs = record.id >> RUN_SHIFT, entry.record >> RUN_SHIFT
            if ours > theirs and self._refreshed(record):
                return False
            if ours < theirs and self._is_later(entry.refreshed):
                return True
        return self._is_superseded(stem)

    def _refreshed(self, record: Record) -> float:
        return record.created if self._writer.refreshes and self._is_later(record.created) else 0

    def _enter(self, stem: str, record: Record, files: list[Written]) -> None:
        content = stem, record.id, record.artifact.digest, self._recipe, files
        self._entries[stem] = Entry(
            *content, self._writer.started, record.definition, self._refreshed(record)
        )
        self._changed.add(stem)

    def _gone(self) -> list[str]:
        return sorted(stem for stem in self._entries.keys() - self.stems if not self._is_superseded(stem))

    def _removal(self, gone: list[str]) -> Removal:
        """A key does not count if its files are gone already, or if it is only spelled anew."""
        if not gone:
            return Removal([], len(self._entries))
        names = [file.name for stem in gone for file in self._entries[stem].files]
        present = set(compress(names, self.place.signatures(names)))
        there = [stem for stem in gone if any(file.name in present for file in self._entries[stem].files)]
        current = set(map(unquote, self.stems))
        lost = [stem for stem in there if unquote(stem) not in current]
        return Removal(lost, len(self._entries) - len(gone) + len(there))

    def _remove(self, gone: list[str], guarded: bool) -> None:
        removal = self._removal(gone)
        if guarded and removal.is_most:
            self.refused = removal.stems
            raise ValueFault(
                f"this run would remove {len(removal.stems):,} of its {count(removal.of, 'key')}, so "
                f"nothing in it was changed. Check the source of {self.node.name}'s keys. If they are "
                "meant to go, run again with --prune, or give the @sink prune=True"
            )
        self.place.remove([file for stem in gone for file in self._entries[stem].files])
        for stem in gone:
            del self._entries[stem]
        self._changed.update(gone)
        self._header.behind |= bool(gone)
        self.removed += removal.stems

    def _find_held(self) -> None:
        if self.sink.is_dataset:
            found = self.place.dataset_files()
        else:
            found = dict(zip(self.stems, self.place.signatures(self.stems), strict=True))
        held = {}
        for entry in self._entries.values():
            if all(found.get(file.name) == file.signature for file in entry.files):
                held[entry.stem] = entry.record if entry.recipe == self._recipe else 0
                for file in entry.files:
                    del found[file.name]
        self._unknown, self._strays = set(filter(found.get, found)), {}
        levels = len(self.node.dimensions)
        for name in filter(_PART.fullmatch, self._unknown) if self.sink.is_dataset else ():
            stem = "".join([f"{level}/" for level in name.split("/")[:levels]])
            self._strays.setdefault(stem, []).append(name)
            held.pop(stem, None)
        self.held = [held.get(stem, 0) for stem in self.stems]

    def _strays_of(self, stem: str) -> list[str]:
        """Parts in a key's folder that its entry lacks. Readers would count their rows with the rest."""
        if stem not in self._strays:
            return []
        ours = {file.name for file in self._entries[stem].files} if stem in self._entries else ()
        return [name for name in self._strays[stem] if name not in ours]

    def _altered(self, files: list[Written]) -> bool:
        return self.place.signatures([file.name for file in files]) != [file.signature for file in files]

    def _expect(self, stem: str, meant: list[Written]) -> list[Written]:
        """If writing stops half-way, these are still known to be Barca's. Returns the key's earlier files."""
        before = self._entries[stem].files if stem in self._entries else []
        self._entries[stem] = Entry(stem, 0, "", "", [*before, *meant])
        self._changed.add(stem)
        self._header.behind = True
        return before

    def _recorded_owner(self) -> str:
        return self._header.env or self._owner_file.owner()

    def _check_owner(self) -> None:
        if self._inherited is not None:
            return
        if (owner := self._recorded_owner()) not in ("", self._writer.env):
            raise ValueFault(f"env {owner} has taken it since this run began")
        if self.other_asset:
            raise ValueFault(
                f"it is the dataset of {self.other_asset}. Choose another folder, or run with "
                f"--take-over to give it to {self.node.name}"
            )

    def _is_unclaimed(self) -> bool:
        env = self._writer.env
        recorded = self._owner_file.owner() == env and (self._header.env == env or not self.sink.is_dataset)
        return self._inherited is not None or (bool(self._entries) and not recorded)

    def _claim(self) -> None:
        self._owner_file.set_owner(self._writer.env)
        self._inherited, self.other_asset = None, ""
        if self.sink.is_dataset and self._header.env != self._writer.env:
            self._header.env, self._header.behind = self._writer.env, True

    def _refresh(self) -> None:
        """Learn what other runs have written: from the ledger, and from a dataset's marker."""
        header = entries.load_header(self._ledger, self.id)
        if header.version != self._header.version:
            self._header, self._saved_header = header, structs.replace(header)
            self._entries = entries.load_entries(self._ledger, self.id)
            self._changed.clear()
            self.disturbed = True
            for stem, files in self._intents.abandoned() if self.sink.is_dataset else ():
                self._expect(stem, files)
            self._adopt(self._inherited or ())
        if self.sink.is_dataset:
            self._read_marker()

    def _save(self) -> None:
        if self._changed or self._header != self._saved_header:
            self._header.version += 1
            entries.save(self._ledger, self.id, self._header, self._entries, self._changed)
            self._saved_header = structs.replace(self._header)
            self._changed.clear()
            self._intents.clear()

    def _marker_is_behind(self) -> bool:
        return self.sink.is_dataset and (self._header.behind or self._header.asset != self.node.id)

    def _write_marker(self) -> None:
        header, staged = self._header, f"{self._writer.staging}/marker"
        marker = _Marker(self.node.id, list(self._entries.values()), header.env, self._code, header.as_of)
        write_bytes(staged, data := msgspec.json.encode(marker))
        (header.marker,) = self.place.publish(DATASET_MARKER, [("", staged, bytes_digest(data))], ())
        header.asset, header.behind = self.node.id, False
        self.wrote_marker = True

    def _read_marker(self) -> None:
        header, known = self._header, self._header.marker
        (signature,) = self.place.signatures([DATASET_MARKER])
        if not signature:
            header.behind = True
            return
        if known and signature == known.signature:
            return
        data = self.place.read(DATASET_MARKER)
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
                ours = marker.asset in (self.node.id, header.asset) or marker.code == self._code
                self.other_asset = "" if ours else marker.asset
                header.asset, header.env = marker.asset, marker.env
                header.as_of = max(header.as_of, marker.as_of)
                self._adopt(marker.entries)
        header.marker = Written(DATASET_MARKER, signature, bytes_digest(data))

    def _adopt(self, theirs: Iterable[Entry]) -> None:
        """Take the entries of another ledger, whose record ids mean nothing here."""
        for entry in theirs:
            ours = self._entries.get(entry.stem)
            if ours and (ours.source, ours.recipe, ours.files) == (entry.source, entry.recipe, entry.files):
                ours.as_of = max(ours.as_of, entry.as_of)
                continue
            files = [file for file in entry.files if ".." not in file.name.split("/")]
            self._entries[entry.stem] = structs.replace(entry, record=0, files=files)
            self._changed.add(entry.stem)
            self.disturbed = True
