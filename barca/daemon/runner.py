"""A runner: the process that answers a command.

It answers any number that run no step. The first that does gets its Ray job, and spends it.
"""

import fcntl
import gc
import marshal
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from barca.daemon import fd_passing
from barca.daemon.prewarm import PrewarmedJob
from barca.daemon.prewarm_hint import PrewarmHint
from barca.daemon.thin_client import ACCEPTED
from barca.errors import Cancelled, InfraError
from barca.runtime.run import Workers
from barca.system import log

Command = Callable[[list[str], str, dict[str, str], Workers | None], int]
"""From arguments, directory and environment to an exit code. It prints to `sys.stdout` and `sys.stderr`."""
_QUIET_SECONDS = 0.05
"""Warming takes both cores, so it lets a command that follows straight on the last go first."""


class Runner:
    def __init__(
        self, engine: Connection, spare: PrewarmedJob, command: Command, rehearse: Callable[[], None]
    ) -> None:
        self._engine, self._spare, self._command = engine, spare, command
        self._rehearse = rehearse
        self._client: socket.socket | None = None

    def serve(self) -> None:
        signal.signal(signal.SIGIO, self._hear)
        # A command allocates up to millions of objects that all live until it ends.
        gc.disable()
        expected: PrewarmHint | None = None
        in_burst = False
        with suppress(EOFError, ConnectionError, KeyboardInterrupt):
            while not self._spare.spent:
                if expected and not self._engine.poll(0 if in_burst else _QUIET_SECONDS):
                    self._spare.warm(expected.warm, in_burst)
                    expected.read_project()
                    expected = None
                kind, *details = self._engine.recv()
                if kind == "warm":
                    expected, in_burst = details
                elif kind == "rehearse":
                    self._rehearse()
                elif kind == "command":
                    with fd_passing.take(self._engine) as client:
                        self._answer(client)
                    self._spare.tell_engine("spent" if self._spare.spent else "idle", *self._spare.expected)
                    if not self._spare.spent:
                        gc.collect()
            while self._engine.recv():  # the engine ends it, at a low priority
                pass

    def _answer(self, client: socket.socket) -> None:
        header, descriptors, _, _ = socket.recv_fds(client, 4, 2)
        if len(descriptors) < 2:
            return  # only a look at whether the engine is up
        argv, cwd, environ, umask = marshal.loads(client.recv(int.from_bytes(header), socket.MSG_WAITALL))
        client.sendall(ACCEPTED)
        os.umask(umask)
        if environ.get("TZ") != os.environ.get("TZ"):
            os.environ["TZ"] = environ.get("TZ", ":/etc/localtime")
            time.tzset()
        before = sys.stdout, sys.stderr
        streams = [open(each, "w", encoding="utf-8", errors="backslashreplace") for each in descriptors]  # noqa: SIM115
        sys.stdout, sys.stderr = streams
        try:
            self._client = client
            for descriptor in (client.fileno(), self._engine.fileno()):
                fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
                fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_ASYNC)
            self._hear()
            with log.to_stderr("runner", environ):
                log.debug("took a command in %s", cwd)
                code = self._command(argv, cwd, environ, self._spare)
                log.debug("exit code %d", code)
        finally:
            self._client = None
            sys.stdout, sys.stderr = before
            for stream in streams:  # before the exit code, since a caller reads them to their end
                with suppress(OSError):
                    stream.close()
        if code in (InfraError.code, Cancelled.code):  # cut short, it may have left the ledger open
            self._spare.spent = True
        client.sendall(bytes([code]))

    def _hear(self, *_: object) -> None:
        """The client relays Ctrl-C as a byte. If it or the engine is gone, so is the run."""
        if not self._client:
            return
        if _has_ended(self._engine):
            os._exit(1)
        try:
            relayed = self._client.recv(16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            relayed = b""
        if not relayed:
            self._client, self._spare.spent = None, True
            signal.raise_signal(signal.SIGHUP)  # which ends this process, unless the command asked for grace
        for _byte in relayed:
            signal.raise_signal(signal.SIGINT)


def _has_ended(connection: Connection) -> bool:
    with fd_passing.as_socket(connection) as peek:
        try:
            return not peek.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            return True
