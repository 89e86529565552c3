"""The result of `get` and `run`, and of their `--dry-run`: an entry per node."""

import os

from barca.commands.reports import checks, wording
from barca.commands.reports.commands import command_to_debug
from barca.commands.reports.outputs import final_output
from barca.commands.reports.wording import Document
from barca.errors import BarcaError, Cancelled, InfraError, StepFailed
from barca.planner.declarations.options import needs_text
from barca.planner.node_state import NodeState, StaleReason, step_id
from barca.planner.node_status import NodeStatus, node_statuses
from barca.planner.nodes import Expression, Mode
from barca.planner.plan import Plan
from barca.planner.records import BREAKPOINT, SINK_ERROR, Record
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store.artifacts import node_folder
from barca.store.ledger.runs import Run
from barca.text.formats import count

STEP_FIELDS = (
    *("id", "kind", "action", "status", "reason", "detail", "changed", "run_hash", "artifact", "warning"),
    *("bytes_changed", "elapsed_seconds", "attempts", "partitions", "env", "weight", "batch"),
    *("check", "checks", "sinks"),
)


def notes_before(project: Project, plan: Plan, shared_capacity: int | None) -> list[str]:
    """What the user should hear before anything runs."""
    settings = project.settings
    scope, nodes, capacity = plan.scope, project.graph.nodes, settings.capacity
    if shared_capacity:
        capacity = min(capacity, shared_capacity)
    notes = [f"warning: {warning['message']}" for warning in wording.warnings(plan)]
    if not scope.targets:
        notes += [f"warning: not loaded, so left out: {each.error.message}" for each in project.graph.faults]
    if not scope.targets and (tasks := [nodes[n].name for n in project.graph.own if nodes[n].kind == "task"]):
        notes.append(f"skipped {count(len(tasks), 'task')}: `get` never runs one. Use `barca run {tasks[0]}`")
    for state in plan.states.values():
        if (
            state.steps
            and not settings.cluster
            and (named := [n for n in state.node.needs if n[0] != "memory"])
        ):
            notes.append(
                f"note: '{state.node.name}' asks for {needs_text(tuple(named))}, which only a cluster "
                "hands out. Here, steps that ask for the same take turns"
            )
        if state.node.weight > capacity and not settings.follows_cluster:
            notes.append(
                f"warning: '{state.node.name}' has weight={state.node.weight}, over the capacity "
                f"of {capacity}, so it runs alone"
            )
    if scope.skipped:
        names = ", ".join(nodes[n].name for n in scope.order if n in scope.skipped)
        notes.append(f"note: --partition leaves out what depends on every key: {names}")
    for node, reasons in plan.reasons.items() if scope.request.executes else ():
        if any(why.reason == "evicted" for why in reasons.values()):
            notes.append(
                f"{node}: its cached result was evicted to stay under the cache limit; computing it again"
            )
    for node, cause in wording.drift(project, plan).items():
        name = nodes[node].name
        notes.append(
            f"note: {name} is Manual and stale ({cause}); `barca get {name} --refresh "
            f"{name}` computes it again"
        )
    return notes


def dry_run_report(project: Project, plan: Plan) -> Document:
    scope, found = plan.scope, node_statuses(plan)

    def summary(nodes: list[str]) -> dict[str, int]:
        mine = [found[node] for node in nodes if node in found]
        return {
            "will_run": sum(verdict.will_run for verdict in mine if not verdict.unknown),
            "cached": sum(verdict.total - verdict.will_run for verdict in mine),
            "unknown": sum(verdict.will_run for verdict in mine if verdict.unknown),
        }

    report: Document = {
        "dry_run": True,
        "command": scope.request.command,
        "capacity": None if project.settings.follows_cluster else project.settings.capacity,
    }
    if len(scope.targets) > 1:
        report["targets"] = {
            name: {"summary": summary(project.graph.cone([node.id]))} for name, node in scope.targets.items()
        }
    else:
        report["target"] = next(iter(scope.targets), None)
    steps = [
        _predicted(project, plan, plan.states[n], found[n]) if n in found else _left_out(plan, n, "action")
        for n in scope.order
    ]
    return report | {"steps": steps, "summary": summary(scope.order)} | plan_notes(plan) | _uploads(project)


