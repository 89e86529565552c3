"""The state machine that executes a plan: events go in, and instructions come out.

It reads no clock and does no I/O, so any race is a list of events that a test can replay. `driver.py`
supplies the events, and `effects.py` carries out the instructions.

Barca owns retries, so Ray never repeats a task. When a worker dies, the job after its last report is
the one that killed it. The jobs after that one never started, and are requeued. So are those of a
worker that retires, which it does between two jobs when the next needs a fresh process.
"""

import signal
from collections import Counter, deque
from math import inf

from barca.errors import InfraError
from barca.planner.node_state import State, Step
from barca.planner.plan import Plan
from barca.planner.planning import input_rows, is_run_here
from barca.planner.records import BREAKPOINT, Failure, Outcome
from barca.runtime import messages
from barca.runtime.dispatch import events as ev
from barca.runtime.dispatch.fusion import StepQueue
from barca.runtime.dispatch.jobs import Jobs
from barca.runtime.dispatch.parallel import BranchQueue
from barca.runtime.dispatch.resources import CapacityShare, Resources
from barca.runtime.dispatch.running_task import (
    Branch,
    Call,
    RunningTask,
    Work,
    Write,
    name_of,
    node_state_of,
    weight_of,
)
from barca.runtime.dispatch.timeouts import (
    CANCEL_GRACE_SECONDS,
    EXIT_HANDLER_SECONDS,
    TIMEOUT_GRACE_SECONDS,
    Timeouts,
)
from barca.runtime.messages import Result
from barca.settings.config import Settings

_MAX_WRITER_CRASHES = 3
_MAX_FALSE_STARTS = 20
_MAX_LOSSES = 5
"""How often a step that was lost with its node runs again for free. It may be what brings the nodes down."""
_CLAIM_RETRY_SECONDS = 0.05
_BUSY_JOBS, _BUSY_SECONDS = 8, 0.05
"""A task counts as busy if it has this many jobs left, and has reported this recently."""
_REMEMBERED_TASKS = 10_000


