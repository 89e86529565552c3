"""Recognising memos, which fill a value only if it is missing: `if MODEL is None: MODEL = load()`.

A memo that is not recognised merely runs again for the next step, so doubtful code is not treated as one.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from barca.planner.analysis.syntax import last_name

_MISSES = ("KeyError", "LookupError", "AttributeError", "NameError")
_KEEP_THEIR_ARGUMENTS = frozenset(
    "str repr tuple frozenset sorted items values dumps hash Path fspath resolve abspath lower".split()
)
"""Calls whose result tells different arguments apart, well enough for a cache's key."""
_DEEPEST = 8


class Memo(NamedTuple):
    """Lines that run once and whose results are kept: a cached function, or what fills a missing value."""

    path: str
    first_line: int
    last_line: int


class Guard(NamedTuple):
    tested: ast.expr  # what may be missing
    statements: list[ast.stmt]  # that run if it is


def guard_of(statement: ast.stmt, following: list[ast.stmt]) -> Guard | None:
    """Return the guard if this statement makes a call only when a value is missing, and else None."""
    tested, statements = None, []
    if isinstance(statement, ast.If):
        tested, is_missing = _presence_test(statement.test)
        absent, present = (statement.body, statement.orelse)[:: 1 if is_missing else -1]
        statements = absent + following if leaves(present) else absent
    elif isinstance(statement, ast.Try):
        first = statement.body[0]
        tested = first.value if isinstance(first, ast.Return | ast.Assign | ast.Expr) else None
        for handler in statement.handlers:
            if any(last_name(each) in _MISSES for each in ast.walk(handler.type or ast.Pass())):
                statements = handler.body + following if leaves(statement.body) else handler.body
    elif isinstance(statement, ast.Assign) and isinstance(statement.value, ast.BoolOp | ast.IfExp):
        value = statement.value
        tested = value.values[0] if isinstance(value, ast.BoolOp) else _presence_test(value.test)[0]
        statements = [statement]
    loads = any(isinstance(node, ast.Call) for each in statements for node in ast.walk(each))
    return Guard(tested, statements) if tested and loads else None


def leaves(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Return | ast.Raise | ast.Continue)


def _presence_test(test: ast.expr) -> tuple[ast.expr | None, bool]:
    """Return the expression that a condition tests, and whether it is true when that is missing."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            tested, is_missing = _presence_test(operand)
            return tested, not is_missing
        case ast.BoolOp(_, values):
            return next((found for found in map(_presence_test, values) if found[0]), (None, False))
        case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [right]):
            is_true = isinstance(right, ast.Constant) and right.value is True
            return left, isinstance(operator, ast.Is) != is_true
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as operator], [ast.Constant(None | 0)]):
            return _presence_test(left)[0], isinstance(operator, ast.Eq)
        case ast.Compare(key, [ast.In() | ast.NotIn() as operator], [container]):
            return ast.Subscript(container, key, ast.Load()), isinstance(operator, ast.NotIn)
        case ast.Call(ast.Name("hasattr"), [owner, ast.Constant(str(name))]):
            return ast.Attribute(owner, name, ast.Load()), False
        case ast.Call(ast.Name("len"), [container]):
            return container, False
        case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call() | ast.NamedExpr():
            return test, False
    return None, False


class Locals:
    """Tracks which of a function's variables differ between steps, and what each was computed from."""

    def __init__(self, varying: set[str]) -> None:
        self.varying = varying
        self._values: dict[str, ast.expr | None] = {}

    def assign(self, name: str, value: ast.expr) -> None:
        if self.varies(value):
            self.varying.add(name)
        self._values[name] = None if any(_is_named(each, name) for each in ast.walk(value)) else value

    def varies(self, value: ast.AST) -> bool:
        return any(isinstance(each, ast.Name) and each.id in self.varying for each in ast.walk(value))

    def is_determined(self, value: ast.expr, keys: list[ast.expr]) -> bool:
        """Whether every step that has the same keys would compute the same value."""
        return self._follows_from(value, {part for key in keys for part in self._parts(key, 0)}, 0)

    def _parts(self, key: ast.AST, depth: int) -> Iterator[str]:
        yield ast.dump(key)
        if isinstance(key, ast.Name):
            if (value := self._values.get(key.id)) and depth < _DEEPEST:
                yield from self._parts(value, depth + 1)
        elif _is_lossless(key):
            for child in ast.iter_child_nodes(key):
                yield from self._parts(child, depth)

    def _follows_from(self, value: ast.AST, known: set[str], depth: int) -> bool:
        if not self.varies(value) or ast.dump(value) in known:
            return True
        if isinstance(value, ast.Name):
            made_from = self._values.get(value.id) if depth < _DEEPEST else None
            return made_from is not None and self._follows_from(made_from, known, depth + 1)
        return all(self._follows_from(child, known, depth) for child in ast.iter_child_nodes(value))


def _is_lossless(key: ast.AST) -> bool:
    if isinstance(key, ast.Call | ast.Attribute):
        return last_name(getattr(key, "func", key)) in _KEEP_THEIR_ARGUMENTS
    if isinstance(key, ast.BinOp):
        return isinstance(key.op, ast.Add | ast.Div)
    return isinstance(key, ast.Tuple | ast.List | ast.JoinedStr | ast.FormattedValue | ast.Starred)


def _is_named(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
