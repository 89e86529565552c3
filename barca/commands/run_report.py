"""The report of `barca get` and `barca run`, and of their `--dry-run`: one entry per node."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from msgspec import UNSET, UnsetType

from barca.commands import explain
from barca.commands.explain import CheckInfo, PartitionSelection, PlanWarning
from barca.commands.report import JsonObject
from barca.commands.run_messages import check_failure, note_other_failures
from barca.errors import InfraError
from barca.planner.node_state import NodeState, StaleReason, step_id
from barca.planner.node_status import NodeStatus, node_statuses
from barca.planner.nodes import Expression
from barca.planner.params import shown_params
from barca.planner.plan import Plan
from barca.planner.planning import is_listed
from barca.planner.progress import LISTED_KEYS
from barca.planner.records import Artifact, Record
from barca.planner.variables import display_value
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store import artifacts, disk_usage
from barca.store.disk_usage import CacheUsage
from barca.store.ledger.runs import Run
from barca.text.formats import count, zulu

if TYPE_CHECKING:
    from barca.store.sinks.updater import Sinks

NOT_READY = "not_ready"
_LISTED_REMOVALS = _LISTED_SKIPS = 20


class StepPartitions(JsonObject):
    total: int
    cached: int
    will_run: int
    will_run_keys: list[str]  # only the first few
    changed: dict[str, list[str]] = {}


class Batching(JsonObject):
    grouping: str
    keys: int
    calls: int | None  # None if only the user's code can tell, since a dry run imports none


class SinkRemoval(JsonObject):
    """The partition keys that a sink loses, or would lose with `--prune`."""

    path: str
    removed: int
    refused: int
    names: list[str]


class StepEntry(JsonObject):
    id: str
    kind: str
    check: CheckInfo | None = None
    checks: list[str] | None = None
    reason: str | None = None
    detail: str | None = None
    changed: list[str] = []
    partitions: StepPartitions | None = None
    run_hash: str | None = None
    artifact: str | None = None
    env: dict[str, str | None] = {}
    params: dict[str, Any] = {}
    warning: str | None = None
    # Only in a dry run:
    action: str | None = None
    weight: int = 1
    batch: Batching | None = None
    # Only in a real run:
    status: str | None = None
    elapsed_seconds: float | None = None
    attempts: int | None = None
    bytes_changed: bool = False
    # In both:
    sinks: list[SinkRemoval] = []


class PendingUploads(JsonObject):
    pending: int
    error: str | None
    nodes: list[str]


class StepCounts(JsonObject):
    will_run: int
    cached: int
    unknown: int


class TargetSummary(JsonObject):
    summary: StepCounts


class DryRunReport(JsonObject, kw_only=True):
    dry_run: bool
    command: str
    capacity: int | None
    target: str | UnsetType | None = UNSET  # absent if there are several
    targets: dict[str, TargetSummary] = {}
    steps: list[StepEntry]
    summary: StepCounts
    warnings: list[PlanWarning]
    partition_selection: PartitionSelection | None = None
    uploads: PendingUploads | None = None


class TargetOutcome(JsonObject):
    status: str
    final_output: Any
    failed_node: str | None = None
    error: str | None = None


class RunReport(JsonObject, kw_only=True):
    """With one target, its outcome is in `final_output`, `failed_node` and `error`, not in `targets`."""

    status: str
    run_id: str
    elapsed_seconds: float
    steps_executed: int
    phases: int
    steps: list[StepEntry]
    final_output: Any = UNSET
    failed_node: str | None = None
    error: str | None = None
    targets: dict[str, TargetOutcome] = {}
    warnings: list[PlanWarning]
    partition_selection: PartitionSelection | None = None
    uploads: PendingUploads | None = None
    results: Any = None  # only for the Python API: see `barca.commands.results`
    cache: CacheUsage | None = None

    def outputs(self) -> dict[str, Any]:
        """Return each target's `final_output` by its name, or under "" if there is only one."""
        return {name: each.final_output for name, each in self.targets.items()} or {"": self.final_output}


class ArtifactRef(TypedDict):
    """What `final_output` has under `_barca_artifact` in place of a value. Like values, it is a dict."""

    path: str
    format: str
    size_bytes: int
    url: NotRequired[str]
    url_expires_at: NotRequired[str]


