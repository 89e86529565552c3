"""`barca status`: whether each node is cached and why not, its last run, and the shape of its result."""

import json
import os
import time
from collections import Counter
from itertools import islice
from typing import Any

from msgspec import structs

from barca.commands import explain
from barca.commands.base import CommandContext, Count, ProjectCommand
from barca.commands.explain import CheckInfo
from barca.commands.failures import failed_rows, held_rows, is_served, polls_not_ready
from barca.commands.history import StepFailure, step_failure
from barca.commands.report import JsonObject, Page, check_choices
from barca.planner.node_state import NodeState, step_id
from barca.planner.node_status import CHECK_FAILED, NodeStatus, node_statuses
from barca.planner.params import shown_params
from barca.planner.plan import EXPLAINED_KEYS, Plan
from barca.planner.records import Artifact, Record
from barca.planner.scope import Request
from barca.runtime.project import Project
from barca.store import artifacts
from barca.store.sinks.failures import is_sink_failure
from barca.text.formats import count, utc, zulu

STATES = ("cached", "unsynced", "stale", "never_run", "partial", "unknown", "always_runs")
PROBLEMS = ("failed", CHECK_FAILED, "blocked", "not_ready")
"""The states that a node may have in place of the state of its cache."""
Shape = dict[str, Any]
"""A description of a value, as `barca.store.values` makes it. Its keys depend on the value's format."""


class CacheState(JsonObject):
    state: str  # one of STATES
    reason: str
    detail: str
    changed: list[str] = []
    run_hash: str | None = None
    artifact: str | None = None


class Failures(JsonObject):
    """The steps of a node that have failed, or whose results have failed a blocking check."""

    count: int
    first: StepFailure
    keys: list[str] = []  # only the first few
    note: str | None = None


class Materialization(JsonObject):
    status: str
    created_at: str
    elapsed_seconds: float
    run_hash: str
    artifact: str | None
    format: str | None
    size_bytes: int | None
    content_hash: str | None = None
    error: str | None = None
    partition: str | None = None
    accepted: bool = False


class PartitionCounts(JsonObject):
    total: int
    cached: int
    missing: int
    missing_keys: list[str]  # only the first few
    changed: dict[str, list[str]] = {}


class BytesChange(JsonObject):
    """The last time that a step returned a different result for the same code and inputs."""

    node_id: str
    run_hash: str
    content_hash: str
    created_at: str


class ScheduleInfo(JsonObject):
    cron: str
    state: str
    reason: str | None
    next_fire: str | None
    last_fired: str | None
    last_status: str | None
    last_error: str | None
    failures: int
    max_failures: int | None
    failing: bool
    paused: bool
    paused_until: str | None
    skip_reason: str | None
    live: bool  # whether a server is running this schedule


class StatusEntry(JsonObject):
    id: str
    name: str
    kind: str
    inputs: list[str]
    partitioned: bool
    env: list[str]
    state: str  # the cache's state, one of PROBLEMS, or for a check "passed"
    detail: str
    cache: CacheState
    last_materialization: Materialization | None
    shape: Shape | None
    failures: Failures | None = None
    check: CheckInfo | None = None
    checks: list[str] | None = None
    partitions: PartitionCounts | None = None
    last_bytes_change: BytesChange | None = None
    schedule: ScheduleInfo | None = None
    params: dict[str, Any] = {}
    local: bool | None = None  # with a team's server: whether this machine has the result

    def needs_attention(self) -> bool:
        if self.schedule and (self.schedule.failing or self.schedule.paused):
            return True
        return self.state not in ("cached", "passed", "always_runs")

    def mark_unsynced(self, reason: str, detail: str) -> None:
        self.cache.state, self.cache.reason, self.cache.detail = "unsynced", reason, detail
        if self.state not in PROBLEMS:
            self.state, self.detail = "unsynced", detail


class StatusFilter(JsonObject):
    states: list[str] = []
    problems: bool = False


class StatusReport(Page):
    target: str | None
    targets: list[str]
    root: str
    nodes: list[StatusEntry]
    summary: dict[str, int]  # the number of nodes whose cache is in each state, before any filter
    states: dict[str, int]  # likewise for their own states, without those that no node has
    filter: StatusFilter | None = None


