"""One sink of one node: making what it holds for each key the current result.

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

from msgspec import structs

from barca.planner.keys import Keys
from barca.planner.nodes import Node, Sink
from barca.planner.records import RUN_SHIFT, Record
from barca.store.ledger.ledger import Ledger
from barca.store.sinks import entries, naming
from barca.store.sinks.entries import Entry
from barca.store.sinks.manifest import Manifest
from barca.store.sinks.ownership import OwnerFile
from barca.store.sinks.places import Pause, Place, Written
from barca.store.sinks.rendering import Staged
from barca.store.values import ValueFault
from barca.text.formats import count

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


class Mirror:
    def __init__(
        self, ledger: Ledger, node: Node, code: str, sink: Sink, location: str, writer: Writer
    ) -> None:
        self.sink, self.node, self.id = sink, node, entries.sink_id(node, sink)
        self._writer = writer
        folder, self._name = (location, "") if sink.is_dataset else os.path.split(location)
        self.place = writer.place_at(folder)
        self.stems: list[str] = []
        self.held: list[int] = []  # for each row, the record whose files are in place
        self.fault = ""  # why nothing more can be written in this run
        self.removed: list[str] = []  # the stems of the keys that this run removed
        self.refused: list[str] = []  # and of those that it may not
        self.replaced: list[str] = []  # files that it wrote over, which were not as Barca left them
        self.mended: list[str] = []  # files of no entry that it found in a key's folder, and deleted
        self.left: set[str] = set()  # stems for which another run has a newer result
        self._recipe = repr(
            (sink.format or (None if sink.is_dataset else "any"), sink.partition_by, sink.rows_per_file)
        )
        self._owner_file = OwnerFile(ledger.root, location)
        self.manifest = Manifest(ledger, node, code, sink, self.place, writer.staging)
        self._unknown: set[str] = set()  # files that the survey found, and no entry had as they were
        self._strays: dict[str, list[str]] = {}  # by stem, those of them that are named like a part

    def owner(self) -> str:
        """The environment that the sink belongs to, or "" if neither its marker nor `.barca/` says."""
        self.manifest.refresh()
        return self._recorded_owner()

    def take_over(self, theirs: list[Entry]) -> None:
        """Have the next survey make the sink this environment's, with the files of these entries."""
        self.manifest.inherit(theirs)

    def removal(self, keys: Keys) -> Removal:
        """What a survey with these keys would remove. It changes nothing."""
        self.manifest.refresh()
        self._name_keys(keys)
        return self._removal(self._gone())

    def survey(self, keys: Keys, prune: bool, guarded: bool) -> None:
        """Find what is in place. With `prune`, remove the keys that are gone: if `guarded`, only a few."""
        self.manifest.refresh()
        self._check_owner()
        self._name_keys(keys)
        if self.sink.is_dataset and not self.manifest.header.marker and self.place.has_files():
            self.manifest.refresh()  # another command may have just begun it
            if not self.manifest.header.marker:
                raise ValueFault(
                    "it holds files that Barca did not write. Empty it, or choose another folder"
                )
        gone = self._gone() if prune else []
        if gone or self.manifest.marker_is_behind() or self._is_unclaimed():
            with self.turn(), self.changing():
                self._remove(self._gone() if prune else [], guarded)
        self._find_held()
        self.manifest.disturbed = False

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keep out this project's other runs, learn what they wrote, and save the entries at the end."""
        with self._owner_file.locked(self._writer.pause):
            self.manifest.refresh()
            self._check_owner()
            try:
                yield
            finally:
                self.manifest.save()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Within a turn, keep other machines out too. At the end, record the owner and update the marker."""
        dataset = self.sink.is_dataset
        with self.place.locked(self._owner_file.holder(), self._writer.pause) if dataset else nullcontext():
            self.manifest.refresh()
            self._check_owner()
            yield
            if self._is_unclaimed():
                self._claim()
            if self.manifest.marker_is_behind() and not self.fault:
                self.manifest.write_marker()

    def keep(self, row: int, record: Record) -> bool:
        """Whether the files in place will do: they have the very same bytes, or a newer result."""
        entry = self.manifest.entries.get(stem := self.stems[row])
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
            self.manifest.intents.note(stem, meant)
        before = self.manifest.expect(stem, meant)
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
        return self.manifest.disturbed or self.manifest.is_outdated()

    def confirm(self, rows: Iterable[int] | None) -> None:
        """Keep runs that started earlier off these rows, or with None off the whole sink.

        Other machines learn of it only if this run has changed the dataset, so one that has not is cheap.
        """
        started = self._writer.started
        with self.turn(), self.changing() if self.manifest.wrote_marker else nullcontext():
            self.manifest.header.behind |= self.manifest.wrote_marker
            if rows is None and not self._is_later(self.manifest.header.as_of):
                self.manifest.header.as_of = started
            for stem in map(self.stems.__getitem__, rows or ()):
                if stem in self.manifest.entries and not self._is_superseded(stem):
                    self.manifest.put(structs.replace(self.manifest.entries[stem], as_of=started))

    def _name_keys(self, keys: Keys) -> None:
        self.stems = (
            naming.folder_names(keys) if self.sink.is_dataset else naming.file_names(self._name, keys)
        )

    def _is_later(self, as_of: float) -> bool:
        """A time in the future is a wrong clock's, and must not keep every run from writing."""
        return self._writer.started < as_of <= time.time()

    def _is_superseded(self, stem: str) -> bool:
        entry = self.manifest.entries.get(stem)
        return self._is_later(self.manifest.header.as_of) or bool(entry and self._is_later(entry.as_of))

    def _holds_newer(self, stem: str, record: Record) -> bool:
        entry = self.manifest.entries.get(stem)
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
        self.manifest.put(Entry(*content, self._writer.started, record.definition, self._refreshed(record)))

    def _gone(self) -> list[str]:
        return sorted(
            stem for stem in self.manifest.entries.keys() - self.stems if not self._is_superseded(stem)
        )

    def _removal(self, gone: list[str]) -> Removal:
        """A key does not count if its files are gone already, or if it is only spelled anew."""
        if not gone:
            return Removal([], len(self.manifest.entries))
        names = [file.name for stem in gone for file in self.manifest.entries[stem].files]
        present = set(compress(names, self.place.signatures(names)))
        there = [
            stem for stem in gone if any(file.name in present for file in self.manifest.entries[stem].files)
        ]
        current = set(map(unquote, self.stems))
        lost = [stem for stem in there if unquote(stem) not in current]
        return Removal(lost, len(self.manifest.entries) - len(gone) + len(there))

    def _remove(self, gone: list[str], guarded: bool) -> None:
        removal = self._removal(gone)
        if guarded and removal.is_most:
            self.refused = removal.stems
            raise ValueFault(
                f"this run would remove {len(removal.stems):,} of its {count(removal.of, 'key')}, so "
                f"nothing in it was changed. Check the source of {self.node.name}'s keys. If they are "
                "meant to go, run again with --prune, or give the @sink prune=True"
            )
        self.place.remove([file for stem in gone for file in self.manifest.entries[stem].files])
        self.manifest.remove(gone)
        self.removed += removal.stems

    def _find_held(self) -> None:
        if self.sink.is_dataset:
            found = self.place.dataset_files()
        else:
            found = dict(zip(self.stems, self.place.signatures(self.stems), strict=True))
        held = {}
        for entry in self.manifest.entries.values():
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
        ours = (
            {file.name for file in self.manifest.entries[stem].files} if stem in self.manifest.entries else ()
        )
        return [name for name in self._strays[stem] if name not in ours]

    def _altered(self, files: list[Written]) -> bool:
        return self.place.signatures([file.name for file in files]) != [file.signature for file in files]

    def _recorded_owner(self) -> str:
        return self.manifest.header.env or self._owner_file.owner()

    def _check_owner(self) -> None:
        if self.manifest.inherited is not None:
            return
        if (owner := self._recorded_owner()) not in ("", self._writer.env):
            raise ValueFault(f"env {owner} has taken it since this run began")
        if self.manifest.other_asset:
            raise ValueFault(
                f"it is the dataset of {self.manifest.other_asset}. Choose another folder, or run with "
                f"--take-over to give it to {self.node.name}"
            )

    def _is_unclaimed(self) -> bool:
        env = self._writer.env
        recorded = self._owner_file.owner() == env and (
            self.manifest.header.env == env or not self.sink.is_dataset
        )
        return self.manifest.inherited is not None or (bool(self.manifest.entries) and not recorded)

    def _claim(self) -> None:
        self._owner_file.set_owner(self._writer.env)
        self.manifest.inherited, self.manifest.other_asset = None, ""
        if self.sink.is_dataset and self.manifest.header.env != self._writer.env:
            self.manifest.header.env, self.manifest.header.behind = self._writer.env, True
