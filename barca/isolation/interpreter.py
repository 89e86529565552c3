"""Interpreting one function's source with access paths for values, to find what it reads and writes."""

import ast
import functools
import sys
from collections.abc import Iterable
from importlib.util import resolve_name
from types import FunctionType
from typing import Any, Protocol

from barca.isolation import paths
from barca.isolation.accesses import FIT, METHOD, READ, Access, Argument, Found
from barca.isolation.memos import Locals, Memo, guard_of
from barca.isolation.paths import (
    ANY,
    ATTRIBUTE,
    ITEM,
    MISSING,
    NOWHERE,
    Path,
    Paths,
    inside,
    resolve,
    to,
    wrapped,
)
from barca.isolation.source import Definition, Sources
from barca.planner.analysis.syntax import last_name
from barca.tracking.importing import is_users

_MUTATORS = frozenset(
    "add append appendleft clear difference_update discard drop_in_place extend extendleft fill insert "
    "insert_column intersection_update move_to_end pop popitem popleft put remove replace_column resize "
    "reverse rotate setdefault sort subtract symmetric_difference_update update __setitem__".split()
)
_MUTATING_PREFIXES = ("add_", "insert_", "put_", "read_", "remove_", "set_", "update_")
"""Of a method that changes its object, if its result is not used."""
_GIVE_A_VIEW = frozenset(
    "asanyarray asarray ascontiguousarray ravel reshape squeeze swapaxes transpose view".split()
)
_FITTERS = frozenset("fit fit_predict fit_transform partial_fit set_params".split())
_CHANGE_THEIR_ARGUMENT = frozenset(
    "copyto fill_diagonal heapify heappop heappush heappushpop heapreplace insort insort_left insort_right "
    "putmask setitem shuffle SubElement".split()
)
_GIVE_AN_ITEM = frozenset("get pop popleft setdefault choice next min max".split())
_COPY = frozenset(
    "copy dict list set tuple sorted reversed filter iter values sample islice chain deque".split()
)
_PAIR_UP = frozenset("items enumerate zip".split())
_SAMPLE = 32
"""How many of a container's items are looked at for functions that may be called."""


class Calls(Protocol):
    """Follows the calls that a function makes. `analysis.Analysis` implements it."""

    sources: Sources

    def call(self, found: Found, callee: Any, arguments: tuple[Argument, ...]) -> Paths: ...

    def memoised(
        self, found: Found, function: Any, arguments: tuple[Argument, ...], *stores: Access
    ) -> Paths: ...


