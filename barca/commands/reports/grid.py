"""Every key of a node with its state, compactly enough for a million of them."""

from itertools import groupby

from barca.commands.reports.failures import failed_rows, open_rows, standing_failures
from barca.commands.reports.wording import Document
from barca.planner.keys import text_of
from barca.planner.node_state import NodeState
from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT
from barca.store.ledger.ledger import Ledger


def planned_states(ledger: Ledger, plan: Plan, state: NodeState, going: set[int]) -> list[str]:
    """`going` are the numbers of the runs that were going before the plan was made."""
    if not state.has_keys:
        return []
    keys, node = state.keys, state.node
    states = ["cached"] * len(keys)
    with_result = "stale" if node.is_cached else "ran"
    for row in open_rows(state):
        results = ledger.candidates(node.id, keys.label(row)) if state.results else []
        if not results:
            states[row] = "never_run"
        elif not (node.is_cached and results[0][1] >> RUN_SHIFT in going):  # or it is newer than the plan
            states[row] = with_result
    for row in failed_rows(state, standing_failures(ledger, plan)):
        states[row] = "failed"
    return states


def first_states(ledger: Ledger, plan: Plan, node_state: NodeState, going: set[int]) -> list[str] | None:
    """The same with no key planned, which is enough if every result is of a run that is `going`."""
    if not node_state.has_keys:
        return None
    node, labels, states = node_state.node.id, [], []
    for label in map(node_state.keys.label, range(len(node_state.keys))):
        results = ledger.candidates(node, label) if node_state.results else []
        if results and results[0][1] >> RUN_SHIFT not in going:
            return None
        labels.append(label)
        states.append("cached" if results else "never_run")
    failed = standing_failures(ledger, plan)[node]
    return ["failed" if label in failed else state for label, state in zip(labels, states, strict=True)]


def grid_report(node_state: NodeState, states: list[str], known_keys: str) -> Document:
    """`states` is run-length encoded, in the order of the product of `axes`.

    `axes` is left out when their digest is `known_keys`, since the asker has them.
    """
    if not node_state.has_keys:
        return {"digest": "", "axes": [], "states": [], "keys_known": False}
    keys = node_state.keys
    report = {
        "digest": keys.digest,
        "keys_known": True,
        "states": [[state, len(list(rows))] for state, rows in groupby(states)],
    }
    if keys.digest != known_keys:
        report["axes"] = [
            {"name": name, "keys": list(map(text_of, axis))} for name, axis in keys.axes.items()
        ]
    return report
