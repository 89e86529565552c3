"""Choose a value's format, and give the value back from memory or from its file.

JSON is used where it is exact, parquet for tables it does not alter, pickle for the rest, and CSV
on request. Only a parquet table is kept as a table. Everything else is kept as the artifact's
bytes, so every consumer decodes the very same thing into objects of its own.
"""

import os
import pickle
import sys
from collections.abc import Collection
from typing import Any

from barca.planner.hashing import bytes_digest, file_digest
from barca.store.values import arrow, delimited, documents, parquet, pickles, shapes, tables
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import execute, library_of, type_name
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

    def write(self, path: str) -> str:
        """Write the artifact, and return its digest."""
        if self.data is None:
            parquet.write(self._table, path)
            return file_digest(path)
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
        if self.data is None:
            return tables.has_text(self._table, text)
        wanted = text.encode("utf-8", "surrogatepass")
        if not at_the_end or self.format == "csv":
            return wanted in self.data
        end = b'"' if self.format == "json" else pickle.MEMOIZE
        return wanted + end in self.data or wanted + b"/" + end in self.data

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

    def _is_polars(self) -> bool:
        return library_of(self._table) == "polars"


def _receive(table: Any, is_polars: bool, portable: bool) -> Packed:
    return Packed("parquet", None, None, tables.from_wire(table) if is_polars else table, portable)


def pack(value: Any, serializer: str | None) -> Packed:
    """Choose a format for a step's result and freeze it. A LazyFrame or a relation is run first."""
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
    value = execute(value)
    is_table, name = library_of(value) is not None, type_name(value)
    if serializer == "csv":
        if not is_table:
            raise ValueFault(f'CSV holds tables, not a {name}. Return a table, or remove serializer="csv".')
        text = delimited.encode(value)
        return Packed("csv", text, shapes.shape_of_table(delimited.decode(text)))
    if is_table and serializer != "pickle" and (prepared := parquet.prepare(value)):
        return Packed("parquet", None, None, *prepared)
    packed = Packed("pickle", pickles.encode(value), {"type": name})
    if serializer == "parquet":
        print(f"barca: parquet cannot hold this {name} exactly; storing it as a pickle", file=sys.stderr)
    return packed


def decode(data: bytes, format: str, reader: str | None) -> Any:
    """Return the value in a JSON, pickle or CSV artifact. Only tables are affected by `reader`."""
    if format == "json":
        return documents.decode(data)
    if format == "csv":
        return tables.convert(delimited.decode(data), reader)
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
        return decode(file.read(), format, reader)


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


def _pack_example(package: str) -> Packed:
    library = __import__(package)
    if package == "duckdb":
        with library.connect(config={"autoinstall_known_extensions": False}) as connection:
            return pack(connection.sql("SELECT 1 AS n, 0.5::DOUBLE AS x, 'a' AS s"), None)
    make = library.table if package == "pyarrow" else library.DataFrame
    return pack(make({"n": [1], "x": [0.5], "s": ["a"]}), None)
