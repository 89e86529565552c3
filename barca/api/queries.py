"""The caller's side of `barca.sql`. The query runs in another process, not in the caller's DuckDB."""

import os
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

from barca.api.caller import call
from barca.errors import UsageError

_LIBRARIES = {"pandas": "pandas", "polars": "polars", "arrow": "pyarrow"}


def rows_of(options: dict[str, Any], reader: str, where: Mapping[str, object]) -> Any:
    if reader not in _LIBRARIES:
        raise UsageError(
            f"invalid reader= for barca.sql(): {reader!r}", f"Use any of: {', '.join(_LIBRARIES)}."
        )
    with TemporaryDirectory(prefix="barca-") as folder:
        path = os.path.join(folder, "rows")
        written = call("sql", options | {"into": path}, where, lambda: import_module(_LIBRARIES[reader]))
        table = _read(path, written)

    from barca.api.loading import translate_load_errors
    from barca.store.values.tables import convert

    with translate_load_errors("the query's result"):
        return convert(table, reader)


def _read(path: str, written: dict[str, Any]) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from barca.store.values.parquet import read_all

    if not written:
        return pa.table({})
    with pa.memory_map(path) as file:  # what is mapped outlives both this and the file's name
        is_parquet = written["format"] == "parquet"
        columns = (
            read_all(pq.ParquetFile(file)) if is_parquet else pa.ipc.open_stream(file).read_all()
        ).columns
    for position in written["wide"]:  # as `sum` gives them. They would arrive as Decimal objects
        with suppress(pa.ArrowInvalid):
            columns[position] = columns[position].cast(pa.int64())
    return pa.table(columns, names=written["columns"])
