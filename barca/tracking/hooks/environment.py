"""Reads of `os.environ` and `os.environb`, which every other Python way to a variable goes through.

A copy of the environment lists the names and then looks each one up. Those lookups are told from deliberate
ones by identity: a listing hands out new string objects, which no other code has.
"""

import os
import threading
from collections.abc import Iterator
from typing import Any

from barca.tracking.hooks import report
from barca.tracking.hooks.patching import Hook


class _Listing(threading.local):
    def __init__(self) -> None:
        self.names: dict[object, object] = {}


_listing = _Listing()
_Environ: Any = type(os.environ)
_names = _Environ.__iter__


def mark_listed_names() -> None:
    def __iter__(self: object) -> Iterator[Any]:
        for name in _names(self):
            # Python shares one-letter strings and `environb`'s keys; a join always makes a new object.
            fresh = name[:0].join((name, name[:0]))
            _listing.names[fresh] = fresh
            yield fresh

    _Environ.__iter__ = __iter__


def _variable(environ: object, name: str | bytes) -> None:
    if isinstance(name, (str, bytes)) and _listing.names.get(name) is not name:
        report.tell("variable", os.fsdecode(name))


def _everything(environ: object) -> None:
    report.tell("environment")


HOOKS = [
    Hook("os", "_Environ.__getitem__", _variable),
    Hook("os", "_Environ.__iter__ _Environ.__repr__", _everything),
]
