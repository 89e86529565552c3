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


class _NumpyType:
    """Stands in for the `numpy.dtype` of a number, so that numpy need not be imported."""

    def __init__(self, name: str, *_: object) -> None:
        if name not in _NUMPY_FORMATS:
            raise NotPlain(f"value from numpy ({name})")
        self.format = _NUMPY_FORMATS[name]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.format = state[1].replace("|", "") + self.format  # the byte order


class _NumberUnpickler(_PlainUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("dtype", "scalar"):
            return _NumpyType if name == "dtype" else lambda kind, data: struct.unpack(kind.format, data)[0]
        return super().find_class(module, name)


def loads_plain(data: bytes, numpy_numbers: bool = False) -> Any:
    """With `numpy_numbers`, such as the result of `mean()`, those become Python's own."""
    return (_NumberUnpickler if numpy_numbers else _PlainUnpickler)(io.BytesIO(data)).load()
