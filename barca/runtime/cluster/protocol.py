"""The structures that the head and the nodes exchange, in addition to `messages`."""

import os
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from msgspec import Struct

import barca
from barca.planner.hashing import digest, file_digest
from barca.runtime.messages import Setup

INLINE = 100 << 10
"""A file up to this size is sent inside its task. A larger one is a blob."""
IS_SINK = "it is a sink, which is written on the head. Take its node as an input"
EXCLUDED = "[cluster] exclude in barca.toml names it"


class Blob(Struct):
    """Bytes in the object store, in pieces. A node keeps them under their digest."""

    digest: str
    pieces: list[Any]


class Entry(Struct, array_like=True):
    """A file, folder or link of the project. A file's content is a range of a blob."""

    name: str
    mode: int
    modified: int
    size: int = 0
    blob: str = ""
    offset: int = 0
    link: str = ""
    secret: bytes | None = None  # the content, where no blob may keep it beyond the run


class Tree(Struct):
    """The project's files, as a node recreates them."""

    entries: list[Entry]  # a folder comes before what is in it
    blobs: dict[str, Blob]
    left_out: dict[str, str]  # by name, the reason
    sinks: list[str]  # patterns for what the head writes, which may not exist yet
    beside: set[str]  # the entries of the project's parent folders, less those that lead to it


class WorkerBootstrap(Struct):
    """All that a worker needs to join the run. It is in the object store, which Ray's token protects."""

    host: str
    port: int
    tls: bool
    password: bytes  # what the worker sends first
    run_password: bytes  # what the run answers
    run: str
    setup: Setup  # with only the variables that are sent
    unset: list[str]  # declared, and not set on the head
    withheld: frozenset[str]  # the names of the head's other variables
    packages: dict[str, str]
    tree: Tree


def is_sink_path(name: str, sinks: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for pattern in sinks)


@cache
def build_id() -> str:
    """Return the identity of this Barca's code, which must be the same on the head and on every node.

    The version would not do, since a checkout keeps its version from edit to edit.
    """
    folder = os.path.dirname(barca.__file__)
    files = (f"{each}/{name}" for each, _, names in os.walk(folder) for name in names if name.endswith(".py"))
    return f"{barca.__version__}+{digest(*map(file_digest, sorted(files)))[:8]}"
