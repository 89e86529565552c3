"""Carrying a plan out: admitting work against the capacity, and acting on what workers report.

Barca owns retries, so Ray never repeats a task. When a worker dies, the job after its last report
is the one that killed it; the jobs behind that one never started, and are handed back. So are
those of a worker that retires, which it does between two jobs when the next needs a fresh process.
"""

import os
import signal
import time
from collections import Counter, deque
from collections.abc import Callable
from math import inf
from typing import Any

from barca.errors import InfraError
from barca.planner.node_state import State, Step
from barca.planner.plan import Plan
from barca.planner.planning import find_lost, input_rows, is_run_here
from barca.planner.records import BREAKPOINT, Failure, Outcome
from barca.runtime.dispatch.capacity_client import CapacityClient
from barca.runtime.dispatch.fusion import Fusion
from barca.runtime.dispatch.jobs import Jobs
from barca.runtime.dispatch.output import Printed
from barca.runtime.dispatch.parallel import ParallelCalls
from barca.runtime.dispatch.pool import EXIT_HANDLER_SECONDS, Lost, Pool, Worker
from barca.runtime.dispatch.running_task import (
    Branch,
    RunningTask,
    Work,
    Write,
    log_failure,
    name_of,
    node_state_of,
)
from barca.runtime.dispatch.timeouts import CANCEL_GRACE_SECONDS, TIMEOUT_GRACE_SECONDS, Timeouts, interrupt
from barca.runtime.events import Observer
from barca.runtime.messages import (
    Began,
    BranchJob,
    Chunk,
    FanOut,
    Job,
    Report,
    Result,
    Retiring,
    Secrets,
    Seen,
    Serving,
    WriteJob,
)
from barca.settings.config import Settings
from barca.store.artifacts import key_suffix
from barca.store.ledger.ledger import Ledger
from barca.store.redactor import Redactor

_MAX_WRITER_CRASHES = 3
_MAX_SERVING = 8
"""How many workers a run keeps only for the servers that its tasks left running."""
_MAX_FALSE_STARTS = 20
_MAX_LOSSES = 5
_FEW_JOBS = 8


