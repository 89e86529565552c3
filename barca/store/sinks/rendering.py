"""Turning an artifact into the files of one key of a sink, in a staging folder.

A file in the artifact's own format is a copy, for which no table library is imported. Reading a pickle runs
code, so one that holds more than plain data is left to a process that may import the project.
"""

import os
import pickle
import shutil
from typing import Any

import msgspec
from msgspec import Struct

from barca.errors import BarcaError
from barca.planner.hashing import bytes_digest, file_digest
from barca.planner.nodes import Sink
from barca.planner.records import Artifact
from barca.store import artifacts, values
from barca.store.safe_pickle import loads_plain
from barca.store.sinks.naming import levels
from barca.store.values import arrow, delimited, tables
from barca.store.values.libraries import execute
from barca.system.files import write_bytes

Staged = tuple[str, str, str]
"""A staged file: the rest of its name after the key's stem, its current path and its digest."""
_READ_WHOLE = 1 << 20
_EXTENSIONS = {"parquet": ".parquet", "csv": ".csv", "json": ".jsonl"}
_ROWS_AT_ONCE = 20_000


class RenderJob(Struct):
    """One artifact to be written in one sink's format."""

    sink: Sink
    dimensions: tuple[str, ...]
    artifact: Artifact
    staging: str  # how the paths of its staged files start


def render(root: str, job: RenderJob, trusted: bool = False) -> list[Staged]:
    """Write a job's staged files. Raises `Damaged`, or `NotPlain` for a pickle unless `trusted`."""
    sink, artifact, staging = job.sink, job.artifact, job.staging
    path = f"{root}/{artifact.path}"
    if artifact.format == "files":
        return _files(root, job)
    raw = not sink.is_dataset and (sink.format == "raw" or (not sink.format and _is_raw(root, artifact)))
    copies = not (sink.is_dataset or raw) and sink.format in (None, artifact.format)
    if copies and artifact.format != "parquet" and artifact.size <= _READ_WHOLE:
        return [("", staging, _write_bytes(staging, artifacts.read_bytes(root, artifact)))]
    source = artifacts.source(root, artifact)
    if raw and artifact.format in ("parquet", "csv"):
        raise _not_raw("table")
    if copies and not (artifact.format == "parquet" and arrow.HIDDEN.encode() in _footer(path)):
        shutil.copyfile(path, staging)
        return [("", staging, artifact.digest)]
    if artifact.format == "pickle" and not trusted:
        value = loads_plain(artifacts.read_bytes(root, artifact))
    else:
        reader = _original_library(path, artifact) if sink.format == "pickle" else "arrow"
        value = values.load(source, artifact.format, None if artifact.format == "pickle" else reader)
    if sink.is_dataset:
        return _dataset(job, value)
    if raw:
        if not isinstance(value, str | bytes | bytearray):
            raise _not_raw(type(value).__name__)
        return [
            ("", staging, _write_bytes(staging, value.encode() if isinstance(value, str) else bytes(value)))
        ]
    format = sink.format or artifact.format
    if format in ("json", "pickle"):
        return [
            ("", staging, _write_bytes(staging, _json(value) if format == "json" else pickle.dumps(value)))
        ]
    if isinstance(value, str | bytes | bytearray):
        raise values.ValueFault(
            f"a {format} file needs a table, and the result is a {type(value).__name__}. To write it as "
            'it is, give the @sink serializer="raw"'
        )
    return [("", staging, _write_table(staging, _table(value, f"a {format} file"), format))]


def render_all(root: str, jobs: list[RenderJob]) -> list[list[Staged] | str]:
    """Render jobs in a process that may import the project. A failed one gives its error's text."""
    results: list[list[Staged] | str] = []
    for job in jobs:
        try:
            results.append(render(root, job, trusted=True))
        except Exception as error:  # a value's own methods may raise anything
            results.append(describe(error))
    return results


def describe(error: Exception) -> str:
    """Describe an error in one line, for the message of a failed sink."""
    if isinstance(error, BarcaError):
        return f"{error.message}. {error.remediation}"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) if isinstance(error, values.ValueFault) else f"{type(error).__name__}: {error}"


def _is_raw(root: str, artifact: Artifact) -> bool:
    """Return whether a result is text or bytes, without decoding it."""
    if artifact.format != "json":
        return (artifact.shape or {}).get("type") in ("str", "bytes", "bytearray")
    if artifact.pack:
        return artifacts.read_bytes(root, artifact).startswith(b'"')
    try:
        with open(f"{root}/{artifact.path}", "rb") as file:
            return file.read(1) == b'"'
    except FileNotFoundError:
        raise artifacts.Damaged(artifact) from None


