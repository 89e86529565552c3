"""A partitioned node's results as columns, so that a tick finds its changed keys by comparing lists.

Row `i` says: under the sheet's `shared_hash` (the code and the inputs that all keys share), and with
these per-key inputs (`input_hashes[i]`), key `i` had this result. Every row is a complete fact, checked
against the inputs as they are now, so no sequence of added, removed or reverted keys can leave one
wrongly standing. A sheet is only a shortcut past the records: without it, each key is looked up.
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
        self.version = ""  # of the stored sheet that differs from this one only in the dirty pages

    @classmethod
    def from_pages(cls, pages: Iterable[Page]) -> "PartitionIndex":
        sheet = cls(0)
        for input_hashes, tokens, ids, reads in pages:
            sheet.input_hashes += input_hashes
            sheet.tokens += tokens
            sheet.ids += ids
            sheet.reads += reads
        return sheet

    def page(self, number: int) -> Page:
        rows = rows_of(number)
        return self.input_hashes[rows], self.tokens[rows], self.ids[rows], self.reads[rows]

    def rearranged(self, old_keys: list[str], keys: Keys) -> "PartitionIndex":
        """The same rows in the order of `keys`. `old_keys` are the `identities` of the present order."""
        where = dict(zip(old_keys, count()))
        missing = len(old_keys)
        places = [where.get(identity, missing) for identity in identities(keys.values)]
        blank = PartitionIndex(1).page(0)
        columns: Any = (self.input_hashes, self.tokens, self.ids, self.reads)
        moved: Any = [list(map((c + b).__getitem__, places)) for c, b in zip(columns, blank, strict=True)]
        sheet = PartitionIndex.from_pages([moved])
        sheet.version, unmoved = self.version, list(range(missing))
        sheet.dirty = {
            number
            for number in range(page_count(max(missing, len(places))))
            if places[rows_of(number)] != unmoved[rows_of(number)]
        }
        return sheet

    def put(self, index: int, input_hash: object, token: str | None, record_id: int, reads: str) -> None:
        self.input_hashes[index], self.tokens[index], self.ids[index], self.reads[index] = (
            input_hash,
            token,
            record_id,
            reads,
        )
        self.dirty.add(index // PAGE)

    def stale(self, input_hashes: list[Any], holds: Callable[[str], bool], lost: set[int]) -> list[int]:
        """The rows that do not stand, given each key's input_hash now, its reads and the lost records."""
        rows = (
            set()
            if input_hashes == self.input_hashes
            else set(compress(count(), map(ne, input_hashes, self.input_hashes)))
        )
        if broken := {reads for reads in set(self.reads) if reads and not holds(reads)}:
            rows.update(compress(count(), map(broken.__contains__, self.reads)))
        if lost:
            rows.update(compress(count(), map(lost.__contains__, self.ids)))
        return sorted(rows)


def page_count(rows: int) -> int:
    return -(-rows // PAGE)


def rows_of(page: int) -> slice:
    return slice(page * PAGE, (page + 1) * PAGE)


def identities(keys: list[Any]) -> list[str]:
    """A text per key that, unlike its label, tells 1 from "1"."""
    return list(map(repr, keys))
