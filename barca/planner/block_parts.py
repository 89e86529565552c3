"""The parts of blocks of code, which a definition lists by hash so that each is stored only once.

They serve only to tell the user what has changed. See `barca.planner.analysis.blocks`.
"""

from collections.abc import Callable, Iterable, Mapping
from weakref import WeakValueDictionary

from barca.planner.hashing import ALIAS, BLOCKS, definition_hash

Parts = dict[str, str]


class BlockParts(Parts):
    """A block's parts, which can be found by their hash for as long as the analysis holds on to them."""


_in_use = WeakValueDictionary[str, BlockParts]()


def registered(parts: Parts) -> tuple[str, BlockParts]:
    """Return the hash of a block's parts, and the object to hold on to."""
    name = definition_hash(parts)
    return name, _in_use.setdefault(name, BlockParts(parts))


def in_use(name: str) -> Parts | None:
    return _in_use.get(name)


def blocks_in(parts: Mapping[str, str]) -> list[str]:
    return parts.get(BLOCKS, "").split()


class BlockReader:
    """Puts blocks' parts in the place of their hashes. `load` gives an empty dict for an unknown block."""

    def __init__(self, load: Callable[[str], Parts]) -> None:
        self._load = load
        self._differences: dict[tuple[str | None, str | None], tuple[Parts, Parts]] = {}

    def whole(self, parts: Parts) -> Parts:
        blocks = list(map(self._load, blocks_in(parts)))
        return _with_blocks(parts, _merged(blocks)) if blocks and all(blocks) else parts

    def differing(self, then: Parts, now: Parts) -> tuple[Parts, Parts]:
        """Return two definitions with only those of their blocks' parts that differ."""
        key = then.get(BLOCKS), now.get(BLOCKS)
        if key not in self._differences:
            sides = [list(map(self._load, blocks_in(each))) for each in (then, now) if key[0] != key[1]]
            old, new = map(_merged, sides) if sides and all(map(all, sides)) else ({}, {})
            self._differences[key] = dict(old.items() - new.items()), dict(new.items() - old.items())
        old, new = self._differences[key]
        return (_with_blocks(then, old), _with_blocks(now, new)) if old or new else (then, now)


def _with_blocks(parts: Parts, of_blocks: Parts) -> Parts:
    others = {label: value for label, value in parts.items() if label != BLOCKS}
    return others | _merged([others, of_blocks])


def _merged(blocks: Iterable[Parts]) -> Parts:
    """Merge parts. One label may stand for other statements in each block, as a file's unnamed ones do."""
    values: dict[str, set[str]] = {}
    for parts in blocks:
        for label, value in parts.items():
            if not label.startswith(ALIAS):
                values.setdefault(label, set()).add(value)
    return {label: " ".join(sorted(each)) for label, each in values.items()}
