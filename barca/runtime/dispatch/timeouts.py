"""The deadlines of a running task: the end of its time slice, its step's timeout, and a grace period.

A step is stopped in two stages. An interrupt raises `KeyboardInterrupt` in it, so that its `finally`
blocks run. If it has not ended after a grace period, its worker is killed.
"""

from collections.abc import Callable
from math import inf

from barca.runtime.dispatch.events import Instruction, Interrupt, Kill, Note, Sync
from barca.runtime.dispatch.running_task import RunningTask, Work, Write, name_of, node_state_of
from barca.settings.config import Settings

TIMEOUT_GRACE_SECONDS = 2
CANCEL_GRACE_SECONDS = 10
EXIT_HANDLER_SECONDS = 10
_KILL_AGAIN_SECONDS = 0.05


class Timeouts:
    def __init__(
        self, settings: Settings, take_back: Callable[[RunningTask, int], None], out: list[Instruction]
    ) -> None:
        """`take_back` requeues a task's jobs from a position on."""
        self._interval, self._take_back, self._out = settings.progress_seconds or inf, take_back, out
        self._default = settings.timeout_seconds

    def error(self, work: Work) -> str:
        """Return the error of a step that ran past its limit."""
        return f"TimeoutError: {name_of(work)} ran past {self._describe_limit(work)}"

    def interrupt(self, task: RunningTask, kill_at: float) -> None:
        """Interrupt the task, now or as soon as it begins, and kill it if it outlasts `kill_at`."""
        if not task.interrupted and task.worker:
            self._out.append(Interrupt(task.worker))
        task.kill_at = min(task.kill_at, kill_at)

    def check(self, task: RunningTask, now: float) -> float:
        """Act on the task's deadlines that have passed, and return when to check again."""
        if task.interrupted:
            if now >= task.kill_at and task.worker:
                self._out.append(Kill(task.worker))
            return max(task.kill_at, now + _KILL_AGAIN_SECONDS)
        if not (work := task.current):
            return inf
        slice_ends = task.began + task.time_slice if task.unreported > 1 else inf
        limit = inf if task.large or isinstance(work, Write) else self._limit(work)
        deadline = min(slice_ends, task.job_began + limit)
        if now < deadline:
            if now >= task.announced + self._interval:
                task.announced = now
                text = f"still running ({now - task.job_began:.0f}s): {name_of(work)}"
                if limit < inf and not isinstance(work, Write):
                    text += f", until {self._describe_limit(work)}"
                self._out.append(Note(text))
            return min(deadline, task.announced + self._interval)
        if task.synced < deadline:
            # The run itself may have been held up, or a report be on its way from another node.
            if task.sync_asked < deadline:
                task.sync_asked = now
                self._out.append(Sync(task.worker, now))
            return inf
        if task.synced >= slice_ends:
            # The worker checks the time after each report. So of the jobs that have not reported by
            # now, only the first can have started, and the rest can be requeued without asking it.
            self._take_back(task, task.done + 1)
        else:
            task.timed_out = work
            self.interrupt(task, now + TIMEOUT_GRACE_SECONDS)
        return now

    def _limit(self, work: Work) -> float:
        own = node_state_of(work).node.timeout_seconds
        return (self._default if own is None else own) or inf

    def _describe_limit(self, work: Work) -> str:
        if own := node_state_of(work).node.timeout_seconds:
            return f"its timeout_seconds={own:g} (raise it, or make it None for no limit)"
        return (
            f"the default limit of {self._default:g}s (give it timeout_seconds=, with None for no limit, "
            "or set [execution] timeout_seconds in barca.toml)"
        )
