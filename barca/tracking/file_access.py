"""The files that one step uses: each one's state at first use, and its fingerprint at the end.

A file that the step wrote is an output and not a dependency. A file that something else changed during the
step is recorded as `UNKNOWN`, even if it was changed back, since a lazy reader may have seen either
version.
"""

import gc
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import barca
from barca.planner import observed, paths, written_files
from barca.planner.analysis.packages import is_installed_path
from barca.planner.observed import FILE, OUTPUT, UNKNOWN, Fingerprints, Item, State
from barca.planner.paths import IGNORED_FOLDERS, JOURNALS
from barca.planner.snapshot import Snapshot
from barca.tracking.hooks import report

_CURRENT_COMMIT = re.compile(r"(^|/)\.git/(worktrees/[^/]+/)?(HEAD|packed-refs|refs/(heads|tags)/.+)$")
_WORKING_FILES = ("-shm", "-journal")
"""What SQLite keeps beside a database only while it is using it."""
_LISTINGS = (observed.FOLDER, observed.GLOB, observed.NAMES, observed.TREE)
_MAX_NAMES_LOOKED_FOR = 100
_CLOCK_TICK = 0.02
_ENVIRONMENT = os.path.join(os.path.realpath(sys.prefix), "")


class WatchedPaths:
    """Decides which paths are watched, and names them: relative in the project, and else absolute."""

    def __init__(self, snapshot: Snapshot, environ: Mapping[str, str], own_folders: Iterable[str]) -> None:
        self.root = os.path.join(snapshot.root, "")
        packages = [folder for name, (_, folder) in snapshot.modules.items() if folder and "." not in name]
        self.first_party = (self.root, *(folder + os.sep for folder in packages))
        self._environ, self._own_folders = environ, (os.path.dirname(barca.__file__), *own_folders)
        self._links: dict[str, str] = {}
        self._unwatched: tuple[str, ...] = ()
        self._environment = () if self.root.startswith(_ENVIRONMENT) else (_ENVIRONMENT,)

    def prefixes(self) -> tuple[list[str], list[str]]:
        """Return the prefixes of paths that are always watched, and those of paths that are ignored."""
        if not self._unwatched:
            own = (os.path.join(each, "") for each in self._own_folders)
            self._unwatched = (*paths.unwatched_prefixes(self._environ), *own)
        return list(self.first_party), list(self._unwatched)

    def name(self, path: str) -> str | None:
        """Return the name under which a path is recorded, or None if it is not watched."""
        if "\0" in path or is_installed_path(path):
            return None
        if path[:1] != "/" or "/." in path or "//" in path or path[-1] == "/":
            before, climbs, after = f"{path}/".rpartition("../")  # what `..` leads to depends on links
            climbs = climbs if before[-1:] in ("", "/") else ""
            path = os.path.abspath(f"{os.path.realpath(before + climbs)}/{after}" if climbs else path)
            if is_installed_path(path):
                return None
        if not (full := path + "/").startswith(self.first_party):
            for target, link in list(self._links.items()):
                if full.startswith(target):
                    return self.name(link + full.removeprefix(target))
            if full.startswith(self._unwatched or tuple(self.prefixes()[1])):
                return None
        if full.startswith(self._environment) or _is_working_file(path):
            return None
        name = full.removeprefix(self.root)[:-1] or ("." if full == self.root else "/")
        if not name.isascii():
            name.encode()  # one that is no text cannot be recorded, which makes the result unreusable
        return name if IGNORED_FOLDERS.isdisjoint(name.split("/")) or _CURRENT_COMMIT.search(name) else None

    def is_environment(self, path: str) -> bool:
        return is_installed_path(path) or os.path.join(path, "").startswith(self._environment)

    def is_on_the_way(self, name: str) -> bool:
        """Return whether this is a parent folder of the project or of Python, which every program probes."""
        if name[0] != "/":
            return name == "."
        below = (self.root, sys.prefix, self._environ.get("PWD", ""), *sys.path, *self._unwatched)
        start = os.path.join(name, "")
        return any(f"{each}/".startswith(start) for each in below)

    def follow(self, name: str) -> None:
        """Remember a symbolic link in the project, so that reads of its target are recorded under it."""
        if name[0] != "/" and os.path.islink(path := self.root + name):
            self._links[os.path.realpath(path) + os.sep] = path + os.sep


class Opening(NamedTuple):
    """When a file was first opened for writing, and its signature just before."""

    signature: str
    time: float


