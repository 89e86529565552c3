"""Pickle a value that no open format gives back exactly.

Some types get help wherever they occur in the value. A read-only array comes back writable, and a sliced
Arrow table leaves its parent behind. A handle on files that may change, such as a LazyFrame or a lazy xarray
dataset, is stored with its numbers, or else refused.
"""

import copyreg
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from barca.store.values import arrow
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import type_name

PROTOCOL = 5


def reducers() -> dict[Any, Any]:
    """Return pickle's table of reducers, with Barca's own for the libraries that are loaded."""
    found: dict[Any, Any] = dict(copyreg.dispatch_table)
    for module, names, reducer in _REDUCERS:
        if loaded := sys.modules.get(module):
            found |= dict.fromkeys(filter(None, map(vars(loaded).get, names.split())), reducer)
    return found


def encode(value: object, reference: Callable[[Any], Any] | None = None) -> bytes:
    """Pickle a value. An object for which `reference` gives something is stored as that persistent id."""
    dump(value, sink := io.BytesIO(), reference)
    return sink.getvalue()


def dump(
    value: object,
    sink: Any,
    reference: Callable[[Any], Any] | None = None,
    reduce_array: Callable[[Any], Any] | None = None,
) -> None:
    """Like `encode`, but write to `sink`. `reduce_array` replaces the reducer of numpy's arrays."""
    members = {"persistent_id": staticmethod(reference)} if reference else {}
    pickler = (type("Pickler", (pickle.Pickler,), members) if members else pickle.Pickler)(sink, PROTOCOL)
    table = reducers()
    if reduce_array and (array_type := getattr(sys.modules.get("numpy"), "ndarray", None)):
        table[array_type] = reduce_array
    pickler.dispatch_table = table
    try:
        pickler.dump(value)
    except ValueFault:
        raise
    except Exception as error:  # A value's own __reduce__ may raise anything.
        raise ValueFault(
            f"a {type_name(value)} cannot be stored: {error}. Return plain data, a table, "
            "or an instance of a class defined at the top level of a module."
        ) from error


def reduce_array(array: Any) -> Any:
    return (array if array.flags.writeable else array.copy(order="K")).__reduce_ex__(PROTOCOL)


def _reduce_table(table: Any) -> Any:
    return arrow.compact(table).__reduce__()


def _reduce_query(query: Any) -> Any:
    frame = query.collect()
    return type(frame).lazy, (frame,)


def _reduce_dataset(dataset: Any) -> Any:
    import pyarrow.dataset

    return pyarrow.dataset.dataset, (dataset.to_table(),)


def _reduce_xarray(value: Any) -> Any:
    loaded = value.compute()
    if hasattr(loaded, "set_close"):
        loaded.set_close(None)
    return loaded.__reduce_ex__(PROTOCOL)


def _reduce_dask(collection: Any) -> Any:
    return collection.persist().__reduce_ex__(PROTOCOL)


def _reduce_mapped_table(table: Any) -> Any:
    return sys.modules["datasets.table"].InMemoryTable, (table.table,)


def _refuse_handle(handle: Any) -> Any:
    raise ValueFault(
        f"its result holds a {type_name(handle)}, which is only a handle on files that may change. Load the "
        "numbers first, or write the files to barca.output_dir() and return their path."
    )


_REDUCERS = (
    ("numpy", "ndarray", reduce_array),
    ("pyarrow", "Table", _reduce_table),
    ("polars", "LazyFrame", _reduce_query),
    ("pyarrow._dataset", "FileSystemDataset", _reduce_dataset),
    ("xarray", "Dataset DataArray DataTree Variable", _reduce_xarray),
    ("dask.array", "Array", _reduce_dask),
    ("dask.dataframe", "DataFrame Series", _reduce_dask),
    ("datasets.table", "MemoryMappedTable", _reduce_mapped_table),
    ("xarray.backends.file_manager", "CachingFileManager", _refuse_handle),
    ("zarr.storage", "LocalStore ZipStore DirectoryStore", _refuse_handle),
)
