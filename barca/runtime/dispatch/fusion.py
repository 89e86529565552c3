"""The queue of ready steps: which go next, and which of them share a Ray task.

A Ray task costs as much as about forty cheap steps, so it carries as many as should fit in a *time
slice*: ready steps, and after each the downstream assets that are sure to run. Costs are measured as
the run goes. A wrong guess costs one time slice at most, since the remaining steps are then requeued.

Steps start in the order in which they became ready, except that a partition key whose own inputs have
just been computed goes first. So each key's chain finishes without waiting for the other keys.
"""

import heapq
from collections import deque
from itertools import count

from barca.planner.node_state import NodeState, State, Step
from barca.planner.nodes import Needs
from barca.planner.plan import Plan
from barca.runtime.dispatch.costs import Costs
from barca.runtime.dispatch.resources import Resources
from barca.runtime.dispatch.running_task import Call

_GUESSED_SLICE = 0.3
"""The part of a time slice that a task gets while the cost of some of its steps is only a guess."""
_FILL = 0.6
"""The part of a time slice to fill. Steps take longer than measured, since the run shares their cores."""
_MAX_JOBS = 2000
_SLACK = 1.1
"""A task may be overfilled to finish a chain, whose last steps would otherwise need a task of their own."""


class StepQueue:
    def __init__(self, plan: Plan, resources: Resources, dispatch_seconds: float) -> None:
        self._plan, self._resources, self._dispatch_seconds = plan, resources, dispatch_seconds
        self.costs = Costs(dispatch_seconds)
        self._chains: deque[Call] = deque()  # keys whose own inputs have just been computed
        self._others: deque[Call] = deque()
        self._parked: dict[Needs, deque[Call]] = {}  # until what they need is free, so that others may pass
        self._front = self._others  # the queue that `head` last returned a call from
        self._delayed: list[tuple[float, int, Call]] = []
        self._order = count()
        self._ungrouped: dict[NodeState, list[Step]] = {}

    @property
    def next_due(self) -> float | None:
        """The time at which the first delayed call may start."""
        return self._delayed[0][0] if self._delayed else None

    @property
    def has_waiting(self) -> bool:
        """Whether any call is waiting for its time or for resources."""
        return bool(self._delayed) or any(self._parked.values())

    def refill(self, now: float) -> None:
        """Queue the steps that the plan has made ready, and the delayed calls whose time has come."""
        while self._delayed and self._delayed[0][0] <= now:
            self._others.append(heapq.heappop(self._delayed)[2])
        ready = self._plan.ready
        while ready:
            step = ready.popleft()
            if step.node_state.node.batch is not None:
                self._ungrouped.setdefault(step.node_state, []).append(step)
            elif step.state is State.DUE:  # otherwise it has run already, in the same task as its input
                self._queue_of(step.node_state).append([step])

    def take_ungrouped(self, idle: bool) -> list[Step] | None:
        """Remove and return the steps of a `batch=` node that can now be grouped into calls, if any.

        That is once all its inputs are written, or else once nothing else can run. `idle` says that
        nothing is running.
        """
        if not self._ungrouped:
            return None
        stuck = idle and not (self.head() or self.has_waiting or self._plan.awaited_sinks)
        for state in self._ungrouped:
            if stuck or not any(link.barrier.steps for link in state.links if link.source is not state):
                return self._ungrouped.pop(state)
        return None

    def add_batches(self, calls: list[Call]) -> None:
        self._others += calls

    def head(self) -> Call | None:
        """Return the next call whose resources are free, and leave it in the queue."""
        freed = [queue for needs, queue in self._parked.items() if self._resources.fits(needs)]
        for queue in (*freed, self._chains, self._others):
            while queue:
                needs = queue[0][0].node_state.node.needs
                if not _due(queue[0]):
                    queue.popleft()
                elif needs and not self._resources.fits(needs):
                    self._parked.setdefault(needs, deque()).append(queue.popleft())
                else:
                    self._front = queue
                    return queue[0]
        return None

    def take(self, free_slots: int) -> tuple[list[Call], float]:
        """Return the calls and the time slice of a task that starts with `head`, and mark them as running."""
        queue, costs = self._front, self.costs
        first = queue[0][0].node_state
        time_slice = longest = costs.time_slice(first.rank, len(queue), self._resources.limits.pool_size)
        # Work worth less than a task of its own is not spread over the free workers.
        share = max(
            -(-len(queue) // free_slots),
            int(self._dispatch_seconds / costs.of(first.rank)) if costs.is_measured(first.rank) else 1,
        )
        calls: list[Call] = []
        inputs_here: dict[Step, int] = {}
        filled = 0.0
        following: list[Call] = []
        while True:
            slack = _SLACK if following else 1
            if calls and (filled >= time_slice * _FILL * slack or len(calls) >= _MAX_JOBS * slack):
                break
            if following:
                call = following.pop()
            elif queue and share and (not calls or _may_join(queue[0][0].node_state, first)):
                call, share = _due(queue.popleft()), share - 1
            else:
                break
            if not call:
                continue
            for step in call:
                self._plan.start(step)
            calls.append(call)
            state = call[0].node_state
            filled += costs.of(state.rank)
            if longest == costs.usual_slice and not costs.is_measured(state.rank):
                time_slice = longest * _GUESSED_SLICE
            if state.node.batch is not None or state.in_sinks:
                continue
            for downstream in call[0].dependents[:_MAX_JOBS]:
                inputs_here[downstream] = inputs_here.get(downstream, 0) + 1
                node = downstream.node_state.node
                if (
                    downstream.state is State.DUE
                    and inputs_here[downstream] == downstream.unavailable
                    and node.is_cached
                    and node.batch is None
                    and _may_share_worker(downstream.node_state, first)
                ):
                    following.append([downstream])
        return calls, time_slice

    def put_back(self, calls: list[Call], not_before: float | None = None) -> None:
        """Requeue calls that did not start or are to be retried: at the front, or for a later time."""
        for call in calls if not_before is not None else reversed(calls):
            for step in call:
                self._plan.reset(step)
            if call[0].unavailable:
                continue  # it followed its input in a task, and is ready again when that is computed
            if not_before is None:
                self._queue_of(call[0].node_state).appendleft(call)
            else:
                heapq.heappush(self._delayed, (not_before, next(self._order), call))

    def _queue_of(self, state: NodeState) -> deque[Call]:
        follows_its_key = any(link.per_key and not link.listing for link in state.links)
        return self._chains if follows_its_key else self._others


def _due(call: Call) -> Call:
    return [step for step in call if step.state is State.DUE]


def _may_join(state: NodeState, first: NodeState) -> bool:
    """Assets may share a Ray task with each other. A task or a sensor shares one only among its own keys."""
    both_cached = state.node.is_cached and first.node.is_cached
    return (state is first or both_cached) and _may_share_worker(state, first)


def _may_share_worker(state: NodeState, other: NodeState) -> bool:
    one, two = state.node, other.node
    return one.weight == two.weight and one.needs == two.needs and not (one.isolated or two.isolated)
