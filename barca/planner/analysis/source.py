"""One Python file as a list of top-level statements, with the names that each binds and imports.

Nothing here depends on another file, so a parsed file is kept for as long as its bytes are the same.
"""

import ast
import marshal
import re
import symtable
import warnings
from collections.abc import Iterator
from functools import cached_property
from importlib.util import decode_source
from typing import Any, NamedTuple

from barca.errors import UsageError
from barca.planner.hashing import bytes_digest

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
ImportStatement = ast.Import | ast.ImportFrom
Ref = tuple[str, ...]
"""A dotted name as written: `lib.scale` is `("lib", "scale")`."""
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)
_LEAF_FIELDS = frozenset(("ctx", "op", "ops", "id", "arg", "attr", "type_comment"))
_POSTPONED = ("__future__", "annotations")


class Import(NamedTuple):
    name: str  # what it binds, or "*"
    level: int  # leading dots
    module: Ref  # the module that gets loaded
    target: Ref  # what `name` then stands for


class Statement:
    """A top-level statement. Each name of an import counts as a statement of its own."""

    __slots__ = (
        "binds",
        "imports",
        "is_import",
        "line",
        "local_imports",
        "position",
        "source",
        "text",
        "tree",
    )

    def __init__(self, source: "Source", tree: ast.stmt, text: str, line: int) -> None:
        self.source, self.tree, self.text, self.line = source, tree, text, line
        self.position = len(source.statements)
        self.is_import = isinstance(tree, ImportStatement)
        self.binds: list[str] = []
        self.imports: list[Import] = []
        self.local_imports: list[Import] = []  # those inside its functions and classes

    def variant(self, tree: ast.stmt, shown: ast.stmt | None = None) -> "Statement":
        """Return a statement in the same place with another tree, and with the text of `shown` or of it."""
        text = ast.unparse(ast.fix_missing_locations(shown or tree))
        other = Statement(self.source, tree, text, self.line)
        other.position, other.binds = self.position, self.binds
        other.imports, other.local_imports = self.imports, self.local_imports
        return other

    @property
    def decorators(self) -> list[Ref | None]:
        """The dotted name of each of a function's decorators, or None for one with no name."""
        decorators = self.tree.decorator_list if isinstance(self.tree, Function) else ()
        return [dotted(getattr(each, "func", each)) for each in decorators]

    @property
    def label(self) -> str:
        return self.binds[0] if self.binds else ""

    @property
    def rebinds(self) -> bool:
        """Whether another statement may bind one of its names to something else."""
        return not self.source.ambiguous.isdisjoint(self.binds)


