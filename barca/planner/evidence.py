"""Fingerprints of what a step read: files, folders, patterns and variables.

A worker takes each one as the step reads, and the planner takes it again to see whether the
result still holds. Content decides. A file's digest is reused while its size, inode and times
stand, unless it changed so recently that a second change could hide behind the same timestamp.
"""

import glob
import os
import stat
import time
from collections.abc import Callable, Hashable, Iterable, Mapping

from barca.planner import variables
from barca.planner.code.packages import ABSENT, installed
from barca.planner.hashing import digest, file_digest
from barca.planner.records import Reads

FILE, FOLDER, GLOB, DOTENV, CODE = "file", "folder", "glob", "dotenv", "code"
PATH, SIZE, TIME = "path", "size", "time"
"""Less than a file's content: that it exists, its size, and its size with its modification time."""
VARIABLE, ENVIRONMENT, PACKAGE = "env", "environment", "package"
SPOKEN = (FILE, FOLDER, GLOB, SIZE, TIME)
"""What a sensor can speak for. It never does for code or settings, which it reads only in order to work."""
ON_DISK = (*SPOKEN, PATH, DOTENV)
UNKNOWN = "?"
"""Matches nothing: the file changed while the step ran, or a sensor speaks for it."""
MISSED = {("reads", "that could not be followed"): UNKNOWN}
WROTE = ("wrote", "")
"""Marks a step that left files in the project."""
JOURNALS = ("-wal", ".wal")
MAX_CHANGES = 20
"""After this many changes in one chain of reads, the rest are not looked at."""
IGNORED_FOLDERS = frozenset((".barca", ".git", "__pycache__"))
LARGE_FILE = 256 * 1024
"""From this size on, a digest is worth keeping between commands."""
Item = tuple[str, str]
Digests = dict[str, tuple[str, str]]
"""By file name: its signature, and its digest while that signature stands."""


