"""`--partition`: which keys of each dimension a command is about."""

import json
from typing import Any

from barca.errors import UsageError
from barca.planner.keys import Keys, text_of

Selection = dict[str, list[str]]
"""For each dimension, the texts given: a key, a `low..high` range, or several with commas between."""
_FORMS = 'Write --partition name=a,b or name=low..high, or a JSON object such as \'{"name": ["a"]}\'.'


def parse_selection(arguments: tuple[str, ...]) -> Selection:
    selection: Selection = {}
    for argument in arguments:
        if argument.lstrip().startswith("{"):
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
    """The positions of the selected keys. Each (dimension, text) that found a key is added to `matched`."""
    chosen: list[int] | range = range(len(keys))
    for place, dimension in enumerate(keys.dimensions):
        if dimension in selection:
            by_text = {text_of(value): value for value in keys.axes[dimension]}
            wanted: set[Any] = set()
            for text in selection[dimension]:
                pieces = [
                    _matching(by_text, piece) for piece in ([text] if text in by_text else text.split(","))
                ]
                wanted.update(*pieces)
                if all(pieces):
                    matched.add((dimension, text))
            values = keys.values if len(keys.dimensions) == 1 else [value[place] for value in keys.values]
            chosen = [index for index in chosen if values[index] in wanted]
    return list(chosen)


def _matching(by_text: dict[str, Any], piece: str) -> list[Any]:
    if piece in by_text:
        return [by_text[piece]]
    low, dots, high = piece.partition("..")
    return [value for text, value in by_text.items() if dots and _within(value, text, low, high)]


def _within(value: object, text: str, low: str, high: str) -> bool:
    try:
        return float(low or "-inf") <= float(text) <= float(high or "inf")
    except ValueError:
        if isinstance(value, int | float):
            return False
    if not text[:4].isdigit():
        return low <= text and (not high or text <= high)
    # Times compare to the coarser precision, so a range of days takes in their hours and their month.
    return low[: len(text)] <= text and text[: len(high)] <= high