class Interpreter:
    """Interprets one function for one set of arguments. Nested functions count as part of it."""

    def __init__(self, analysis: Calls, function: FunctionType) -> None:
        self._analysis, self._function = analysis, function
        self._found = Found()
        self._variables: dict[str, Paths] = {}
        self._outer: set[str] = set()  # declared `global` or `nonlocal`
        self._locals = Locals(set())
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._first = NOWHERE  # `self`
        self._memos: dict[ast.stmt, tuple[Memo, Paths]] = {}  # the statements that fill a missing value
        self._running: list[tuple[Memo, Paths]] = []
        self._filling: set[Memo] = set()  # those that do store to what was tested

    def run(self, arguments: tuple[Argument, ...]) -> Found:
        found = self._found
        if tree := self._analysis.sources.definition(self._function.__code__):
            self._bind(tree.args, arguments)
            returned = self._body(tree)
            found.result |= returned
        if mistaken := {memo for memo, _ in self._memos.values()} - self._filling:
            found.accesses = {each._replace(memos=each.memos - mistaken) for each in found.accesses}
            found.memos -= mistaken
        found.memos |= self._filling
        return found

    def _bind(self, parameters: ast.arguments, arguments: tuple[Argument, ...]) -> None:
        function = self._function
        positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        named = positional + [each.arg for each in parameters.kwonlyargs]
        rest = [each.arg for each in (parameters.vararg, parameters.kwarg) if each]
        defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
        self._variables = dict.fromkeys(named + rest, NOWHERE)
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            self._variables[name] = self._read(to(value))
        for position, (keyword, given, varies) in enumerate(arguments):
            if keyword == "*":
                takers = named[position:] + rest
            elif keyword is None:
                takers = positional[position : position + 1] or rest[:1]
            else:
                takers = [keyword] if keyword in named else rest[-1:]
            for name in takers:
                self._variables[name] |= wrapped(given) if name in rest else given
            self._locals.varying.update(takers if varies else ())
        self._first = self._variables[positional[0]] if positional else NOWHERE

    def _body(self, tree: Definition) -> Paths:
        if isinstance(tree, ast.Lambda):
            return self._value(tree.body)
        self._block(tree.body)
        return NOWHERE

    def _block(self, block: list[ast.stmt]) -> None:
        for position, statement in enumerate(block):
            guard = guard_of(statement, block[position + 1 :])
            if guard and (tested := self._tested(guard.tested)):
                first, last = guard.statements[0], guard.statements[-1]
                memo = Memo(self._function.__code__.co_filename, first.lineno, last.end_lineno or 0)
                self._memos.update(dict.fromkeys(guard.statements, (memo, tested)))
            running = [self._memos[statement]] if statement in self._memos else []
            self._running += running
            self._statement(statement)
            del self._running[len(self._running) - len(running) :]

    def _tested(self, tested: ast.expr) -> Paths:
        found, self._found = self._found, Found()  # the statement itself will make these accesses
        value = self._value(tested)
        self._found = found
        return value

    def _branches(self, *blocks: list[ast.stmt]) -> None:
        """Interpret alternative blocks, of which any one may run, or none."""
        merged = dict(before := self._variables)
        for block in blocks:
            self._variables = dict(before)
            self._block(block)
            for name, value in self._variables.items():
                merged[name] = merged.get(name, NOWHERE) | value
        self._variables = merged

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                given = self._value(value)
                for target in targets:
                    self._assign(target, given, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value), value)
            case ast.AugAssign(target, _, value):
                self._value(value)
                changed = self._value(target)
                self._write(ITEM, frozenset(filter(_may_be_mutable, changed)), value=value)
                self._assign(target, changed, value)
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, NOWHERE, ast.Constant(None))
            case ast.Expr(ast.Call() as call):
                self._call(call, is_dropped=True)
            case ast.Return(ast.expr() as value):
                returned = self._value(value)
                self._found.result |= returned
            case ast.Global(names) | ast.Nonlocal(names):
                self._outer.update(name for name in names if name not in self._variables)
            case ast.If(test, body, otherwise) | ast.While(test, body, otherwise):
                self._value(test)
                self._branches(body, otherwise)
            case ast.For() | ast.AsyncFor():
                self._assign(statement.target, inside(self._value(statement.iter)), statement.iter)
                self._branches(statement.body, statement.orelse)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                for item in items:
                    entered = self._value(item.context_expr)
                    if item.optional_vars:
                        self._assign(item.optional_vars, entered, item.context_expr)
                self._block(body)
            case ast.Try() | ast.TryStar():
                self._block(statement.body)
                self._branches(statement.orelse, *(handler.body for handler in statement.handlers))
                self._block(statement.finalbody)
            case ast.Match(subject, cases):
                self._value(subject)
                self._branches(*(case.body for case in cases))
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._variables[statement.name] = self._nested(statement)
            case ast.ClassDef():
                self._branches(statement.body)
            case ast.Import() | ast.ImportFrom():
                self._import(statement)
            case _:
                self._parts(statement)

    def _nested(self, tree: Definition) -> Paths:
        before = self._variables
        names = [each.arg for each in ast.walk(tree.args) if isinstance(each, ast.arg)]
        self._variables = before | dict.fromkeys(names, NOWHERE)
        self._body(tree)
        self._variables = before
        return NOWHERE

    def _import(self, statement: ast.Import | ast.ImportFrom) -> None:
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                self._variables[alias.asname or name] = to(sys.modules, (ITEM, name))
            elif (package := self._function.__globals__.get("__package__")) or not statement.level:
                module = resolve_name("." * statement.level + (statement.module or ""), package)
                imported = to(sys.modules, (ITEM, module), (ATTRIBUTE, alias.name))
                self._variables[alias.asname or alias.name] = self._read(imported)

    def _assign(self, target: ast.expr, given: Paths, value: ast.expr) -> None:
        match target:
            case ast.Name(name) if name not in self._outer:
                self._variables[name] = given
                self._locals.assign(name, value)
            case ast.Name(name) if name in self._cells:
                self._write(ATTRIBUTE, to(self._cells[name]), "cell_contents", value)
            case ast.Name(name):
                self._write(ITEM, to(self._function.__globals__), name, value)
            case ast.Attribute(owner, name):
                self._write(ATTRIBUTE, self._value(owner), name, value, [owner])
            case ast.Subscript(owner, key):
                self._value(key)
                self._write(ITEM, self._value(owner), _key(key), value, [owner, key])
                self._stored_in(owner, given)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, inside(given), value)
            case ast.Starred(part):
                self._assign(part, wrapped(given), value)

    def _stored_in(self, container: ast.expr, given: Paths) -> None:
        if isinstance(container, ast.Name) and container.id in self._variables:
            self._variables[container.id] |= wrapped(given)

    def _write(
        self,
        kind: str,
        owners: Paths,
        key: Any = ANY,
        value: ast.expr | None = None,
        keys: Iterable[ast.expr] = (),
    ) -> None:
        owners = frozenset(path for path in owners if not path.wraps)
        memos = frozenset(memo for memo, _ in self._running)
        self._found.accesses.update(Access(kind, path, key, memos) for path in owners)
        for memo, tested in self._running if owners else ():
            if any(_overlap(path, key, each) for path in owners for each in tested):
                self._filling.add(memo)
            if value and not self._locals.is_determined(value, list(keys)):
                self._found.unkeyed.add(memo)

    def _read(self, value: Paths) -> Paths:
        memos = frozenset(memo for memo, _ in self._running)
        self._found.accesses.update(Access(READ, path, ANY, memos) for path in value)
        return value

    def _value(self, node: ast.AST) -> Paths:
        match node:
            case ast.Constant():
                return NOWHERE
            case ast.Name(name) if name in self._variables:
                return self._variables[name]
            case ast.Name(name) if name in self._cells:
                return self._read(to(self._cells[name], (ATTRIBUTE, "cell_contents")))
            case ast.Name(name) if type(self._function.__globals__.get(name)) is FunctionType:
                self._found.functions |= (named := to(self._function.__globals__, (ITEM, name)))
                return named
            case ast.Name(name) if name in self._function.__globals__ or name in self._outer:
                return self._read(to(self._function.__globals__, (ITEM, name)))
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner), name)
            case ast.Subscript(owner, ast.Slice() as key):
                self._parts(key)
                whole = self._value(owner)
                arrays = {path for path in whole if any(map(paths.library_kind, resolve(path, 1)))}
                return wrapped(inside(whole)) | inside(frozenset(arrays))
            case ast.Subscript(owner, key):
                self._value(key)
                return inside(self._value(owner), ITEM, _key(key))
            case ast.Call():
                return self._call(node, is_dropped=False)
            case ast.NamedExpr(target, value):
                self._assign(target, given := self._value(value), value)
                return given
            case ast.BoolOp() | ast.IfExp() | ast.Await():
                return self._parts(node)
            case ast.Starred(value):
                return inside(self._value(value))
            case ast.Tuple() | ast.List() | ast.Set():
                return wrapped(self._parts(node))
            case ast.Dict(keys, values):
                for each in filter(None, keys):
                    self._value(each)
                items = [
                    self._value(v) if k else inside(self._value(v)) for k, v in zip(keys, values, strict=True)
                ]
                return wrapped(NOWHERE.union(*items))
            case ast.BinOp(_, ast.Add() | ast.BitOr()):
                return wrapped(inside(self._parts(node)))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node)
            case ast.Lambda():
                return self._nested(node)
            case ast.Yield(ast.expr() as value):
                given = self._value(value)
                self._found.result |= given | wrapped(given)  # for `with` and for `for`
                return NOWHERE
        self._parts(node)
        return NOWHERE

    def _parts(self, node: ast.AST) -> Paths:
        return NOWHERE.union(*map(self._value, ast.iter_child_nodes(node)))

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Paths:
        before = self._variables
        self._variables = dict(before)
        for loop in node.generators:
            self._assign(loop.target, inside(self._value(loop.iter)), loop.iter)
            for test in loop.ifs:
                self._value(test)
        parts = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        made = NOWHERE.union(*map(self._value, parts))
        self._variables = before
        return wrapped(made)

    def _attribute(self, owners: Paths, name: str) -> Paths:
        value = self._read(inside(owners, ATTRIBUTE, name))
        for path, owner in self._objects(owners):
            stored, own = paths.attribute(_class_of(owner), name), (Argument(None, frozenset([path])),)
            if type(stored) is property:
                value |= self._follow(stored.fget, own)
            elif type(stored) is functools.cached_property:
                inner = Found()
                value |= self._analysis.memoised(inner, stored.func, own, Access(ATTRIBUTE, path, name))
                self._found.add(inner, frozenset(memo for memo, _ in self._running))
        return value

    def _objects(self, value: Paths) -> list[tuple[Path, Any]]:
        """Return one object of each project class that the paths may lead to."""
        found = {
            (_class_of(each), path): each
            for path in value
            for each in resolve(path, _SAMPLE)
            if paths.is_project_class(_class_of(each))
        }
        self._found.objects.update(found)
        return [(path, each) for (_, path), each in found.items()]

    def _follow(self, callee: Any, arguments: tuple[Argument, ...]) -> Paths:
        result = self._analysis.call(inner := Found(), callee, arguments)
        self._found.add(inner, frozenset(memo for memo, _ in self._running))
        return result

    def _call(self, call: ast.Call, is_dropped: bool) -> Paths:
        arguments = tuple(
            Argument(
                "*" if isinstance(each, ast.Starred) else None, self._value(each), self._locals.varies(each)
            )
            for each in call.args
        ) + tuple(
            Argument(each.arg or "*", self._value(each.value), self._locals.varies(each.value))
            for each in call.keywords
        )
        name, receiver, result = last_name(call.func), NOWHERE, NOWHERE
        if isinstance(call.func, ast.Attribute):
            is_super = last_name(getattr(call.func.value, "func", call.func)) == "super"
            receiver = self._first if is_super else self._value(call.func.value)
            self._objects(receiver)
            callees = [each for path in receiver for each in _methods(path, name, is_super)]
            if not callees:
                self._found.methods.add(name)
        else:
            callees = [(each, ()) for path in self._value(call.func) for each in resolve(path, _SAMPLE)]
        for callee, bound in callees:
            result |= self._follow(callee, bound + arguments)
        if any(type(each) is FunctionType and is_users(each.__code__.co_filename) for each, _ in callees):
            return result
        self._call_back(arguments)
        return result | self._library_call(call, name, receiver, arguments, is_dropped)

    def _call_back(self, arguments: tuple[Argument, ...]) -> None:
        """Treat a function passed to `map`, `partial` or a pool as called with the other arguments."""
        functions = {path: found for each in arguments for path in each.paths if (found := _callables(path))}
        rest = NOWHERE.union(*(each.paths for each in arguments)).difference(functions)
        for callee in (each for found in functions.values() for each in found):
            self._follow(callee, (Argument("*", rest | inside(rest), True),))

    def _library_call(
        self, call: ast.Call, name: str, receiver: Paths, arguments: tuple[Argument, ...], is_dropped: bool
    ) -> Paths:
        given = NOWHERE.union(*(each.paths for each in arguments))
        first = arguments[0].paths if arguments else NOWHERE
        key = _key(call.args[1]) if call.args[1:] else ANY
        for keyword, argument in zip(call.keywords, arguments[len(call.args) :], strict=True):
            if keyword.arg == "out" or (keyword.arg == "inplace" and _key(keyword.value)):
                self._write(ITEM, argument.paths | receiver)
        if isinstance(call.func, ast.Attribute):
            stored, owner = ast.Tuple([*call.args, *(each.value for each in call.keywords)]), call.func.value
            if name in _FITTERS:
                self._write(FIT, receiver, ANY, stored, [owner])
            elif name in _MUTATORS or (is_dropped and name.startswith(_MUTATING_PREFIXES)):
                keys = [owner, *call.args[: name == "setdefault"]]
                self._write(ITEM if is_dropped else METHOD, receiver, ANY, stored, keys)
                self._stored_in(owner, inside(given) if name in ("update", "extend") else given)
            if name in ("get", "setdefault") and call.args:
                return inside(receiver, ITEM, _key(call.args[0])) | given
        elif name in ("setattr", "delattr"):
            self._write(ATTRIBUTE, first, key, call.args[-1], call.args[:2])
        elif name == "getattr":
            return inside(first, ATTRIBUTE, key)
        elif name in ("vars", "type"):
            return inside(first, ATTRIBUTE, "__dict__" if name == "vars" else "__class__")
        elif name == "globals":
            return to(self._function.__globals__)
        if name in _CHANGE_THEIR_ARGUMENT:
            self._write(ITEM, first)
        if name in _GIVE_A_VIEW:
            return _arrays(receiver | first)
        items = inside(given if given or not receiver else receiver)
        if name in _GIVE_AN_ITEM:
            return items
        return wrapped(items) if name in _COPY else wrapped(wrapped(items)) if name in _PAIR_UP else NOWHERE


