"""Module-level code that only sets up logging or silences warnings, and the steps that could notice it.

Such code counts only for a step that does more with logging or warnings than emit them. A filter that may
turn warnings into errors is different: it counts for every step, and then so do the other filters.
"""

import ast
import re

from barca.planner.analysis.facts import PURE_BUILTINS, PURE_METHODS
from barca.planner.analysis.names import ClosureTooLarge, Links
from barca.planner.analysis.source import Function, Ref, Statement, dotted
from barca.planner.analysis.syntax import last_name

_LIBRARIES = ("logging", "warnings", "loguru", "structlog", "coloredlogs", "colorlog")
_SETS_UP = re.compile(rf"({'|'.join(_LIBRARIES)})\b|rich\.logging\.|.*\b(disable_warnings|set_verbosity\w*)$")
_HARMLESS = re.compile(
    r"builtins\.|sys\.std(out|err)$|os\.(getenv|environ\.get|environ$|makedirs|path\.)|pathlib\.Path$|.*Warning$"
)
_EMIT = frozenset("trace debug info success warn warning error exception critical log".split())
_CALLS = (
    (_EMIT | PURE_BUILTINS | PURE_METHODS)
    | set("print getattr getenv Path mkdir makedirs dirname abspath resolve".split())
    | set("getLogger get_logger getChild setLevel setFormatter addHandler removeHandler hasHandlers".split())
)
_SETTINGS = ("propagate", "disabled", "level", "handlers")
_STATE = frozenset("isEnabledFor getEffectiveLevel addHandler removeHandler addFilter hasHandlers".split())
_SILENT_ACTIONS = ("ignore", "default", "once", "always", "module")
_CHANGE_THINGS = (ast.AugAssign, ast.ClassDef, ast.Delete, ast.Global, ast.Nonlocal, ast.With, ast.Starred)
_MAX_STATEMENTS = 40


def only_sets_up_logging(links: Links, statement: Statement) -> bool:
    """Return whether the statement, and all the code that it reaches, only configures logging."""
    try:
        involved = links.closure([statement], limit=_MAX_STATEMENTS)
    except ClosureTooLarge:
        return False
    external = [".".join(ref) for each in involved for ref in links.of(each).external]
    return (
        any(map(_SETS_UP.match, external))
        and all(_SETS_UP.match(name) or _HARMLESS.match(name) for name in external)
        and all(each.is_import or _changes_only_loggers(links, each) for each in involved)
    )


def observes_logging(external: set[Ref], reads_a_logger: bool) -> bool:
    """Return whether code that uses these library names could detect how logging and warnings are set up."""
    used = [ref for ref in external if ref[0] in _LIBRARIES]
    if any(ref[-1] not in (*_EMIT, "getLogger", "get_logger") for ref in used):
        return True
    if any(
        ref[:2] == ("contextlib", "redirect_stderr") or ref[:2] == ("contextlib", "redirect_stdout")
        for ref in external
    ):
        return True
    return bool(used) and reads_a_logger


def may_read_a_logger(links: Links, statement: Statement) -> bool:
    """Return whether the statement may do more with a logger than emit a message or change a setting."""
    facts = links.names.facts(statement)
    if not facts.names.isdisjoint(_STATE):
        return True
    if _makes_a_logger(links, statement) and not facts.attributes.isdisjoint(("name", *_SETTINGS)):
        return True
    return any(
        _makes_a_logger(links, each)
        for ref in facts.holds
        for each in links.names.resolve_in(statement, ref).statements
    )


def _makes_a_logger(links: Links, statement: Statement) -> bool:
    return any(ref[-1] in ("getLogger", "get_logger") for ref in links.of(statement).external)


def _changes_only_loggers(links: Links, statement: Statement) -> bool:
    modules, source = links.names.modules, statement.source
    if links.of(statement).modules or any(
        modules.chain(source, each)
        or not _SETS_UP.match(".".join(each.module))
        and each.module[0] not in ("os", "sys")
        for each in (*statement.imports, *statement.local_imports)
    ):
        return False
    for node in ast.walk(statement.tree):
        if isinstance(node, _CHANGE_THINGS) or getattr(node, "decorator_list", None):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            if last_name(node) not in _SETTINGS or not _is_logger(links, statement, node.value):
                return False
        elif isinstance(node, ast.Call) and not _is_harmless_call(links, statement, node):
            return False
    return True


def _is_logger(links: Links, statement: Statement, node: ast.expr) -> bool:
    """Return whether the expression is a logger. In logging code, so is a local or a call's result."""
    ref = dotted(node)
    bound = links.names.resolve_in(statement, ref).statements if ref else []
    return all(
        each.is_import or _makes_a_logger(links, each) and not isinstance(each.tree, Function)
        for each in bound
    )


def _is_harmless_call(links: Links, statement: Statement, call: ast.Call) -> bool:
    name, ref = last_name(call.func), dotted(call.func)
    resolved = links.names.resolve_in(statement, ref) if ref else None
    called = [".".join(each) for each in resolved.external] if resolved else []
    if any(each.startswith("warnings.") for each in called):
        actions = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "action")]
        is_filter = called[0] in ("warnings.filterwarnings", "warnings.simplefilter")
        return is_filter and any(getattr(each, "value", None) in _SILENT_ACTIONS for each in actions)
    if called and all(map(_SETS_UP.match, called)):
        return True
    is_own = (
        resolved
        and ref
        and not ref[1:]
        and any(isinstance(each.tree, Function) for each in resolved.statements)
    )
    return bool(is_own) or name in _CALLS
