"""Relating the caller's functions and classes to their source."""

import ast
import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_SCOPES = Definition | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def in_scope(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield the syntax below `tree` in order, without entering what has a scope of its own."""
    for child in ast.iter_child_nodes(tree):
        yield child
        if not isinstance(child, _SCOPES):
            yield from in_scope(child)


def assignments(scope: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """Yield the first target and the value of each assignment in a scope. A bare annotation has no value."""
    for each in in_scope(scope):
        if isinstance(each, ast.Assign | ast.AnnAssign):
            yield ast.unparse(each.targets[0] if isinstance(each, ast.Assign) else each.target), each.value


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and all that is nested in it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from codes_in(each)


def globals_read(code: CodeType) -> list[str]:
    """Return the global names that this code reads, not counting the code nested in it."""
    names, own = [], set()
    for each in dis.get_instructions(code):
        if each.opname == "STORE_NAME":
            own.add(each.argval)
        elif each.opname.endswith(("_GLOBAL", "_GLOBALS")) or (
            each.opname == "LOAD_NAME" and each.argval not in own
        ):
            names.append(each.argval)
    return names


def functions_of(kind: type) -> Iterator[FunctionType]:
    """Yield the functions that were written in a class's body, without their decorators."""
    for member in vars(kind).values():
        inner = (getattr(member, name, None) for name in ("fget", "fset", "func"))
        for each in (member, *inner) if hasattr(type(member), "__get__") else ():
            if isinstance(each := inspect.unwrap(each), FunctionType) and (  # type: ignore[arg-type]
                each.__code__.co_qualname.startswith(kind.__qualname__ + ".")
                and not each.__name__.startswith("__annotate")
            ):
                yield each


def has_members_of(kind: type, tree: ast.ClassDef) -> bool:
    """Return whether a class has the methods that this statement defines, and exactly its fields."""
    methods = {each.name for each in tree.body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)}
    fields = [ast.unparse(each.target) for each in tree.body if isinstance(each, ast.AnnAssign)]
    private = f"_{kind.__name__}__"  # what Python puts in place of a leading `__`
    return methods <= {name.replace(private, "__") for name in vars(kind)} and fields == [
        name.replace(private, "__") for name in inspect.get_annotations(kind)
    ]
