"""Fork servers: forks of the engine that do slow preparation once, for all the processes that they fork.

The engine never does such work itself, so no command waits for it. A fork server's forks are handed to the
engine as its own children, and are the same to it as those that it forks itself.
"""

import gc
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, TypeVar

from barca.system.descriptors import exiting_if_closed, receive_descriptor, send_descriptor
from barca.system.process_tree import fork, kill_group

Subject = TypeVar("Subject")
Main = Callable[[Any, int], None]
"""What a new process runs, given the arguments of `ForkServer.fork`."""
_ANSWER_SECONDS = 10


class ForkServer(Generic[Subject]):
    """The engine's handle on a fork server, which starts by preparing for `subject`."""

    def __init__(self, subject: Subject, prepare: Callable[[Subject], None], main: Main, keep: int) -> None:
        """The server and its forks keep the descriptor `keep`."""
        self.connection, theirs = Pipe()
        self.pid = fork(lambda: _serve(theirs, prepare, main, keep), keep=(theirs.fileno(), keep))
        theirs.close()
        self.prepare(subject)

    def prepare(self, subject: Subject) -> None:
        """Start preparing. `connection` is readable once that is done, or the server has exited."""
        self.subject, self.is_ready = subject, False
        with suppress(OSError):
            self.connection.send(("prepare", subject))

    def finish_preparing(self) -> float:
        """Return the preparation's CPU seconds. Raises `EOFError` or `OSError` if the server has died."""
        seconds: float = self.connection.recv()
        self.is_ready = True
        return seconds

    def fork(self, argument: object, descriptor: int) -> int:
        """Return the pid of a new process that runs `main`, or 0 if the server cannot fork one now."""
        if self.is_ready:
            with suppress(EOFError, OSError):
                self.connection.send(("fork", argument))
                send_descriptor(self.connection, descriptor)
                if self.connection.poll(_ANSWER_SECONDS):
                    return int(self.connection.recv())
            self.kill()
        return 0

    def kill(self) -> None:
        self.is_ready = False
        kill_group(self.pid, unhurried=True)


def _serve(engine: Connection, prepare: Callable[[Any], None], main: Main, keep: int) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            kind, argument = engine.recv()
            if kind == "prepare":
                gc.disable()  # or it would go over the growing number of objects again and again
                started = time.process_time()
                with exiting_if_closed(engine):
                    prepare(argument)
                gc.enable()
                engine.send(time.process_time() - started)
                gc.collect()
                gc.freeze()  # a collection in a fork would otherwise copy every page that it shares
            else:
                descriptor = receive_descriptor(engine)
                _fork_orphan(partial(main, argument, descriptor), (descriptor, keep), engine)
                os.close(descriptor)


def _fork_orphan(run: Callable[[], None], keep: tuple[int, ...], engine: Connection) -> None:
    """Fork through a process that sends the pid and exits at once, so that the engine adopts the child."""
    if between := os.fork():
        if os.waitpid(between, 0)[1]:
            raise ConnectionError("the engine was not sent a pid")
        return
    try:
        engine.send(fork(run, keep))
        os._exit(0)
    finally:
        os._exit(1)
