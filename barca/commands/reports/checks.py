"""What the reports say of data checks."""

from barca.commands.reports.wording import Document
from barca.errors import StepFailed
from barca.planner.graph import Graph
from barca.planner.node_state import NodeState
from barca.planner.nodes import Node
from barca.planner.plan import EXPLAINED_KEYS, Plan
from barca.planner.records import Record
from barca.text.formats import count


def declared(graph: Graph, node: Node) -> Document:
    """`check` for a check, `checks` for a node that has some, and nothing for any other."""
    if node.kind == "check":
        return {"check": {"of": graph.checked(node.id).id, "blocking": node.blocking}}
    return {"checks": graph.checks[node.id]} if node.id in graph.checks else {}


def judged(plan: Plan, state: NodeState) -> Document:
    """The same, with what a check says of the result that is current."""
    entry = declared(plan.scope.graph, state.node)
    if check := entry.get("check"):
        check["state"] = "failed" if state.failures else "passed" if state.ended else "pending"
        check["failures"] = len(state.failures)
        if state.failures:
            check["error"] = first_error(state)
        if state.failures and state.node.dimensions:
            check["failed_keys"] = list(map(state.keys.label, sorted(state.failures)[:EXPLAINED_KEYS]))
    return entry


def first_error(state: NodeState) -> str:
    return _error(state.failures[min(state.failures)])


def warning(plan: Plan, state: NodeState) -> Document:
    """For a check that failed without failing the run."""
    if state.node.blocking or not state.failures:
        return {}
    record = state.failures[min(state.failures)]
    more = f" (and on {count(len(state.failures) - 1, 'more key')})" if len(state.failures) > 1 else ""
    return {"warning": _sentence(plan.scope.graph, record).partition("\n")[0] + more}


def reword(error: StepFailed, graph: Graph, record: Record) -> None:
    """The fault is more often in the data than in the check."""
    checked = graph.checked(record.node)
    error.message = _sentence(graph, record)
    error.remediation = (
        f"The result is kept: query it as `{checked.name}` in `barca sql`. Fix the data, the code or the "
        "check, and run the same command again."
    )


def _sentence(graph: Graph, record: Record) -> str:
    checked = graph.checked(record.node).name + (f"[{record.key}]" if record.key else "")
    return f"check '{graph.nodes[record.node].name}' failed on '{checked}': {_error(record)}"


def _error(record: Record) -> str:
    assert record.outcome.failure
    return record.outcome.failure.error
