"""Offering another environment's results to a plan, and making those that it takes this environment's own.

A result that is taken becomes a record of the current run, with its own copy of the artifact. So it is
uploaded, backed up and posted like one that was computed. It is never a hard link, which would change the
other file's stamp, and let one damaged file spoil both.

A preview has no run, and neither has a run's first plan. There the record is *provisional*: it names the
other environment's file, and is never committed.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Protocol

from msgspec import structs

from barca.planner.hashing import file_digest
from barca.planner.records import Artifact, Record
from barca.planner.renames import Identity
from barca.settings.config import Settings
from barca.store import artifacts
from barca.store.ledger.ledger import Ledger
from barca.store.remote.connections import StoreError
from barca.store.remote.downloads import Downloads
from barca.store.reuse.sources import Source, backup_folders, copies_folder
from barca.system.files import StagedFile
from barca.text.formats import count


class OwnCache(Protocol):
    """The part of this environment's `Cache` that records results."""

    ledger: Ledger

    def add(self, record: Record, parts: dict[str, str]) -> None: ...

    def commit(self) -> None: ...


class _Downloads(Downloads):
    """Keeps the last few packs, since a run may take their members one at a time."""

    @cached_property
    def _pack(self) -> Callable[[str], bytes]:
        return lru_cache(4)(super()._pack)


class Reuse:
    def __init__(
        self,
        settings: Settings,
        other: Settings,
        cache: OwnCache,
        declared: Callable[[], dict[str, Identity]],
        note: Callable[[str], None],
    ) -> None:
        self.other, self.server_folder = other, f"{copies_folder(settings, other)}/server"
        self._settings, self._cache, self._declared, self._note = settings, cache, declared, note
        self._sources = [Source(other, other.state_folder, declared)]
        self._has_all_sources = False
        self._packs: dict[str, str] = {}  # of what the other store may have, by its path here
        self._downloads = None
        if other.remote:  # from that environment's store into this one's folder
            self._downloads = _Downloads(structs.replace(settings, remote=other.remote), None, self._packs)
        self._obtained: set[str] = set()  # paths here
        self._taken: dict[tuple[str, str], Record] = {}  # by node and result id
        self.provisional: dict[str, Artifact] = {}  # by path

    def use_server(self) -> None:
        """Use the records that were copied to `server_folder`, in place of that server's backups."""
        self._sources.append(Source(self.other, self.server_folder, self._declared))
        self._has_all_sources = True

    def close(self) -> None:
        """Close the ledgers until they are next needed. A process cannot open one twice."""
        for source in self._sources:
            source.close()

    def candidates(self, node: str, key: str, run_hash: str) -> Iterator[Record]:
        """Yield the records with this run hash. The store is asked only after those on this disk."""
        for source in self._each_source():
            for record, pack in source.find(node, key, run_hash, self._cache.ledger.new_reads):
                if pack is not None and self._downloads:
                    self._packs[self._own(record.artifact).path] = pack
                record.id, record.node = 0, node
                yield record

    def obtain(self, theirs: Record) -> bool:
        """Return whether a result's artifact is to be had. In a run, that copies or downloads it."""
        own = self._own(theirs.artifact)
        if not self._has_run:
            return own.path in self._packs or self._is_here(theirs.artifact)
        if own.path in self._obtained or self._is_here(own) or self._copy(theirs.artifact, own):
            self._obtained.add(own.path)
        else:
            self._download([own])
        return own.path in self._obtained

    def take(self, theirs: Record, parts: dict[str, str]) -> Record | None:
        """Record an obtained result in this environment. Return None if this run has since lost it."""
        if record := self._taken.get((theirs.node, theirs.result)):
            return None if self._has_run else record
        record = self._taken[theirs.node, theirs.result] = structs.replace(
            theirs,
            created=time.time(),
            attempts=0,
            bytes_changed=False,
            is_foreign=False,
            reused_from=self.other.env,
        )
        if self._has_run:
            own = self._own(theirs.artifact)
            if not own.pack:
                own = structs.replace(own, stamp=os.stat(f"{self._settings.root}/{own.path}").st_ctime_ns)
            record.outcome = structs.replace(theirs.outcome, artifact=own)
            self._cache.add(record, parts)
        else:
            self.provisional[theirs.artifact.path] = theirs.artifact
            self._cache.ledger.add_provisional(record, parts)
        return record

    def read(self, artifact: Artifact) -> bytes:
        """Return the bytes of a provisional record's artifact. Raises `Damaged`."""
        try:
            return artifacts.read_bytes(self._settings.root, artifact)
        except artifacts.Damaged:
            if not self._downloads:
                raise
            return self._downloads.read(self._own(artifact))

    def begin(self) -> bool:
        """Drop the provisional records and commit the run, so that from now on results are really taken.

        Return whether there were any, in which case the run needs a new plan.
        """
        offered, self.provisional = self.provisional, {}
        if offered:
            self._cache.ledger.drop_buffered()
            self._taken.clear()
        self._cache.commit()
        absent = (self._own(a) for a in offered.values() if not artifacts.exists(self._settings.root, a))
        self._download([each for each in absent if not self._is_here(each)])  # together, which is quicker
        return bool(offered)

    def report(self) -> None:
        if self._taken:
            verb = "a run would reuse" if self.provisional else "reused"
            self._note(f"{verb} {count(len(self._taken), 'result')} of env {self.other.env}")

    @property
    def _has_run(self) -> bool:
        return bool((run := self._cache.ledger.current_run) and run.number)

    def _each_source(self) -> Iterator[Source]:
        yield self._sources[0]
        if not self._has_all_sources:
            self._has_all_sources, origin = True, self._sources[0].origin()
            try:
                for folder in backup_folders(self._settings, self.other, origin):
                    self._sources.append(Source(self.other, folder, self._declared))
                if not (origin or self._sources[1:]):
                    self._note(
                        f"warning: env {self.other.env} has nothing to reuse, here or in a remote store. "
                        "Check its name, or run it first"
                    )
            except StoreError as error:
                self._warn(error)
        yield from self._sources[1:]

    def _own(self, artifact: Artifact) -> Artifact:
        path = self._settings.state_folder + artifact.path.removeprefix(self.other.state_folder)
        return structs.replace(artifact, path=path, stamp=0)

    def _is_here(self, artifact: Artifact) -> bool:
        return artifacts.intact(self._settings.root, artifact)

    def _copy(self, theirs: Artifact, own: Artifact) -> bool:
        if theirs.pack:
            with suppress(artifacts.Damaged):
                artifacts.put(self._settings.root, own, artifacts.read_bytes(self._settings.root, theirs))
                return True
            return False
        source, target = (f"{self._settings.root}/{each.path}" for each in (theirs, own))
        if not os.path.isfile(source):
            return False
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with suppress(FileNotFoundError), StagedFile(target) as staged:
            shutil.copyfile(source, staged.path)
            if file_digest(staged.path) == own.digest:
                artifacts.commit(staged, target)
                return True
        return False

    def _download(self, wanted: list[Artifact]) -> None:
        """Download those that the other store may have."""
        wanted = [each for each in wanted if each.path in self._packs]
        try:
            found = self._downloads.fetch(wanted) if wanted and self._downloads else {}
            self._obtained.update(filter(found.get, found))
        except StoreError as error:
            self._downloads = None
            self._packs.clear()
            self._warn(error)

    def _warn(self, error: StoreError) -> None:
        self._note(
            f"warning: cannot reuse what the store has of env {self.other.env}: {error.message}. "
            "Those results are computed here"
        )