def _key(key: ast.expr) -> Any:
    return key.value if isinstance(key, ast.Constant) else ANY


def _arrays(value: Paths) -> Paths:
    return frozenset(path for path in value if "array" in map(paths.library_kind, resolve(path, 1)))


def _may_be_mutable(path: Path) -> bool:
    """Guess from a sample whether the objects can change, so that a large table is not read whole."""
    return not (sample := resolve(path, _SAMPLE)) or not all(
        type(each) in (int, float, str) for each in sample
    )


def _class_of(value: Any) -> type:
    return value.cls if type(value) is paths.Instance else type(value)


def _callables(path: Path) -> list[Any]:
    return [each for each in resolve(path, _SAMPLE) if callable(each) and not issubclass(type(each), type)]


def _methods(path: Path, name: str, is_super: bool) -> Iterable[tuple[Any, tuple[Argument, ...]]]:
    """Return the functions that `path.name(...)` may call, each with the argument that it is bound to."""
    for owner in resolve(path, _SAMPLE):
        is_class = issubclass(type(owner), type)
        cls = owner if is_class else _class_of(owner)
        inherited = [vars(each)[name] for each in cls.__mro__[1:] if name in vars(each)] if is_super else []
        for stored in inherited or [paths.attribute(owner, name)]:
            if type(stored) is classmethod:
                yield stored.__func__, (Argument(None, to(cls)),)
            elif type(stored) is staticmethod:
                yield stored.__func__, ()
            elif stored is not MISSING:
                is_bound = not is_class and (is_super or stored is paths.attribute(cls, name))
                yield stored, (Argument(None, frozenset([path])),) * is_bound


def _overlap(owner: Path, key: Any, tested: Path) -> bool:
    """Return whether a store under this key changes the value that was tested."""
    stored = [*(each for _, each in owner.steps), key]
    pairs = zip(stored, (each for _, each in tested.steps), strict=False)
    return owner.root == tested.root and all(a is ANY or b is ANY or a == b for a, b in pairs)
