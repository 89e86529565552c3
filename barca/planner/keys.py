"""Partition keys. They keep their type and their declared order.

A node's keys are the product of its dimensions. A key is a plain value with one dimension, and
with several a tuple in the order of the dimensions' names. Its *label* is `name=value`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from functools import cached_property
from itertools import count, islice, product, repeat
from operator import itemgetter
from typing import Any

from barca.errors import UsageError, join_truncated
from barca.periods import MAX_KEYS
from barca.planner.hashing import digest

_KEY_TYPES = {str, int, float, bool, date, datetime}
Period = tuple[str, str]
"""The name of `hourly`, `daily`, `weekly` or `monthly`, and its time zone."""


def text_of(value: object) -> str:
    """Format a key. A lone surrogate, as in a file name that is not UTF-8, is written as its escape."""
    text = value.isoformat() if isinstance(value, datetime) else str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def checked_keys(keys: Any, owner: str) -> list[Any]:
    """Validate one dimension's keys and return them as a list. Error messages start with `owner`."""
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise UsageError(
            f"{owner} is a {type(keys).__name__}, not a list of keys", "Give a list, even of one key."
        )
    values = list(islice(keys, MAX_KEYS + 1))
    check_count(len(values), owner)
    types = set(map(type, values))
    if not types <= _KEY_TYPES:
        odd = next(value for value in values if type(value) not in _KEY_TYPES)
        raise UsageError(
            f"{owner} has the key {odd!r}, a {type(odd).__name__}",
            "Use strings, numbers or dates. For a pair, use two dimensions; for an array, .tolist().",
        )
    if isinstance(keys, set | frozenset):
        values.sort(key=text_of if len(types) > 1 else None)
    if types != {str} or not all(map(str.isascii, values)):
        _reject_duplicates(list(map(text_of, values)), values, owner)
    if not isinstance(keys, Mapping):
        _reject_duplicates(values, values, owner)  # 1 and 1.0 print differently, but are equal
    return values


def check_count(size: int, owner: str) -> None:
    if size > MAX_KEYS:
        raise UsageError(
            f"{owner} has more than {MAX_KEYS:,} keys (at least {size:,})",
            "Use fewer dimensions or coarser keys, and handle the detail inside the step.",
        )


def _reject_duplicates(identities: list[Any], values: list[Any], owner: str) -> None:
    if len(set(identities)) < len(identities):
        counts = Counter(identities)
        repeated = [
            repr(value) for identity, value in zip(identities, values, strict=True) if counts[identity] > 1
        ]
        raise UsageError(
            f"{owner} has duplicate partition keys, or keys that print alike: {join_truncated(repeated)}",
            "Keep one of each.",
        )


class Keys:
    """The keys of one node. An unpartitioned node has no dimensions, and the one key `()`."""

    def __init__(
        self, axes: dict[str, list[Any]], owner: str = "", periods: Mapping[str, Period] | None = None
    ) -> None:
        self.axes = axes
        self.periods = periods or {}  # for the dimensions whose keys come from `hourly`, `daily` and so on
        self.dimensions = tuple(sorted(axes))
        check_count(math.prod(map(len, axes.values())), owner)
        if len(axes) == 1:
            self.values: list[Any] = axes[self.dimensions[0]]
            return
        self.values = list(product(*axes.values()))
        if list(axes) != list(self.dimensions):
            self.values = list(map(itemgetter(*map(list(axes).index, self.dimensions)), self.values))
        if any("," in value for axis in axes.values() for value in axis if isinstance(value, str)):
            _reject_duplicates([self.label(i) for i in range(len(self))], self.values, owner)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def digest(self) -> str:
        return digest("keys/1", repr(self.axes))

    def parts(self, index: int) -> tuple[Any, ...]:
        """Return a key's value in each dimension."""
        value = self.values[index]
        return (value,) if len(self.dimensions) == 1 else value

    def label(self, index: int) -> str:
        value = self.values[index]
        if not self.dimensions:
            return ""
        if type(value) is str and value.isascii():
            return f"{self.dimensions[0]}={value}"
        return ",".join(
            [f"{d}={text_of(v)}" for d, v in zip(self.dimensions, self.parts(index), strict=True)]
        )

    def positions_in(self, other: "Keys") -> list[int] | None:
        """Return the position of each key in `other`, which has a subset of these dimensions.

        Return None if all positions are the same. A key that `other` does not have gets -1.
        """
        if other is self or (other.dimensions == self.dimensions and other.digest == self.digest):
            return None
        values = self.values
        if other.dimensions != self.dimensions:
            values = list(map(itemgetter(*map(self.dimensions.index, other.dimensions)), values))
        # Compare by repr, since 1, 1.0 and True are equal and yet different keys.
        where = dict(zip(map(repr, other.values), count()))
        return list(map(where.get, map(repr, values), repeat(-1)))


UNPARTITIONED = Keys({})
