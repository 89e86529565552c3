"""One result to look at: its shape and first rows, or the failure that stands in its place.

Cells are sent as text, since a browser would round a large integer.
"""

import json

from barca.commands.reports.failures import failed_rows, failure_entry, standing_failures
from barca.commands.reports.status import materialization_of, shape_of
from barca.commands.reports.wording import Document
from barca.planner.node_state import NodeState
from barca.planner.plan import Plan
from barca.runtime.project import Project

_CELL_CHARACTERS, _TEXT_CHARACTERS, _MOST_COLUMNS = 300, 20_000, 200


def preview_report(project: Project, plan: Plan, state: NodeState, row: int, rows: int) -> Document:
    """The result that would be served or, if there is none, the latest."""
    ledger = project.cache.ledger
    served = state.index.ids[row] if state.opened else 0
    latest = [each for _, each in ledger.candidates(state.node.id, state.keys.label(row))[:1]]
    failed = None if served else failed_rows(state, standing_failures(ledger, plan)).get(row)
    report: Document = {
        "current": bool(served),
        "result": None,
        "failure": failed and failure_entry(ledger, failed),
    }
    if served or latest:
        record = ledger.record(served or latest[0])
        shape = dict(shape_of(project, record.artifact, rows))
        report["result"] = materialization_of(record)
        report |= (as_text(shape.pop("sample")) if "sample" in shape else {}) | {"shape": shape}
    return report


def as_text(sample: object) -> Document:
    """A list of objects is a `table`, whose missing values stay null. Anything else is a `text`."""
    if not (isinstance(sample, list) and sample and all(isinstance(row, dict) and row for row in sample)):
        return {"text": _clipped(json.dumps(sample, indent=2, ensure_ascii=False), _TEXT_CHARACTERS)}
    columns = list(dict.fromkeys(name for row in sample for name in row))[:_MOST_COLUMNS]
    return {"table": {"columns": columns, "rows": [[_cell(row.get(c)) for c in columns] for row in sample]}}


def _cell(value: object) -> str | None:
    if value is None:
        return None
    return _clipped(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), _CELL_CHARACTERS
    )


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"
