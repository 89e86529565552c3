"""Fingerprints of a step's observed dependencies: files, folders, patterns, variables and packages.

A worker takes each fingerprint, and the planner takes it again to see whether the result is still valid
(see `changes`). A path in the project is relative to its root, and any other is absolute.

Files are compared by content. A file's digest is reused while its size, inode and times are unchanged,
unless it changed so recently that a second change could have the same timestamp. A large file outside the
project is never read: it is compared by size and times.
"""

import os
import stat
import time
from collections.abc import Callable, Mapping

from barca.planner import paths, variables
from barca.planner.analysis.packages import installed
from barca.planner.hashing import digest, file_digest
from barca.planner.records import Reads
from barca.planner.written_files import Output

FILE, FOLDER, DOTENV, CODE = "file", "folder", "dotenv", "code"
GLOB, NAMES = "glob", "names"
"""The files that a pattern matches: with their contents, and only their names."""
TREE = "project"
"""Every file of the project but its logs, for a step whose reads could not be seen one by one."""
PATH, SIZE, TIME = "path", "size", "time"
"""Less than a file's content: that it exists, its size, and its size with its modification time."""
OUTPUT = "output"
"""A file that the step wrote. Its fingerprint is a `written_files.Output`."""
VARIABLE, ENVIRONMENT, PACKAGE = "env", "environment", "package"
CONTENTS = (FILE, GLOB)
ON_DISK = (*CONTENTS, FOLDER, NAMES, TREE, PATH, SIZE, TIME, DOTENV, OUTPUT)
ROOT = ("location", "of the project")
"""For a result that holds the project's absolute path."""
ORIGIN = ("origin", "")
"""Where paths outside the project were read: the machine, the project's root and the home directory."""
UNKNOWN = "?"
"""Matches nothing: the file changed while the step ran, or a sensor covers it."""
ABSENT = "absent"
MISSED = {("reads", "that could not be followed"): UNKNOWN}
LARGE_FILE = 256 * 1024
"""From this size on, a digest is worth keeping between commands, and a file outside the project gets none."""
_LARGE_DATABASE = 64 << 20
"""From this size on, a database is not read again after each step that writes to it."""
Item = tuple[str, str]
State = dict[str, str]
"""By path, something cheap that differs after any change, even one that is undone."""
Digests = dict[str, tuple[str, str]]
"""By file name: its signature, and its digest while that signature is unchanged."""


