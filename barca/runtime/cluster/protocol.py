"""What the head and the nodes agree on, beyond `messages`."""

import os
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from msgspec import Struct

import barca
from barca.planner.hashing import digest, file_digest
from barca.runtime.messages import Setup

INLINE = 100 << 10
"""A file up to this size travels inside its task. A larger one is a parcel."""
SUNK = "it is a sink, which is written on the head. Take its node as an input"
EXCLUDED = "[cluster] exclude in barca.toml names it"


class Blob(Struct):
    """Bytes in the object store, in pieces. A node keeps them under their digest."""

    digest: str
    pieces: list[Any]


class Entry(Struct, array_like=True):
    """A file of the project, which is a stretch of a parcel. Or a folder, or a link."""

    name: str
    mode: int
    modified: int
    size: int = 0
    parcel: str = ""
    offset: int = 0
    link: str = ""
    secret: bytes | None = None  # the content, where no parcel may keep it beyond the run


class Tree(Struct):
    entries: list[Entry]  # a folder comes before what is in it
    parcels: dict[str, Blob]
    left_out: dict[str, str]  # by name, the reason
    sinks: list[str]  # patterns for what the head writes, which may not exist yet
    beside: set[str]  # the paths in the folders above the project, less those that lead to it


class WorkerBootstrap(Struct):
    """All that a worker needs to join the run. It is in the object store, which Ray's token guards."""

    host: str
    port: int
    password: bytes  # the worker's first bytes
    countersign: bytes  # the run's
    run: str
    setup: Setup  # with only the variables that travel
    unset: list[str]  # declared, and not set on the head
    withheld: frozenset[str]  # the names of the head's other variables
    packages: dict[str, str]
    tree: Tree


def is_sunk(name: str, sinks: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for pattern in sinks)


@cache
def build_id() -> str:
    """Of this Barca. Both ends must have the same, and a checkout keeps its version from edit to edit."""
    folder = os.path.dirname(barca.__file__)
    files = (f"{each}/{name}" for each, _, names in os.walk(folder) for name in names if name.endswith(".py"))
    return f"{barca.__version__}+{digest(*map(file_digest, sorted(files)))[:8]}"