class Status(ProjectCommand[StatusReport], frozen=True, kw_only=True):
    targets: list[str] = []
    sample: Count = 0
    state: list[str] = []
    problems: bool = False

    def execute(self, context: CommandContext) -> StatusReport:
        self.wanted_states()
        with context.project(self.files) as project, project.reusing(None, context.observer):
            plan = project.plan(Request(command="status", targets=self.targets))
            nodes, targets = status_entries(project, plan, self.sample), list(plan.scope.targets)
        target = targets[0] if len(targets) == 1 else None
        return self.summarise(StatusReport(target, targets, context.settings.root, nodes, {}, {}))

    def wanted_states(self) -> list[str]:
        """Return the states that `--state` names, or raise if one does not exist."""
        return check_choices(self.state, "--state", (*STATES, *PROBLEMS))

    def summarise(self, report: StatusReport) -> StatusReport:
        """Count the states of all the report's nodes, then keep the nodes that pass the filters."""
        states = self.wanted_states()
        counts = Counter(node.cache.state for node in report.nodes)
        return structs.replace(
            report,
            nodes=[
                node
                for node in report.nodes
                if (not states or node.state in states or node.cache.state in states)
                and (not self.problems or node.needs_attention())
            ],
            summary={state: counts[state] for state in STATES},
            states=dict(Counter(node.state for node in report.nodes).most_common()),
            filter=StatusFilter(states, self.problems) if states or self.problems else None,
        )


def status_entries(project: Project, plan: Plan, sample: int = 0) -> list[StatusEntry]:
    """Describe each node of a plan, with `sample` rows of its result."""
    statuses, stale_manual = node_statuses(plan), explain.stale_manual_assets(project, plan)
    entries = []
    stopped_by: dict[str, str] = {}  # by node, what failed or is not ready: itself or a node upstream
    for node, state in plan.states.items():
        status, failed = statuses[node], failed_rows(project.cache, state)
        entry = _entry(project, plan, state, status, failed, stale_manual.get(node), sample)
        cause = next((stopped_by[each] for each in entry.inputs if each in stopped_by), None)
        if failed or (failed := held_rows(plan, state)):
            _mark_failed(project, entry, state, failed)
            stops = any(is_sink_failure(each) or not is_served(state, row) for row, each in failed.items())
            if entry.state == "failed" and stops:
                stopped_by[node] = f"'{entry.name}', which failed"
        elif polls := polls_not_ready(project.cache, state):
            which = f"{count(len(polls), 'key')}, first {polls[0].key}: " if entry.partitioned else ""
            entry.state, entry.detail = "not_ready", which + polls[0].outcome.not_ready
            stopped_by[node] = f"'{entry.name}', which is not ready"
        elif status.failed_check:
            entry.state = "blocked"
        elif cause and status.action != "cached":
            stopped_by[node] = cause
            if state.node.is_cached:
                entry.state, entry.detail = "blocked", f"it needs {cause}"
        elif entry.check and entry.check.state == "passed":
            entry.state = "passed"
        elif entry.state == "unknown" and not entry.last_materialization:
            entry.state = "never_run"
        entries.append(entry)
    if project.settings.remote:
        _mark_unsynced(project, plan, entries)
    if any(state.node.schedule for state in plan.states.values()):
        _add_schedules(project, entries)
    return entries


def materialization_of(record: Record) -> Materialization:
    artifact, failure = record.outcome.artifact, record.outcome.failure
    return Materialization(
        status=record.outcome.status,
        created_at=utc(record.created),
        elapsed_seconds=record.outcome.elapsed,
        run_hash=record.run_hash,
        artifact=artifact.path if artifact else None,
        format=artifact.format if artifact else None,
        size_bytes=artifact.size if artifact else None,
        content_hash=artifact.digest if artifact else None,
        error="\n".join(filter(None, (failure.error, failure.traceback))) if failure else None,
        partition=record.key or None,
        accepted=record.accepted,
    )


def shape_of(project: Project, artifact: Artifact, sample: int) -> Shape:
    from barca.store import values

    root = project.settings.root
    try:
        shape = artifact.shape or values.shape_of_json(json.loads(artifacts.read_bytes(root, artifact)))
        if sample and not artifact.is_pickled:
            source = artifacts.source(root, artifact)
            shape = shape | {"sample": values.sample(source, artifact.format, sample)}
    except artifacts.Damaged:
        if project.cache.stored(artifact):
            note = {"note": "its file is only in the remote store"}
            return (artifact.shape or {}) | note if sample else artifact.shape or note
        return {"note": "its file is missing or damaged"}
    return shape