class Dispatcher:
    """A `pool.Listener`."""

    def __init__(
        self,
        plan: Plan,
        fusion: Fusion,
        pool: Pool,
        ledger: Ledger,
        settings: Settings,
        observer: Observer,
        exit_status: Callable[[int], int | None],
        redact: Redactor,
    ) -> None:
        self._plan, self._fusion, self._pool, self._ledger = plan, fusion, pool, ledger
        self._observer, self._exit_status, self._redact = observer, exit_status, redact
        self._room = room = fusion.room
        self._jobs = Jobs(plan, settings.state_folder, min(room.capacity, room.pool_size) > 1, pool.distant)
        self._flights: dict[int, RunningTask] = {}
        self._on_worker: dict[Worker, RunningTask] = {}
        self._names: dict[int, str] = {}  # of ended tasks, for what a step's threads print afterwards
        self._writes: deque[Write] = deque()
        self._fans = ParallelCalls()
        self._clock = Timeouts(pool, observer, settings.progress_seconds, self._hand_back)
        self._cancel_by = inf
        self._false_starts = self._serving = 0
        self._losses = Counter[str]()
        self.libraries: set[str] = set()
        self.most_at_once = 0
        self.gate: CapacityClient | None = None
        pool.listener, pool.redact = self, redact

    @property
    def running(self) -> list[str]:
        return [name_of(work) for flight in self._flights.values() if (work := flight.current)]

    @property
    def cancelled(self) -> bool:
        return self._cancel_by < inf

    @property
    def idle(self) -> bool:
        return not self._flights and not self._writes

    def advance(self, longest_wait: float) -> bool:
        """Start what fits, then wait for news. False once nothing is left to do."""
        self.admit()
        if self._is_finished():
            return False
        now = time.monotonic()
        deadlines = [self._clock.check(flight, now) for flight in list(self._flights.values())]
        due = self._fusion.next_due
        if due and due > now:  # one that is overdue is waiting for room
            deadlines.append(due)
        self._pool.poll(max(0, min([now + longest_wait, *deadlines]) - now))
        return True

    def cancel(self, at_once: bool) -> None:
        """Steps are interrupted. The writers of finished steps may use the grace period to finish."""
        now = time.monotonic()
        self._cancel_by = min(self._cancel_by, now if at_once else now + CANCEL_GRACE_SECONDS)
        if now >= self._cancel_by:
            self._writes.clear()
        for flight in list(self._flights.values()):
            if now < self._cancel_by and any(isinstance(work, Write) for work in flight.work):
                continue
            if not flight.worker and (self._pool.withdraw(flight.task) or now >= self._cancel_by):
                self._land(flight)
            else:
                interrupt(flight, self._cancel_by - now)

    def reported(self, worker: Worker, report: Report) -> bool:
        if isinstance(report, Began):
            self._began(worker, report.task)
        elif isinstance(report, Seen):
            self._keep_evidence(report.evidence)
            self._pool.nested_reads.setdefault(report.node, set()).update(report.ids)
            worker.send(None)
        elif isinstance(report, Secrets):
            self._redact.add(map(os.fsdecode, report.values))
            worker.send(None)
        elif not (flight := self._on_worker.get(worker)):
            pass
        elif isinstance(report, FanOut):
            self._fans.open(flight, report.calls)
        elif isinstance(report, Serving):
            self._keep_serving(worker, flight)
        elif isinstance(report, Retiring):
            # The jobs are handed back when it has ended, and so has let go of its files and locks.
            flight.retiring = True
            flight.kill_at = min(flight.kill_at, time.monotonic() + EXIT_HANDLER_SECONDS)
        elif isinstance(report, Result):
            flight.since = flight.announced = time.monotonic()
            self._keep_evidence(report)
            first = report.outcomes[0] if report.outcomes else None
            if first and not (first.artifact or first.failure or report.returned):
                flight.large = report
            else:
                self._job_ended(flight, report)
            return len(flight.work) - flight.done > _FEW_JOBS
        return False

    def printed(self, stream: str, printed: Printed) -> None:
        task, position, lines = printed
        flight = self._flights.get(task)
        name = (
            name_of(flight.work[position])
            if flight and position < len(flight.work)
            else self._names.get(task)
        )
        if not task and position:  # from a step's own Ray task, whose worker knows only the node
            name = list(self._plan.states)[position - 1]
        if name:
            self._ledger.log.add(name, stream, lines)
            self._observer.printed(name, stream, lines)

    def died(self, worker: Worker) -> None:
        if flight := self._on_worker.get(worker):
            self._crashed(flight, worker, None)

    def ended(self, task: int, error: BaseException | None) -> None:
        if not (flight := self._flights.get(task)):
            return
        if not flight.began:
            self._pool.hear_everyone()
        if worker := flight.worker:
            self._pool.drain(worker, end=True)
        if flight.over:
            return
        if error and worker:
            self._crashed(flight, worker, error)
            return
        self._false_starts += not flight.began and not isinstance(error, Lost)
        if self._false_starts > _MAX_FALSE_STARTS:
            raise InfraError(
                f"Ray cannot start a worker: {error}", "Run `barca engine stop`, then the command again."
            )
        self._task_ended(flight)

    def _is_finished(self) -> bool:
        """Once every job has reported, there is no need to wait for Ray to free the workers."""
        if self._writes or any(flight.done < len(flight.work) for flight in self._flights.values()):
            return False
        return self.cancelled or not (
            self._fans.head
            or self._fusion.head(idle=True)
            or self._fusion.next_due
            or self._fusion.has_parked
        )

    def _began(self, worker: Worker, task: int) -> None:
        if previous := self._on_worker.get(worker):  # Ray has yet to say that it ended
            self._task_ended(previous)
        if not (flight := self._flights.get(task)):  # given up while its worker was starting
            worker.kill()
            return
        self._on_worker[worker], flight.worker = flight, worker
        flight.began = flight.since = flight.announced = time.monotonic()
        self._false_starts = 0
        if flight.interrupted:
            worker.interrupt()

    def _keep_serving(self, worker: Worker, flight: RunningTask) -> None:
        """Leave the worker idle until the run ends. On a cluster it would hold a node's resources."""
        stays = not (self._pool.distant or flight.interrupted) and self._serving < _MAX_SERVING
        worker.send(stays)
        if stays:
            self._serving += 1
            self._land(flight)

    def _task_ended(self, flight: RunningTask) -> None:
        if flight.large:
            self._share(flight, flight.large)
        if flight.worker and flight.interrupted:
            flight.worker.kill()  # with whatever the interrupted step left running
        self._land(flight)

    def admit(self) -> None:
        while True:
            active = [flight.weight for flight in self._flights.values() if not flight.waiting]
            slots, room = self._room.pool_size - len(active), self._room.capacity - sum(active)
            head: Work | None = self._writes[0] if self._writes else None
            if not head and not self.cancelled:
                head = self._fans.head or self._fusion.head(idle=not self._flights)
            weight = (
                1 if head is None or isinstance(head, Write) else self._fusion.weight(node_state_of(head))
            )
            if slots < 1 or weight > room:
                head = None
            if (self.gate and not self.gate.admits(self._flights.values(), head)) or head is None:
                return
            free = min(slots, room // weight)
            if isinstance(head, Write):
                self._launch([self._writes.popleft()], weight, 0, 0)
            elif isinstance(head, Branch):
                lease = self._fusion.costs.usual_lease
                self._launch(self._fans.take(free, lease), weight, lease, head.fan.caller.depth + 1)
            else:
                calls, lease = self._fusion.take(free)
                self._launch(list(calls), weight, lease, 0)
            self.most_at_once = max(self.most_at_once, len(active) + 1)

    def _launch(self, work: list[Work], weight: int, lease: float, depth: int) -> None:
        if not work:
            return
        chunk, earlier = Chunk({}, [], lease), dict[Step, int]()
        shared: list[Any] = []
        for position, each in enumerate(work):
            state = node_state_of(each)
            if state.rank not in chunk.nodes:
                chunk.nodes[state.rank] = self._jobs.spec(state)
            job: Job | BranchJob | WriteJob
            if isinstance(each, Write):
                suffix = key_suffix(state.keys.dimensions, state.keys.parts(each.step.row))
                job = WriteJob(chunk.nodes[state.rank].folder + suffix, each.step.run_hash)
                shared.append(self._jobs.in_store[state, each.step.row][0])
            elif isinstance(each, Branch):
                job = BranchJob(state.rank, each.call)
            else:
                job = self._jobs.job(each, earlier, shared)
                earlier[each[0]] = position
            chunk.jobs.append(job)
        flight = RunningTask(work, weight, lease, depth)
        near = work[0].maker if isinstance(work[0], Write) else None
        flight.task, flight.value = self._pool.submit(chunk, weight, shared, flight.needs, near)
        self._room.hold(flight.needs)
        self._flights[flight.task] = flight

    def _keep_evidence(self, result: Result) -> None:
        if result.reads or result.digests or result.libraries or result.writes:
            self._ledger.written_files.note(result.writes, result.reads.values())
            self._ledger.new_reads |= result.reads
            self._ledger.new_digests |= result.digests
            self.libraries.update(result.libraries)
        if result.wrote_files:
            self._plan.cache.changes.forget()

    def _job_ended(self, flight: RunningTask, result: Result) -> None:
        work = flight.work[flight.done]
        flight.done += 1
        for outcome in result.outcomes:
            if outcome.failure:
                outcome.failure = self._redact.failure(outcome.failure)
        if result.raised and not self._plan.progress.failed:
            self._plan.progress.raised[result.outcomes[0].failure] = result.raised
        if flight.timed_out is work:
            limit = node_state_of(work).node.timeout_seconds
            for outcome in result.outcomes:
                where = outcome.failure.traceback if outcome.failure else None
                outcome.artifact = None
                outcome.failure = Failure(
                    f"TimeoutError: {name_of(work)} ran past its timeout_seconds={limit:g}",
                    where and where.rpartition("\n")[0],
                )
        if self._pool.nested_reads and (nested := self._pool.nested_reads.get(node_state_of(work).rank)):
            for outcome in result.outcomes:
                outcome.reads = (*(outcome.reads or ("",)), *sorted(nested))
        if isinstance(work, Branch):
            self._fans.ended(work, result)
        elif isinstance(work, Write) and result.damaged:
            self._observer.note(f"{work.step.id} runs again: its result was lost before it was written")
            self._fusion.release([work.step])
            self._plan.defer(work.step)
        elif isinstance(work, Write):
            self._write_ended(work, result.outcomes[0])
        elif not result.outcomes:
            self._fusion.hand_back([work])
        elif not (result.damaged and self._put_off(work, result.damaged)):
            self._call_ended(work, result.outcomes)

    def _call_ended(self, steps: list[Step], outcomes: list[Outcome]) -> None:
        node, again = steps[0].node_state.node, []
        self._fusion.costs.measured(steps[0].node_state.rank, outcomes[0].elapsed * len(steps))
        for step, outcome in zip(steps, outcomes, strict=True):
            step.attempts += 1
            if outcome.failure and not self.cancelled:
                log_failure(self._ledger.log, steps, step, outcome.failure)
            if not outcome.failure:
                self._plan.computed(step, outcome)
            elif (step.attempts < node.retries and outcome.failure.error != BREAKPOINT) or self.cancelled:
                again.append(step)
                if not self.cancelled:
                    first_line = outcome.failure.error.partition("\n")[0]
                    self._observer.note(
                        f"{step.id} failed attempt {step.attempts} of {node.retries}: {first_line}"
                    )
            else:
                self._plan.failed(step, outcome)
        if again:
            self._fusion.hand_back([again], node.retry_backoff * again[0].attempts)

    def _put_off(self, steps: list[Step], damaged: str) -> bool:
        """Whether the damaged input can be computed again. A task's result cannot."""
        plan = self._plan
        rows = input_rows(steps[0].node_state, [step.row for step in steps])
        of_tasks = [state.index.ids[row] for state, row in rows if is_run_here(plan, state)]
        if any(not each or plan.cache.record(each).artifact.path == damaged for each in of_tasks):
            return False
        find_lost(plan, rows, damaged)
        plan.suspect_inputs += rows
        self._fusion.release(steps)
        for step in steps:
            plan.defer(step)
        return True

    def _share(self, flight: RunningTask, result: Result) -> None:
        steps = flight.work[flight.done]
        assert isinstance(steps, list)
        step, flight.large = steps[0], None
        self._job_ended(flight, result)
        if step.state is State.COMPUTED:
            self._jobs.in_store[step.node_state, step.row] = (flight.value, step)
            self._writes.append(Write(step, flight.worker))

    def _write_ended(self, write: Write, written: Outcome) -> None:
        step, failure = write.step, written.failure
        if not step.outcome or (failure and self.cancelled):
            return
        write.crashes += bool(failure and failure.worker_exit)
        if not failure:
            step.outcome.artifact = written.artifact
            self._plan.computed(step, step.outcome)
        elif failure.worker_exit and write.crashes < _MAX_WRITER_CRASHES:
            self._writes.append(write)  # the value is still in the object store
        else:
            self._plan.failed(step, written)

    def _crashed(self, flight: RunningTask, worker: Worker, error: BaseException | None) -> None:
        worker.kill()  # which does not change the status of one that is ending already
        work = flight.current
        if work and isinstance(error, Lost) and self._may_repeat(work):
            self._observer.note(f"{name_of(work)} runs again: {error}")
        elif work:
            # An error that Ray passes on from the worker has a `cause`: then the worker was still alive.
            ask = not (flight.interrupted or hasattr(error, "cause") or self._pool.distant)
            ending = _ending(self._exit_status(worker.pid) if ask else None, error)
            failure = Failure(f"worker for {name_of(work)} {ending}", worker_exit=ending)
            count = len(work) if isinstance(work, list) else 1
            elapsed = (time.monotonic() - flight.since) / count
            self._job_ended(flight, Result([Outcome(failure=failure, elapsed=elapsed) for _ in range(count)]))
        self._land(flight)

    def _may_repeat(self, work: Work) -> bool:
        """What was lost with its node, free of its `retries=`. It may be what ends the nodes, though."""
        self._losses[name := name_of(work)] += 1
        return node_state_of(work).node.kind != "task" and self._losses[name] <= _MAX_LOSSES

    def _land(self, flight: RunningTask) -> None:
        flight.over = True
        self._room.free(flight.needs)
        self._names[flight.task] = name_of(flight.work[max(flight.done - 1, 0)])
        self._names.pop(flight.task - 10_000, None)
        del self._flights[flight.task]
        if flight.worker:
            del self._on_worker[flight.worker]
        self._hand_back(flight, flight.done)
        self._jobs.release_unneeded()
        if flight.waiting:
            self._fans.abandon(flight)
            for other in self._flights.values():
                if isinstance(first := other.work[0], Branch) and first.fan.caller is flight:
                    interrupt(other, CANCEL_GRACE_SECONDS if self.cancelled else TIMEOUT_GRACE_SECONDS)

    def _hand_back(self, flight: RunningTask, start: int) -> None:
        rest, flight.work = flight.work[start:], flight.work[:start]
        self._fusion.hand_back([work for work in rest if isinstance(work, list)])
        self._fans.hand_back([work for work in rest if isinstance(work, Branch)])
        self._writes += [work for work in rest if isinstance(work, Write)]


def _ending(status: int | None, error: BaseException | None) -> str:
    if status is None:
        return f"was lost: {error}" if error else "was lost"
    if status >= 0:
        return f"exited with code {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"exited with {name}" + (" (possibly the OOM killer: out of memory)" if name == "SIGKILL" else "")
