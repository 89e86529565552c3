"""Forking the engine into a runner, a worker or Ray's host, each in a process group of its own."""

import fcntl
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress


def fork(become: Callable[[], None], keep: tuple[int, ...]) -> int:
    """The child has none of the engine's descriptors but `keep`, and none of its signal handlers."""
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
        # The engine's objects still name these numbers, so they are blanked rather than freed for reuse.
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, *keep}:
            os.dup2(0, descriptor, inheritable=False)
        # Once a process has threads, Linux stalls it for 15 ms whenever its table of descriptors grows.
        with suppress(OSError):
            os.close(fcntl.fcntl(0, fcntl.F_DUPFD, 1000))
        become()
        code = 0
    except SystemExit as asked:
        code = asked.code if isinstance(asked.code, int) else 0
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(code)
