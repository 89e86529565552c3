"""The commands behind the web UI's pages. None of them runs a step, writes, or opens a pickle."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from itertools import groupby, islice
from typing import Any

from msgspec import structs

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.explain import CheckInfo
from barca.commands.graph import KeyCounts, key_counts
from barca.commands.history import StepFailure, step_failure
from barca.commands.list_nodes import groups_of, tags_of
from barca.commands.node_results import Image, images_in
from barca.commands.report import JsonObject
from barca.commands.status import (
    Materialization,
    Shape,
    StatusEntry,
    materialization_of,
    shape_of,
    status_entries,
)
from barca.errors import NotFound, UsageError
from barca.planner.declarations.groups import Group
from barca.planner.graph import NoNodes
from barca.planner.keys import text_of
from barca.planner.node_state import NodeState
from barca.planner.node_status import CHECK_FAILED
from barca.planner.nodes import Node
from barca.planner.observed import FILE, ON_DISK
from barca.planner.params import shown_leaves
from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT, Record
from barca.planner.scope import Request
from barca.planner.selection import Selection
from barca.runtime.project import Project
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger

_MAX_WATCHED = 2000
_MAX_CELL, _MAX_TEXT, _MAX_COLUMNS = 300, 20_000, 200
_RUNS_SEARCHED, _FAILED_RUNS_READ = 1000, 20


# Failures


def _unresolved_failures(ledger: Ledger, plan: Plan) -> dict[str, dict[str, Record]]:
    """Return the failures of steps that have not succeeded since, by node and partition key.

    The ledger has no index of failures, so this reads the latest failed runs and each node's last record.
    """
    failed_runs = (run for run in islice(ledger.runs(), _RUNS_SEARCHED) if run.status != "success")
    records = [
        record
        for run in islice(failed_runs, _FAILED_RUNS_READ)
        for record in history.records_of_run(ledger, run.number)
        if record.outcome.failure
    ]
    records += map(ledger.record, filter(None, (ledger.history(node).last for node in plan.states)))
    found: dict[str, dict[str, Record]] = defaultdict(dict)
    for record in sorted(records, key=lambda record: record.created):
        if record.outcome.failure:
            latest = ledger.candidates(record.node, record.key)[:1]
            if not latest or ledger.record(latest[0][1]).created < record.created:
                found[record.node][record.key] = record
    return found


def _failed_rows(state: NodeState, failures: dict[str, dict[str, Record]]) -> dict[int, Record]:
    """Return a node's failures by row, without those of keys that are cached or no longer exist."""
    by_key = failures.get(state.node.id)
    if not by_key or not state.has_keys:
        return {}
    return {row: record for row in _uncached_rows(state) if (record := by_key.get(state.keys.label(row)))}


def _uncached_rows(state: NodeState) -> list[int] | range:
    return list(state.steps) if state.opened else state.rows


# The overview of all nodes


class LastRun(JsonObject):
    created_at: str
    elapsed_seconds: float


class NodeSummary(JsonObject):
    id: str
    name: str
    kind: str
    inputs: list[str]
    partitioned: bool
    state: str
    detail: str
    keys: KeyCounts | None
    last: LastRun | None
    schedule: str | None
    checks: dict[str, str | None] | None  # each check's state, by id
    failed: int


class NamedCheck(CheckInfo, kw_only=True):
    id: str
    name: str


class NodeDetail(StatusEntry, kw_only=True):
    place: str
    description: str | None
    tags: dict[str, str]
    freshness: str
    checks: list[NamedCheck]  # type: ignore[assignment]
    failure: StepFailure | None
    settable: dict[str, Any] = {}  # the parameters that it or an upstream node reads


class LoadError(JsonObject):
    file: str
    error: str


class OverviewReport(JsonObject):
    nodes: list[NodeSummary]
    groups: list[Group]
    load_errors: list[LoadError]
    details: dict[str, NodeDetail]
    watched: list[tuple[str, str]]  # the kind and name of each file or folder that the states depend on


NO_NODES = OverviewReport([], [], [], {}, [])


class Overview(ProjectCommand[OverviewReport], frozen=True, kw_only=True):
    """Report every node's status, as a summary and in detail. A check is part of the node it checks."""

    def execute(self, context: CommandContext) -> OverviewReport:
        try:
            with context.project(self.files) as project:
                return _overview(project, project.plan(Request(command="status")))
        except NoNodes:
            return NO_NODES


