"""Data checks in a plan: the gate between a result and its readers, and what a failure leaves behind.

A check is a cached step that reads one node. No other hash includes it, so adding or editing one
computes nothing else again. A node with blocking checks has a second table, its *gate*, in which
nothing runs: a row of it settles once the node's row and those of the checks have. Readers take
their values from the node, but wait for the gate. The gate also has the node's sinks.

A preview runs no check, so it takes each to pass unless it has failed on that very result.
"""

from barca.planner.cache_reader import CacheReader
from barca.planner.graph import Graph
from barca.planner.lookup import changed_reads
from barca.planner.node_state import NodeState, State, Step
from barca.planner.partition_index import PartitionIndex
from barca.planner.records import Record
from barca.planner.wiring import Wiring


class CheckBarrier(NodeState):
    def __init__(self, wiring: Wiring, checked: NodeState, previewing: bool) -> None:
        super().__init__(wiring, checked.rank, {})
        self.checked, self._previewing = checked, previewing
        self.checks: list[NodeState] = []
        checked.barrier = self
        self._open_after(checked)

    def add_check(self, check: NodeState) -> None:
        self.checks.append(check)
        self._open_after(check)

    @property
    def failed_check(self) -> str:
        """The id of a check that has failed, if any."""
        return next((check.node.id for check in self.checks if check.failures), "")

    def take_keys(self) -> None:
        self.keys, self.selected = self.checked.keys, self.checked.selected
        self.index = PartitionIndex(len(self.keys))

    def unsettled_rows(self) -> list[int]:
        return sorted({row for state in (self.checked, *self.checks) for row in state.steps})

    def hold(self, step: Step) -> None:
        """Make the step wait for its row of the node and of each check, or block it."""
        row = step.row
        waits = [self.checked] if self._previewing else [self.checked, *self.checks]
        for above in filter(None, (state.steps.get(row) for state in waits)):
            if above.state in (State.FAILED, State.BLOCKED):
                step.state = State.BLOCKED
            above.dependents.append(step)
            step.unsettled += 1
        if self._previewing and any(row in check.failures for check in self.checks):
            step.state = State.BLOCKED
        if made := self.checked.steps.get(row):
            step.run_hash, step.by_value = made.run_hash, made.by_value

    def _open_after(self, state: NodeState) -> None:
        state.awaiting_open.append(self)
        self.blockers += 1


def barrier_of(state: NodeState, graph: Graph, previewing: bool) -> CheckBarrier:
    outlet = state.barrier
    return (
        outlet
        if isinstance(outlet, CheckBarrier)
        else CheckBarrier(graph.wirings[state.node.id], state, previewing)
    )


def since_failure(cache: CacheReader, step: Step, tokens: list[str], ids: list[int]) -> list[int]:
    """Of a check's passes, those that no later failure on the same result has overruled.

    The failure stays in the table until the row settles. A check that failed before its input was
    written knew only the input's run hash, which is the start of its token.
    """
    state = step.node_state
    for run_hash, record_id in cache.failures(state.node.id, step.key):
        if run_hash == step.run_hash and _stands(cache, state, failure := cache.record(record_id), tokens[0]):
            state.failures[step.row] = failure
            return [each for each in ids if cache.record(each).created > failure.created]
    return ids


def _stands(cache: CacheReader, state: NodeState, failure: Record, token: str) -> bool:
    return token.startswith(failure.inputs[0]) and not changed_reads(cache, state, failure.outcome.reads)
