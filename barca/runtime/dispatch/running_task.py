"""A Ray task in flight, and the kinds of work that it can carry."""

from math import inf
from typing import Any

from barca.planner.node_state import NodeState, Step
from barca.planner.records import Failure
from barca.runtime.dispatch.pool import Worker
from barca.runtime.messages import Result
from barca.store.ledger.logs import Log


class ParallelCall:
    """One call of `parallel`, whose caller waits for a result per branch."""

    def __init__(self, caller: "RunningTask", state: NodeState, name: str, size: int) -> None:
        self.caller, self.node_state, self.name = caller, state, name
        self.results: list[Result | None] = [None] * size
        self.missing = size
        self.cost = 0.0


class Branch:
    def __init__(self, fan: ParallelCall, index: int, call: bytes) -> None:
        self.fan, self.index, self.call = fan, index, call


class Write:
    """Persisting a step's large result from the object store."""

    def __init__(self, step: Step, maker: Worker | None) -> None:
        self.step, self.maker = step, maker
        self.crashes = 0


Work = list[Step] | Branch | Write


class RunningTask:
    def __init__(self, work: list[Work], weight: int, lease: float, depth: int) -> None:
        self.work, self.weight, self.lease, self.depth = work, weight, lease, depth
        self.needs = work[0][0].node_state.node.needs if isinstance(work[0], list) else ()
        self.task = 0
        self.value: Any = None  # the reference to a large result
        self.worker: Worker | None = None
        self.done = 0  # how many jobs have reported
        self.began = 0.0
        self.since = 0.0  # when the present job started
        self.announced = 0.0  # when it was last said to be still running
        self.kill_at = inf
        self.timed_out: Work | None = None
        self.waiting = False  # for its branches, which hold its weight meanwhile
        self.large: Result | None = None  # held until the value is in the object store
        self.retiring = False  # its worker is ending, and starts none of the jobs that are left
        self.over = False

    @property
    def interrupted(self) -> bool:
        return self.kill_at < inf

    @property
    def current(self) -> Work | None:
        is_running = self.worker and not self.retiring and self.done < len(self.work)
        return self.work[self.done] if is_running else None


def node_state_of(work: Work) -> NodeState:
    if isinstance(work, Branch):
        return work.fan.node_state
    return work.step.node_state if isinstance(work, Write) else work[0].node_state


def name_of(work: Work) -> str:
    """What its output is shown under."""
    if isinstance(work, Branch):
        return work.fan.name
    if isinstance(work, Write):
        return work.step.id
    return work[0].id if len(work) == 1 else f"{work[0].node_state.node.id}[{len(work)} keys]"


def log_failure(log: Log, call: list[Step], step: Step, failure: Failure) -> None:
    """A failed attempt ends its step's stderr. The keys of a batch share one traceback."""
    if not failure.traceback:
        log.add(step.id, "stderr", failure.error.split("\n"))
    elif step is call[0]:
        log.add(name_of(call), "stderr", failure.traceback.split("\n"))
