"""Finding which module-level objects a step may read or write, by following its calls.

Comparing a large constant after every step would cost more than most steps do, and a memoised load must be
told apart from a step's leftover. Both require knowing what the code writes, and where. So each function's
source is interpreted once, with access paths in place of values. A library method is assumed to change only
what its name suggests, and `snapshots` also compares small objects that are only read.
"""

import dis
import functools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date
from logging import Logger
from pathlib import PurePath
from re import Pattern
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from barca.isolation import paths
from barca.isolation.accesses import READ, Access, Argument, Found
from barca.isolation.interpreter import Interpreter
from barca.isolation.memos import Memo
from barca.isolation.paths import ANY, MISSING, NOWHERE, RESULT, Path, Paths, to
from barca.isolation.source import Sources
from barca.tracking.importing import is_users

_MOST_CONTEXTS = 32
"""For how many different sets of arguments one function is interpreted, in one step."""
_EXTRA_FRAMES = 3000
"""Interpreting a call takes some twenty frames."""
_STORES = bytes(dis.opmap[f"{verb}_{what}"] for verb in ("STORE", "DELETE") for what in ("GLOBAL", "ATTR"))
_REFLECTION = frozenset("globals setattr delattr vars __dict__".split())
_CONSTANTS = (str, bytes, int, float, type(None), range, date, PurePath, Pattern, Logger, BuiltinFunctionType)