def dry_run_report(project: Project, plan: Plan, sinks: "Sinks | None") -> DryRunReport:
    scope, statuses = plan.scope, node_statuses(plan)

    def counts(nodes: list[str]) -> StepCounts:
        planned = [statuses[node] for node in nodes if node in statuses]
        return StepCounts(
            will_run=sum(status.will_run for status in planned if not status.unknown),
            cached=sum(status.total - status.will_run for status in planned),
            unknown=sum(status.will_run for status in planned if status.unknown),
        )

    report = DryRunReport(
        dry_run=True,
        command=scope.request.command,
        capacity=None if project.settings.follows_cluster else project.settings.capacity,
        steps=[_predicted_step(project, plan, node, statuses.get(node)) for node in scope.order],
        summary=counts(scope.order),
        warnings=explain.plan_warnings(plan),
        partition_selection=explain.partition_selection(plan),
        uploads=_pending_uploads(project),
    )
    if scope.lists_targets:
        for name, node in scope.targets.items():
            report.targets[name] = TargetSummary(counts(project.graph.with_upstream([node.id])))
    else:
        report.target = next(iter(scope.targets), None)
    if sinks:
        sinks.preview(plan)
        _add_removals(report.steps, sinks)
    return report


def run_report(
    project: Project, plan: Plan, run: Run, sinks: "Sinks | None", as_values: bool, observer: Observer
) -> RunReport:
    scope, failed = plan.scope, list(plan.progress.failed.values())
    report = RunReport(
        status=run.status,
        run_id=run.run_id,
        elapsed_seconds=run.elapsed or 0,
        steps_executed=run.steps_executed,
        phases=max(explain.phases(plan).values(), default=0) + 1,
        steps=[finished_step(plan, node, run) for node in scope.order],
        warnings=explain.plan_warnings(plan),
        partition_selection=explain.partition_selection(plan),
        uploads=_pending_uploads(project),
    )
    for step in report.steps:
        if step.warning:
            observer.note(f"warning: {step.warning}")
    note_other_failures(failed, observer)
    for sensor in dict.fromkeys(node for node, _ in plan.progress.not_ready):
        observer.note(_describe_polls(plan, {sensor}))

    def outcome(node: str | None, failures: list[Record]) -> TargetOutcome:
        output = _final_output(project, plan, plan.states[node], as_values, observer) if node else None
        for first in failures:
            return TargetOutcome("failed", output, step_id(first.node, first.key), explain.error_of(first))
        is_skipped = node and not plan.states[node].ended and _why_waiting(plan, node)
        return TargetOutcome("skipped" if is_skipped else "success", output)

    if scope.lists_targets:
        for name, node in scope.targets.items():
            upstream = set(project.graph.with_upstream([node.id]))
            report.targets[name] = outcome(node.id, [record for record in failed if record.node in upstream])
    else:
        only = outcome(scope.outputs[-1] if scope.outputs else None, failed)
        report.final_output, report.failed_node, report.error = (
            only.final_output,
            only.failed_node,
            only.error,
        )
    if sinks:
        _add_removals(report.steps, sinks)
    return report


def _pending_uploads(project: Project) -> PendingUploads | None:
    if not project.settings.remote:
        return None
    from barca.store.remote.uploads import Backlog

    backlog = Backlog(project.settings, project.cache.ledger)
    steps = sorted({upload.step for upload in backlog.uploads.values()})[:LISTED_KEYS]
    return PendingUploads(len(backlog.uploads), backlog.state.error, steps) if steps else None


# The entry of each node


def _predicted_step(project: Project, plan: Plan, node_id: str, status: NodeStatus | None) -> StepEntry:
    if status is None:
        entry = _unselected_step(plan, node_id)
        entry.action = "skipped"
        return entry
    state = plan.states[node_id]
    node, entry = state.node, _step(plan, state, status.reasons, status.will_run)
    entry.action, entry.weight = status.action, node.weight
    if status.unknown:
        entry.reason, entry.detail = status.unknown, explain.describe_status(plan, node.id, status)
        entry.partitions = None
    elif state.failures:
        entry.detail = f"it failed on this result: {explain.error_of(state.failures[min(state.failures)])}"
    elif status.action == "cached" and state.sensors:
        entry.detail = entry.detail or explain.sensor_assumption(plan, node.id)
    if node.batch is not None and not node.outputs and status.will_run and not status.unknown:
        from barca.runtime.dispatch.batching import group

        batch = plan.scope.batch.get(node.id) or node.batch
        rows = sorted(state.steps if state.opened else state.rows)
        entry.batch = Batching(
            grouping=str(batch) if isinstance(batch, int | str) else "groups",
            keys=status.will_run,
            calls=None if isinstance(batch, Expression) else len(group(state, rows, batch, project.ask)),
        )
    return entry


