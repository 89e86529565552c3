"""Store a value as JSON, but only where decoding gives it back exactly.

That means None, bool, int, finite float, str, list and dict with str keys, no subclass of them,
and no list or dict reached twice: JSON would turn one shared object into two.
"""

import re
from collections.abc import Collection
from itertools import chain
from math import isfinite
from typing import Any

import msgspec

from barca.store.values.libraries import class_name

SCALARS = frozenset({str, int, float, bool, type(None)})
_ALWAYS_EXACT = SCALARS - {float}
_KINDS = SCALARS | {list, dict}
_STR = frozenset({str})
# Well inside the recursion limit of any parser, however deep its caller's stack is.
_MAX_DEPTH = 100
_DIGITS = re.compile(rb"\d{40}")

_encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode


def encode(value: Any) -> bytes | str:
    """Return the value as JSON bytes, or a str that names what JSON would alter."""
    if not _is_small_and_flat(value) and (inexact := _find_inexact(value)):
        return inexact
    try:
        data = _encode(value)
        # The decoder refuses integers of over 4,300 characters. Only a document whose every
        # hundredth byte is a digit for that long can hold one.
        if len(data) > 4000 and _DIGITS.search(data[::100]):
            decode(data)
    except UnicodeEncodeError:
        return "a string that is not valid Unicode"
    except (ValueError, msgspec.DecodeError):
        return "an integer of thousands of digits"
    return data


def all_finite(items: Collection[Any], kinds: set[type]) -> bool:
    """Return whether no float among `items`, whose types are `kinds`, is NaN or infinite."""
    return float not in kinds or all(map(isfinite, _only(float, items, kinds)))


def _is_small_and_flat(value: Any) -> bool:
    """Recognise the commonest results with a plain loop, which is faster than `_find_inexact`."""
    kind = type(value)
    if kind is not dict or len(value) > 32:
        return kind in _ALWAYS_EXACT
    for key, item in value.items():
        kind = type(item)
        if type(key) is not str or not (kind in _ALWAYS_EXACT or (kind is float and isfinite(item))):
            return False
    return True


def _find_inexact(value: Any) -> str | None:
    """Name what JSON would alter, if anything. Each level of nesting is checked at once, for speed."""
    level: Collection[Any] = (value,)
    seen: set[int] = set()
    for _ in range(_MAX_DEPTH):
        kinds = set(map(type, level))
        if not kinds <= _KINDS:
            return f"a {min(map(class_name, kinds - _KINDS)).removeprefix('builtins.')}"
        if not all_finite(level, kinds):
            return "a float that is NaN or infinite"
        if kinds <= SCALARS:
            return None
        lists, dicts = _only(list, level, kinds), _only(dict, level, kinds)
        expected = len(seen) + len(lists) + len(dicts)
        seen.update(map(id, lists), map(id, dicts))
        if len(seen) != expected:
            return "the same list or dict in two places"
        if not _STR.issuperset(map(type, chain.from_iterable(dicts))):
            return "a dict key that is not a str"
        if len(dicts) == 1 and not lists:
            level = next(iter(dicts)).values()
        else:
            level = list(chain.from_iterable(chain(lists, map(dict.values, dicts))))
    return f"more than {_MAX_DEPTH} levels of nesting"


def _only(kind: type, items: Collection[Any], kinds: set[type]) -> Collection[Any]:
    if kind not in kinds:
        return ()
    return items if len(kinds) == 1 else [item for item in items if type(item) is kind]
