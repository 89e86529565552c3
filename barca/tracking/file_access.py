"""One step's files: how each was when first read, and whether that still stands when the step ends.

What the step wrote does not count. What someone else changed meanwhile is `UNKNOWN`, even if it was
changed back, since a lazy reader may have seen either version.
"""

import os
import sys

from barca.planner.code.packages import is_installed_path
from barca.planner.evidence import FILE, FOLDER, GLOB, IGNORED_FOLDERS, JOURNALS, UNKNOWN, Fingerprints, Item
from barca.planner.snapshot import Snapshot
from barca.tracking.hooks import report


class Territory:
    """Where Barca watches: the project, what it links to, and first-party packages elsewhere."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.root = os.path.join(snapshot.root, "")
        packages = [folder for name, (_, folder) in snapshot.modules.items() if folder and "." not in name]
        self._roots = (self.root, *(folder + os.sep for folder in packages))
        self._links = {os.path.realpath(root) + os.sep: root for root in self._roots[1:]}
        environment = os.path.join(os.path.realpath(sys.prefix), "")
        self._environment = () if self.root.startswith(environment) else (environment,)

    def name(self, path: str) -> str | None:
        """The name under which a path is evidence, or None for one that is not watched."""
        if is_installed_path(path) or "\0" in path:
            return None
        full = os.path.join(os.path.abspath(path), "")
        if not full.startswith(self._roots) or ".." in path.split(os.sep):
            full = self._resolved(path, full)
        if not full.startswith(self._roots) or full.startswith(self._environment) or is_installed_path(full):
            return None
        name = full.removeprefix(self.root)[:-1] or "."
        return name if IGNORED_FOLDERS.isdisjoint(name.split(os.sep)) else None

    def is_environment(self, path: str) -> bool:
        return is_installed_path(path) or os.path.join(path, "").startswith(self._environment)

    def follow(self, name: str) -> None:
        """Code that resolves a link goes on to read its target, which keeps the link's name."""
        path = os.path.join(self.root, name)
        if os.path.islink(path):
            self._links[os.path.realpath(path) + os.sep] = path + os.sep

    def _resolved(self, path: str, full: str) -> str:
        real = os.path.join(os.path.realpath(path), "")
        if real.startswith(self._roots):
            return real
        for target, link in list(self._links.items()):
            if real.startswith(target):
                return link + real.removeprefix(target)
        return real if full.startswith(self._roots) and not os.path.exists(full[:-1]) else full


class Sightings:
    def __init__(self, fingerprints: Fingerprints) -> None:
        self._fingerprints = fingerprints
        self._states: dict[Item, dict[str, str]] = {}
        self.first: dict[Item, str] = {}
        self.written: set[str] = set()
        self.databases: set[str] = set()

    def see(self, item: Item) -> None:
        if item not in self.first:
            self._states[item] = self._fingerprints.state(*item)
            self.first[item] = self._fingerprints.take(*item)

    def see_database(self, name: str) -> list[Item]:
        items = files_of(name)
        for item in items:
            self.see(item)
        self.databases.add(name)
        return items

    def settle_databases(self) -> None:
        """Opening a database does not say whether it will be written. A change and the SQL run do."""
        if report.QUERIED in report.activity and report.MODIFIED not in report.activity:
            return
        for items in map(files_of, list(self.databases)):
            if any(
                self._moved(item) and self._fingerprints.take(*item) != self.first[item] for item in items
            ):
                self.written.update(name for _, name in items)

    def is_output(self, item: Item) -> bool:
        return item[0] not in (FOLDER, GLOB) and item[1] in self.written

    def confirmed(self, item: Item) -> str:
        """The fingerprint to record, for something that is not the step's output."""
        if item not in self.first:
            return UNKNOWN
        moved = self._moved(item)
        if not moved:
            return self.first[item]
        now = self._fingerprints.take(*item)
        # A child process or a database engine may rewrite a file as it was, and report nothing.
        rewritten = report.SPAWNED in report.activity or item[1] in self.databases
        if rewritten and now == self.first[item]:
            return now
        # A listing that gained or lost only the step's own output is taken as the step left it.
        return now if all(map(self._is_written, moved)) else UNKNOWN

    def _moved(self, item: Item) -> set[str]:
        return {name for name, _ in self._states[item].items() ^ self._fingerprints.state(*item).items()}

    def _is_written(self, name: str) -> bool:
        while name not in self.written and name != os.path.dirname(name):
            name = os.path.dirname(name)
        return name in self.written


def files_of(database: str) -> list[Item]:
    return [(FILE, database + suffix) for suffix in ("", *JOURNALS)]
