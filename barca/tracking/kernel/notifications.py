"""The monitor's side of the kernel watch: answering system calls, and keeping those that matter.

An access is kept with the state of its path just before the call, so that the worker can tell later whether
the file has changed since. Calls that Python's hooks have reported are left out: see `Shared`.
"""

import marshal
import mmap
import os
import re
import signal
import stat
import struct
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from fcntl import ioctl
from itertools import zip_longest
from typing import Any
from zlib import crc32

from barca.planner.observed import signature
from barca.tracking.kernel import syscalls
from barca.tracking.kernel.syscalls import (
    AT_FDCWD,
    CALLS,
    CHANGE_DIRECTORY,
    CONTINUE,
    EXECUTE,
    RECEIVE,
    SEND,
    SET_HANDLER,
    Call,
)

READ, UPDATE, WRITE, APPEND, MKDIR, MOVED_IN = "read", "update", "write", "append", "mkdir", "moved in"
PROBE, STAT, LIST, IMPORT_LIST, PACKAGE, UNREADABLE = "probe", "stat", "list", "import", "package", "?"
POOL_IMPORT = "pool import"
"""A worker process of `multiprocessing` or joblib reads a module, as it does to unpickle a function."""
IS_FOLDER, IS_SPECIAL = "folder", "special"
MAIN_THREAD, OTHER_THREAD = 0, 1
Access = tuple[str, str, Any, int, float]
"""What was done, to which path, the path's state, who did it (a thread above, or a child's pid) and when."""
WAKE_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
_MARK = struct.Struct("II")
_IDS = (b"\nTgid:", b"\nPPid:")
_ENCODING = sys.getfilesystemencoding()
_is_unusual = re.compile(rb"/[./_]|/$|-packages/").search
_installed_entry = re.compile(rb".*?/(?:site|dist)-packages/[^/]*", re.DOTALL).match
_is_standard_zip = re.compile(rb"/python3\d+t?\.zip$").search
_is_not_normal = re.compile(rb"/\.\.?(/|$)|//|/$").search
_is_rm = re.compile(rb"(?:[^\0]*/)?rm\0").match
_SLOTS = 509
_NOT_A_FILE = getattr(os, "O_PATH", 0) | os.O_DIRECTORY


ACCESS = "access"
"""The start of an access's entry in a `barca.tracking.read_log`."""


class Shared:
    """Memory that a worker and its monitor both see, which spares them a message for each call.

    A thread's slot says that it is doing Barca's own work, or names the path that a hook has just
    reported. Threads that share a slot can only make the monitor keep more than it needs to.
    """

    PAUSED = 1
    HAS_ACCESSES, WANTS_SIGNAL = _SLOTS * _MARK.size, _SLOTS * _MARK.size + 1

    def __init__(self) -> None:
        self.bytes = mmap.mmap(-1, self.WANTS_SIGNAL + 1)

    def mark(self, thread: int, value: int) -> None:
        _MARK.pack_into(self.bytes, thread % _SLOTS * _MARK.size, thread, value)

    def mark_of(self, thread: int) -> int:
        owner, value = _MARK.unpack_from(self.bytes, thread % _SLOTS * _MARK.size)
        return int(value) if owner == thread else 0

    @staticmethod
    def path_mark(path: bytes) -> int:
        return crc32(path) | 2