def run_report(project: Project, plan: Plan, run: Run, as_values: bool, observer: Observer) -> Document:
    scope = plan.scope
    steps = [
        _happened(plan, plan.states[n], run) if n in plan.states else _left_out(plan, n, "status")
        for n in scope.order
    ]
    for step in steps:
        if "warning" in step:
            observer.note(f"warning: {step['warning']}")
    report: Document = {
        "status": run.status,
        "run_id": run.run_id,
        "elapsed_seconds": (run.finished or run.started) - run.started,
        "steps_executed": run.steps_executed,
        "phases": max(phases(plan).values(), default=0) + 1,
        "steps": steps,
    }

    def outcome(node: str | None, failures: list[Record]) -> Document:
        result = {
            "final_output": final_output(project, plan, plan.states[node], as_values, observer)
            if node
            else None
        }
        for record in failures[:1]:
            assert record.outcome.failure
            result |= {"failed_node": step_id(record.node, record.key), "error": record.outcome.failure.error}
        return result

    failed = list(plan.progress.failed.values())
    _note_other_failures(failed, observer)
    if len(scope.targets) > 1:
        report["targets"] = {}
        for name, node in scope.targets.items():
            cone = set(project.graph.cone([node.id]))
            mine = [record for record in failed if record.node in cone]
            report["targets"][name] = {"status": "failed" if mine else "success"} | outcome(node.id, mine)
    else:
        report |= outcome(scope.outputs[-1] if scope.outputs else None, failed)
    return report | plan_notes(plan) | _uploads(project)


def _note_other_failures(failed: list[Record], observer: Observer) -> None:
    """The run's error is its first failure. Each other node that failed gets a line."""
    by_node: dict[str, list[Record]] = {}
    for record in failed:
        by_node.setdefault(record.node, []).append(record)
    for position, (first, *others) in enumerate(by_node.values()):
        assert first.outcome.failure
        name, cause = step_id(first.node, first.key), first.outcome.failure.error.partition("\n")[0]
        if position:
            more = f" and {count(len(others), 'more key')}" if others else ""
            observer.note(f"also failed: {name}{more}: {cause}")
        elif others:
            observer.note(f"{count(len(others) + 1, 'key')} of {first.node} failed")


def run_error(project: Project, plan: Plan, run: Run) -> BarcaError | None:
    if run.status == "cancelled":
        return Cancelled()
    for record in plan.progress.failed.values():
        failure, name = record.outcome.failure, step_id(record.node, record.key)
        assert failure
        if failure.machine:
            cause, _, fix = failure.error.partition("\n")
            return InfraError(
                f"step '{name}' {cause}",
                fix or "Free some disk space, or make the folder writable, and run the command again.",
            )
        error = StepFailed(
            name,
            failure.error,
            failure.traceback,
            node_folder(project.settings.state_folder, record.node, project.graph.nodes),
        )
        error.raised = plan.progress.raised.get(failure, b"")
        if project.graph.nodes[record.node].kind == "check":
            checks.reword(error, project.graph, record)
        elif failure.error.startswith(SINK_ERROR):
            error.remediation = "Fix the sink and run the same command again: the step's result is cached."
        elif failure.error == BREAKPOINT:
            state = plan.states[record.node]
            row = next((row for row, step in state.steps.items() if step.key == record.key), 0)
            error.remediation = f"Run `{command_to_debug(project, state, row)}` to stop there."
        elif _is_under_src(project.settings.root, failure.error):
            error.remediation = "That module is in src/. Run `pip install -e .`, or set PYTHONPATH=src."
        return error
    return None


def _is_under_src(root: str, error: str) -> bool:
    name = error.partition("ModuleNotFoundError: No module named ")[2].strip("'")
    return name.isidentifier() and any(os.path.exists(f"{root}/src/{name}{end}") for end in ("/", ".py"))


def phases(plan: Plan) -> dict[str, int]:
    """For each node, how many times the plan has to wait for a whole result before it can place it."""
    found: dict[str, int] = {}
    for node, state in plan.states.items():
        above = [e for e in state.edges if e.upstream in found]
        waits = (
            found[e.upstream]
            + (e.mode in (Mode.COLLECT, Mode.SOURCE) or plan.states[e.upstream].node.by_value)
            for e in above
        )
        found[node] = max(waits, default=0)
    return found


def _uploads(project: Project) -> Document:
    if not project.settings.remote:
        return {}
    from barca.runtime.uploads import pending_report

    return pending_report(project)


def plan_notes(plan: Plan) -> Document:
    scope = plan.scope
    shared: Document = {"warnings": wording.warnings(plan)}
    if scope.request.selection:
        states = [state for node, state in plan.states.items() if node in scope.narrowed]
        counts = [(t, None if t.selected is None else len(t.selected)) for t in states]
        shared["partition_selection"] = {
            "selection": {
                name: [piece for text in texts for piece in text.split(",")]
                for name, texts in scope.request.selection.items()
            },
            "nodes": [
                {"id": t.node.id, "selected": n, "skipped": None if n is None else len(t.keys) - n}
                for t, n in counts
            ],
            "skipped_nodes": [node for node in scope.order if node in scope.skipped],
        }
    return shared


def _left_out(plan: Plan, node: str, key: str) -> Document:
    entry = {
        "id": node,
        "kind": plan.scope.graph.nodes[node].kind,
        key: "skipped",
        "reason": "partition_selection",
    }
    return entry | {"detail": "it depends on every key; run without --partition to update it"}


