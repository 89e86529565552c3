"""Which module-level names the code inside a definition means."""

import ast
import re
import symtable
import warnings


def global_names(text: str) -> set[str]:
    """The names that the bodies in a definition look up outside themselves."""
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
    """The names that comprehensions read and do not bind."""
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
    """Inside `class A`, Python reads `__x` as `_A__x`."""
    return f"_{owner.lstrip('_')}{name}" if name.startswith("__") and not name.endswith("__") else name
