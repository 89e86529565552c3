"""Loading the results that a report names. They are verified and read just as a step's inputs are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from barca.api.unpickling import ClassResolver
from barca.errors import InfraError, UsageError
from barca.folders import temporary_folder
from barca.planner.records import Artifact
from barca.store import artifacts, values
from barca.store.values import arrow, parquet, tables

_EAGER = {"lazy": "polars", "duckdb": "arrow"}


class Gone(InfraError):
    """A result's file was changed or removed after the report named it."""


def load_files(report: dict[str, Any], reader: str | None) -> None:
    """Read the `files` of each result in the report into its `values`."""
    classes = ClassResolver(report["modules"])
    for result in report["results"].values():
        for key, (fields, returned) in result["files"].items():
            artifact = Artifact(*fields)
            with translate_load_errors(f"the result of {result['node']}"):
                result["values"][key] = _value(
                    report, artifact, classes, reader, returned, result["as_returned"]
                )


@contextmanager
def translate_load_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (artifacts.Damaged, FileNotFoundError):
        raise Gone(f"{what} was changed or removed before it was read", "Repeat the call.") from None
    except values.ValueFault as fault:
        cause = str(fault).partition(" Annotate the parameter")[0]
        raise UsageError(f"cannot load {what}: {cause}", "Choose another `reader=`.") from fault


def _value(
    report: dict[str, Any],
    artifact: Artifact,
    classes: ClassResolver,
    reader: str | None,
    returned: str,
    as_returned: bool,
) -> Any:
    root = report["root"]
    if as_returned:
        reader = reader or returned or None
    if artifact.format not in ("parquet", "files"):
        data = artifacts.read_bytes(root, artifact)
        if artifact.format != "pickle":
            return values.decode(data, artifact.format, reader)
        value = classes.value_of(data)
        return tables.convert(value, reader) if reader and values.library_of(value) else value
    if not artifacts.intact(root, artifact):
        raise artifacts.Damaged(artifact)
    path = f"{root}/{artifact.path}"
    if artifact.format == "files":
        from barca.store.values import folders

        folders.unpack(path, into := temporary_folder())
        return folders.value_of(path, into, classes.find_class)
    if as_returned and not reader:
        reader = _writer_of(path)
    if report["downloaded"] and reader in _EAGER:  # the file is about to be removed
        return tables.convert(values.load(path, "parquet", _EAGER[reader]), reader)
    return values.load(path, "parquet", reader)


def _writer_of(path: str) -> str:
    """Infer which library wrote a table. Records from Barca 0.1.0 do not say what their step returned."""
    with parquet.open_file(path) as file:
        if arrow.NOTES in (file.schema_arrow.metadata or {}):
            return "pandas"
        return "polars" if file.metadata.created_by.lower().startswith("polars") else "arrow"
