"""Evaluating a decorator's arguments without importing the file.

An expression may use literals, operators, comprehensions, f-strings, harmless built-ins, dates,
Barca's own helpers, and module-level constants that are bound once and never changed.
"""

import ast
import builtins
import datetime
import itertools
import math
import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import cache
from types import SimpleNamespace
from typing import Any

import barca
from barca import markers
from barca.periods import MAX_KEYS
from barca.planner.analysis.facts import PURE_BUILTINS, PURE_METHODS
from barca.planner.analysis.names import NODE_KINDS, Names
from barca.planner.analysis.reach import Reach
from barca.planner.analysis.source import Function, Ref, Statement, dotted
from barca.planner.analysis.syntax import assigned_value
from barca.planner.nodes import NodeRef

_FORBIDDEN = ast.Lambda | ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_DATE_FIELDS = ("year", "month", "day", "hour", "days")
_PATH_FIELDS = ("parent", "resolve", "joinpath", "with_suffix")


class Unresolved(Exception):
    """The value can only be found by running the user's code. The message says which part."""


class TooManyKeys(Exception):
    pass


def _bounded_range(*arguments: int) -> range:
    numbers = range(*arguments)
    if numbers[MAX_KEYS:]:
        raise TooManyKeys
    return numbers


def _bounded_product(*factors: Iterable[object], repeat: int = 1) -> Iterator[tuple[object, ...]]:
    lists = list(map(list, factors))
    _check_size(math.prod(map(len, lists)) ** repeat)
    return itertools.product(*lists, repeat=repeat)


def _check_size(size: int) -> bool:
    if size > MAX_KEYS:
        raise TooManyKeys
    return True


@cache
def _pure_path_class() -> type:
    """Return the stand-in for `pathlib.Path` in a constant, which can neither read nor write files."""
    from pathlib import PurePosixPath  # slow to import, and few projects need it

    class Path(PurePosixPath):
        def resolve(self) -> "Path":
            if not self.is_absolute():
                raise ValueError("a relative path resolves against the working directory")
            return Path(os.path.realpath(self))

    return Path


_EXTERNAL: dict[Ref, Any] = {
    ("os", "path"): SimpleNamespace(join=os.path.join),
    ("os", "path", "dirname"): os.path.dirname,
    **{("builtins", name): getattr(builtins, name) for name in (*PURE_BUILTINS, "map", "filter")},
    **{("barca", name): getattr(markers, name) for name in barca.__all__ if hasattr(markers, name)},
    **{("datetime", name): getattr(datetime, name) for name in ("date", "datetime", "timedelta")},
    ("builtins", "range"): _bounded_range,
    ("itertools", "product"): _bounded_product,
}


