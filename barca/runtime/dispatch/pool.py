"""One Ray job and its workers: submitting tasks, and hearing back from them."""

import os
import pickle
import select
import selectors
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any, Protocol

from msgspec import msgpack

from barca.planner.nodes import Needs
from barca.runtime.dispatch.output import Lines, Printed
from barca.runtime.messages import Logged, Report, Setup, Waiting, frame
from barca.runtime.ray_compat import LOGICAL_CPUS
from barca.runtime.worker.channel import FINISH
from barca.runtime.worker.task import perform
from barca.system import log
from barca.system.process_tree import kill_group

Shape = tuple[int, Needs, str]
"""What a task asks of Ray: CPUs, other resources, and the node that it would best run on."""
_decode = msgpack.Decoder(Report).decode
_GATHER_SECONDS = 0.004
"""After hearing of cheap steps, let their reports pile up: each wake costs more than a step does."""
EXIT_HANDLER_SECONDS = 10


class Lost(Exception):
    """A task ended through no fault of its steps: its node went, or it could not be placed."""


class Worker:
    def __init__(self, connection: socket.socket, pid: int, descriptors: Sequence[int]) -> None:
        self.connection, self.pid = connection, pid
        self.outputs = {
            descriptor: (name, Lines())
            for descriptor, name in zip(descriptors, ("stdout", "stderr"), strict=False)
        }
        self.unread = bytearray()
        self.used = self.is_finishing = False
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
        kill_group(self.pid, unhurried=self.is_finishing)


class Listener(Protocol):
    def reported(self, worker: Worker, report: Report) -> bool:
        """Returns whether many more reports are about to follow."""

    def printed(self, stream: str, printed: Printed) -> None: ...
    def died(self, worker: Worker) -> None: ...
    def ended(self, task: int, error: BaseException | None) -> None: ...


class Pool:
    distant = False  # whether a worker can vanish with its machine

    def __init__(self, server: socket.socket) -> None:
        self.workers: list[Worker] = []
        self.listener: Listener | None = None
        self.redact: Callable[[str], str] = str  # takes the secrets out of what workers print
        self._address = server.getsockname()
        self._setup: Setup | None = None
        self._tasks = 0
        self._functions: dict[Shape, Any] = {}
        self._ended: deque[tuple[int, BaseException | None]] = deque()
        self._going: dict[int, tuple[Any, Any]] = {}  # each task's two references, until its end is told
        self._waiting: dict[int, Worker] = {}  # by the task that warmed it
        self._busy = False
        self.nested_reads: dict[int, set[str]] = {}  # by node, what its steps' own Ray tasks have read
        self._server = server
        self._woken, self._wake = os.pipe()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._selector.register(self._woken, selectors.EVENT_READ)

    def prepare(self, setup: Setup) -> None:
        """Give every worker, present and to come, the run's source and environment."""
        self._setup = setup
        for worker in self.workers:
            worker.send(setup)

    def submit(
        self,
        work: object,
        cpus: int,
        shared: Sequence[Any] = (),
        needs: Needs = (),
        near: Worker | None = None,
    ) -> tuple[int, Any]:
        """Start a Ray task. Returns its number, and the reference to the large value it may return."""
        # An idle worker goes first, since it has imported the project.
        if self._waiting and len(self.workers) <= len(self._going):
            task, worker = self._waiting.popitem()
            done, value = self._going[task]
            if cpus == 1 and not shared:
                worker.send(work)
                return task, value
            worker.send(None)
            futures.wait([done.future()])  # or Ray would start another worker
        task, done, value = self._start(work, list(shared), (min(cpus, LOGICAL_CPUS), (), ""))
        self._going[task] = done, value
        return task, value

    def withdraw(self, task: int) -> bool:
        """Give up a task that has not begun, if it may have long to wait. Its end is then not told."""
        return False

    def has_heard(self, worker: Worker, moment: float) -> bool:
        """Whether the listener has been told all that the worker sent before this moment, which is past."""
        self.drain(worker)
        return True

    def _start(self, work: object, shared: list[Any], shape: Shape) -> tuple[int, Any, Any]:
        if shape not in self._functions:
            self._functions[shape] = _remote_function(*shape)
        task = self._tasks = self._tasks + 1
        done, value = self._functions[shape].remote(self._address, task, pickle.dumps(work, 5), shared)

        log.debug("submitted Ray task %d, asking for %d CPUs", task, shape[0])

        def on_end(future: Any) -> None:
            self._ended.append((task, future.exception()))
            self.wake()

        done.future().add_done_callback(on_end)
        return task, done, value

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
            elif callable(key.data):
                key.data()
        self._tell_ended()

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
        self._tell_reports(worker)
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
            worker.is_finishing = True
            worker.send(FINISH)
        deadline = time.monotonic() + EXIT_HANDLER_SECONDS
        while any(worker in self.workers for worker in used) and time.monotonic() < deadline:
            self._busy = False
            self.poll(0.1)

    def _tell_reports(self, worker: Worker) -> None:
        start, unread = 0, worker.unread
        while (stop := start + 8 + int.from_bytes(unread[start : start + 8])) <= len(unread):
            report = _decode(unread[start + 8 : stop])
            start = stop
            if type(report) is Logged:
                log.relay("worker", report.pid, report.created, report.message)
                continue
            if type(report) is Waiting:
                self._waiting[report.task] = worker
            else:
                worker.used = True
            self._reported(worker, report)
        del unread[:start]

    def _reported(self, worker: Worker, report: Report) -> None:
        if self.listener:
            self._busy = self.listener.reported(worker, report)

    def _tell_ended(self) -> None:
        while self._ended and self.listener:
            task, error = self._ended.popleft()
            del self._going[task]
            self._waiting.pop(task, None)
            self.listener.ended(task, error)

    def _tell_printed(self, stream: str, lines: Lines, data: bytes, end: bool) -> None:
        for printed in lines.feed(data, end, self.redact):
            if self.listener:
                self.listener.printed(stream, printed)

    def _accept(self) -> None:
        connection = self._server.accept()[0]
        pid, descriptors, _, _ = socket.recv_fds(connection, 8, 2)
        worker = Worker(connection, int.from_bytes(pid), descriptors)
        if not worker.pid:
            return
        log.debug("worker %d connected", worker.pid)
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
        if data or end:
            self._tell_printed(name, lines, data, end)

    def _forget(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self._waiting = {task: each for task, each in self._waiting.items() if each is not worker}
        self._selector.unregister(worker.connection)
        worker.connection.close()
        for descriptor in worker.outputs:
            self._selector.unregister(descriptor)
            os.close(descriptor)
        worker.outputs.clear()


def _remote_function(cpus: int, needs: Needs, node: str) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    options: Any = {"num_cpus": cpus, "num_returns": 2, "max_retries": 0}
    if own := dict(needs):
        options |= {"num_gpus": own.pop("GPU", 0), "memory": own.pop("memory", None), "resources": own}
    if node:
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=True)
    return ray.remote(**options)(perform)