def _entry(plan: Plan, state: NodeState, reasons: dict[int, StaleReason], running: int) -> Document:
    """What a preview and a finished run say alike of a node, of whose keys `running` are not cached."""
    node = state.node
    entry: Document = {"id": node.id, "kind": node.kind} | checks.judged(plan, state)
    for why in list(reasons.values())[:1]:
        entry |= {"reason": why.reason, "detail": wording.detail(plan, node.id, why)}
        if why.changed:
            entry["changed"] = list(why.changed)
    if state.keys.dimensions:
        labels = {row: state.keys.label(row) for row in reasons if row < len(state.keys)}
        entry["partitions"] = {
            "total": len(state.rows),
            "cached": len(state.rows) - running,
            "will_run": running,
            "will_run_keys": list(labels.values()),
        }
        if changed := {
            label: list(reasons[row].changed) for row, label in labels.items() if reasons[row].changed
        }:
            entry["partitions"]["changed"] = changed
    elif record := state.record:
        entry["run_hash"] = record.run_hash
        if not running:
            entry["artifact"] = record.artifact.path
    elif state.opened and state.steps[0].run_hash:
        entry["run_hash"] = state.steps[0].run_hash
    if state.env:
        entry["env"] = wording.shown_env(state.env)
    if not running and node.id in plan.scope.pinned:
        entry["detail"] = f"{node.freshness.title()}: its last result is served as it is"
    if not running and node.id in plan.scope.not_cascaded:
        origin = plan.scope.graph.nodes[plan.scope.not_cascaded[node.id]].name
        entry["warning"] = (
            f"'{node.name}' came from the cache and does not reflect the refresh of '{origin}'; "
            "the next run without --no-cascade updates it"
        )
    return entry


def _predicted(project: Project, plan: Plan, state: NodeState, verdict: NodeStatus) -> Document:
    node = state.node
    entry = _entry(plan, state, verdict.reasons, verdict.will_run) | {"action": verdict.action}
    if verdict.unknown:
        entry |= {"reason": verdict.unknown, "detail": wording.verdict_detail(plan, node.id, verdict)}
        entry.pop("partitions", None)
    elif state.failures:
        entry["detail"] = f"it failed on this result: {checks.first_error(state)}"
    elif verdict.action == "cached" and state.sensors:
        entry.setdefault("detail", wording.sensor_assumption(plan, node.id))
    if node.weight > 1:
        entry["weight"] = node.weight
    if node.batch is not None and verdict.will_run and not verdict.unknown:
        from barca.runtime.dispatch.batching import group

        batch = plan.scope.batch.get(node.id) or node.batch
        rows = sorted(state.steps if state.opened else state.rows)
        entry["batch"] = {
            "grouping": str(batch) if isinstance(batch, int | str) else "groups",
            "keys": verdict.will_run,
            # A preview imports no user code, which such a rule needs.
            "calls": None if isinstance(batch, Expression) else len(group(state, rows, batch, project.ask)),
        }
    return entry


def _missing_pin(plan: Plan, node: str) -> str:
    """What a tick's node is waiting for, unless something above it failed."""
    scope = plan.scope
    cone = scope.graph.cone([node], filter(scope.is_whole_pin, scope.pinned))
    if any(plan.progress.tallies[n].failures for n in cone if plan.progress.has_run(n)):
        return ""
    names = [plan.states[n].node.name for n in cone if n in scope.pinned and not plan.states[n].ended]
    return f"'{names[0]}' has yet to be computed, which this tick never does" if names else ""


def _happened(plan: Plan, state: NodeState, run: Run) -> Document:
    node, tally = state.node, plan.progress.tallies.get(state.node.id)
    if tally is None:
        if state.ended:
            return _entry(plan, state, {}, 0) | {"status": "cached"}
        reason = "cancelled" if run.status == "cancelled" else "upstream_failed"
        if plan.scope.tick and reason == "upstream_failed" and (pin := _missing_pin(plan, node.id)):
            return {"id": node.id, "kind": node.kind, "status": "skipped", "reason": "blocked", "detail": pin}
        return {
            "id": node.id,
            "kind": node.kind,
            "status": "skipped",
            "reason": reason,
            "detail": reason.replace("_", " "),
        } | checks.judged(plan, state)
    running = min(len(state.rows), tally.successes + max(tally.failures, len(state.steps)))
    entry = _entry(plan, state, plan.progress.reasons.get(node.id, {}), running)
    entry["status"] = (
        "failed" if tally.failures else "ran" if tally.successes >= len(state.rows) else "partial"
    )
    entry |= {"elapsed_seconds": tally.elapsed, "attempts": tally.attempts}
    if tally.bytes_changed:
        entry["bytes_changed"] = True
        entry["warning"] = (
            f"'{node.name}' gave other bytes for the same code and inputs; if that is "
            "expected, add deterministic=False"
        )
    return entry | checks.warning(plan, state)
