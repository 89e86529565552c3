"""The failures that are part of a node's state, as `barca status` and the web UI show them.

A step's failure lasts until the step succeeds. If the step has succeeded before, the failure also ends when
its code, its inputs or a file that it read changes: the step is then cached or stale, for that reason.
A sink's failure lasts until the sink is written, or the step has to run again anyway.
"""

from collections.abc import Iterable

from barca.planner.node_state import NodeState
from barca.planner.observed import MISSED
from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT, Record
from barca.planner.staleness import changed_reads
from barca.store.cache import Cache
from barca.store.ledger.history import records_of_run
from barca.store.sinks.failures import sink_failures


def failed_rows(cache: Cache, state: NodeState) -> dict[int, Record]:
    """Return the failure of each of a node's rows that has one, in the order of the rows."""
    if state.node.kind == "check":
        return dict(sorted(state.failures.items()))
    by_key = {record.key: record for record in cache.ledger.last_failures(state.node.id)}
    unwritten = sink_failures(cache.ledger, state.node.id) if state.node.sinks else {}
    found = {}
    for row in state.rows if (by_key or unwritten) and state.has_keys else ():
        key = state.keys.label(row)
        own, of_sink = by_key.get(key), unwritten.get(key) or unwritten.get("")
        if own and _lasts(cache, state, row, own):
            found[row] = own
        elif of_sink and (is_served(state, row) or not state.node.is_cached):
            found[row] = of_sink
    return found


def polls_not_ready(cache: Cache, state: NodeState) -> list[Record]:
    """Return the polls at which a sensor was not ready, in the last run that polled it."""
    node = state.node
    if node.kind != "sensor" or not (last := cache.history(node.id).last):
        return []
    polls: Iterable[Record] = [cache.record(last)]
    run = cache.ledger.run(last >> RUN_SHIFT) if node.dimensions else None
    if run and (run.skipped or run.status != "success"):
        polls = records_of_run(cache.ledger, run.number)
    return [poll for poll in polls if poll.node == node.id and poll.outcome.not_ready]


def failed_checks(plan: Plan, state: NodeState) -> list[NodeState]:
    """Return the checks of a node that have failed on any of its current results."""
    checks = map(plan.states.get, plan.scope.graph.checks.get(state.node.id, ()))
    return [check for check in checks if check and check.failures]


def held_rows(plan: Plan, state: NodeState) -> dict[int, Record]:
    """Return the rows of a node that a blocking check holds back, each with the first such failure."""
    checks = [check for check in failed_checks(plan, state) if check.node.blocking]
    return dict(sorted({row: each for check in checks[::-1] for row, each in check.failures.items()}.items()))


def is_served(state: NodeState, row: int) -> bool:
    """Return whether a run would take this row's result from the cache."""
    return state.node.is_cached and state.opened and row not in state.steps


def _lasts(cache: Cache, state: NodeState, row: int, failure: Record) -> bool:
    if not (results := cache.candidates(failure.node, failure.key)):
        return True
    # A teammate's success does not clear the ledger's note of a failure.
    if failure.definition != state.definition or cache.record(results[0][1]).created > failure.created:
        return False
    if not state.node.is_cached:
        return True
    tokens = (link.token(row) or "" for link in state.links)
    return (
        state.opened
        and all(map(str.startswith, tokens, failure.inputs))
        and changed_reads(cache, state, failure.outcome.reads) <= MISSED.keys()
    )
