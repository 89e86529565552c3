"""Query parquet files in the remote store, fetching only the byte ranges that the query needs.

Each library still decodes the file with its own reader, so the values are those of a local copy.
DuckDB and pyarrow read from a file object. polars reads one whole, so it is shown a sparse file
that holds the footer and the column chunks that it is about to ask for.
"""

import io
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import IO, Any, Protocol

from barca.store.values.tables import lazy_frame

_SCHEME = "barca://"


class RangeSource(Protocol):
    size: int

    def read(self, spans: list[tuple[int, int]]) -> list[bytes]: ...

    def unobserved(self) -> AbstractContextManager[Any]:
        """Return a context in which the thread's file accesses do not count as the running step's."""


files: dict[str, RangeSource] = {}
"""The remote files, by the absolute local path that each would have. Reading that path reads the source."""


class File(io.RawIOBase):
    def __init__(self, source: RangeSource) -> None:
        self._source, self._position = source, 0
        self.size = source.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        end = self.size if size is None or size < 0 else self._position + size
        (data,) = self._source.read([(self._position, end)])
        self._position += len(data)
        return data

    def readinto(self, buffer: Any, /) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def duckdb_url(path: str) -> str:
    import duckdb

    connection = duckdb.default_connection()
    if not connection.filesystem_is_registered("barca"):
        connection.register_filesystem(_filesystem())
    return _SCHEME + path.encode(errors="surrogateescape").hex()  # so that it is never a pattern


@cache
def _filesystem() -> Any:
    from datetime import UTC, datetime

    from fsspec import AbstractFileSystem

    def source(url: str) -> RangeSource:
        return files[bytes.fromhex(url.removeprefix(_SCHEME)).decode(errors="surrogateescape")]

    class Artifacts(AbstractFileSystem):  # type: ignore[misc]
        protocol = "barca"

        def info(self, path: str, **_: object) -> dict[str, object]:
            return {"name": path, "size": source(path).size, "type": "file"}

        def modified(self, path: str) -> datetime:
            return datetime.fromtimestamp(0, UTC)

        def _open(self, path: str, *_: object, **__: object) -> File:
            return File(source(path))

    return Artifacts()


def scan_polars(source: RangeSource) -> Any:
    import polars as pl

    metadata = _metadata(source)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    # Page indexes lie between the last column chunk and the footer.
    tail = max((end for group in groups for _, end in _spans(group, None)), default=0)

    @contextmanager
    def image() -> Iterator[tuple[IO[bytes], Any]]:
        with source.unobserved():
            file = tempfile.NamedTemporaryFile(prefix="barca-")  # noqa: SIM115
            _fill(file, source, [(tail, source.size)])
            query = pl.scan_parquet(file.name, glob=False, hive_partitioning=False)
        try:
            yield file, query
        finally:
            with source.unobserved():
                file.close()

    with image() as (_, query):
        schema = query.collect_schema()

    def scan(columns: list[str] | None, predicate: Any, limit: int | None, _: int | None) -> Iterator[Any]:
        shown = schema.names() if columns is None else columns
        tested = [] if predicate is None else predicate.meta.root_names()
        names = list(dict.fromkeys([*shown, *tested])) or schema.names()[:1]
        offset = 0
        with image() as (file, query):
            for group in groups:
                length = group.num_rows if limit is None else min(group.num_rows, limit - offset)
                part, offset = query.slice(offset, max(length, 0)), offset + group.num_rows
                if length <= 0:
                    continue
                if 0 < len(tested) < len(names):  # a filter that keeps no row saves the other columns
                    _fill(file, source, _spans(group, tested))
                    if part.select(tested).collect().filter(predicate).is_empty():
                        continue
                _fill(file, source, _spans(group, names))
                frame = part.select(names).collect()
                frame = frame if predicate is None else frame.filter(predicate)
                yield frame.select(shown) if shown else frame.drop(names)

    return lazy_frame(scan, schema)


def _metadata(source: RangeSource) -> Any:
    """Read only the footer, where pyarrow on its own would read the last 64 KiB."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    length = int.from_bytes(source.read([(source.size - 8, source.size - 4)])[0], "little")
    return pq.read_metadata(pa.BufferReader(source.read([(source.size - 8 - length, source.size)])[0]))


def _spans(group: Any, names: list[str] | None) -> list[tuple[int, int]]:
    """Return the byte ranges of these columns in a row group. A nested column has one for each leaf."""
    spans, nested = [], tuple(f"{name}." for name in names or ())
    for chunk in map(group.column, range(group.num_columns)):
        if names is None or chunk.path_in_schema in names or chunk.path_in_schema.startswith(nested):
            start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
            spans.append((start, start + chunk.total_compressed_size))
    return spans


def _fill(file: IO[bytes], source: RangeSource, spans: list[tuple[int, int]]) -> None:
    for (start, _), data in zip(spans, source.read(spans), strict=True):
        file.seek(start)
        file.write(data)
    file.flush()
