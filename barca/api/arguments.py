"""The caller's arguments as plain data, which is all that can be sent."""

from __future__ import annotations

import os
import sys

from barca.errors import UsageError, suggest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_SENT_AS_THEY_ARE = (type(None), bool, int, float, str)


def check_keywords(function: str, given: Iterable[str], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(
                f"barca.{function}() got an unexpected keyword argument '{name}'.{suggest(name, list(known))}"
            )


def plain(value: Any) -> Any:
    """A function becomes the only kind of tuple: its file and its name."""
    if type(value) in _SENT_AS_THEY_ARE:
        return value
    if isinstance(value, str):  # a subclass, such as an enum or numpy's
        return str.__str__(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value) + "/" * os.path.isdir(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if hasattr(value, "keys"):
        return {str(name): plain(value[name]) for name in value}
    if hasattr(value, "__iter__"):
        return [plain(each) for each in value]
    if callable(value):
        return _place_of(value)
    if hasattr(value, "total_seconds"):
        return value.total_seconds()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _place_of(function: Any) -> tuple[str, str]:
    """Barca runs what is in the file, so the function only says where to look."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    name, code = getattr(function, "__qualname__", ""), getattr(function, "__code__", None)
    path = code.co_filename if code else ""
    if code and (not os.path.isfile(path) or _is_a_cell(function)):
        raise UsageError(
            f"`{name}` is defined in a notebook cell or at a prompt, where no worker can import it",
            "Move it to a .py file, such as pipeline.py (in Jupyter, `%%writefile pipeline.py`), and import "
            "it from there.",
        )
    if not (code and name.isidentifier()):
        raise UsageError(
            f"{name or repr(function)} is not a function at the top level of a file, so it is no node",
            'Define it there. If a decorator without functools.wraps hides it, give its name: "total".',
        )
    return os.path.abspath(path), name


def _is_a_cell(function: Any) -> bool:
    """Jupyter's debugger saves cells to files of its own."""
    folder = os.path.basename(os.path.dirname(function.__code__.co_filename))
    return "ipykernel" in sys.modules and folder.startswith("ipykernel_")
