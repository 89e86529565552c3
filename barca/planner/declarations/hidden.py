"""Refusing a node that the planner could not list: one made in a factory, a loop or a class."""

import ast

from barca.planner.analysis.links import Links
from barca.planner.analysis.modules import Module
from barca.planner.analysis.names import NODE_KINDS, Names
from barca.planner.analysis.source import Definition, Ref, Statement, dotted, error_at

_FIX = "Decorate a function at the top level of the file. For many of a kind, use partitions=."


def refuse_hidden_nodes(names: Names, loaded: list[Module], statement: Statement) -> None:
    facts, tree = names.facts(statement), statement.tree
    if found := _node_decorators_in(names, statement):
        ref, use = found
        for node in ast.walk(tree):
            for decorator in node.decorator_list if isinstance(node, Definition) else ():
                if dotted(getattr(decorator, "func", decorator)) == ref:
                    cause = (
                        f"`{getattr(node, 'name', '')}` is not a top-level function, so it cannot be a node"
                    )
                    raise error_at(statement, decorator, cause, _FIX)
        cause = f"`{'.'.join(ref)}` is not used as a decorator here, so no node can be read"
        raise error_at(statement, use, cause, _FIX)
    for ref in facts.decorators:
        if ref[-1] in NODE_KINDS and _is_unbound(names, statement, ref):
            fix = f"Add `from barca import {ref[-1]}`, and write @{ref[-1]}."
            raise error_at(statement, tree, f"`{'.'.join(ref)}` is not imported from Barca", fix)
    if facts.runs or facts.decorators:  # the factory may be in a file that is not read for nodes
        links = Links(names, loaded)
        for ref in facts.runs | facts.decorators:
            elsewhere = [
                s for s in names.meaning_in(statement, ref).statements if s.source is not statement.source
            ]
            for each in elsewhere and links.closure(elsewhere):
                if _node_decorators_in(names, each):
                    place = f"{each.source.label}:{each.line}"
                    cause = f"`{'.'.join(ref)}` makes a node (see {place}) that cannot be read"
                    raise error_at(statement, tree, cause, _FIX)


def _is_unbound(names: Names, statement: Statement, ref: Ref) -> bool:
    """Not defined at all, or reached through a copy of the module, as after `b = barca`."""
    meaning = names.meaning_in(statement, ref)
    copies = (dotted(getattr(each.tree, "value", each.tree)) for each in meaning.statements)
    return not meaning.size or any(
        ("barca",) in names.meaning(statement.source, copy).external for copy in copies if copy
    )


def _node_decorators_in(names: Names, statement: Statement) -> tuple[Ref, ast.AST] | None:
    """A use of `asset`, `task` or `sensor` other than as the statement's own decorator."""
    uses = names.facts(statement).uses
    refs = {ref for ref in uses if names.barca_name(names.meaning_in(statement, ref)) in NODE_KINDS}
    if not refs:
        return None
    nodes = list(ast.walk(statement.tree))
    # A loop variable, a field or a parameter may be called `task` too.
    refs -= {(n.id,) for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    refs -= {(n.arg,) for n in nodes if isinstance(n, ast.arg)}
    return next(((ref, node) for node in nodes if (ref := dotted(node)) and ref in refs), None)
