"""A worker's connection to its run, which carries reports and replies. The worker exits when it closes."""

import atexit
import faulthandler
import io
import logging
import os
import pickle
import signal
import socket
import stat
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, NoReturn

from msgspec import msgpack

from barca.runtime.messages import FINISH, Logged, Report, Retiring, Serving, frame
from barca.runtime.worker.streams import Streams
from barca.system import process_tree

_encode = msgpack.Encoder().encode
_TAKEN_BY_RAY = (signal.SIGTERM, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class _Interruptible:
    """A block in which SIGUSR1 raises KeyboardInterrupt, which ends a sleep and runs `finally` blocks."""

    active = False
    signalled = False

    def __enter__(self) -> None:
        self.active = True
        if self.signalled:
            self.interrupt()

    def __exit__(self, *_: object) -> None:
        self.active = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        was_active, self.active = self.active, False
        yield
        if was_active:
            self.__enter__()

    def interrupt(self, *_: object) -> None:
        self.signalled = True
        if self.active:
            self.active = False
            raise KeyboardInterrupt


class Channel:
    def __init__(self, connect: Callable[[Sequence[int]], socket.socket]) -> None:
        """`connect` opens the connection to the run, and passes it the reading ends of stdout and stderr."""
        self.forked = False
        self.project_modules: list[str] = []
        self.interruptible = _Interruptible()
        self.received: SimpleQueue[Any] = SimpleQueue()
        self._asking, self._exiting = threading.Lock(), threading.Lock()
        # The run holds the reading ends, so a step's last output survives its crash.
        readings, writings = zip(os.pipe(), os.pipe(), strict=True)
        self._socket = connect(readings)
        with suppress(OSError):  # macOS refuses a size above its limit, where Linux lowers it
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)  # a busy run stalls no step
        _become_plain_process()
        signal.signal(signal.SIGUSR1, self.interruptible.interrupt)
        os.register_at_fork(after_in_child=lambda: setattr(self, "forked", True))
        for reading in readings:
            os.close(reading)
        self.streams = Streams(writings)
        self._own_files = _open_files()
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def interrupted(self) -> bool:
        return self.interruptible.signalled

    def send(self, report: Report) -> None:
        self._socket.sendall(frame(_encode(report)))

    def log(self, created: float, message: str) -> None:
        """Send a line of the debug log, unless another thread or a fork could mix it into a report."""
        if threading.current_thread() is threading.main_thread() and not self.forked:
            self.send(Logged(os.getpid(), created, message))

    def ask(self, report: Report) -> Any:
        """Send a report, and wait for the run's reply."""
        with self._asking:
            self.send(report)
            return self._answer_to(report)

    def end_fork(self, error: BaseException | None) -> NoReturn:
        """End a forked child that has left the step's function, with the exit code that a script would
        have.
        """
        code = error.code if isinstance(error, SystemExit) else int(error is not None)
        if error and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        self.streams.end()
        os._exit(code if isinstance(code, int) else int(code is not None))

    def stay_for_servers(self) -> None:
        """If a server runs in this worker and the run agrees, give up the remaining jobs and never return."""
        if (_has_server_thread() or process_tree.has_programs(os.getpid())) and self.ask(Serving()):
            threading.Event().wait()

    def retire(self) -> NoReturn:
        """End this worker between two jobs. The run gives those that it has not started to another.

        Its Ray task never returns, so Ray cannot send another task to a process that is ending.
        """
        with self._exiting:
            with suppress(OSError):  # the run is over already
                self.send(Retiring())
            self._run_exit_handlers()
            process_tree.kill_tree(os.getpid())
            os._exit(0)

    def _answer_to(self, report: Report) -> Any:
        return self.received.get()

    def _listen(self) -> None:
        with suppress(OSError), self._socket.makefile("rb") as incoming:
            while size := int.from_bytes(incoming.read(8)):
                message = pickle.loads(incoming.read(size))
                if message == FINISH:
                    self._finish()
                else:
                    self.received.put(message)
        process_tree.kill_tree(os.getpid())

    def _finish(self) -> None:
        """Run the exit handlers and disconnect, which is all that the run waits for."""
        with self._exiting:
            self._run_exit_handlers()
        if _open_files() - self._own_files or _has_server_thread() or process_tree.children(os.getpid()):
            # These may hold a lock or a port that the next command needs, so the run waits for the exit.
            process_tree.kill_tree(os.getpid())
        self._socket.shutdown(socket.SHUT_WR)
        os.setpriority(os.PRIO_PGRP, 0, 19)  # its end must not slow the next command

    def _run_exit_handlers(self) -> None:
        """Do what a normal exit would for the user's code: run its exit handlers and flush its files."""
        atexit._run_exitfuncs()
        for module in filter(None, map(sys.modules.get, self.project_modules)):
            for value in list(vars(module).values()):
                if issubclass(type(value), io.IOBase):
                    with suppress(OSError, ValueError):
                        value.flush()
        self.streams.end()


def connect_locally(address: str, readings: Sequence[int]) -> socket.socket:
    """Connect to a run on this machine."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [os.getpid().to_bytes(8)], readings)
    return connection


def _open_files() -> set[tuple[int, int]]:
    """Return the device and inode of each file that this process has open and that another could open."""
    found = set()
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            status = os.fstat(int(descriptor))
            if stat.S_ISREG(status.st_mode) and status.st_nlink:
                found.add((status.st_dev, status.st_ino))
    return found


def _has_server_thread() -> bool:
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(each.f_code.co_name == "serve_forever" for stack in stacks for each, _ in stack)


def _become_plain_process() -> None:
    """Remove Ray's signal handlers and the engine's exit handlers, which a step's forks would inherit."""
    faulthandler.disable()
    for number in _TAKEN_BY_RAY:
        signal.signal(number, signal.SIG_DFL)
    if os.environ.get("PYTHONFAULTHANDLER"):
        faulthandler.enable(2)
    atexit._clear()
    atexit.register(logging.shutdown)
    finalize: Any = weakref.finalize
    finalize._registry.clear()
    finalize._registered_with_atexit = False
    process_tree.adopt_orphans()
