"""Pickle a value that no open format gives back exactly.

Three types get help wherever they occur in the value: a read-only array comes back writable, a
sliced Arrow table leaves its parent behind, and a LazyFrame is stored as rows, not as a query
over files that may change.
"""

import copyreg
import io
import pickle
import sys
from typing import Any

from barca.store.values import arrow
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import type_name

_PROTOCOL = 5


def encode(value: object) -> bytes:
    reducers: dict[Any, Any] = dict(copyreg.dispatch_table)
    for module, name, reducer in _REDUCERS:
        if cls := getattr(sys.modules.get(module), name, None):
            reducers[cls] = reducer
    sink = io.BytesIO()
    pickler = pickle.Pickler(sink, _PROTOCOL)
    pickler.dispatch_table = reducers
    try:
        pickler.dump(value)
    except Exception as error:  # A value's own __reduce__ may raise anything.
        raise ValueFault(
            f"a {type_name(value)} cannot be stored: {error}. Return plain data, a table, "
            "or an instance of a class defined at the top level of a module."
        ) from error
    return sink.getvalue()


def _reduce_array(array: Any) -> Any:
    return (array if array.flags.writeable else array.copy(order="K")).__reduce_ex__(_PROTOCOL)


def _reduce_table(table: Any) -> Any:
    return arrow.compact(table).__reduce__()


def _reduce_query(query: Any) -> Any:
    frame = query.collect()
    return type(frame).lazy, (frame,)


_REDUCERS = (
    ("numpy", "ndarray", _reduce_array),
    ("pyarrow", "Table", _reduce_table),
    ("polars", "LazyFrame", _reduce_query),
)
