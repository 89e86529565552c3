"""One Ray job and its workers: submitting tasks, and hearing back from them."""

import os
import pickle
import select
import selectors
import signal
import socket
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from msgspec import msgpack

from barca.runtime.cluster import LOGICAL_CPUS
from barca.runtime.dispatch.output import Lines, Printed
from barca.runtime.family import kill_group
from barca.runtime.messages import Report, Setup, frame
from barca.runtime.worker.channel import FINISH
from barca.runtime.worker.task import perform

_decode = msgpack.Decoder(Report).decode
_GATHER_SECONDS = 0.004
"""After hearing of cheap steps, let their reports pile up: each wake costs more than a step does."""
_EXIT_HANDLER_SECONDS = 10


class Worker:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        data, descriptors, _, _ = socket.recv_fds(connection, 8, 2)
        self.pid = int.from_bytes(data)
        self.outputs = {
            descriptor: (name, Lines())
            for descriptor, name in zip(descriptors, ("stdout", "stderr"), strict=False)
        }
        self.unread = bytearray()
        self.used = False
        for descriptor in descriptors:
            os.set_blocking(descriptor, False)

    def send(self, message: object) -> None:
        with suppress(OSError):  # its death is heard of by reading
            self.connection.sendall(frame(pickle.dumps(message, 5)))

    def interrupt(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGUSR1)

    def kill(self) -> None:
        """With the processes that its steps started."""
        kill_group(self.pid)


class Listener(Protocol):
    def reported(self, worker: Worker, report: Report) -> bool:
        """Returns whether many more reports are about to follow."""

    def printed(self, stream: str, printed: Printed) -> None: ...
    def died(self, worker: Worker) -> None: ...
    def ended(self, task: int, error: BaseException | None) -> None: ...


class Pool:
    def __init__(self, address: str) -> None:
        self.workers: list[Worker] = []
        self.listener: Listener | None = None
        self._address = address
        self._setup: Setup | None = None
        self._tasks = 0
        self._functions: dict[int, Any] = {}
        self._ended: deque[tuple[int, BaseException | None]] = deque()
        self._busy = False
        self._server = socket.create_server(address, family=socket.AF_UNIX, backlog=LOGICAL_CPUS)
        self._woken, self._wake = os.pipe()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._selector.register(self._woken, selectors.EVENT_READ)

    def prepare(self, setup: Setup) -> None:
        """Give every worker, present and to come, the run's source and environment."""
        self._setup = setup
        for worker in self.workers:
            worker.send(setup)

    def submit(self, work: object, cpus: int, shared: Sequence[Any] = ()) -> tuple[int, Any]:
        """Start a Ray task. Returns its number, and the reference to the large value it may return."""
        import ray

        if cpus not in self._functions:
            options: Any = {"num_cpus": min(cpus, LOGICAL_CPUS), "num_returns": 2, "max_retries": 0}
            self._functions[cpus] = ray.remote(**options)(perform)
        task = self._tasks = self._tasks + 1
        done, value = self._functions[cpus].remote(self._address, task, pickle.dumps(work, 5), list(shared))

        def on_end(future: Any) -> None:
            self._ended.append((task, future.exception()))
            self.wake()

        done.future().add_done_callback(on_end)
        return task, value

    def wake(self) -> None:
        """End a `poll` early. Safe in any thread or signal handler."""
        os.write(self._wake, b".")

    def wake_on(self, channel: socket.socket) -> None:
        """End a `poll` early while there is something to read on it."""
        self._selector.register(channel, selectors.EVENT_READ)

    def poll(self, timeout: float) -> None:
        """Wait for something to happen, and tell the listener all that has."""
        if self._busy and timeout:
            select.select([self._woken], [], [], _GATHER_SECONDS)
        self._busy = False
        for key, _ in self._selector.select(timeout):
            if key.fileobj is self._server:
                self._accept()
            elif key.fd == self._woken:
                os.read(self._woken, 4096)
            elif key.data in self.workers and key.fd in key.data.outputs:
                self._read_output(key.data, key.fd)
            elif key.data in self.workers:
                self.drain(key.data)
        while self._ended and self.listener:
            self.listener.ended(*self._ended.popleft())

    def hear_everyone(self) -> None:
        """Including a worker so new that its task ended before its connection was accepted."""
        while select.select([self._server], [], [], 0)[0]:
            self._accept()
        for worker in self.workers[:]:
            self.drain(worker)

    def drain(self, worker: Worker, end: bool = False) -> None:
        """Hear all that this worker has sent. With `end`, its task is over and its output is complete."""
        if worker not in self.workers:
            return
        alive, unread = True, worker.unread
        try:
            while data := worker.connection.recv(1 << 20, socket.MSG_DONTWAIT):
                unread += data
            alive = False
        except BlockingIOError:
            pass
        except OSError:
            alive = False
        for descriptor in list(worker.outputs):
            self._read_output(worker, descriptor, end or not alive)
        start = 0
        while (stop := start + 8 + int.from_bytes(unread[start : start + 8])) <= len(unread):
            if self.listener:
                self._busy = self.listener.reported(worker, _decode(unread[start + 8 : stop]))
            start = stop
        del unread[:start]
        worker.used |= start > 0
        if not alive:
            self._forget(worker)
            if self.listener:
                self.listener.died(worker)

    def discard_workers(self) -> None:
        for worker in self.workers[:]:
            worker.kill()
            self._forget(worker)

    def finish(self) -> None:
        """Let the workers that ran user code run its exit handlers. The engine ends them all afterwards."""
        used = [worker for worker in self.workers if worker.used]
        for worker in used:
            worker.send(FINISH)
        deadline = time.monotonic() + _EXIT_HANDLER_SECONDS
        while any(worker in self.workers for worker in used) and time.monotonic() < deadline:
            self._busy = False
            self.poll(0.1)

    def _accept(self) -> None:
        worker = Worker(self._server.accept()[0])
        if not worker.pid:
            return
        self.workers.append(worker)
        for descriptor in (worker.connection.fileno(), *worker.outputs):
            self._selector.register(descriptor, selectors.EVENT_READ, worker)
        if self._setup:
            worker.send(self._setup)

    def _read_output(self, worker: Worker, descriptor: int, end: bool = False) -> None:
        name, lines = worker.outputs[descriptor]
        try:
            data = os.read(descriptor, 1 << 20)
            if not data:
                self._selector.unregister(descriptor)
                os.close(descriptor)
                del worker.outputs[descriptor]
                end = True
        except BlockingIOError:
            data = b""
        for printed in lines.feed(data, end) if data or end else ():
            if self.listener:
                self.listener.printed(name, printed)

    def _forget(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self._selector.unregister(worker.connection)
        worker.connection.close()
        for descriptor in worker.outputs:
            self._selector.unregister(descriptor)
            os.close(descriptor)
        worker.outputs.clear()
