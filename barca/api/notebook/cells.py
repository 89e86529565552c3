"""The statements that an IPython kernel has run, and which of them made a function or a class."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import barca
from barca.api.code import Definition, functions_of, has_members_of, in_scope

_MARKS = (barca.asset, barca.task, barca.sensor, barca.check)


class Ran(NamedTuple):
    """A piece of syntax at the top level of a cell."""

    number: int  # of the cell
    text: str  # of the cell
    tree: Any


class Cells:
    def __init__(self, shell: Any) -> None:
        self.variables: dict[str, Any] = shell.user_global_ns
        texts = shell.history_manager.input_hist_parsed
        line = self._running_line()
        self.history = [
            Ran(number, text, tree)
            for number, text in enumerate(texts)
            for tree in _parsed(text)
            if number < len(texts) - 1 or tree.lineno <= line
        ]

    def made(self, value: Any) -> bool:
        """Return whether this is a function or a class whose code is in a cell."""
        is_code = isinstance(value, type) or (
            callable(value) and isinstance(inspect.unwrap(value), FunctionType)
        )
        return is_code and value.__module__ == self.variables["__name__"]

    def position(self, name: str) -> int | None:
        """Return where `history` has the statement that gave this name its present function or class."""
        if name in self.variables and self.made(value := self.variables[name]):
            for position in range(len(self.history) - 1, -1, -1):
                ran = self.history[position]
                if _defined_name(ran.tree) == name and _is_source_of(ran, value):
                    return position
        return None

    def nodes(self) -> dict[str, Definition]:
        """Return the present functions that were marked as nodes."""
        marked = (ran.tree.name for ran in self.history if self.marks(ran.tree))
        found = {name: self.position(name) for name in dict.fromkeys(marked)}
        trees = {name: self.history[at].tree for name, at in found.items() if at is not None}
        return {name: tree for name, tree in trees.items() if self.marks(tree)}

    def marks(self, tree: ast.AST) -> list[Any]:
        """Return the decorators of a statement that make it a node."""
        found = map(self.value_of, getattr(tree, "decorator_list", ()))
        return [each for each in found if any(each is mark for mark in _MARKS)]

    def value_of(self, tree: ast.expr) -> Any:
        """Return what a dotted name, or the one that is being called, stands for now. Otherwise None."""
        first, *rest = ast.unparse(tree.func if isinstance(tree, ast.Call) else tree).split(".")
        return reduce(lambda value, name: getattr(value, name, None), rest, self.variables.get(first))

    def _running_line(self) -> int:
        frame: FrameType | None = sys._getframe()
        while frame and not (frame.f_globals is self.variables and frame.f_code.co_name == "<module>"):
            frame = frame.f_back
        return frame.f_lineno if frame else sys.maxsize


@lru_cache(maxsize=4096)
def _parsed(text: str) -> list[Any]:
    with suppress(SyntaxError, ValueError):
        return [each for each in in_scope(ast.parse(text)) if hasattr(each, "lineno")]
    return []


def _defined_name(tree: ast.AST) -> str | None:
    match tree:
        case ast.Assign([ast.Name(name)], ast.Lambda()):
            return name
    return tree.name if isinstance(tree, Definition) else None


def _is_source_of(ran: Ran, value: Any) -> bool:
    """Tell the statement from others of the same name, such as one in a cell that failed before it."""
    tree = ran.tree
    if isinstance(value, type):
        if not (isinstance(tree, ast.ClassDef) and has_members_of(value, tree)):
            return False
        return all(_has_code(ran, each) for each in functions_of(value))
    return any(_has_code(ran, each) for each in _wrapped(value, bool(getattr(tree, "decorator_list", ()))))


def _wrapped(value: Any, is_decorated: bool) -> Iterator[FunctionType]:
    """Yield a function, and those that it holds if it is a decorator's that lacks `functools.wraps`."""
    yield (function := inspect.unwrap(value))
    for cell in (function.__closure__ or ()) if is_decorated else ():
        if isinstance(cell.cell_contents, FunctionType):
            yield inspect.unwrap(cell.cell_contents)


def _has_code(ran: Ran, function: FunctionType) -> bool:
    code, tree = function.__code__, ran.tree
    first = min(each.lineno for each in (tree, *getattr(tree, "decorator_list", ())))
    return (
        first <= code.co_firstlineno <= tree.end_lineno
        and "<locals>" not in code.co_qualname
        and "".join(linecache.getlines(code.co_filename)).split() == ran.text.split()
    )
