"""Find the code of a generated node, and hash it together with the values that it closed over.

A nested function is analysed as if it were a top-level statement, so a node reaches what its own function
uses, and not the rest of its factory or loop.
"""

import ast
from bisect import bisect_right
from copy import copy

from msgspec import Struct, structs

from barca.errors import UsageError
from barca.planner.analysis.names import NODE_KINDS, Names
from barca.planner.analysis.reach import Code, Reach
from barca.planner.analysis.source import Function, Source, Statement, dotted
from barca.planner.hashing import digest


class Part(Struct, frozen=True):
    """Project code among a node's values: a function at this line, a class by its name, or a whole file."""

    path: str
    line: int = 0
    name: str = ""
    variables: tuple[str, ...] = ()  # a function's free variables


class Closure(Struct, frozen=True):
    """What an import showed of a generated node's function."""

    values: dict[str, str]  # the digest of each free variable and default argument
    parts: tuple[Part, ...]  # the function itself comes first, if it is the project's
    libraries: frozenset[str]
    is_complete: bool  # False if a value could not be hashed, such as a connection
    may_memoize: bool

    @property
    def digest(self) -> str:
        return digest("closure/1", *[text for pair in self.values.items() for text in pair])


class NestedCode:
    """Builds the `Code` of one file's generated nodes. Nodes that differ only in values share the work."""

    def __init__(self, names: Names, reach: Reach) -> None:
        self._names, self._reach = names, reach
        self._shared: dict[object, Code] = {}

    def of(self, closure: Closure, signature: Statement, declaring: Statement) -> Code:
        """Return the code of a node that the top-level statement `declaring` made."""
        made_by = [] if closure.is_complete else [declaring]
        key = (closure.parts, closure.libraries, closure.may_memoize, signature.text, *made_by)
        if key not in self._shared:
            self._shared[key] = self._without_values(closure, signature, made_by)
        code, values = self._shared[key], closure.digest
        return structs.replace(
            code, parts=code.parts | closure.values, identity=digest(code.identity, values), closure=values
        )

    def _without_values(self, closure: Closure, signature: Statement, made_by: list[Statement]) -> Code:
        statements, enclosing, may_memoize = [], [], closure.may_memoize
        for part in closure.parts:
            source = self._names.modules.source(part.path)
            if not part.line:
                found = source.bindings.get(part.name, source.statements)
                may_memoize |= any(self._names.facts(each).defines for each in found)
                statements += found
                continue
            outer = statement_at(source, part.line)
            enclosing.append((source.path, outer.line))
            for function in _functions_at(outer, part):
                if function is outer.tree:
                    statements.append(outer)
                else:
                    self._reject_lost_decorators(outer, function)
                    statements.append(_as_statement(outer, function, part.variables))
                    may_memoize |= self._changes_its_values(outer, function, part.variables)
        is_own = statements and isinstance(statements[0].tree, Function)
        step, *others = statements if is_own else [signature, *statements]
        code = self._reach.of_generated(step, [*others, *made_by], closure.libraries)
        if may_memoize:  # a step may then get what another one read, which a worker notes under these places
            places = frozenset(code.places).union(enclosing)
            return structs.replace(code, places=places, memoizing=places)
        return code

    def _reject_lost_decorators(self, outer: Statement, function: Function | ast.Lambda) -> None:
        """Reject a decorator above Barca's: the node would run the function as it was before that one."""
        names, above = self._names, None
        for each in getattr(function, "decorator_list", ()):
            ref = dotted(each.func if isinstance(each, ast.Call) else each)
            kind = ref and names.barca_name(names.resolve_in(outer, ref))
            if kind in NODE_KINDS and above:
                raise UsageError(
                    f"{outer.source.label}:{above.lineno}: this decorator would not apply to the node",
                    f"In a loop or a factory, put it below @{kind}.",
                )
            if not kind and ref != ("staticmethod",):
                above = each

    def _changes_its_values(
        self, outer: Statement, function: Function | ast.Lambda, variables: tuple[str, ...]
    ) -> bool:
        """Return whether a function may store something in a free variable or a default argument."""
        given = function.args
        defaulted = [*given.args[len(given.args) - len(given.defaults) :], *given.kwonlyargs]
        kept = {*variables, *(each.arg for each in defaulted)}
        if any(isinstance(node, ast.Nonlocal) for node in ast.walk(function)):
            return True
        as_globals = outer.variant(_definition("function", _arguments(()), _body(function)))
        return any(ref[0] in kept for ref in self._names.facts(as_globals).changes_later)


def statement_at(source: Source, line: int) -> Statement:
    """Return the top-level statement that holds this line."""
    return source.statements[max(bisect_right(source.statements, line, key=lambda each: each.line) - 1, 0)]


def _functions_at(outer: Statement, part: Part) -> list[Function | ast.Lambda]:
    """Return the function that starts at the part's line. One line may have several lambdas."""
    return [
        node
        for statement in outer.source.statements
        if statement.line == outer.line
        for node in ast.walk(statement.tree)
        if isinstance(node, Function | ast.Lambda) and getattr(node, "name", "<lambda>") == part.name
        if min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == part.line
    ]


def _as_statement(outer: Statement, function: Function | ast.Lambda, variables: tuple[str, ...]) -> Statement:
    """Return a function as a statement, without its decorators and defaults, which are hashed by value."""
    arguments = copy(function.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    tree = _definition(getattr(function, "name", "lambda_"), arguments, _body(function))
    if isinstance(function, ast.AsyncFunctionDef):
        tree = ast.AsyncFunctionDef(**vars(tree))
    # In this text the free variables are parameters of an outer function, and so are not taken for globals.
    statement = outer.variant(tree, _definition("outer", _arguments(variables), [tree]))
    statement.line, statement.binds, statement.imports = function.lineno, [tree.name], []
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(function)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    statement.local_imports = [each for each in outer.local_imports if each.name in imported]
    return statement


def _body(function: Function | ast.Lambda) -> list[ast.stmt]:
    return [ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body


def _arguments(names: tuple[str, ...]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _definition(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> Function:
    tree = ast.parse(f"def {name}(): pass").body[0]
    assert isinstance(tree, ast.FunctionDef)
    tree.args, tree.body = arguments, body
    return tree
