"""Forking, finding and killing a process's descendants, including those that left its process group.

psutil finds children by reading every process on the machine, which is too slow for the end of each
run. So on Linux they come from `/proc`, which lists them directly.
"""

import fcntl
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from barca.system import linux

CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)
_SET_CHILD_SUBREAPER = 36
_EXITING = 4
_POOL_HELPERS = ("resource_tracker", "multiprocessing.forkserver", "loky.backend")


def fork(run: Callable[[], None], keep: tuple[int, ...]) -> int:
    """Call `run` in a child with a process group of its own, and return the child's pid.

    The child has default signal handlers, and no descriptors but the standard streams and `keep`.
    """
    pid = os.fork()
    if pid:
        with suppress(OSError):
            os.setpgid(pid, pid)  # on both sides, so that it holds whichever runs first
        return pid
    code = 1
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The parent's objects still hold these numbers, so they are overwritten rather than freed for reuse.
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, *keep}:
            os.dup2(0, descriptor, inheritable=False)
        # Once a process has threads, Linux stalls it for 15 ms whenever its table of descriptors grows.
        with suppress(OSError):
            os.close(fcntl.fcntl(0, fcntl.F_DUPFD, 1000))
        run()
        code = 0
    except SystemExit as asked:
        code = asked.code if isinstance(asked.code, int) else 0
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(code)


def children(pid: int) -> list[int]:
    found: list[int] = []
    if linux.ENABLED:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                    found += map(int, file.read().split())
    else:
        import psutil

        with suppress(psutil.Error):
            found += (child.pid for child in psutil.Process(pid).children())
    return found


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for each in found:
        found += children(each)
    return found


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent exits. Only Linux can do this."""
    if linux.ENABLED:
        import ctypes

        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def is_ending(pid: int) -> bool:
    """Return whether the process has exited. On Linux this is true as soon as it is sent SIGKILL."""
    if not linux.ENABLED:
        import psutil

        with suppress(psutil.NoSuchProcess):
            return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
        return True
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return True
    return bool(int(fields[6]) & _EXITING or int(fields[28]) >> (signal.SIGKILL - 1) & 1)


def has_programs(pid: int) -> bool:
    """Return whether the process has a running child, other than a helper of Python's process pools."""
    import psutil

    for child in children(pid):
        with suppress(psutil.Error):
            command = " ".join(psutil.Process(child).cmdline())
            if command and not any(helper in command for helper in _POOL_HELPERS):
                return True
    return False


def memory_of(pid: int) -> int:
    """Return the bytes that a process holds. Only Linux divides shared pages among their users."""
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return int(process.memory_full_info().pss if linux.ENABLED else process.memory_info().rss)
    return 0


def kill(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def kill_group(pid: int, unhurried: bool = False) -> None:
    """Kill a process group. Exiting takes milliseconds, which an `unhurried` one spends at low priority."""
    kill_unadoptable(pid)
    with suppress(ProcessLookupError, PermissionError):
        if unhurried:
            os.setpriority(os.PRIO_PGRP, pid, 19)
        os.killpg(pid, signal.SIGKILL)


def kill_unadoptable(pid: int) -> None:
    """Kill the descendants of a process that is about to end, unless `adopt_orphans` can find them later."""
    if not linux.ENABLED:
        for each in descendants(pid):
            kill(each)


def kill_tree(leader: int) -> None:
    """Kill a process group's leader, the rest of its group and all of its descendants."""
    for pid in descendants(leader):
        kill(pid)
    kill_group(leader)
