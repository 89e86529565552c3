"""Which steps go next, and which of them share a Ray task.

A Ray task costs about forty cheap steps, so one carries as many as should fit in a *lease*: ready
steps, and behind each the assets that are sure to run once it has. Costs are measured as the run
goes. A guess that proves wrong costs one lease at most, since the rest is then handed back.

Steps start in the order they became ready, except that a key whose own inputs have just been made
goes first, so each key's chain finishes without waiting for the other keys.
"""

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterable

from barca.planner.node_state import NodeState, State, Step
from barca.planner.nodes import Needs
from barca.planner.plan import Plan
from barca.runtime.dispatch.batching import Ask, group
from barca.runtime.dispatch.costs import Costs
from barca.runtime.dispatch.resources import ResourceLimits
from barca.store.ledger.locks import Locks, claims_place

_GUESSED_LEASE = 0.3
"""The share of a lease that a chunk gets while the cost of some of its steps is only a guess."""
_FILL = 0.6
"""Of a lease. Steps take longer than they measure, since the run shares the cores with them."""
_MAX_JOBS = 2000
_SLACK = 1.1
"""A task may be overfilled to finish a chain, whose last steps would otherwise need a task of their own."""
_CLAIM_RETRY_SECONDS = 0.05
Call = list[Step]


