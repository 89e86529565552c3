"""Parse `--partition`, and select the partition keys that it names."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import product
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
            given = _from_json(argument)
        else:
            name, equals, value = argument.partition("=")
            if not name or not equals:
                raise UsageError(f"--partition {argument!r} names no dimension", _FORMS)
            given = {name: value}
        for name, values in given.items():
            selection.setdefault(name, []).extend(map(str, values if isinstance(values, list) else [values]))
    return selection


def parse_key_set(arguments: list[str | dict[str, Any]]) -> tuple[Selection, list[Selection]]:
    """Parse the `--partition` of a run, which may also be a list of objects, or one in JSON.

    Return the selection that spans all its keys, and for such a list the selection of each object.
    """
    given = arguments
    if len(arguments) == 1 and isinstance(text := arguments[0], str) and text.lstrip().startswith("["):
        given = _from_json(text)
        if not (given and all(isinstance(each, dict) for each in given)):
            raise UsageError("--partition is a JSON array, but not one of objects", _FORMS)
    if len(given) < 2 or not all(isinstance(each, dict) for each in given):
        return parse_selection(given), []
    if len(set(map(frozenset, given))) > 1:
        raise UsageError(
            "the objects in --partition name different dimensions", "Name the same ones in each."
        )
    spanned = {name: list(dict.fromkeys(texts)) for name, texts in parse_selection(given).items()}
    return spanned, [parse_selection([each]) for each in given]


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--partition is not valid JSON: {error}", _FORMS) from None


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


def select_any(keys: Keys, rows: list[int], selections: list[Selection]) -> list[int]:
    """Keep the `rows` whose key is in any of these selections, which all name the same dimensions."""
    places = {name: place for place, name in enumerate(keys.dimensions) if name in selections[0]}
    by_text = {name: {text_of(value): value for value in keys.axes[name]} for name in places}

    def values(name: str, selection: Selection) -> list[Any]:
        return [
            value for _, found in matches(by_text[name], map(text_of, selection[name])) for value in found
        ]

    wanted = {key for each in selections for key in product(*(values(name, each) for name in places))}
    return [row for row in rows if tuple(map(keys.parts(row).__getitem__, places.values())) in wanted]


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