class Listener:
    """Answers the seccomp notifications of one worker and its children, and collects their accesses."""

    def __init__(
        self, worker: int, shared: Shared, watched: list[str], unwatched: list[str], search_path: list[str]
    ) -> None:
        """Paths that start with one of `unwatched` are dropped, unless they start with one of `watched`.

        `search_path` is the worker's `sys.path`, which `multiprocessing` hands to its processes.
        """
        self._worker, self._shared = worker, shared
        self._watched, self._unwatched = (tuple(map(os.fsencode, each)) for each in (watched, unwatched))
        self._callers = syscalls.Callers()
        self._lock = threading.Lock()
        self._log: int | None = None
        self._accesses: dict[tuple[str, bytes, int], Access] = {}
        self._processes = {worker: MAIN_THREAD}  # by thread
        self._listed_by_python: set[bytes] = set()
        self._imports = _ImportListings(worker, [os.fsencode(os.path.abspath(each)) for each in search_path])
        self._just_listed: dict[int, bytes] = {}  # by thread: a folder of its `sys.path`

    def log_to(self, descriptor: int | None) -> None:
        """Also append each access to this file before the call goes on, or with None stop doing so."""
        with self._lock:
            if self._log is not None:
                os.close(self._log)
            self._log = descriptor

    def take(self) -> list[Access]:
        """Return the accesses since the last call, in order."""
        with self._lock:
            taken, self._accesses = self._accesses, {}
            self._shared.bytes[Shared.HAS_ACCESSES] = 0
        return list(taken.values())

    def serve(self, listener: int) -> None:
        """Answer notifications from this seccomp descriptor until the process ends."""
        syscalls.wake_on_the_same_core(listener)
        blank, caller_of, mark_of = (
            bytes(syscalls.ARGUMENTS.size),
            syscalls.CALLER.unpack_from,
            self._shared.mark_of,
        )
        while True:
            try:
                notification = ioctl(listener, RECEIVE, blank)
            except OSError:  # a signal took the caller away
                continue
            thread, number, architecture = caller_of(notification)
            try:
                if architecture != syscalls.ARCHITECTURE:
                    raise OSError("a program of another architecture")
                self._look_at(CALLS[number], thread, syscalls.ARGUMENTS.unpack(notification), mark_of(thread))
            except Exception:
                if _is_waiting(listener, notification):
                    self._keep(UNREADABLE, b"", thread)
            try:  # noqa: SIM105, which would cost a twentieth of the call
                ioctl(listener, SEND, notification[:8] + CONTINUE)
            except OSError:
                pass

    def _look_at(self, call: Call, thread: int, arguments: tuple[int, ...], mark: int) -> None:
        """Decode one system call, and keep it unless a hook has already reported it."""
        action, folder, position, flags, new_folder, new_path = call
        callers = self._callers
        if action is SET_HANDLER:
            callers.make_handler_restart_calls(thread, arguments[1])
            return
        given = b""
        if mark != Shared.PAUSED and position is not None and arguments[position]:
            given = callers.string(thread, arguments[position])
        path = given
        if given[:1] != b"/" and mark != Shared.PAUSED and (given or action == LIST or action is EXECUTE):
            path = callers.absolute(thread, AT_FDCWD if folder is None else arguments[folder], given)
        if action is CHANGE_DIRECTORY:
            action = PROBE
            callers.directory_changes()
        elif action is EXECUTE:
            action = READ
            callers.forget(thread)
        if thread in self._just_listed and action != LIST:
            self._drop_if_for_metadata(thread, action, path)
        if not path:
            return
        is_reported = mark and given and mark == Shared.path_mark(given)
        if action in ("open", "openat2"):
            how = arguments[flags or 0]
            how = how if action == "open" else callers.number(thread, how)
            action = _action_of_open(how)
            if how & os.O_DIRECTORY:
                path = os.path.realpath(path) if is_reported or self._listed_by_python else path
                (self._listed_by_python.add if is_reported else self._listed_by_python.discard)(path)
        if is_reported:
            self._shared.mark(thread, 0)
        elif new_path is not None:
            new = callers.string(thread, arguments[new_path])
            self._consider(READ, path, thread)
            if action == "rename":
                self._consider(WRITE, path, thread)
            if new[:1] != b"/":
                new = callers.absolute(thread, AT_FDCWD if new_folder is None else arguments[new_folder], new)
            self._consider(MOVED_IN, new, thread)
        elif action != LIST or path not in self._listed_by_python:
            self._consider(action, path, thread)

    def _drop_if_for_metadata(self, thread: int, action: str, path: bytes) -> None:
        """Forget a listing by `importlib.metadata`, which goes on to the next entry of `sys.path`."""
        folder = self._just_listed.pop(thread)
        if action == STAT and self._imports.is_next(path, folder, thread):
            with self._lock:
                self._accesses.pop((LIST, folder, -thread), None)

    def _consider(self, action: str, path: bytes, thread: int) -> None:
        """Normalise a path, and keep the access if the path is watched."""
        if path[:1] != b"/" or _is_unusual(path):
            path = _normal(path) if _is_not_normal(path) else path
            if b"-packages/" in path and (entry := _installed_entry(path)):
                if action == READ and self._process_of(thread) > OTHER_THREAD:
                    self._keep(PACKAGE, entry[0], thread)
                return
            folder, is_cache, name = path.partition(b"/__pycache__")
            if is_cache and action == READ and name.endswith(b".pyc"):  # Python reads this for the source
                path = folder + name.partition(b".")[0] + b".py"
            elif is_cache and action == MKDIR:
                self._imports.cache_made(folder)
                return
            elif is_cache or b"/.barca/" in path or path[:1] != b"/":
                return
        if path.startswith(self._watched) or not path.startswith(self._unwatched):
            self._keep(action, path, thread)

    def _keep(self, action: str, path: bytes, thread: int) -> None:
        process = self._processes.get(thread)
        if (process := self._process_of(thread) if process is None else process) > OTHER_THREAD:
            if action == LIST and _is_rm(_command(thread)):
                return  # what a folder holds makes no difference to removing it
            if action in (STAT, LIST):
                action = self._imports.seen(action, path, thread)
            is_import = action == IMPORT_LIST or (action in (READ, STAT) and path.endswith(b".py"))
            if is_import and _is_in_a_pool(thread):
                if action != READ:
                    return
                action = POOL_IMPORT
        may_be_dropped = action == LIST and process > OTHER_THREAD and self._imports.is_searched(path, thread)
        accesses = self._accesses
        if (key := (action, path, -thread if may_be_dropped else process)) in accesses:
            return
        if may_be_dropped:
            self._just_listed[thread] = path
        # Opening a file tells all that asking about it would, so those calls need not be kept too.
        asked = accesses.get((STAT, path, process))
        if action in (STAT, PROBE) and (asked or (READ, path, process) in accesses):
            return
        state = _entries(path) if action == LIST else "" if action == PACKAGE else _state(path)
        flags = self._shared.bytes
        with self._lock:
            if action == READ and asked and asked[2] == state:
                self._accesses.pop((STAT, path, process), None)
            self._accesses[key] = (
                action,
                path.decode(_ENCODING, "surrogateescape"),
                state,
                process,
                time.time(),
            )
            flags[Shared.HAS_ACCESSES] = 1
            if self._log is not None:
                os.write(self._log, marshal.dumps((ACCESS, self._accesses[key])))
        # It is pending as the call returns, so it interrupts no other call, and its handler sees the stack.
        if process == MAIN_THREAD and flags[Shared.WANTS_SIGNAL]:
            flags[Shared.WANTS_SIGNAL] = 0
            os.kill(self._worker, WAKE_SIGNAL)

    def _process_of(self, thread: int) -> int:
        """Return `MAIN_THREAD` or `OTHER_THREAD` for the worker, or else the pid of the worker's child."""
        if thread not in self._processes:
            process, parent = thread, 0
            with suppress(OSError), open(f"/proc/{thread}/status", "rb") as file:
                status = file.read()
                process, parent = (int(status.partition(each)[2].split(None, 1)[0]) for each in _IDS)
            if parent > 1 and self._worker not in (process, parent):
                process = self._process_of(parent)
            self._processes[thread] = OTHER_THREAD if process == self._worker else process
        return self._processes[thread]


