"""Refusing records that are not well-formed. Both sides check what they are given.

An artifact's path becomes a file under `.barca/` and an object in the store, and may lead nowhere else.
"""

import re
from contextlib import suppress
from typing import Any

from msgspec import Struct, ValidationError, convert, msgpack

from barca.errors import UsageError
from barca.planner import observed
from barca.planner.hashing import definition_hash
from barca.planner.records import Artifact, Record
from barca.store.team.wire import Bundle
from barca.store.values import EXTENSIONS

_HASH = re.compile(r"[0-9a-f]{32}").fullmatch
_DIGEST = re.compile(r"[0-9a-f]{64}").fullmatch
_PACK = re.compile(r"([0-9a-f]{32}\.zip)?").fullmatch
_OBJECT = re.compile(r"[^./\\\0][^/\\\0]{0,254}/[0-9a-f]{32}").fullmatch
_MAX_TEXT = 1 << 16
_MAX_SHAPE = 1 << 20
_MAX_NUMBER = 1 << 62
_MAX_SECONDS = 1 << 35


class _Column(Struct):
    name: str
    type: str


class _Shape(Struct):
    """The parts of an artifact's shape that `status` relies on."""

    type: str
    rows: int = 0
    columns: list[_Column] = []
    keys: list[Any] = []
    key_count: int = 0


def check(bundle: Bundle, state_folder: str) -> None:
    """Raise a `UsageError` unless a bundle is well-formed. The sender and the receiver may be any machine."""
    for name, parts in bundle.definitions.items():
        if definition_hash(parts) != name:
            raise _malformed(f"the definition {name[:40]!r} does not have that hash")
    for name, reads in bundle.reads.items():
        if observed.reads_id(reads) != name or (reads.parent and reads.parent not in bundle.reads):
            raise _malformed(f"the reads {name[:40]!r} are incomplete")
        if any("\0" in item[1] or ".." in item[1].split("/") for item in reads.items):
            raise _malformed(f"the reads {name!r} have a path that is not in its normal form")
    for record in bundle.records:
        if problem := _problem_in(record, bundle):
            raise _malformed(f"a record of {record.node[:200]!r} {problem}")
    check_artifacts([record.artifact for record in bundle.records], bundle.packs, state_folder)


def check_artifacts(artifacts: list[Artifact], packs: list[str], state_folder: str) -> None:
    """Raise unless each artifact's path leads to a file under `.barca/` and an object in the store."""
    if len(packs) != len(artifacts) or not all(map(_PACK, set(packs))):
        raise _malformed("each artifact needs the name of its pack, or an empty one")
    for artifact in artifacts:
        if problem := _problem_in_artifact(artifact, state_folder):
            raise _malformed(f"{artifact.path[:200]!r} {problem}")


def _problem_in_artifact(artifact: Artifact, state_folder: str) -> str | None:
    if artifact.format not in EXTENSIONS or not _DIGEST(artifact.digest):
        return "has no valid format and digest"
    start, end = f"{state_folder}/artifacts/", artifact.digest[:16] + EXTENSIONS[artifact.format]
    path = artifact.path
    if not (path.startswith(start) and path.endswith(end) and _OBJECT(path[len(start) : -len(end)])):
        return f"is not the path of an artifact in {start}"
    if not 0 <= artifact.size < _MAX_NUMBER or not 0 <= artifact.stamp < 2 * _MAX_NUMBER:
        return "has a size out of range"
    return None


def shape_to_keep(artifact: Artifact) -> dict[str, Any] | None:
    """Return an artifact's shape, or a minimal one if it is malformed, since it only describes."""
    if (shape := artifact.shape) is None and artifact.format == "json":
        return None
    with suppress(ValidationError, OverflowError, RecursionError):
        is_complete = convert(shape, _Shape).type != "table" or {"rows", "columns"} <= set(shape or ())
        if is_complete and len(msgpack.encode(shape)) <= _MAX_SHAPE:
            return shape
    return {"type": artifact.format}


def _problem_in(record: Record, bundle: Bundle) -> str | None:
    outcome = record.outcome
    if outcome.failure or not outcome.artifact:
        return "is not a success"
    if not 0 < len(record.node) < _MAX_TEXT or "\0" in record.node or len(record.key) >= _MAX_TEXT:
        return "has no valid node and key"
    if not (_HASH(record.run_hash) and _HASH(record.result) and (not outcome.value or _HASH(outcome.value))):
        return "has an invalid hash"
    if not all(_DIGEST(token) or _HASH(token) for token in (*record.inputs, record.token(False))):
        return "has an input that is not a hash"
    if record.definition not in bundle.definitions or any(r and r not in bundle.reads for r in outcome.reads):
        return "comes without its definition or its reads"
    in_range = (
        0 <= record.created < _MAX_SECONDS
        and 0 <= outcome.elapsed < _MAX_SECONDS
        and 0 <= outcome.cpu < _MAX_SECONDS
        and 0 <= outcome.memory < _MAX_NUMBER
        and 0 <= record.attempts < _MAX_NUMBER
        and 0 < record.id < _MAX_NUMBER
    )
    return None if in_range else "has a number out of range"


def _malformed(cause: str) -> UsageError:
    return UsageError(
        f"malformed results: {cause}", "Use the same version of Barca on the server and on its clients."
    )
