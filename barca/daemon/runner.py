"""A runner: the fork of the engine that executes a command.

It executes any number of commands that run no step. The first command that runs one gets the runner's
Ray job. The runner is then *spent*, and the engine ends it, so that no two runs share a worker.
"""

import gc
import marshal
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection

from barca.daemon.prewarm import PrewarmedJob, PrewarmHint
from barca.daemon.thin_client import ACCEPTED
from barca.errors import Cancelled, InfraError
from barca.runtime.run import Workers
from barca.system import log
from barca.system.descriptors import (
    exiting_if_closed,
    is_closed,
    receive_descriptor,
    send_descriptor,
    signal_input,
)
from barca.system.memory import copy_shared_pages

Handler = Callable[[list[str], str, dict[str, str], Workers | None], int]
"""Executes a command, given its arguments, directory and environment, and returns the exit code."""


class Runner:
    def __init__(
        self, engine: Connection, job: PrewarmedJob, handler: Handler, warm_up: Callable[[], None]
    ) -> None:
        self._engine, self._job, self._handler, self._warm_up = engine, job, handler, warm_up
        self._client: socket.socket | None = None

    def serve(self) -> None:
        """Do what the engine says, until this runner is spent."""
        signal.signal(signal.SIGIO, self._check_connections)
        gc.disable()  # a command allocates up to millions of objects that all live until it ends
        hint: PrewarmHint | None = None
        with suppress(EOFError, ConnectionError, KeyboardInterrupt):
            while not self._job.spent:
                kind, *details = self._engine.recv()
                if kind == "prewarm":
                    hint, in_burst = details
                    self._prewarm(hint, in_burst)
                elif kind == "command":
                    with receive_client(self._engine) as client:
                        self._execute(client)
                    self._job.tell_engine("done", self._job.spent, self._job.next_hint)
                    if not self._job.spent:
                        gc.collect()
                if hint and not (self._job.spent or self._engine.poll()) and self._plan_ahead(hint):
                    hint = None
            while self._engine.recv():  # until the engine kills it, at a low priority
                pass

    def _prewarm(self, hint: PrewarmHint, in_burst: bool) -> None:
        self._job.warm(hint.warm, in_burst)
        if not in_burst:
            with exiting_if_closed(self._engine):
                self._warm_up()
                copy_shared_pages()
                self._job.await_workers()

    def _plan_ahead(self, hint: PrewarmHint) -> bool:
        """Plan until a message comes, and return whether that was finished.

        Reading the source cannot be interrupted, so the engine gives commands to other runners meanwhile.
        """
        with closing(hint.plan_ahead()) as work:
            self._job.tell_engine("preparing", True)
            with exiting_if_closed(self._engine):
                next(work, None)
            self._job.tell_engine("preparing", False)
            return not any(self._engine.poll() for _ in work)

    def _execute(self, client: socket.socket) -> None:
        """Read a command from the client, execute it on the client's streams, and send the exit code."""
        header, descriptors, _, _ = socket.recv_fds(client, 4, 2)
        if len(descriptors) < 2:
            return  # the client only checked that the engine is listening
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
                signal_input(descriptor)
            self._check_connections()
            with log.to_stderr("runner", environ):
                latest = self._log_engine_lines(since=0)
                log.debug("took a command in %s", cwd)
                code = self._handler(argv, cwd, environ, self._job)
                self._log_engine_lines(since=latest)
                log.debug("exit code %d", code)
        finally:
            self._client = None
            sys.stdout, sys.stderr = before
            for stream in streams:  # before the exit code, since a caller reads them to their end
                with suppress(OSError):
                    stream.close()
        if code in (InfraError.code, Cancelled.code):  # it was cut short, and may have left the ledger open
            self._job.spent = True
        client.sendall(bytes([code]))

    def _log_engine_lines(self, since: float) -> float:
        """Copy the engine's lines from after that time into the debug log, and return the last one's time."""
        if log.is_on():
            self._job.tell_engine("log", since)
            while (reply := self._engine.recv())[0] != "log":
                pass
            for created, message, arguments in reply[1]:
                log.relay("engine", self._job.engine_pid, created, message % arguments)
                since = created
        return since

    def _check_connections(self, *_: object) -> None:
        """Raise the Ctrl-C that the client relays as a byte, and end the run if it or the engine is gone."""
        if not self._client:
            return
        if is_closed(self._engine):
            os._exit(1)
        try:
            relayed = self._client.recv(16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            relayed = b""
        if not relayed:
            self._client, self._job.spent = None, True
            signal.raise_signal(signal.SIGHUP)  # which ends this process, unless the command handles it
        for _byte in relayed:
            signal.raise_signal(signal.SIGINT)


def send_client(runner: Connection, client: socket.socket) -> None:
    """Pass a client's socket from the engine to a runner."""
    runner.send(("command",))
    send_descriptor(runner, client.fileno())


def receive_client(engine: Connection) -> socket.socket:
    """Return the socket that follows the engine's `command` message."""
    return socket.socket(fileno=receive_descriptor(engine))
