"""The results of analysing a step's code: its reads and writes, and the memos in which they happen."""

from typing import Any, NamedTuple

from barca.isolation.memos import Memo
from barca.isolation.paths import ANY, NOWHERE, Path, Paths

READ, METHOD, FIT = "read", "method", "fit"
"""Kinds of access, beside a store to an `ATTRIBUTE` or an `ITEM`, and a `RESULT` put into a cache.

A `METHOD` such as `sort`, whose result is used, changes a list but not a frame.
"""


class Access(NamedTuple):
    kind: str
    path: Path  # to the object that is read or changed
    key: Any = ANY
    memos: frozenset[Memo] = frozenset()  # that are running


class Found:
    """The accesses that a call may make, and the access paths that it may return."""

    def __init__(self) -> None:
        self.result = NOWHERE
        self.accesses: set[Access] = set()
        self.functions: set[Path] = set()  # global names that are read, and hold nothing to save
        self.memos: set[Memo] = set()
        self.unkeyed: set[Memo] = set()  # what they keep depends on the step that ran them
        self.objects: set[tuple[type, Path]] = set()  # of the project's classes
        self.methods: set[str] = set()  # called on unknown objects

    def add(self, other: "Found", memos: frozenset[Memo] = frozenset()) -> None:
        """Merge in `other`, whose accesses happen inside the given memos."""
        self.accesses.update(
            [each._replace(memos=each.memos | memos) for each in other.accesses] if memos else other.accesses
        )
        self.functions |= other.functions
        self.memos |= other.memos | memos
        self.unkeyed |= other.unkeyed
        self.objects |= other.objects
        self.methods |= other.methods


class Argument(NamedTuple):
    name: str | None  # its keyword, or `*` if it is unpacked
    paths: Paths
    varies: bool = False  # from step to step
