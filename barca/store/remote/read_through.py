"""The remote store as the planner sees it: where a result that is not on this disk may still be.

A preview trusts the catalog, and neither downloads nor writes. A run fetches what it will read. A copy that
turns out to be missing, archived or damaged is removed from the catalog, and so is computed and uploaded
again.
"""

import time
from collections import deque
from contextlib import suppress

from msgspec import structs

from barca.planner.cache_reader import FetchMode
from barca.planner.records import Artifact, Record
from barca.settings.config import Settings
from barca.store import artifacts
from barca.store.ledger.ledger import Ledger
from barca.store.remote import blocks, catalog
from barca.store.remote.catalog import RemoteCopy
from barca.store.remote.connections import StoreError
from barca.store.remote.downloads import Downloads, goes_by_store


class ReadThrough:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        assert settings.remote
        self.settings, self.ledger = settings, ledger
        self._store, self._downloads = settings.remote.artifacts, Downloads(settings, ledger)
        self.suspects: set[str] = set()  # paths that a worker could not read
        self.fetched: list[Artifact] = []
        self.seconds = 0.0
        self.to_upload: deque[Record] = deque()  # new results, until the run's uploader takes them
        self._unreachable = False

    def reread_catalog(self) -> None:
        """Read the catalog again, since it may have been about another store, or none, until now."""
        self._downloads = Downloads(self.settings, self.ledger)

    def holds(self, artifact: Artifact) -> bool:
        return self._downloads.known(artifact) is not None

    def leaves_to_nodes(self, artifact: Artifact) -> bool:
        """Return whether a cluster's nodes download an artifact themselves.

        After one has failed to, the head does.
        """
        direct = self.settings.cluster and goes_by_store(self.settings, artifact)
        return bool(direct) and artifact.path not in self.suspects and self.holds(artifact)

    def queue_upload(self, record: Record, is_sensor: bool) -> None:
        """Queue a new result, unless it is a sensor's value that the store has already.

        Any other step that ran is uploaded again, which repairs a damaged copy in the store.
        """
        if not (is_sensor and catalog.holds(self.ledger, record.artifact)):
            self.to_upload.append(record)

    def note_uploaded(self, artifact: Artifact) -> None:
        """Record that a cluster's node has uploaded an artifact."""
        catalog.save(self.ledger, self._store, {artifact.path: RemoteCopy()})
        self._downloads = Downloads(self.settings, self.ledger)

    def is_here(self, artifact: Artifact) -> bool:
        """Return whether an artifact is intact on this disk."""
        if artifact.size > blocks.SIZE and (copy := self._downloads.known(artifact)) and copy.stamp:
            artifact = structs.replace(artifact, stamp=copy.stamp)
        return artifacts.intact(self.settings.root, artifact, thorough=artifact.path in self.suspects)

    def recover(self, absent: list[tuple[Artifact, FetchMode]], fetch: bool) -> set[str]:
        """Return the paths of the artifacts that the store can supply.

        With `fetch`, download those that are needed.
        """
        ready, wanted = set(), []
        for artifact, need in absent:
            lazily = need is FetchMode.RANGES and blocks.is_read_in_ranges(artifact)
            can_stay = need is FetchMode.NOTHING or (lazily and artifact.path not in self.suspects)
            can_stay |= need is not FetchMode.WHOLE and self.leaves_to_nodes(artifact)
            if (can_stay or not fetch) and self.holds(artifact):
                ready.add(artifact.path)
            else:
                wanted.append(artifact)
        return ready | {artifact.path for artifact in self._fetch(wanted)} if fetch else ready

    def read(self, artifact: Artifact, fetch: bool) -> bytes:
        """Return the bytes of a list of partition keys, which even a preview needs. Raises `Damaged`."""
        with suppress(artifacts.Damaged):
            return artifacts.read_bytes(self.settings.root, artifact)
        if not fetch and self.holds(artifact):
            return self._downloads.read(artifact)
        self.recover([(artifact, FetchMode.WHOLE)], fetch)
        return artifacts.read_bytes(self.settings.root, artifact)

    def _fetch(self, wanted: list[Artifact]) -> list[Artifact]:
        confirmed = {artifact.path for artifact in wanted if self.holds(artifact)}
        if not wanted or (self._unreachable and not confirmed):
            return []
        started = time.monotonic()
        try:
            found = self._downloads.fetch(wanted)
        except StoreError as error:
            if not confirmed:  # it may never have had them, so they are computed
                self._unreachable = True
                return []
            raise StoreError(
                f"could not fetch {len(confirmed)} cached artifact(s): {error.message}",
                f"{error.remediation} --refresh-all computes everything again.",
            ) from None
        changes: dict[str, RemoteCopy | None] = {
            p: copy for p, copy in found.items() if copy or p in confirmed
        }
        if changes:
            catalog.save(self.ledger, self._store, changes)
            self.reread_catalog()
        fetched = list({artifact.path: artifact for artifact in wanted if found[artifact.path]}.values())
        self.fetched += fetched
        self.seconds += time.monotonic() - started
        return fetched
