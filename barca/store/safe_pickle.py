"""Unpickling plain data: containers, numbers, text and dates. It can neither import nor run anything."""

import io
import pickle
import struct
from typing import Any

_ALLOWED = {
    "builtins": ("complex", "range", "set", "frozenset", "bytearray"),
    "collections": ("OrderedDict", "Counter", "defaultdict"),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "uuid": ("UUID", "SafeUUID"),
    "zoneinfo": ("ZoneInfo",),
}
_FACTORIES = ("int", "float", "str", "list", "dict")  # of a defaultdict
_NUMPY_FORMATS = dict(zip("b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split(), "?bhiqBHIQefd", strict=True))


class NotPlain(Exception):
    """A pickle holds more than plain data. The message says what."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, ()) or (module == "builtins" and name in _FACTORIES):
            return super().find_class(module, name)
        if (module, name) == ("builtins", "getattr"):
            return _zone_maker
        raise NotPlain(f"value from {module.partition('.')[0]} ({name.strip('_')})")


def _zone_maker(owner: Any, name: str) -> Any:
    """Allow only `getattr(ZoneInfo, "_unpickle")`, which is how a time zone is pickled."""
    if not (isinstance(owner, type) and (owner.__name__, name) == ("ZoneInfo", "_unpickle")):
        raise NotPlain("method")
    return getattr(owner, name)


def loads_plain(data: bytes) -> Any:
    return _PlainUnpickler(io.BytesIO(data)).load()


class _Placeholder:
    """Stands in for an object of any class, and ignores whatever a pickle does to build it."""

    text = ""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None: ...

    def extend(self, items: object) -> None: ...


def _numpy_number(dtype: Any, data: bytes) -> object:
    """Rebuild what `numpy.float64` or its like pickled, given the placeholder of its type."""
    if code := _NUMPY_FORMATS.get(dtype.arguments[0]):
        return struct.unpack(dtype.state[1].replace("|", "") + code, data)[0]  # after the byte order
    return "<numpy>"


class _OutlineUnpickler(_PlainUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if (package, name) == ("numpy", "scalar"):
            return _numpy_number
        try:
            return super().find_class(module, name)
        except NotPlain:
            return type(name, (_Placeholder,), {"text": f"<{package}>"})

    def persistent_load(self, reference: Any) -> str:
        return str(reference[0]).partition("/")[2] or "."  # a path in a result of files


def loads_outline(data: bytes) -> Any:
    """Load a pickle for a query or a chart.

    numpy's numbers become Python's. In a dict, such as one of metrics, other objects become their package's
    name.
    """

    def plain(value: Any, in_a_dict: bool) -> Any:
        if isinstance(value, _Placeholder) or (isinstance(value, type) and issubclass(value, _Placeholder)):
            if not in_a_dict:
                raise NotPlain(f"value from {value.text[1:-1]}")
            return value.text
        if isinstance(value, dict):
            return {plain(key, False): plain(each, True) for key, each in value.items()}
        is_sequence = type(value) in (list, tuple, set, frozenset)
        return type(value)(plain(each, in_a_dict) for each in value) if is_sequence else value

    try:
        return plain(_OutlineUnpickler(io.BytesIO(data)).load(), False)
    except (pickle.UnpicklingError, TypeError, AttributeError, RecursionError) as error:
        raise NotPlain(f"value that cannot be read without its code ({error})") from None
