"""What one top-level statement says: its normalised digest, the names it uses, and what it changes.

Every answer errs towards "uses" and "changes": an extra dependency costs a recomputation, and a
missed one is a stale result.
"""

import ast
import copy
import re
import symtable
import warnings
from collections.abc import Iterable

from barca.planner.hashing import digest
from barca.planner.source import Definition, Function, Ref, Statement, dotted

PURE_BUILTINS = frozenset(
    "abs all any bool chr dict divmod enumerate float format frozenset int len list max min ord range "
    "repr reversed round set sorted str sum tuple zip".split()
)
PURE_METHODS = frozenset(
    "capitalize copy count endswith format get index isoformat items join keys ljust lower lstrip "
    "removeprefix removesuffix replace rjust rstrip split splitlines startswith strftime strip title "
    "upper values weekday zfill".split()
)
QUERY_CALLS = frozenset(
    "sql execute executemany query from_query eval table view read_sql read_sql_query SQLContext".split()
)
"""Calls that look variables up by the names in a string."""
_MUTATORS = frozenset(
    "add append appendleft clear discard extend insert pop popitem remove reverse "
    "setdefault sort update".split()
)
_ONLY_REPORT = frozenset(["print", "debug", "info", "warn", "warning", "error", "exception", "critical"])
_SETTER = re.compile(r"(set|use|seed|manual_seed|register|configure|enable|disable|load_dotenv)(_|err|$)")
_KEEP_NOTHING = frozenset(
    "staticmethod classmethod property setter dataclass contextmanager asynccontextmanager wraps overload "
    "abstractmethod override".split()
)
"""Decorators known not to remember what their function returned."""
_CONTAINERS = ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp
_CONTAINER_TYPES = frozenset(["dict", "list", "set", "sorted", "defaultdict", "OrderedDict"])
_WORD = re.compile(r"[^\W\d]\w*")
ANYTHING: Ref = ("",)
"""Stands for an object that is changed but has no plain name, as in `a["x"]["y"] = 1`."""


