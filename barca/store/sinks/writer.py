"""Writing one sink of one node, so that its files hold each key's current result.

Inspecting a sink takes no lock. Whoever changes it holds the sink's lock in `.barca/`, and for a dataset
also one in its folder, and first reads what others have written meanwhile. Of two runs that overlap, the
one that started later has the newer code and data, so the other leaves its keys alone. The exception is
a refresh, whose result is newer than the cached one that a later run is served.

A key's *stem* is its file's name or, in a dataset, its folder.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import compress
from typing import NamedTuple
from urllib.parse import unquote

from msgspec import structs

from barca.planner.declarations.sinks import folded, is_url
from barca.planner.hashing import digest
from barca.planner.keys import Keys
from barca.planner.nodes import Node, Sink
from barca.planner.records import RUN_SHIFT, Record
from barca.store.ledger.ledger import Ledger
from barca.store.sinks import naming
from barca.store.sinks.destination import Destination, Pause, Written, locked_path
from barca.store.sinks.manifest import Entry, Manifest, sink_id
from barca.store.sinks.rendering import Staged
from barca.store.values import ValueFault
from barca.text.formats import count

_PART = re.compile(r"([^/=]+=[^/]*/)*part-\d+\.(parquet|csv|jsonl)")
"""The name of a dataset's file, as `rendering` gives it."""


class OwnerFile:
    """A sink's file in `.barca/sinks/`, which names the environment that owns it and is also its lock."""

    def __init__(self, root: str, location: str) -> None:
        if not is_url(location):  # one name for every spelling of it, which survives a move of the project
            location = os.path.realpath(location).removeprefix(os.path.realpath(root) + "/")
        self._path = f"{root}/.barca/sinks/{digest(folded(location))}"

    def owner(self) -> str:
        """Return the environment that the sink belongs to, or "" if none has written it from here."""
        try:
            with open(self._path, "rb") as file:
                return file.readline().decode().strip()
        except FileNotFoundError:
            return ""

    def set_owner(self, env: str) -> None:
        """Record the owner, under the lock. The file is never emptied, since others read it unlocked."""
        with open(self._path, "r+b") as file:
            file.write(f"{env}\n".encode())

    def locked(self, pause: Pause) -> AbstractContextManager[None]:
        return locked_path(self._path, pause)

    def holder(self) -> str:
        """Return a name for the holder of this lock, which no other machine or copy of the project uses."""
        status = os.stat(self._path)
        return digest(os.uname().nodename, self._path, f"{status.st_dev}:{status.st_ino}")


class RunInfo(NamedTuple):
    """What a sink's writer needs to know of the run that it works for."""

    env: str
    started: float
    refreshes: bool
    staging: str  # a folder for its staged files
    pause: Pause
    destination_at: Callable[[str], Destination]


class Removal(NamedTuple):
    """The stems of the keys that are gone, and how many keys the sink has including those."""

    stems: list[str]
    of: int

    @property
    def is_most(self) -> bool:
        gone = len(self.stems)
        return gone == self.of > 0 or gone > max(1, self.of / 2)


