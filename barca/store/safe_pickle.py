"""Unpickling plain data: containers, numbers, text and dates. It can neither import nor run anything."""

import io
import pickle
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
