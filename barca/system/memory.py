"""Copying a forked process's memory ahead of need."""

import ctypes
import re
from contextlib import suppress

from barca.system import linux

_MADV_POPULATE_WRITE = 23
_MAPPING = re.compile(
    rb"^(\w+)-(\w+) rw-p .*?\nSize: +(\d+).*?\nShared_Dirty: +(\d+)", re.MULTILINE | re.DOTALL
)


def copy_shared_pages() -> None:
    """Give this process its own copy of the memory that it still shares with its parent.

    Python writes to every object that it reads, so a fork otherwise stops for each page that it first uses.
    A kernel before Linux 5.14 refuses, which changes nothing else.
    """
    if not linux.ENABLED:
        return
    with suppress(OSError), open("/proc/self/smaps", "rb") as file:
        madvise = ctypes.CDLL(None).madvise
        for start, end, size, shared in _MAPPING.findall(file.read()):
            if 2 * int(shared) > int(size):  # a mostly unused one, such as a stack, would only grow
                length = ctypes.c_size_t(int(end, 16) - int(start, 16))
                madvise(ctypes.c_void_p(int(start, 16)), length, _MADV_POPULATE_WRITE)
