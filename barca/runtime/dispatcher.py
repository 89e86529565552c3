"""Carrying a plan out: admitting work against the capacity, and acting on what workers report.

Barca owns retries, so Ray never repeats a task. When a worker dies, the job after its last report
is the one that killed it; the jobs behind that one never started, and are handed back.
"""

import signal
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from barca.config import Settings
from barca.errors import InfraError
from barca.planner.plan import Plan
from barca.planner.planning import find_lost, input_rows
from barca.planner.records import Failure, Outcome
from barca.planner.tables import State, Step
from barca.runtime.events import Observer
from barca.runtime.flights import MAX_DEPTH, Branch, Fan, Flight, Work, Write, log_failure, name_of, table_of
from barca.runtime.fusion import LEASE_IN_DISPATCHES, Fusion
from barca.runtime.jobs import Jobs
from barca.runtime.messages import Began, BranchJob, Chunk, FanOut, Job, Report, Result, WriteJob
from barca.runtime.output import Printed
from barca.runtime.pool import Pool, Worker
from barca.store.artifacts import key_suffix
from barca.store.ledger import Ledger

_TIMEOUT_GRACE_SECONDS = 2
_CANCEL_GRACE_SECONDS = 10
_MAX_FALSE_STARTS = 20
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
    ) -> None:
        self._plan, self._fusion, self._pool, self._ledger = plan, fusion, pool, ledger
        self._settings, self._observer, self._exit_status = settings, observer, exit_status
        self._jobs = Jobs(
            plan, settings.state_folder, may_share=min(settings.capacity, settings.pool_size) > 1
        )
        self._flights: dict[int, Flight] = {}
        self._on_worker: dict[Worker, Flight] = {}
        self._names: dict[int, str] = {}  # of ended tasks, for what a step's threads print afterwards
        self._writes: deque[Write] = deque()
        self._branches: list[Branch] = []  # a stack: finishing the deepest first bounds the waiting callers
        self._false_starts = 0
        self.cancelled = False
        self.libraries: set[str] = set()
        self.most_at_once = 0
        pool.listener = self

    @property
    def running(self) -> list[str]:
        return [name_of(work) for flight in self._flights.values() if (work := flight.current)]

    def advance(self, longest_wait: float) -> bool:
        """Start what fits, then wait for news. False once nothing is left to do."""
        self._admit()
        due = None if self.cancelled else self._fusion.next_due
        if due is None and all(flight.done == len(flight.work) for flight in self._flights.values()):
            more = self._writes or self._branches or self._fusion.head(idle=True)
            if self.cancelled or not more:  # so there is no need to wait for Ray to free the workers
                return False
        now = time.monotonic()
        deadlines = [self._check_clock(flight, now) for flight in list(self._flights.values())]
        self._pool.poll(max(0, min(now + longest_wait, *deadlines, due or float("inf")) - now))
        return True

    def cancel(self, at_once: bool) -> None:
        self.cancelled = True
        for flight in self._flights.values():
            self._interrupt(flight, 0 if at_once else _CANCEL_GRACE_SECONDS)

    def reported(self, worker: Worker, report: Report) -> bool:
        now = time.monotonic()
        if isinstance(report, Began):
            if previous := self._on_worker.get(worker):  # Ray has yet to say that it ended
                self._task_ended(previous)
            flight = self._on_worker[worker] = self._flights[report.task]
            flight.worker, flight.began, flight.since, flight.announced = worker, now, now, now
            self._false_starts = 0
            if flight.kill_at is not None:
                worker.interrupt()
        elif isinstance(report, FanOut):
            self._fan_out(self._on_worker[worker], report)
        else:
            flight = self._on_worker[worker]
            flight.since = flight.announced = now
            self._keep_evidence(report)
            if (
                report.outcomes
                and not report.outcomes[0].artifact
                and not report.outcomes[0].failure
                and not report.returned
            ):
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
        if name:
            self._ledger.log.add(name, stream, lines)
            self._observer.printed(name, stream, lines)

    def died(self, worker: Worker) -> None:
        if flight := self._on_worker.get(worker):
            self._crashed(flight, worker)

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
            worker.kill()
            self._crashed(flight, worker, error)
            return
        self._false_starts += not flight.began
        if self._false_starts > _MAX_FALSE_STARTS:
            raise InfraError(
                f"Ray cannot start a worker: {error}", "Run `barca engine stop`, then the command again."
            )
        self._task_ended(flight)

    def _task_ended(self, flight: Flight) -> None:
        if flight.large:
            self._share(flight, flight.large)
        if flight.worker and flight.kill_at is not None:
            flight.worker.kill()  # with whatever the interrupted step left running
        self._land(flight)

    def _admit(self) -> None:
        settings = self._settings
        while not self.cancelled:
            active = [flight.weight for flight in self._flights.values() if not flight.waiting]
            slots, room = settings.pool_size - len(active), settings.capacity - sum(active)
            head: Work | None = (
                self._writes[0] if self._writes else self._branches[-1] if self._branches else None
            )
            head = head or self._fusion.head(idle=not self._flights)
            weight = 1 if head is None or isinstance(head, Write) else self._fusion.weight(table_of(head))
            if head is None or slots < 1 or weight > room:
                return
            free = min(slots, room // weight)
            if isinstance(head, Write):
                self._launch([self._writes.popleft()], weight, 0, 0)
            elif isinstance(head, Branch):
                self._launch_branches(head.fan, weight, free)
            else:
                calls, lease = self._fusion.take(free)
                self._launch(list(calls), weight, lease, 0)
            self.most_at_once = max(self.most_at_once, len(active) + 1)

    def _launch_branches(self, fan: Fan, weight: int, free: int) -> None:
        lease = LEASE_IN_DISPATCHES * self._settings.dispatch_seconds
        count = max(1, min(fan.missing // free, int(lease / fan.cost))) if fan.cost else 1
        work: list[Work] = []
        while self._branches and self._branches[-1].fan is fan and len(work) < count:
            work.append(self._branches.pop())
        self._launch(work, weight, lease, fan.caller.depth + 1)

    def _launch(self, work: list[Work], weight: int, lease: float, depth: int) -> None:
        if not work:
            return
        chunk, earlier = Chunk({}, [], lease), dict[Step, int]()
        shared: list[Any] = []
        for position, each in enumerate(work):
            table = table_of(each)
            if table.rank not in chunk.nodes:
                chunk.nodes[table.rank] = self._jobs.spec(table)
            job: Job | BranchJob | WriteJob
            if isinstance(each, Write):
                suffix = key_suffix(table.keys.dimensions, table.keys.parts(each.step.index))
                job = WriteJob(chunk.nodes[table.rank].folder + suffix, each.step.run_hash)
                shared.append(self._jobs.in_store[table, each.step.index][0])
            elif isinstance(each, Branch):
                job = BranchJob(table.rank, each.call)
            else:
                job = self._jobs.job(each, earlier, shared)
                earlier[each[0]] = position
            chunk.jobs.append(job)
        flight = Flight(work, weight, lease, depth)
        flight.task, flight.value = self._pool.submit(chunk, weight, shared)
        self._flights[flight.task] = flight

    def _keep_evidence(self, result: Result) -> None:
        if result.reads or result.digests or result.libraries:
            self._ledger.new_reads |= result.reads
            self._ledger.new_digests |= result.digests
            self.libraries.update(result.libraries)
        if result.wrote_files:
            self._plan.known.evidence.forget()

    def _job_ended(self, flight: Flight, result: Result) -> None:
        work = flight.work[flight.done]
        flight.done += 1
        if flight.timed_out:
            limit = table_of(work).node.timeout_seconds
            for outcome in result.outcomes:
                where = outcome.failure.traceback if outcome.failure else None
                outcome.artifact = None
                outcome.failure = Failure(
                    f"TimeoutError: {name_of(work)} ran past its timeout_seconds={limit:g}",
                    where and where.rpartition("\n")[0],
                )
        if isinstance(work, Branch):
            self._branch_ended(work, result)
        elif isinstance(work, Write):
            self._write_ended(work.step, result.outcomes[0])
        elif not result.outcomes:
            self._fusion.hand_back([work])
        elif not (result.damaged and self._put_off(work, result.damaged)):
            self._call_ended(work, result.outcomes)

    def _call_ended(self, steps: list[Step], outcomes: list[Outcome]) -> None:
        node, again = steps[0].table.node, []
        self._fusion.measured(steps[0].table, outcomes[0].elapsed * len(steps))
        for step, outcome in zip(steps, outcomes, strict=True):
            step.attempts += 1
            if outcome.failure and not self.cancelled:
                log_failure(self._ledger.log, steps, step, outcome.failure)
            if not outcome.failure:
                self._plan.made(step, outcome)
            elif step.attempts < node.retries or self.cancelled:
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
        rows = input_rows(steps[0].table, [step.index for step in steps])
        of_tasks = [table.sheet.ids[row] for table, row in rows if table.node.kind == "task"]
        if any(not each or plan.known.record(each).artifact.path == damaged for each in of_tasks):
            return False
        find_lost(plan, rows, damaged)
        for step in steps:
            self._fusion.release(step)
            plan.put_off(step)
        return True

    def _share(self, flight: Flight, result: Result) -> None:
        steps = flight.work[flight.done]
        assert isinstance(steps, list)
        self._jobs.in_store[steps[0].table, steps[0].index] = (flight.value, steps[0])
        self._job_ended(flight, result)
        if steps[0].state is State.MADE:
            self._writes.append(Write(steps[0]))

    def _write_ended(self, step: Step, written: Outcome) -> None:
        if step.outcome and not self.cancelled and written.failure:
            self._plan.failed(step, written)
        elif step.outcome and written.artifact:
            step.outcome.artifact = written.artifact
            self._plan.made(step, step.outcome)

    def _fan_out(self, flight: Flight, request: FanOut) -> None:
        work = flight.work[flight.done]
        fan = Fan(flight, table_of(work), name_of(work), len(request.calls))
        branches = [Branch(fan, index, call) for index, call in enumerate(request.calls)]
        flight.waiting = True
        if flight.depth < MAX_DEPTH:
            self._branches += reversed(branches)
            return
        for branch in branches:
            self._branch_ended(
                branch,
                Result(
                    [
                        Outcome(
                            failure=Failure(
                                f"RecursionError: parallel() is nested more than {MAX_DEPTH} deep"
                            )
                        )
                    ]
                ),
            )

    def _branch_ended(self, branch: Branch, result: Result) -> None:
        fan = branch.fan
        fan.results[branch.index], fan.cost = result, result.outcomes[0].elapsed
        fan.missing -= 1
        if not fan.missing and fan.caller.worker and not fan.caller.over:
            fan.caller.waiting = False
            fan.caller.worker.send(fan.results)

    def _crashed(self, flight: Flight, worker: Worker, error: BaseException | None = None) -> None:
        if work := flight.current:
            ending = _ending(None if flight.timed_out else self._exit_status(worker.pid), error)
            failure = Failure(f"worker for {name_of(work)} {ending}", worker_exit=ending)
            count = len(work) if isinstance(work, list) else 1
            self._job_ended(
                flight,
                Result(
                    [
                        Outcome(failure=failure, elapsed=(time.monotonic() - flight.since) / count)
                        for _ in range(count)
                    ]
                ),
            )
        self._land(flight)

    def _land(self, flight: Flight) -> None:
        flight.over = True
        self._names[flight.task] = name_of(flight.work[max(flight.done - 1, 0)])
        self._names.pop(flight.task - 10_000, None)
        del self._flights[flight.task]
        if flight.worker:
            del self._on_worker[flight.worker]
        self._hand_back(flight, flight.done)
        self._jobs.release_unneeded()
        if flight.waiting:
            self._branches = [branch for branch in self._branches if branch.fan.caller is not flight]
            for other in self._flights.values():
                if isinstance(first := other.work[0], Branch) and first.fan.caller is flight:
                    self._interrupt(other, _TIMEOUT_GRACE_SECONDS)

    def _hand_back(self, flight: Flight, start: int) -> None:
        rest, flight.work = flight.work[start:], flight.work[:start]
        self._fusion.hand_back([work for work in rest if isinstance(work, list)])
        self._branches += [
            work for work in reversed(rest) if isinstance(work, Branch) and not work.fan.caller.over
        ]
        self._writes += [work for work in rest if isinstance(work, Write)]

    def _check_clock(self, flight: Flight, now: float) -> float:
        """Act on whatever time has brought, and return when to look again."""
        worker, work = flight.worker, flight.current
        if flight.kill_at is not None:
            if now >= flight.kill_at and worker:
                worker.kill()
            return max(flight.kill_at, now + 0.05)
        if not worker or not work:
            return float("inf")
        if len(flight.work) > flight.done + 1:
            if now < flight.began + flight.lease:
                return flight.began + flight.lease
            self._recall(flight, worker)
            return now
        limit = float("inf") if isinstance(work, Write) else table_of(work).node.timeout_seconds
        if now >= flight.since + limit:
            self._pool.drain(worker)  # the run itself may have been held up
            if flight.current is work and not flight.large:
                flight.timed_out = True
                self._interrupt(flight, _TIMEOUT_GRACE_SECONDS)
        interval = self._settings.progress_seconds or float("inf")
        if now >= flight.announced + interval:
            flight.announced = now
            self._observer.note(f"still running ({now - flight.since:.0f}s): {name_of(work)}")
        return min(flight.since + limit, flight.announced + interval)

    def _recall(self, flight: Flight, worker: Worker) -> None:
        """Take back the jobs behind a slow one, without a word to the worker.

        Its lease is over, and it looks at the clock after each report. So of the jobs that have not
        reported by now, only the first can have started.
        """
        self._pool.drain(worker)
        if not flight.over:
            self._hand_back(flight, flight.done + 1)

    def _interrupt(self, flight: Flight, grace: float) -> None:
        if flight.kill_at is None and flight.worker:
            flight.worker.interrupt()
        flight.kill_at = min(flight.kill_at or float("inf"), time.monotonic() + grace)


def _ending(status: int | None, error: BaseException | None) -> str:
    if status is None:
        return f"was lost: {error}" if error else "was lost"
    if status >= 0:
        return f"exited with code {status}"
    name = signal.Signals(-status).name
    return f"exited with {name}" + (" (possibly the OOM killer: out of memory)" if name == "SIGKILL" else "")
