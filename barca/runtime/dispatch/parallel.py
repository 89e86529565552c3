"""The branches of `parallel` calls: which goes next, and answering a caller once all of its have ended."""

from barca.planner.records import Failure, Outcome
from barca.runtime.dispatch.running_task import (
    Branch,
    ParallelCall,
    RunningTask,
    Work,
    name_of,
    node_state_of,
)
from barca.runtime.messages import Result

MAX_DEPTH = 16
"""How deeply `parallel` may nest. Every level holds a waiting process."""


class ParallelCalls:
    def __init__(self) -> None:
        self._stack: list[Branch] = []  # finishing the deepest first bounds the waiting callers

    @property
    def head(self) -> Branch | None:
        return self._stack[-1] if self._stack else None

    def open(self, caller: RunningTask, calls: list[bytes]) -> None:
        work = caller.work[caller.done]
        fan = ParallelCall(caller, node_state_of(work), name_of(work), len(calls))
        branches = [Branch(fan, index, call) for index, call in enumerate(calls)]
        caller.waiting = True
        if caller.depth < MAX_DEPTH:
            self._stack += reversed(branches)
            return
        too_deep = Failure(f"RecursionError: parallel() is nested more than {MAX_DEPTH} deep")
        for branch in branches:
            self.ended(branch, Result([Outcome(failure=too_deep)]))

    def take(self, free_slots: int, lease: float) -> list[Work]:
        """As many branches of one call as should fit in the lease."""
        fan = self._stack[-1].fan
        count = max(1, min(fan.missing // free_slots, int(lease / fan.cost))) if fan.cost else 1
        work: list[Work] = []
        while self._stack and self._stack[-1].fan is fan and len(work) < count:
            work.append(self._stack.pop())
        return work

    def hand_back(self, branches: list[Branch]) -> None:
        self._stack += [branch for branch in reversed(branches) if not branch.fan.caller.over]

    def ended(self, branch: Branch, result: Result) -> None:
        fan = branch.fan
        fan.results[branch.index], fan.cost = result, result.outcomes[0].elapsed
        fan.missing -= 1
        if not fan.missing and fan.caller.worker and not fan.caller.over:
            fan.caller.waiting = False
            fan.caller.worker.send(fan.results)

    def abandon(self, caller: RunningTask) -> None:
        self._stack = [branch for branch in self._stack if branch.fan.caller is not caller]