class _ImportListings:
    """Tells the listings that a child's Python makes to find modules from those that its code asks for.

    The import system takes the status of a folder on `sys.path` three times and then lists it. It lists
    it again after `__pycache__` has appeared there.
    """

    def __init__(self, worker: int, search_path: list[bytes]) -> None:
        self._worker = worker
        self._search_path = dict(zip_longest(search_path, search_path[1:]))  # each folder, and the next
        self._last: dict[int, tuple[bytes, int, str]] = {}  # by thread: a path, its statuses, its listing
        self._caches_made = Counter[bytes]()
        self._listed: dict[tuple[int, bytes], int] = {}

    def cache_made(self, folder: bytes) -> None:
        self._caches_made[folder] += 1

    def is_searched(self, folder: bytes, thread: int) -> bool:
        return folder in self._search_path or (thread, folder) in self._listed

    def is_next(self, path: bytes, folder: bytes, thread: int) -> bool:
        """Whether `path` follows `folder` on this child's `sys.path`."""
        if _is_in_a_pool(thread) or _command(thread) == _command(self._worker):
            return path == self._search_path.get(folder)
        return (thread, folder) in self._listed and bool(_is_standard_zip(path))

    def seen(self, action: str, path: bytes, thread: int) -> str:
        last, statuses, listing = self._last.get(thread, (b"", 0, ""))
        if last != path:
            statuses, listing = 0, ""
        if action == STAT:
            self._last[thread] = (path, statuses + 1, "")
            return STAT
        if listing == IMPORT_LIST:  # a listing takes a second call to find its end
            self._last[thread] = (path, 0, "")
            return listing
        caches = self._caches_made[path]
        if (before := self._listed.get((thread, path))) is None:
            is_import = statuses >= 3 and (path in self._search_path or _has_modules(path))
        else:
            is_import = statuses >= 1 and before < caches
        if is_import:
            self._listed[thread, path] = caches
        self._last[thread] = (path, 0, listing := IMPORT_LIST if is_import else LIST)
        return listing


