"""Facts about one top-level statement: its normalised digest, the names it uses, and what it changes.

Every answer errs towards "uses" and "changes": an extra dependency costs a recomputation, and a missed one
is a stale result. Nothing here recurses, since a method chain or a sum may be deep.
"""

import ast
import re
from functools import cached_property
from typing import Any

from barca.planner.analysis.libraries import is_setter
from barca.planner.analysis.source import (
    Definition,
    Function,
    Ref,
    Statement,
    children,
    dotted,
    free_in_comprehensions,
    global_names,
    mangled,
)
from barca.planner.analysis.syntax import (
    CONSUMING_NODES,
    CONTAINERS,
    STATELESS_DECORATORS,
    consumed_names,
    is_formula,
    is_type_alias,
    last_name,
    names_in_annotation,
    names_in_formula,
    names_in_query,
    shape_of,
)
from barca.planner.hashing import digest

PURE_BUILTINS = frozenset(
    "abs all any bool chr dict divmod enumerate float format frozenset int len list max min ord range "
    "repr reversed round set sorted str sum tuple zip".split()
)
PURE_METHODS = frozenset(
    "capitalize copy count endswith format fromkeys get index isoformat items join keys ljust lower lstrip "
    "removeprefix removesuffix replace rjust rstrip split splitlines startswith strftime strip title "
    "total_seconds upper values weekday zfill".split()
)
QUERY_CALLS = frozenset(
    "sql execute executemany query from_query eval table view read_sql read_sql_query SQLContext".split()
)
"""Calls that look variables up by the names in a string."""
_SQL_CALLS = QUERY_CALLS - {"table", "view", "read_sql", "read_sql_query", "SQLContext"}
CALL_THEIR_ARGUMENT = frozenset(
    "agg aggregate apply applymap assign map map_batches map_elements map_groups max min parallel_map "
    "pipe reduce sort sort_values sorted starmap sub submit transform".split()
)
"""Calls that run a function which they are given, and do not return it."""
_MUTATORS = frozenset(
    "add append appendleft clear discard extend insert pop popitem remove reverse "
    "setdefault sort update".split()
)
_LOGGING_CALLS = frozenset(["print", "debug", "info", "warn", "warning", "error", "exception", "critical"])
_WORD = re.compile(r"[^\W\d]\w*")
ANYTHING: Ref = ("",)
"""A placeholder for an object that is changed but has no plain name, as in `a["x"]["y"] = 1`."""

# When a piece of a statement is evaluated: at import, at import inside a call, or in a function's body.
_AT_IMPORT, _IN_CALL, _IN_FUNCTION = range(3)
_Pieces = list[tuple[ast.AST, int]]
# Built once, since every node is tested against them.
_ACCESSORS, _SCOPES = ast.Attribute | ast.Subscript, Definition | ast.Lambda
_DEFINITIONS = frozenset((ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))
_PLAIN_NODES = frozenset(
    (
        *(
            ast.arguments,
            ast.arg,
            ast.keyword,
            ast.Return,
            ast.If,
            ast.IfExp,
            ast.BinOp,
            ast.BoolOp,
            ast.UnaryOp,
        ),
        *(ast.Dict, ast.List, ast.Tuple, ast.JoinedStr, ast.FormattedValue),
    )
)
"""Common nodes that say nothing themselves, so that `_visit` can go straight to their children."""
_SAME_PATH = ("Path", "resolve", "absolute", "abspath", "realpath")
_ASSIGNMENTS, _OUTER_NAMES = ast.Assign | ast.AnnAssign, ast.Global | ast.Nonlocal


