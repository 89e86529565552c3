"""The system calls that name a path, and the seccomp filter that makes each wait for the monitor.

This is Linux's user notification: see seccomp_unotify(2). A filter cannot be removed, and every
thread and child process has it. Installing one without privileges sets `no_new_privs`.
"""

import ctypes
import errno
import fcntl
import os
import signal
import struct
import sys
import time
from contextlib import suppress
from typing import NamedTuple

RECEIVE, SEND, ID_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
CALLER, ARGUMENTS = struct.Struct("8xI4xiI"), struct.Struct("32x6Q")
"""After its id a notification has the thread, the call's number and architecture, and the arguments."""
CONTINUE = struct.pack("qiI", 0, 0, 1)
"""After a notification's id, the response that lets the call go on."""
AT_FDCWD = -100 & 0xFFFFFFFF
_AT_EMPTY_PATH = 0x1000
_IO_URING_SETUP = 425
_NO_NEW_PRIVS, _SET_MODE_FILTER, _SYNC_WAKE_UP = 38, 1, 1
_ALL_THREADS_AND_LISTENER, _WAIT_KILLABLE = 1 | 8 | 16, 32
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SA_RESTART = 0x10000000
_MAX_PATH, _MAX_OPEN = 4096, 200


class Call(NamedTuple):
    """What a system call does, and the positions of its arguments. None stands for one that it lacks."""

    action: str
    folder: int | None
    path: int | None
    flags: int | None = None
    new_folder: int | None = None
    new_path: int | None = None


SET_HANDLER, CHANGE_DIRECTORY, EXECUTE = "set the handler of SIGCHLD", "change directory", "execute"
_MACHINE = os.uname().machine
_CALLS = (
    # Its number on aarch64 and on x86_64.
    (56, 257, Call("open", 0, 1, flags=2)),
    (437, 437, Call("openat2", 0, 1, flags=2)),
    (None, 2, Call("open", None, 0, flags=1)),
    (None, 85, Call("write", None, 0)),
    (79, 262, Call("stat", 0, 1, flags=3)),
    (291, 332, Call("stat", 0, 1, flags=2)),
    (None, 4, Call("stat", None, 0)),
    (None, 6, Call("stat", None, 0)),
    (48, 269, Call("probe", 0, 1)),
    (439, 439, Call("probe", 0, 1)),
    (None, 21, Call("probe", None, 0)),
    (78, 267, Call("probe", 0, 1)),
    (None, 89, Call("probe", None, 0)),
    (49, 80, Call(CHANGE_DIRECTORY, None, 0)),
    (50, 81, Call(CHANGE_DIRECTORY, 0, None)),
    (61, 217, Call("list", 0, None)),
    (None, 78, Call("list", 0, None)),
    (221, 59, Call(EXECUTE, None, 0)),
    (281, 322, Call(EXECUTE, 0, 1)),
    (38, 264, Call("rename", 0, 1, new_folder=2, new_path=3)),
    (276, 316, Call("rename", 0, 1, new_folder=2, new_path=3)),
    (None, 82, Call("rename", None, 0, new_path=1)),
    (37, 265, Call("link", 0, 1, new_folder=2, new_path=3)),
    (None, 86, Call("link", None, 0, new_path=1)),
    (36, 266, Call("write", 1, 2)),
    (None, 88, Call("write", None, 1)),
    (35, 263, Call("write", 0, 1)),
    (None, 87, Call("write", None, 0)),
    (None, 84, Call("write", None, 0)),
    (45, 76, Call("append", None, 0)),
    (34, 258, Call("mkdir", 0, 1)),
    (None, 83, Call("mkdir", None, 0)),
    (134, 13, Call(SET_HANDLER, None, None)),
)
_MACHINES = {"aarch64": (0, 277, 0xC00000B7), "x86_64": (1, 317, 0xC000003E)}
_COLUMN, _SECCOMP, ARCHITECTURE = _MACHINES.get(_MACHINE, (0, 0, 0))
CALLS: dict[int, Call] = {
    number: call for *numbers, call in _CALLS if (number := numbers[_COLUMN]) is not None
}


