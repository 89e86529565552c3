"""Merely reading an iterator changes it. Which code reads through something, and which may make one."""

import ast

from barca.planner.analysis.shapes import VALUE_MAKERS, last_name
from barca.planner.analysis.source import Function, Ref, Statement, dotted, walk_scope

READERS = frozenset((ast.For, ast.comprehension, ast.Call, ast.Compare, ast.Starred, ast.Assign))
_READ_THROUGH = frozenset("all any dict fromkeys frozenset join list max min set sorted sum tuple".split())
_MAKE_NONE = (
    VALUE_MAKERS
    | _READ_THROUGH
    | frozenset(
        "abs round range format get items keys values lower upper strip replace split splitlines "
        "read read_text readlines load loads safe_load listdir fetchall tolist to_list array DataFrame "
        "Series Timestamp Timedelta date_range period_range arange linspace read_parquet col lit "
        "defaultdict OrderedDict partitions collect asset_ref".split()
    )
)
"""Calls known not to return a new iterator. Any other may."""


def read_through(node: ast.AST) -> list[Ref]:
    """The names in whatever one of the `READERS` loops over, unpacks or searches."""
    parts: list[ast.expr]
    if isinstance(node, ast.For | ast.comprehension):
        parts = [node.iter]
    elif isinstance(node, ast.Call) and last_name(node.func) in _READ_THROUGH:
        compares = last_name(node.func) in ("max", "min") and len(node.args) > 1
        parts = [] if compares else node.args
    elif isinstance(node, ast.Compare) and any(isinstance(op, ast.In | ast.NotIn) for op in node.ops):
        parts = node.comparators
    elif isinstance(node, ast.Starred) or (
        isinstance(node, ast.Assign) and any(isinstance(each, ast.Tuple | ast.List) for each in node.targets)
    ):
        parts = [node.value]
    else:
        return []
    return [ref for part in parts for inner in ast.walk(part) if (ref := dotted(inner))]


def may_make_iterator(statement: Statement, own: set[str]) -> bool:
    """Whether what it binds may be a new iterator, or hold one. `own` are calls into the project."""
    tree = statement.tree
    if isinstance(tree, Function):
        return bool(statement.binds[1:])  # through `global`
    nodes = tree.body if isinstance(tree, ast.ClassDef) else walk_scope(tree)
    waiting: list[ast.AST] = [
        node.value for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
    ]
    make_none = _MAKE_NONE - own
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Call) and last_name(node.func) in make_none:
            waiting += [each.value for each in node.keywords if last_name(node.func) == "dict"]
        elif isinstance(node, ast.Call | ast.GeneratorExp):
            return True
        elif not isinstance(node, ast.comprehension | ast.Lambda | ast.JoinedStr):
            waiting += ast.iter_child_nodes(node)
    return False
