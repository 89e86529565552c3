"""`barca diff`: how two results of a node differ, and which code or input made the difference."""

import difflib
import json
import tarfile
from contextlib import ExitStack, suppress
from hashlib import file_digest
from itertools import islice
from typing import Any

from msgspec import Struct, structs

from barca.commands.base import CommandContext, Count, ProjectCommand
from barca.commands.open_results import open_results
from barca.commands.past import PREVIOUS
from barca.commands.report import JsonObject
from barca.commands.run_report import load_values
from barca.commands.sql_results import Results, ViewSource, fetch_absent
from barca.errors import UsageError
from barca.planner.hashing import changed_parts
from barca.planner.selection import Selection
from barca.runtime.events import Observer
from barca.runtime.project import open_ledger
from barca.settings.config import load_settings
from barca.store.artifacts import read_outline
from barca.store.safe_pickle import NotPlain
from barca.store.sql.compare import RowCounts, RowSamples, SchemaDiff, compare_rows, compare_schemas
from barca.store.values import jsonable
from barca.text.formats import utc

_MAX_LINES, _MAX_COMPARED_LINES = 200, 20_000
_LISTED_KEYS = 20


class Version(JsonObject):
    """One side of a diff. With several keys, the run is that of the newest result."""

    env: str
    run_id: str | None
    created_at: str
    git_commit: str | None


class KeysDiff(JsonObject):
    """The number of partition keys of each kind, and the first few of those that differ."""

    added: int
    removed: int
    changed: int
    unchanged: int
    names: list[str]


class DiffReport(JsonObject, kw_only=True):
    node: str
    before: Version
    after: Version
    identical: bool  # whether the stored bytes are the same
    causes: list[str]  # the parts of the code, the inputs and the files that differ
    keys: KeysDiff | None = None
    # For tables:
    schema: SchemaDiff | None = None
    rows: RowCounts | None = None
    samples: RowSamples | None = None
    # For other values:
    text: str | None = None


class _Side(Struct):
    results: Results
    source: ViewSource


class Diff(ProjectCommand[DiffReport], frozen=True, kw_only=True):
    """Compare a node's latest result, or that at `to`, with an earlier one or another environment's."""

    target: str
    at: str | None = None
    to: str | None = None
    against: str | None = None
    key: list[str] = []
    partition: Selection = {}
    samples: Count = 5

    def execute(self, context: CommandContext) -> DiffReport:
        settings, observer = context.settings, context.observer
        if self.to and not (self.at or self.against):
            raise UsageError("--to needs something to compare with", "Add --at or --against.")
        with ExitStack() as stack:
            ours = theirs = open_results(
                settings, self.files, stack.enter_context(context.ledger()), observer
            )
            if self.against not in (None, settings.env):
                other = load_settings(settings.cwd, settings.environ, self.against, None, True)
                theirs = open_results(other, self.files, stack.enter_context(open_ledger(other)), observer)
            at = self.at or (None if self.against else PREVIOUS)
            after = _Side(ours, ours.past(self.target, self.to, self.partition, explain=True))
            before = _Side(theirs, theirs.past(self.target, at, self.partition, explain=True))
            report = _outline(before, after)
            stored = [*before.source.artifacts, *after.source.artifacts]
            is_tabular = self.key or all(each.is_table for each in stored)
            _keep_differing(before, after)
            for side in (before, after):
                fetch_absent(side.results, self.target, side.source, observer)
            if is_tabular and not (settings.served and any(each.is_pickled for each in stored)):
                self._compare_tables(before, after, report, observer)
            else:
                report.text = _text_diff(_lines(before, observer), _lines(after, observer))
                if not (report.text or report.identical):
                    report.text = "(they print alike, but differ in type or in how they are stored)"
        return report

    def _compare_tables(self, before: _Side, after: _Side, report: DiffReport, observer: Observer) -> None:
        report.schema, report.rows, report.samples = SchemaDiff({}, {}, {}), RowCounts(), RowSamples()
        if report.identical:
            return
        import duckdb

        from barca.commands.sql import Views
        from barca.store.sql.session import open_session

        def table_of(side: _Side) -> Any:
            """Return a side's rows without the column of labels, or None if it has no result to read."""
            source = structs.replace(
                side.source, labels=side.source.labels and [""] * len(side.source.labels)
            )
            views = Views(side.results, session, observer)
            return views.relation(self.target, source) if source.artifacts else None

        with open_session() as session:
            try:
                old, new = _with_columns(table_of(before), table_of(after))
                dimensions = [name for name in after.source.dimensions if name not in self.key]
                key = dimensions + self.key if self.key else []
                report.schema = compare_schemas(old, new)
                report.rows, report.samples = compare_rows(
                    session.connection, old, new, key, min(self.samples, 1000)
                )
            except duckdb.Error as error:
                raise UsageError(
                    f"cannot compare the results: {error}", "Query them with `barca sql`."
                ) from None


