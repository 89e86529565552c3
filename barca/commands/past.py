"""Finding a node's past results: the latest, those of a run, a time or a tag, or all that are kept."""

import re
from datetime import UTC, datetime

from msgspec import Struct

from barca.errors import NotFound, UsageError, join_truncated
from barca.planner.hashing import digest
from barca.planner.keys import text_of
from barca.planner.nodes import Node
from barca.planner.records import RUN_SHIFT, Record
from barca.planner.scope import Request
from barca.planner.selection import Selection, matches
from barca.runtime.project import Project
from barca.store import artifacts
from barca.store.ledger import history, tags, timeline
from barca.store.ledger.ledger import MAX_CANDIDATES, Ledger, decode_run
from barca.store.ledger.timeline import Change
from barca.store.remote.catalog import copy_of
from barca.text.formats import utc

PREVIOUS, EVERY = "~", "*"
"""In place of a run, a date or a tag: the result before the latest, and all results that are kept."""


class PastResults(Struct):
    """A node's records, with their keys in each dimension."""

    records: list[Record]
    keys: dict[str, list[object]]


def past_results(project: Project, node: Node, at: str | None, selection: Selection) -> PastResults:
    """Return a record for each key as of `at`, or with None the latest. Raises if there is none."""
    ledger, dimensions = project.cache.ledger, sorted(node.dimensions)
    changes: dict[str, Change] = {}
    if not (dimensions or at or selection):
        records = [ledger.record(each) for _, each in ledger.candidates(node.id, "")[:1]]
    elif at == EVERY:
        records = _kept(project, node)
    elif tag := tags.tags_of(ledger, node.id).get(at or ""):
        records = list(map(ledger.record, tag.records))
    else:
        changes = _in_force(ledger, node, at)
        records = [change.record for change in changes.values()]
    found = _with_keys(project, node, records, selection, only_declared=at is None)
    if not found.records:
        when = {None: "yet", EVERY: "that is kept", PREVIOUS: "before its latest"}.get(at, f"at {at}")
        raise NotFound(
            f"'{node.name}' has no result {when}" + " for those keys" * bool(selection and records),
            f"`barca stats {node.name}` lists its executions, and `barca tag` the tags.",
        )
    if at and changes:
        _reject_doubtful(ledger, node, at, [changes[record.key] for record in found.records])
    return found


def _kept(project: Project, node: Node) -> list[Record]:
    ledger = project.cache.ledger
    return [
        record
        for record in history.records_of_node(ledger, node.id)
        if (artifact := record.outcome.artifact)
        if artifacts.exists(ledger.root, artifact) or (project.settings.remote and copy_of(ledger, artifact))
    ]


def _in_force(ledger: Ledger, node: Node, at: str | None) -> dict[str, Change]:
    changes = timeline.changes_of(ledger, node.id)
    if at is None:
        return timeline.in_force(changes, lambda _: True)
    if at == PREVIOUS:
        return timeline.in_force(changes, lambda change: change.run != changes[-1].run)
    if (moment := _moment(at)) is not None:
        if (oldest := _oldest_run(ledger))[0] > 1 and moment < oldest[1]:
            raise NotFound(
                f"the history goes back only to {utc(oldest[1])} UTC",
                "Give a later time. To keep a result for good, name it with `barca tag`.",
            )
        return timeline.in_force(changes, lambda change: change.time <= moment)
    try:
        run = history.find_run(ledger, at)
    except NotFound:
        named = join_truncated(list(tags.tags_of(ledger, node.id))) or "none"
        raise NotFound(
            f"'{at}' is not a run, a date such as 2026-10-22, or a tag of {node.name}",
            f"`barca history` lists the runs. The node's tags are: {named}.",
        ) from None
    end = run.finished or max((each.time for each in changes if each.run == run.number), default=run.started)
    return timeline.in_force(
        changes,
        lambda each: each.run == run.number or (each.run < run.number and each.time <= end),
        run.number,
    )


def _moment(text: str) -> float | None:
    """Parse a time, which is UTC unless it says otherwise. It stands for the end of that day or second."""
    if not re.match(r"\d{4}-", text):
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError as error:
        raise UsageError(
            f"'{text}' is not a date: {error}", "Write 2026-10-22 or 2026-10-22T08:00."
        ) from None
    length = 86400 if len(text) == len("2026-10-22") else 0 if moment.microsecond else 1
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() + length


