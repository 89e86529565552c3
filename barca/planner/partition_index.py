"""A partitioned node's results as columns, so that a plan finds the stale keys by comparing lists.

Row `i` says: with the node's shared hash (its code and the inputs that all keys share) and with the per-key
inputs `input_hashes[i]`, key `i` had this result. Every row is checked against the current inputs, so no
sequence of added, removed or reverted keys can make one wrongly valid. The index is only an optimisation:
without it, each key is looked up in the ledger.
"""

from collections.abc import Callable, Iterable
from itertools import compress, count
from operator import ne
from typing import Any

from barca.planner.keys import Keys

PAGE = 512
"""Rows per stored page. Only pages with a changed row are written again."""
BLANK = 0
"""The input hash of an empty row. It equals no real hash, and not `None` for "not known yet"."""
Page = tuple[list[Any], list[Any], list[int], list[str]]


class PartitionIndex:
    def __init__(self, size: int) -> None:
        self.input_hashes: list[Any] = [BLANK] * size
        self.tokens: list[Any] = [None] * size
        self.ids: list[int] = [0] * size
        self.reads: list[str] = [""] * size
        self.dirty: set[int] = set()
        self.version = ""  # of the stored index that differs from this one only in the dirty pages

    @classmethod
    def from_pages(cls, pages: Iterable[Page]) -> "PartitionIndex":
        index = cls(0)
        for input_hashes, tokens, ids, reads in pages:
            index.input_hashes += input_hashes
            index.tokens += tokens
            index.ids += ids
            index.reads += reads
        return index

    def page(self, number: int) -> Page:
        rows = rows_of(number)
        return self.input_hashes[rows], self.tokens[rows], self.ids[rows], self.reads[rows]

    def rearranged(self, old_keys: list[str], keys: Keys) -> "PartitionIndex":
        """Return the same rows in the order of `keys`, given their current `identities`."""
        where = dict(zip(old_keys, count()))
        missing = len(old_keys)
        positions = [where.get(identity, missing) for identity in identities(keys.values)]
        blank = PartitionIndex(1).page(0)
        columns: Any = (self.input_hashes, self.tokens, self.ids, self.reads)
        moved: Any = [list(map((c + b).__getitem__, positions)) for c, b in zip(columns, blank, strict=True)]
        index = PartitionIndex.from_pages([moved])
        index.version, unmoved = self.version, list(range(missing))
        index.dirty = {
            number
            for number in range(page_count(max(missing, len(positions))))
            if positions[rows_of(number)] != unmoved[rows_of(number)]
        }
        return index

    def put(self, row: int, input_hash: object, token: str | None, record_id: int, reads: str) -> None:
        self.input_hashes[row], self.tokens[row], self.ids[row], self.reads[row] = (
            input_hash,
            token,
            record_id,
            reads,
        )
        self.dirty.add(row // PAGE)

    def stale(
        self, input_hashes: list[Any], is_unchanged: Callable[[str], bool], lost: set[int]
    ) -> list[int]:
        """Return the rows whose inputs or observed dependencies have changed, or whose record is `lost`."""
        rows: set[int] = set()
        for page in map(rows_of, range(page_count(len(input_hashes)))):
            if (now := input_hashes[page]) != (then := self.input_hashes[page]):
                rows.update(compress(count(page.start), map(ne, now, then)))
        if changed := {reads for reads in set(self.reads) if reads and not is_unchanged(reads)}:
            rows.update(compress(count(), map(changed.__contains__, self.reads)))
        if lost:
            rows.update(compress(count(), map(lost.__contains__, self.ids)))
        return sorted(rows)


def page_count(rows: int) -> int:
    return -(-rows // PAGE)


def rows_of(page: int) -> slice:
    return slice(page * PAGE, (page + 1) * PAGE)


def identities(keys: list[Any]) -> list[str]:
    """Return a string per key that, unlike its label, distinguishes 1 from "1"."""
    return list(map(repr, keys))
