"""Compare a record's observed dependencies with the current files, environment variables and packages.

A file that a sensor *covers* is not compared, since the sensor's value reports its changes, and only the
keys whose version changed have to rerun. By default a sensor covers the databases and tables that it read,
and only for steps partitioned by its `{key: version}` dict. With `covers=` it covers the paths named there,
for every downstream step.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec import json

from barca.planner import observed, paths, written_files
from barca.planner.analysis import packages
from barca.planner.hashing import bytes_digest
from barca.planner.observed import ABSENT, ENVIRONMENT, ORIGIN, PACKAGE, UNKNOWN, Fingerprints, Item
from barca.planner.records import Artifact, Reads

MAX_CHANGES = 20
"""After this many changes in one chain of reads, the rest are not looked at."""
CLUSTER_NODE = "a node of the cluster"
"""The machine name in `ORIGIN` for reads that were made on a cluster."""
_MAX_JSON_PADDING = 8
"""How many times larger indentation can make a JSON file."""
_DATA = (*observed.CONTENTS, observed.NAMES, observed.SIZE, observed.TIME, observed.OUTPUT)
"""A sensor never covers code or a `.env` file."""


class SensorCoverage(NamedTuple):
    """The files that a node's upstream sensors cover, by name and by pattern."""

    names: frozenset[str] = frozenset()
    patterns: tuple[str, ...] = ()

    def has(self, kind: str, name: str) -> bool:
        if kind in _DATA and name in self.names:
            return True
        if not self.patterns or kind not in (*_DATA, observed.FOLDER, observed.PATH):
            return False
        return any(paths.is_within(paths.database_of(name), pattern) for pattern in self.patterns)


NO_COVERAGE = SensorCoverage()


def covered_by_default(read: Iterable[tuple[str, str, str]], root: str, result: Artifact) -> set[str]:
    """Return the databases, their journals, and the table files and datasets that a sensor read.

    A JSON file that is the sensor's whole `result` counts as a table with a row per key.
    """
    names = {name for kind, name, _ in read if kind in (*observed.CONTENTS, observed.NAMES)}
    return {
        name
        for name in names
        if paths.is_table(name)
        or paths.is_database(name)
        or name.endswith("/**")
        or paths.database_of(name) + paths.JOURNALS[0] in names
        or (name.endswith(".json") and _has_value(os.path.join(root, name), result))
    }


def _has_value(path: str, result: Artifact) -> bool:
    """Return whether the JSON file, apart from its layout, holds exactly this result."""
    with suppress(OSError, ValueError, RecursionError):
        if result.format == "json" and os.path.getsize(path) <= result.size * _MAX_JSON_PADDING:
            with open(path, "rb") as file:
                data = file.read()
            # Removing the spaces is ten times as fast, and is enough unless escapes or numbers differ.
            if bytes_digest(json.format(data, indent=-1)) == result.digest:
                return True
            return bytes_digest(json.encode(json.decode(data))) == result.digest
    return False


