"""The result that each view of `barca sql` reads: the current one or, failing that, the last.

It does not import DuckDB, since a server uses it to answer clients and runs no query itself.
"""

from collections.abc import Callable, Iterable
from datetime import date, datetime
from typing import Any, Literal, Protocol, cast

from msgspec import Struct, structs

from barca.commands.explain import command_to_compute
from barca.commands.past import past_results, reads_of
from barca.commands.status import CacheState, StatusEntry, status_entries
from barca.errors import InfraError, UsageError
from barca.markers import OUTPUT
from barca.planner.keys import Keys, text_of
from barca.planner.node_state import NodeState
from barca.planner.records import RUN_SHIFT, Artifact, Record
from barca.planner.scope import Request
from barca.planner.selection import Selection
from barca.planner.views import views_of
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.settings.config import Settings
from barca.settings.sizes import format_size
from barca.store import artifacts
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.tags import tags_of
from barca.store.remote import downloads
from barca.store.remote.catalog import RemoteCopy, copy_of
from barca.store.sql.history import HistoryTable, Rows, history_rows
from barca.text.formats import count

_PARSERS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": "True".__eq__,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
}


class KeyColumn(Struct):
    """One dimension's key for each artifact of a view. They are text, so that JSON keeps their type."""

    kind: Literal["str", "int", "float", "bool", "date", "datetime"]
    texts: list[str]

    @classmethod
    def of(cls, keys: list[Any]) -> "KeyColumn":
        """Keys of mixed types become text."""
        kinds = {type(key).__name__ for key in keys}
        return cls(cast(Any, kinds.pop()) if len(kinds) == 1 else "str", list(map(text_of, keys)))

    def keys(self) -> list[Any]:
        return list(map(_PARSERS[self.kind], self.texts))


class Origin(Struct, array_like=True, gc=False):
    """When a result was made, and by which run, if retention has kept that run."""

    created: float
    reader: str  # see `Outcome.reader`
    tags: list[str]
    run_id: str | None = None
    params: str | None = None  # its `--set` overrides, as JSON
    git_commit: str | None = None
    git_branch: str | None = None
    git_dirty: bool | None = None


class ViewSource(Struct):
    """The artifacts behind one view."""

    node: str
    labels: list[str] | None  # the partition key of each artifact, if the node is partitioned
    artifacts: list[Artifact]
    packs: list[str]  # for each artifact, the pack that the store has it in, or ""
    staleness: str | None
    fix: str
    dimensions: dict[str, KeyColumn] = {}
    # Only for past results:
    origins: list[Origin] = []  # one for each artifact
    code: dict[str, str] = {}  # the parts of the newest one's definition
    reads: dict[str, str] = {}  # a digest of each input and observed dependency

    def only(self, rows: list[int]) -> "ViewSource":
        """Return the source with only the artifacts at these positions."""
        return structs.replace(
            self,
            labels=self.labels and [self.labels[row] for row in rows],
            artifacts=[self.artifacts[row] for row in rows],
            packs=[self.packs[row] for row in rows],
            origins=[self.origins[row] for row in rows],
            dimensions={
                name: KeyColumn(each.kind, [each.texts[row] for row in rows])
                for name, each in self.dimensions.items()
            },
        )


class Results(Protocol):
    """Where the views' results come from: this machine's ledger, or a team's server."""

    settings: Settings
    names: dict[str, tuple[str, str]]  # by view, its node's id and name

    @property
    def project(self) -> Project: ...

    def with_results(self) -> list[str]: ...

    def status(self) -> list[StatusEntry]: ...

    def history(self, table: HistoryTable) -> Rows: ...

    def source_of(self, name: str) -> ViewSource: ...

    def past(self, name: str, at: str | None, selection: Selection, explain: bool = False) -> ViewSource:
        """Return the results that `past_results` finds. With `explain`, add their `code` and `reads`."""

    def fetch(self, source: ViewSource, absent: list[Artifact]) -> list[Artifact]:
        """Download artifacts from the remote store, and return those that it does not have."""


