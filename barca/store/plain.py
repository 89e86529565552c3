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
}
_FACTORIES = ("int", "float", "str", "list", "dict")  # of a defaultdict


class NotPlain(Exception):
    """The pickle holds an object of this class."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, ()) or (module == "builtins" and name in _FACTORIES):
            return super().find_class(module, name)
        raise NotPlain(f"{module}.{name}")


def loads_plain(data: bytes) -> Any:
    return _PlainUnpickler(io.BytesIO(data)).load()