def _entry(
    project: Project,
    plan: Plan,
    state: NodeState,
    status: NodeStatus,
    failed: dict[int, Record],
    stale_manual: str | None,
    sample: int,
) -> StatusEntry:
    node, cache = state.node, project.cache
    history = cache.history(node.id)
    last = state.record
    if history.last and not (last and last.id == history.last):
        last = cache.record(history.last)
    served = state.record or last
    if node.dimensions and state.opened and (newest := max(state.index.ids, default=0)):
        served = cache.record(newest)  # after a revert, the last result is no longer served
    cached = CacheState(*_cache_state(plan, state, status, failed, stale_manual), list(status.why.changed))
    entry = StatusEntry(
        id=node.id,
        name=node.name,
        kind=node.kind,
        inputs=project.graph.inputs(node.id),
        partitioned=bool(node.dimensions),
        env=node.env,
        state=cached.state,
        detail=cached.detail,
        cache=cached,
        last_materialization=materialization_of(last) if last else None,
        shape=None,
        check=explain.check_result(plan, state),
        checks=project.graph.checks.get(node.id),
        params=shown_params(node),
    )
    if served and served.outcome.artifact and node.kind != "check":
        entry.shape = shape_of(project, served.artifact, sample)
    if not node.dimensions and state.opened:
        if served and status.action == "cached":
            entry.cache.run_hash, entry.cache.artifact = served.run_hash, served.artifact.path
        elif state.steps:
            entry.cache.run_hash = state.steps[0].run_hash or None
    if node.dimensions and state.has_keys and not status.unknown:
        missing = {state.keys.label(row): list(why.changed) for row, why in status.reasons.items()}
        entry.partitions = PartitionCounts(
            total=status.total,
            cached=status.total - status.will_run,
            missing=status.will_run,
            missing_keys=list(missing),
            changed={key: what for key, what in missing.items() if what},
        )
    if history.bytes_changed:
        record = cache.record(history.bytes_changed)
        entry.last_bytes_change = BytesChange(
            step_id(record.node, record.key), record.run_hash, record.artifact.digest, utc(record.created)
        )
    return entry


def _mark_failed(project: Project, entry: StatusEntry, state: NodeState, failed: dict[int, Record]) -> None:
    """Give an entry these failures, which are the node's own or those of its blocking checks."""
    row, first = next(iter(failed.items()))
    keys = list(map(state.keys.label, islice(failed, EXPLAINED_KEYS))) if entry.partitioned else []
    error, note = explain.error_of(first).partition("\n")[0], None
    entry.state = "failed" if first.node == entry.id else CHECK_FAILED
    if entry.state == CHECK_FAILED:
        error = f"{project.graph.nodes[first.node].name}: {error}"
    if entry.state == CHECK_FAILED or is_sink_failure(first):
        note = "the result is kept, and what reads it does not run"
    elif is_served(state, row):
        note = "the older result is still served, until a refresh succeeds"
    elif first.definition != state.definition:
        note = "it failed with other code or parameters than it has now"
    entry.failures = Failures(len(failed), step_failure(project.cache.ledger, first), keys, note)
    which = f"{count(len(failed), 'key')}, first {keys[0]}: " if keys else ""
    entry.detail = "; ".join(filter(None, (which + error, note)))


def _cache_state(
    plan: Plan, state: NodeState, status: NodeStatus, failed: dict[int, Record], stale_manual: str | None
) -> tuple[str, str, str]:
    """Return a node's state, the reason for it as a code, and the reason in words."""
    node, why = state.node, status.why
    if stale_manual and status.action == "cached":
        return "stale", "changed", f"{stale_manual}; Manual, so its last result is served until --refresh"
    if status.action == "cached":
        return "cached", "materialized", explain.sensor_assumption(plan, node.id) or "up to date"
    detail = explain.describe_status(plan, node.id, status)
    if not node.is_cached and not status.failed_check:
        return "always_runs", node.kind, detail
    if status.unknown:
        return "unknown", status.unknown, detail
    if status.action == "partial":
        cached = status.total - status.will_run
        return "partial", "partitions_missing", f"{cached} of {status.total} keys cached; {detail}"
    if (first := next(iter(failed.values()), None)) and first.definition == state.definition:
        return "stale" if state.results else "never_run", "failed", f"failed: {explain.error_of(first)}"
    if not state.results:
        return "never_run", "no_record", "it has never succeeded"
    if why.reason in ("artifact_missing", "evicted"):
        return "stale", why.reason, detail
    if status.waits_for and all(cause.startswith("input ") for cause in why.changed):
        upstream = plan.scope.graph.nodes[status.waits_for]
        return "stale", "upstream_stale", f"its input '{upstream.name}' will run"
    return "stale", "changed", detail