def finished_step(plan: Plan, node_id: str, run: Run) -> StepEntry:
    """Describe what became of a node in a run that has ended."""
    state, tally = plan.states.get(node_id), plan.progress.tallies.get(node_id)
    if state is None or (tally is None and not state.ended):
        entry = _unselected_step(plan, node_id) if state is None else _unreached_step(plan, state, run)
        entry.status = "skipped"
        return entry
    if tally is None:
        entry = _step(plan, state, {}, 0)
        entry.status = "cached"
        return entry
    uncached = min(len(state.rows), tally.successes + max(tally.failures, len(state.steps)))
    entry = _step(plan, state, plan.progress.reasons.get(node_id, {}), uncached)
    entry.status = "failed" if tally.failures else "ran" if tally.successes >= len(state.rows) else "partial"
    entry.elapsed_seconds, entry.attempts = tally.elapsed, tally.attempts
    if entry.status == "partial" and not state.ended and (waiting := _why_waiting(plan, node_id)):
        entry.status = "partial" if tally.successes else NOT_READY
        entry.reason, entry.detail = NOT_READY, waiting
    if tally.bytes_changed:
        entry.bytes_changed = True
        entry.warning = (
            f"'{state.node.name}' returned a different result for the same code and inputs; if that is "
            "expected, add deterministic=False"
        )
    if state.failures and not state.node.blocking:  # a check that failed without failing the run
        message = check_failure(plan.scope.graph, state.failures[min(state.failures)])
        more = f" (and on {count(len(state.failures) - 1, 'more key')})" if len(state.failures) > 1 else ""
        entry.warning = message.partition("\n")[0] + more
    return entry


def note_skipped(plan: Plan, run: Run) -> None:
    """Note in a run that is about to succeed which nodes it left out, and why.

    A tick is `skipped` if one of them is its scheduled node, or if it ran only sensors. With a sensor that
    is not ready, any run is if it ran only sensors, or none of a target's steps.
    """
    progress, tick = plan.progress, plan.scope.tick
    if run.status != "running" or progress.failed:
        return
    unreached = (n for n, state in plan.states.items() if not (state.ended or progress.has_run(n)))
    left_out = [n for n in unreached if n not in plan.scope.pinned]
    only_polled = all(plan.states[n].node.kind == "sensor" for n in progress.tallies if n in plan.states)
    if progress.not_ready:
        sensors = {n for n, state in plan.states.items() if state.node.kind == "sensor"}
        if only_polled or any(node.id in left_out for node in plan.scope.targets.values()):
            run.status = "skipped"
        waiting = [n for n, state in plan.states.items() if not state.ended and n not in plan.scope.pinned]
        left_out = [n for n in waiting if n not in sensors] or waiting
    elif tick and left_out and (tick.id in left_out or only_polled):
        run.status = "skipped"
    run.skipped = {n: finished_step(plan, n, run).detail or "" for n in left_out[:_LISTED_SKIPS]}