class Facts:
    """`dropped` are the positions of Barca's own decorators, whose arguments count on their own terms."""

    def __init__(self, statement: Statement, dropped: tuple[int, ...]) -> None:
        self.uses: set[Ref] = set()
        self.runs: set[Ref] = set()  # called, or passed to a call, while the module is imported
        self.passes: set[Ref] = set()  # of those, the ones passed
        self.changes: set[Ref] = set()  # changed in place while the module is imported
        self.changes_later: set[Ref] = set()  # changed in place when its functions are called
        self.words: set[str] = set()  # in its strings, and the fields of its classes
        self.queries = False
        self.remembers = False  # may keep what it computed from one call to the next
        tree = statement.tree
        if isinstance(tree, ast.Import | ast.ImportFrom):
            self.digest, self.shape = digest(statement.text), "import"
            return
        if dropped and isinstance(tree, Function):
            tree = copy.copy(tree)
            tree.decorator_list = [d for i, d in enumerate(tree.decorator_list) if i not in dropped]
        self.digest = digest(ast.dump(tree))
        self.shape = _shape(tree)
        self._own_decorators = tree.decorator_list if dropped and isinstance(tree, Function) else []
        self._visible: set[str] | None = None
        if isinstance(tree, Definition):
            self._visible = _global_names(statement.text) | {i.name for i in statement.local_imports}
        self._visit(tree, later=False, running=False)
        if statement.binds == ["_"] and self.runs and self.shape == "other":
            self.changes.add(ANYTHING)  # the result is thrown away, so the call is there for its effect

    def _visit(self, node: ast.AST, later: bool, running: bool) -> None:
        if isinstance(node, ast.Constant):
            if isinstance(node.value, str):
                self.words.update(_WORD.findall(node.value))
            return
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self._change(node.value, later)
        if isinstance(node, ast.Name | ast.Attribute) and (ref := dotted(node)):
            if not later or self._is_global(ref):
                self.uses.add(ref)
                if running:
                    self.runs.add(ref)
            return
        if isinstance(node, Definition | ast.Lambda):
            self._visit_definition(node, later, running)
            return
        if isinstance(node, ast.Call):
            running = self._note_call(node, later) or running
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            self._note_bare_call(node.value, later)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            self._change(node.target, later)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            self.remembers = True
        for child in ast.iter_child_nodes(node):
            self._visit(child, later, running)

    def _visit_definition(self, node: Definition | ast.Lambda, later: bool, running: bool) -> None:
        if not isinstance(node, ast.Lambda):
            for decorator in node.decorator_list:
                self._visit(decorator, later, running=not later)
                name = _last_name(decorator.func if isinstance(decorator, ast.Call) else decorator)
                self.remembers |= name not in _KEEP_NOTHING and decorator not in self._own_decorators
            for parameter in getattr(node, "type_params", ()):
                self._visit(parameter, later, running)
        if isinstance(node, ast.ClassDef):
            for base in (*node.bases, *node.keywords):
                self._visit(base, later, running=not later)
            for member in node.body:
                if isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name):
                    self.words.add(member.target.id)
                self._visit(member, later, running)
            return
        self._visit(node.args, later, running)
        defaults = (*node.args.defaults, *node.args.kw_defaults)
        self.remembers |= any(isinstance(default, _CONTAINERS) for default in defaults)
        if isinstance(node, ast.Lambda):
            self._visit(node.body, later, running)
            return
        if node.returns:
            self._visit(node.returns, later, running)
        # A function inside a function may keep results in a variable of the outer one.
        self.remembers |= later and any(
            isinstance(inner, ast.Subscript) and isinstance(inner.ctx, ast.Store) for inner in ast.walk(node)
        )
        for child in node.body:
            self._visit(child, later=True, running=False)

    def _note_call(self, call: ast.Call, later: bool) -> bool:
        """Returns whether the call runs at import and could change what it is given."""
        name, method = _last_name(call.func), isinstance(call.func, ast.Attribute)
        self.queries |= name in QUERY_CALLS
        if isinstance(call.func, ast.Attribute) and name in _MUTATORS:
            self._change(call.func.value, later)
        elif _SETTER.match(name) and name != "set" and not later:
            self.changes.add(ANYTHING)
        if later or name in _ONLY_REPORT or name in (PURE_METHODS if method else PURE_BUILTINS):
            return False
        self.passes.update(filter(None, map(dotted, (*call.args, *(k.value for k in call.keywords)))))
        return True

    def _note_bare_call(self, call: ast.Call, later: bool) -> None:
        """A call whose result is dropped is made for its effect."""
        name = _last_name(call.func)
        if name in _ONLY_REPORT or (name in _MUTATORS and isinstance(call.func, ast.Attribute)):
            return
        if later:
            self._change(call.func, later)
        else:
            self.changes.add(ANYTHING)

    def _change(self, target: ast.AST, later: bool) -> None:
        if not later:
            self.changes.add(dotted(target) or ANYTHING)
            return
        while not (ref := dotted(target)):
            if isinstance(target, ast.Attribute | ast.Subscript):
                target = target.value
            elif isinstance(target, ast.Call) and dotted(target.func):
                target = target.func
            else:
                return
        if self._is_global(ref):
            self.changes_later.add(ref)
        self.remembers |= ref[0] == "cls"

    def _is_global(self, ref: Ref) -> bool:
        return self._visible is None or ref[0] in self._visible


_known: dict[tuple[str, int, tuple[int, ...]], Facts] = {}


def facts_of(statement: Statement, dropped: tuple[int, ...]) -> Facts:
    """Kept by text, so that an edit to one function leaves the rest of its file analysed."""
    key = (statement.text, statement.tree.col_offset, dropped)
    facts = _known.get(key)
    if facts is None:
        facts = _known[key] = Facts(statement, dropped)
    return facts


def _global_names(text: str) -> set[str]:
    """The names that the bodies in a definition look up outside themselves."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tables = symtable.symtable(text, "<definition>", "exec").get_children()
    except SyntaxError:
        return set(_WORD.findall(text))  # compiling the file will say what is wrong with it
    names: set[str] = set()
    while tables:
        table = tables.pop()
        names.update(table.get_globals() if isinstance(table, symtable.Function) else table.get_identifiers())
        tables += table.get_children()
    return names


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _shape(tree: ast.stmt) -> str:
    if isinstance(tree, Definition):
        return "function" if isinstance(tree, Function) and not tree.decorator_list else "object"
    if isinstance(tree, ast.AugAssign):
        return "container"
    if not isinstance(tree, ast.Assign | ast.AnnAssign) or tree.value is None:
        return "other"
    targets: Iterable[ast.expr] = tree.targets if isinstance(tree, ast.Assign) else [tree.target]
    if not all(isinstance(target, ast.Name) for target in targets):
        return "other"
    if isinstance(tree.value, ast.Constant):
        return "constant"
    built = isinstance(tree.value, ast.Call) and _last_name(tree.value.func) in _CONTAINER_TYPES
    return "container" if built or isinstance(tree.value, _CONTAINERS) else "other"
