"""Dependencies that no hook or system call shows to every step that has them.

They are the time zone, a package's own settings file, and packages that are replaced during a run.
"""

import os
import re
import sys
import time
from bisect import bisect_right
from collections.abc import Callable, Set
from functools import cache, cached_property
from typing import TYPE_CHECKING

from barca.planner.analysis.packages import installed
from barca.planner.analysis.reach import Code, Place
from barca.planner.snapshot import Snapshot, SourceFile

if TYPE_CHECKING:
    from barca.tracking.recorder import Watched

SETTINGS_FILES = {"matplotlib": "matplotlibrc"}
"""The file in the project's root that a package reads as it is imported. That happens once for all of a
worker's steps, and in a prewarmed worker before the run."""
_STARTS_PROGRAMS = re.compile(
    rb"subprocess|multiprocessing|ctypes|\bpty\b|\b(?:system|popen|spawn\w*|exec[lv]\w*)\("
)
_WORDS_OF_TIME = (b"time", b"now", b"today", b"zone", b"tz")
_TABLE_LIBRARIES = ("numpy", "pandas", "polars", "pyarrow", "duckdb")
_LOCAL_TIME = re.compile(
    rb"\b(?:now|fromtimestamp)\b(?!\((?:[^()\n]|\([^()\n]*\))*(?i:utc|tz=(?!none)|zone))(?=[(,)])"
    rb"|\b(?:today|localtime|mktime|asctime|ctime|astimezone|timestamp|tzlocal|get_localzone|tzset)\b(?=[(,)])"
    rb"""|\btime\.(?:strftime|timezone|altzone|tzname|daylight)\b|(?<![\w.])strftime\(|["'](?:now|today)["']"""
)


class Traits:
    """What a node's source shows: its packages, and whether it uses local time or starts programs."""

    def __init__(self, code: Code, matches: Callable[[re.Pattern[bytes], Set[Place]], bool]) -> None:
        self._code, self._matches = code, matches
        self.packages = [
            (part[8:], version) for part, version in code.parts.items() if part[:8] == "package "
        ]
        self.settings_files = [
            file for name, file in SETTINGS_FILES.items() if f"package {name}" in code.parts
        ]
        # Barca has loaded it for itself, so no import tells of its native code.
        self.has_unhooked_package = "lmdb" in code.libraries
        # Python and DuckDB take the time zone from the C library.
        self.uses_local_time = "duckdb" in code.libraries or self._has(_LOCAL_TIME)

    @cached_property
    def may_start_programs(self) -> bool:
        has_others = not self._code.libraries <= {*sys.stdlib_module_names, *_TABLE_LIBRARIES, "barca"}
        return has_others or self._code.loads_code or self._has(_STARTS_PROGRAMS)

    def _has(self, pattern: re.Pattern[bytes]) -> bool:
        """Return whether the pattern matches in any statement that the node reaches."""
        return any(self._matches(pattern, block) for block in self._code.blocks)


class NodeTraits:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._known: dict[tuple[str, str], Traits] = {}
        self._matches = cache(self._search)

    def of(self, spec: "Watched") -> Traits:
        if (node := (spec.module, spec.function)) not in self._known:
            self._known[node] = Traits(spec.code, self._matches)
        return self._known[node]

    def _search(self, pattern: re.Pattern[bytes], places: Set[Place]) -> bool:
        for path, line in places:
            if (file := self._snapshot.files.get(path)) and line in _statements_with(pattern, path, file):
                return True
        return False


_found: dict[tuple[re.Pattern[bytes], str], set[int]] = {}


def _statements_with(pattern: re.Pattern[bytes], path: str, file: SourceFile) -> set[int]:
    """Return the first lines of the top-level statements in which the pattern matches."""
    if (pattern, path) not in _found:
        found = _found[pattern, path] = set()
        starts, line, position = [start for start, _ in file.statements] or [0], 1, 0
        may_match = pattern is not _LOCAL_TIME or any(word in file.data for word in _WORDS_OF_TIME)
        for match in pattern.finditer(file.data) if may_match else ():
            line, position = line + file.data.count(b"\n", position, match.start()), match.start()
            found.add(starts[max(bisect_right(starts, line) - 1, 0)])
    return _found[pattern, path]


class PackageChanges:
    """Notices a package that is installed, replaced or removed after the run was planned."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._python_path, self._since = tuple(snapshot.python_path), time.time()
        self._modules = 0
        self._changed: set[str] = set()
        self._checked: set[tuple[str, str]] = set()

    def among(self, versions: list[tuple[str, str]], has_spawned: bool) -> list[str]:
        """Which of these distributions this worker may have loaded at another version than the one given.

        A change can only matter once more code has been loaded, so nothing is looked at until then.
        """
        if has_spawned or len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            self._checked.clear()
        if not self._checked.issuperset(versions):
            unchecked = set(versions) - self._checked
            packages = installed(self._python_path)
            for name, version in unchecked:
                folder = packages.metadata_folder(name)
                is_new = folder is not None and _change_time(folder) > self._since
                if is_new or version != packages.version_of(name):
                    self._changed.add(name)
            self._checked.update(unchecked)
        return [name for name, _ in versions if name in self._changed] if self._changed else []


def _change_time(path: str) -> float:
    try:
        return os.stat(path).st_ctime
    except OSError:
        return float("inf")
