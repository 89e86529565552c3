"""The dispatcher's record of a Ray task, and the three kinds of work that a task can carry."""

from math import inf
from typing import Any

from barca.planner.node_state import NodeState, Step
from barca.runtime.messages import Result

Call = list[Step]
"""One call of a node's function: a step, or the steps of a batch."""


class ParallelCall:
    """One call of `parallel`, whose caller waits for a result per branch."""

    def __init__(self, caller: "RunningTask", size: int) -> None:
        work = caller.work[caller.done]
        self.caller, self.node_state, self.name = caller, node_state_of(work), name_of(work)
        self.results: list[Result | None] = [None] * size
        self.missing = size
        self.branch_seconds = 0.0  # how long the last branch took


class Branch:
    """One of the functions that were given to `parallel`."""

    def __init__(self, parent: ParallelCall, index: int, pickled: bytes) -> None:
        self.parent, self.index, self.pickled = parent, index, pickled


class Write:
    """The writing of a step's large result from the object store to its artifact."""

    def __init__(self, step: Step, near: int) -> None:
        self.step = step
        self.near = near  # the worker that computed it
        self.crashes = 0


Work = Call | Branch | Write


class RunningTask:
    """A Ray task from its submission to its end. Its worker runs the jobs in `work` in order."""

    def __init__(self, work: list[Work], weight: int, time_slice: float = 0, depth: int = 0) -> None:
        self.work, self.weight, self.time_slice = work, weight, time_slice
        self.depth = depth  # how many calls of `parallel` it is nested in
        self.needs = work[0][0].node_state.node.needs if isinstance(work[0], list) else ()
        self.gpus: list[str] = []  # those that it was given, or for a branch those of its step
        self.worker = 0  # until it has begun
        self.value: Any = None  # the reference to the large result that it may return
        self.done = 0  # how many jobs have reported
        self.began = 0.0
        self.job_began = 0.0
        self.announced = 0.0  # when the user was last told that the job is still running
        self.redrawn: dict[tuple[int, str], str] = {}  # a progress bar's line, by job and stream
        self.sync_asked = self.synced = -inf
        self.kill_at = inf
        self.timed_out: Work | None = None
        self.error = ""  # Ray's, if the task crashed
        self.large: Result | None = None  # a report that is held until its value is in the object store
        self.waiting = False  # for its branches, which use its weight meanwhile
        self.retiring = False  # its worker is exiting, and starts none of the remaining jobs
        self.finished = False

    @property
    def interrupted(self) -> bool:
        return self.kill_at < inf

    @property
    def unreported(self) -> int:
        return len(self.work) - self.done

    @property
    def is_ending(self) -> bool:
        """Whether all jobs have reported, and the worker stays to take another task."""
        return not (self.unreported or self.retiring or self.interrupted)

    @property
    def current(self) -> Work | None:
        """The job that the worker is running, as far as its reports show."""
        return self.work[self.done] if self.worker and not self.retiring and self.unreported else None


def node_state_of(work: Work) -> NodeState:
    if isinstance(work, list):
        return work[0].node_state
    return work.step.node_state if isinstance(work, Write) else work.parent.node_state


def weight_of(work: Work, capacity: int) -> int:
    """Return the work's weight. One above the capacity counts as all of it, and so runs alone."""
    return 1 if isinstance(work, Write) else min(node_state_of(work).node.weight, capacity)


def name_of(work: Work) -> str:
    """Return the name under which the work's output is shown."""
    if isinstance(work, Branch):
        return work.parent.name
    if isinstance(work, Write):
        return work.step.id
    return work[0].id if len(work) == 1 else f"{work[0].node_state.node.id}[{len(work)} keys]"