class SinkWriter:
    """One sink of one node, for the duration of a run."""

    def __init__(
        self, ledger: Ledger, node: Node, code: str, sink: Sink, location: str, run: RunInfo
    ) -> None:
        self.sink, self.node, self.id = sink, node, sink_id(node, sink)
        self._run = run
        folder, self._name = (location, "") if sink.is_dataset else os.path.split(location)
        self.destination = run.destination_at(folder)
        self.stems: list[str] = []
        self.current: list[int] = []  # for each row, the record whose files are in place
        self.error = ""  # why nothing more can be written in this run
        self.removed: list[str] = []  # the stems of the keys that this run removed
        self.refused: list[str] = []  # the stems of those that it was not allowed to remove
        self.replaced: list[str] = []  # files that it wrote over, which were not as Barca left them
        self.deleted_strays: list[str] = []  # unlisted files that it deleted from a key's folder
        self.kept_newer: set[str] = set()  # stems for which another run has a newer result
        self._layout = repr(
            (sink.format or (None if sink.is_dataset else "any"), sink.partition_by, sink.rows_per_file)
        )
        self._owner_file = OwnerFile(ledger.root, location)
        self.manifest = Manifest(ledger, node, code, sink, self.destination, run.staging)
        self._unknown: set[str] = set()  # files that `inspect` found and that match no entry
        self._strays: dict[str, list[str]] = {}  # by stem, those of them that are named like a part

    def owner(self) -> str:
        """Return the environment that the sink belongs to, or "" if neither its marker nor `.barca/` says."""
        self.manifest.refresh()
        return self._recorded_owner()

    def take_over(self, theirs: list[Entry]) -> None:
        """Have the next `inspect` give the sink to this environment, with the files of these entries."""
        self.manifest.inherit(theirs)

    def removal(self, keys: Keys) -> Removal:
        """Return what `inspect` would remove for these keys, without changing anything."""
        self.manifest.refresh()
        self._name_keys(keys)
        return self._removal(self._gone())

    def inspect(self, keys: Keys, prune: bool, guarded: bool) -> None:
        """Find which results the sink holds. With `prune`, remove keys that are gone: if `guarded`, few."""
        self.manifest.refresh()
        self._check_owner()
        self._name_keys(keys)
        if self.sink.is_dataset and not self.manifest.header.marker and self.destination.has_files():
            self.manifest.refresh()  # another command may have just begun it
            if not self.manifest.header.marker:
                raise ValueFault(
                    "it holds files that Barca did not write. Empty it, or choose another folder"
                )
        gone = self._gone() if prune else []
        if gone or self.manifest.marker_is_outdated() or self._is_unclaimed():
            with self.locked(), self.modifying():
                self._remove(self._gone() if prune else [], guarded)
        self._find_current()
        self.manifest.changed_by_others = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock out this project's other runs, read what they wrote, and save the manifest at the end."""
        with self._owner_file.locked(self._run.pause):
            self.manifest.refresh()
            self._check_owner()
            try:
                yield
            finally:
                self.manifest.save()

    @contextmanager
    def modifying(self) -> Iterator[None]:
        """Within `locked`, lock out other machines too. At the end, record the owner and the marker."""
        dataset = self.sink.is_dataset
        with (
            self.destination.locked(self._owner_file.holder(), self._run.pause) if dataset else nullcontext()
        ):
            self.manifest.refresh()
            self._check_owner()
            yield
            if self._is_unclaimed():
                self._claim()
            if self.manifest.marker_is_outdated() and not self.error:
                self.manifest.write_marker()

    def is_up_to_date(self, row: int, record: Record) -> bool:
        """Return whether a key's files can stay: they hold the same bytes, or a newer result."""
        entry = self.manifest.entries.get(stem := self.stems[row])
        same = entry and (entry.source, entry.layout) == (record.artifact.digest, self._layout)
        if self._holds_newer(stem, record):
            if not same:
                self.kept_newer.add(stem)
            return True
        if not (entry and same) or self._strays_of(stem):
            return False
        if not self.current[row] == entry.record == record.id:
            if self._altered(entry.files):
                return False
            self._record_entry(stem, record, entry.files)
        return True

    def write(self, row: int, record: Record, staged: list[Staged]) -> None:
        """Put a key's staged files in place. Call it within `modifying`."""
        stem, strays = self.stems[row], self._strays_of(self.stems[row])
        planned = [Written(stem + ending, "?", content) for ending, _, content in staged]
        if self.sink.is_dataset:
            self.manifest.planned_writes.note(stem, planned)
        before = self.manifest.expect(stem, planned)
        foreign = [
            name
            for name in (file.name for file in planned if file.name in self._unknown)
            if not any(
                self.destination.is_unchanged(file) for file in (*before, *planned) if file.name == name
            )
        ]
        files = self.destination.publish(
            stem, staged, [*before, *(Written(name, "?", "") for name in strays)]
        )
        self._record_entry(stem, record, files)
        self._strays.pop(stem, None)
        self.replaced += foreign
        self.deleted_strays += set(strays).difference(file.name for file in files)

    def has_changed(self) -> bool:
        """Return whether the ledger shows that another run has changed the sink since `inspect`."""
        return self.manifest.changed_by_others or self.manifest.is_outdated()

    def confirm(self, rows: Iterable[int] | None) -> None:
        """Keep runs that started earlier off these rows, or with None off the whole sink.

        Other machines learn of it only if this run has changed the dataset, so one that has not is cheap.
        """
        started = self._run.started
        with self.locked(), self.modifying() if self.manifest.wrote_marker else nullcontext():
            self.manifest.header.marker_outdated |= self.manifest.wrote_marker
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
        """Return whether a time is after this run's start. One in the future comes from a wrong clock."""
        return self._run.started < as_of <= time.time()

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
        return record.created if self._run.refreshes and self._is_later(record.created) else 0

    def _record_entry(self, stem: str, record: Record, files: list[Written]) -> None:
        content = stem, record.id, record.artifact.digest, self._layout, files
        self.manifest.put(Entry(*content, self._run.started, record.definition, self._refreshed(record)))

    def _gone(self) -> list[str]:
        return sorted(
            stem for stem in self.manifest.entries.keys() - self.stems if not self._is_superseded(stem)
        )

    def _removal(self, gone: list[str]) -> Removal:
        """Count the keys to remove, except those whose files are gone already or are only renamed."""
        if not gone:
            return Removal([], len(self.manifest.entries))
        names = [file.name for stem in gone for file in self.manifest.entries[stem].files]
        present = set(compress(names, self.destination.signatures(names)))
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
                "planned to go, run again with --prune, or give the @sink prune=True"
            )
        self.destination.remove([file for stem in gone for file in self.manifest.entries[stem].files])
        self.manifest.remove(gone)
        self.removed += removal.stems

    def _find_current(self) -> None:
        if self.sink.is_dataset:
            found = self.destination.dataset_files()
            # A result that is a folder may have subfolders that are no partitions.
            others = [
                f.name for each in self.manifest.entries.values() for f in each.files if f.name not in found
            ]
            found.update(zip(others, self.destination.signatures(others) if others else (), strict=True))
        else:
            found = dict(zip(self.stems, self.destination.signatures(self.stems), strict=True))
        current = {}
        for entry in self.manifest.entries.values():
            if all(found.get(file.name) == file.signature for file in entry.files):
                current[entry.stem] = entry.record if entry.layout == self._layout else 0
                for file in entry.files:
                    del found[file.name]
        self._unknown, self._strays = set(filter(found.get, found)), {}
        levels = len(self.node.dimensions)
        for name in filter(_PART.fullmatch, self._unknown) if self.sink.is_dataset else ():
            stem = "".join([f"{level}/" for level in name.split("/")[:levels]])
            self._strays.setdefault(stem, []).append(name)
            current.pop(stem, None)
        self.current = [current.get(stem, 0) for stem in self.stems]

    def _strays_of(self, stem: str) -> list[str]:
        """Return the parts in a key's folder that its entry lacks, whose rows readers would count too."""
        if stem not in self._strays:
            return []
        ours = (
            {file.name for file in self.manifest.entries[stem].files} if stem in self.manifest.entries else ()
        )
        return [name for name in self._strays[stem] if name not in ours]

    def _altered(self, files: list[Written]) -> bool:
        return self.destination.signatures([file.name for file in files]) != [
            file.signature for file in files
        ]

    def _recorded_owner(self) -> str:
        return self.manifest.header.env or self._owner_file.owner()

    def _check_owner(self) -> None:
        if self.manifest.inherited is not None:
            return
        if (owner := self._recorded_owner()) not in ("", self._run.env):
            raise ValueFault(f"env {owner} has taken it since this run began")
        if self.manifest.other_asset:
            raise ValueFault(
                f"it is the dataset of {self.manifest.other_asset}. Choose another folder, or run with "
                f"--take-over to give it to {self.node.name}"
            )

    def _is_unclaimed(self) -> bool:
        env = self._run.env
        recorded = self._owner_file.owner() == env and (
            self.manifest.header.env == env or not self.sink.is_dataset
        )
        return self.manifest.inherited is not None or (bool(self.manifest.entries) and not recorded)

    def _claim(self) -> None:
        self._owner_file.set_owner(self._run.env)
        self.manifest.inherited, self.manifest.other_asset = None, ""
        if self.sink.is_dataset and self.manifest.header.env != self._run.env:
            self.manifest.header.env, self.manifest.header.marker_outdated = self._run.env, True
