"""A step's parameters: the type that each annotation asks for, and which parameters are never used."""

import ast
import re

from barca.planner.analysis.facts import QUERY_CALLS
from barca.planner.analysis.names import Names
from barca.planner.analysis.source import Function, Ref, Source, children, dotted
from barca.planner.nodes import InputType

_READERS = {
    ("pandas", "DataFrame"): "pandas",
    ("polars", "DataFrame"): "polars",
    ("polars", "LazyFrame"): "lazy",
    ("pyarrow", "Table"): "arrow",
    ("duckdb", "DuckDBPyRelation"): "duckdb",
}
_USUAL_ALIASES = {"pd": "pandas", "pl": "polars", "pa": "pyarrow"}
_LISTS = ("list", "List", "Sequence", "Iterable", "Collection")
_DICTS = ("dict", "Dict", "Mapping", "MutableMapping")
_SCALARS = ("str", "int", "float", "bool", "date", "datetime")
_MAX_ALIASES = 20
_SEE_LOCALS = frozenset("locals vars eval exec currentframe _getframe f_locals f_back getargvalues".split())


def wanted(names: Names, source: Source, annotation: ast.expr | None, depth: int = 0) -> InputType:
    """Return the form and the table library that an annotation asks for."""

    def inner(node: ast.expr) -> InputType:
        return wanted(names, source, node, depth + 1)

    def either(nodes: list[ast.expr]) -> InputType:
        return next((found for node in nodes if (found := inner(node)).form), InputType())

    if annotation is None or depth > _MAX_ALIASES:
        return InputType()
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        try:
            return inner(ast.parse(annotation.value.strip(), mode="eval").body)
        except SyntaxError:
            return InputType()
    if isinstance(annotation, ast.BinOp):
        return either([annotation.left, annotation.right])
    arguments: list[ast.expr] = []
    if isinstance(annotation, ast.Subscript):
        arguments = annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
        annotation = annotation.value
    ref = dotted(annotation)
    if ref is None:
        return InputType()
    resolved = names.resolve(source, ref)
    for statement in resolved.statements:
        if alias := getattr(statement.tree, "value", None):
            return wanted(names, statement.source, alias, depth + 1)
    # A name that only a type checker sees may have no import at all.
    unimported: list[Ref] = [] if resolved.statements else [(_USUAL_ALIASES.get(ref[0], ref[0]), *ref[1:])]
    for name in resolved.external or unimported:
        if reader := _READERS.get((name[0], name[-1])):
            return InputType("table", reader)
        if name[-1] in ("Optional", "Union", "Annotated"):
            return either(arguments[:1] if name[-1] == "Annotated" else arguments)
        if name[-1] in (*_LISTS, *_DICTS):
            element = either(arguments[-1:])
            return InputType(
                "list" if name[-1] in _LISTS else "dict", element.reader if element.form == "table" else None
            )
        if name[-1] in _SCALARS:
            return InputType("scalar")
    return InputType()


def unused_parameters(function: Function, candidates: list[str]) -> list[str]:
    """Return the `candidates` that the function never uses. In doubt, return none."""
    body = [s for s in function.body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
    if not candidates or function.args.kwarg or all(isinstance(s, ast.Pass | ast.Raise) for s in body):
        return []
    mentioned: set[str] = set()
    nodes: list[ast.AST] = [*body]
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Del):
            mentioned.add(node.id)
            if mentioned.issuperset(candidates):
                return []
        elif isinstance(node, ast.Attribute) and node.attr in _SEE_LOCALS:
            return []
        elif isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            mentioned.update(re.findall(r"\w+", str(node.value)))
        elif isinstance(node, ast.Call) and _runs_unseen_query(node):
            return []
        nodes += children(node)
    return [] if mentioned & _SEE_LOCALS else [name for name in candidates if name not in mentioned]


def _runs_unseen_query(call: ast.Call) -> bool:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    arguments = (*call.args, *(keyword.value for keyword in call.keywords))
    return name in QUERY_CALLS and not all(isinstance(argument, ast.Constant) for argument in arguments)
