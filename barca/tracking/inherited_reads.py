"""The reads that a step inherits: those of an import, a memoised helper or a process that lives on.

Each holder's reads form a chain, so that they are recorded once however many steps inherit them.
"""

import time
from collections.abc import Callable, Iterator

from barca.planner import observed
from barca.planner.observed import CODE, FILE, GLOB, UNKNOWN, Fingerprints, Item
from barca.planner.records import Reads

_RECHECK_SPACING = 10
"""Checking a holder's files again may take one part in this many of a worker's time."""


class ReadIds:
    """Gives each set of reads an id, and keeps the sets that have yet to be sent to the run."""

    def __init__(self, origin: Callable[[], str], first_party: tuple[str, ...]) -> None:
        self._origin, self._first_party = origin, first_party
        self._sent: set[str] = set()
        self.unsent: dict[str, Reads] = {}

    def of(self, items: dict[Item, str], earlier: str = "") -> str:
        """Return the id of these reads, chained to the `earlier` ones. No reads have the empty id."""
        if not items:
            return ""
        listed = [(kind, name, value) for (kind, name), value in items.items()]
        outside = [item for item in items if item[1][:1] == "/"]
        # A machine that lacks a path may do without it, but has its own copy of the user's packages.
        if outside and not any(kind == CODE or name.startswith(self._first_party) for kind, name in outside):
            listed.append((*observed.ORIGIN, self._origin()))
        reads = Reads(tuple(sorted(listed)), earlier)
        identity = observed.reads_id(reads)
        if identity not in self._sent:
            self._sent.add(identity)
            self.unsent[identity] = reads
        return identity


class HeldReads:
    """All that one holder has read in this worker."""

    def __init__(self, ids: ReadIds, fingerprints: Fingerprints) -> None:
        self._ids, self._fingerprints = ids, fingerprints
        self._chain = ""  # the id of `_reads`
        self._reads: dict[Item, str] = {}
        self._recheck_at = 0.0
        self.hints: set[Item] = set()
        self.databases: set[str] = set()
        self.is_connection = False

    def __iter__(self) -> Iterator[Item]:
        return iter(self._reads)

    def extend(self, reads: dict[Item, str]) -> None:
        if fresh := {item: value for item, value in reads.items() if self._reads.get(item) != value}:
            self._reads |= fresh
            self._chain = self._ids.of(fresh, self._chain)

    def inherit(self, written: set[Item]) -> str:
        """Return the id of these reads, without the files that the inheriting step has `written`.

        A holder may read lazily, as a scan does, so a file that has changed since is recorded as unknown.
        """
        if (started := time.perf_counter()) >= self._recheck_at:
            files = [
                item for item, then in self._reads.items() if item[0] in (FILE, GLOB) and then != UNKNOWN
            ]
            now = zip(files, self._fingerprints.examine(files), strict=True)
            self.extend({item: UNKNOWN for item, (value, _) in now if value != self._reads[item]})
            self._recheck_at = started + _RECHECK_SPACING * (time.perf_counter() - started)
        if not written.isdisjoint(self._reads):
            return self._ids.of({item: then for item, then in self._reads.items() if item not in written})
        return self._chain