def signature(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def reads_id(reads: Reads) -> str:
    return digest("reads/1", reads.parent, *[part for item in reads.items for part in item])


def folder_state(name: str, entries: list[str] | None) -> State:
    """Return the state of a folder with these entries. Pass None for one that cannot be listed."""
    start = "" if name == "." else os.path.join(name, "")
    if entries is None:
        return {start: ""}
    return {start + entry: "" for entry in entries if entry not in paths.IGNORED_FOLDERS}


class Fingerprints:
    def __init__(
        self, root: str, environ: Mapping[str, str], stored: Callable[[str], tuple[str, str] | None]
    ) -> None:
        self.root, self.home = root, paths.home_of(environ)
        self._start, self._environ, self._stored = os.path.join(root, ""), environ, stored
        self._digests: Digests = {}
        self._constant: dict[Item, str] = {}
        self.learned: Digests = {}  # of large files, for the ledger

    def take(self, kind: str, name: str) -> str:
        """Return the current fingerprint of a dependency."""
        if kind in (VARIABLE, ENVIRONMENT, PACKAGE):
            if (kind, name) not in self._constant:
                self._constant[kind, name] = self._of_environment(kind, name)
            return self._constant[kind, name]
        if kind in (GLOB, TREE, NAMES):
            start, found = len(paths.fixed_folder(name)), self._matches(kind, name)
            if kind == NAMES:
                return digest(*[file[start:] for file in found])
            return digest(*[f"{file[start:]}={self._of_path(FILE, file)}" for file in found])
        if kind == FOLDER:
            return digest(*self._listing(name))
        if (kind, name) == ORIGIN:
            return "\n".join((os.uname().nodename, self.root, self.home))
        return self.root if (kind, name) == ROOT else self._of_path(kind, name)

    def retake(self, kind: str, name: str, then: str) -> str:
        """Return the fingerprint that would make a recorded dependency current, as `accept` needs."""
        now = self.take(kind, name)
        return str(Output.parse(then)._replace(left=now)) if kind == OUTPUT else now

    def state(self, kind: str, name: str) -> State:
        if kind in (GLOB, TREE, NAMES):
            return {file: "" if kind == NAMES else self.signature(file) for file in self._matches(kind, name)}
        if kind == FOLDER:
            return folder_state(name, self._entries(name))
        return {name: self.take(kind, name) if kind in (PATH, SIZE) else self.signature(name)}

    def examine(self, items: list[Item]) -> list[tuple[str, State]]:
        """Return each item's fingerprint, and its state after the fingerprint was taken."""
        return [self._cached_file(*item) or (self.take(*item), self.state(*item)) for item in items]

    def _cached_file(self, kind: str, name: str) -> tuple[str, State] | None:
        """Examine a small file with one `stat` call, if its digest is cached and still valid."""
        known = self._digests.get(name) if kind == FILE else None
        if known and int(known[0].partition(":")[0]) < LARGE_FILE and self.signature(name) == known[0]:
            return known[1], {name: known[0]}
        return None

    def variables_in(self, names: list[str], is_program: bool) -> list[str]:
        """Return the variables that these files name as placeholders or, if `is_program`, in code."""
        found = (variables.named_in(self.path(name), is_program) for name in names)
        return sorted({variable for each in found for variable in each})

    def signature(self, name: str) -> str:
        """Return a file's size, inode and times, or "" for anything but a regular file."""
        status = self._status(name)
        return signature(status) if status and stat.S_ISREG(status.st_mode) else ""

    def path(self, name: str) -> str:
        return name if name[:1] == "/" else self._start + name

    def _of_environment(self, kind: str, name: str) -> str:
        if kind == VARIABLE:
            zone = variables.time_zone(self._environ) if name == "TZ" else None
            return variables.fingerprint(name, zone or self._environ.get(name))
        if kind == ENVIRONMENT:
            named = variables.named_by(name, self._environ)
            return " ".join(f"{variable}={self.take(VARIABLE, variable)}" for variable in named)
        entries = filter(None, self._environ.get("PYTHONPATH", "").split(os.pathsep))
        packages = installed(tuple(os.path.normpath(os.path.join(self.root, entry)) for entry in entries))
        return " ".join(f"{key}={value}" for key, value in sorted(packages.versions(name).items()))

    def _of_path(self, kind: str, name: str) -> str:
        path = self.path(name)
        if not (status := self._status(name)):
            return f"{ABSENT} at {os.readlink(path)}" if kind == PATH and os.path.islink(path) else ABSENT
        mode, size = status.st_mode, status.st_size
        form = "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else "special"
        try:
            if kind == TIME:
                return f"{size}:{status.st_mtime_ns}"
            if kind == PATH:
                return f"{form} at {os.readlink(path)}" if os.path.islink(path) else form
            if form != "file":
                return form
            if kind == DOTENV:
                with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                    return variables.dotenv_fingerprint(file.read(), self._environ)
            if size >= LARGE_FILE and kind in (FILE, OUTPUT) and self._is_too_large_to_hash(kind, name, size):
                return f"{size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
            return str(size) if kind == SIZE else self._content(name, path, status)
        except OSError:
            return "unreadable"

    def _is_too_large_to_hash(self, kind: str, name: str, size: int) -> bool:
        if kind == OUTPUT and size >= _LARGE_DATABASE and paths.is_database(name):
            return True
        inside = os.path.join(os.path.realpath(self.root), "")
        return not os.path.realpath(self.path(name)).startswith(inside)

    def _status(self, name: str) -> os.stat_result | None:
        try:
            status = os.stat(self.path(name))
        except (OSError, ValueError):
            return None
        # Merely reading a database may leave an empty journal beside it.
        return status if status.st_size or not name.endswith(paths.JOURNALS) else None

    def _entries(self, name: str) -> list[str] | None:
        try:
            return os.listdir(self.path(name))
        except (OSError, ValueError):
            return None

    def _listing(self, name: str) -> list[str]:
        """List a folder, with a slash after each subfolder. A missing folder is not an empty one."""
        try:
            with os.scandir(self.path(name)) as entries:
                kept = (each for each in entries if each.name not in paths.IGNORED_FOLDERS)
                return sorted(each.name + "/" * each.is_dir(follow_symlinks=False) for each in kept)
        except (OSError, ValueError):
            return ["/"]

    def _matches(self, kind: str, pattern: str) -> list[str]:
        if kind != TREE:
            return paths.matches(self.root, pattern)
        return [name for name in paths.matches(self.root, "**") if not paths.is_log(name)]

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
