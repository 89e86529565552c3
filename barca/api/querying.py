"""`sql`, in the caller. The query runs in another process, so the caller's own DuckDB is left alone."""

import os
from collections.abc import Mapping
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

from barca.api.asking import ask
from barca.api.updating import check_reader

_LIBRARIES = {"pandas": "pandas", "polars": "polars", "arrow": "pyarrow"}


def rows_of(options: dict[str, Any], reader: str, where: Mapping[str, object]) -> Any:
    check_reader(reader, tuple(_LIBRARIES))
    with TemporaryDirectory(prefix="barca-") as folder:
        path = os.path.join(folder, "rows.arrow")
        report = ask("sql", options | {"into": path}, where, lambda: import_module(_LIBRARIES[reader]))

        import pyarrow as pa

        from barca.api.loading import explained
        from barca.store.values.tables import convert

        table = pa.table({})
        if report["has_rows"]:
            with pa.memory_map(path) as file:  # what is mapped outlives both this and the file's name
                table = pa.ipc.open_file(file).read_all()
    with explained("the query's result"):
        return convert(table, reader)