def _not_raw(kind: str) -> values.ValueFault:
    return values.ValueFault(
        f"Barca can write only bytes or text to this file, and the result is a {kind}. Return the file's "
        "bytes, end the path in .json, .csv, .parquet or .pkl, or name one of those formats in serializer="
    )


def _files(root: str, job: RenderJob) -> list[Staged]:
    """Copy a result's files, with their names in the folder that it is, or else in `output_dir()`."""
    sink, path = job.sink, f"{root}/{job.artifact.path}"
    if not artifacts.intact(root, job.artifact):
        raise artifacts.Damaged(job.artifact)
    if sink.partition_by or sink.rows_per_file:
        raise values.ValueFault("partition_by= and rows_per_file= need a table, and the result is files")
    from barca.store.values import folders

    found = folders.unpack(path, job.staging)
    files = [member.name for member in found if member.isfile()]
    if not (sink.is_dataset or len(found) == len(files) == 1):
        raise values.ValueFault("the result is a folder or several files. End the sink's path with `/`")
    roots, named = {each.name.partition("/")[0] for each in found}, (job.artifact.shape or {}).get("path")
    top = (os.path.dirname(named) if named in files else named) if named else min(roots) * (len(roots) == 1)
    return [
        (
            os.path.relpath(name, top or ".") * sink.is_dataset,
            each := f"{job.staging}/{name}",
            file_digest(each),
        )
        for name in files
    ]


def _dataset(job: RenderJob, value: Any) -> list[Staged]:
    sink, staging = job.sink, job.staging
    if sink.format in (None, "json") and not (
        values.library_of(value) or sink.partition_by or sink.rows_per_file
    ):
        return [("part-0.jsonl", staging, _write_bytes(staging, _json(value) + b"\n"))]
    table, format = _table(value, "this dataset"), sink.format or "parquet"
    if missing := [name for name in sink.partition_by if name not in table.column_names]:
        raise values.ValueFault(
            f"partition_by= names `{missing[0]}`, but the columns are: {', '.join(table.column_names)}"
        )
    kept = table.select([n for n in table.column_names if n not in (*job.dimensions, *sink.partition_by)])
    if not kept.num_columns:
        raise values.ValueFault("every column is a level of the path, which leaves none for the files")
    staged: list[Staged] = []
    for folder, rows in _groups(table, sink.partition_by) if sink.partition_by else [("", None)]:
        part = kept if rows is None else kept.take(rows)
        size = sink.rows_per_file or len(part) or 1
        for number, start in enumerate(range(0, len(part) or 1, size)):
            path = f"{staging}.{len(staged)}"
            content = _write_table(path, part.slice(start, size), format)
            staged.append((f"{folder}part-{number}{_EXTENSIONS[format]}", path, content))
    return staged


def _groups(table: Any, columns: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Return the folder and the row numbers of each combination of these columns' values."""
    import numpy as np

    if not len(table):
        return []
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


def _table(value: Any, what: str) -> Any:
    if not values.library_of(value):
        raise values.ValueFault(f"{what} needs a table, and the result is a {type(value).__name__}")
    return tables.to_arrow(execute(value))


def _write_table(path: str, table: Any, format: str) -> str:
    if format == "csv":
        return _write_bytes(path, delimited.encode(table))
    if format == "parquet":
        import pyarrow.parquet as pq

        pq.write_table(table, path, compression="zstd")
    else:
        with open(path, "wb") as file:
            for start in range(0, len(table), _ROWS_AT_ONCE):
                file.write(_ENCODER.encode_lines(_to_jsonable(table.slice(start, _ROWS_AT_ONCE))))
    return file_digest(path)


def _write_bytes(path: str, data: bytes) -> str:
    write_bytes(path, data)
    return bytes_digest(data)


def _to_jsonable(value: Any) -> Any:
    if type(value).__module__.partition(".")[0] not in ("numpy", "pandas", "polars", "pyarrow"):
        raise values.ValueFault(f"JSON cannot hold a {type(value).__name__}. Convert it, or use a .pkl file")
    return (
        tables.to_arrow(value).to_pylist()
        if values.library_of(value) == "pyarrow"
        else values.jsonable(value)
    )


_ENCODER = msgspec.json.Encoder(enc_hook=_to_jsonable, decimal_format="number")
_json = _ENCODER.encode


def _footer(path: str) -> bytes:
    with open(path, "rb") as file:
        file.seek(-8, os.SEEK_END)
        size = int.from_bytes(file.read(4), "little")
        file.seek(-8 - size, os.SEEK_END)
        return file.read(size)


def _original_library(path: str, artifact: Artifact) -> str:
    """Return the library of the table that the step returned, judging by the file."""
    if artifact.format != "parquet":
        return "pandas"
    footer = _footer(path)
    return "pandas" if b"pandas_version" in footer else "arrow" if b"parquet-cpp" in footer else "polars"
