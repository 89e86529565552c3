"""A process and all that descend from it, including those that left its process group.

Only Linux can list them. Elsewhere a family is a process group.
"""

import os
import signal
import sys
from contextlib import suppress

_SET_CHILD_SUBREAPER = 36
_EXITING = 4
_POOL_HELPERS = (b"resource_tracker", b"multiprocessing.forkserver", b"loky.backend")


def children(pid: int) -> list[int]:
    found: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                found += map(int, file.read().split())
    return found


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for each in found:
        found += children(each)
    return found


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes a child of this process, and so stays in its family."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def is_ending(pid: int) -> bool:
    """True from the moment that it is sent SIGKILL, well before its parent is told."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return True
    return bool(int(fields[6]) & _EXITING or int(fields[28]) >> (signal.SIGKILL - 1) & 1)


def has_programs(pid: int) -> bool:
    """Whether a child of it is running, the helpers of Python's process pools aside."""
    for child in children(pid):
        with suppress(OSError), open(f"/proc/{child}/cmdline", "rb") as file:
            if (command := file.read()) and not any(each in command for each in _POOL_HELPERS):
                return True
    return False


def kill(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def kill_group(pid: int, unhurried: bool = False) -> None:
    """Freeing a process takes milliseconds. An `unhurried` one lets the next command have the cores."""
    with suppress(ProcessLookupError, PermissionError):
        if unhurried:
            os.setpriority(os.PRIO_PGRP, pid, 19)
        os.killpg(pid, signal.SIGKILL)


def kill_tree(leader: int) -> None:
    for pid in descendants(leader):
        kill(pid)
    kill_group(leader)
