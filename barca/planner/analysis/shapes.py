"""What sort of object a top-level statement makes, which decides what could change it afterwards.

- `constant`: a literal. `value`: made only of other names and of things that never change.
- `container`: a new list, dict or set.
- `function`, `class`: a definition with no state of its own. `object`: any other definition.
- `other`: everything else.
"""

import ast

from barca.planner.analysis.source import Function

CONTAINERS = ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp
KEEP_NOTHING = frozenset(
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


def shape_of(tree: ast.stmt) -> str:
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
    """The right-hand side of `name = value`."""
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
