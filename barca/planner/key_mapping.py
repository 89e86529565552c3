"""Map each row of a node to the rows that it reads through `pick`, `window` and `previous`.

A node's rows are the product of its dimensions, so a row is the sum of one *offset* per dimension. All that
needs a look at a key is done once per key of a dimension, and never once per row.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, count, repeat
from operator import mul

from barca.errors import UsageError, join_truncated, suggest
from barca.planner import hashing
from barca.planner.key_order import in_order, time_dimensions, timeline, windows_in_time
from barca.planner.keys import Keys, text_of
from barca.planner.nodes import Node, Pick, Window

_PRIME = 2**64 - 59


def missing_key(node: Node, upstream: Node, key: str) -> UsageError:
    """Return the error for a key of `node` that is missing from a dimension that `upstream` shares."""
    return UsageError(
        f"{node.place}: {node.name} has the partition key {key}, which its upstream {upstream.name} "
        "does not have",
        f"Take the keys from it with partitions_from({upstream.function}).",
    )


def picked_rows(node: Node, keys: Keys, upstream: Node, theirs: Keys, pick: Pick) -> list[int] | int:
    """Return the upstream row that each row picks, or the one that all of them pick."""
    first = _picked_offset(node, upstream, theirs, pick)
    if len(pick.key) == len(theirs.axes):
        return first
    shared = theirs.axes.keys() - pick.key.keys()
    return _sums([[first], *(_offsets_in(node, keys, upstream, theirs, d, d in shared) for d in keys.axes)])


def collected_rows(node: Node, upstream: Node, theirs: Keys, pick: Pick) -> list[int]:
    """Return all the upstream rows that have the picked keys."""
    others = [_offsets(theirs, d, range(len(keys))) for d, keys in theirs.axes.items() if d not in pick.key]
    return _sums([[_picked_offset(node, upstream, theirs, pick)], *others])


def _picked_offset(node: Node, upstream: Node, theirs: Keys, pick: Pick) -> int:
    first = 0
    for name, text in pick.key.items():
        texts = list(map(text_of, theirs.axes[name]))
        if text not in texts:
            raise UsageError(
                f"{node.place}: {node.name} picks {name}={text}, which is not a key of {upstream.name}",
                f"The keys are: {join_truncated(texts)}.{suggest(text, texts[:1000])}",
            )
        first += texts.index(text) * _stride(theirs, name)
    return first


class Windows:
    """The upstream rows in each row's window.

    A *series* is the upstream rows that have the same keys in the fixed dimensions, in order. Every window is
    a slice of one series.
    """

    def __init__(self, node: Node, keys: Keys, upstream: Node, theirs: Keys, window: Window) -> None:
        self._theirs = theirs
        over = _dimension_to_follow(node, keys, window.over, "window")
        along = over if over in theirs.axes else _upstream_time(node, keys, upstream, theirs)
        order, spans = _spans(node, keys, over, upstream, theirs, along, window)
        collected = [name for name in theirs.axes if name != along and name not in keys.axes]
        self._orders = {along: order} | {name: list(range(len(theirs.axes[name]))) for name in collected}
        width = math.prod(len(theirs.axes[name]) for name in collected)
        self._series = _sums([_offsets(theirs, name, order) for name, order in self._orders.items()])
        self._slices = [(span.start * width, span.stop * width) for span in spans]  # by key of `over`
        self._size, self._stride = len(keys), _stride(keys, over)
        others = [name for name in keys.axes if name != over]
        firsts = _sums([_offsets(keys, name, range(len(keys.axes[name]))) for name in others])
        offsets = _sums([_offsets_in(node, keys, upstream, theirs, d, d in theirs.axes) for d in others])
        self._series_offsets = dict(zip(firsts, offsets, strict=True))  # by the first row that reads it

    def rows(self, row: int) -> list[int]:
        offset, low, high = self._locate(row)
        return [offset + each for each in self._series[low:high]]

    def input_hash(self, row: int, tokens: list[str | None]) -> str:
        """Return a 64-bit hash of the keys and the tokens in a row's window, for the partition index.

        It is the sum of the tokens, each weighted by a digest of its key. So `input_hashes` can get every
        row's from running totals, at a cost that does not depend on the window's width.
        """
        return hex(sum(self._terms(tokens, *self._locate(row))) % _PRIME)

    def input_hashes(self, tokens: list[str | None]) -> list[str]:
        hashes, length = [""] * self._size, len(self._slices) * self._stride
        for first, offset in self._series_offsets.items() if hashes else ():
            totals = list(accumulate(self._terms(tokens, offset, 0, len(self._series)), initial=0))
            hashes[first : first + length : self._stride] = [
                hex((totals[high] - totals[low]) % _PRIME) for low, high in self._slices
            ]
        return hashes

    def _locate(self, row: int) -> tuple[int, int, int]:
        """Return the offset of a row's series, and the start and end of its window in that series."""
        position = row // self._stride % len(self._slices)
        return self._series_offsets[row - position * self._stride], *self._slices[position]

    def _terms(self, tokens: list[str | None], offset: int, low: int, high: int) -> Iterable[int]:
        texts = [tokens[offset + each] or "1" for each in self._series[low:high]]  # "1" for unsettled
        return map(mul, map(int, texts, repeat(16)), self._weights[low:high])

    @cached_property
    def _weights(self) -> list[int]:
        """A weight per row of a series. It covers the key before too, so a change of order changes it."""
        weights = [1]
        for name, order in self._orders.items():
            texts = [repr(self._theirs.axes[name][position]) for position in order]
            own = [int(each, 16) for each in map(hashing.digest, repeat(name), ["", *texts], texts)]
            weights = [weight * each % _PRIME for weight in weights for each in own]
        return weights