class ChangeDetector:
    """Finds the observed dependencies that have changed. Each is checked once, until `forget` is called."""

    def __init__(
        self, fingerprints: Fingerprints, load: Callable[[str], Reads], files: written_files.WrittenFiles
    ) -> None:
        self.fingerprints, self._load, self._files = fingerprints, load, files
        self._now: dict[Item, str] = {}
        self._changed: dict[SensorCoverage, dict[str, frozenset[Item]]] = {}

    @property
    def looked_at(self) -> list[Item]:
        return list(self._now)

    def forget(self) -> None:
        """Drop the cached fingerprints. Call this after a step has run, since it may have written files."""
        self._now.clear()
        self._changed.clear()

    def changed(self, ids: Iterable[str], cover: SensorCoverage = NO_COVERAGE) -> frozenset[Item]:
        """Return the changed dependencies of the reads `ids` and of their parents."""
        checked = self._changed.setdefault(cover, {"": frozenset()})
        return frozenset().union(*[self._changed_in(each, checked, cover) for each in ids])

    def rewritten(self, ids: Iterable[str]) -> bool:
        """Return whether any output file differs from how the step left it, even if its write is intact."""
        return any(self._take(observed.OUTPUT, name) != output.left for name, output in self._outputs(ids))

    def has_outputs(self, ids: Iterable[str]) -> bool:
        return any(self._outputs(ids))

    def reads_what_steps_wrote(self, ids: Iterable[str]) -> bool:
        items = (item for each in filter(None, ids) for item in self._load(each).items)
        return any(
            self.is_written_by_steps((kind, name)) for kind, name, _ in items if paths.is_database(name)
        )

    def is_written_by_steps(self, item: Item) -> bool:
        return item[0] == observed.FILE and self._files.history(paths.database_of(item[1])) is not None

    def _outputs(self, ids: Iterable[str]) -> Iterator[tuple[str, written_files.Output]]:
        for each in filter(None, ids):
            for kind, name, then in self._load(each).items:
                if kind == observed.OUTPUT:
                    output = written_files.Output.parse(then)
                    if output.role != written_files.TEMPORARY:
                        yield name, output

    def _changed_in(
        self, newest: str, checked: dict[str, frozenset[Item]], cover: SensorCoverage
    ) -> frozenset[Item]:
        chain, each = [], newest
        while each not in checked:
            chain.append((each, reads := self._load(each)))
            each = reads.parent
        for each, reads in reversed(chain):
            changed, origin = checked[reads.parent], self._other_origin(reads)
            for kind, name, then in reads.items:
                if len(changed) >= MAX_CHANGES:
                    break
                is_covered = cover is not NO_COVERAGE and cover.has(kind, name)
                if kind == observed.OUTPUT:
                    fresh = [] if self._is_write_intact(name, then, is_covered, reads) else [(kind, name)]
                elif is_covered or kind == ORIGIN[0]:
                    continue
                elif origin and name[:1] == "/" and then != UNKNOWN:
                    fresh = [] if self._is_same_here(origin, kind, name, then) else [(kind, name)]
                else:
                    fresh = self._differences(kind, name, then)
                changed = changed.union(fresh) if fresh else changed
            checked[each] = changed
        return checked[newest]

    def _take(self, kind: str, name: str) -> str:
        if (kind, name) not in self._now:
            self._now[kind, name] = self.fingerprints.take(kind, name)
        return self._now[kind, name]

    def _is_write_intact(self, name: str, then: str, is_covered: bool, reads: Reads) -> bool:
        output, now = written_files.Output.parse(then), self._take(observed.OUTPUT, name)
        if now == output.left and self._are_journals_as_left(name, reads):
            return True
        return written_files.is_write_intact(
            self._files, name, output, self.fingerprints.signature(name), now, is_covered
        )

    def _are_journals_as_left(self, name: str, reads: Reads) -> bool:
        """Check a database's journals, since a write may not have reached the main file yet."""
        for journal in (name + suffix for suffix in paths.JOURNALS):
            position = bisect_left(reads.items, (observed.OUTPUT, journal))
            for kind, found, then in reads.items[position : position + 1]:
                is_recorded = (kind, found) == (observed.OUTPUT, journal)
                if is_recorded and written_files.Output.parse(then).left != self._take(kind, journal):
                    return False
        return True

    def _other_origin(self, reads: Reads) -> list[str]:
        """Return the machine, root and home directory of reads that were made elsewhere, or else []."""
        origin = next((then for kind, _, then in reads.items if kind == ORIGIN[0]), "")
        return origin.split("\n") if origin.count("\n") == 2 and origin != self._take(*ORIGIN) else []

    def _is_same_here(self, origin: list[str], kind: str, name: str, then: str) -> bool:
        """Return whether a path outside the project that was read elsewhere is unchanged or absent here.

        The step may have derived the path from its project or its home directory, so the path is also
        looked up relative to those of this machine.
        """
        (machine, root, home), here = origin, self.fingerprints
        names = {name, os.path.normpath(os.path.join(here.root, os.path.relpath(name, root)))}
        if name.startswith(home + "/"):
            names.add(here.home + name.removeprefix(home))
        is_pattern = kind in (observed.GLOB, observed.NAMES)
        if found := [
            each for each in names if os.path.lexists(paths.fixed_folder(each) if is_pattern else each)
        ]:
            return all(self._take(kind, each) == then for each in found)
        # The step asked whether a file exists, and this machine has its folder: so it has been removed.
        is_asked = kind in (observed.PATH, observed.SIZE, observed.TIME) or machine == CLUSTER_NODE
        was_a_file = not then.startswith((ABSENT, "folder"))
        return not (is_asked and was_a_file and os.path.isdir(os.path.dirname(name)))

    def _differences(self, kind: str, name: str, then: str) -> list[Item]:
        if then == UNKNOWN:
            return [(kind, name)]
        if (now := self._take(kind, name)) == then:
            return []
        if kind not in (ENVIRONMENT, PACKAGE):
            return [(kind, name)]
        old, new = (dict(entry.partition("=")[::2] for entry in text.split()) for text in (then, now))
        return [
            (observed.VARIABLE, key)
            if kind == ENVIRONMENT
            else (PACKAGE, f"{key} {old.get(key, packages.ABSENT)} -> {new.get(key, packages.ABSENT)}")
            for key in old.keys() | new.keys()
            if old.get(key) != new.get(key)
        ]