def _overview(project: Project, plan: Plan) -> OverviewReport:
    graph, ledger = project.graph, project.cache.ledger
    entries = status_entries(project, plan)
    checks = {e.id: NamedCheck(id=e.id, name=e.name, **structs.asdict(e.check)) for e in entries if e.check}
    failures = _unresolved_failures(ledger, plan)
    nodes, details = [], {}
    blocked_by: dict[str, str] = {}  # by node, the name of the failed node: itself or one upstream
    settable: dict[str, dict[str, Any]] = {}
    for entry in entries:
        settable[entry.id] = {
            name: value for each in entry.inputs for name, value in settable.get(each, {}).items()
        } | shown_leaves(entry.params)
        if entry.check:
            continue
        node, failed = graph.nodes[entry.id], list(_failed_rows(plan.states[entry.id], failures).values())
        fields = structs.asdict(entry)
        fields["checks"] = [checks[each] for each in entry.checks or ()]
        details[node.id] = NodeDetail(
            **fields,
            place=node.place,
            description=node.description,
            tags=tags_of(node),
            freshness=node.freshness,
            settable=settable[node.id],
            failure=step_failure(ledger, failed[0]) if failed else None,
        )
        summary = _summary(node, details[node.id], len(failed))
        blocker = next((blocked_by[each] for each in entry.inputs if each in blocked_by), None)
        if failed:
            blocked_by[node.id] = node.name
        elif blocker and summary.state in ("stale", "never_run", "partial", "unknown"):
            blocked_by[node.id] = blocker
            summary.state, summary.detail = "blocked", f"it needs '{blocker}', which failed"
        nodes.append(summary)
    by_imports = [item for file in graph.files.values() for item in file.observed]
    read = [item for item in (*by_imports, *project.cache.changes.looked_at) if item[0] in ON_DISK]
    return OverviewReport(
        nodes=nodes,
        groups=groups_of(graph, details),
        load_errors=[LoadError(fault.file, fault.error.message) for fault in graph.faults],
        details=details,
        watched=[(FILE, path) for path in graph.modules.paths_read] + read[:_MAX_WATCHED],
    )


def _summary(node: Node, entry: NodeDetail, failed: int) -> NodeSummary:
    state, detail, last = entry.cache.state, entry.cache.detail, entry.last_materialization
    if blocking := [check for check in entry.checks if check.blocking and check.state == "failed"]:
        state, detail = CHECK_FAILED, f"{blocking[0].name}: {blocking[0].error}"
    elif entry.cache.reason == CHECK_FAILED:
        state = "blocked"
    elif state == "unknown" and not last:
        state = "never_run"
    return NodeSummary(
        id=entry.id,
        name=entry.name,
        kind=entry.kind,
        inputs=entry.inputs,
        partitioned=entry.partitioned,
        state=state,
        detail=detail.partition("\n")[0][:200],
        keys=key_counts(entry),
        last=LastRun(last.created_at, last.elapsed_seconds) if last else None,
        schedule=node.schedule.cron if node.schedule else None,
        checks={check.id: check.state for check in entry.checks} or None,
        failed=failed,
    )


# The grid of one node's partition keys


class Axis(JsonObject):
    name: str
    keys: list[str]


class GridReport(JsonObject):
    digest: str  # of the keys
    keys_known: bool
    states: list[tuple[str, int]]  # run-length encoded, in the order of the product of `axes`
    axes: list[Axis] | None = None


class Grid(ProjectCommand[GridReport], frozen=True, kw_only=True):
    """Report the state of every partition key of a node, compactly enough for a million of them."""

    node: str
    known_keys: str = ""  # the `digest` of an earlier report, whose `axes` are not sent again

    def execute(self, context: CommandContext) -> GridReport:
        with context.project(self.files) as project:
            ledger, node = project.cache.ledger, project.graph.find(self.node)
            running = {number for number in ledger.running() if ledger.locks.is_held(number)}
            # A run saves its partition indexes as it ends. Until then, a plan reads each key's records.
            if running and node.is_cached and node.dimensions:
                plan = _plan_selection(project, node, {dimension: [] for dimension in node.dimensions})
                if plan and (states := _states_in_first_run(ledger, plan, plan.states[node.id], running)):
                    return self._report(plan.states[node.id], states)
            plan, state = _plan_node(project, node)
            if not state.has_keys:
                return GridReport(digest="", keys_known=False, states=[], axes=[])
            return self._report(state, _planned_states(ledger, plan, state, running))

    def _report(self, state: NodeState, states: list[str]) -> GridReport:
        keys = state.keys
        report = GridReport(keys.digest, True, [(each, len(list(rows))) for each, rows in groupby(states)])
        if keys.digest != self.known_keys:
            report.axes = [Axis(name, list(map(text_of, axis))) for name, axis in keys.axes.items()]
        return report


