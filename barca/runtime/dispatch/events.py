"""The events that go into the dispatcher, and the instructions that come out of it.

Each event carries its time in `at`, from a monotonic clock. Tasks and workers go by positive numbers:
the dispatcher numbers the tasks, and the pool its workers.

`Claim`, `GroupKeys` and `GetExitStatus` are requests. The answer to one must be the next event.
"""

from enum import Enum
from typing import Any

from msgspec import Struct

from barca.planner.node_state import NodeState, Step
from barca.planner.nodes import Needs
from barca.planner.plan import Plan
from barca.runtime.messages import Chunk, Report


class Limits(Struct, frozen=True):
    """How much a run may hand to its pool at once, and what it may rely on there."""

    pool_size: int  # tasks
    capacity: int  # the sum of their weights
    totals: dict[str, float] = {}  # of other resources, where the default is 1
    min_tasks: int = 1  # this many tasks fit, whatever resources they ask for
    max_servers: int = 0  # workers that may stay idle because a task left a server running in them
    loses_objects: bool = False  # whether a value in the object store can vanish with its node
    gpus: list[str] = []  # the names of those that the run hands out itself


class Event(Struct, kw_only=True, gc=False):
    at: float


class Tick(Event):
    """Start what fits and check the deadlines. This ends, after any requests, in `Wait` or `Done`."""


class Cancel(Event):
    """The user interrupted the run. Unless `at_once` is set, steps get a grace period."""

    at_once: bool = False


class Replanned(Event):
    """The last plan is done but a result was lost, so the run continues with this plan."""

    plan: Plan


class TaskBegan(Event):
    """A worker has started a task. `value` refers to the large result that the task may return."""

    worker: int
    task: int
    value: Any = None


class Reported(Event):
    """A worker sent this report."""

    worker: int
    report: Report


class Printed(Event):
    """The job at this position of a task printed these lines."""

    stream: str
    task: int
    position: int
    lines: list[str]
    redrawn: str = ""  # what a progress bar shows on the line after them, which is not redacted yet


class Synced(Event):
    """Every report that the worker sent before `until` has been delivered."""

    worker: int
    until: float


class WorkerDied(Event):
    """A worker's connection closed, and all its reports have been delivered."""

    worker: int


class Cause(Enum):
    """Why a task ended with an error."""

    CRASHED = "its worker died"
    RAISED = "Barca's own code raised, in a worker that is still alive"
    LOST = "its node left or it was withdrawn, through no fault of its steps"


class TaskEnded(Event):
    """A Ray task is over, and all its reports have been delivered. With no error, `cause` is None."""

    task: int
    cause: Cause | None = None
    error: str = ""


class LimitsChanged(Event):
    """The cluster has grown or shrunk."""

    limits: Limits


class CapacityGranted(Event):
    """The server has granted the weight that `ReportCapacity` asked for."""


class Claimed(Event):
    """The answer to `Claim`. Another run is computing the `refused` steps."""

    refused: frozenset[Step] = frozenset()


class KeysGrouped(Event):
    """The answer to `GroupKeys`: the steps of each call."""

    calls: list[list[Step]]


class ExitStatus(Event):
    """The answer to `GetExitStatus`: an exit code, minus a signal's number, or None if it is unknown."""

    worker: int
    status: int | None


class Instruction(Struct):
    pass


class Start(Instruction):
    """Submit a Ray task, if possible on the node of the worker `near`."""

    task: int
    node_state: NodeState  # of its first job
    chunk: Chunk
    weight: int
    shared: list[Any]  # references to its inputs in the object store
    needs: Needs
    near: int


class Withdraw(Instruction):
    """Cancel a task that has not begun. A pool whose tasks never wait long may ignore this."""

    task: int


class Reply(Instruction):
    """Send a worker the answer that it is waiting for."""

    worker: int
    message: object


class Interrupt(Instruction):
    """Raise `KeyboardInterrupt` in the step that a worker is running."""

    worker: int


class Kill(Instruction):
    """Kill a worker, and the processes that its steps started."""

    worker: int


class Sync(Instruction):
    """Deliver what the worker sent before `until`, and then `Synced`."""

    worker: int
    until: float


class GetExitStatus(Instruction):
    """Find out how a dead worker ended."""

    worker: int


class Claim(Instruction):
    """Lock these steps, so that no other run computes them too."""

    steps: list[Step]


class Release(Instruction):
    """Unlock these steps, which this run is not computing for now."""

    steps: list[Step]


class GroupKeys(Instruction):
    """Divide these steps of a `batch=` node into calls, which may take the user's code."""

    steps: list[Step]


class CheckInputs(Instruction):
    """Find out which of these results are lost, given that the artifact at `damaged` is."""

    rows: list[tuple[NodeState, int]]
    damaged: str


class ReportCapacity(Instruction):
    """Tell the server how the weight that the run holds has changed, and ask for `wanted` more."""

    change: int
    wanted: int = 0
    step: str = ""


class Log(Instruction):
    """Add lines to a step's log. With `show`, the user also sees them now."""

    step: str
    stream: str
    lines: list[str]
    show: bool


class Note(Instruction):
    """Tell the user something."""

    text: str


class Wait(Instruction):
    """Wait for events, and send a `Tick` by `until`. `busy` says that many reports are about to arrive."""

    until: float
    busy: bool = False


class Done(Instruction):
    """Nothing is left to do for this plan, unless its sinks make more steps ready."""
