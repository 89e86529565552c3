"""The system calls that name a path, and the seccomp filter that makes each wait for the monitor.

This is Linux's user notification: see seccomp_unotify(2). A filter cannot be removed, and every
thread and child process has it. Installing one without privileges sets `no_new_privs`.
"""

import ctypes
import errno
import fcntl
import os
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

RECEIVE, SEND, ID_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
NOTIFICATION = struct.Struct("QIIiIQ6Q")
"""An id, the thread, flags, the call's number, its architecture and address, and six arguments."""
RESPONSE = struct.Struct("QqiI")
CONTINUE = 1
AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_IO_URING_SETUP = 425
_NO_NEW_PRIVS, _SET_MODE_FILTER, _SYNC_WAKE_UP = 38, 1, 1
_ALL_THREADS_AND_LISTENER, _WAIT_KILLABLE = 1 | 8 | 16, 32
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_PAGE = 4096


class Call(NamedTuple):
    """What a system call does, and the positions of its arguments. None stands for one that it lacks."""

    action: str
    folder: int | None
    path: int | None
    flags: int | None = None
    new_folder: int | None = None
    new_path: int | None = None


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
    (49, 80, Call("probe", None, 0)),
    (61, 217, Call("list", 0, None)),
    (None, 78, Call("list", 0, None)),
    (221, 59, Call("execute", None, 0)),
    (281, 322, Call("execute", 0, 1)),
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
    """From Linux 6.6, a caller and the monitor can take turns on one core, which is several times faster."""
    with suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)


def _rules() -> list[tuple[int, int, int, int]]:
    """The filter as BPF: an operation, how many rules to skip if true and if false, and an operand."""
    notify, allow = (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)
    rules = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, ARCHITECTURE), notify, (_LOAD, 0, 0, 0)]
    # A ring opens files with no system call. Libraries do without one, as they must under Docker.
    rules += [(_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for number, call in CALLS.items():
        body = [notify]
        if call.action == "stat" and call.flags:  # `fstat` of a file that is open already
            body = [(_LOAD, 0, 0, 16 + 8 * call.flags), (_IF_SET, 0, 1, _AT_EMPTY_PATH), allow, notify]
        rules += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*rules, allow]


class Memory:
    """Reads the arguments of a waiting call. Under Yama, only an ancestor of its process may."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_PAGE + 1)
        self._local = (ctypes.c_size_t * 2)(ctypes.addressof(self._buffer), _PAGE)
        self._remote = (ctypes.c_size_t * 2)()
        self._read = ctypes.PyDLL(None).process_vm_readv

    def read(self, thread: int, address: int, size: int) -> bytes:
        self._remote[0], self._remote[1] = address, size
        if self._read(thread, self._local, 1, self._remote, 1, 0) != size:
            raise OSError(errno.EFAULT, "the caller's memory cannot be read")
        return ctypes.string_at(self._buffer, size)

    def string(self, thread: int, address: int) -> bytes:
        """Read a piece at a time, since the page after the end of a path may not exist."""
        text, remote, buffer = b"", self._remote, self._buffer
        while len(text) <= _PAGE:
            remote[0] = start = address + len(text)
            remote[1] = size = min(256, _PAGE - start % _PAGE)
            if self._read(thread, self._local, 1, remote, 1, 0) != size:
                raise OSError(errno.EFAULT, "the caller's memory cannot be read")
            piece = buffer.value[:size]
            text += piece
            if len(piece) < size:
                break
        return text
