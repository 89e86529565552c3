"""The pool of workers on this machine. Each goes by its process id, and connects to a Unix socket.

Workers can be warmed before a run arrives. The Ray task that warms one then waits, and takes the run's
first work over the socket. That saves the 3 ms of starting a Ray task, about 8% of a small run.
"""

import os
import pickle
import select
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial

from barca.runtime.dispatch import events as ev
from barca.runtime.dispatch.output import Lines
from barca.runtime.dispatch.pool import Poller, RayTask, Redact, Submitter, take_reports
from barca.runtime.messages import FINISH, Began, Setup, Waiting, Warm, frame
from barca.runtime.ray_compat import LOGICAL_CPUS
from barca.settings.config import Settings
from barca.system import limits, log
from barca.system.process_tree import kill_group

_MAX_SERVERS = 8
_START_SECONDS = 10


class _Worker:
    def __init__(self, connection: socket.socket, pid: int, descriptors: Sequence[int]) -> None:
        self.connection, self.pid = connection, pid
        self.outputs = dict(zip(descriptors, (Lines("stdout"), Lines("stderr")), strict=False))
        self.unread = bytearray()
        self.task = 0  # the last that it began
        self.used = False  # whether it has run user code


class LocalPool:
    """A `Pool`. The dispatcher accounts for GPUs and named resources, so Ray is asked only for CPUs."""

    def __init__(self, server: socket.socket, exit_status: Callable[[int], int | None]) -> None:
        """`exit_status` asks the engine, which is the workers' parent, how one of them ended."""
        self.events: deque[ev.Event] = deque()
        self.poller = Poller()
        self.warming: set[int] = set()  # the tasks that are still warming their workers
        self.has_late_workers = False  # `warm` gave up waiting for some, which may yet arrive
        self._server, self._address, self._exit_status = server, server.getsockname(), exit_status
        self._submitter = Submitter(self.poller)
        self._workers: dict[int, _Worker] = {}
        self._tasks: dict[int, RayTask] = {}  # until their end is reported
        self._waiting: dict[int, int] = {}  # warm workers, by the task that waits in each
        self._finishing: set[int] = set()
        self._setup: Setup | None = None
        self._redact: Redact = str
        self._totals: dict[str, float] = {"memory": limits.memory()}
        self.poller.watch(server, self._accept)

    def warm(self, warm: Warm, count: int) -> None:
        """Start `count` workers, and have them import the packages that a run is expected to use."""
        for number in range(-count, 0):  # the dispatcher's numbers are positive
            self._tasks[number] = self._submitter.submit(self._address, number, warm, [], 1)
            self.warming.add(number)
        deadline = time.monotonic() + _START_SECONDS
        while len(self._workers) < len(self.warming) and time.monotonic() < deadline:
            self.poll(0.1)
        if len(self._workers) < len(self.warming):
            self.warming.clear()
            self.has_late_workers = True
        for worker in self._workers:  # each has waited, so that no two tasks shared a worker
            self.send(worker, "go")

    def discard_workers(self) -> None:
        self.warming.clear()
        for worker in list(self._workers.values()):
            self.kill(worker.pid)
            self._forget(worker)

    def start(self, setup: Setup, settings: Settings, redact: Redact) -> ev.Limits:
        self._setup, self._redact = setup, redact
        log.debug("%d prewarmed workers are ready", len(self._workers))
        self.events.clear()  # what a package printed as it was imported belongs to no run
        for worker in self._workers:
            self.send(worker, setup)
        return ev.Limits(settings.pool_size, settings.capacity, self._totals, max_servers=_MAX_SERVERS)

    def poll(self, timeout: float, busy: bool = False) -> None:
        self.poller.wait(timeout, busy)
        while self._submitter.ended:
            self._task_ended(self._submitter.ended.popleft())

    def submit(self, start: ev.Start) -> None:
        # An idle worker goes first, since it has imported the project.
        if self._waiting and len(self._workers) <= len(self._tasks):
            number, worker = self._waiting.popitem()
            if start.weight == 1 and not start.shared:
                task = self._tasks[start.task] = self._tasks.pop(number)
                task.number = start.task
                self.send(worker, (start.task, start.chunk))
                return
            self.send(worker, None)
            futures.wait([self._tasks[number].done.future()])  # or Ray would start another worker
        cpus = min(start.weight, LOGICAL_CPUS)
        task = self._submitter.submit(self._address, start.task, start.chunk, start.shared, cpus)
        self._tasks[start.task] = task

    def withdraw(self, task: int) -> None:
        """Do nothing, since a local task begins at once and is interrupted then."""

    def send(self, worker: int, message: object) -> None:
        if worker in self._workers:
            with suppress(OSError):  # reading will show that it has died
                self._workers[worker].connection.sendall(frame(pickle.dumps(message, 5)))

    def interrupt(self, worker: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGUSR1)

    def kill(self, worker: int) -> None:
        kill_group(worker, unhurried=worker in self._finishing)

    def sync(self, worker: int, until: float) -> None:
        if worker in self._workers:
            self._read(self._workers[worker])
        self.events.append(ev.Synced(worker, until, at=time.monotonic()))

    def exit_status(self, worker: int) -> int | None:
        return self._exit_status(worker)

    def finish(self) -> None:
        self._finishing = {pid for pid, worker in self._workers.items() if worker.used}
        for worker in self._finishing:
            self.send(worker, FINISH)

    def is_finishing(self) -> bool:
        return not self._finishing.isdisjoint(self._workers)

    def _task_ended(self, task: RayTask) -> None:
        """Report a task's end, after all that its worker sent and printed."""
        if task.number > 0:
            if not any(worker.task == task.number for worker in self._workers.values()):
                # Its worker may be so new that its connection has not been accepted yet.
                while select.select([self._server], [], [], 0)[0]:
                    self._accept()
                for worker in list(self._workers.values()):
                    self._read(worker)
            for worker in [each for each in self._workers.values() if each.task == task.number]:
                self._read(worker, ended=task.number)
            # An error that Ray passes on from a live worker has a `cause`.
            cause = ev.Cause.RAISED if hasattr(task.error, "cause") else ev.Cause.CRASHED
            error = (cause, str(task.error)) if task.error else ()
            self.events.append(ev.TaskEnded(task.number, *error, at=time.monotonic()))
        del self._tasks[task.number]
        self._waiting.pop(task.number, None)
        self.warming.discard(task.number)

    def _accept(self) -> None:
        connection = self._server.accept()[0]
        pid, descriptors, _, _ = socket.recv_fds(connection, 8, 2)
        worker = _Worker(connection, int.from_bytes(pid), descriptors)
        if not worker.pid:
            return
        log.debug("worker %d connected", worker.pid)
        self._workers[worker.pid] = worker
        self.poller.watch(connection, partial(self._read, worker))
        for descriptor in worker.outputs:
            os.set_blocking(descriptor, False)
            self.poller.watch(descriptor, partial(self._read_output, worker, descriptor))
        if self._setup:
            self.send(worker.pid, self._setup)

    def _read(self, worker: _Worker, ended: int = 0) -> None:
        """Read all that a worker has sent. If its task has `ended`, a line needs no newline to be whole."""
        alive = False
        try:
            while data := worker.connection.recv(1 << 20, socket.MSG_DONTWAIT):
                worker.unread += data
        except OSError as error:
            alive = isinstance(error, BlockingIOError)
        for descriptor in list(worker.outputs):
            self._read_output(worker, descriptor, bool(ended) or not alive)
        now, pid = time.monotonic(), worker.pid
        for report in take_reports(worker.unread):
            if type(report) is Waiting:
                self._waiting[report.task] = pid
                self.warming.discard(report.task)
                continue
            worker.used = True
            if type(report) is Began:
                worker.task, task = report.task, self._tasks.get(report.task)
                self.events.append(ev.TaskBegan(pid, report.task, task and task.value, at=now))
            else:
                self.events.append(ev.Reported(pid, report, at=now))
        if not alive:
            self._forget(worker)
            self.events.append(ev.WorkerDied(pid, at=now))

    def _read_output(self, worker: _Worker, descriptor: int, end: bool = False) -> None:
        lines = worker.outputs[descriptor]
        try:
            data = os.read(descriptor, 1 << 20)
            if not data:
                self._close_output(worker, descriptor)
                end = True
        except BlockingIOError:
            data = b""
        if data or end:
            self.events += lines.feed(data, end, self._redact)

    def _close_output(self, worker: _Worker, descriptor: int) -> None:
        self.poller.unwatch(descriptor)
        os.close(descriptor)
        del worker.outputs[descriptor]

    def _forget(self, worker: _Worker) -> None:
        del self._workers[worker.pid]
        self._waiting = {task: pid for task, pid in self._waiting.items() if pid != worker.pid}
        self.poller.unwatch(worker.connection)
        worker.connection.close()
        for descriptor in list(worker.outputs):
            self._close_output(worker, descriptor)
