"""A pool whose workers are on the nodes of a cluster.

Reports and Ray's word that a task has ended travel by different ways. The listener is told of the end
only once both are in, or the worker is gone. Ray's error then says whether the step or the node failed.
"""

import selectors
import time
from collections.abc import Sequence
from typing import Any

from barca.errors import InfraError
from barca.planner.nodes import Needs
from barca.runtime.cluster import relay
from barca.runtime.cluster.head.artifact_transfer import Incoming, Outgoing, Posted
from barca.runtime.cluster.head.bootstrap import Invitations, portable
from barca.runtime.cluster.head.connection import Caller, RelayedWorker
from barca.runtime.cluster.head.joining import join, listen_on
from barca.runtime.cluster.head.sizing import Nodes, wanted
from barca.runtime.dispatch.pool import Lost, Pool, Worker
from barca.runtime.events import Observer
from barca.runtime.messages import Began, Chunk, Ended, FanOut, Piece, Ready, Report, Result, Setup
from barca.runtime.project import Project

_SURVEY_SECONDS = 0.5
_PASSWORD_SECONDS = 10
_LAST_WORDS_SECONDS = 5
_NODE_LEFT = "its node left the cluster"
_LOST_WITH_NODE = ("NodeDiedError", "LocalRayletDiedError")


class _Task:
    def __init__(self, step: str, weight: int, cpus: int, needs: Needs, held: list[Posted]) -> None:
        self.step, self.weight, self.cpus, self.needs, self.held = step, weight, cpus, needs, held
        self.done: Any = None
        self.worker: RelayedWorker | None = None
        self.reported = False  # to its end
        self.ended_at = 0.0  # by Ray's account
        self.error: BaseException | None = None


