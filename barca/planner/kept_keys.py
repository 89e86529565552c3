"""The keys that `partitions_from(source, keep=True)` keeps after the source has stopped listing them.

A key is kept because the ledger has a result for it. Nothing else is stored, so kept keys follow their
results through a rename, a backup and a team's server.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime
from functools import cache
from itertools import product
from typing import Any

from barca.planner import hashing
from barca.planner.cache_reader import CacheReader
from barca.planner.keys import text_of
from barca.planner.nodes import Node
from barca.planner.records import Record
from barca.planner.selection import matching
from barca.planner.wiring import PARTITIONS

_PARSERS: tuple[Callable[[str], Any], ...] = (
    int,
    float,
    date.fromisoformat,
    datetime.fromisoformat,
    {"True": True, "False": False}.__getitem__,
    lambda text: re.sub(r"\\u(d[89a-f]\w\w)", lambda found: chr(int(found[1], 16)), text),
)


def add_kept_keys(node: Node, axes: dict[str, list[Any]], reader: CacheReader) -> set[str]:
    """Add the kept keys to `axes`, and return the labels of their results.

    A dimension with `keep=True` is sorted, so that its order does not depend on which keys are still listed.
    """
    dimensions, recorded = sorted(axes), _parts_of(node, reader.recorded_keys(node.id))
    definition, labels = cache(reader.definition), set[str]()
    for name, dropped in node.keeps.items():
        place, keys = dimensions.index(name), {text_of(key): key for key in axes[name]}
        unlisted = {label: parts[place] for label, parts in recorded.items() if parts[place] not in keys}
        gone = _dropped(unlisted.values(), dropped)
        for label, text in unlisted.items():
            if text not in keys and text not in gone:
                record = reader.record(reader.candidates(node.id, label)[0][1])
                if definition(record.definition).get(PARTITIONS) == ",".join(dimensions):
                    keys[text] = _typed(recorded[label], record)[place]
            if text in keys:
                labels.add(label)
        try:
            axes[name] = sorted(keys.values())
        except TypeError:
            axes[name] = [keys[text] for text in sorted(keys)]
    return labels


def is_dropped(node: Node, label: str) -> bool:
    """Return whether `drop=` names this key of the node."""
    parts = dict(zip(sorted(node.dimensions), _parts_of(node, [label]).get(label, ()), strict=False))
    return any(_dropped([parts[name]], dropped) for name, dropped in node.keeps.items() if name in parts)


def _parts_of(node: Node, labels: list[str]) -> dict[str, tuple[str, ...]]:
    """Split each label into its text per dimension. One that has other dimensions is left out."""
    pattern = re.compile(",".join(f"{re.escape(name)}=(.*)" for name in sorted(node.dimensions)), re.DOTALL)
    return {found.string: found.groups() for found in map(pattern.fullmatch, labels) if found}


def _dropped(texts: Iterable[str], dropped: tuple[str, ...]) -> set[str]:
    by_text = {text: text for text in texts}
    return {text for each in dropped for text in matching(by_text, each)}


def _typed(texts: tuple[str, ...], record: Record) -> tuple[Any, ...]:
    """Recover the types of a recorded key. Its label has only text, but its run hash covers the types."""

    def is_recorded(parts: tuple[Any, ...]) -> bool:
        key = repr(parts if len(parts) > 1 else parts[0])
        return hashing.run_hash(record.definition, key, record.inputs) == record.run_hash

    return texts if is_recorded(texts) else next(filter(is_recorded, product(*map(_readings, texts))), texts)


def _readings(text: str) -> Iterator[Any]:
    yield text
    for parse in _PARSERS:
        with suppress(ValueError, KeyError):
            yield parse(text)