class Source:
    def __init__(self, path: str, label: str, data: bytes) -> None:
        self.path, self.label, self.data = path, label, data
        self.digest = bytes_digest(data)
        self.statements: list[Statement] = []
        self.bindings: dict[str, list[Statement]] = {}
        self.declared_global: set[str] = set()
        self._attributes: dict[str, list[list[str]]] = {}
        module: ast.Module = self._compile(data, ast.PyCF_ONLY_AST)
        lines = source_text(data).split("\n")
        for tree in module.body:
            if not _is_main_guard(tree):
                self._add(tree, lines)
        self.imports = [i for s in self.statements for i in (*s.imports, *s.local_imports)]
        self.ambiguous = {"*"} | {
            name
            for name, binders in self.bindings.items()
            if binders[1:] and len({s.text if s.is_import else s for s in binders}) > 1
        }

    def attributes_of(self, name: str) -> list[list[str]]:
        """Return the attribute paths that follow `name` anywhere in the text."""
        if name not in self._attributes:
            paths = re.findall(rf"\b{re.escape(name)}\.([\w.]+)", source_text(self.data))
            self._attributes[name] = [path.split(".") for path in sorted(set(paths))]
        return self._attributes[name]

    @cached_property
    def decorators(self) -> set[Ref]:
        return {ref for statement in self.statements for ref in statement.decorators if ref}

    @cached_property
    def aliases(self) -> list[Import]:
        """The imports that give something another name."""
        return [each for each in self.imports if each.target and each.name != each.target[-1]]

    @cached_property
    def future_annotations(self) -> list[Statement]:
        """The import, if any, that turns the file's annotations into strings."""
        return [s for s in self.statements if s.imports and s.imports[0].target == _POSTPONED]

    @cached_property
    def exported(self) -> frozenset[object] | None:
        """`__all__`, if it is a list of literals that the file does nothing else with."""
        value = getattr(self.bindings["__all__"][0].tree, "value", None)
        if self.data.count(b"__all__") > 1 or not isinstance(value, ast.List | ast.Tuple):
            return None
        names = frozenset(item.value if isinstance(item, ast.Constant) else None for item in value.elts)
        return None if None in names else names

    @cached_property
    def code(self) -> bytes:
        """The marshalled module, which saves each worker from compiling it."""
        return marshal.dumps(self._compile(self.data, 0))

    def _compile(self, data: bytes, flags: int) -> Any:
        """Compile without optimisation, since PYTHONOPTIMIZE would make every check that asserts pass."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return compile(data, self.path, "exec", flags, dont_inherit=True, optimize=0)
        except SyntaxError as error:
            raise UsageError(
                f"{self.label}:{error.lineno or 1}: {type(error).__name__}: {error.msg}",
                "Correct the file, or leave it out with [discovery] exclude in barca.toml.",
            ) from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise UsageError(
                f"{self.label}: Python cannot compile it: {error}", "Simplify the file, and save it as UTF-8."
            ) from None

    def _add(self, tree: ast.stmt, lines: list[str]) -> None:
        if isinstance(tree, ImportStatement):
            for imported in _imports(tree):
                statement = Statement(self, tree, repr(imported._replace(module=())), tree.lineno)
                statement.binds, statement.imports = [imported.name], [imported]
                self._keep(statement)
            return
        decorators = tree.decorator_list if isinstance(tree, Definition) else []
        line = decorators[0].lineno if decorators else tree.lineno
        text = "\n".join(lines[line - 1 : tree.end_lineno])
        statement = Statement(self, tree, text, line)
        for node in walk_scope(tree):
            if isinstance(node, ImportStatement):
                statement.imports += _imports(node)
            else:
                statement.binds += _bound(node)
        statement.binds += [imported.name for imported in statement.imports]
        if "import" in text or "global" in text:
            classes = []
            for node in ast.walk(tree):
                if isinstance(node, ast.ClassDef):
                    classes.append(node.name)
                elif isinstance(node, ast.Global):
                    names = node.names + [mangled(name, owner) for name in node.names for owner in classes]
                    statement.binds += names
                    self.declared_global.update(names)
                elif isinstance(node, ImportStatement):
                    statement.local_imports += [i for i in _imports(node) if i not in statement.imports]
        if not self.statements and isinstance(tree, ast.Expr) and isinstance(tree.value, ast.Constant):
            statement.binds.append("__doc__")
        self._keep(statement)

    def _keep(self, statement: Statement) -> None:
        self.statements.append(statement)
        if not self._binds_the_same_package(statement):
            self._bind(statement)

    def _binds_the_same_package(self, statement: Statement) -> bool:
        """Return whether this is an `import a.c` after an `import a.b`, of which there may be thousands."""
        earlier = self.bindings.get(statement.label)
        if not (earlier and earlier[-1].text == statement.text) or "*" in self.bindings:
            return False
        return all(
            each.is_import and len(each.imports[0].target) < len(each.imports[0].module)
            for each in (earlier[-1], statement)
        )

    def _bind(self, statement: Statement) -> None:
        for name in dict.fromkeys(statement.binds):
            self.bindings.setdefault(name, []).append(statement)


_parsed: dict[str, Source] = {}


def parse(path: str, label: str, data: bytes) -> Source:
    source = _parsed.get(path)
    if source is None or source.data != data or source.label != label:
        source = _parsed[path] = Source(path, label, data)
    return source


def source_text(data: bytes) -> str:
    """Decode a source file. Before 3.14, Python accepts comments that are not UTF-8, so this does too."""
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeDecodeError):
        return decode_source(data.decode(errors="replace").encode())


def error_at(statement: Statement, at: ast.AST, cause: str, fix: str) -> UsageError:
    return UsageError(f"{statement.source.label}:{getattr(at, 'lineno', statement.line)}: {cause}", fix)


def dotted(node: ast.AST) -> Ref | None:
    """Return the dotted name if `node` consists only of a name and attributes."""
    attributes = []
    while type(node) is ast.Attribute:
        attributes.append(node.attr)
        node = node.value
    return (node.id, *reversed(attributes)) if type(node) is ast.Name else None


def children(node: ast.AST) -> list[ast.AST]:
    """Return a node's children, without operators and contexts, faster than `ast.iter_child_nodes`."""
    found: list[ast.AST] = []
    for field in node._fields:
        if field in _LEAF_FIELDS:
            continue
        value = getattr(node, field, None)
        if type(value) is list:
            if value:
                found += [item for item in value if isinstance(item, ast.AST)]
        elif value is not None and isinstance(value, ast.AST):
            found.append(value)
    return found


