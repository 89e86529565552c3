"""Writing a table as the files of a sink. It comes as Arrow tables of a few rows each, so any size fits."""

import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import msgspec

from barca.planner.nodes import Sink
from barca.store import values
from barca.store.sinks.naming import levels
from barca.store.values import arrow, delimited, parquet, tables
from barca.store.values.digested_file import DigestedFile
from barca.store.values.libraries import BATCH_ROWS

Parts = Iterator[Any]
"""The consecutive parts of a table. There is at least one."""
_EXTENSIONS = {"parquet": "parquet", "csv": "csv", "json": "jsonl"}


def parts_of_file(path: str) -> Parts:
    with parquet.open_file(path) as file:
        yield from map(arrow.visible, parquet.read_parts(file))


def write_file(path: str, parts: Parts, format: str) -> str:
    """Write a parquet, csv, json or jsonl file, and return its digest."""
    with DigestedFile(path) as file:
        if format == "parquet":
            import pyarrow.parquet as pq

            first, parts = _peek(parts)
            with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
                for part in parts:
                    writer.write_table(part)
        elif format == "csv":
            for number, part in enumerate(parts):
                file.write(delimited.encode(part, header=not number))
        elif format == "jsonl":
            file.writelines(map(_ENCODER.encode_lines, _records(parts)))
        else:
            file.write(b"[")
            file.writelines(b"," * bool(n) + to_json(rows)[1:-1] for n, rows in enumerate(_records(parts)))
            file.write(b"]")
    return file.digest


def write_dataset(
    staging: str, parts: Parts, sink: Sink, dimensions: tuple[str, ...]
) -> list[tuple[str, str, str]]:
    """Write a dataset's files at paths that start with `staging`. Return their names, paths and digests."""
    first, parts = _peek(parts)
    if missing := [name for name in sink.partition_by if name not in first.column_names]:
        raise values.ValueFault(
            f"partition_by= names `{missing[0]}`, but the columns are: {', '.join(first.column_names)}"
        )
    if not (kept := [name for name in first.column_names if name not in (*dimensions, *sink.partition_by)]):
        raise values.ValueFault("every column is a level of the path, which leaves none for the files")
    folders: Iterable[tuple[str, Parts]] = [("", (part.select(kept) for part in parts))]
    if sink.partition_by:
        folders = _by_folder(parts, sink.partition_by, kept, os.path.dirname(staging))
    format, staged = _EXTENSIONS[sink.format or "parquet"], list[tuple[str, str, str]]()
    for folder, rows in folders:
        for number, pieces in groupby(_numbered(rows, sink.rows_per_file), itemgetter(0)):
            path = f"{staging}.{len(staged)}"
            content = write_file(path, map(itemgetter(1), pieces), format)
            staged.append((f"{folder}part-{number}.{format}", path, content))
    return staged


def _peek(parts: Parts) -> tuple[Any, Parts]:
    """Return a table with the columns and no rows, and all the parts."""
    import pyarrow as pa

    first = next(parts)
    return pa.Table.from_batches([], first.schema), chain(iter([first]), parts)


def _numbered(parts: Parts, rows_per_file: int | None) -> Iterator[tuple[int, Any]]:
    """Cut the parts where a file ends, and yield each piece with the number of its file."""
    number = filled = 0
    for part in parts:
        while rows_per_file and filled + len(part) > rows_per_file:
            if room := rows_per_file - filled:
                yield number, part.slice(0, room)
            part, number, filled = part.slice(room), number + 1, 0
        yield number, part
        filled += len(part)


def _by_folder(
    parts: Parts, columns: tuple[str, ...], kept: list[str], temporary: str
) -> Iterator[tuple[str, Parts]]:
    """Yield each folder with its rows, which wait in a file in `temporary` until all have been sorted."""
    import pyarrow as pa

    def piece_at(number: int) -> Any:
        waiting.seek(offsets[number])
        return pickle.load(waiting)

    offsets, keys = [], []  # of each piece: its place in the file, and its row of `columns`
    with tempfile.TemporaryFile(dir=temporary) as waiting:
        for part in filter(len, parts):
            groups = [rows for _, rows in _groups(part, columns)]
            keys.append(arrow.compact(part.select(columns).take([rows[0] for rows in groups])))
            for rows in groups:
                offsets.append(waiting.tell())
                pickle.dump(arrow.compact(part.select(kept).take(rows)), waiting, 5)
        for folder, numbers in _groups(pa.concat_tables(keys), columns) if keys else ():
            yield folder, parquet.row_groups(map(piece_at, numbers))


def _groups(table: Any, columns: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Return the folder and the row numbers of each combination of these columns' values."""
    import numpy as np

    names, codes = [], []
    for name in columns:
        column = table[name].combine_chunks()
        column = column.dictionary_decode() if hasattr(column, "dictionary") else column
        encoded = column.dictionary_encode(null_encoding="encode")
        names.append(levels(name, encoded.dictionary.to_pylist()))
        if len(set(names[-1])) < len(names[-1]):
            raise values.ValueFault(f"column `{name}` has different values that print alike")
        codes.append(encoded.indices.to_numpy())
    order = np.lexsort(codes)
    starts = np.flatnonzero(np.any([np.diff(code[order]) for code in codes], axis=0)) + 1
    return [
        ("".join([named[code[rows[0]]] for named, code in zip(names, codes, strict=True)]), rows)
        for rows in np.split(order, starts)
    ]


def _records(parts: Parts) -> Iterator[list[Any]]:
    for part in parts:
        yield from (part.slice(start, BATCH_ROWS).to_pylist() for start in range(0, len(part), BATCH_ROWS))


def _to_jsonable(value: Any) -> Any:
    if type(value).__module__.partition(".")[0] not in ("numpy", "pandas", "polars", "pyarrow"):
        raise values.ValueFault(f"JSON cannot hold a {type(value).__name__}. Convert it, or use a .pkl file")
    is_arrow = values.library_of(value) == "pyarrow"
    return tables.to_arrow(value).to_pylist() if is_arrow else values.jsonable(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_to_jsonable, decimal_format="number")
to_json = _ENCODER.encode
