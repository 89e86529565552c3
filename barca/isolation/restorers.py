"""Restoring library objects whose state cannot be compared as containers and attributes.

A restorer is a function that is made before a step and called after it. It raises `CannotRestore` if only
importing the project again would undo the change.
"""

import copy
import io
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import GeneratorType
from typing import Any

from barca.isolation import generators, paths
from barca.isolation.paths import MISSING
from barca.isolation.settings import CannotRestore

Restorer = Callable[[], object]
_ITERATOR_MODULES = ("builtins", "itertools", "csv", "_csv")
_BOUND_TO_A_LOOP = ("asyncio.locks", "asyncio.queues")


def cannot_restore() -> None:
    raise CannotRestore


def of_data(library: str, data: Any) -> Restorer:
    """Return a restorer for an array or a frame. A frame's copy shares its columns where it can."""
    if library == "array":
        return partial(data.__setitem__, ..., data.copy()) if data.flags.writeable else tuple
    if library == "polars":
        clone = data.clone()
        return lambda: _set_attributes(data, vars(clone.clone()))
    deep = sys.modules["pandas"].__version__.startswith("2.")  # which changes shared columns in place
    saved = data.copy(deep=deep)
    return lambda: _set_attributes(data, vars(saved.copy(deep=deep)))


def of_estimator(estimator: Any) -> Restorer:
    """Return a restorer for an estimator. Nested ones are restored in place, as other names may hold them."""
    parts, waiting = {id(estimator): estimator}, list(vars(estimator).values())
    seen = {id(estimator)}
    for value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) in (list, tuple, dict):
            waiting += value.values() if type(value) is dict else value
        elif generators.restorer(value):
            parts[id(value)] = value
        elif _is_estimator(value):
            parts[id(value)] = value
            waiting += vars(value).values()
    draws = {identity: restorer for identity in parts if (restorer := generators.restorer(parts[identity]))}
    estimators = [part for identity, part in parts.items() if identity not in draws]
    saved = copy.deepcopy([each.__dict__ for each in estimators], dict(parts))

    def restore() -> None:
        for each, attributes in zip(estimators, copy.deepcopy(saved, dict(parts)), strict=True):
            _set_attributes(each, attributes)
        for restorer in draws.values():
            restorer()

    return restore


def of_used(value: Any) -> Restorer | None:
    """Return a restorer for an object that changes merely by being used, such as a file or an iterator."""
    kind = type(value)
    if kind is ContextVar:
        return partial(_reset_variable, value, value.get(MISSING))
    if issubclass(kind, io.IOBase):
        with suppress(OSError, ValueError):
            if kind in (io.StringIO, io.BytesIO):
                return partial(_refill_buffer, value, value.getvalue(), value.tell())
            return None if value.writable() else partial(value.seek, value.tell())
    if kind.__module__ in _BOUND_TO_A_LOOP and hasattr(kind, "_get_loop"):
        return partial(vars(value).pop, "_loop", None)  # each step has an event loop of its own
    if _is_sqlite_in_memory(value):
        return partial(_check_database, value, _version_of(value))
    is_iterator = kind is GeneratorType or (
        kind.__module__ in _ITERATOR_MODULES and issubclass(kind, Iterator)
    )
    is_drawn_on = kind.__module__.startswith("matplotlib.") and kind.__name__ in ("Figure", "Axes")
    return cannot_restore if is_iterator or is_drawn_on else None


def of_defaults(table: defaultdict[Any, Any]) -> Restorer:
    """Return a restorer that removes the entries which lookups add to a large `defaultdict`."""
    size = len(table)

    def shrink() -> None:
        while len(table) > size:
            table.popitem()

    return shrink


def holds_data(value: Any) -> bool:
    """Whether it is a library's container in memory: a graph, a queue, a parser, a tensor, a hash."""
    kind = type(value)
    if issubclass(kind, str | bytes | tuple | frozenset | range | type) or kind is type(os.environ):
        return False
    names = {name for each in kind.__mro__ if not paths.is_project_class(each) for name in vars(each)}
    is_stored_elsewhere = not names.isdisjoint(("flush", "sync"))  # an HDF5 file, a shelf
    return not (is_stored_elsewhere or names.isdisjoint(("__len__", "qsize", "hexdigest")))


def _is_estimator(value: Any) -> bool:
    return (
        paths.attribute(type(value), "fit") is not MISSING
        and type(paths.attribute(value, "__dict__")) is dict
    )


def _set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    vars(owner).clear()
    vars(owner).update(attributes)


def _refill_buffer(buffer: Any, contents: str | bytes, position: int) -> None:
    if buffer.closed:
        raise CannotRestore
    if buffer.getvalue() != contents:
        buffer.seek(0)
        buffer.truncate()
        buffer.write(contents)
    buffer.seek(position)


def _is_sqlite_in_memory(value: Any) -> bool:
    if (sqlite3 := sys.modules.get("sqlite3")) and type(value) is sqlite3.Connection:
        with suppress(sqlite3.Error):
            return not _ask(value, "pragma database_list")[2]
    return False


def _ask(connection: Any, query: str) -> Any:
    """Return a query's first row as a tuple, whatever the connection's `row_factory`."""
    cursor = connection.cursor()
    cursor.row_factory = None
    return cursor.execute(query).fetchone()


def _version_of(connection: Any) -> tuple[int, int]:
    return connection.total_changes, _ask(connection, "pragma schema_version")[0]


def _check_database(connection: Any, version: tuple[int, int]) -> None:
    if _version_of(connection) != version:
        raise CannotRestore


def _reset_variable(variable: ContextVar[Any], value: Any) -> None:
    if variable.get(MISSING) is not value:
        cannot_restore() if value is MISSING else variable.set(value)
