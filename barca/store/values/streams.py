"""Write a LazyFrame, a relation or an Arrow stream to parquet a part at a time, so it need not fit in memory.

The rules of `parquet` still decide. What they refuse is returned as one table in memory, to be pickled.
"""

import os
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any

from barca.store.values import parquet, shapes, tables
from barca.store.values.digested_file import DigestedFile
from barca.store.values.libraries import batches_of, execute, library_of

_UNCHECKED = re.compile("OPAQUE_PYTHON|MAP_GROUPS")
"""In a plan of polars: a function that returns whole frames, which may have other columns than the schema
declares. A sink would write them under the declared names."""


class WrittenTable:
    """A table in a parquet file, which stays readable when it is moved or removed."""

    def __init__(self, path: str, digest: str, example: Any, rows: int) -> None:
        """`example` is a table in memory with the same columns."""
        self.path, self.digest, self.size = path, digest, os.path.getsize(path)
        self.shape = shapes.shape_of_table(example) | {"rows": rows}
        self._is_polars = library_of(example) == "polars"
        descriptor = os.open(path, os.O_RDONLY)
        self._opened = f"/dev/fd/{descriptor}"
        weakref.finalize(self, os.close, descriptor)

    def has_text(self, text: str) -> bool:
        if self._is_polars:
            return tables.has_text(parquet.scan_polars([self._opened]), text)
        with parquet.open_file(self._opened) as file:
            names = [field.name for field in file.schema_arrow if tables.may_hold_text(field.type)]
            return any(tables.has_text(part, text) for part in parquet.read_parts(file, names))


def run(query: Any, new_path: Callable[[], str]) -> Any:
    """Run a query or read a stream. Return a `WrittenTable` at `new_path()`, or else a table in memory."""
    if library_of(query) == "polars":
        return _run_lazy_frame(query, new_path)
    with closing(batches_of(query)) as batches:  # until then, DuckDB's connection takes no other query
        parts = parquet.row_groups(batches)
        ahead = deque(islice(parts, 2))
        if len(ahead) == 1:
            return ahead[0]
        return _write_parts(chain((ahead.popleft() for _ in range(2)), parts), new_path())


def _run_lazy_frame(query: Any, new_path: Callable[[], str]) -> Any:
    import polars as pl

    # polars 1 sinks with another engine than it collects with, whose order of rows and sums differ.
    if pl.__version__.startswith("1.") or _UNCHECKED.search(query.explain(optimized=False)):
        return execute(query)
    schema = query.collect_schema()
    if "Unknown" in str(schema) or not parquet.prepare(example := pl.DataFrame(schema=schema).clear(2)):
        return execute(query)
    with DigestedFile(path := new_path()) as file:
        # Left to itself, polars limits the bytes in a row group as well as the rows.
        query.sink_parquet(file, compression=parquet.COMPRESSION)
    rows = parquet.scan_polars([path]).select(pl.len()).collect().item()
    return WrittenTable(path, file.digest, example, rows)


def _write_parts(parts: Iterator[Any], path: str) -> Any:
    part, rows = next(parts), 0
    example = part.from_batches([], part.schema)
    if not parquet.prepare(part):
        return _joined([part], parts)
    with DigestedFile(path) as file, parquet.writer(file, example.schema) as writer:
        while True:
            writer.write_table(part)
            rows += len(part)
            if (part := next(parts, None)) is None or not parquet.prepare(part):
                break
    if part is None:
        return WrittenTable(path, file.digest, example, rows)
    with parquet.open_file(path) as written:
        return _joined([parquet.read_all(written).cast(part.schema), part], parts)


def _joined(*parts: Iterable[Any]) -> Any:
    import pyarrow as pa

    return pa.concat_tables(chain(*parts))