class Chains:
    """The order in which the rows of a node with a `previous` input follow each other."""

    def __init__(self, node: Node, keys: Keys, over: str | None) -> None:
        over = _dimension_to_follow(node, keys, over, "previous")
        order, self._stride = in_order(keys, over), _stride(keys, over)
        self._order, self._length, self._ranks = order, len(order), dict(zip(order, count()))

    def neighbour(self, row: int, step: int) -> int:
        """Return the row before (-1) or after (1) this one, or -1 at the end of its chain."""
        position = self._position(row)
        rank = self._ranks[position] + step
        return row + (self._order[rank] - position) * self._stride if 0 <= rank < self._length else -1

    def rows_before(self, size: int) -> list[int]:
        """Return `neighbour(row, -1)` of every row."""
        before, length = [-1] * size, self._length * self._stride
        for block in range(0, size, length or 1):
            for earlier, later in zip(self._order, self._order[1:], strict=False):
                source, target = block + earlier * self._stride, block + later * self._stride
                before[target : target + self._stride] = range(source, source + self._stride)
        return before

    def extended(self, rows: Iterable[int], step: int) -> set[int]:
        """Return these rows with all those before (-1) or after (1) them."""
        found: set[int] = set()
        for row in rows:
            while row >= 0 and row not in found:
                found.add(row)
                row = self.neighbour(row, step)
        return found

    def sorted(self, rows: Iterable[int]) -> list[int]:
        """Return the rows so that each comes after the one that it reads."""
        return sorted(rows, key=lambda row: (self._ranks[self._position(row)], row))

    def _position(self, row: int) -> int:
        return row // self._stride % self._length


def _dimension_to_follow(node: Node, keys: Keys, over: str | None, marker: str) -> str:
    """Return the dimension along which a window or a chain runs: the named one, the only one, or time."""
    found = [over] if over else list(keys.axes) if len(keys.axes) == 1 else time_dimensions(keys)
    if len(found) != 1 and len(keys):
        raise UsageError(
            f"{node.place}: {marker}() of {node.name} could run over {' or '.join(keys.axes)}",
            f'Name one, as in {marker}(..., over="{next(reversed(keys.axes))}").',
        )
    return found[0]  # a dimension with no keys counts as time


def _upstream_time(node: Node, keys: Keys, upstream: Node, theirs: Keys) -> str:
    """Return the upstream dimension that a window runs along, when it has another name than the node's."""
    others = [name for name in theirs.axes if name not in keys.axes]
    found = others if len(others) == 1 else [name for name in time_dimensions(theirs) if name in others]
    if not found or (len(found) > 1 and len(theirs)):
        raise _no_common_time(node, upstream)
    return found[0]


def _spans(
    node: Node, keys: Keys, over: str, upstream: Node, theirs: Keys, along: str, window: Window
) -> tuple[list[int], list[range]]:
    """Return the positions of the upstream keys in order, and for each own key its window in that list."""
    own, other = timeline(keys, over), timeline(theirs, along)
    if own and other and own.period and (own.period != "yearly" or along != over):
        return windows_in_time(own, other, window.start, window.end)
    if along != over and keys.axes[over]:
        raise _no_common_time(node, upstream)
    order = in_order(theirs, along)
    ranks, size = dict(zip(order, count())), len(order)
    own_ranks = map(ranks.__getitem__, _positions_in(node, keys, upstream, theirs, over))
    return order, [
        range(min(max(rank + window.start, 0), size), min(max(rank + window.end + 1, 0), size))
        for rank in own_ranks
    ]


def _no_common_time(node: Node, upstream: Node) -> UsageError:
    return UsageError(
        f"{node.place}: cannot tell which keys of {upstream.name} fall in the window of {node.name}",
        "Give both a dimension of the same name, or each one dimension of hours, days, weeks or months.",
    )


def _stride(keys: Keys, name: str) -> int:
    """Return the distance between two rows that have consecutive keys in this dimension."""
    names = list(keys.axes)
    return math.prod(len(keys.axes[each]) for each in names[names.index(name) + 1 :])


def _offsets(keys: Keys, name: str, positions: Iterable[int]) -> list[int]:
    stride = _stride(keys, name)
    return [position * stride for position in positions]


def _offsets_in(node: Node, keys: Keys, upstream: Node, theirs: Keys, name: str, shared: bool) -> list[int]:
    """Return the upstream offset of each key of a dimension, which is 0 unless the dimension is `shared`."""
    if not shared:
        return [0] * len(keys.axes[name])
    return _offsets(theirs, name, _positions_in(node, keys, upstream, theirs, name))


def _positions_in(node: Node, keys: Keys, upstream: Node, theirs: Keys, name: str) -> list[int]:
    where = dict(zip(map(repr, theirs.axes[name]), count()))
    try:
        return [where[repr(key)] for key in keys.axes[name]]
    except KeyError as missing:
        raise missing_key(node, upstream, missing.args[0]) from None


def _sums(columns: list[list[int]]) -> list[int]:
    """Return the sum of each combination of one number per column, with the last column varying fastest."""
    sums = [0]
    for column in columns:
        sums = [total + each for total in sums for each in column]
    return sums
