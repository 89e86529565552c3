"""Fingerprints of what a step read: files, folders, patterns and variables.

A worker takes each one as the step reads, and the planner takes it again to see whether the
result still holds. Content decides. A file's digest is reused while its size, inode and times
stand, unless it changed so recently that a second change could hide behind the same timestamp.
"""

import glob
import os
import stat
import time
from collections.abc import Callable, Mapping

from barca.planner import variables
from barca.planner.hashing import digest, file_digest
from barca.planner.packages import installed
from barca.planner.records import Reads

FILE, FOLDER, PATH, GLOB, VARIABLE, ENVIRONMENT, PACKAGE = (
    "file",
    "folder",
    "path",
    "glob",
    "env",
    "environment",
    "package",
)
UNKNOWN = "?"
"""Matches nothing: the file changed while the step ran, or a sensor speaks for it."""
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
        self.learned: Digests = {}  # of large files, for the ledger

    def take(self, kind: str, name: str) -> str:
        if kind == VARIABLE:
            return variables.fingerprint(name, self._environ.get(name))
        if kind == ENVIRONMENT:
            named = variables.named_by(name, self._environ)
            return " ".join(f"{variable}:{self.take(VARIABLE, variable)}" for variable in named)
        if kind == PACKAGE:
            return digest(*[f"{key}={value}" for key, value in sorted(installed().versions(name).items())])
        if kind == GLOB:
            return digest(*[f"{file}={self.take(FILE, file)}" for file in self.matches(name)])
        path = os.path.join(self._root, name)
        try:
            if kind == FOLDER:
                return digest(*sorted(set(os.listdir(path)) - IGNORED_FOLDERS))
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return "folder" if stat.S_ISDIR(status.st_mode) else "special"
            return "file" if kind == PATH else self._content(name, path, status)
        except (OSError, ValueError):
            return "absent"

    def matches(self, pattern: str) -> list[str]:
        found = glob.iglob(pattern, root_dir=self._root, recursive=True, include_hidden=True)
        return sorted(name for name in found if IGNORED_FOLDERS.isdisjoint(name.split(os.sep)))

    def _content(self, name: str, path: str, status: os.stat_result) -> str:
        base = os.path.basename(name)
        if base == ".env" or base.startswith(".env.") or base.endswith(".env"):
            with open(path, encoding="utf-8", errors="surrogateescape") as file:
                return variables.dotenv_fingerprint(file.read())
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
        self._changed: dict[str, frozenset[Item]] = {}

    def forget(self) -> None:
        """A step has run, and may have written files."""
        self._now.clear()
        self._changed.clear()

    def changed(self, ids: tuple[str, ...] | list[str]) -> frozenset[Item]:
        return frozenset().union(*[self._changed_in(each) for each in ids if each])

    def _changed_in(self, newest: str) -> frozenset[Item]:
        chain, each = [], newest
        while each and each not in self._changed:
            chain.append((each, reads := self._load(each)))
            each = reads.earlier
        for each, reads in reversed(chain):
            changed = self._changed[reads.earlier] if reads.earlier else frozenset()
            fresh = [item for kind, name, then in reads.items for item in self._differences(kind, name, then)]
            self._changed[each] = changed.union(fresh) if fresh else changed
        return self._changed[newest]

    def _differences(self, kind: str, name: str, then: str) -> list[Item]:
        if then == UNKNOWN:
            return [(kind, name)]
        if (kind, name) not in self._now:
            self._now[kind, name] = self._fingerprints.take(kind, name)
        now = self._now[kind, name]
        if kind == ENVIRONMENT:
            return [(VARIABLE, entry.rpartition(":")[0]) for entry in set(then.split()) ^ set(now.split())]
        return [] if now == then else [(kind, name)]
