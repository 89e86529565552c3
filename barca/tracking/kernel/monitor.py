"""The monitor: a worker's parent process, which answers its system calls and digests its files.

A thread could not answer the calls, since native code may open a file while it holds the GIL, and under
Yama only an ancestor may read a process's memory. Files are digested here because a process that closes a
file loses its POSIX locks on it, which would let others write to a database that a step has open.
"""

import marshal
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from barca.planner.observed import FILE, GLOB, LARGE_FILE, TREE, Digests, Fingerprints, Item, State
from barca.tracking.kernel import syscalls
from barca.tracking.kernel.notifications import READ, Access, Listener, Shared

_MANY = 500
WORKER_VARIABLES = {
    "BASH_FUNC_exec%%": '() { unset -f exec; if [[ $2 == */default_worker.py ]]; then exec "$1" -c '
    "'import contextlib, runpy, sys\n"
    "with contextlib.suppress(ImportError): from barca.tracking.kernel.monitor import split; split()\n"
    'del sys.argv[0]; sys.path[0] = sys.argv[0].rpartition("/")[0]\n'
    'runpy.run_path(sys.argv[0], run_name="__main__")\' "${@:2}"; else exec "$@"; fi; }'
}
"""Gives a monitor to the workers that Ray starts itself, with `bash -c "exec python default_worker.py"`.

This replaces that shell's `exec`. Ray's `py_executable` would not do: only the node knows its interpreter.
"""


class Monitor:
    """The worker's connection to its monitor."""

    def __init__(self, connection: socket.socket, shared: Shared) -> None:
        self._connection, self.shared = connection, shared
        self._lock = threading.Lock()
        self._is_in_sync = True  # False once a request was cut off, and its answer may still come

    def ask(self, *request: object, descriptors: Iterable[int] = ()) -> Any:
        with self._lock:
            if not self._is_in_sync:
                raise ConnectionError("an earlier request to the monitor was interrupted")
            self._is_in_sync = False
            _send(self._connection, request, descriptors)
            (succeeded, answer), _ = _receive(self._connection)
            self._is_in_sync = True
        if not succeeded:
            raise OSError(f"the monitor failed: {answer}")
        return answer

    def listen(self, watched: list[str], unwatched: list[str]) -> None:
        """Turn the kernel watch on for the rest of this process. Raises OSError if the kernel refuses."""
        self.ask("prepare", watched, unwatched, [each for each in sys.path if type(each) is str])
        listener = syscalls.install_filter()
        try:
            self.ask("listen", descriptors=[listener])
        finally:
            os.close(listener)

    def accesses(self) -> list[Access]:
        return self.ask("accesses") if self.shared.bytes[Shared.HAS_ACCESSES] else []


current: Monitor | None = None
"""The monitor of this process, if it was started with one."""


class MonitoredFingerprints(Fingerprints):
    """Fingerprints that the monitor computes, so that this process opens no file for them."""

    def __init__(self, monitor: Monitor, root: str, environ: Mapping[str, str], digests: Digests) -> None:
        super().__init__(root, environ, digests.get)
        self._monitor = monitor
        self._setup: tuple[object, ...] | None = (root, dict(environ), digests)

    def take(self, kind: str, name: str) -> str:
        return self.examine([(kind, name)])[0][0] if kind in (FILE, GLOB, TREE) else super().take(kind, name)

    def examine(self, items: list[Item]) -> list[tuple[str, State]]:
        return self._ask("examine", items) if items else []

    def variables_in(self, names: list[str], is_program: bool) -> list[str]:
        return self._ask("variables_in", names, is_program) if names else []

    def set_up(self) -> None:
        """Send the monitor the project's root, variables and known digests, the first time it is needed."""
        if self._setup:
            self._monitor.ask("fingerprints_for", *self._setup)
            self._setup = None

    def _ask(self, method: str, *arguments: object) -> list[Any]:
        self.set_up()
        answer, learned = self._monitor.ask("fingerprints", method, arguments)
        self.learned |= learned
        return list(answer)


def split(reaps: bool = True) -> None:
    """Fork, before any thread starts. The child returns as the worker, and the parent is its monitor.

    The monitor ends when the worker does. Unless it `reaps` the worker, its own parent gets the exit status.
    """
    global current
    (ours, theirs), shared = socket.socketpair(), Shared()
    if worker := os.fork():
        try:
            ours.close()
            _serve_in_a_thread(_Service(worker, theirs, shared).serve)
            if reaps:
                os.waitpid(worker, 0)
            else:  # only for the engine's forks, on Linux
                os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
        finally:
            os._exit(0)
    os.setpgid(0, 0)  # so that a step's signal to its process group spares the monitor
    theirs.close()
    current = Monitor(ours, shared)


def _serve_in_a_thread(serve: Callable[[], None]) -> None:
    """Run `serve` in a thread. If it raises, exit, so that the worker's calls fail and do not hang."""

    def run() -> None:
        try:
            serve()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


class _Service:
    """Answers the worker's requests, each of which is a method's name and its arguments."""

    def __init__(self, worker: int, connection: socket.socket, shared: Shared) -> None:
        self._worker, self._connection, self._shared = worker, connection, shared

    def serve(self) -> None:
        with suppress(OSError, EOFError):
            while True:
                (method, *arguments), descriptors = _receive(self._connection)
                try:
                    answer = (True, getattr(self, method)(*arguments, *descriptors))
                except Exception as error:
                    answer = (False, repr(error))
                _send(self._connection, answer)
                if method == "accesses" and answer[0]:
                    self._digest_ahead(answer[1])

    def _digest_ahead(self, accesses: list[Access]) -> None:
        """Digest the files of a long list of accesses while the worker is still processing the list."""
        if len(accesses) > _MANY:
            start = os.path.join(self._fingerprints.root, "")
            for action, path, state, _, _ in accesses:
                if action == READ and state[:1].isdigit() and int(state.partition(":")[0]) < LARGE_FILE:
                    self._fingerprints.take(FILE, path.removeprefix(start))

    def prepare(self, *places: list[str]) -> None:
        self._listener = Listener(self._worker, self._shared, *places)

    def listen(self, descriptor: int) -> None:
        _serve_in_a_thread(lambda: self._listener.serve(descriptor))

    def accesses(self) -> list[Access]:
        return self._listener.take()

    def log_to(self, descriptor: int | None = None) -> None:
        self._listener.log_to(descriptor)

    def fingerprints_for(self, root: str, environ: dict[str, str], digests: Digests) -> None:
        self._fingerprints = Fingerprints(root, environ, digests.get)

    def fingerprints(self, method: str, arguments: tuple[object, ...]) -> tuple[object, Digests]:
        answer = getattr(self._fingerprints, method)(*arguments)
        learned, self._fingerprints.learned = self._fingerprints.learned, {}
        return answer, learned


def _send(connection: socket.socket, message: Any, descriptors: Iterable[int] = ()) -> None:
    data = marshal.dumps(message)
    data = len(data).to_bytes(8) + data
    sent = socket.send_fds(connection, [data], list(descriptors)) if descriptors else 0
    if sent < len(data):
        connection.sendall(data[sent:])


def _receive(connection: socket.socket) -> tuple[Any, list[int]]:
    first, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 1)
    data = bytearray(first)
    while len(data) < 8 + int.from_bytes(data[:8]):
        if not (more := connection.recv(1 << 20)):
            raise ConnectionError("the other process has ended")
        data += more
    return marshal.loads(memoryview(data)[8:]), descriptors