def _step(plan: Plan, state: NodeState, reasons: dict[int, StaleReason], uncached: int) -> StepEntry:
    """Fill in the fields that a dry run and a real run share. `uncached` counts the node's keys to run."""
    node, graph = state.node, plan.scope.graph
    entry = StepEntry(node.id, node.kind, explain.check_result(plan, state), graph.checks.get(node.id))
    if why := next(iter(reasons.values()), None):
        entry.reason, entry.detail = why.reason, explain.describe_reason(plan, node.id, why)
        entry.changed = list(why.changed)
    if state.keys.dimensions:
        by_key = {state.keys.label(row): each for row, each in reasons.items() if row < len(state.keys)}
        entry.partitions = StepPartitions(
            total=len(state.rows),
            cached=len(state.rows) - uncached,
            will_run=uncached,
            will_run_keys=list(by_key),
            changed={key: list(each.changed) for key, each in by_key.items() if each.changed},
        )
    elif record := state.record:
        entry.run_hash, entry.artifact = record.run_hash, None if uncached else record.artifact.path
    elif state.opened:
        entry.run_hash = state.steps[0].run_hash or None
    if node.params:
        entry.params = shown_params(node)
    if state.env:
        entry.env = {name: display_value(name, value) for name, value in state.env.items()}
    if not uncached and node.id in plan.scope.pinned:
        entry.detail = f"{node.freshness.title()}: its last result is served as it is"
    if not uncached and node.id in plan.scope.not_cascaded:
        refreshed = graph.nodes[plan.scope.not_cascaded[node.id]].name
        entry.warning = (
            f"'{node.name}' came from the cache and does not reflect the refresh of '{refreshed}'; "
            "the next run without --no-cascade updates it"
        )
    return entry


def _unselected_step(plan: Plan, node: str) -> StepEntry:
    detail = "it depends on every key; run without --partition to update it"
    return StepEntry(node, plan.scope.graph.nodes[node].kind, reason="partition_selection", detail=detail)


def _unreached_step(plan: Plan, state: NodeState, run: Run) -> StepEntry:
    node, scope = state.node, plan.scope
    reason = "cancelled" if run.status == "cancelled" else "upstream_failed"
    if scope.tick and reason == "upstream_failed" and (missing := _missing_pinned_input(plan, node.id)):
        detail = f"'{missing}' has yet to be computed, which this tick never does"
        return StepEntry(node.id, node.kind, reason="blocked", detail=detail)
    check, checks = explain.check_result(plan, state), scope.graph.checks.get(node.id)
    if reason == "upstream_failed" and (waiting := _why_waiting(plan, node.id)):
        return StepEntry(node.id, node.kind, check, checks, NOT_READY, waiting)
    return StepEntry(node.id, node.kind, check, checks, reason, reason.replace("_", " "))


def _why_waiting(plan: Plan, node: str) -> str:
    """Describe a sensor at or upstream of the node that is not ready, unless a step there has failed."""
    if not plan.progress.not_ready:
        return ""
    upstream = set(plan.scope.graph.with_upstream([node]))
    has_failure = any(failed in upstream for failed, _ in plan.progress.failed)
    return "" if has_failure else _describe_polls(plan, upstream)


def _describe_polls(plan: Plan, nodes: set[str]) -> str:
    """Describe the first of these nodes that is a sensor and is not ready, if any."""
    if not (polls := [poll for poll in plan.progress.not_ready.values() if poll.node in nodes]):
        return ""
    first, more = polls[0], sum(poll.node == polls[0].node for poll in polls[1:])
    name = step_id(plan.states[first.node].node.name, first.key)
    others = f" (and {count(more, 'more key')})" if more else ""
    return f"'{name}' is not ready: {first.outcome.not_ready}{others}"


def _missing_pinned_input(plan: Plan, node: str) -> str:
    """Name the pinned upstream node whose lack of a result blocked a tick, unless a failure did."""
    scope = plan.scope
    upstream = scope.graph.with_upstream([node], filter(scope.is_pinned_unpartitioned, scope.pinned))
    if any(plan.progress.tallies[n].failures for n in upstream if plan.progress.has_run(n)):
        return ""
    pinned = (plan.states[n] for n in upstream if n in scope.pinned)
    return next((state.node.name for state in pinned if not state.ended), "")


def _add_removals(steps: list[StepEntry], sinks: "Sinks") -> None:
    for step in steps:
        step.sinks = [
            SinkRemoval(path, len(removed), len(refused), (refused or removed)[:_LISTED_REMOVALS])
            for path, removed, refused in sinks.removals(step.id)
        ]


# The targets' outputs