def walk_scope(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield `tree` and its descendants, without entering functions, classes or comprehension targets."""
    stack = [tree]
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, ast.comprehension):
            stack += [node.iter, *node.ifs]
        elif not isinstance(node, _SCOPES):
            stack += children(node)


def _bound(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, _NAMED):
        return [node.name] if node.name else []
    return [node.rest] if isinstance(node, ast.MatchMapping) and node.rest else []


def _imports(node: ImportStatement) -> list[Import]:
    if isinstance(node, ast.ImportFrom):
        module = tuple(node.module.split(".")) if node.module else ()
        return [
            Import(a.asname or a.name, node.level, module, module if a.name == "*" else (*module, a.name))
            for a in node.names
        ]
    names = [(alias.asname, tuple(alias.name.split("."))) for alias in node.names]
    return [Import(alias or path[0], 0, path, path if alias else path[:1]) for alias, path in names]


def _is_main_guard(tree: ast.stmt) -> bool:
    if not isinstance(tree, ast.If) or tree.orelse or not isinstance(test := tree.test, ast.Compare):
        return False
    sides = {dotted(side) or getattr(side, "value", None) for side in (test.left, *test.comparators)}
    return sides == {("__name__",), "__main__"} and isinstance(test.ops[0], ast.Eq)


def global_names(text: str) -> set[str]:
    """Return the global names that the bodies in a definition use."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tables = symtable.symtable(text, "<definition>", "exec").get_children()
    except (SyntaxError, RecursionError):
        return set(re.findall(r"\w+", text))  # compiling the file will say what is wrong with it
    names: set[str] = set()
    while tables:
        table = tables.pop()
        if isinstance(table, symtable.Function):
            names.update(table.get_globals())
        else:
            names.update(symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced())
        tables += table.get_children()
    return names


def free_in_comprehensions(tree: ast.AST) -> set[str]:
    """Return the names that comprehensions read and do not bind."""
    free: set[str] = set()
    waiting: list[tuple[ast.AST, set[str]]] = [(tree, set())]
    while waiting:
        node, bound = waiting.pop()
        if loops := getattr(node, "generators", None):
            bound = bound | {n.id for loop in loops for n in ast.walk(loop.target) if isinstance(n, ast.Name)}
        elif bound and isinstance(node, ast.Name) and node.id not in bound:
            free.add(node.id)
        waiting += [(child, bound) for child in ast.iter_child_nodes(node)]
    return free


def mangled(name: str, owner: str) -> str:
    """Apply Python's name mangling: inside `class A`, `__x` means `_A__x`."""
    return f"_{owner.lstrip('_')}{name}" if name.startswith("__") and not name.endswith("__") else name