def _oldest_run(ledger: Ledger) -> tuple[int, float]:
    """Return the number and the start of the oldest run that retention has kept."""
    return next(
        ((run.number, run.started) for _, data in ledger.scan("runs") if (run := decode_run(data))), (0, 0)
    )


def _reject_doubtful(ledger: Ledger, node: Node, at: str, changes: list[Change]) -> None:
    """Refuse results that may not have been current, where this ledger lacks a part of the history."""
    oldest = _oldest_run(ledger)[0]
    run = None if at == PREVIOUS or _moment(at) is not None else history.find_run(ledger, at)
    for change in changes:
        if 0 < change.run < oldest and len(ledger.candidates(node.id, change.record.key)) == MAX_CANDIDATES:
            raise NotFound(
                f"the result that '{node.name}' had at {at} is gone",
                "To keep a result for good, name it with `barca tag`.",
            )
        is_reused = run and run.client_run_id and change.run != run.number
        if run and is_reused and len(ledger.candidates(node.id, change.record.key)) > 1:
            raise UsageError(
                f"run {run.run_id} was on another machine, and only that one knows which result of "
                f"'{node.name}' it reused",
                f"Use `--at {run.client_run_id} --local` there, or name the run that computed the result.",
            )


def _with_keys(
    project: Project, node: Node, records: list[Record], selection: Selection, only_declared: bool
) -> PastResults:
    """Read each record's key from its label, and keep the selected ones. A declared key keeps its type."""
    dimensions = sorted(node.dimensions)
    for name in selection.keys() - dimensions:
        raise UsageError(f"'{node.name}' has no dimension `{name}`", "Leave it out of --partition.")
    label = re.compile(",".join(f"{re.escape(each)}=(.*)" for each in dimensions), re.DOTALL)
    parts = {record.key: found.groups() for record in records if (found := label.fullmatch(record.key))}
    axes: dict[str, list[object]] = {}
    if dimensions and parts:
        state = project.plan(Request(command="status", targets=[node.id])).states[node.id]
        axes = state.keys.axes if state.has_keys else {}
    typed = [{text_of(key): key for key in axes.get(name, ())} for name in dimensions]
    for place, name in enumerate(dimensions):
        wanted = {texts[place]: texts[place] for texts in parts.values()}
        if only_declared and axes and not _has_overrides(project.cache.ledger, node):
            wanted = {text: text for text in wanted if text in typed[place]}
        if name in selection:
            wanted = {text: text for _, found in matches(wanted, selection[name]) for text in found}
        parts = {key: texts for key, texts in parts.items() if texts[place] in wanted}
    ranks = [dict(zip(each, range(len(each)), strict=True)) for each in typed]
    records = sorted(
        (record for record in records if record.key in parts),
        key=lambda record: [rank.get(text, -1) for rank, text in zip(ranks, parts[record.key], strict=True)],
    )
    keys = {
        name: [_typed(typed[place], parts[record.key][place]) for record in records]
        for place, name in enumerate(dimensions)
    }
    return PastResults(records, keys)


def _typed(declared: dict[str, object], text: str) -> object:
    """Return a key with its type. One that is no longer declared is an integer if the declared ones are."""
    if text in declared:
        return declared[text]
    return (
        int(text) if type(next(iter(declared.values()), "")) is int and text.lstrip("-").isdecimal() else text
    )


def _has_overrides(ledger: Ledger, node: Node) -> bool:
    """Return whether the node last ran with `--set`, which may have given it other keys."""
    run = ledger.run(ledger.history(node.id).last >> RUN_SHIFT)
    return bool(run and run.params)


def reads_of(project: Project, node: Node, records: list[Record]) -> dict[str, str]:
    """Return a digest of each input and each observed dependency that these results have."""
    ledger, found = project.cache.ledger, dict[str, set[str]]()
    waiting, seen = [each for record in records for each in record.outcome.reads], {""}
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            waiting.append((reads := ledger.reads(name)).parent)
            for kind, path, fingerprint in reads.items:
                found.setdefault(f"{kind} {path}".strip(), set()).add(fingerprint)
    edges = project.graph.edges[node.id]
    for record in records:
        for edge, token in zip(edges, record.inputs, strict=False):
            name = edge.upstream if len(edges) == len(record.inputs) else "of the step"
            found.setdefault(f"input {name}", set()).add(token)
    return {part: digest(*sorted(each)) for part, each in found.items()}
