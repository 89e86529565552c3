"""Questions that syntax alone answers: what a statement creates, what it iterates over, what strings name."""

import ast
import re
from collections.abc import Iterator

from barca.planner.analysis.source import Function, Ref, Statement, dotted, walk_scope

CONTAINERS = ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp
STATELESS_DECORATORS = frozenset(
    "staticmethod classmethod property setter dataclass contextmanager asynccontextmanager wraps overload "
    "abstractmethod override".split()
)
"""Decorators known not to remember what their function returned."""
VALUE_MAKERS = frozenset(
    "Path PurePath resolve absolute abspath dirname join date datetime timedelta Decimal compile getLogger "
    "getenv TypeVar bool float int len str".split()
)
"""Calls whose result cannot be changed in a way that a step's result would show."""
_CONTAINER_TYPES = frozenset(["dict", "list", "set", "sorted", "defaultdict", "OrderedDict"])
_PLAIN_BASES = frozenset(
    "object Exception ValueError RuntimeError ABC Enum IntEnum StrEnum NamedTuple TypedDict Protocol "
    "BaseModel str int".split()
)
_MAKE_STATE = CONTAINERS | ast.GeneratorExp | ast.Lambda | ast.NamedExpr
CONSUMING_NODES = frozenset((ast.For, ast.comprehension, ast.Call, ast.Compare, ast.Starred, ast.Assign))
_CONSUMING_CALLS = frozenset("all any dict fromkeys frozenset join list max min set sorted sum tuple".split())
_RETURN_NO_ITERATOR = (
    VALUE_MAKERS
    | _CONSUMING_CALLS
    | frozenset(
        "abs round range format get items keys values lower upper strip replace split splitlines "
        "read read_text readlines load loads safe_load listdir fetchall tolist to_list array DataFrame "
        "Series Timestamp Timedelta date_range period_range arange linspace read_parquet col lit "
        "defaultdict OrderedDict partitions collect asset_ref".split()
    )
)
"""Calls known not to return a new iterator. Any other may."""
_DOTTED = r"\w+(?:\.\w+)*"
_FORMULA = re.compile(r"[^\n'\"~]*[\w)] *~ *[\w(].*")
_GENERICS = frozenset("Union Optional Annotated list List dict Dict tuple Tuple Sequence Mapping".split())


def shape_of(tree: ast.stmt) -> str:
    """Classify the object that a top-level statement creates, which decides what could change it later.

    - `constant`: a literal.
    - `value`: made only of other names and of things that never change.
    - `container`: a new list, dict or set.
    - `function`, `class`: a definition with no state of its own.
    - `object`: any other definition.
    - `other`: everything else.
    """
    if isinstance(tree, Function):
        return "object" if tree.decorator_list else "function"
    if isinstance(tree, ast.ClassDef):
        return "class" if _is_plain_class(tree) else "object"
    if isinstance(tree, ast.AugAssign):
        return "container"
    value = assigned_value(tree)
    if value is None:
        return "other"
    if isinstance(value, ast.Constant):
        return "constant"
    built = isinstance(value, ast.Call) and last_name(value.func) in _CONTAINER_TYPES
    return "container" if built or isinstance(value, CONTAINERS) else "value" if _is_value(value) else "other"


def assigned_value(tree: ast.stmt) -> ast.expr | None:
    """Return the right-hand side if the statement is `name = value`."""
    if not isinstance(tree, ast.Assign | ast.AnnAssign):
        return None
    targets = tree.targets if isinstance(tree, ast.Assign) else [tree.target]
    return tree.value if all(isinstance(target, ast.Name) for target in targets) else None


def is_stateless_library_name(name: str) -> bool:
    return name in VALUE_MAKERS or name in _PLAIN_BASES or name == "__name__"


def last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _is_value(expression: ast.AST) -> bool:
    return not any(
        last_name(node.func) not in VALUE_MAKERS
        if isinstance(node, ast.Call)
        else isinstance(node, _MAKE_STATE)
        for node in ast.walk(expression)
    )


def _is_plain_class(tree: ast.ClassDef) -> bool:
    return not tree.keywords and all(
        isinstance(member, Function) or _is_value(member) for member in tree.body
    )


def consumed_names(node: ast.AST) -> list[Ref]:
    """Return the names in what one of the `CONSUMING_NODES` loops over, unpacks or searches.

    This matters because merely reading an iterator changes it.
    """
    parts: list[ast.expr]
    if isinstance(node, ast.For | ast.comprehension):
        parts = [node.iter]
    elif isinstance(node, ast.Call) and last_name(node.func) in _CONSUMING_CALLS:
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
    """Return whether the statement may bind a new iterator, or hold one. `own` are project calls."""
    tree = statement.tree
    if isinstance(tree, Function):
        return bool(statement.binds[1:])  # through `global`
    nodes = tree.body if isinstance(tree, ast.ClassDef) else walk_scope(tree)
    waiting: list[ast.AST] = [
        node.value for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
    ]
    return_no_iterator = _RETURN_NO_ITERATOR - own
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Call) and last_name(node.func) in return_no_iterator:
            waiting += [each.value for each in node.keywords if last_name(node.func) == "dict"]
        elif isinstance(node, ast.Call | ast.GeneratorExp):
            return True
        elif not isinstance(node, ast.comprehension | ast.Lambda | ast.JoinedStr):
            waiting += ast.iter_child_nodes(node)
    return False


def names_in_query(text: str) -> list[Ref]:
    """Return the variables that a pandas query names, as in `x > @limits.LOW`."""
    return _refs(rf"(?<!\w)@(?!\d)({_DOTTED})", text)


def is_formula(text: str) -> bool:
    """Return whether the text is a formula such as `y ~ scale(x)`, whose names a library looks up."""
    return "(" in text and bool(_FORMULA.fullmatch(text))


def names_in_formula(text: str) -> list[Ref]:
    """Return the functions that a formula calls, and its dotted names. The rest may be columns."""
    found = re.findall(rf"({_DOTTED})(\(?)", text)
    return [tuple(name.split(".")) for name, called in found if called or "." in name]


def names_in_annotation(annotation: ast.AST) -> Iterator[Ref]:
    """Yield the names inside the quoted parts of an annotation."""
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
