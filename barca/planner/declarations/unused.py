"""Which parameters a function never uses. Where that cannot be told, none is reported."""

import ast
import re

from barca.planner.analysis.facts import QUERY_CALLS
from barca.planner.analysis.source import Function, children

_SEE_LOCALS = frozenset("locals vars eval exec currentframe _getframe f_locals f_back getargvalues".split())


def unused_parameters(function: Function, candidates: list[str]) -> list[str]:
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