class StepFiles:
    """The files that the running step has read and written so far."""

    def __init__(self, fingerprints: Fingerprints) -> None:
        self._fingerprints = fingerprints
        self._states: dict[Item, State] = {}
        self.first: dict[Item, str] = {}  # the fingerprints that were taken at once
        self.written: dict[str, Opening] = {}
        self.updatable: dict[str, Opening] = {}  # opened in a way that does not say whether it is written
        self.databases: set[str] = set()
        self.folders: set[str] = set()  # that it made, or made sure of
        self.filled: set[str] = set()  # written, and maybe folders whose files were not reported
        self._read: set[str] = set()  # whose content it read, before or after writing them
        self._extended: set[str] = set()  # written, and still holding something of what they had
        self.logs: set[str] = set()

    def see(
        self, item: Item, state: State | None = None, take: Callable[[str, str], str | None] | None = None
    ) -> None:
        """Note an item's state, unless the monitor gave it. With `take`, also fingerprint the item now."""
        if item not in self._states:
            self._states[item] = self._fingerprints.state(*item) if state is None else state
            if take and (fingerprint := take(*item)) is not None:
                self.first[item] = fingerprint

    def see_read(self, name: str) -> None:
        self._read.add(name)
        if name not in self.written:
            self._extended.add(name)

    def was_read_first(self, name: str) -> bool:
        """Return whether the step has read what a file held before the step wrote to it."""
        return name in self._read and name in self._extended and bool(self.written[name].signature)

    def see_written(self, name: str, opening: Opening | None, extends: bool) -> None:
        if name not in self.written:
            self.written[name] = self.opening(name, opening)
            if extends:
                self._extended.add(name)

    def opening(self, name: str, known: Opening | None = None) -> Opening:
        return self.updatable.get(name) or known or Opening(self._fingerprints.signature(name), time.time())

    def see_updatable(self, name: str, opening: Opening | None = None) -> None:
        if name not in self.written and name not in self.updatable:
            self.updatable[name] = opening = self.opening(name, opening)
            self.see((FILE, name), {name: opening.signature})
            if opening.signature:
                self.see_read(name)

    def see_database(self, name: str) -> list[Item]:
        self.databases.add(name)
        for _, each in (items := files_of(name)):
            self.see_updatable(each)
        return items

    def settle_updates(self) -> None:
        """Work out which of the files that were opened for both reading and writing the step has written."""
        if not self.updatable:
            return
        signature = self._fingerprints.signature
        journals = [name for name in self.updatable if name.endswith(JOURNALS)]
        if any(map(signature, journals)):
            gc.collect()  # a connection that nothing refers to may have yet to close, and to change its file
        changed = {
            name
            for name, opening in self.updatable.items()
            if signature(name) != opening.signature or not (opening.signature or name.endswith(JOURNALS))
        }
        only_queried = report.activity == {report.QUERIED}
        for name in changed:
            database = paths.database_of(name)
            if database not in self.databases:
                self.written[name] = self.updatable[name]
                continue
            files = [each for _, each in files_of(database)]
            # Whoever opens a database next applies the journal that the last one left.
            applied = any(self.opening(each).signature and not signature(each) for each in files[1:])
            if applied or not only_queried or not self.opening(database).signature:
                self.written.update({each: self.opening(each) for each in files if each not in self.written})

    def is_output(self, item: Item) -> bool:
        """Return whether the item is the step's own doing, and so no dependency."""
        kind, name = item
        if kind not in _LISTINGS and (
            name in self.written or (kind == observed.PATH and name in self.folders)
        ):
            return True
        if kind in _LISTINGS and (folder := name.removesuffix("/**")) in self.written:
            # The step made the folder, and listed it to move or remove it again.
            return folder in self.folders and not os.path.exists(self._fingerprints.path(folder))
        return bool(self.written) and self.is_scratch(name)

    def confirmed(self, items: list[Item], is_watched_coarsely: bool) -> dict[Item, str]:
        """Return the fingerprints of these reads, with `UNKNOWN` for any that changed meanwhile."""
        found, examined = dict.fromkeys(items, UNKNOWN), []
        for item in items:
            if item in self.first and self._fingerprints.state(*item) == self._states[item]:
                found[item] = self.first[item]
            elif item in self._states:
                examined.append(item)
        for item, (now, state) in zip(examined, self._fingerprints.examine(examined), strict=True):
            if (
                state == self._states[item]
                # A process that nothing watched may have written a file again as it was.
                or (is_watched_coarsely and now == self.first.get(item))
                # A listing that gained or lost only the step's own output is taken as the step left it.
                or all(self._is_written(name) for name, _ in state.items() ^ self._states[item].items())
                or self._was_only_linked(self._states[item], state)
            ):
                found[item] = now
        return found

    def _was_only_linked(self, before: State, after: State) -> bool:
        """Return whether only a file's change time has moved, because the step made a hard link to it."""
        return _without_ctime(before) == _without_ctime(after) and self._left.issuperset(after.values())

    @cached_property
    def _left(self) -> set[str]:
        """The signatures of the files that the step has written, once it has ended."""
        return set(map(self._fingerprints.signature, self.written))

    def writes(
        self, writer: str, is_named: Callable[[str, bool], bool], needs_all: bool, skipped: set[str]
    ) -> Iterator[tuple[written_files.Write, str]]:
        """Yield each file that the step has written, with its role.

        `is_named(text, whole)` says whether the result contains this text, or a string that ends in it.
        """
        since = min(opening.time for opening in self.written.values()) - _CLOCK_TICK
        for name in self.filled - skipped:
            self._add_files_in(name, since)
        names = [name for name in self.written if name not in skipped]
        named = _named(names, is_named, self._fingerprints.root)
        temporary = set(filter(self._is_log_or_scratch, names)) - named
        growing = temporary & (self.logs | self._extended)
        names = [name for name in names if name not in growing]
        examined = self._fingerprints.examine([(OUTPUT, name) for name in names])
        ended, present = (
            time.time(),
            {name for name, (_, state) in zip(names, examined, strict=True) if state[name]},
        )
        for name, (left, state) in zip(names, examined, strict=True):
            before, started = self.written[name]
            if before or paths.database_of(name) in present or name in present:
                if name in named or name in temporary:
                    role = written_files.NAMED if name in named else written_files.TEMPORARY
                elif needs_all or name in self._read or paths.database_of(name) in self.databases:
                    role = written_files.NEEDED
                else:
                    role = written_files.INCIDENTAL
                replaces = bool(before) and (name not in self._extended or not state[name])
                span = written_files.Span(started, ended, before, state[name], left)
                yield written_files.Write(name, writer, span, replaces and not name.endswith(JOURNALS)), role

    def _add_files_in(self, name: str, since: float) -> None:
        """Count as written the files that were moved into this folder, or that a library put there."""
        opening, path = self.written[name], self._fingerprints.path(name)
        for folder, _, files in os.walk(path):
            for each in files:
                inside = name + os.path.join(folder, each).removeprefix(path)
                if inside not in self.written and os.lstat(os.path.join(folder, each)).st_ctime > since:
                    self.written[inside] = Opening("", opening.time)

    def _is_log_or_scratch(self, name: str) -> bool:
        return name in self.logs or paths.is_log(name) or self.is_scratch(name)

    def is_scratch(self, name: str) -> bool:
        """Return whether the path is in the temporary folder under a name that the step made up."""
        for folder in {tempfile.gettempdir() + "/", "/tmp/"} if name[:1] == "/" else ():
            top = folder + name.removeprefix(folder).partition("/")[0]
            if name.startswith(folder) and top in self.written and not self.written[top].signature:
                try:
                    return (
                        bool(re.search(r"\d{4}", os.path.basename(top))) or not os.lstat(top).st_mode & 0o077
                    )
                except OSError:
                    return True
        return False

    def _is_written(self, name: str) -> bool:
        name = name.rstrip("/")
        if name in self.folders or name.endswith(_WORKING_FILES) or name in self.updatable:
            return name not in self.updatable or name in self.written or name.endswith(JOURNALS)
        while name not in self.written and name != os.path.dirname(name):
            name = os.path.dirname(name)
        return name in self.written


def _without_ctime(state: State) -> State:
    return {name: signature.rpartition(":")[0] or signature for name, signature in state.items()}


def _is_working_file(path: str) -> bool:
    if not path.endswith(_WORKING_FILES):
        return False
    database = path.rpartition("-")[0]
    return paths.is_database(database) or os.path.isfile(database)


def files_of(database: str) -> list[Item]:
    """Return a database's file and its journals."""
    return [(FILE, database + suffix) for suffix in ("", *JOURNALS)]


def _named(names: list[str], is_named: Callable[[str, bool], bool], root: str) -> set[str]:
    """Return the files whose name, or whose folder's, is in the result. A sample decides for many."""
    sample = names[:_MAX_NAMES_LOOKED_FOR]
    found = {name for name in sample if is_named(os.path.basename(name), False)}
    folders = {name[:end] for name in sample for end, letter in enumerate(name) if letter == "/" and end}
    inner = (folder for folder in folders if not f"{root}/".startswith(f"{folder}/"))
    starts = tuple(f"{folder}/" for folder in inner if is_named(os.path.basename(folder), True))
    rest = names[_MAX_NAMES_LOOKED_FOR:] if found else ()
    return {*found, *rest, *(name for name in names if name.startswith(starts))}
