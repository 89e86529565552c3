"""Parse `--partition`, and select the partition keys that it names."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from barca.errors import UsageError
from barca.planner.keys import Keys, text_of

Selection = dict[str, list[str]]
"""For each dimension, the texts given: a key, a `low..high` range, or several with commas between."""
_FORMS = 'Write --partition name=a,b or name=low..high, or a JSON object such as \'{"name": ["a"]}\'.'


def parse_selection(arguments: Iterable[str | dict[str, Any]]) -> Selection:
    selection: Selection = {}
    for argument in arguments:
        if isinstance(argument, dict):
            given = argument
        elif argument.lstrip().startswith("{"):
            try:
                given = json.loads(argument)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"--partition is not valid JSON: {error}", _FORMS) from None
        else:
            name, equals, value = argument.partition("=")
            if not name or not equals:
                raise UsageError(f"--partition {argument!r} names no dimension", _FORMS)
            given = {name: value}
        for name, values in given.items():
            selection.setdefault(name, []).extend(map(str, values if isinstance(values, list) else [values]))
    return selection


def select(keys: Keys, selection: Selection, matched: set[tuple[str, str]]) -> list[int]:
    """Return the positions of the selected keys. Each key or range that matched is added to `matched`."""
    chosen: list[int] | range = range(len(keys))
    for place, dimension in enumerate(keys.dimensions):
        if dimension in selection:
            by_text = {text_of(value): value for value in keys.axes[dimension]}
            wanted: set[Any] = set()
            for piece, found in matches(by_text, map(text_of, selection[dimension])):
                wanted.update(found)
                matched.add((dimension, piece))
            values = keys.values if len(keys.dimensions) == 1 else [value[place] for value in keys.values]
            chosen = [index for index in chosen if values[index] in wanted]
    return list(chosen)


def unmatched(selection: Selection, matched: set[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return the (dimension, text) of each key or range that matched no key in any node."""
    whole = [(name, text_of(text)) for name, texts in selection.items() for text in texts]
    pieces = [
        (name, piece) for name, text in whole if (name, text) not in matched for piece in text.split(",")
    ]
    return [each for each in pieces if each not in matched]


def matches(by_text: dict[str, Any], texts: Iterable[str]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each key or range in these texts that matches any of a dimension's keys, with those keys."""
    for text in texts:
        for piece in [text] if text in by_text else text.split(","):
            if found := matching(by_text, piece):
                yield piece, found


def matching(by_text: dict[str, Any], piece: str) -> list[Any]:
    if piece in by_text:
        return [by_text[piece]]
    low, dots, high = piece.partition("..")
    if not dots:
        return []
    within = _range(low, high)
    return [value for text, value in by_text.items() if within(value, text)]


def _range(low: str, high: str) -> Callable[[object, str], bool]:
    """Return a test for `low..high`. Numbers compare as numbers, times as times, and other keys as text."""
    from decimal import Decimal  # exact for long ids, which a float is not

    def within(value: object, text: str) -> bool:
        try:
            return Decimal(low or "-inf") <= Decimal(text) <= Decimal(high or "inf")
        except ArithmeticError:
            if isinstance(value, int | float):
                return False
        if not (text[:4].isdigit() and text[4:5] in ("", "-")):
            return low <= text and (not high or text <= high)
        # Times compare to the coarser precision, so a range of days takes in their hours and their month.
        return low[: len(text)] <= text and text[: len(high)] <= high

    return within