class Dispatcher:
    def __init__(self, plan: Plan, settings: Settings, limits: ev.Limits, shared_capacity: int = 0) -> None:
        """`shared_capacity` is that of the server whose run this is, if it has one."""
        self._settings = settings
        self._out: list[ev.Instruction] = []
        self._now = 0.0
        self._resources = Resources(limits)
        self._share = CapacityShare(shared_capacity, self._out) if shared_capacity else None
        self._branches = BranchQueue(self._out)
        self._timeouts = Timeouts(settings, self._take_back, self._out)
        self._writes: deque[Write] = deque()
        self._tasks: dict[int, RunningTask] = {}
        self._on_worker: dict[int, int] = {}  # each worker's task
        self._claiming: RunningTask | None = None
        self._names: dict[int, str] = {}  # of finished tasks, for what a step's threads print afterwards
        self._nested_reads: dict[int, set[str]] = {}  # by node, what its steps' own Ray tasks have read
        self._awaited: set[str] = set()  # the nodes that another run is known to be computing
        self._losses = Counter[str]()
        self._cancel_by = inf
        self._last_task = self._false_starts = self._servers = 0
        self.most_at_once = 0
        self._use(plan)

    @property
    def running(self) -> list[str]:
        return [name_of(work) for task in self._tasks.values() if (work := task.current)]

    @property
    def redrawn(self) -> dict[str, str]:
        """The line of each running step that is showing a progress bar. It may hold secrets."""
        return {
            name_of(work): line
            for task in self._tasks.values()
            for (position, _), line in task.redrawn.items()
            if position == task.done and (work := task.current)
        }

    @property
    def cancelled(self) -> bool:
        return self._cancel_by < inf

    @property
    def idle(self) -> bool:
        return not self._tasks and not self._writes

    def handle(self, event: ev.Event) -> list[ev.Instruction]:
        """Apply an event, and return the instructions to carry out, in order."""
        self._now = event.at
        if isinstance(event, ev.Reported):  # the only event that comes once per step
            self._reported(event.worker, event.report)
        else:
            self._apply(event)
        instructions = self._out[:]
        self._out.clear()
        return instructions

    def _apply(self, event: ev.Event) -> None:
        match event:
            case ev.Tick():
                self._advance()
            case ev.Claimed(refused):
                self._claimed(refused)
                self._advance()
            case ev.KeysGrouped(calls):
                self._queue.add_batches(calls)
                self._advance()
            case ev.TaskBegan():
                self._task_began(event)
            case ev.TaskEnded() if event.task in self._tasks:
                self._task_ended(event)
            case ev.Printed():
                self._printed(event)
            case ev.Synced(worker, until) if worker in self._on_worker:
                self._tasks[self._on_worker[worker]].synced = until
            case ev.WorkerDied(worker) if worker in self._on_worker:
                self._crashed(self._on_worker[worker], ev.Cause.CRASHED, "")
            case ev.ExitStatus(worker, status):
                self._fail_crashed(self._on_worker[worker], status)
            case ev.Cancel(at_once):
                self._cancel(at_once)
            case ev.CapacityGranted() if self._share:
                self._share.grant()
            case ev.LimitsChanged(limits):
                self._resources.limits = limits
            case ev.Replanned(plan):
                self._use(plan)

    def _use(self, plan: Plan) -> None:
        limits = self._resources.limits
        self.plan = plan
        self._queue = StepQueue(plan, self._resources, self._settings.dispatch_seconds)
        self._jobs = Jobs(
            plan,
            self._settings.state_folder,
            may_share=min(limits.capacity, limits.pool_size) > 1,
            tasks_may_share=not limits.loses_objects,  # a @task cannot be repeated for its result
        )

    # Starting work.

    def _advance(self) -> None:
        if not self._admit():
            return
        queue, now = self._queue, self._now
        if self._all_reported() and (
            self.cancelled or not (self._branches.head or queue.head() or queue.has_waiting)
        ):
            self._out.append(ev.Done())  # without waiting for Ray to free the workers
            return
        deadlines = [self._timeouts.check(task, now) for task in self._tasks.values()]
        if queue.next_due and queue.next_due > now:  # one that is overdue is waiting for a free slot
            deadlines.append(queue.next_due)
        busy = any(
            task.done and task.unreported > _BUSY_JOBS and now - task.job_began < _BUSY_SECONDS
            for task in self._tasks.values()
        )
        self._out.append(ev.Wait(min(deadlines, default=inf), busy))

    def _all_reported(self) -> bool:
        return not self._writes and not any(task.unreported for task in self._tasks.values())

    def _admit(self) -> bool:
        """Start work while it fits: writes, then branches, then steps. False if a request is unanswered."""
        limits, queue = self._resources.limits, self._queue
        while True:
            head: Work | None = self._writes[0] if self._writes else None
            if not head and not self.cancelled and not (head := self._branches.head):
                queue.refill(self._now)
                if steps := queue.take_ungrouped(idle=self._all_reported()):
                    self._out.append(ev.GroupKeys(steps))
                    return False
                head = queue.head()
            weights = [task.weight for task in self._tasks.values() if not task.waiting]
            weight = weight_of(head, limits.capacity) if head else 1
            free = min(limits.pool_size - len(weights), (limits.capacity - sum(weights)) // weight)
            if free < 1:
                head = None
            if (self._share and not self._share.admits(self._tasks.values(), head)) or head is None:
                return True
            if len(weights) >= self.most_at_once and any(task.is_ending for task in self._tasks.values()):
                return True  # its worker is about to be free, and a further one would repeat its imports
            self.most_at_once = max(self.most_at_once, len(weights) + 1)
            if isinstance(head, Write):
                self._start(RunningTask([self._writes.popleft()], weight))
            elif isinstance(head, Branch):
                time_slice, depth = queue.costs.usual_slice, head.parent.caller.depth + 1
                self._start(RunningTask(self._branches.take(free, time_slice), weight, time_slice, depth))
            else:
                calls, time_slice = queue.take(free)
                self._claiming = RunningTask(list(calls), weight, time_slice)
                self._out.append(ev.Claim([step for call in calls for step in call]))
                return False

    def _claimed(self, refused: frozenset[Step]) -> None:
        """Start the claimed task, less the steps that another run is computing or has just recorded."""
        task, self._claiming = self._claiming, None
        assert task
        calls, task.work = task.work, []
        postponed: list[Call] = []
        reused: list[Step] = []
        after_postponed: set[Step] = set()
        may_reuse = set(filter(self.plan.may_reuse, set(map(node_state_of, calls))))
        for call in calls:
            assert isinstance(call, list)
            node = call[0].node_state.node
            if call[0] in after_postponed:
                pass
            elif refused and not refused.isdisjoint(call):
                if node.id not in self._awaited:
                    self._awaited.add(node.id)
                    self._out.append(ev.Note(f"waiting for {call[0].id}, which another run is computing"))
            else:
                if call[0].node_state in may_reuse and (found := list(filter(self.plan.reuse, call))):
                    reused += found
                    if not (call := [step for step in call if step.state is State.RUNNING]):
                        continue
                # An unwritten input may be lost with its node, and a @task cannot be repeated.
                is_at_risk = node.kind == "task" and self._resources.limits.loses_objects
                if not (is_at_risk and any(step.unsettled for step in call)):
                    task.work.append(call)
                    continue
            postponed.append(call)
            after_postponed.update(call[0].dependents)
        if reused:
            self._out.append(ev.Release(reused))
        self._requeue(postponed, self._now + _CLAIM_RETRY_SECONDS)
        if task.work:
            self._start(task)

    def _start(self, task: RunningTask) -> None:
        number = self._last_task = self._last_task + 1
        self._tasks[number] = task
        first = task.work[0]
        task.gpus = (
            first.parent.caller.gpus if isinstance(first, Branch) else self._resources.hold(task.needs)
        )
        chunk, shared = self._jobs.chunk(task.work, task.time_slice)
        chunk.gpus = ",".join(task.gpus)
        near = first.near if isinstance(first, Write) else 0
        self._out.append(ev.Start(number, node_state_of(first), chunk, task.weight, shared, task.needs, near))

    # What workers report.

    def _task_began(self, event: ev.TaskBegan) -> None:
        if previous := self._on_worker.get(event.worker):  # Ray has yet to say that it ended
            self._returned(previous)
        if not (task := self._tasks.get(event.task)):  # it was given up while its worker was starting
            self._out.append(ev.Kill(event.worker))
            return
        self._on_worker[event.worker], task.worker, task.value = event.task, event.worker, event.value
        task.began = task.job_began = task.announced = event.at
        self._false_starts = 0
        if task.interrupted:
            self._out.append(ev.Interrupt(event.worker))

    def _reported(self, worker: int, report: messages.Report) -> None:
        task = self._tasks.get(number := self._on_worker.get(worker, 0))
        if task and isinstance(report, Result):
            task.job_began = task.announced = self._now
            first = report.outcomes[0] if report.outcomes else None
            if first and not (first.artifact or first.failure or first.not_ready or report.returned):
                task.large = report
            else:
                self._job_ended(task, report)
        elif isinstance(report, messages.NestedReads):
            self._nested_reads.setdefault(report.node, set()).update(report.ids)
            self._out.append(ev.Reply(worker, None))
        elif task and isinstance(report, messages.FanOut):
            self._branches.add(task, report.calls)
        elif task and isinstance(report, messages.Serving):
            stays = not task.interrupted and self._servers < self._resources.limits.max_servers
            self._out.append(ev.Reply(worker, stays))
            if stays:
                self._servers += 1
                self._finish(number)
        elif task and isinstance(report, messages.Retiring):
            # Its jobs are requeued once it has exited, and so has let go of its files and locks.
            task.retiring = True
            task.kill_at = min(task.kill_at, self._now + EXIT_HANDLER_SECONDS)

    def _printed(self, event: ev.Printed) -> None:
        task, position = self._tasks.get(event.task), event.position
        if task and position < len(task.work):
            name = name_of(task.work[position])
            task.redrawn.pop((position, event.stream), None)
            if event.redrawn:
                task.redrawn[position, event.stream] = event.redrawn
        elif not event.task and position:  # from a step's own Ray task, whose worker knows only the node
            name = list(self.plan.states)[position - 1]
        else:
            name = self._names.get(event.task, "")
        if name and event.lines:
            self._out.append(ev.Log(name, event.stream, event.lines, show=True))

    # The end of a job.

    def _job_ended(self, task: RunningTask, result: Result) -> None:
        work = task.work[task.done]
        task.done += 1
        if result.raised and not self.plan.progress.failed:
            self.plan.progress.raised[result.outcomes[0].failure] = result.raised
        if task.timed_out is work:
            _fail_as_timed_out(self._timeouts.error(work), result.outcomes)
        if self._nested_reads and (nested := self._nested_reads.get(node_state_of(work).rank)):
            for outcome in result.outcomes:
                outcome.reads = (*(outcome.reads or ("",)), *sorted(nested))
        if isinstance(work, Branch):
            self._branches.ended(work, result)
        elif isinstance(work, Write):
            self._write_ended(work, result)
        elif not result.outcomes:
            self._requeue([work])
        elif not (result.damaged and self._defer(work, result.damaged)):
            self._call_ended(work, result.outcomes)

    def _call_ended(self, call: Call, outcomes: list[Outcome]) -> None:
        node, again = call[0].node_state.node, []
        self._queue.costs.measured(call[0].node_state.rank, outcomes[0].elapsed * len(call))
        for step, outcome in zip(call, outcomes, strict=True):
            step.attempts += 1
            if not (failure := outcome.failure):
                (self.plan.failed if outcome.not_ready else self.plan.computed)(step, outcome)
                continue
            if self.cancelled:
                again.append(step)
                continue
            if not failure.traceback:
                self._out.append(ev.Log(step.id, "stderr", failure.error.split("\n"), show=False))
            elif step is call[0]:  # the keys of a batch share one traceback
                self._out.append(ev.Log(name_of(call), "stderr", failure.traceback.split("\n"), show=False))
            if step.attempts < node.retries and failure.error != BREAKPOINT:
                again.append(step)
                error = failure.error.partition("\n")[0]
                self._out.append(
                    ev.Note(f"{step.id} failed attempt {step.attempts} of {node.retries}: {error}")
                )
            else:
                self.plan.failed(step, outcome)
        if again:
            delay = node.retry_backoff * again[0].attempts
            self._requeue([again], self._now + delay if delay else None)

    def _defer(self, call: Call, damaged: str) -> bool:
        """Leave a call with a damaged input to the next plan. False if that input is a @task's result."""
        plan = self.plan
        rows = input_rows(call[0].node_state, [step.row for step in call])
        of_tasks = [state.index.ids[row] for state, row in rows if is_run_here(plan, state)]
        if any(not each or plan.cache.record(each).artifact.path == damaged for each in of_tasks):
            return False
        plan.suspect_inputs += rows
        self._out += ev.CheckInputs(rows, damaged), ev.Release(call)
        for step in call:
            plan.defer(step)
        return True

    def _write_ended(self, write: Write, result: Result) -> None:
        step = write.step
        if result.damaged:
            self._out.append(ev.Note(f"{step.id} runs again: its result was lost before it was written"))
            self._out.append(ev.Release([step]))
            self.plan.defer(step)
            return
        written = result.outcomes[0]
        if not step.outcome or (written.failure and self.cancelled):
            return
        if not written.failure:
            step.outcome.artifact = written.artifact
            self.plan.computed(step, step.outcome)
        elif written.failure.worker_exit and write.crashes + 1 < _MAX_WRITER_CRASHES:
            write.crashes += 1
            self._writes.append(write)  # the value is still in the object store
        else:
            self.plan.failed(step, written)

    # The end of a task.

    def _cancel(self, at_once: bool) -> None:
        """Interrupt the steps. The writers of finished steps may use the grace period to finish."""
        self._cancel_by = min(self._cancel_by, self._now + (0 if at_once else CANCEL_GRACE_SECONDS))
        is_late = self._now >= self._cancel_by
        for number, task in list(self._tasks.items()):
            if not is_late and any(isinstance(work, Write) for work in task.work):
                continue
            if is_late and not task.worker:
                self._out.append(ev.Withdraw(number))
                self._finish(number)
                continue
            if not (task.worker or task.interrupted):
                self._out.append(ev.Withdraw(number))
            self._timeouts.interrupt(task, self._cancel_by)
        if is_late:
            self._writes.clear()

    def _task_ended(self, event: ev.TaskEnded) -> None:
        task = self._tasks[event.task]
        if event.cause and task.worker:
            self._crashed(event.task, event.cause, event.error)
            return
        self._false_starts += not task.worker and event.cause is not ev.Cause.LOST
        if self._false_starts > _MAX_FALSE_STARTS:
            raise InfraError(
                f"Ray cannot start a worker: {event.error}",
                "Run `barca engine stop`, then the command again.",
            )
        self._returned(event.task)

    def _returned(self, number: int) -> None:
        """Finish a task that returned normally, and so has put any large result into the object store."""
        task = self._tasks[number]
        if (result := task.large) and isinstance(call := task.work[task.done], list):
            task.large = None
            self._job_ended(task, result)
            if call[0].state is State.COMPUTED:
                self._jobs.add_shared(call[0], task.value)
                self._writes.append(Write(call[0], task.worker))
        if task.worker and task.interrupted:
            self._out.append(ev.Kill(task.worker))  # with whatever the interrupted step left running
        self._finish(number)

    def _crashed(self, number: int, cause: ev.Cause, error: str) -> None:
        task = self._tasks[number]
        task.error = error
        self._out.append(ev.Kill(task.worker))  # which does not change the status of one that is exiting
        if not (work := task.current):
            self._finish(number)
        elif cause is ev.Cause.LOST and self._may_repeat(work):
            self._out.append(ev.Note(f"{name_of(work)} runs again: {error}"))
            self._finish(number)
        elif cause is ev.Cause.CRASHED and not task.interrupted:
            self._out.append(ev.GetExitStatus(task.worker))
        else:
            self._fail_crashed(number, None)

    def _may_repeat(self, work: Work) -> bool:
        """Count that the work was lost with its node, and return whether it may run again for free."""
        self._losses[name := name_of(work)] += 1
        return node_state_of(work).node.kind != "task" and self._losses[name] <= _MAX_LOSSES

    def _fail_crashed(self, number: int, status: int | None) -> None:
        task = self._tasks[number]
        work, ending = task.work[task.done], _describe_exit(status, task.error)
        failure = Failure(f"worker for {name_of(work)} {ending}", worker_exit=ending)
        count = len(work) if isinstance(work, list) else 1
        elapsed = (self._now - task.job_began) / count
        self._job_ended(task, Result([Outcome(failure=failure, elapsed=elapsed) for _ in range(count)]))
        self._finish(number)

    def _finish(self, number: int) -> None:
        """Forget a task: free what it held, requeue its unreported jobs and stop its branches."""
        task = self._tasks.pop(number)
        task.finished = True
        self._resources.free(task.needs, task.gpus)
        self._on_worker.pop(task.worker, None)
        self._names[number] = name_of(task.work[max(task.done - 1, 0)])
        self._names.pop(number - _REMEMBERED_TASKS, None)
        self._take_back(task, task.done)
        self._jobs.release_unneeded()
        if task.waiting:
            self._branches.drop(task)
            grace = CANCEL_GRACE_SECONDS if self.cancelled else TIMEOUT_GRACE_SECONDS
            for other in self._tasks.values():
                if isinstance(first := other.work[0], Branch) and first.parent.caller is task:
                    self._timeouts.interrupt(other, self._now + grace)

    def _take_back(self, task: RunningTask, start: int) -> None:
        rest, task.work = task.work[start:], task.work[:start]
        self._requeue([work for work in rest if isinstance(work, list)])
        self._branches.put_back([work for work in rest if isinstance(work, Branch)])
        self._writes += [work for work in rest if isinstance(work, Write)]

    def _requeue(self, calls: list[Call], not_before: float | None = None) -> None:
        if calls:
            self._out.append(ev.Release([step for call in calls for step in call]))
            self._queue.put_back(calls, not_before)


def _fail_as_timed_out(error: str, outcomes: list[Outcome]) -> None:
    """Replace the outcomes with a timeout, whose traceback shows where the step was interrupted."""
    for outcome in outcomes:
        where = outcome.failure.traceback if outcome.failure else None
        outcome.artifact, outcome.not_ready = None, ""
        outcome.failure = Failure(error, where and where.rpartition("\n")[0])


def _describe_exit(status: int | None, error: str) -> str:
    if status is None:
        return f"was lost: {error}" if error else "was lost"
    if status >= 0:
        return f"exited with code {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"exited with {name}" + (" (possibly the OOM killer: out of memory)" if name == "SIGKILL" else "")