def _with_columns(old: Any, new: Any) -> tuple[Any, Any]:
    """Return both tables. One that is None, or an empty list, gets the other's columns and no rows."""
    if old is None or (new is not None and _is_empty_list(old) and not _is_empty_list(new)):
        return new.limit(0), new
    if new is None or (_is_empty_list(new) and not _is_empty_list(old)):
        return old, old.limit(0)
    return old, new


def _is_empty_list(relation: Any) -> bool:
    """Return whether a result has no rows, and so no columns of its own to compare."""
    return "json" in relation.columns and not relation.limit(1).fetchall()


def _digests(source: ViewSource) -> dict[str, str]:
    return {label: each.digest for label, each in zip(source.labels or [""], source.artifacts, strict=True)}


def _outline(before: _Side, after: _Side) -> DiffReport:
    """Report all that the ledger can tell without reading a result."""
    old, new = _digests(before.source), _digests(after.source)
    differing = [label for label in old | new if old.get(label) != new.get(label)]
    added, removed = len(new.keys() - old.keys()), len(old.keys() - new.keys())
    changed = len(differing) - added - removed
    keys = KeysDiff(added, removed, changed, len(new) - added - changed, differing[:_LISTED_KEYS])
    code = changed_parts(before.source.code, after.source.code)
    then, now = before.source.reads, after.source.reads
    return DiffReport(
        node=after.source.node,
        before=_version(before),
        after=_version(after),
        identical=not differing,
        causes=code + sorted(name for name in then | now if then.get(name) != now.get(name)),
        keys=keys if after.source.labels else None,
    )


def _version(side: _Side) -> Version:
    newest = max(side.source.origins, key=lambda each: each.created)
    return Version(side.results.settings.env, newest.run_id, utc(newest.created), newest.git_commit)


def _keep_differing(before: _Side, after: _Side) -> None:
    """Drop the keys whose bytes are the same on both sides, so that they are neither fetched nor read."""
    same = _digests(before.source).items() & _digests(after.source).items()
    for side in (before, after):
        rows = [row for row, each in enumerate(_digests(side.source).items()) if each not in same]
        side.source = side.source.only(rows)


def _lines(side: _Side, observer: Observer) -> list[str]:
    """Return a result as lines of text. A server shows no pickle, since loading one runs code."""
    settings, source, lines = side.results.settings, side.source, list[str]()
    readable = [a for a in source.artifacts if a.format != "files" and not (a.is_pickled and settings.served)]
    loaded = load_values(side.results.project, readable, observer)
    for label, artifact in zip(source.labels or [""], source.artifacts, strict=False):
        lines += [f"[{label}]"] * bool(label)
        if artifact.format == "files":
            with suppress(NotPlain):
                value = read_outline(settings.root, artifact)
                lines += json.dumps(jsonable(value), indent=2, ensure_ascii=False).split("\n")
            lines += _listing(f"{settings.root}/{artifact.path}")
            continue
        value = loaded.get(artifact.path, "")
        lines += (value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)).split(
            "\n"
        )
        # A printed object may hide what differs.
        lines += [f"(a pickle with the digest {artifact.digest[:12]})"] * artifact.is_pickled
    return lines


def _listing(path: str) -> list[str]:
    with tarfile.open(path, "r:") as tar:
        files: list[tuple[tarfile.TarInfo, Any]] = [
            (each, tar.extractfile(each)) for each in tar if each.isfile()
        ]
        digests = [(each, file_digest(content, "sha256").hexdigest()[:12]) for each, content in files]
    return [f"{ascii(each.name)[1:-1]}  {each.size:,} bytes  {digest}" for each, digest in digests]


def _text_diff(before: list[str], after: list[str]) -> str:
    """Return a unified diff. Its cost can be quadratic, so it begins near the first difference and is cut."""
    same = next((at for at, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), None)
    start = max((min(len(before), len(after)) if same is None else same) - 3, 0)
    old, new = (each[start : start + _MAX_COMPARED_LINES] for each in (before, after))
    found = islice(difflib.unified_diff(old, new, lineterm=""), 3, None)
    lines = ["..." if line.startswith("@@") else line for line in islice(found, _MAX_LINES + 1)]
    is_cut = len(lines) > _MAX_LINES or max(len(before), len(after)) > start + _MAX_COMPARED_LINES
    return "\n".join(lines[:_MAX_LINES] + ["... (only the first differences are shown)"] * is_cut)