def _mark_unsynced(project: Project, plan: Plan, entries: list[StatusEntry]) -> None:
    """Mark the cached nodes that are not both here and in the remote store. It uses no network."""
    from barca.store.remote.uploads import Backlog

    store, backlog = project.cache.remote, Backlog(project.settings, project.cache.ledger)
    assert store
    pending = {upload.node for upload in backlog.uploads.values()}
    for entry in entries:
        if entry.cache.state != "cached":
            continue
        if entry.partitioned:
            is_local, is_remote = True, entry.id not in pending
        else:
            artifact = (record := project.cache.record(plan.states[entry.id].index.ids[0])).artifact
            is_local, is_remote = store.is_here(artifact), store.holds(artifact)
            # Neither a teammate's result nor one that is yet to be reused has to be on this machine.
            if (record.is_foreign or record.reused_from) and project.cache.stored(artifact):
                continue
        if is_local and not is_remote:
            why = f" ({backlog.state.error})" if backlog.state.error else ""
            entry.mark_unsynced("local_only", f"local only: the next run uploads it{why}")
        elif is_remote and not is_local and os.path.lexists(f"{project.settings.root}/{artifact.path}"):
            detail = "mismatch: the file here is damaged, and is fetched when it is read"
            entry.mark_unsynced("mismatch", detail)
        elif is_remote and not is_local:
            entry.mark_unsynced("store_only", "store only: it is fetched when it is read")


def _add_schedules(project: Project, entries: list[StatusEntry]) -> None:
    from barca.commands.schedules import describe_schedule, schedule_status
    from barca.planner.declarations.cron import next_fire
    from barca.store.schedules import JobState, ScheduleFile

    file, now = ScheduleFile(project.settings), time.time()
    jobs, server_is_up = file.load(), file.is_held()
    for entry in entries:
        node = project.graph.nodes[entry.id]
        if not node.schedule:
            continue
        job, cron = jobs.get(node.id, JobState()), node.schedule.cron
        live, paused = server_is_up and job.loaded and job.cron == cron, job.is_paused(now)
        recovered = not live and job.failures and schedule_status(project, node, job, ()).recovered
        failing = not recovered and job.is_failing(node.schedule.max_failures)
        if job.failures and job.last_status == "error" and not recovered:
            _mark_cut_off(project, entries, job.failed_on or [node.id], job.failed_at, job.last_error)
        state, reason = describe_schedule(job, cron, failing, server_is_up, now)
        entry.schedule = ScheduleInfo(
            cron=cron,
            state=state,
            reason=reason,
            next_fire=_timestamp(job.next_fire if server_is_up and job.loaded else next_fire(cron, now)),
            last_fired=_timestamp(job.last_fired),
            last_status=job.last_status,
            last_error=None if recovered else job.last_error,
            failures=0 if recovered else job.failures,
            max_failures=node.schedule.max_failures,
            failing=failing,
            paused=paused,
            paused_until=_timestamp(job.paused_until) if paused else None,
            skip_reason=job.skip_reason,
            live=live,
        )


def _mark_cut_off(
    project: Project, entries: list[StatusEntry], stopped: list[str], at: float, error: str | None
) -> None:
    """Mark the first of the nodes that a tick was stopped in. A timeout or a kill leaves them no record."""
    for entry in entries:
        if (
            entry.id in stopped
            and entry.state not in (*PROBLEMS, "cached")
            and set(entry.inputs).isdisjoint(stopped)
        ):
            last = project.cache.history(entry.id).last
            if not last or project.cache.record(last).created < at:
                entry.state, entry.detail = "failed", f"its last tick was cut off: {error}"


def _timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else zulu(seconds)
