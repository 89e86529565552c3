"""The names inside strings that a library looks up: in annotations, queries and formulas."""

import ast
import re
from collections.abc import Iterator

from barca.planner.analysis.shapes import last_name
from barca.planner.analysis.source import Ref

_DOTTED = r"\w+(?:\.\w+)*"
_FORMULA = re.compile(r"[^\n'\"~]*[\w)] *~ *[\w(].*")
_GENERICS = frozenset("Union Optional Annotated list List dict Dict tuple Tuple Sequence Mapping".split())


def in_query(text: str) -> list[Ref]:
    """As in `x > @limits.LOW`."""
    return _refs(rf"(?<!\w)@(?!\d)({_DOTTED})", text)


def is_formula(text: str) -> bool:
    """Such as `y ~ scale(x)`, whose names a statistics library looks up among its caller's."""
    return "(" in text and bool(_FORMULA.fullmatch(text))


def in_formula(text: str) -> list[Ref]:
    """What it calls, and its dotted names. The rest may be columns."""
    found = re.findall(rf"({_DOTTED})(\(?)", text)
    return [tuple(name.split(".")) for name, called in found if called or "." in name]


def in_annotation(annotation: ast.AST) -> Iterator[Ref]:
    waiting = [annotation]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _refs(_DOTTED, node.value)
        elif not isinstance(node, ast.Call) and last_name(getattr(node, "value", node)) != "Literal":
            waiting += ast.iter_child_nodes(node)


def is_type_alias(assignment: ast.Assign | ast.AnnAssign) -> bool:
    if isinstance(assignment, ast.AnnAssign) and last_name(assignment.annotation) == "TypeAlias":
        return True
    return isinstance(assignment.value, ast.Subscript) and last_name(assignment.value.value) in _GENERICS


def _refs(pattern: str, text: str) -> list[Ref]:
    return [tuple(name.split(".")) for name in re.findall(pattern, text)]