class Facts:
    """The result of analysing one statement's syntax, without looking at any other statement.

    `barca_decorators` are the positions of Barca's own decorators, which are left out since their arguments
    are hashed separately. `pure_names` are the names in this file that can be called without side effects.
    Docstrings are left out unless `documented` is set.
    """

    def __init__(
        self,
        statement: Statement,
        barca_decorators: tuple[int, ...],
        pure_names: frozenset[str],
        wrappers: bool = True,
        documented: bool = False,
    ) -> None:
        self.uses: set[Ref] = set()
        self.calls: set[Ref] = set()  # of those, the ones that it calls, at import or later
        self.holds: set[Ref] = set()  # and the ones that it does anything else with
        self.keeps: set[Ref] = set()  # of those, the ones not merely handed to a call that runs them
        self.attributes: set[str] = set()  # that it looks up on what has no plain name
        self.consumes: set[Ref] = set()  # iterated over while the module is imported
        self.hints: set[Ref] = set()  # quoted in its functions' annotations
        self.annotated: set[str] = set()  # its functions and classes that have annotations
        self.runs: set[Ref] = set()  # called, or passed to a call, while the module is imported
        self.passes: set[Ref] = set()  # of those, the ones passed
        self.assumed_pure: set[Ref] = (
            set()
        )  # methods called at import whose names, like `get`, suggest no effect
        self.decorators: set[Ref] = set()  # applied while the module is imported
        self.changes: set[Ref] = set()  # changed in place while the module is imported
        self.changes_later: set[Ref] = set()  # changed in place when its functions are called
        self.assigns: set[Ref] = set()  # attributes that it sets, now or later
        self.defines: set[str] = set()  # its functions and methods
        self.words: set[str] = set()  # in its strings, and the fields of its classes
        self.quoted: set[Ref] = set()  # what its strings name as code: `x > @limits.LOW`, `y ~ scale(x)`
        self.queries = False
        self.computed_queries: list[Ref | None] = []  # the variable, if any, of each non-literal query
        self.docstrings: list[Definition] = []  # the definitions that have one
        self.location_uses = 0  # how often it reads `__name__` or `__file__`, other than to name a logger
        self.folder_uses = 0  # of those, how often it takes only the folder of `__file__`
        self.parameters: list[str] = []  # of a top-level function
        self._documented = documented
        self._only_run: set[ast.AST] = set()
        self.may_memoize = False  # may keep what it computed from one call to the next
        self.patches = False  # may set an attribute of anything that it is given
        self.calls_argument = False
        self.loops_over_names = True  # each comprehension, if any, reads a plain name
        self._loop_variables: set[str] = set()
        self._loops = 0
        self._classes: list[str] = []
        self._arguments = (statement, barca_decorators, pure_names)
        self._pure_names, self._wrappers, self._has_wrapper = pure_names, wrappers, False
        tree = statement.tree
        if statement.is_import:
            self.digest = self.nameless_digest = digest(statement.text)
            self.shape = "import"
            return
        text = statement.text
        if barca_decorators and isinstance(tree, Function):
            # Without its decorators, which halves the parsing of a small step.
            text = text.split("\n", tree.lineno - statement.line)[-1]
            tree = type(tree)(**vars(tree))
            tree.decorator_list = [d for i, d in enumerate(tree.decorator_list) if i not in barca_decorators]
        parameters = [*tree.args.args, *tree.args.kwonlyargs] if isinstance(tree, Function) else []
        self.digest = self.nameless_digest = _syntax_digest(tree, documented, parameters)
        if isinstance(tree, Function):
            self.parameters = [each.arg for each in parameters]
            self.digest = digest(tree.name, self.digest, *self.parameters)
        self.shape = shape_of(tree)
        self._own_decorators = tree.decorator_list if barca_decorators and isinstance(tree, Function) else []
        self._definition = text if isinstance(tree, Definition) else None
        may_mean_others = "global" in text or "class" in text or statement.local_imports
        self._surely_local = () if may_mean_others else self.parameters
        self._walk(tree)
        if self._loops > 1:
            self._add_hidden_globals(tree)
        if self._classes and "__" in text:
            self._add_mangled_names()
        self.runs_items = any(ref[0] in self._loop_variables for ref in self.runs)  # `[f() for f in ALL]`
        is_discarded = statement.binds == ["_"] and not isinstance(tree, Definition)
        if self.runs and (is_discarded or (isinstance(tree, ast.Expr) and not self.changes)):
            self.changes.add(ANYTHING)

    @property
    def has_effects(self) -> bool:
        """Whether the statement calls or changes anything while the module is imported."""
        return bool(self.runs or self.changes or self.decorators or self.assumed_pure)

    @cached_property
    def as_decorator(self) -> "Facts | None":
        """The facts of a decorator without its wrapper function, which does not run at import."""
        return Facts(*self._arguments, wrappers=False) if self._has_wrapper else None

    @cached_property
    def documented(self) -> "Facts":
        """The same facts including docstrings, for code that reads them."""
        return Facts(*self._arguments, documented=True) if self.docstrings else self

    @cached_property
    def names(self) -> set[str]:
        """Every name and attribute in the statement, and the dunder names in its strings."""
        special = (word for word in self.words if word.startswith("__"))
        return self.attributes.union(*self.uses, special)

    @property
    def shows_parameters(self) -> bool:
        """Whether the function may see its parameters' names, or also uses one as a global name."""
        return any(ref[0] in ("locals", "dir", *self.parameters) for ref in self.uses)

    @property
    def defines_a_class(self) -> bool:
        return bool(self._classes)

    @cached_property
    def _visible(self) -> set[str]:
        """The global names that a definition uses. Finding them takes a second parse of its text."""
        return global_names(self._definition or "") | {i.name for i in self._arguments[0].local_imports}

    def _walk(self, tree: ast.stmt) -> None:
        waiting: _Pieces = [(tree, _AT_IMPORT)]
        while waiting:
            waiting += self._visit(*waiting.pop())

    def _add_hidden_globals(self, tree: ast.stmt) -> None:
        """Add the globals that `symtable` misses, from Python 3.12, if a loop variable shares the name."""
        if self._definition is None:
            return
        if hidden := (free_in_comprehensions(tree) & self._loop_variables) - self._visible:
            self._visible |= hidden
            self._walk(tree)

    def _add_mangled_names(self) -> None:
        used = (
            self.uses,
            self.calls,
            self.holds,
            self.keeps,
            self.consumes,
            self.hints,
            self.runs,
            self.passes,
        )
        for refs in (
            *used,
            self.assumed_pure,
            self.decorators,
            self.changes,
            self.changes_later,
            self.assigns,
        ):
            refs |= {tuple(mangled(name, owner) for name in ref) for ref in refs for owner in self._classes}

    def _visit(self, node: ast.AST, when: int) -> _Pieces:
        """Note the facts of `node`, and return its children that are still to be visited."""
        if type(node) in _PLAIN_NODES:
            return [(child, when) for child in children(node)]
        if type(node) is ast.Constant:
            if isinstance(node.value, str):
                self._note_text(node.value)
            return []
        if type(node) is ast.Name:
            if type(node.ctx) is not ast.Store:
                self._use((node.id,), when, kept=node not in self._only_run)
            return []
        if isinstance(node, _ACCESSORS) and not isinstance(node.ctx, ast.Load):
            self._change(node.value, when)
            if isinstance(node, ast.Attribute) and dotted(node.value) != ("self",):
                self.patches = True
                self.assigns.update(filter(None, [dotted(node)]))
        if isinstance(node, ast.Attribute):
            if ref := dotted(node):
                self._use(ref, when, kept=node not in self._only_run)
                return []
            self.attributes.add(node.attr)
            self.folder_uses += node.attr in ("parent", "parents") and _is_own_path(node.value)
        if isinstance(node, _SCOPES):
            return self._visit_definition(node, when)
        if when == _AT_IMPORT and type(node) in CONSUMING_NODES:
            self.consumes.update(consumed_names(node))
        if isinstance(node, ast.Call):
            return self._visit_call(node, when)
        if isinstance(node, ast.Expr):
            self._note_discarded_value(node.value, when)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            self._use((node.target.id,), when)
            self._change(node.target, when)
        elif isinstance(node, ast.comprehension):
            self._loops += 1
            self.loops_over_names &= bool(dotted(node.iter))
            self._loop_variables.update(n.id for n in ast.walk(node.target) if isinstance(n, ast.Name))
        elif when == _AT_IMPORT and isinstance(node, _ASSIGNMENTS):
            if node.value and is_type_alias(node):
                self.uses.update(names_in_annotation(node.value))
        elif isinstance(node, _OUTER_NAMES):
            self.may_memoize = True
        return [(child, when) for child in children(node)]

    def _note_text(self, text: str) -> None:
        self.words.update(_WORD.findall(text))
        if "@" in text:
            self.quoted.update(names_in_query(text))
        if "~" in text and is_formula(text):
            self.queries = True
            self.quoted.update(names_in_formula(text))

    def _use(self, ref: Ref, when: int, called: bool = False, kept: bool = False) -> None:
        self.location_uses += ref[0] in ("__name__", "__file__")
        if when == _IN_FUNCTION and not self._is_global(ref):
            self.attributes.update(ref[1:])
        else:
            self.uses.add(("globals",) if ref == ("locals",) and when != _IN_FUNCTION else ref)
            if called:
                self.calls.add(ref)
            if not called or "__annotations__" in ref:
                self.holds.add(ref)
            if kept:
                self.keeps.add(ref)
            if when == _IN_CALL:
                self.runs.add(ref)

    def _visit_call(self, call: ast.Call, when: int) -> _Pieces:
        ref = dotted(call.func)
        if ref == ("vars",) and call.args:  # with none, it would see the whole module
            self.attributes.add("__dict__")
            return [(argument, when) for argument in call.args]
        self._note_arguments(call)
        when = _IN_CALL if self._note_call(call, ref, when) else when
        pieces: _Pieces = [(argument, when) for argument in (*call.args, *call.keywords)]
        if not ref:
            return [*pieces, (call.func, when)]
        self._use(ref, when, called=True)
        return pieces

    def _note_arguments(self, call: ast.Call) -> None:
        name, first = last_name(call.func), call.args[0] if call.args else None
        if name in CALL_THEIR_ARGUMENT:
            self._only_run.update(call.args, (each.value for each in call.keywords))
        elif name in _SQL_CALLS and not isinstance(first, ast.Constant):
            self.computed_queries.append(dotted(first) if first else None)
        elif first and name in ("getLogger", "get_logger"):
            self.location_uses -= dotted(first) == ("__name__",)
        elif first and name == "dirname":
            self.folder_uses += _is_own_path(first)

    def _body(self, node: Definition) -> list[ast.stmt]:
        if not _has_docstring(node):
            return node.body
        self.docstrings.append(node)
        return node.body if self._documented else node.body[1:]

    def _visit_definition(self, node: Definition | ast.Lambda, when: int) -> _Pieces:
        pieces: _Pieces = [(parameter, when) for parameter in getattr(node, "type_params", ())]
        for decorator in getattr(node, "decorator_list", ()):
            pieces += self._visit_decorator(decorator, when)
        if isinstance(node, ast.ClassDef):
            self._classes.append(node.name)
            for member in node.body:
                if isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name):
                    self.words.add(member.target.id)
                    self.uses.update(names_in_annotation(member.annotation))
                    self.annotated.add(node.name)
            pieces += [(base, max(when, _IN_CALL)) for base in (*node.bases, *node.keywords)]
            return pieces + [(member, when) for member in self._body(node)]
        pieces.append((node.args, when))
        defaults = (*node.args.defaults, *node.args.kw_defaults)
        self.may_memoize |= any(isinstance(default, CONTAINERS) for default in defaults)
        if isinstance(node, ast.Lambda):
            return [*pieces, (node.body, when)]
        self.defines.add(node.name)
        self._note_annotations(node)
        if node.returns:
            pieces.append((node.returns, when))
        if when == _IN_FUNCTION and self._is_wrapper(node):
            self._has_wrapper = True
            if not self._wrappers:
                return pieces
        # A function inside a function may keep results in a variable of the outer one.
        self.may_memoize |= when == _IN_FUNCTION and any(
            isinstance(inner, ast.Subscript) and isinstance(inner.ctx, ast.Store) for inner in ast.walk(node)
        )
        return pieces + [(child, _IN_FUNCTION) for child in self._body(node)]

    def _note_annotations(self, function: Function) -> None:
        given = function.args
        parameters = (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)
        for annotation in (function.returns, *[each.annotation for each in parameters if each]):
            if annotation:
                self.annotated.add(function.name)
                if not isinstance(annotation, ast.Name):
                    self.hints.update(names_in_annotation(annotation))

    def _visit_decorator(self, decorator: ast.expr, when: int) -> _Pieces:
        call = decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], [])
        name, ref = last_name(call.func), dotted(call.func)
        self.may_memoize |= name not in STATELESS_DECORATORS and decorator not in self._own_decorators
        if when == _IN_FUNCTION or not ref:
            return [(decorator, max(when, _IN_CALL))]
        self.uses.add(ref)
        self.decorators.add(ref)
        self._note_passed(call)
        return [(argument, _IN_CALL) for argument in (*call.args, *call.keywords)]

    def _is_wrapper(self, function: Function) -> bool:
        wraps = any(last_name(getattr(each, "func", each)) == "wraps" for each in function.decorator_list)
        called = self._arguments[0].text.count(function.name + "(") > 1
        return bool(wraps or function.args.vararg) and not called

    def _note_call(self, call: ast.Call, ref: Ref | None, when: int) -> bool:
        """Note a call, and return whether it runs at import and could change its arguments."""
        name = last_name(call.func)
        self.queries |= name in QUERY_CALLS
        self.patches |= name in ("setattr", "delattr")
        if isinstance(call.func, ast.Attribute) and name in _MUTATORS:
            self._change(call.func.value, when)
        elif is_setter(name):
            self._note_effect(call, when)
        if when == _IN_FUNCTION:
            self.calls_argument |= bool(ref and len(ref) == 1 and not self._is_global(ref))
            return False
        calls_a_key = any(
            each.arg == "key" and last_name(each.value) not in self._pure_names for each in call.keywords
        )
        is_pure = ref and ref[0] in self._pure_names and not (ref[1:] and ref[0] in PURE_BUILTINS)
        if is_pure and name != "duckdb_connection" and not calls_a_key:
            return False
        if isinstance(call.func, ast.Attribute) and (name in PURE_METHODS or name in _LOGGING_CALLS):
            self.assumed_pure.update(filter(None, [ref]))
            return False
        self._note_passed(call)
        return True

    def _note_passed(self, call: ast.Call) -> None:
        self.passes.update(filter(None, map(dotted, (*call.args, *(k.value for k in call.keywords)))))

    def _note_discarded_value(self, value: ast.expr, when: int) -> None:
        """Note a call or an operator whose result is discarded, and which so must have an effect."""
        if isinstance(value, ast.BinOp):
            self._change(value.left, when)
        elif isinstance(value, ast.Call):
            name, method = last_name(value.func), isinstance(value.func, ast.Attribute)
            if name not in _LOGGING_CALLS and not (method and name in _MUTATORS):
                self._note_effect(value, when)

    def _note_effect(self, call: ast.Call, when: int) -> None:
        if when == _IN_FUNCTION:
            self._change(call.func, when)
        else:
            self.changes.add(ANYTHING)

    def _change(self, target: ast.AST, when: int) -> None:
        if when != _IN_FUNCTION:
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
        self.may_memoize |= ref[0] == "cls"

    def _is_global(self, ref: Ref) -> bool:
        if ref[0] in self._surely_local:
            return False
        if self._definition is None or ref[0] in self._visible:
            return True
        return ref[0][:2] == "__" and any(mangled(ref[0], owner) in self._visible for owner in self._classes)