class LedgerResults:
    """The results in this machine's ledger."""

    def __init__(self, project: Project) -> None:
        self.project, self.settings = project, project.settings
        views = views_of(project.graph.nodes.values())
        self.names = {name: (view.node.id, view.node.name) for name, view in views.items()}
        self._outputs = {name: view.output for name, view in views.items() if view.output}

    def with_results(self) -> list[str]:
        return sorted(name for name, (node, _) in self.names.items() if self.project.cache.has_result(node))

    def status(self) -> list[StatusEntry]:
        project = self.project
        return status_entries(project, project.plan(Request(command="status")))

    def history(self, table: HistoryTable) -> Rows:
        return history_rows(self.project.cache.ledger, table)

    def source_of(self, name: str) -> ViewSource:
        project = self.project
        node = project.graph.find(self.names[name][0] if name in self.names else name)
        plan = project.plan(Request(command="status", targets=[node.id]))
        state, fix = plan.states[node.id], f"Run `{command_to_compute(project, node)}`."
        if not state.has_keys:
            upstream = next(iter(project.graph.wirings[node.id].key_sources.values()))
            raise UsageError(
                f"the keys of '{name}' are not known until '{project.graph.nodes[upstream].name}' has run",
                fix,
            )
        keys, rows = state.keys, range(len(state.keys))
        if output := self._outputs.get(name):  # the view is as if the node had returned only this part
            keys = Keys({dimension: axis for dimension, axis in keys.axes.items() if dimension != OUTPUT})
            rows = rows[node.outputs.index(output) :: len(node.outputs)]
        parts = self._latest(state, rows)
        if not parts:
            why = "has no result yet" if len(state.keys) else "has no keys, so its columns are not known"
            raise UsageError(f"'{name}' {why}", fix)
        entry = next(each for each in status_entries(project, plan) if each.id == node.id)
        columns = zip(*map(keys.parts, parts), strict=True)
        return ViewSource(
            node.id,
            list(map(keys.label, parts)) if keys.dimensions else None,
            list(parts.values()),
            self._packs(parts.values()),
            _staleness(name, entry.cache, len(keys) - len(parts)),
            fix,
            {
                dimension: KeyColumn.of(list(cells))
                for dimension, cells in zip(keys.dimensions, columns, strict=True)
            },
        )

    def past(self, name: str, at: str | None, selection: Selection, explain: bool = False) -> ViewSource:
        project, ledger = self.project, self.project.cache.ledger
        is_view = name in self._outputs and not project.graph.has(name)
        node = project.graph.find(self.names[name][0] if name in self.names else name)
        if is_view:
            selection = {**selection, OUTPUT: [self._outputs[name]]}
        found = past_results(project, node, at, selection)
        records = found.records
        keys = {d: each for d, each in found.keys.items() if not is_view or d != OUTPUT}
        return ViewSource(
            node.id,
            [each.key for each in records] if keys else None,
            [each.artifact for each in records],
            self._packs(each.artifact for each in records),
            None,
            "To keep a result for good, name it with `barca tag`.",
            {dimension: KeyColumn.of(cells) for dimension, cells in keys.items()},
            origins_of(ledger, node.id, records),
            project.cache.blocks.whole(
                ledger.definition(max(records, key=lambda each: each.created).definition)
            )
            if explain
            else {},
            reads_of(project, node, records) if explain else {},
        )

    def fetch(self, source: ViewSource, absent: list[Artifact]) -> list[Artifact]:
        cache = self.project.cache
        lost = downloads.fetch(self.settings, absent, cache.ledger)
        if lost and source.labels:  # or `get` would not look at each key of a large node
            cache.usage.note_evicted((), [source.node])
            cache.usage.save()
        return lost

    def _packs(self, stored: Iterable[Artifact]) -> list[str]:
        """Return the pack of each artifact, which only a server's clients need."""
        copies = (self.settings.served and copy_of(self.project.cache.ledger, each) for each in stored)
        return [(copy or RemoteCopy()).pack for copy in copies]

    def _latest(self, state: NodeState, rows: range) -> dict[int, Artifact]:
        """Return, by position in `rows`, the current result or else the last."""
        cache, found = self.project.cache, {}
        for position, row in enumerate(rows):
            key, record_id = state.keys.label(row), state.index.ids[row] if state.opened else 0
            record_id = record_id or next((i for _, i in cache.candidates(state.node.id, key)), 0)
            if record_id:
                found[position] = cache.record(record_id).artifact
        return found


def fetch_absent(results: Results, name: str, source: ViewSource, observer: Observer) -> None:
    """Download those of a source's artifacts that are not intact here. One that is gone is an error."""
    settings = results.settings
    if absent := [each for each in source.artifacts if not artifacts.intact(settings.root, each)]:
        if lost := results.fetch(source, absent):
            where = "here and in the remote store" if settings.remote else "or was evicted"
            raise (InfraError if settings.remote and not source.origins else UsageError)(
                f"a result of '{name}' is missing or damaged, {where}: {lost[0].path}", source.fix
            )
        size = format_size(sum(artifact.size for artifact in absent))
        observer.note(f"fetched {count(len(absent), 'remote artifact')} ({size})")


def origins_of(ledger: Ledger, node: str, records: list[Record]) -> list[Origin]:
    runs = {number: ledger.run(number) for number in {each.id >> RUN_SHIFT for each in records}}
    tags: dict[int, list[str]] = {}
    for tag in tags_of(ledger, node).values():
        for record_id in tag.records:
            tags.setdefault(record_id, []).append(tag.name)
    return [
        Origin(
            each.created,
            each.outcome.reader,
            tags.get(each.id, []),
            *((run.run_id, run.params or None, run.git_commit, run.git_branch, run.git_dirty) if run else ()),
        )
        for each in records
        for run in [runs[each.id >> RUN_SHIFT]]
    ]


def _staleness(name: str, cache: CacheState, missing: int) -> str | None:
    if cache.state not in ("stale", "partial", "unknown", "never_run") and not missing:
        return None
    lacking = f"; {missing:,} of its keys {'have' if missing > 1 else 'has'} no rows yet" if missing else ""
    return (
        f"'{name}' {'may be' if cache.state == 'unknown' else 'is'} stale ({cache.detail}), so "
        f"this is its last result{lacking}"
    )