class Constants:
    def __init__(self, names: Names, reach: Callable[[], Reach]) -> None:
        self._names, self._reach = names, reach
        self._values: dict[Statement, Any] = {}
        self._open: set[Statement] = set()

    def evaluate(self, statement: Statement, expression: ast.expr) -> Any:
        """Evaluate an expression that is part of a top-level statement."""
        if isinstance(expression, ast.Constant):
            return expression.value
        scope: dict[str, Any] = {"__builtins__": {}}
        try:
            if ref := dotted(expression):
                return self._lookup(statement, ref)
            if isinstance(expression, ast.List) and all(type(e) is not ast.Starred for e in expression.elts):
                return [self.evaluate(statement, item) for item in expression.elts]
            if isinstance(expression, ast.Dict) and all(expression.keys):
                pairs = zip(filter(None, expression.keys), expression.values, strict=True)
                return {self.evaluate(statement, k): self.evaluate(statement, v) for k, v in pairs}
            variables = {
                n.id for n in ast.walk(expression) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store
            }
            body = self._inline(statement, expression, variables, scope)
            return eval(
                compile(ast.fix_missing_locations(ast.Expression(body)), "<decorator>", "eval"), scope
            )
        except (Unresolved, TooManyKeys):
            raise
        except Exception:  # importing the file reports it
            raise Unresolved from None

    def _inline(self, statement: Statement, node: Any, variables: set[str], scope: dict[str, Any]) -> Any:
        """Copy the tree, replacing each free name with a variable whose value is put in `scope`."""
        if isinstance(node, list):
            return [self._inline(statement, item, variables, scope) for item in node]
        if not isinstance(node, ast.AST) or isinstance(node, ast.Constant):
            return node
        if (ref := dotted(node)) and ref[0] not in variables:
            name = f"_{len(scope)}_"
            scope[name] = self._lookup(statement, ref)
            return ast.Name(name, ast.Load())
        if isinstance(node, _FORBIDDEN) or (isinstance(node, ast.Attribute) and not _is_harmless(node.attr)):
            raise Unresolved  # it has to be run
        fields = {
            name: self._inline(statement, value, variables, scope) for name, value in ast.iter_fields(node)
        }
        if isinstance(node, _COMPREHENSIONS) and len(node.generators) > 1:
            self._check_product(statement, node.generators, variables)
            name, counter = f"_{len(scope)}_", itertools.count(1)
            scope[name] = lambda: _check_size(next(counter))
            fields["generators"][-1].ifs.append(ast.Call(ast.Name(name, ast.Load()), [], []))
        return type(node)(**fields)

    def _check_product(
        self, statement: Statement, loops: list[ast.comprehension], variables: set[str]
    ) -> None:
        """Reject too many keys without running the loops, if those are independent and unfiltered."""
        names = {n.id for loop in loops for n in ast.walk(loop.iter) if isinstance(n, ast.Name)}
        if names.isdisjoint(variables) and not any(loop.ifs for loop in loops):
            values = [self.evaluate(statement, loop.iter) for loop in loops]
            _check_size(
                math.prod(len(value if isinstance(value, Sized) else list(value)) for value in values)
            )

    def _lookup(self, user: Statement, ref: Ref) -> Any:
        if ref == ("__file__",):
            return user.source.path
        if len(ref) > 1 and _is_harmless(ref[-1]) and not self._names.resolve(user.source, ref[:-1]).modules:
            return getattr(self._lookup(user, ref[:-1]), ref[-1])
        resolved = self._names.resolve(user.source, ref)
        if len(ref) == 1 and (latest := effective_binding(user, ref[0])):
            return self._value_of(latest)
        bindings = [statement for statement in resolved.statements if not statement.is_import]
        known = [_EXTERNAL[external] for external in resolved.external if external in _EXTERNAL]
        if not bindings:
            if ("pathlib", "Path") in resolved.external:
                return _pure_path_class()
            if known:
                return known[0]
            raise Unresolved
        binding = bindings[0]
        if len(set(bindings)) > 1 or (resolved.external and bindings[0].source is user.source):
            raise Unresolved  # it is assigned more than once
        if binding.source is user.source and binding.position >= user.position:
            raise Unresolved  # it is used before it is defined
        if len(ref) > 1 and not self._names.resolve(user.source, ref[:-1]).modules:
            raise Unresolved  # it is an attribute of an object
        return self._value_of(binding)

    def _value_of(self, binding: Statement) -> Any:
        tree = binding.tree
        if isinstance(tree, Function):
            if not any(kind in NODE_KINDS for kind in self._names.decorators(binding).values()):
                raise Unresolved  # it is a plain function, with no @asset, @task or @sensor
            return NodeRef(binding.source.path, self._names.modules.of_file(binding.source).name, tree.name)
        if (expression := assigned_value(tree)) is None:
            raise Unresolved  # it is not a plain constant
        if binding not in self._values:
            if binding in self._open:
                raise Unresolved  # it is defined in terms of itself
            self._open.add(binding)
            try:
                value = self.evaluate(binding, expression)
            finally:
                self._open.remove(binding)
            reach = self._reach()
            if reach.is_reassigned(binding) or (_is_mutable(value) and reach.may_change(binding)):
                raise Unresolved  # it may be changed after it is assigned
            if hasattr(value, "__next__"):
                raise Unresolved  # it is an iterator, which is used up by reading it
            self._values[binding] = value
        return self._values[binding]


def effective_binding(user: Statement, name: str) -> Statement | None:
    """Return the `def` or assignment in the same file that `name` is sure to mean when `user` runs."""
    bindings = user.source.bindings
    earlier = bindings.get(name, [])
    earlier = earlier[: bisect_left(earlier, user.position, key=lambda statement: statement.position)]
    if not earlier or any(earlier[-1].position < s.position < user.position for s in bindings.get("*", ())):
        return None
    tree = earlier[-1].tree
    certain = tree.name == name if isinstance(tree, Function) else assigned_value(tree) is not None
    return earlier[-1] if certain and name not in user.source.declared_global else None


def _is_mutable(value: object) -> bool:
    return any(map(_is_mutable, value)) if isinstance(value, tuple) else isinstance(value, list | dict | set)


def _is_harmless(attribute: str) -> bool:
    return attribute in PURE_METHODS or attribute in _DATE_FIELDS or attribute in _PATH_FIELDS
