"""The process that connects a worker on a node to the run, and the frames that it exchanges with the run.

It holds the reading ends of the worker's socket, stdout and stderr, as a local run does. So a step's last
output survives its crash, and a step that never releases the GIL can still be stopped. It runs as a script,
and starts without importing Barca unless the connection uses TLS.
"""

import hmac
import marshal
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress

_HEADER = 5
_CONNECT_SECONDS = 60
DATA, STDOUT, STDERR, SYNCED = b"d12h"
"""Frames to the run. `SYNCED` answers `SYNC`: all that the worker had sent by then has been passed on."""
INTERRUPT, KILL, SYNC = b"ik?"
"""Frames from the run, besides `DATA`."""


def framed(kind: int, data: bytes = b"") -> bytes:
    return bytes([kind]) + len(data).to_bytes(4) + data


def take_frames(unread: bytearray) -> Iterator[tuple[int, bytes]]:
    """Remove the whole frames from a buffer, and yield the kind and the data of each."""
    while (stop := _HEADER + int.from_bytes(unread[1:_HEADER])) <= len(unread):
        kind, data = unread[0], bytes(unread[_HEADER:stop])
        del unread[:stop]
        yield kind, data


def connect(host: str, port: int, greeting: bytes, answer: bytes, tls: bool) -> socket.socket:
    """Connect to the run, send it the greeting, and check its answer."""
    run = socket.create_connection((host, port), _CONNECT_SECONDS)
    keep_alive(run)
    if tls:
        from barca.runtime.cluster.tls import TlsSocket, ray_context

        if not (context := ray_context(os.environ, server=False)):
            raise ConnectionError("the run uses TLS, and RAY_USE_TLS is not set on the node")
        run = TlsSocket(run, context, host)
    run.sendall(greeting)
    received = b""
    while len(received) < len(answer) and (data := run.recv(len(answer) - len(received))):
        received += data
    if not hmac.compare_digest(received, answer):
        raise ConnectionError("the answer did not come from the run")
    run.settimeout(None)
    return run


def keep_alive(connection: socket.socket) -> None:
    """Turn on TCP keepalive, since a machine that vanishes closes no connection."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Relay:
    def __init__(self, run: socket.socket, pid: int, worker: int, stdout: int, stderr: int) -> None:
        self._pid, self._run, self._worker = pid, run, socket.socket(fileno=worker)
        self._pipes = {stdout: STDOUT, stderr: STDERR}
        self._asked, self._ask = os.pipe()
        for descriptor in (stdout, stderr, self._asked):
            os.set_blocking(descriptor, False)

    def serve(self) -> None:
        """Relay in both directions, until the worker and all that it started have been killed."""
        reader = threading.Thread(target=self._read_from_run, daemon=True)
        reader.start()
        with suppress(OSError):
            while self._pass_on():
                pass
            self._run.shutdown(socket.SHUT_WR)
        reader.join()

    def _pass_on(self) -> bool:
        """Send the run what the worker has written, and return whether the worker is still alive.

        Output goes ahead of the reports that were read before it, so a job's lines precede its result.
        """
        ready = select.select([self._worker.fileno(), self._asked, *self._pipes], [], [], 1)[0]
        asked, reports, alive = _read(self._asked) or b"", list[bytes](), bool(ready) or self._signal(0)
        with suppress(BlockingIOError):
            while len(reports) < 16 and (data := self._receive()):
                reports.append(framed(DATA, data))
            alive &= bool(data)
        output = []
        for pipe, kind in list(self._pipes.items()):
            if lines := _read(pipe):
                output.append(framed(kind, lines))
            elif lines is not None:
                del self._pipes[pipe]
        if len(reports) == 16:  # there is more, so the answer has to wait
            os.write(self._ask, asked)
            asked = b""
        self._run.sendall(b"".join([*output, *reports, framed(SYNCED) * len(asked)]))
        return alive

    def _receive(self) -> bytes:
        try:
            return self._worker.recv(1 << 20, socket.MSG_DONTWAIT)
        except ConnectionError:
            return b""

    def _read_from_run(self) -> None:
        with suppress(OSError):
            for kind, data in self._frames():
                if kind == KILL:
                    break
                if kind == INTERRUPT:
                    self._signal(signal.SIGUSR1)
                elif kind == SYNC:
                    os.write(self._ask, b".")
                else:
                    self._worker.sendall(data)
        from barca.system.process_tree import kill_tree

        kill_tree(self._pid)

    def _frames(self) -> Iterator[tuple[int, bytes]]:
        unread = bytearray()
        while data := self._run.recv(1 << 20):
            unread += data
            yield from take_frames(unread)

    def _signal(self, number: int) -> bool:
        try:
            os.kill(self._pid, number)
        except ProcessLookupError:
            return False
        return True


def _read(descriptor: int) -> bytes | None:
    try:
        return os.read(descriptor, 1 << 20)
    except BlockingIOError:
        return None


def main() -> None:
    """Connect with the arguments on stdin, or print why that failed.

    Then serve from a detached process, since a step may wait for the worker's children, which die with it.
    """
    folder, lock, *numbers = sys.argv[1:]
    try:
        run = connect(*marshal.load(sys.stdin.buffer))
    except OSError as error:
        print(error)
        sys.exit(1)
    if os.fork():
        os._exit(0)
    os.dup2(2, 1)  # the worker reads stdout to its end
    os.chdir("/")
    Relay(run, *map(int, numbers)).serve()
    from barca.runtime.cluster.node.folders import remove_unused

    os.close(int(lock))
    remove_unused(folder)


if __name__ == "__main__":
    main()