def _planned_states(ledger: Ledger, plan: Plan, state: NodeState, running: set[int]) -> list[str]:
    """Return each key's state. `running` has the numbers of the runs that were running before the plan."""
    keys, node = state.keys, state.node
    states = ["cached"] * len(keys)
    with_result = "stale" if node.is_cached else "ran"
    for row in _uncached_rows(state):
        results = ledger.candidates(node.id, keys.label(row)) if state.results else []
        if not results:
            states[row] = "never_run"
        elif not (node.is_cached and results[0][1] >> RUN_SHIFT in running):  # or it is newer than the plan
            states[row] = with_result
    for row in _failed_rows(state, _unresolved_failures(ledger, plan)):
        states[row] = "failed"
    return states


def _states_in_first_run(ledger: Ledger, plan: Plan, state: NodeState, running: set[int]) -> list[str] | None:
    """Return each key's state without planning it, or None unless every result is from a running run."""
    if not state.has_keys:
        return None
    node, labels, states = state.node.id, [], []
    for label in map(state.keys.label, range(len(state.keys))):
        results = ledger.candidates(node, label) if state.results else []
        if results and results[0][1] >> RUN_SHIFT not in running:
            return None
        labels.append(label)
        states.append("cached" if results else "never_run")
    failed = _unresolved_failures(ledger, plan)[node]
    return ["failed" if label in failed else each for label, each in zip(labels, states, strict=True)]


def _plan_node(project: Project, node: Node, key: str = "") -> tuple[Plan, NodeState]:
    """Plan a node: only its partition `key` if `--partition` could select that, and otherwise all of it."""
    dimensions = sorted(node.dimensions)
    parts = re.fullmatch(",".join(f"{re.escape(each)}=([^,]*)" for each in dimensions), key)
    plan = None
    if key and parts:
        selection = {each: [text] for each, text in zip(dimensions, parts.groups(), strict=True)}
        plan = _plan_selection(project, node, selection)
    plan = plan or project.plan(Request(command="status", targets=[node.id]))
    return plan, plan.states[node.id]


def _plan_selection(project: Project, node: Node, selection: Selection) -> Plan | None:
    with suppress(UsageError):
        return project.plan(Request(command="status", targets=[node.id], selection=selection))
    return None


# The preview of one result


class SampleTable(JsonObject):
    columns: list[str]
    rows: list[list[str | None]]  # as text, since a browser would round a large integer


class PreviewReport(JsonObject):
    current: bool
    result: Materialization | None
    failure: StepFailure | None
    table: SampleTable | None = None
    text: str | None = None
    shape: Shape | None = None
    images: list[Image] = []


class Preview(ProjectCommand[PreviewReport], frozen=True, kw_only=True):
    """Report the shape and first rows of a step's current result or else its latest, and any failure."""

    node: str
    key: str = ""  # such as `month=3`
    rows: int

    def execute(self, context: CommandContext) -> PreviewReport:
        with context.project(self.files) as project:
            plan, state = _plan_node(project, project.graph.find(self.node), self.key)
            ledger, row = project.cache.ledger, self._row(state)
            current = state.index.ids[row] if state.opened else 0
            failed = None if current else _failed_rows(state, _unresolved_failures(ledger, plan)).get(row)
            report = PreviewReport(bool(current), None, step_failure(ledger, failed) if failed else None)
            if shown := current or next((each for _, each in ledger.candidates(state.node.id, self.key)), 0):
                record = ledger.record(shown)
                report.result = materialization_of(record)
                report.shape = dict(shape_of(project, record.artifact, self.rows))
                report.images = images_in(project.settings.root, record.artifact)
                if "sample" in report.shape:
                    sample = format_sample(report.shape.pop("sample"))
                    report.table, report.text = (None, sample) if isinstance(sample, str) else (sample, None)
            return report

    def _row(self, state: NodeState) -> int:
        for row in state.rows if state.has_keys else ():
            if state.keys.label(row) == self.key:
                return row
        raise NotFound(
            f"{state.node.name} has no key {self.key!r}",
            "Give key= as name=value, with commas between dimensions in the order of their names.",
        )


def format_sample(sample: object) -> SampleTable | str:
    """Format a list of objects as a table, whose missing values stay null, and anything else as JSON."""
    if not (isinstance(sample, list) and sample and all(isinstance(row, dict) and row for row in sample)):
        return _truncate(json.dumps(sample, indent=2, ensure_ascii=False), _MAX_TEXT)
    columns = list(dict.fromkeys(name for row in sample for name in row))[:_MAX_COLUMNS]
    return SampleTable(columns, [[_cell(row.get(column)) for column in columns] for row in sample])


def _cell(value: object) -> str | None:
    if value is None:
        return None
    return _truncate(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), _MAX_CELL)


def _truncate(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"
