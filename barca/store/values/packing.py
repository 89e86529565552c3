"""Choose a value's format, and give the value back from memory or from its file.

JSON is used where it is exact, parquet for tables it does not alter, pickle for the rest, and CSV
on request. Only a parquet table is kept as a table. Everything else is kept as the artifact's
bytes, so every consumer decodes the very same thing into objects of its own. A streamed table and
large arrays are never copied in memory, and their consumers read the file.
"""

import os
import pickle
import shutil
import sys
from collections.abc import Callable, Collection
from mmap import mmap
from typing import Any

from barca.planner.hashing import bytes_digest
from barca.store.values import arrow, delimited, documents, large_arrays, parquet, shapes, streams, tables
from barca.store.values.digested_file import DigestedFile
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import drained, execute, is_query, library_of, type_name
from barca.system.files import write_bytes

EXTENSIONS = {"json": ".json", "parquet": ".parquet", "pickle": ".pkl", "csv": ".csv", "files": ".tar"}

# Below this many bytes, decoding again when asked is cheaper than describing every result.
_SHAPE_ON_DEMAND = 4096


class Packed:
    """A result, ready to be written, sent to another process or handed to a consumer.

    `portable` says that `unpack` gives exactly what `load` of the written file gives, for every
    reader. Where it is False, consumers must read the file.
    """

    __slots__ = ("_shape", "_table", "data", "format", "portable")

    def __init__(
        self,
        format: str,
        data: bytes | None,
        shape: dict[str, Any] | None = None,
        table: Any = None,
        portable: bool = True,
    ) -> None:
        self.format = format
        self.data = data
        self.portable = portable
        self._shape = shape
        self._table = table

    @property
    def nbytes(self) -> int:
        """Return the artifact's size, or for a parquet table its size in memory."""
        if self.data is not None:
            return len(self.data)
        return int(self._table.estimated_size() if self._is_polars() else self._table.nbytes)

    @property
    def is_table_in_memory(self) -> bool:
        return self._table is not None

    def write(self, path: str) -> str:
        """Write the artifact, and return its digest."""
        if self.data is None:
            with DigestedFile(path) as file:
                parquet.write(self._table, file)
            return file.digest
        write_bytes(path, self.data)
        return bytes_digest(self.data)

    def unpack(self, reader: str | None) -> Any:
        if self.data is None:
            return tables.convert(self._table, reader)
        return decode(self.data, self.format, reader)

    def shape(self) -> dict[str, Any]:
        if self._shape is not None:
            return self._shape
        if self.data is None:
            return shapes.shape_of_table(self._table)
        return shapes.shape_of_json(documents.decode(self.data))

    def has_text(self, text: str, at_the_end: bool = False) -> bool:
        """Return whether a string in the value may contain this text, or end in it if `at_the_end`."""
        if self.is_table_in_memory:
            return tables.has_text(self._table, text)
        wanted = text.encode("utf-8", "surrogatepass")
        if not at_the_end or self.format == "csv":
            return self._contains(wanted)
        end = b'"' if self.format == "json" else pickle.MEMOIZE
        return self._contains(wanted + end) or self._contains(wanted + b"/" + end)

    def has_path(self, path: str) -> bool:
        """Return whether the value may hold this path, as text or as a `Path` pickled part by part."""
        if self.has_text(path):
            return True
        is_pickle = self.format == "pickle" and self.has_text("pathlib")
        return is_pickle and all(self.has_text(part, True) for part in path.split("/") if part)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.data is not None:
            return Packed, (self.format, self.data, self._shape)
        # Arrow arrays pickle as out-of-band buffers; polars frames would be copied.
        table = tables.to_wire(self._table) if self._is_polars() else self._table
        return _receive, (arrow.compact(table), self._is_polars(), self.portable)

    def _contains(self, wanted: bytes) -> bool:
        return wanted in (self.data or b"")

    def _is_polars(self) -> bool:
        return library_of(self._table) == "polars"


class _PackedStream(Packed):
    """A query's result that is already in a file, which `write` moves."""

    __slots__ = ("_written",)

    def __init__(self, written: streams.WrittenTable) -> None:
        super().__init__("parquet", None, written.shape, portable=False)
        self._written = written

    @property
    def nbytes(self) -> int:
        return self._written.size

    def write(self, path: str) -> str:
        shutil.move(self._written.path, path)
        return self._written.digest

    def has_text(self, text: str, at_the_end: bool = False) -> bool:
        return self._written.has_text(text)


