"""Turning an artifact into the files of one key of a sink, in a staging folder.

A file in the artifact's own format is a copy, for which no table library is imported. Reading a pickle runs
code, so one that holds more than plain data is left to a process that may import the project.
"""

import os
import pickle
import shutil
from typing import Any

from msgspec import Struct

from barca.errors import BarcaError
from barca.planner.hashing import bytes_digest, file_digest
from barca.planner.nodes import Sink
from barca.planner.records import Artifact
from barca.store import artifacts, values
from barca.store.safe_pickle import loads_plain
from barca.store.sinks.table_files import Parts, parts_of_file, to_json, write_dataset, write_file
from barca.store.values import arrow, tables
from barca.store.values.libraries import execute
from barca.system.files import write_bytes

Staged = tuple[str, str, str]
"""A staged file: the rest of its name after the key's stem, its current path and its digest."""
_READ_WHOLE = 1 << 20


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
    format = sink.format or artifact.format
    if artifact.format == "parquet" and format != "pickle":
        return _of_table(job, parts_of_file(path), format)
    if artifact.format == "pickle" and not trusted:
        value = loads_plain(artifacts.read_bytes(root, artifact))
    else:
        reader = _original_library(path, artifact) if sink.format == "pickle" else "arrow"
        value = values.load(source, artifact.format, None if artifact.format == "pickle" else reader)
    if sink.is_dataset:
        needs_table = sink.format not in (None, "json") or sink.partition_by or sink.rows_per_file
        if needs_table or values.library_of(value):
            return _of_table(job, _parts(value, "this dataset"), format)
        return [("part-0.jsonl", staging, _write_bytes(staging, to_json(value) + b"\n"))]
    if raw:
        if not isinstance(value, str | bytes | bytearray):
            raise _not_raw(type(value).__name__)
        return [
            ("", staging, _write_bytes(staging, value.encode() if isinstance(value, str) else bytes(value)))
        ]
    if format in ("json", "pickle"):
        return [
            ("", staging, _write_bytes(staging, to_json(value) if format == "json" else pickle.dumps(value)))
        ]
    if isinstance(value, str | bytes | bytearray):
        raise values.ValueFault(
            f"a {format} file needs a table, and the result is a {type(value).__name__}. To write it as "
            'it is, give the @sink serializer="raw"'
        )
    return _of_table(job, _parts(value, f"a {format} file"), format)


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


def _of_table(job: RenderJob, parts: Parts, format: str) -> list[Staged]:
    if job.sink.is_dataset:
        return write_dataset(job.staging, parts, job.sink, job.dimensions)
    return [("", job.staging, write_file(job.staging, parts, format))]


def _parts(value: Any, what: str) -> Parts:
    if not values.library_of(value):
        raise values.ValueFault(f"{what} needs a table, and the result is a {type(value).__name__}")
    return iter([tables.to_arrow(execute(value))])


def _write_bytes(path: str, data: bytes) -> str:
    write_bytes(path, data)
    return bytes_digest(data)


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
