"""The queue of the branches of `parallel` calls, and the collection of their results."""

from barca.planner.records import Failure, Outcome
from barca.runtime.dispatch.events import Instruction, Reply
from barca.runtime.dispatch.running_task import Branch, ParallelCall, RunningTask, Work
from barca.runtime.messages import Result

MAX_DEPTH = 16
"""How deeply `parallel` may nest. Every level holds a waiting process."""


class BranchQueue:
    def __init__(self, out: list[Instruction]) -> None:
        self._out = out
        self._stack: list[Branch] = []  # finishing the deepest first bounds the number of waiting callers

    @property
    def head(self) -> Branch | None:
        return self._stack[-1] if self._stack else None

    def add(self, caller: RunningTask, calls: list[bytes]) -> None:
        """Queue the branches that the caller's current job gave to `parallel`."""
        parent = ParallelCall(caller, len(calls))
        branches = [Branch(parent, index, call) for index, call in enumerate(calls)]
        caller.waiting = True
        if caller.depth < MAX_DEPTH:
            self._stack += reversed(branches)
            return
        too_deep = Failure(f"RecursionError: parallel() is nested more than {MAX_DEPTH} deep")
        for branch in branches:
            self.ended(branch, Result([Outcome(failure=too_deep)]))

    def take(self, free_slots: int, time_slice: float) -> list[Work]:
        """Remove and return as many branches of one call as should fit in the time slice."""
        parent = self._stack[-1].parent
        fitting = int(time_slice / parent.branch_seconds) if parent.branch_seconds else 1
        count = max(1, min(parent.missing // free_slots, fitting))
        work: list[Work] = []
        while self._stack and self._stack[-1].parent is parent and len(work) < count:
            work.append(self._stack.pop())
        return work

    def put_back(self, branches: list[Branch]) -> None:
        self._stack += [branch for branch in reversed(branches) if not branch.parent.caller.finished]

    def ended(self, branch: Branch, result: Result) -> None:
        """Keep a branch's result, and answer the caller once it has them all."""
        parent, caller = branch.parent, branch.parent.caller
        parent.results[branch.index], parent.branch_seconds = result, result.outcomes[0].elapsed
        parent.missing -= 1
        if not parent.missing and not caller.finished:
            caller.waiting = False
            self._out.append(Reply(caller.worker, parent.results))

    def drop(self, caller: RunningTask) -> None:
        """Forget the queued branches of a caller that has ended."""
        self._stack = [branch for branch in self._stack if branch.parent.caller is not caller]
