"""Record the nodes that the project's modules make while they are imported.

This is on only in a project with generated nodes. A node belongs to the module whose top-level code is
running, wherever its factory is. The records are kept in that module, since a worker may hold several
imports of it.
"""

import dis
import linecache
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from itertools import count
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from barca import decorators
from barca.errors import UsageError
from barca.planner.analysis.nested import Closure
from barca.planner.analysis.reach import Code
from barca.planner.snapshot import Snapshot
from barca.store.sql.models import find_models
from barca.store.values import ValueFault
from barca.tracking import hooks
from barca.tracking.closures import closure_of, free_variables, masks_for

VARIABLE = "__barca_nodes__"
_DEFINITION = re.compile(r"(?:async +)?(?:def|class) +(\w+)|\Z")


class Entry:
    """One application of a decorator."""

    def __init__(
        self,
        kind: str,
        function: Any,
        arguments: tuple[Any, ...],
        options: Mapping[str, Any],
        frame: FrameType,
    ) -> None:
        """`frame` is that of the module's top-level code."""
        self.kind, self.function, self.arguments, self.options = kind, function, arguments, options
        self.module, self.path = frame.f_globals["__name__"], frame.f_code.co_filename
        self.line = frame.f_lineno
        self.written_as = ""  # the name of the top-level function, if it has the decorator above it
        self.variables = variables_of(function)  # as they were when it was decorated

    @property
    def name(self) -> str:
        """The name by which the planner and a worker know the function."""
        return self.written_as or str(self.options.get("name") or getattr(self.function, "__name__", ""))


class Registry:
    """The entries of one import of a module."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.nodes: dict[str, Entry] = {}
        self._closures: dict[Entry, Closure] | None = None

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        if entry.kind != "sink":
            self.nodes[entry.name] = entry

    def closures(self, snapshot: Snapshot) -> dict[Entry, Closure]:
        """Hash the values of all the generated nodes at once, before any of them runs and changes one."""
        if self._closures is None:
            with hooks.paused():
                masks = masks_for(snapshot.root, os.environ)
                self._closures = {
                    each: closure_of(each.function, each.name, snapshot, masks)
                    for each in self.nodes.values()
                    if not each.written_as
                }
        return self._closures


def start(snapshot: Snapshot) -> None:
    """If the project has generated nodes, record every node that is declared from now on."""
    decorators.listener = _record if snapshot.records_nodes else None


def of(module: ModuleType) -> Registry:
    registry: Registry = vars(module).get(VARIABLE) or Registry()
    return registry


def function_of(
    module_name: str, name: str, code: Code, snapshot: Snapshot
) -> tuple[Callable[..., Any], bool]:
    """Import a node's function, and tell whether it holds the values that the plan hashed."""
    module = import_module(module_name)
    if not code.closure:
        return getattr(module, name), True
    registry = of(module)
    if not (entry := registry.nodes.get(name)):
        raise ValueFault(
            f"importing {module.__name__} no longer makes the node '{name}'. Run the command again. "
            "If that fails too, delete .barca/declared/."
        )
    return entry.function, registry.closures(snapshot)[entry].digest == code.closure


def variables_of(function: Any) -> dict[str, Any]:
    """Return the free and the global variables that a function names, with their present values."""
    if type(function) is not FunctionType:
        return {}
    namespace = function.__globals__
    names = _global_names(function.__code__) & namespace.keys()
    return {name: namespace[name] for name in sorted(names)} | free_variables(function)


@cache
def _global_names(code: CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*[_global_names(each) for each in code.co_consts if type(each) is CodeType])


def _record(kind: str, function: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
    caller: FrameType | None = sys._getframe(1)
    while caller and caller.f_globals is vars(decorators):
        caller = caller.f_back
    frame = caller
    while frame and not (frame.f_code.co_name == "<module>" and frame.f_code.co_filename[:1] == "/"):
        frame = frame.f_back
    if not frame or "__name__" not in frame.f_globals:
        return
    if VARIABLE not in frame.f_globals:
        frame.f_globals[VARIABLE] = Registry()
    registry = frame.f_globals[VARIABLE]
    if kind == "sql_assets":
        if not (models := find_models(os.fspath(function))):
            place = f"{os.path.relpath(frame.f_code.co_filename)}:{frame.f_lineno}"
            raise UsageError(f"{place}: no file matches {function}", "Start the pattern at the project root.")
        for model in models:
            registry.add(Entry("asset", model, (), {**options, "name": model.__name__}, frame))
        return
    entry = Entry(kind, function, arguments, options, frame)
    with hooks.paused():
        lines = (linecache.getline(entry.path, line) for line in count(entry.line))
        if frame is caller and next(lines).startswith("@"):
            entry.written_as = next(filter(None, map(_DEFINITION.match, lines)))[1] or ""
    registry.add(entry)