class ClusterPool(Pool):
    distant = True

    def __init__(self, project: Project, observer: Observer) -> None:
        settings = project.settings
        assert settings.cluster
        self._project, self._observer = project, observer
        self._invitations = Invitations(project)
        gcs, host = join(settings.cluster, settings.environ)
        # Only the address that the cluster itself has for this node, which is loopback if the cluster is.
        super().__init__(listen_on(host))
        self.nodes = Nodes(gcs, settings)
        self._outgoing = Outgoing(project)
        self._in_flight: dict[int, _Task] = {}
        self._closing: set[int] = set()  # ended by Ray's account
        self._callers: list[Caller] = []
        self._announced: set[Needs] = set()
        self._next_survey = 0.0
        self._known = set(self.nodes.alive)

    def prepare(self, setup: Setup) -> None:
        self._invitation, self._address = self._invitations.issue(setup, self._server.getsockname())

    def submit(
        self,
        work: object,
        cpus: int,
        shared: Sequence[Any] = (),
        needs: Needs = (),
        near: Worker | None = None,
    ) -> tuple[int, Any]:
        assert isinstance(work, Chunk)
        references = list(shared)
        step, held = next(iter(work.nodes.values())).function, self._outgoing.load(work, references)
        task = _Task(step, cpus, self.nodes.cpus_for(cpus, needs) or cpus, needs, held)
        node = near.node if isinstance(near, RelayedWorker) and near.node in self.nodes.alive else ""
        number, task.done, value = self._start(work, references, (task.cpus, needs, node))
        self._in_flight[number] = task
        return number, value

    def withdraw(self, task: int) -> bool:
        import ray

        if waiting := self._in_flight.pop(task, None):
            ray.cancel(waiting.done)
        return True

    def has_heard(self, worker: Worker, moment: float) -> bool:
        assert isinstance(worker, RelayedWorker)
        if worker.heard_until < moment:
            worker.ask_to_catch_up(moment)
        return worker.heard_until >= moment

    def poll(self, timeout: float) -> None:
        super().poll(min(timeout, _SURVEY_SECONDS))
        if time.monotonic() >= self._next_survey:
            self._survey()
            self._next_survey = time.monotonic() + _SURVEY_SECONDS

    def hear_everyone(self) -> None:
        """`_tell_ended` has."""

    def drain(self, worker: Worker, end: bool = False) -> None:
        assert isinstance(worker, RelayedWorker)
        if end or worker not in self.workers:  # an end is told only after all that came before it
            return
        for kind, data in worker.frames():
            if kind == relay.DATA:
                worker.unread += data
                self._tell_reports(worker)
            else:
                self._tell_printed(*worker.streams[kind], data, False)
        if worker.ended:
            self._forget(worker)

    def _reported(self, worker: Worker, report: Report) -> None:
        assert isinstance(worker, RelayedWorker)
        task = self._in_flight.get(report.task if isinstance(report, Began | Ended) else worker.task)
        if worker.killed and isinstance(report, Began):
            worker.task = 0  # the order was on its way, and this task will end as one that never began
        elif worker.killed and not worker.task:
            pass
        elif isinstance(report, Piece):
            worker.incoming.take(report)
        elif isinstance(report, Ready):
            worker.send(None)
        elif isinstance(report, Ended):
            self._end_output(worker)
            if task:
                task.reported = True
        else:
            if isinstance(report, Result):
                worker.incoming.settle(report)
            elif isinstance(report, FanOut):
                worker.send(task and portable(task.done))
            elif isinstance(report, Began):
                worker.task = report.task
                if task:
                    task.worker = worker
            super()._reported(worker, report)

    def _tell_ended(self) -> None:
        while self._ended:
            number, error = self._ended.popleft()
            if task := self._in_flight.get(number):
                task.ended_at, task.error = time.monotonic(), error
                self._closing.add(number)
        for number in list(self._closing):
            task = self._in_flight.get(number)
            if task and not self._is_all_heard(task):
                continue
            self._closing.remove(number)
            if task and self.listener:
                del self._in_flight[number]
                self.listener.ended(number, self._verdict(task))

    def _is_all_heard(self, task: _Task) -> bool:
        """The reports of a task that went well are worth any wait, as long as its node lives."""
        if task.reported or (task.worker and task.worker not in self.workers):
            return True
        waited = time.monotonic() - task.ended_at
        if task.worker:
            return bool(task.error) and waited > _LAST_WORDS_SECONDS
        return waited > (_SURVEY_SECONDS if task.error else _LAST_WORDS_SECONDS)

    def _verdict(self, task: _Task) -> BaseException | None:
        error, worker = task.error, task.worker
        if not error:
            return None if task.reported else Lost("the connection to its node broke")
        if cause := getattr(error, "cause", None):  # Barca's own code raised, in a worker that lives
            if not worker:
                raise _cannot_join(cause)
            return error
        self.nodes.survey()
        if type(error).__name__ in _LOST_WITH_NODE or (worker and worker.node not in self.nodes.alive):
            return Lost(_NODE_LEFT)
        if type(error).__name__ == "OutOfMemoryError":
            return RuntimeError("Ray killed it, since its node ran out of memory. memory= reserves some")
        return RuntimeError("it crashed, exited or was killed") if worker else error

    def _survey(self) -> None:
        nodes = self.nodes
        nodes.survey()
        if self._known - nodes.alive.keys():
            self._give_up_on_lost_nodes()
        self._known = set(nodes.alive)
        for caller in [each for each in self._callers if time.monotonic() > each.since + _PASSWORD_SECONDS]:
            self._hear_caller(caller, last_chance=True)
        waiting = {n: task for n, task in self._in_flight.items() if not (task.worker or task.ended_at)}
        sizes = {shape: nodes.cpus_for(*shape) for shape in {(t.weight, t.needs) for t in waiting.values()}}
        stuck = [task for task in waiting.values() if not sizes[task.weight, task.needs]]
        for number, task in waiting.items():
            if 0 < sizes[task.weight, task.needs] < task.cpus:
                self._give_up(number, "no node has as many CPUs as it asked for")
        for needs, step in {task.needs: task.step for task in stuck}.items():
            if needs not in self._announced:
                self._announced.add(needs)
                self._observer.note(f"'{step}' is waiting for {wanted(needs)}")
            if (refusal := nodes.refusal(step, needs)) and len(stuck) == len(self._in_flight):
                raise refusal  # only now that everything else has been done

    def _give_up_on_lost_nodes(self) -> None:
        """Ray takes minutes to fail the tasks of a node that has gone silent.

        Any that has not begun may have been on its way there, so those are submitted again too.
        """
        for worker in self.workers[:]:
            if isinstance(worker, RelayedWorker) and worker.node not in self.nodes.alive:
                self.drain(worker)
                if worker in self.workers:
                    self._forget(worker)
        for number, task in list(self._in_flight.items()):
            if not (task.worker and task.worker.node in self.nodes.alive):
                self._give_up(number, _NODE_LEFT)

    def _give_up(self, number: int, why: str) -> None:
        if self.listener and number in self._in_flight:
            self.withdraw(number)
            self.listener.ended(number, Lost(why))

    def _accept(self) -> None:
        caller = Caller(self._server.accept()[0])
        self._callers.append(caller)
        self._selector.register(caller.connection, selectors.EVENT_READ, lambda: self._hear_caller(caller))

    def _hear_caller(self, caller: Caller, last_chance: bool = False) -> None:
        node = caller.node(self._invitation)
        if node == "" and not last_chance:
            return
        self._callers.remove(caller)
        self._selector.unregister(caller.connection)
        if node:
            worker = RelayedWorker(caller.connection, node, Incoming(self._project))
            self.workers.append(worker)
            self._known.add(node)
            self._selector.register(worker.connection, selectors.EVENT_READ, worker)
        else:
            caller.connection.close()

    def _end_output(self, worker: RelayedWorker) -> None:
        for name, lines in worker.streams.values():
            self._tell_printed(name, lines, b"", True)

    def _forget(self, worker: Worker) -> None:
        assert isinstance(worker, RelayedWorker)
        self._end_output(worker)
        worker.incoming.abandon()
        super()._forget(worker)


def _cannot_join(cause: BaseException) -> InfraError:
    if isinstance(cause, InfraError):
        return InfraError(cause.message, cause.remediation)
    said = f"{type(cause).__name__}: {cause}".strip().splitlines()[-1]
    return InfraError(
        f"a node of the cluster cannot run Barca's worker: {said}",
        "Install the same Barca on every node, as by using one image for all.",
    )
