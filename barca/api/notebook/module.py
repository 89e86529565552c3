"""The text of a module that has some of a notebook's functions, and all that they use.

A function or a class of a cell is written as its source, one from elsewhere as an import, and any other
variable as its present value. What cannot be written faithfully is refused.
"""

import ast
import inspect
import os
import re
import sys
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

import barca
from barca.api.code import assignments, codes_in, globals_read
from barca.api.notebook.cells import Cells
from barca.api.notebook.values import RESTORE, RESTORE_IMPORT, expression_for, is_literal
from barca.errors import UsageError

_IMPORT, _VALUE = -2, -1
_HIDE_NAMES = ("globals", "eval", "exec")


class _Part(NamedTuple):
    rank: int  # `_IMPORT`, `_VALUE`, or a definition's position in the history
    text: str
    after: list[str]  # the names that must be bound before it runs


class Module:
    def __init__(self, cells: Cells, root: str) -> None:
        self._cells, self._variables, self._root = cells, cells.variables, root
        self._parts: dict[str, _Part] = {}
        self._assignments: dict[str, str] = {}  # to attributes, which come last

    def add(self, name: str) -> None:
        """Add a function and what it uses. After an error, nothing has been added."""
        before = self._parts.copy(), self._assignments.copy()
        try:
            self._add(name)
        except UsageError:
            self._parts, self._assignments = before
            raise

    def text(self) -> str:
        trees = (ran.tree for ran in self._cells.history)
        futures = {
            ast.unparse(t) for t in trees if isinstance(t, ast.ImportFrom) and t.module == "__future__"
        }
        texts: dict[str, str] = {}

        def place(name: str, waiting: tuple[str, ...]) -> None:
            if name in self._parts and name not in texts and name not in waiting:
                for each in self._parts[name].after:
                    place(each, (*waiting, name))
                texts[name] = self._parts[name].text

        # A value that holds a definition waits until something needs it, or until the end.
        ranks = {n: sys.maxsize if p.rank == _VALUE and p.after else p.rank for n, p in self._parts.items()}
        for name in sorted(ranks, key=lambda name: (ranks[name], name)):
            place(name, ())
        last = [f"{target} = {value}" for target, value in sorted(self._assignments.items())]
        return "\n\n".join([*sorted(futures), *texts.values(), *last]) + "\n"

    def _add(self, name: str) -> None:
        if name in self._parts or name not in self._variables or name.startswith("__"):
            return
        self._parts[name] = _Part(_VALUE, "", [])  # it may lead back to itself
        value = self._variables[name]
        if (position := self._cells.position(name)) is not None:
            self._parts[name] = self._definition(name, value, position)
        elif isinstance(value, ModuleType):
            self._parts[name] = self._module(name, value)
        elif statement := self._import(value, name):
            self._parts[name] = _Part(_IMPORT, statement, [])
        else:
            same = (n for n, part in self._parts.items() if part.text and self._variables.get(n) is value)
            alias = None if isinstance(value, int | float | str | bytes | tuple | None) else next(same, None)
            text, after = (alias, [alias]) if alias else self._expression(name, value)
            self._parts[name] = _Part(_VALUE, f"{name} = {text}", after)

    def _definition(self, name: str, value: Any, position: int) -> _Part:
        number, _, tree = self._cells.history[position]
        place, text = f"In [{number}]: `{name}`", ast.unparse(tree)
        codes = list(codes_in(compile(text, "<cell>", "exec", dont_inherit=True)))
        used = [each for code in codes for each in globals_read(code)]
        if hiding := next(
            (each for each in _HIDE_NAMES if each in used and each not in self._variables), None
        ):
            raise UsageError(
                f"{place} calls {hiding}(), which hides the variables that it reads", "Name them directly."
            )
        if hasattr(value, "dispatch") and hasattr(value, "registry"):
            raise UsageError(
                f"{place} has implementations that other cells may add", "Move them to a .py file."
            )
        at_once = [
            n for code in codes if not code.co_flags & inspect.CO_OPTIMIZED for n in globals_read(code)
        ]
        if changed := self._changed_since(position, value, at_once):
            raise UsageError(f"{place} was defined with an earlier `{changed}`", "Run its cell again.")
        annotations = (
            getattr(each, part, None) for each in ast.walk(tree) for part in ("annotation", "returns")
        )
        words = (word for each in filter(None, annotations) for word in re.findall(r"\w+", ast.unparse(each)))
        types = [word for word in words if isinstance(self._variables.get(word), type | ModuleType)]
        for each in (*used, *types):
            self._add(each)
        self._add_attributes(name, value, tree)
        return _Part(position, text, at_once)

    def _changed_since(self, position: int, value: Any, names: list[str]) -> str | None:
        """Return a base class, or a variable in a default or the like, that a definition would now get anew.

        A node's own decorator is meant to take the present values.
        """
        cells, tree = self._cells, self._cells.history[position].tree
        for base in filter(cells.made, value.__mro__[1:] if isinstance(value, type) else ()):
            if self._variables.get(base.__name__) is not base:
                return str(base.__name__)
        names = names.copy()
        for decorator in getattr(tree, "decorator_list", ()):
            if str(getattr(cells.value_of(decorator), "__module__", "")).startswith("barca."):
                for name in globals_read(compile(ast.unparse(decorator), "<cell>", "eval")):
                    names.remove(name)
        later = (ran.tree for ran in cells.history[position + 1 :])
        stored = (t for t in later if isinstance(getattr(t, "ctx", None), ast.Store))
        roots = (re.split(r"[.\[]", ast.unparse(each))[0] for each in stored)
        return next(
            (n for n in roots if n in names and not isinstance(self._variables.get(n), ModuleType)), None
        )

    def _add_attributes(self, name: str, value: Any, tree: ast.AST) -> None:
        """Carry the present attributes of a class or a function, unless its source is sure to give them."""
        written = dict(assignments(tree)) if isinstance(value, type) else {}
        owner = value if isinstance(value, type) else inspect.unwrap(value)
        for attribute, held in {} if isinstance(value, type(Enum)) else vars(owner).items():
            if attribute.startswith("__") or (attribute.startswith("_") and attribute not in written):
                continue
            if callable(held) or hasattr(type(held), "__get__"):
                if not self._cells.made(held) or "." in held.__qualname__:
                    continue
            elif (
                is_literal(held) and (source := written.get(attribute)) and ast.unparse(source) == repr(held)
            ):
                continue
            self._assign(f"{name}.{attribute}", held)

    def _module(self, name: str, module: ModuleType) -> _Part:
        """Import a module with the submodules that cells imported, and set the attributes that they set."""
        if module.__name__ == self._variables["__name__"]:
            raise UsageError(f"`{name}` is the notebook's own module", "Name its variables directly.")
        full = self._module_name(module)
        lines = {f"import {full}" if full == name else f"import {full} as {name}"}
        for _, _, tree in self._cells.history:
            match tree:
                case ast.alias(inner, None) if inner.startswith(f"{full}.") and inner in sys.modules:
                    lines.add(f"import {inner}")
                case ast.Attribute(ctx=ast.Store()) if re.fullmatch(rf"{name}(\.\w+)+", ast.unparse(tree)):
                    if hasattr(self._cells.value_of(tree.value), tree.attr):
                        self._assign(ast.unparse(tree), self._cells.value_of(tree))
                case ast.Subscript(held, ctx=ast.Store()) if re.fullmatch(
                    rf"{name}(\.\w+)+", ast.unparse(held)
                ):
                    if type(self._cells.value_of(held)) in (dict, list) and name != "sys":
                        self._assign(ast.unparse(held), self._cells.value_of(held))
        return _Part(_IMPORT, "\n".join(sorted(lines)), [])

    def _module_name(self, module: ModuleType) -> str:
        """Name a module as a worker imports it. One beside the notebook goes by its path from the root."""
        name, cwd = module.__name__, os.getcwd()
        beside = os.path.join(cwd, name.partition(".")[0])
        if not (getattr(module, "__file__", None) or "").startswith((f"{beside}.py", f"{beside}/")):
            return name
        folders = [] if cwd == self._root else os.path.relpath(cwd, self._root).split(os.sep)
        if not all(map(str.isidentifier, folders)):
            raise UsageError(
                f"a step uses `{name}`, whose folder {cwd} has a name that cannot be imported",
                "Move the module to the project's root.",
            )
        return ".".join([*folders, name])

    def _import(self, value: Any, name: str) -> str | None:
        """Return a statement that imports a function or a class of another module as `name`."""
        if not callable(value) or self._cells.made(value):
            return None
        own, home = getattr(value, "__name__", None), getattr(value, "__module__", None)
        if not (isinstance(own, str) and isinstance(home, str)) or home == self._variables["__name__"]:
            return None
        module = barca if home.startswith("barca.") and own in dir(barca) else sys.modules.get(home)
        found = getattr(module, own, None)
        was_reloaded = type(found) is type(value) and getattr(value, "__qualname__", None) == own
        if not module or not (found is value or (was_reloaded and not inspect.isbuiltin(value))):
            return None
        return f"from {self._module_name(module)} import {own}" + f" as {name}" * (own != name)

    def _assign(self, target: str, value: Any) -> None:
        self._assignments[target] = self._expression(target, value)[0]

    def _expression(self, variable: str, value: Any) -> tuple[str, list[str]]:
        """Return an expression for a value, and the names of the notebook's definitions in it."""
        after = []

        def name_of(each: Any) -> str | None:
            if not callable(each):
                return None
            if self._cells.made(each) and not inspect.ismethod(each):
                name, _, inner = each.__qualname__.partition(".")
                if (
                    self._cells.value_of(ast.Name(each.__qualname__)) is not each
                    or self._cells.position(name) is None
                ):
                    raise ValueError(
                        f"`{each.__qualname__}` has been replaced since, or no def or class of a cell made it"
                    )
                self._add(name)
                after.append(name)
                return f"{name}.{inner}" if inner else str(name)
            name = re.sub(r"\W", "_", f"_{getattr(each, '__module__', '')}_{getattr(each, '__name__', '')}")
            if name.startswith("_builtins_") or not (statement := self._import(each, name := f"_from{name}")):
                return None
            self._parts[name] = _Part(_IMPORT, statement, [])
            return name

        try:
            text = expression_for(value, name_of)
        except UsageError:
            raise
        except Exception as error:  # pickling runs the user's code
            raise UsageError(
                f"a step uses the notebook's `{variable}`, which cannot be sent to a worker: {error}",
                "Make it inside the step or in an asset, or run the cell that makes it again.",
            ) from None
        if text.startswith(RESTORE):
            self._parts[RESTORE] = _Part(_IMPORT, RESTORE_IMPORT, [])
        return text, after
