"""The pool of workers on the nodes of a cluster, each of which is reached over TCP through its relay.

A worker's reports and Ray's notice that its task has ended travel separately. The end is passed on only
once both have arrived, or the worker is gone. Ray's error then says whether the step or the node failed.
"""

import hmac
import pickle
import socket
import struct
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from barca.errors import InfraError
from barca.planner.nodes import Needs
from barca.runtime.cluster import relay
from barca.runtime.cluster.head.artifact_transfer import Incoming, InputBlob, Outgoing
from barca.runtime.cluster.head.bootstrap import BootstrapBuilder, pickle_reference
from barca.runtime.cluster.head.nodes import Nodes, join, listen_for_workers
from barca.runtime.cluster.protocol import WorkerBootstrap
from barca.runtime.cluster.relay import framed, take_frames
from barca.runtime.cluster.tls import TlsSocket, ray_context
from barca.runtime.dispatch import events as ev
from barca.runtime.dispatch.output import Lines
from barca.runtime.dispatch.pool import Poller, RayTask, Redact, Submitter, take_reports
from barca.runtime.events import Observer
from barca.runtime.messages import (
    FINISH,
    Began,
    Ended,
    FanOut,
    Piece,
    PieceRequest,
    Ready,
    Report,
    Result,
    Setup,
    frame,
)
from barca.runtime.project import Project
from barca.settings.config import Settings
from barca.system import log

_NODE_ID_LENGTH = 56
_SEND_SECONDS = 30
_READS_PER_TURN = 16
"""A limit, so that a large incoming result does not hold up the other workers."""
_REFRESH_SECONDS = 0.5
_HANDSHAKE_SECONDS = 10
_LAST_REPORTS_SECONDS = 5
_NODE_LEFT = "its node left the cluster"
_LOST_WITH_NODE = ("NodeDiedError", "LocalRayletDiedError")


