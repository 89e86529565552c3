"""Noticing that a class in the caller is older than its file, which the caller imported before an edit.

Python keeps no copy of the source that it imported. So the class, and the project's code and constants that
it uses, are compared with the files as they are now. A computed constant cannot be compared, so an edit to
one is noticed only if a result had the class before.
"""

import ast
import builtins
import inspect
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from barca.api.code import assignments, codes_in, functions_of, globals_read, has_members_of, in_scope
from barca.errors import UsageError

_CONSTANTS = (bool, int, float, str, bytes, tuple, list, dict, set, type(None))
_first_seen: dict[tuple[Any, str], str] = {}
"""By a class or a function, and a name: that name's source when it was first used by a result."""


def refuse_if_edited(value: Any, paths: set[str], fresh: set[str | None]) -> None:
    """Raise `UsageError` if a class or a function would run old code from one of these files.

    Those in `fresh` are known to have been imported since their last edit.
    """
    start = _process_start()
    changed = {os.path.realpath(path) for path in paths - fresh if os.stat(path).st_ctime >= start}
    waiting, files = (
        [inspect.unwrap(value)],
        {os.path.realpath(path) for path in paths if path.endswith(".py")},
    )
    for each in waiting:
        module = sys.modules.get(each.__module__)
        if not module or (path := _path_of(module)) not in files:
            continue
        if not _is_current(each, path, path in changed):
            raise _error(value, module, each.__qualname__)
        used = [*each.__mro__[1:], *functions_of(each)] if isinstance(each, type) else []
        for owner, name in _names_used(each, module):
            used.append(held := vars(owner)[name])
            home = _path_of(owner)
            if home in files and not _has_value(each, name, held, _parsed(home)[0], home in changed):
                raise _error(value, owner, name)
        used = [inspect.unwrap(one) for one in used if callable(one)]
        waiting += [one for one in used if isinstance(one, type | FunctionType) and one not in waiting]


def _error(value: Any, module: ModuleType, name: str) -> UsageError:
    return UsageError(
        f"{module.__file__}: `{name}` has changed since this process imported it, so the result's "
        f"`{value.__qualname__}` would have the old code",
        f"Call importlib.reload() on `{module.__name__}` and on modules that import from it, or start the "
        "process again.",
    )


def _names_used(value: Any, module: ModuleType) -> Iterator[tuple[ModuleType, str]]:
    """Yield the globals that a function reads, and the attributes that it may read of modules among them."""
    for code in codes_in(value.__code__) if isinstance(value, FunctionType) else ():
        for name in vars(module).keys() & globals_read(code):
            yield module, name
            if isinstance(inner := vars(module)[name], ModuleType):
                yield from ((inner, each) for each in code.co_names if each in vars(inner))


def _is_current(value: Any, path: str, may_be_edited: bool) -> bool:
    tree, compiled = _parsed(path)
    name = value.__code__.co_qualname if isinstance(value, FunctionType) else value.__qualname__
    if "<" in name:
        return True
    trees: list[Any] = [tree]
    for part in name.split("."):
        trees = [each for outer in trees for each in in_scope(outer) if getattr(each, "name", "") == part]
    if not _is_as_first_seen(value, name, trees):
        return False
    if not may_be_edited:
        return True
    if isinstance(value, FunctionType):
        codes = [_meaning(each) for each in codes_in(compiled) if each.co_qualname == name]
        return _meaning(value.__code__) in codes and any(_has_defaults(value, each) for each in trees)
    classes = [each for each in trees if isinstance(each, ast.ClassDef)]
    return not classes or any(  # one that a call made, such as namedtuple(), has no statement
        has_members_of(value, each) and _has_bases(value, each) and _has_attributes(value, each)
        for each in classes
    )


def _has_defaults(function: FunctionType, tree: Any) -> bool:
    written = [*tree.args.defaults, *filter(None, tree.args.kw_defaults)]
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return len(held) == len(written) and all(map(_may_give, written, held))


def _has_bases(kind: type, tree: ast.ClassDef) -> bool:
    variables = vars(sys.modules[kind.__module__])
    named = [
        variables.get(each.id, vars(builtins).get(each.id))
        for each in tree.bases
        if isinstance(each, ast.Name)
    ]
    is_as_many = len(kind.__bases__) == len(tree.bases) or kind.__bases__ == (object,) * (not tree.bases)
    return is_as_many and all(each in kind.__mro__ or inspect.isfunction(each) for each in named)


def _has_attributes(kind: type, tree: ast.ClassDef) -> bool:
    constants = {name: held for name, held in vars(kind).items() if type(held) in _CONSTANTS}
    return all(_has_value(kind, name, held, tree, True) for name, held in constants.items())


def _has_value(user: Any, name: str, held: Any, scope: ast.AST, may_be_edited: bool) -> bool:
    written = [value for target, value in assignments(scope) if value and target == name]
    is_known = may_be_edited and len(written) == 1
    return _is_as_first_seen(user, name, written) and (not is_known or _may_give(written[0], held))


def _may_give(tree: ast.expr, held: Any) -> bool:
    """Return False if the expression is another constant. An empty one may have been filled since."""
    with suppress(ValueError, TypeError):
        written = ast.literal_eval(tree)
        return written in (None, [], {}) or (type(held) is type(written) and held == written)
    return True


def _is_as_first_seen(value: Any, name: str, trees: list[Any]) -> bool:
    source = "".join(map(ast.dump, trees))
    return _first_seen.setdefault((value, name), source) == source


def _meaning(code: CodeType) -> object:
    """Return what is the same for the same code on other lines."""
    constants = [
        _meaning(each) if isinstance(each, CodeType) else (type(each), each) for each in code.co_consts
    ]
    return code.co_code, code.co_names, code.co_varnames, constants


def _path_of(module: ModuleType) -> str:
    return os.path.realpath(vars(module).get("__file__") or "/")


def _parsed(path: str) -> tuple[ast.Module, CodeType]:
    with open(path, "rb") as file:
        return _compiled(file.read(), path)


@lru_cache(maxsize=64)
def _compiled(data: bytes, path: str) -> tuple[ast.Module, CodeType]:
    return ast.parse(data), compile(data, path, "exec", dont_inherit=True)


def _process_start() -> float:
    """Return a time no later than this process's start, or zero where Linux does not say."""
    with suppress(OSError, AttributeError), open("/proc/self/stat") as file:
        ticks = int(file.read().rpartition(")")[2].split()[19])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK") - 0.02
    return 0