def install_filter() -> int:
    """Make the path calls of this process and its later children wait, and return the listener.

    Raises OSError where the kernel has no user notification, or another listener has this process.
    """
    if sys.platform != "linux" or _MACHINE not in _MACHINES:
        raise OSError(errno.ENOSYS, "this system has no seccomp")
    # It keeps the GIL, or another thread could take it into a call that nobody answers yet.
    libc = ctypes.PyDLL(None, use_errno=True)
    rules = _rules()
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    libc.prctl(_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for flags in (_ALL_THREADS_AND_LISTENER | _WAIT_KILLABLE, _ALL_THREADS_AND_LISTENER):  # before 5.19
        listener: int = libc.syscall(*map(ctypes.c_long, (_SECCOMP, _SET_MODE_FILTER, flags)), program)
        if listener >= 0:
            return listener
    raise OSError(ctypes.get_errno(), "the kernel gave no seccomp listener")


def wake_on_the_same_core(listener: int) -> None:
    """Ask Linux 6.6 or later to run the monitor on the caller's core, which is several times faster."""
    with suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)


def _rules() -> list[tuple[int, int, int, int]]:
    """Return the filter as BPF: an operation, the rules to skip if true and if false, and an operand."""
    notify, allow = (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)
    rules = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, ARCHITECTURE), notify, (_LOAD, 0, 0, 0)]
    # A ring opens files with no system call. Libraries do without one, as they must under Docker.
    rules += [(_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for number, call in CALLS.items():
        body = [notify]
        if call.action == "stat" and call.flags:  # `fstat` of a file that is open already
            body = [(_LOAD, 0, 0, 16 + 8 * call.flags), (_IF_SET, 0, 1, _AT_EMPTY_PATH), allow, notify]
        elif call.action == SET_HANDLER:
            body = [(_LOAD, 0, 0, 16), (_IF_EQUAL, 0, 1, signal.SIGCHLD), notify, allow]
        rules += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*rules, allow]


class Callers:
    """Reads the arguments of waiting calls. Under Yama, only an ancestor of their processes may.

    A thread's memory is kept open and its directory is remembered, but never for so long that another
    thread could have taken its id.
    """

    def __init__(self) -> None:
        self._memories: dict[int, int] = {}
        self._directories: dict[int, bytes] = {}
        self._forget_at = self._settled_at = 0.0

    def string(self, thread: int, address: int) -> bytes:
        """Read a path from the caller's memory. A short read is fine if the path ends before a missing
        page.
        """
        if (now := time.monotonic()) > self._forget_at or len(self._memories) > _MAX_OPEN:
            self._forget_at = now + 1
            self._directories.clear()
            for each in list(self._memories):
                self.forget(each)
        memory = self._memories.get(thread) or self._open(thread)
        text, end, _ = os.pread(memory, 256, address).partition(b"\0")
        if not end:  # it is long, or its process has become another program
            self.forget(thread)
            text, end, _ = os.pread(self._open(thread), _MAX_PATH, address).partition(b"\0")
        if not end and len(text) < _MAX_PATH:
            raise OSError(errno.EFAULT, "the caller's memory cannot be read")
        return text

    def number(self, thread: int, address: int) -> int:
        self.forget(thread)
        return int.from_bytes(os.pread(self._open(thread), 8, address), sys.byteorder)

    def absolute(self, thread: int, descriptor: int, path: bytes) -> bytes:
        """Resolve a path against a descriptor or the thread's directory. Empty if that does not exist."""
        try:
            if (descriptor := descriptor & 0xFFFFFFFF) != AT_FDCWD:
                start = os.readlink(b"/proc/%d/fd/%d" % (thread, descriptor))
            elif not (start := self._directories.get(thread, b"")):
                start = os.readlink(b"/proc/%d/cwd" % thread)
                if time.monotonic() > self._settled_at:
                    self._directories[thread] = start
        except FileNotFoundError:  # the call is about to fail too
            return b""
        return start + b"/" + path if path else start

    def directory_changes(self) -> None:
        """Stop caching directories for a moment, since threads may call before the `chdir` completes."""
        self._directories.clear()
        self._settled_at = time.monotonic() + 0.05

    def forget(self, thread: int) -> None:
        if memory := self._memories.pop(thread, 0):
            os.close(memory)

    def make_handler_restart_calls(self, thread: int, action: int) -> None:
        """Add `SA_RESTART` to the `sigaction` at this address, if there is one.

        A signal makes a waiting call fail with EINTR unless its handler has that flag. A shell expects no
        such thing of `stat`, and would take a file for missing whenever one of its children ends.
        """
        with suppress(OSError):
            flags = self.number(thread, action + 8) | _SA_RESTART
            os.pwrite(self._memories[thread], flags.to_bytes(8, sys.byteorder), action + 8)
        self.forget(thread)

    def _open(self, thread: int) -> int:
        self._memories[thread] = memory = os.open(f"/proc/{thread}/mem", os.O_RDWR)
        return memory