def _command(thread: int) -> bytes:
    with open(f"/proc/{thread}/cmdline", "rb") as file:
        return file.read()


def _is_in_a_pool(thread: int) -> bool:
    command = _command(thread)
    return b"from multiprocessing." in command or b"loky.backend." in command


def _has_modules(folder: bytes) -> bool:
    packages = (os.path.join(os.fsdecode(folder), name, "__init__.py") for name in _entries(folder))
    return any(each.endswith(".py/__init__.py") or os.path.exists(each) for each in packages)


def _action_of_open(flags: int) -> str:
    if flags & _NOT_A_FILE:  # which includes `O_TMPFILE`
        return PROBE
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return READ
    if flags & os.O_TRUNC:
        return WRITE
    return UPDATE if flags & (os.O_RDWR | os.O_EXCL) else APPEND


def _normal(path: bytes) -> bytes:
    """Normalise a path, resolving the links before a `..`, since its meaning depends on them."""
    before, climbs, after = (path + b"/").rpartition(b"/../")
    path = os.path.normpath(os.path.realpath(before + climbs) + b"/" + after if climbs else path)
    return path[1:] if path.startswith(b"//") else path


def is_unchanged(access: Access) -> bool:
    """Return whether a path is as it was when it was accessed."""
    action, path, state = access[0], os.fsencode(access[1]), access[2]
    if action == LIST:
        return set(_entries(path)) == set(state)
    return action in (PACKAGE, IMPORT_LIST) or (action != UNREADABLE and _state(path) == state)


def _state(path: bytes) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    if stat.S_ISREG(status.st_mode):
        return signature(status)
    return IS_FOLDER if stat.S_ISDIR(status.st_mode) else IS_SPECIAL


def _entries(folder: bytes) -> list[str]:
    try:
        return os.listdir(os.fsdecode(folder))
    except OSError:
        return []


def _is_waiting(listener: int, notification: bytes) -> bool:
    """A caller that was killed meanwhile has no memory to read, and has made no call."""
    try:
        ioctl(listener, syscalls.ID_VALID, notification[:8])
    except OSError:
        return False
    return True