class Fusion:
    def __init__(
        self,
        plan: Plan,
        locks: Locks,
        room: ResourceLimits,
        dispatch_seconds: float,
        ask: Ask,
        on_wait: Callable[[Step], None],
        distant: bool,
    ) -> None:
        self._distant = distant
        self._plan, self._locks, self.room, self._ask = plan, locks, room, ask
        self.costs = Costs(dispatch_seconds)
        self._dispatch_seconds = dispatch_seconds
        self._chains: deque[Call] = deque()
        self._queue: deque[Call] = deque()
        self._parked: dict[Needs, deque[Call]] = {}  # until what they need is free, so that others may pass
        self._front = self._queue
        self._later: list[tuple[float, int, Call]] = []
        self._ungrouped: dict[NodeState, list[Step]] = {}
        self._claim_places: dict[NodeState, int] = {}
        self._on_wait = on_wait
        self.before_task: Callable[[NodeState], None] | None = None

    @property
    def next_due(self) -> float | None:
        return self._later[0][0] if self._later else None

    @property
    def has_parked(self) -> bool:
        return any(self._parked.values())

    def weight(self, state: NodeState) -> int:
        return min(state.node.weight, self.room.capacity)

    def head(self, idle: bool) -> Call | None:
        """The call that is next in line. `idle` says that nothing is running."""
        self._gather(idle)
        freed = [queue for needs, queue in self._parked.items() if self.room.fits(needs)]
        for queue in (*freed, self._chains, self._queue):
            while queue:
                needs = queue[0][0].node_state.node.needs
                if not _due(queue[0]):
                    queue.popleft()
                elif needs and not self.room.fits(needs):
                    self._parked.setdefault(needs, deque()).append(queue.popleft())
                else:
                    self._front = queue
                    return queue[0]
        return None

    def take(self, free_slots: int) -> tuple[list[Call], float]:
        """The calls of the next task, now claimed and started, and its lease."""
        queue, costs = self._front, self.costs
        first = queue[0][0].node_state
        lease = longest = costs.lease(first.rank, len(queue), self.room.pool_size)
        # Work worth less than a task of its own is not spread over the free workers.
        share = max(
            -(-len(queue) // free_slots),
            int(self._dispatch_seconds / costs.of(first.rank)) if costs.is_measured(first.rank) else 1,
        )
        calls: list[Call] = []
        inputs_here: dict[Step, int] = {}
        budget = 0.0
        following: list[Call] = []
        while True:
            slack = _SLACK if following else 1
            if calls and (budget >= lease * _FILL * slack or len(calls) >= _MAX_JOBS * slack):
                break
            if following:
                call = following.pop()
            elif queue and share and (not calls or self._may_join(queue[0][0].node_state, first)):
                call, share = queue.popleft(), share - 1
            else:
                break
            call = self._claimed(call)
            if not call:
                continue
            calls.append(call)
            state = call[0].node_state
            budget += costs.of(state.rank)
            if longest == costs.usual_lease and not costs.is_measured(state.rank):
                lease = longest * _GUESSED_LEASE
            for below in (
                call[0].dependents[:_MAX_JOBS] if state.node.batch is None and not state.in_sinks else ()
            ):
                inputs_here[below] = inputs_here.get(below, 0) + 1
                fusable = below.node_state.node.is_cached and below.node_state.node.batch is None
                if (
                    below.state is State.DUE
                    and inputs_here[below] == below.unavailable
                    and fusable
                    and _may_share_worker(below.node_state, first)
                ):
                    following.append([below])
        return calls, lease

    def hand_back(self, calls: list[Call], delay: float = 0) -> None:
        """These calls did not start, or are to be tried again after `delay` seconds."""
        self.release(step for call in calls for step in call)
        for call in reversed(calls):
            for step in call:
                self._plan.reset(step)
            if call[0].unavailable:
                continue  # it was fused behind another, and is ready again when that one is made
            if delay:
                heapq.heappush(self._later, (time.monotonic() + delay, id(call), call))
            else:
                (self._chains if _follows_its_key(call[0].node_state) else self._queue).appendleft(call)

    def release(self, steps: Iterable[Step]) -> None:
        self._locks.release(*[self._claim_place(step) for step in steps if step.node_state.reusable])

    def _gather(self, idle: bool) -> None:
        ready, now = self._plan.ready, time.monotonic()
        while self._later and self._later[0][0] <= now:
            self._queue.append(heapq.heappop(self._later)[2])
        while ready:
            step = ready.popleft()
            if step.node_state.node.batch is not None:
                self._ungrouped.setdefault(step.node_state, []).append(step)
            elif step.state is State.DUE:  # or it has run already, fused behind its input
                (self._chains if _follows_its_key(step.node_state) else self._queue).append([step])
        # A batch is grouped once all its keys are decided and its inputs are written.
        stuck = idle and not (self._chains or self._queue or self._later or self._plan.awaited_sinks)
        stuck = stuck and not self.has_parked
        for state, steps in list(self._ungrouped.items()):
            if stuck or not any(link.barrier.steps for link in state.links):
                del self._ungrouped[state]
                by_index = {step.row: step for step in steps}
                batch = self._plan.scope.batch.get(state.node.id) or state.node.batch or 1
                self._queue += [
                    [by_index[i] for i in call] for call in group(state, sorted(by_index), batch, self._ask)
                ]
                stuck = False

    def _may_join(self, state: NodeState, first: NodeState) -> bool:
        """Only the keys of one task or sensor share a Ray task; assets of one weight all may."""
        both_cached = state.node.is_cached and first.node.is_cached
        return (state is first or both_cached) and _may_share_worker(state, first)

    def _claimed(self, call: Call) -> Call:
        """The steps of the call that are this run's to compute. Another run may be on them, or be done."""
        plan = self._plan
        call = _due(call)
        if call and call[0].node_state.reusable:
            for step in call:
                if not self._locks.take(self._claim_place(step)):
                    self._on_wait(call[0])
                    self.hand_back([call], _CLAIM_RETRY_SECONDS)
                    return []
            if reused := list(filter(plan.reuse, call)):
                self.release(reused)
                call = _due(call)
        if (
            self._distant
            and call
            and call[0].node_state.node.kind == "task"
            and any(s.unsettled for s in call)
        ):
            # An input that is not written yet may be lost with its node, and the task cannot be repeated.
            self.hand_back([call], _CLAIM_RETRY_SECONDS)
            return []
        if self.before_task and call and call[0].node_state.node.kind == "task":
            self.before_task(call[0].node_state)
        for step in call:
            plan.start(step)
        return call

    def _claim_place(self, step: Step) -> int:
        state = step.node_state
        if state not in self._claim_places:
            self._claim_places[state] = claims_place(
                state.node.id, state.definition if state.node.dimensions else step.run_hash
            )
        return self._claim_places[state] + step.row


def _due(call: Call) -> Call:
    return [step for step in call if step.state is State.DUE]


def _may_share_worker(state: NodeState, other: NodeState) -> bool:
    one, two = state.node, other.node
    return one.weight == two.weight and one.needs == two.needs and not (one.isolated or two.isolated)


def _follows_its_key(state: NodeState) -> bool:
    return any(link.per_key and not link.listing for link in state.links)