class _PackedArrays(Packed):
    """A pickle with large arrays, which must stay as they are until it is written."""

    __slots__ = ("_pickle",)

    def __init__(self, pickled: large_arrays.ArrayPickle, shape: dict[str, Any]) -> None:
        super().__init__("pickle", None, shape, portable=False)
        self._pickle = pickled

    @property
    def nbytes(self) -> int:
        return self._pickle.size

    def write(self, path: str) -> str:
        return self._pickle.save(path)

    def _contains(self, wanted: bytes) -> bool:
        return self._pickle.contains(wanted)


def _receive(table: Any, is_polars: bool, portable: bool) -> Packed:
    return Packed("parquet", None, None, tables.from_wire(table) if is_polars else table, portable)


def pack(value: Any, serializer: str | None, new_path: Callable[[], str] | None = None) -> Packed:
    """Choose a format for a step's result and freeze it. A LazyFrame or a relation is run first.

    If `new_path` gives temporary files, a query's rows may go straight to one. That result has no `unpack`.
    """
    if serializer is None or serializer == "json":
        data = documents.encode(value)
        if isinstance(data, bytes):
            return Packed("json", data, None if len(data) < _SHAPE_ON_DEMAND else shapes.shape_of_json(value))
        if serializer:
            raise ValueFault(
                f'JSON would alter this value, which holds {data}. Convert that, or remove serializer="json".'
            )
    elif serializer not in ("parquet", "pickle", "csv"):
        raise ValueFault(f"there is no serializer {serializer!r}. Use one of: json, parquet, pickle, csv.")
    if new_path and serializer in (None, "parquet") and is_query(value):
        value = streams.run(value, new_path)
        if isinstance(value, streams.WrittenTable):
            return _PackedStream(value)
    value = execute(drained(value))
    is_table, name = library_of(value) is not None, type_name(value)
    if serializer == "csv":
        if not is_table:
            raise ValueFault(f'CSV holds tables, not a {name}. Return a table, or remove serializer="csv".')
        text = delimited.encode(value)
        return Packed("csv", text, shapes.shape_of_table(delimited.decode(text)))
    if is_table and serializer != "pickle" and (prepared := parquet.prepare(value)):
        return Packed("parquet", None, None, *prepared)
    pickled, shape = large_arrays.ArrayPickle(value), {"type": name}
    packed = (
        _PackedArrays(pickled, shape) if pickled.is_large else Packed("pickle", pickled.to_bytes(), shape)
    )
    if serializer == "parquet":
        print(f"barca: parquet cannot hold this {name} exactly; storing it as a pickle", file=sys.stderr)
    return packed


def decode(data: bytes | mmap, format: str, reader: str | None) -> Any:
    """Return the value in a JSON, pickle or CSV artifact. Only tables are affected by `reader`."""
    if isinstance(data, mmap):
        value = large_arrays.loads(data)
    elif format == "json":
        return documents.decode(data)
    elif format == "csv":
        return tables.convert(delimited.decode(data), reader)
    else:
        value = pickle.loads(data)
    return tables.convert(value, reader) if reader and library_of(value) else value


def load(path: str | bytes, format: str, reader: str | None) -> Any:
    """Return the value of an artifact, given its path or, if it is in a pack, its bytes."""
    if isinstance(path, bytes):
        return decode(path, format, reader)
    if format == "parquet":
        return parquet.read(path, reader)
    if format == "files":
        raise ValueFault("this result is a set of files, and not a table or plain data")
    with open(path, "rb") as file:
        return decode(large_arrays.map_file(file) or file.read(), format, reader)


def warm(packages: Collection[str], folder: str) -> None:
    """Import the table libraries among `packages` and use each once, so that a step need not wait."""
    readers = {"pandas": "pandas", "polars": "polars", "pyarrow": "arrow", "duckdb": "arrow"}
    for package in readers.keys() & packages:
        path = os.path.join(folder, f"{package}.parquet")
        packed = _pack_example(package)
        packed.write(path)
        packed.shape()
        packed.unpack(readers[package])
        load(path, "parquet", readers[package])
        if "pyarrow" in packages:  # which a table needs for the object store
            pickle.loads(pickle.dumps(packed, 5))


def _pack_example(package: str) -> Packed:
    library = __import__(package)
    if package == "duckdb":
        with library.connect(config={"autoinstall_known_extensions": False}) as connection:
            return pack(connection.sql("SELECT 1 AS n, 0.5::DOUBLE AS x, 'a' AS s"), None)
    make = library.table if package == "pyarrow" else library.DataFrame
    return pack(make({"n": [1], "x": [0.5], "s": ["a"]}), None)