_cache: dict[tuple[str, int, tuple[int, ...], frozenset[str]], Facts] = {}


def facts_of(statement: Statement, barca_decorators: tuple[int, ...], pure_names: frozenset[str]) -> Facts:
    """Return a statement's facts. They are cached by text, so an edit reanalyses only what it changed."""
    key = (statement.text, statement.tree.col_offset, barca_decorators, pure_names)
    facts = _cache.get(key)
    if facts is None:
        facts = _cache[key] = Facts(statement, barca_decorators, pure_names)
    return facts


def _is_own_path(node: ast.expr) -> bool:
    """Return whether the expression is `__file__`, possibly made absolute."""
    while isinstance(node, ast.Call) and last_name(node.func) in _SAME_PATH and len(node.args) < 2:
        node = node.args[0] if node.args else getattr(node.func, "value", node.func)
    return dotted(node) == ("__file__",)


def _has_docstring(node: Definition) -> bool:
    first = node.body[0]
    return isinstance(first, ast.Expr) and isinstance(getattr(first.value, "value", None), str)


def _syntax_digest(tree: ast.AST, documented: bool, parameters: list[ast.arg]) -> str:
    """Hash a syntax tree, without a top-level function's name and with `parameters` as positions."""
    positions = {each.arg: f"#{position}" for position, each in enumerate(parameters)}
    words: list[str] = []
    waiting: list[Any] = [tree]
    while waiting:
        item = waiting.pop()
        kind = type(item)
        if item is None:
            words.append("None")
        elif kind is list:
            words.append(f"[{len(item)}")
            waiting += item
        elif kind is ast.Constant:  # `repr` refuses a very long integer
            words.append(f"={item.value:#x}" if type(item.value) is int else f"={item.value!r}")
        elif kind is ast.Name:
            context = type(item.ctx).__name__
            words += (
                (positions[item.id], context) if item.id in positions else ("Name", context, repr(item.id))
            )
        elif kind is ast.arg and item in parameters:
            words.append(positions[item.arg])
            waiting.append(item.annotation)
        elif kind is ast.Attribute:
            words += (f".{item.attr}", type(item.ctx).__name__)
            waiting.append(item.value)
        elif kind is ast.keyword:
            words.append(f"{item.arg}=")
            waiting.append(item.value)
        elif kind in _DEFINITIONS:
            fields = {field: getattr(item, field, None) for field in kind._fields}
            if item is tree and kind is not ast.ClassDef:
                del fields["name"]
            if not documented and _has_docstring(item):
                fields["body"] = item.body[1:]
            words.append(kind.__name__)
            waiting += fields.values()
        elif isinstance(item, ast.AST):
            words.append(kind.__name__)
            for field in kind._fields:
                waiting.append(getattr(item, field, None))
        else:
            words.append(repr(item) + positions.get(item, ""))  # a name bound inside may hide a parameter
    return digest(*words)
