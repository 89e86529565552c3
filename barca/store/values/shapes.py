"""Summarize a value for status and history, at a cost that does not grow with the value."""

from itertools import islice
from typing import Any

from barca.store.values import arrow
from barca.store.values.libraries import library_of

_MAX_ROWS = 1000
_MAX_KEYS = 100
# Naming the usual polars types here spares a polars project the import of pyarrow.
_ARROW_NAMES = {
    **{f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)},
    "Boolean": "bool",
    "Float32": "float",
    "Float64": "double",
    "String": "string",
    "Date": "date32[day]",
    "Datetime(time_unit='us', time_zone=None)": "timestamp[us]",
}


def shape_of_json(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        shape: dict[str, Any] = {"type": "dict", "keys": list(islice(value, _MAX_KEYS))}
        if len(value) > _MAX_KEYS:
            shape["key_count"] = len(value)
        return shape
    if not isinstance(value, list):
        return {"type": _json_type(value)}
    shape = {"type": "list", "rows": len(value)}
    rows = value[:_MAX_ROWS]
    if rows and all(isinstance(row, dict) for row in rows):
        seen: dict[str, set[str]] = {}
        for row in rows:
            for name, cell in islice(row.items(), _MAX_KEYS):
                seen.setdefault(name, set()).add(_json_type(cell))
        shape["columns"] = [
            {"name": name, "type": " | ".join(sorted(kinds, key=lambda kind: (kind == "null", kind)))}
            for name, kinds in islice(seen.items(), _MAX_KEYS)
        ]
    return shape


def shape_of_table(table: Any) -> dict[str, Any]:
    """Return the shape of a polars frame or an Arrow table."""
    if library_of(table) == "polars":
        types = {
            column.name: _ARROW_NAMES.get(str(column.dtype))
            or arrow.type_name(column.clear().to_arrow().type)
            for column in table
        }
    else:
        types = {field.name: arrow.type_name(field.type) for field in table.schema}
    columns = [{"name": name, "type": types[name]} for name in arrow.shown(types)]
    return {"type": "table", "rows": len(table), "columns": columns}


def _json_type(value: object) -> str:
    return "null" if value is None else type(value).__name__
