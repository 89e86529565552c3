"""Hash the values that a generated node's function closed over, and find the project's code among them.

The digests are the same in every process and on every machine, so the project's root and the values of
credentials are left out of strings.
"""

import enum
import functools
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from barca.planner import variables
from barca.planner.analysis.nested import Closure, Part
from barca.planner.hashing import digest
from barca.planner.snapshot import Snapshot
from barca.store.sql.models import SqlModel
from barca.store.values.digests import Encoder
from barca.tracking.importing import is_users

_IN_MEMORY = {"numpy": ("",), "pandas": ("",), "polars": ("DataFrame", "Series"), "pyarrow": ("Table",)}
"""The libraries whose values are hashed, and the starts of those classes' names. Others may read files."""
_SHORTEST_SECRET = 6


def masks_for(root: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the texts that must not enter a hash, each with its replacement."""
    masks = {
        value: "\0" + (name if variables.is_credential(name) else variables.fingerprint(name, value))
        for name, value in sorted(environ.items())
        if len(value) >= _SHORTEST_SECRET and name != "PWD" and variables.is_secret(name, value)
    }
    return masks | ({root: "\0root"} if root != os.sep else {})


def closure_of(function: Any, name: str, snapshot: Snapshot, masks: dict[str, str]) -> Closure:
    """Describe the function of the node called `name`, which may be any callable."""
    if isinstance(function, SqlModel):
        return Closure({"its query": digest(function.query)}, (), frozenset(["duckdb"]), True, False)
    encoder = _ClosureEncoder(snapshot, masks)
    if type(function) is FunctionType and encoder.is_planned(function):
        held = encoder.enter(function)
    else:
        held = {"its function": function}
    values = {f"the value of {each}": digest(encoder.encode(value)) for each, value in held.items()}
    if not encoder.is_complete:  # the values alone may not tell it from the other nodes of its factory
        values["the node's name"] = digest(name)
    return Closure(
        values, tuple(encoder.parts), frozenset(encoder.libraries), encoder.is_complete, encoder.may_memoize
    )


def free_variables(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


class _ClosureEncoder(Encoder):
    def __init__(self, snapshot: Snapshot, masks: dict[str, str]) -> None:
        super().__init__()
        self._files, self._masks = snapshot.files, masks
        self.parts: dict[Part, None] = {}
        self.libraries: set[str] = set()
        self.is_complete, self.may_memoize = True, False

    def is_planned(self, function: FunctionType) -> bool:
        return function.__code__.co_filename in self._files

    def enter(self, function: FunctionType) -> dict[str, Any]:
        """Note a function of the project, and return the values that it holds, by name."""
        code = function.__code__
        self.parts[Part(code.co_filename, code.co_firstlineno, code.co_name, code.co_freevars)] = None
        positional = reversed(code.co_varnames[: code.co_argcount])
        held = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        held |= (function.__kwdefaults__ or {}) | free_variables(function) | vars(function)
        self.may_memoize |= any(type(each) in (dict, set) and not each for each in held.values())
        if function.__doc__ not in (None, *code.co_consts[:1]) and not hasattr(function, "__wrapped__"):
            held["its assigned docstring"] = function.__doc__
        if code.co_name == "<lambda>":  # which of the lambdas on its line it is
            held["its lambda"] = code
        return held

    def encode(self, value: Any) -> str:
        if type(value) is str:
            for text, mask in self._masks.items():
                value = value.replace(text, mask)
        try:
            return super().encode(value)
        except Exception:  # a value's own `__reduce__` may raise anything
            return self._unknown()

    def _compound(self, value: Any, kind: type) -> str:
        if kind in (dict, list, tuple, set, frozenset):
            return super()._compound(value, kind)
        if kind is FunctionType and self.is_planned(value):
            return f"{value.__name__}{self.encode(self.enter(value))}"
        if kind is CodeType:
            return self.encode((value.co_code, value.co_names, value.co_freevars, value.co_consts))
        if kind is MethodType:
            return f"method{self.encode((value.__func__, value.__self__))}"
        if kind is functools.partial:
            return f"partial{self.encode((value.func, value.args, value.keywords))}"
        if isinstance(value, PurePath):
            return f"path({self.encode(str(value))})"
        if isinstance(value, ModuleType):
            return self._defined_in(value.__name__, "")
        if isinstance(value, type) or kind is FunctionType:
            is_named = "<" not in value.__qualname__ and getattr(value, "__closure__", None) is None
            return self._name(value) if is_named else self._unknown()
        package = kind.__module__.partition(".")[0]
        if (
            package in (*sys.stdlib_module_names, "barca")
            or kind.__name__.startswith(_IN_MEMORY.get(package, ()))
            or self._path_of(kind.__module__) in self._files
            or isinstance(value, enum.Enum)
        ):
            self.may_memoize |= hasattr(kind, "cache_clear")
            if hasattr(kind, "cache_clear"):
                return f"cached({self.encode(value.__wrapped__)})"
            self.libraries.update([package] if package in _IN_MEMORY else ())
            if isinstance(module := getattr(value, "__module__", None), str) and callable(value):
                self._defined_in(module, kind.__qualname__.partition(".")[0])  # as for a native function
            return super()._compound(value, kind)
        return self._unknown()

    def _name(self, definition: Any) -> str:
        if "<" in definition.__qualname__:
            return self._unknown()
        top = definition.__qualname__.partition(".")[0]
        return f"{self._defined_in(definition.__module__, top)}.{definition.__qualname__}"

    def _defined_in(self, module: str, name: str) -> str:
        path = self._path_of(module)
        is_package = hasattr(sys.modules.get(module), "__path__")
        if path in self._files and (name or not is_package):
            self.parts[Part(path, name=name)] = None
        elif is_users(path) or (is_package and not path):
            return self._unknown()
        else:
            self.libraries.add(module.partition(".")[0])
        return f"<{module}>"

    def _path_of(self, module: str) -> str:
        return getattr(sys.modules.get(module), "__file__", None) or ""

    def _unknown(self) -> str:
        self.is_complete, self.may_memoize = False, True
        return "?"
