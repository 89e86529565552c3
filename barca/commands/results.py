"""Results in the form that the Python API loads as values.

Every partition key is listed. Small JSON is sent as its value, so that the caller need import nothing.
Any other result is named in `files`.
"""

from contextlib import suppress
from typing import Any

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.report import Document
from barca.errors import Conflict
from barca.planner.node_state import NodeState
from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT, Artifact, Record
from barca.planner.scope import Request
from barca.planner.selection import Selection
from barca.runtime.project import Project
from barca.store import artifacts, values
from barca.store.ledger import history

SENT_WHOLE = 1 << 20


class ResultsOfRun(ProjectCommand[Document], frozen=True, kw_only=True):
    """The results that a successful run gave for its targets."""

    run_id: str
    command: str
    targets: list[str] = []
    selection: Selection = {}
    keys: list[Selection] = []
    params: dict[str, Any] = {}

    def execute(self, context: CommandContext) -> Document:
        request = Request(
            command=self.command, targets=self.targets, selection=self.selection, keys=self.keys, dry_run=True
        )
        with context.project(self.files, self.params) as project:
            run = history.find_run(project.cache.ledger, self.run_id)
            return results_report(project, project.plan(request), run.number)


def results_report(project: Project, plan: Plan, run: int = 0) -> dict[str, Document]:
    """Return each target's results, by the name that it was given.

    Results of run number `run` are preferred.
    """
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
    for row in state.requested_rows:
        key = state.keys.label(row)
        record = _record(project, state, row, run)
        artifact, found[key] = record.artifact, None
        if artifact.format == "json" and artifact.size <= SENT_WHOLE:
            with suppress(artifacts.Damaged):
                found[key] = values.decode(
                    artifacts.read_bytes(project.settings.root, artifact), "json", None
                )
                continue
        files[key] = (fields_of(artifact), record.outcome.reader)
    return {
        "node": state.node.id,
        "partitioned": bool(state.node.dimensions),
        "values": found,
        "files": files,
    }


def fields_of(artifact: Artifact) -> tuple[Any, ...]:
    """Return the arguments that rebuild an artifact, less its shape."""
    return artifact.path, artifact.format, artifact.size, artifact.digest, artifact.stamp, None, artifact.pack


def _record(project: Project, state: NodeState, row: int, run: int) -> Record:
    current = state.index.ids[row] if state.opened else 0
    if run:
        known = [each for _, each in project.cache.candidates(state.node.id, state.keys.label(row))]
        current = next((each for each in known if each >> RUN_SHIFT == run), current or (known or [0])[0])
    if not current:
        raise _changed(state)
    return project.cache.record(current)


def _changed(state: NodeState) -> Conflict:
    return Conflict(f"the keys of '{state.node.name}' have changed since it ran", "Repeat the call.")