class Analysis:
    """Analyses functions and caches the results, which an import may outdate: see `mentions`."""

    def __init__(self, sources: Sources, project_modules: Iterable[str]) -> None:
        self.sources, self._names = sources, _REFLECTION.union(project_modules)
        self._found: dict[tuple[FunctionType, tuple[Argument, ...]], Found] = {}
        self._contexts = Counter[FunctionType]()
        self._is_stateless: dict[FunctionType, bool] = {}
        self._words: set[str] = set()  # the names and strings in the interpreted code

    def mentions(self, module: str) -> bool:
        """Whether analysed code may import this module. If not, only its side effects can change a result."""
        return module.rpartition(".")[2] in self._words

    def of_step(self, function: Any) -> Found | None:
        """Return what a step may read and write, or None if it plainly uses only constants."""
        if self._is_constant(function):
            return None
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _EXTRA_FRAMES)
        try:
            return self._follow_step(function)
        finally:
            sys.setrecursionlimit(limit)

    def _follow_step(self, function: Any) -> Found:
        found = Found()
        self._contexts.clear()
        self.call(found, function, (Argument("*", NOWHERE, True),))
        followed: set[tuple[type, Path, str]] = set()
        # Python calls special methods unseen, and an unknown object may be of any class that was met.
        while waiting := {
            (cls, path, name)
            for kind, path in found.objects
            for cls in filter(paths.is_project_class, kind.__mro__)
            for name, value in vars(cls).items()
            if type(value) is FunctionType and name != "__init__"
            if name in found.methods or name.startswith("__")
        }.difference(followed):
            followed |= waiting
            for cls, path, name in waiting:
                self.call(found, vars(cls)[name], (Argument(None, frozenset([path])),))
        return found

    def call(self, found: Found, callee: Any, arguments: tuple[Argument, ...]) -> Paths:
        """Add the accesses of a call to `found`, and return the paths of what the call may return."""
        kind = type(callee)
        if kind is FunctionType and is_users(callee.__code__.co_filename):
            if (callee, arguments) not in self._found and self._contexts[callee] >= _MOST_CONTEXTS:
                arguments = (Argument("*", NOWHERE, True),)
            if (callee, arguments) not in self._found:
                self._contexts[callee] += 1
                self._words.update(_words(callee.__code__))
                self._found[callee, arguments] = Found()  # for a recursive call
                self._found[callee, arguments] = Interpreter(self, callee).run(arguments)
            found.add(self._found[callee, arguments])
            return self._found[callee, arguments].result
        if kind is MethodType:
            return self.call(found, callee.__func__, (Argument(None, to(callee.__self__)), *arguments))
        if kind is functools.partial:
            given = [Argument(None, to(each)) for each in callee.args]
            given += [Argument(name, to(each)) for name, each in callee.keywords.items()]
            return self.call(found, callee.func, (*given, *arguments))
        if issubclass(kind, type):
            if not paths.is_project_class(callee):
                return NOWHERE
            made = to(callee, (RESULT, ANY))
            found.objects.update((callee, path) for path in made)
            new = paths.attribute(callee, "__new__")  # which may return a single, shared instance
            new = new.__func__ if type(new) is staticmethod else new
            made |= self.call(found, new, (Argument(None, to(callee)), *arguments))
            self.call(found, paths.attribute(callee, "__init__"), (Argument(None, made), *arguments))
            return made
        if paths.is_project_class(kind):
            return self.call(
                found, paths.attribute(kind, "__call__"), (Argument(None, to(callee)), *arguments)
            )
        if not callable(callee) or (inner := paths.attribute(callee, "__wrapped__")) is MISSING:
            return NOWHERE
        if paths.attribute(callee, "cache_clear") is MISSING:
            return self.call(found, inner, arguments)
        result = self.memoised(found, inner, arguments, Access(RESULT, Path(paths.Root(callee))))
        values = to(callee, (RESULT, ANY))
        found.accesses.update(Access(READ, path) for path in values)
        return result | values

    def memoised(
        self, found: Found, function: Any, arguments: tuple[Argument, ...], *stores: Access
    ) -> Paths:
        """Analyse a call to a cached function. `stores` are the writes that put its result into the cache."""
        inner, original = Found(), function
        while (further := paths.attribute(original, "__wrapped__")) is not MISSING:
            original = further
        code = original.__code__ if type(original) is FunctionType else None
        if code and is_users(code.co_filename) and (tree := self.sources.definition(code)):
            memo = Memo(code.co_filename, code.co_firstlineno, tree.end_lineno or tree.lineno)
        else:
            memo = Memo(str(getattr(original, "__qualname__", "")), 0, 0)
        # Its arguments are the cache's key, so what it keeps is right for whoever gives the same.
        result = self.call(inner, function, tuple(each._replace(varies=False) for each in arguments))
        inner.accesses.update(stores)
        found.add(inner, frozenset([memo]))
        return result

    def _is_constant(self, value: Any) -> bool:
        kind = type(value)
        if kind is FunctionType and is_users(value.__code__.co_filename):
            if value not in self._is_stateless:
                self._is_stateless[value] = False  # for a recursive call
                self._is_stateless[value] = (
                    not (value.__closure__ or value.__kwdefaults__ or vars(value))
                    and all(map(self._is_constant, value.__defaults__ or ()))
                    and self._uses_only_constants(value.__code__, value.__globals__)
                )
            return self._is_stateless[value]
        if issubclass(kind, ModuleType):
            return not _is_namespace(value)
        if issubclass(kind, type):
            return not paths.is_project_class(value)
        return issubclass(kind, _CONSTANTS) or (kind is FunctionType and "__wrapped__" not in vars(value))

    def _uses_only_constants(self, code: CodeType, names: dict[str, Any]) -> bool:
        operations = code.co_code[::2]
        return (
            len(operations.translate(None, _STORES)) == len(operations)
            and self._names.isdisjoint(code.co_names)
            and all(self._is_constant(names[name]) for name in code.co_names if name in names)
            and all(self._uses_only_constants(c, names) for c in code.co_consts if type(c) is CodeType)
        )


def _words(code: CodeType) -> Iterator[str]:
    for each in (*code.co_names, *code.co_consts):
        if type(each) is CodeType:
            yield from _words(each)
        elif type(each) is str:
            yield from each.split(".")


def _is_namespace(module: ModuleType) -> bool:
    """Whether it is one of the project's modules, or a folder with no `__init__.py`, which may hold some."""
    return paths.is_project_module(module) or (
        "__path__" in vars(module) and not vars(module).get("__file__")
    )
