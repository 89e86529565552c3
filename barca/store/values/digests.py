"""Hash a value by its content, with the same result in every process.

Each value is encoded as text that can be parsed in only one way, so different values never collide.
Types and the order of a dict count; the order of a set, and whether equal parts are shared, do not.
An object is encoded as what pickle would rebuild it from. Changing the encoding invalidates cached results.
"""

import enum
import sys
import types
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec

from barca.store.values import documents, pickles
from barca.store.values.columns import content_of
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import class_name

_KNOWN_PACKAGES = sys.stdlib_module_names | {"numpy", "pandas", "polars", "pyarrow", "duckdb", "_duckdb"}
_SHORT = 64
# From this length on, a container of scalars is worth handing to the JSON encoder.
_BULK = 64
_HUGE = 10**_SHORT

_encode = msgspec.json.Encoder().encode


def canonical(value: object) -> tuple[bytes, bool]:
    """Return bytes that are equal for equal values, and whether a user's or unknown class is involved."""
    encoder = Encoder()
    return _version(value, encoder).encode(), encoder.foreign


def versions(values: list[Any]) -> list[str]:
    """Return each value's `canonical` bytes as text of at most 64 characters."""
    encoder = Encoder()
    kinds = set(map(type, values))
    if not kinds <= documents.SCALARS:
        return [_version(value, encoder) for value in values]
    try:
        # JSON prints integers as `repr` does, in half the time.
        texts = _encode(values)[1:-1].decode().split(",") if kinds == {int} else list(map(repr, values))
    except ValueError:  # An integer too long to print.
        return [_version(value, encoder) for value in values]
    if max(map(len, texts), default=0) <= _SHORT:
        return texts
    return [t if len(t) <= _SHORT else _version(v, encoder) for t, v in zip(texts, values, strict=True)]


def _version(value: object, encoder: "Encoder") -> str:
    try:
        text = encoder.encode(value)
    except RecursionError as error:
        raise ValueFault("this value is nested too deeply to compare. Return a flatter one.") from error
    return text if len(text) <= _SHORT else "#" + sha256(text.encode()).hexdigest()[: _SHORT - 1]


class Encoder:
    """Encodes values as text. `foreign` tells whether a user's or unknown class was among them."""

    def __init__(self) -> None:
        self.foreign = False
        self._depths: dict[int, int] = {}

    @cached_property
    def _reducers(self) -> dict[Any, Any]:
        return pickles.reducers()

    def encode(self, value: Any) -> str:
        kind = type(value)
        if kind in documents.SCALARS:
            # Python refuses to print huge integers in decimal.
            return f"huge({value:x})" if kind is int and abs(value) >= _HUGE else repr(value)
        if kind is bytes or kind is bytearray:
            return f"{kind.__name__}({sha256(value).hexdigest()})"
        depths = self._depths
        if id(value) in depths:
            return f"^{len(depths) - depths[id(value)]}"
        depths[id(value)] = len(depths)
        text = self._compound(value, kind)
        del depths[id(value)]
        return text

    def _compound(self, value: Any, kind: type) -> str:
        encode = self.encode
        if kind is dict:
            body = _bulk(value) or ",".join([f"{encode(k)}:{encode(v)}" for k, v in value.items()])
            return f"{{{body}}}"
        if kind is list or kind is tuple:
            body = _bulk(value) or ",".join(map(encode, value))
            return f"[{body}]" if kind is list else f"({body})"
        if kind is set or kind is frozenset:
            return f"{kind.__name__}({','.join(sorted(map(encode, value)))})"
        if isinstance(value, type):
            return self._name(value)
        if kind is types.FunctionType:
            if "<" in value.__qualname__:
                raise ValueFault(
                    f"{value!r} cannot be imported by name. Define it at the top level of a module."
                )
            return self._name(value)
        if (parts := content_of(value)) is not None:
            return f"data{encode(parts)}"
        return f"{self._name(kind)}{encode(_state(value, self._reducers))}"

    def _name(self, definition: Any) -> str:
        if definition.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
            self.foreign = True
        return f"<{class_name(definition)!r}>"


def _bulk(container: Any) -> str | None:
    """Return a digest of a long container of scalars, made without a Python loop, or None."""
    if len(container) < _BULK:
        return None
    is_dict = type(container) is dict
    items = container.values() if is_dict else container
    kinds = set(map(type, items))
    if not (kinds <= documents.SCALARS and documents.all_finite(items, kinds)):
        return None
    if is_dict and (key_kinds := set(map(type, container))) != {str}:
        if key_kinds != {int}:
            return None
        container = [list(container), list(items)]
    try:
        return "#" + sha256(_encode(container)).hexdigest()
    except ValueError:  # Lone surrogates and huge integers.
        return None


def _state(value: Any, reducers: dict[Any, Any]) -> tuple[Any, ...]:
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, set | frozenset):
        return set(value), value.__getstate__()
    try:
        reducer = reducers.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception as error:  # A value's own __reduce__ may raise anything.
        raise ValueFault(
            f"a {class_name(type(value))} cannot be compared: {error}. Return plain data instead."
        ) from error
    if isinstance(reduced, str):
        return getattr(value, "__module__", None), reduced
    make, arguments, state, items, entries = (*reduced, None, None, None)[:5]
    return make, arguments, state, list(items or ()), dict(entries or ())
