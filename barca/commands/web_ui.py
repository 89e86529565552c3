"""The commands behind the web UI's pages. None of them runs a step, writes, or opens a pickle."""

import json
import re
from contextlib import suppress
from itertools import groupby
from typing import Any

from msgspec import structs

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.failures import failed_checks, failed_rows, held_rows, polls_not_ready
from barca.commands.graph import KeyCounts, key_counts
from barca.commands.history import StepFailure, step_failure
from barca.commands.list_nodes import groups_of, tags_of
from barca.commands.node_results import Image, images_in
from barca.commands.report import JsonObject
from barca.commands.status import (
    Failures,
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
from barca.planner.node_state import NodeState, State
from barca.planner.node_status import CHECK_FAILED
from barca.planner.nodes import Node
from barca.planner.observed import FILE, ON_DISK
from barca.planner.params import shown_leaves
from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT
from barca.planner.scope import Request
from barca.planner.selection import Selection
from barca.runtime.project import Project
from barca.store.cache import Cache
from barca.store.ledger.ledger import Ledger
from barca.store.sinks.failures import is_sink_failure
from barca.text.formats import count

_MAX_WATCHED = 2000
_MAX_CELL, _MAX_TEXT, _MAX_COLUMNS = 300, 20_000, 200


# The overview of all nodes


class LastRun(JsonObject):
    created_at: str
    elapsed_seconds: float


class CheckSummary(JsonObject):
    name: str
    state: str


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
    checks: list[CheckSummary]
    failed: int  # how many of its steps the state `failed` or `check_failed` is about


class CheckDetail(JsonObject):
    id: str
    name: str
    blocking: bool
    state: str
    failures: Failures | None


class NodeDetail(StatusEntry, kw_only=True):
    place: str
    description: str | None
    tags: dict[str, str]
    is_manual: bool
    checks: list[CheckDetail]  # type: ignore[assignment]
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
    graph, entries = project.graph, status_entries(project, plan)
    checks = {
        each.id: CheckDetail(each.id, each.name, each.check.blocking, each.check.state or "", each.failures)
        for each in entries
        if each.check
    }
    nodes, details = [], {}
    settable: dict[str, dict[str, Any]] = {}
    for entry in entries:
        settable[entry.id] = {
            name: value for each in entry.inputs for name, value in settable.get(each, {}).items()
        } | shown_leaves(entry.params)
        if entry.check:
            continue
        node, fields = graph.nodes[entry.id], structs.asdict(entry)
        fields["checks"] = [checks[each] for each in entry.checks or ()]
        details[node.id] = NodeDetail(
            **fields,
            place=node.place,
            description=node.description,
            tags=tags_of(node),
            is_manual=node.freshness == "manual" and node.kind != "sensor",
            settable=settable[node.id],
        )
        nodes.append(_summary(node, details[node.id]))
    by_imports = [item for file in graph.files.values() for item in file.observed]
    read = [item for item in (*by_imports, *project.cache.changes.looked_at) if item[0] in ON_DISK]
    return OverviewReport(
        nodes=nodes,
        groups=groups_of(graph, details),
        load_errors=[LoadError(fault.file, fault.error.message) for fault in graph.faults],
        details=details,
        watched=[(FILE, path) for path in graph.modules.paths_read] + read[:_MAX_WATCHED],
    )


def _summary(node: Node, entry: NodeDetail) -> NodeSummary:
    last = entry.last_materialization
    return NodeSummary(
        id=entry.id,
        name=entry.name,
        kind=entry.kind,
        inputs=entry.inputs,
        partitioned=entry.partitioned,
        state=entry.state,
        detail=entry.detail.partition("\n")[0][:200],
        keys=key_counts(entry),
        last=LastRun(last.created_at, last.elapsed_seconds) if last else None,
        schedule=node.schedule.cron if node.schedule else None,
        checks=[CheckSummary(check.name, check.state) for check in entry.checks],
        failed=entry.failures.count if entry.failures else 0,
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
                if plan and (states := _states_in_first_run(ledger, plan.states[node.id], running)):
                    return self._report(plan.states[node.id], states)
            plan, state = _plan_node(project, node)
            if not state.has_keys:
                return GridReport(digest="", keys_known=False, states=[], axes=[])
            return self._report(state, _planned_states(project.cache, plan, state, running))

    def _report(self, state: NodeState, states: list[str]) -> GridReport:
        keys = state.keys
        report = GridReport(keys.digest, True, [(each, len(list(rows))) for each, rows in groupby(states)])
        if keys.digest != self.known_keys:
            report.axes = [Axis(name, list(map(text_of, axis))) for name, axis in keys.axes.items()]
        return report


def _planned_states(cache: Cache, plan: Plan, state: NodeState, running: set[int]) -> list[str]:
    """Return each key's state. `running` has the numbers of the runs that were running before the plan."""
    keys, node = state.keys, state.node
    states = ["cached"] * len(keys)
    with_result = "stale" if node.is_cached else "ran"
    for row in state.steps if state.opened and node.kind != "sensor" else state.rows:
        results = cache.candidates(node.id, keys.label(row)) if state.results else []
        if row in state.steps and state.steps[row].state is State.BLOCKED:
            states[row] = "blocked"
        elif not results:
            states[row] = "never_run"
        elif not (node.is_cached and results[0][1] >> RUN_SHIFT in running):  # or it is newer than the plan
            states[row] = with_result
    if waiting := {poll.key for poll in polls_not_ready(cache, state)}:
        states = ["not_ready" if keys.label(row) in waiting else each for row, each in enumerate(states)]
    for row in held_rows(plan, state):
        states[row] = CHECK_FAILED
    for row in failed_rows(cache, state):
        states[row] = "failed"
    return states


def _states_in_first_run(ledger: Ledger, state: NodeState, running: set[int]) -> list[str] | None:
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
    failed = {record.key for record in ledger.last_failures(node)}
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


class FailedCheck(JsonObject):
    name: str
    blocking: bool
    failure: StepFailure


class PreviewReport(JsonObject):
    current: bool
    result: Materialization | None
    failure: StepFailure | None
    failed_checks: list[FailedCheck]
    older: bool = False  # the result is from before the failure of its step
    omissions: list[str] = []  # a sentence for each way in which the value is cut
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
            failed = failed_rows(project.cache, state).get(row)
            checks = [
                FailedCheck(check.node.name, check.node.blocking, step_failure(ledger, check.failures[row]))
                for check in failed_checks(plan, state)
                if row in check.failures
            ]
            failure = step_failure(ledger, failed) if failed else None
            report = PreviewReport(bool(current), None, failure, checks)
            if shown := current or next((each for _, each in ledger.candidates(state.node.id, self.key)), 0):
                record = ledger.record(shown)
                report.result = materialization_of(record)
                report.older = bool(failed and not is_sink_failure(failed))
                report.shape = dict(shape_of(project, record.artifact, self.rows))
                report.images = images_in(project.settings.root, record.artifact)
                if "sample" in report.shape:
                    sample, report.omissions = format_sample(report.shape.pop("sample"), report.shape)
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


def format_sample(sample: object, shape: Shape) -> tuple[SampleTable | str, list[str]]:
    """Format a list of objects as a table, whose missing values stay null, and anything else as JSON.

    Also return a sentence for each thing that is left out of the value, which has this `shape`.
    """
    if not (isinstance(sample, list) and sample and all(isinstance(row, dict) and row for row in sample)):
        text = json.dumps(sample, indent=2, ensure_ascii=False)
        total = shape.get("rows") or shape.get("key_count") or len(shape.get("keys", ()))
        omissions = _omission(len(sample), total, "item") if isinstance(sample, list | dict) else []
        return _truncate(text, _MAX_TEXT), omissions + _omission(_MAX_TEXT, len(text), "character")
    names = list(dict.fromkeys(name for row in sample for name in row))
    columns = names[:_MAX_COLUMNS]
    rows = [[_cell(row.get(column)) for column in columns] for row in sample]
    omissions = _omission(len(rows), shape.get("rows", 0), "row") + _omission(
        len(columns), len(names), "column"
    )
    if 0 < (typed := len(shape.get("columns", ()))) < len(names):
        omissions.append(f"The schema has only the first {count(typed, 'column')}.")
    if any(cell and len(cell) > _MAX_CELL for row in rows for cell in row):
        omissions.append(f"Cells are cut after {_MAX_CELL} characters.")
    return SampleTable(columns, rows), omissions


def _omission(shown: int, total: int, noun: str) -> list[str]:
    return [f"Showing the first {shown:,} of {count(total, noun)}."] if shown < total else []


def _cell(value: object) -> str | None:
    if value is None:
        return None
    return _truncate(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), _MAX_CELL)


def _truncate(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"
