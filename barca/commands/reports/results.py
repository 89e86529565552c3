"""The targets' results, for a caller that will load them. Every key is listed.

Small JSON goes as its value, so that the caller need import nothing. Any other is named in `files`.
"""

from contextlib import suppress

from barca.commands.reports.wording import Document
from barca.errors import Conflict
from barca.planner.node_state import NodeState
from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT, Record
from barca.runtime.project import Project
from barca.store import artifacts, values

SENT_WHOLE = 1 << 20


def results_report(project: Project, plan: Plan, run: int = 0) -> dict[str, Document]:
    """By the name that each target was given. In a preview, results of the earlier `run` come first."""
    scope = plan.scope
    nodes = {name: node.id for name, node in scope.targets.items()}
    if not nodes and scope.outputs:
        nodes[""] = scope.outputs[-1]
    return {name: _results(project, plan.states[node], run) for name, node in nodes.items()}


def _results(project: Project, state: NodeState, run: int) -> Document:
    found: Document = {}
    files: Document = {}
    if not state.has_keys:
        raise _changed(state)
    for row in state.rows:
        key = state.keys.label(row)
        record = _record(project, state, row, run)
        artifact, found[key] = record.artifact, None
        if artifact.format == "json" and artifact.size <= SENT_WHOLE:
            with suppress(artifacts.Damaged):
                found[key] = values.decode(
                    artifacts.read_bytes(project.settings.root, artifact), "json", None
                )
                continue
        fields = (artifact.path, artifact.format, artifact.size, artifact.digest, artifact.stamp)
        files[key] = (fields, record.outcome.reader)
    return {
        "node": state.node.id,
        "partitioned": bool(state.node.dimensions),
        "values": found,
        "files": files,
    }


def _record(project: Project, state: NodeState, row: int, run: int) -> Record:
    current = state.index.ids[row] if state.opened else 0
    if run:
        known = [each for _, each in project.cache.candidates(state.node.id, state.keys.label(row))]
        current = next((each for each in known if each >> RUN_SHIFT == run), current or (known or [0])[0])
    if not current:
        raise _changed(state)
    return project.cache.record(current)


def _changed(state: NodeState) -> Conflict:
    return Conflict(f"the keys of '{state.node.name}' have changed since it ran", "Ask for it again.")
