"""Find the statements that make nodes other than by decorating a top-level function.

A loop or a call that makes nodes does not run their functions, and making a node is no side effect. If the
analysis of side effects saw such a statement as written, every step in the file would depend on it, and on
the files that it reads. `ImportTimeNames` shows it only the part that runs at import.
"""

import ast
from copy import deepcopy

from barca.planner.analysis.facts import Facts
from barca.planner.analysis.names import MAKE_NODES, Links, Names
from barca.planner.analysis.source import Function, Statement, dotted

_CLOCKS = ("now", "today", "utcnow", "time", "localtime", "gmtime")
_PERIODS = ("hourly", "daily", "weekly", "monthly")


def find_makers(links: Links) -> set[Statement]:
    """Return the statements that use `asset` or its like, other than as their own decorator."""
    return links.loaded.once(find_makers, lambda: _makers_and_words(links))[0]


def _makers_and_words(links: Links) -> tuple[set[Statement], set[str]]:
    """Return the makers, and the names under which the modules may know `asset` and its like."""
    makers, words = set[Statement](), set(MAKE_NODES)
    if shared := links.shared:
        makers, words = shared.loaded.once(find_makers, lambda: _makers_and_words(shared))
    sources, known = links.loaded.own_sources, 0
    while known < len(words):
        known = len(words)
        words = words | {
            each.name for source in sources for each in source.aliases if each.target[-1] in words
        }
    users = {each for source in sources for each in links.names.users_of(source, words)}
    return makers | {each for each in users if _makes_nodes(links.names, each)}, words


def _makes_nodes(names: Names, statement: Statement) -> bool:
    uses = names.facts(statement).uses
    refs = {ref for ref in uses if names.barca_name(names.resolve_in(statement, ref)) in MAKE_NODES}
    for node in ast.walk(statement.tree) if refs else ():
        # A loop variable, a field or a parameter may be called `task` too.
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            refs.discard((node.id,))
        elif isinstance(node, ast.arg):
            refs.discard((node.arg,))
    return bool(refs)


def at_import(links: Links) -> Links:
    """Return the links between statements as the import sees them, without generated nodes' functions."""
    makers = find_makers(links)
    return Links(ImportTimeNames(links, makers), links.loaded.unsplit()) if makers else links


def reads_the_clock(links: Links) -> bool:
    """Return whether importing these modules may ask for the date, or list periods up to the present."""
    links, names = at_import(links), set[str]()
    for statement in (each for module in links.loaded for each in links.names.executing(module)):
        facts = links.names.facts(statement)
        names.update(ref[-1] for ref in facts.runs | facts.consumes)
        for each in links.closure(links.through(statement, facts.runs).statements):
            names.update(ref[-1] for ref in links.names.facts(each).calls if ref[-1] not in _PERIODS)
    return not names.isdisjoint((*_CLOCKS, *_PERIODS))


class ImportTimeNames(Names):
    """Gives each statement the facts that it has without the functions that it turns into nodes."""

    def __init__(self, links: Links, makers: set[Statement]) -> None:
        vars(self).update(vars(links.names))
        self._leading = set(makers)  # the statements from which a maker can be reached
        users: dict[Statement, list[Statement]] = {}
        for each in (s for module in links.loaded if module.source for s in module.source.statements):
            for used in links.of(each).statements:
                users.setdefault(used, []).append(each)
        waiting = list(makers)
        while waiting:
            fresh = set(users.get(waiting.pop(), ())) - self._leading
            self._leading |= fresh
            waiting += fresh
        self._pruned: dict[Statement, Facts] = {}

    def facts(self, statement: Statement) -> Facts:
        if statement not in self._pruned:
            facts = super().facts(statement)
            if statement in self._leading and not (statement.is_import or self.decorators(statement)):
                facts = super().facts(statement.variant(self._pruned_tree(statement)))
            self._pruned[statement] = facts
        return self._pruned[statement]

    def _pruned_tree(self, statement: Statement) -> ast.stmt:
        """Copy a statement, empty its nodes' functions, and assign the nodes that it would discard."""

        def is_decorator(expression: ast.expr) -> bool:
            ref = _called(expression)
            return bool(ref and self.barca_name(self.resolve_in(statement, ref)) in (*MAKE_NODES, "sink"))

        def makes_a_node(expression: ast.expr) -> bool:
            call = expression.elt if isinstance(expression, ast.ListComp) else expression
            ref = _called(call) if isinstance(call, ast.Call) else None
            bound = self.resolve_in(statement, ref).statements if ref else ()
            return bool(ref) and (is_decorator(call) or not self._leading.isdisjoint(bound))

        top = ast.Module([deepcopy(statement.tree)], [])
        nodes = list(ast.walk(top))
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        applied = (call for call in calls if isinstance(call.func, ast.Call) and is_decorator(call.func))
        decorated = [argument for call in applied for argument in call.args]
        by_name, called = set(map(dotted, decorated)), {dotted(call.func) for call in calls}
        for node in nodes:
            if isinstance(node, Function) and (node.name,) not in called:
                if (node.name,) in by_name or any(map(is_decorator, node.decorator_list)):
                    node.body = [ast.Pass()]
            elif isinstance(node, ast.Lambda) and node in decorated:
                node.body = ast.Constant(None)
            for _, block in ast.iter_fields(node):
                for position, each in enumerate(block if isinstance(block, list) else ()):
                    if isinstance(each, ast.Expr) and makes_a_node(each.value):
                        block[position] = ast.Assign([ast.Name("node", ast.Store())], each.value)
        return ast.fix_missing_locations(top).body[0]


def _called(expression: ast.expr) -> tuple[str, ...] | None:
    """Return the name that an expression such as `asset(name=n)(load)` starts by calling."""
    while isinstance(expression, ast.Call):
        expression = expression.func
    return dotted(expression)
