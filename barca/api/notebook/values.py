"""Carrying the value of a notebook's variable in source text, where it is hashed like any constant."""

import io
import math
import pickle
from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Any

RESTORE = "_barca_restore"
RESTORE_IMPORT = f"from {__name__} import restore as {RESTORE}"
_MAX_BYTES = 20_000_000
_MAX_ITEMS, _MAX_DEPTH = 2000, 20


def expression_for(value: Any, name_of: Callable[[Any], str | None]) -> str:
    """Return an expression that rebuilds the value. `name_of` names code, so that the planner follows it."""
    if is_literal(value):
        return repr(value)
    if name := name_of(value):
        return name
    names: dict[str, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            return names.setdefault(found, len(names)) if (found := name_of(each)) else None

    Pickler(data := io.BytesIO(), 5).dump(value)
    if data.tell() > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES // 10**6} MB")
    return f"{RESTORE}({', '.join([repr(b64encode(data.getvalue())), *names])})"


def restore(data: bytes, *named: object) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return named[position]

    return Unpickler(io.BytesIO(b64decode(data))).load()


def is_literal(value: Any, depth: int = 0) -> bool:
    """Return whether the value is small, and its `repr` gives it back exactly."""
    kind = type(value)
    if kind in (list, tuple, dict):
        parts = value.items() if kind is dict else value
        return (
            depth < _MAX_DEPTH and len(value) <= _MAX_ITEMS and all(is_literal(p, depth + 1) for p in parts)
        )
    return kind in (type(None), bool, int, str, bytes) or (kind is float and math.isfinite(value))