def _final_output(project: Project, plan: Plan, state: NodeState, as_values: bool, observer: Observer) -> Any:
    """Return a target's result or a reference to its artifact, or with many keys a summary of them.

    A task's small results are always given as values, since nobody reads them from the cache.
    """
    if not state.opened:
        return None
    node, tally = state.node, plan.progress.tallies.get(state.node.id)
    summarised = state.selected is None and len(state.keys) > LISTED_KEYS
    if summarised:
        found = {record.key: record.artifact for record in (tally.records if tally else ())}
    else:
        rows = [row for row in state.requested_rows if row not in state.steps]
        found = {state.keys.label(row): project.cache.record(state.index.ids[row]).artifact for row in rows}

    def is_inlined(artifact: Artifact) -> bool:
        small = artifact.format == "json" or (bool(node.dimensions) and not artifact.is_pickled)
        return as_values or (node.kind == "task" and small)

    loaded = load_values(project, list(filter(is_inlined, found.values())), observer)
    outputs = values_or_references(project.settings.root, found, loaded)
    if not node.dimensions:
        return outputs.get("")
    if not summarised:
        return outputs
    computed = tally.successes if tally else 0
    summary = {
        "keys": len(state.keys),
        "computed": computed,
        "cached": len(state.keys) - len(state.steps) - computed,
        "truncated": computed > len(outputs),
        "outputs": outputs,
        "hint": (
            f"with over {LISTED_KEYS} keys, only those that this run computed are listed; "
            "name others with --partition"
        ),
    }
    return {"_barca_partitions": summary}


def values_or_references(root: str, found: dict[str, Artifact], loaded: dict[str, Any]) -> dict[str, Any]:
    """Return each key's value if it is `loaded`, or else a reference to its file."""
    disk_usage.write_out(root, (each for each in found.values() if each.path not in loaded))
    return {key: loaded[a.path] if a.path in loaded else _reference_to(a) for key, a in found.items()}


def _reference_to(artifact: Artifact) -> dict[str, ArtifactRef]:
    return {
        "_barca_artifact": {"path": artifact.path, "format": artifact.format, "size_bytes": artifact.size}
    }


def artifacts_in(output: Any) -> Iterator[tuple[str, ArtifactRef]]:
    """Yield the partition key and the reference of each artifact in a `final_output` of `get`."""
    output = output or {}
    output = output.get("_barca_partitions", {}).get("outputs", output)
    for key, each in [("", output)] if "_barca_artifact" in output else output.items():
        yield key, each["_barca_artifact"]


def load_values(project: Project, wanted: list[Artifact], observer: Observer) -> dict[str, Any]:
    """Load artifacts as JSON values, by path. Pickles are loaded in another process."""
    if not wanted:
        return {}
    from barca.store import values

    root, loaded = project.settings.root, {}
    for artifact in wanted:
        try:
            source = artifacts.source(root, artifact, thorough=True)
        except artifacts.Damaged:
            raise InfraError(
                f"{artifact.path} was changed or removed while the command ran", "Run the command again."
            ) from None
        if not artifact.is_pickled:
            value = values.load(source, artifact.format, "arrow")
            loaded[artifact.path] = value if artifact.format == "json" else values.jsonable(value)
    if pickles := [artifact for artifact in wanted if artifact.is_pickled]:
        from barca.runtime.probe import Unanswered

        try:
            loaded.update(
                zip((each.path for each in pickles), project.ask("printable", pickles), strict=True)
            )
        except Unanswered as error:
            observer.note(f"warning: cannot load {pickles[0].path}, so its path is given instead: {error}")
    return loaded


def add_links(project: Project, plan: Plan, report: RunReport, seconds: int) -> None:
    """Give each artifact in the report's outputs a signed URL that works for `seconds`."""
    from barca.store.remote import connections
    from barca.store.remote.links import link

    named: dict[str, tuple[Artifact, str]] = {}
    for node in plan.scope.outputs:
        state, tally = plan.states[node], plan.progress.tallies.get(node)
        listed = state.requested_rows if state.opened and is_listed(state) else ()
        records = [project.cache.record(state.index.ids[row]) for row in listed if row not in state.steps]
        for record in (*records, *(tally.records if tally else ())):
            named[record.artifact.path] = record.artifact, f"{state.node.name}_{record.key}".rstrip("_")

    def sign(reference: ArtifactRef) -> None:
        expiry = zulu(time.time() + seconds)
        reference["url"] = link(project.settings, *named[reference["path"]], seconds)
        reference["url_expires_at"] = expiry

    references = [each for output in report.outputs().values() for _, each in artifacts_in(output)]
    connections.map_concurrently(sign, references, project.settings.access)


# Notes and errors