class Handshake:
    """A connection that has yet to give the password. Nothing else that it sends is read."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.since, self._received = connection, time.monotonic(), b""

    def node(self, bootstrap: WorkerBootstrap) -> str | None:
        """Return its node's id once the password is right, "" while it is incomplete, and None if it is
        wrong.
        """
        length = len(bootstrap.password)
        try:
            data = self.connection.recv(length + _NODE_ID_LENGTH - len(self._received), socket.MSG_DONTWAIT)
            self._received += data
            if len(self._received) < length + _NODE_ID_LENGTH:
                return "" if data else None
            if not hmac.compare_digest(self._received[:length], bootstrap.password):
                return None
            self.connection.sendall(bootstrap.run_password)
        except BlockingIOError:
            return ""
        except OSError:
            return None
        return self._received[length:].decode()


class RelayedWorker:
    """A worker on a node, as the run sees it: one TCP connection to the worker's relay."""

    def __init__(self, number: int, connection: socket.socket, node: str, incoming: Incoming) -> None:
        self.number, self.connection, self.node, self.incoming = number, connection, node, incoming
        self.streams = {relay.STDOUT: Lines("stdout"), relay.STDERR: Lines("stderr")}
        self.unread = bytearray()
        self.task = 0  # the last that it began
        self.used = self.ended = self.killed = False
        self.syncs: deque[float] = deque()  # the times of the requests that its relay has yet to answer
        self._frames = bytearray()
        relay.keep_alive(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_SECONDS, 0))

    def send(self, message: object) -> None:
        self._send_frame(relay.DATA, frame(pickle.dumps(message, 5)))

    def interrupt(self) -> None:
        self._send_frame(relay.INTERRUPT)

    def kill(self) -> None:
        self.killed = True
        self._send_frame(relay.KILL)

    def sync(self, until: float) -> None:
        self.syncs.append(until)
        self._send_frame(relay.SYNC)

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Return the frames that have arrived. Afterwards, `ended` says whether the connection has closed."""
        frames = self._frames
        try:
            for _ in range(_READS_PER_TURN):
                data = self.connection.recv(1 << 20, socket.MSG_DONTWAIT)
                frames += data
                if not data:
                    self.ended = True
                    break
        except BlockingIOError:
            pass
        except OSError:
            self.ended = True
        return take_frames(frames)

    def _send_frame(self, kind: int, data: bytes = b"") -> None:
        try:
            self.connection.sendall(framed(kind, data))
        except OSError:  # a part of a frame may have gone, so nothing more can be sent
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_WR)


class _Task:
    def __init__(
        self, ray_task: RayTask, start: ev.Start, cpus: int, needs: Needs, inputs: list[InputBlob]
    ) -> None:
        self.ray_task, self.weight, self.needs, self.cpus = ray_task, start.weight, needs, cpus
        self.step = start.node_state.node.function
        self.inputs = inputs  # kept in the object store while it runs
        self.worker: RelayedWorker | None = None
        self.reported = False  # whether its worker's last report has arrived
        self.ended_at = 0.0  # when Ray said that it had ended


class ClusterPool:
    """A `Pool`. Creating it joins the cluster."""

    def __init__(self, project: Project, observer: Observer) -> None:
        settings = project.settings
        assert settings.cluster
        self._project, self._observer = project, observer
        self._bootstrap_builder = BootstrapBuilder(project)
        self._tls = ray_context(settings.environ, server=True)
        gcs, self._host = join(settings.cluster, settings.environ)
        self.events: deque[ev.Event] = deque()
        self.poller = Poller()
        # Only the address that the cluster itself has for this node, which is loopback if the cluster is.
        self._server = listen_for_workers(self._host, settings.cluster.ports)
        self._submitter = Submitter(self.poller)
        self._nodes = Nodes(gcs, settings)
        self._limits, self._known_nodes = self._nodes.limits, set(self._nodes.alive)
        self._outgoing = Outgoing(project)
        self._tasks: dict[int, _Task] = {}
        self._closing: set[int] = set()  # tasks that Ray says have ended
        self._handshakes: list[Handshake] = []
        self._workers: dict[int, RelayedWorker] = {}
        self._node_of: dict[int, str] = {}  # of every worker that there has been
        self._finishing: set[int] = set()
        self._announced: set[Needs] = set()
        self._next_refresh = 0.0
        self.poller.watch(self._server, self._accept)

    def start(self, setup: Setup, settings: Settings, redact: Redact) -> ev.Limits:
        port = self._server.getsockname()[1]
        self._bootstrap, self._address = self._bootstrap_builder.build(
            setup, self._host, port, bool(self._tls)
        )
        self._redact = redact
        return self._limits

    def poll(self, timeout: float, busy: bool = False) -> None:
        # This may fail the run, so it waits until the dispatcher has seen every event and started all it can.
        if not self.events and time.monotonic() >= self._next_refresh:
            self._refresh()
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
        self.poller.wait(0 if self.events else min(timeout, _REFRESH_SECONDS), busy)
        self._report_ended()

    def submit(self, start: ev.Start) -> None:
        shared = list(start.shared)
        inputs = self._outgoing.load(start.chunk, shared)
        node = near if (near := self._node_of.get(start.near, "")) in self._nodes.alive else ""
        # A result is written on the node that holds it, even if that node has GPUs.
        needs = start.needs if node else self._nodes.with_cpu_resource(start.needs)
        cpus = self._nodes.cpus_for(start.weight, needs) or start.weight
        task = self._submitter.submit(self._address, start.task, start.chunk, shared, cpus, needs, node)
        self._tasks[start.task] = _Task(task, start, cpus, needs, inputs)

    def withdraw(self, task: int, why: str = "it was withdrawn") -> None:
        import ray

        if withdrawn := self._tasks.pop(task, None):
            ray.cancel(withdrawn.ray_task.done)
            self.events.append(ev.TaskEnded(task, ev.Cause.LOST, why, at=time.monotonic()))

    def send(self, worker: int, message: object) -> None:
        if worker in self._workers:
            self._workers[worker].send(message)

    def interrupt(self, worker: int) -> None:
        if worker in self._workers:
            self._workers[worker].interrupt()

    def kill(self, worker: int) -> None:
        if worker in self._workers:
            self._workers[worker].kill()

    def sync(self, worker: int, until: float) -> None:
        if worker in self._workers:
            self._workers[worker].sync(until)

    def exit_status(self, worker: int) -> int | None:
        """Return None, since Ray does not say how a worker ended."""
        return None

    def finish(self) -> None:
        self._finishing = {number for number, worker in self._workers.items() if worker.used}
        for worker in self._finishing:
            self.send(worker, FINISH)

    def is_finishing(self) -> bool:
        return not self._finishing.isdisjoint(self._workers)

    def _read(self, worker: RelayedWorker) -> None:
        for kind, data in worker.frames():
            if kind == relay.DATA:
                worker.unread += data
                for report in take_reports(worker.unread):
                    self._reported(worker, report)
            elif kind == relay.SYNCED:
                self.events.append(ev.Synced(worker.number, worker.syncs.popleft(), at=time.monotonic()))
            else:
                self.events += worker.streams[kind].feed(data, False, self._redact)
        if worker.ended:
            self._forget(worker)

    def _reported(self, worker: RelayedWorker, report: Report) -> None:
        task = self._tasks.get(report.task if isinstance(report, Began | Ended) else worker.task)
        worker.used = True
        if worker.killed and isinstance(report, Began):
            worker.task = 0  # the kill was on its way, and this task will end as one that never began
        elif worker.killed and not worker.task:
            pass
        elif isinstance(report, Began):
            worker.task, value = report.task, task and task.ray_task.value
            if task:
                task.worker = worker
            self.events.append(ev.TaskBegan(worker.number, report.task, value, at=time.monotonic()))
        elif isinstance(report, Piece):
            worker.incoming.take(report)
        elif isinstance(report, PieceRequest):
            worker.send(self._outgoing.piece(report))
        elif isinstance(report, Ready):
            if task:  # otherwise it was withdrawn, and its worker is about to be killed
                worker.send(None)
        elif isinstance(report, Ended):
            self._end_output(worker)
            if task:
                task.reported = True
        else:
            if isinstance(report, Result):
                worker.incoming.adopt(report)
            elif isinstance(report, FanOut):
                worker.send(task and pickle_reference(task.ray_task.done))
            self.events.append(ev.Reported(worker.number, report, at=time.monotonic()))

    def _report_ended(self) -> None:
        while self._submitter.ended:
            if task := self._tasks.get(number := self._submitter.ended.popleft().number):
                task.ended_at = time.monotonic()
                self._closing.add(number)
        for number in list(self._closing):
            task = self._tasks.get(number)
            if task and self._awaits_reports(task):
                continue
            self._closing.remove(number)
            if task:
                del self._tasks[number]
                self.events.append(ev.TaskEnded(number, *self._error_of(task), at=time.monotonic()))

    def _awaits_reports(self, task: _Task) -> bool:
        """The reports of a task that succeeded are worth any wait, as long as its node is alive."""
        if task.reported or (task.worker and task.worker.number not in self._workers):
            return False
        waited, error = time.monotonic() - task.ended_at, task.ray_task.error
        if task.worker:
            return not error or waited <= _LAST_REPORTS_SECONDS
        return waited <= (_REFRESH_SECONDS if error else _LAST_REPORTS_SECONDS)

    def _error_of(self, task: _Task) -> tuple[ev.Cause | None, str]:
        error, worker = task.ray_task.error, task.worker
        if not error:
            return (None, "") if task.reported else (ev.Cause.LOST, "the connection to its node broke")
        if cause := getattr(error, "cause", None):
            if not worker:
                raise _cannot_join(cause)
            return ev.Cause.RAISED, str(error)
        self._nodes.refresh()
        if type(error).__name__ in _LOST_WITH_NODE or (worker and worker.node not in self._nodes.alive):
            return ev.Cause.LOST, _NODE_LEFT
        if type(error).__name__ == "OutOfMemoryError":
            return ev.Cause.CRASHED, "Ray killed it, since its node ran out of memory. memory= reserves some"
        return ev.Cause.CRASHED, "it crashed, exited or was killed" if worker else str(error)

    def _refresh(self) -> None:
        """Act on nodes that have come or gone, and on tasks and connections that have waited too long."""
        nodes = self._nodes
        nodes.refresh()
        if nodes.limits != self._limits:
            self._limits = nodes.limits
            self.events.append(ev.LimitsChanged(nodes.limits, at=time.monotonic()))
        if self._known_nodes - nodes.alive.keys():
            self._give_up_on_lost_nodes()
        self._known_nodes = set(nodes.alive)
        for handshake in [
            each for each in self._handshakes if time.monotonic() > each.since + _HANDSHAKE_SECONDS
        ]:
            self._read_handshake(handshake, last_chance=True)
        waiting = {n: task for n, task in self._tasks.items() if not (task.worker or task.ended_at)}
        sizes = {shape: nodes.cpus_for(*shape) for shape in {(t.weight, t.needs) for t in waiting.values()}}
        stuck = [task for task in waiting.values() if not sizes[task.weight, task.needs]]
        for number, task in waiting.items():
            if 0 < sizes[task.weight, task.needs] < task.cpus:
                self.withdraw(number, "no node has as many CPUs as it asked for")
        nodes.ask_for_smaller({t.needs for t in stuck} - {t.needs for t in stuck if t.cpus == 1})
        for needs, step in {task.needs: task.step for task in stuck}.items():
            if needs not in self._announced:
                self._announced.add(needs)
                self._observer.note(f"'{step}' is waiting for {nodes.describe(needs)}")
            if (refusal := nodes.refusal(step, needs)) and len(stuck) == len(self._tasks):
                raise refusal  # only now that everything else has been done

    def _give_up_on_lost_nodes(self) -> None:
        """End the tasks of nodes that have left, which Ray takes minutes to do for a silent node.

        A task that has not begun may have been on its way there, so those are submitted again too.
        """
        alive = self._nodes.alive
        log.debug("%d nodes have left the cluster", len(self._known_nodes - alive.keys()))
        for worker in [each for each in self._workers.values() if each.node not in alive]:
            self._read(worker)
            if not worker.ended:
                self._forget(worker)
        for number, task in list(self._tasks.items()):
            if not (task.worker and task.worker.node in alive):
                self.withdraw(number, _NODE_LEFT)

    def _accept(self) -> None:
        connection = self._server.accept()[0]
        handshake = Handshake(TlsSocket(connection, self._tls) if self._tls else connection)
        self._handshakes.append(handshake)
        self.poller.watch(handshake.connection, partial(self._read_handshake, handshake))

    def _read_handshake(self, handshake: Handshake, last_chance: bool = False) -> None:
        node = handshake.node(self._bootstrap)
        if node == "" and not last_chance:
            return
        self._handshakes.remove(handshake)
        self.poller.unwatch(handshake.connection)
        if not node:
            handshake.connection.close()
            return
        number = len(self._node_of) + 1
        log.debug("worker %d connected from node %s", number, node)
        worker = RelayedWorker(number, handshake.connection, node, Incoming(self._project))
        self._workers[number], self._node_of[number] = worker, node
        self._known_nodes.add(node)
        self.poller.watch(worker.connection, partial(self._read, worker))

    def _end_output(self, worker: RelayedWorker) -> None:
        for lines in worker.streams.values():
            self.events += lines.feed(b"", True, self._redact)

    def _forget(self, worker: RelayedWorker) -> None:
        self._end_output(worker)
        worker.incoming.abandon()
        del self._workers[worker.number]
        self.poller.unwatch(worker.connection)
        worker.connection.close()


def _cannot_join(cause: BaseException) -> InfraError:
    if isinstance(cause, InfraError):
        return InfraError(cause.message, cause.remediation)
    last_line = f"{type(cause).__name__}: {cause}".strip().splitlines()[-1]
    return InfraError(
        f"a node of the cluster cannot run Barca's worker: {last_line}",
        "Install the same Barca on every node, as by using one image for all.",
    )