def signature(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def reads_id(reads: Reads) -> str:
    return digest("reads/1", reads.earlier, *[part for item in reads.items for part in item])


class Fingerprints:
    def __init__(
        self, root: str, environ: Mapping[str, str], stored: Callable[[str], tuple[str, str] | None]
    ) -> None:
        self._root, self._environ, self._stored = root, environ, stored
        self._digests: Digests = {}
        self._constant: dict[Item, str] = {}
        self.learned: Digests = {}  # of large files, for the ledger

    def take(self, kind: str, name: str) -> str:
        if kind in (VARIABLE, ENVIRONMENT, PACKAGE):
            if (kind, name) not in self._constant:
                self._constant[kind, name] = self._of_environment(kind, name)
            return self._constant[kind, name]
        if kind == GLOB:
            return digest(*[f"{file}={self.take(FILE, file)}" for file in self._matches(name)])
        if kind == FOLDER:
            return digest(*sorted(self._entries(name)))
        return "" if (kind, name) == WROTE else self._of_path(kind, name)

    def state(self, kind: str, name: str) -> dict[str, str]:
        """By path, something cheap that differs after any change, even one that is undone."""
        if kind == GLOB:
            return {file: self._signature(file) for file in self._matches(name)}
        if kind == FOLDER:
            return {os.path.normpath(f"{name}/{entry}"): "" for entry in self._entries(name)}
        return {name: self._signature(name) if kind in (FILE, DOTENV) else self.take(kind, name)}

    def _of_environment(self, kind: str, name: str) -> str:
        if kind == VARIABLE:
            return variables.fingerprint(name, self._environ.get(name))
        if kind == ENVIRONMENT:
            named = variables.named_by(name, self._environ)
            return " ".join(f"{variable}={self.take(VARIABLE, variable)}" for variable in named)
        entries = filter(None, self._environ.get("PYTHONPATH", "").split(os.pathsep))
        packages = installed(tuple(os.path.normpath(os.path.join(self._root, entry)) for entry in entries))
        return " ".join(f"{key}={value}" for key, value in sorted(packages.versions(name).items()))

    def _of_path(self, kind: str, name: str) -> str:
        path = os.path.join(self._root, name)
        if not (status := self._status(name)):
            return "absent"
        if kind == TIME:
            return f"{status.st_size}:{status.st_mtime_ns}"
        form = (
            "file"
            if stat.S_ISREG(status.st_mode)
            else "folder"
            if stat.S_ISDIR(status.st_mode)
            else "special"
        )
        try:
            if kind == PATH:
                return f"{form} at {os.readlink(path)}" if os.path.islink(path) else form
            if form != "file":
                return form
            if kind == DOTENV:
                with open(path, encoding="utf-8", errors="surrogateescape") as file:
                    return variables.dotenv_fingerprint(file.read(), self._environ)
            return str(status.st_size) if kind == SIZE else self._content(name, path, status)
        except OSError:
            return "unreadable"

    def _status(self, name: str) -> os.stat_result | None:
        try:
            status = os.stat(os.path.join(self._root, name))
        except (OSError, ValueError):
            return None
        # Merely reading a database may leave an empty journal beside it.
        return status if status.st_size or not name.endswith(JOURNALS) else None

    def _signature(self, name: str) -> str:
        status = self._status(name)
        return signature(status) if status and stat.S_ISREG(status.st_mode) else ""

    def _entries(self, name: str) -> set[str]:
        try:
            return set(os.listdir(os.path.join(self._root, name))) - IGNORED_FOLDERS
        except (OSError, ValueError):
            return {"/"}  # no entry has this name, so a missing folder is not an empty one

    def _matches(self, pattern: str) -> list[str]:
        found = glob.iglob(pattern, root_dir=self._root, recursive=True, include_hidden=True)
        return sorted(name for name in found if IGNORED_FOLDERS.isdisjoint(name.split(os.sep)))

    def _content(self, name: str, path: str, status: os.stat_result) -> str:
        large, now = status.st_size >= LARGE_FILE, signature(status)
        before = self._digests.get(name) or (self._stored(name) if large else None)
        if before and before[0] == now:
            return before[1]
        started = time.time_ns()
        content = file_digest(path)[:32]
        tick = 2 * 10**9 if status.st_ctime_ns % 10**9 == 0 else 2 * 10**7
        if started - status.st_ctime_ns > tick:
            self._digests[name] = (now, content)
            if large:
                self.learned[name] = (now, content)
        return content


class Evidence:
    """Tells which recorded reads no longer hold. Each distinct item is checked once, until `forget`."""

    def __init__(self, fingerprints: Fingerprints, load: Callable[[str], Reads]) -> None:
        self._fingerprints, self._load = fingerprints, load
        self._now: dict[Item, str] = {}
        self._changed: dict[Hashable, dict[str, frozenset[Item]]] = {}

    @property
    def looked_at(self) -> list[Item]:
        return list(self._now)

    def forget(self) -> None:
        """A step has run, and may have written files."""
        self._now.clear()
        self._changed.clear()

    def changed(self, ids: Iterable[str], sensed: Mapping[str, set[str]]) -> frozenset[Item]:
        """`sensed` has the names that each sensor above the step speaks for."""
        checked = self._changed.setdefault(
            frozenset((k, len(v)) for k, v in sensed.items()), {"": frozenset()}
        )
        return frozenset().union(*[self._changed_in(each, checked, list(sensed.values())) for each in ids])

    def _changed_in(
        self, newest: str, checked: dict[str, frozenset[Item]], sensed: list[set[str]]
    ) -> frozenset[Item]:
        chain, each = [], newest
        while each not in checked:
            chain.append((each, reads := self._load(each)))
            each = reads.earlier
        for each, reads in reversed(chain):
            changed = checked[reads.earlier]
            for kind, name, then in reads.items:
                if len(changed) >= MAX_CHANGES:
                    break
                if kind in SPOKEN and any(name in names for names in sensed):
                    continue
                if fresh := self._differences(kind, name, then):
                    changed = changed.union(fresh)
            checked[each] = changed
        return checked[newest]

    def _differences(self, kind: str, name: str, then: str) -> list[Item]:
        if then == UNKNOWN:
            return [(kind, name)]
        if (kind, name) not in self._now:
            self._now[kind, name] = self._fingerprints.take(kind, name)
        now = self._now[kind, name]
        if now == then:
            return []
        if kind not in (ENVIRONMENT, PACKAGE):
            return [(kind, name)]
        old, new = (dict(entry.partition("=")[::2] for entry in text.split()) for text in (then, now))
        return [
            (VARIABLE, key)
            if kind == ENVIRONMENT
            else (PACKAGE, f"{key} {old.get(key, ABSENT)} -> {new.get(key, ABSENT)}")
            for key in old.keys() | new.keys()
            if old.get(key) != new.get(key)
        ]
