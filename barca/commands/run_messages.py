"""What `barca get` and `barca run` say besides their report: warnings, notes and the error."""

import os

from barca.commands import explain
from barca.errors import BarcaError, Cancelled, InfraError, StepFailed, join_truncated
from barca.planner.declarations.options import needs_text
from barca.planner.graph import Graph
from barca.planner.node_state import step_id
from barca.planner.plan import Plan
from barca.planner.records import BREAKPOINT, SINK_ERROR, Record
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store import artifacts
from barca.store.ledger.runs import Run
from barca.system import limits
from barca.text.formats import count


def notes_before(project: Project, plan: Plan, shared_capacity: int | None) -> list[str]:
    """Return the warnings and notes to print before anything runs."""
    settings = project.settings
    scope, nodes, capacity = plan.scope, project.graph.nodes, settings.capacity
    if shared_capacity:
        capacity = min(capacity, shared_capacity)
    notes = [f"warning: {warning.message}" for warning in explain.plan_warnings(plan)]
    if not scope.targets:
        notes += [f"warning: not loaded, so left out: {each.error.message}" for each in project.graph.faults]
    if not scope.targets and (tasks := [nodes[n].name for n in project.graph.own if nodes[n].kind == "task"]):
        notes.append(f"skipped {count(len(tasks), 'task')}: `get` never runs one. Use `barca run {tasks[0]}`")
    if withheld := [nodes[n].name for n in scope.order if n in project.graph.withheld_sinks]:
        notes.append(
            f"note: a sink of {join_truncated(withheld)} is not written, since its path lacks a --set name"
        )
    if project.graph.overrides and not (scope.overridden or any(nodes[n].sinks for n in scope.order)):
        notes.append("warning: --set has no effect, since no step that this run can compute reads it")
    for state in plan.states.values():
        node = state.node
        if state.steps and node.needs and not settings.cluster:
            present = ("memory", "GPU") if limits.gpus(settings.environ) else ("memory",)
            if named := tuple(need for need in node.needs if need[0] not in present):
                notes.append(
                    f"note: '{node.name}' asks for {needs_text(named)}, which this machine does not have. "
                    "Steps that ask for the same take turns"
                )
        if node.weight > capacity and not settings.follows_cluster:
            notes.append(
                f"warning: '{node.name}' has weight={node.weight}, over the capacity of {capacity}, "
                "so it runs alone"
            )
    if scope.skipped:
        names = ", ".join(nodes[n].name for n in scope.order if n in scope.skipped)
        notes.append(f"note: --partition leaves out what depends on every key: {names}")
    for node_id, reasons in plan.reasons.items() if scope.request.executes else ():
        if any(why.reason == "evicted" for why in reasons.values()):
            notes.append(
                f"{node_id}: its cached result was evicted to stay under the cache limit; computing it again"
            )
    for node_id, cause in explain.stale_manual_assets(project, plan).items():
        name = nodes[node_id].name
        notes.append(
            f"note: {name} is Manual and stale ({cause}); `barca get {name} --refresh {name}` "
            "computes it again"
        )
    return notes


def note_other_failures(failed: list[Record], observer: Observer) -> None:
    """Print a line for each node that failed besides the first, whose failure is the run's error."""
    by_node: dict[str, list[Record]] = {}
    for record in failed:
        by_node.setdefault(record.node, []).append(record)
    for position, (first, *others) in enumerate(by_node.values()):
        name, cause = step_id(first.node, first.key), explain.error_of(first).partition("\n")[0]
        if position:
            more = f" and {count(len(others), 'more key')}" if others else ""
            observer.note(f"also failed: {name}{more}: {cause}")
        elif others:
            observer.note(f"{count(len(others) + 1, 'key')} of {first.node} failed")


def run_error(project: Project, plan: Plan, run: Run) -> BarcaError | None:
    """Return the error of a run that was cancelled or failed: its first failure, with a fix to suggest."""
    if run.status == "cancelled":
        return Cancelled()
    if not (record := next(iter(plan.progress.failed.values()), None)):
        return None
    graph, failure, name = project.graph, record.outcome.failure, step_id(record.node, record.key)
    assert failure
    if failure.machine:
        cause, _, fix = failure.error.partition("\n")
        return InfraError(
            f"step '{name}' {cause}",
            fix or "Free some disk space, or make the folder writable, and run the command again.",
        )
    folder = artifacts.node_folder(project.settings.state_folder, record.node, graph.nodes)
    error = StepFailed(name, failure.error, failure.traceback, folder)
    error.raised = plan.progress.raised.get(failure, b"")
    if graph.nodes[record.node].kind == "check":  # the fault is more often in the data than in the check
        error.message = check_failure(graph, record)
        error.remediation = (
            f"The result is kept: query it as `{graph.checked(record.node).name}` in `barca sql`. "
            "Fix the data, the code or the check, and run the same command again."
        )
    elif failure.error.startswith(SINK_ERROR):
        error.remediation = "Fix the sink and run the same command again: the step's result is cached."
    elif failure.error == BREAKPOINT:
        state = plan.states[record.node]
        row = next((row for row, step in state.steps.items() if step.key == record.key), 0)
        error.remediation = f"Run `{explain.command_to_debug(project, state, row)}` to stop there."
    elif _missing_module_is_in_src(project.settings.root, failure.error):
        error.remediation = "That module is in src/. Run `pip install -e .`, or set PYTHONPATH=src."
    return error


def check_failure(graph: Graph, record: Record) -> str:
    checked = graph.checked(record.node).name + (f"[{record.key}]" if record.key else "")
    return f"check '{graph.nodes[record.node].name}' failed on '{checked}': {explain.error_of(record)}"


def _missing_module_is_in_src(root: str, error: str) -> bool:
    name = error.partition("ModuleNotFoundError: No module named ")[2].strip("'")
    return name.isidentifier() and any(os.path.exists(f"{root}/src/{name}{end}") for end in ("/", ".py"))
