"""`name = group(...)`, which arranges nodes for display. Groups affect no plan and no hash."""

import ast
from collections.abc import Callable, Container
from typing import Any

from msgspec import Struct

from barca.errors import UsageError
from barca.planner.analysis.names import Names
from barca.planner.analysis.source import Definition, Statement, dotted, error_at
from barca.planner.analysis.syntax import assigned_value
from barca.planner.nodes import NodeRef

Member = NodeRef | str
"""A node, or the id of a group."""
_FORM = 'At the top level of the file, write `sales = group("Sales", members=[orders, total], output=total)`.'


class Declared(Struct, frozen=True):
    """A group as it is written, before its members are resolved to ids."""

    id: str
    file: str
    place: str
    name: str
    description: str
    members: list[Member]
    output: Member


class Group(Struct, frozen=True):
    id: str
    name: str
    description: str
    members: list[str]
    output: str


def read_group(
    names: Names, statement: Statement, earlier: Container[str], value: Callable[[str, ast.expr], Any]
) -> Declared | None:
    """Return the group that a statement declares, if any.

    `earlier` are the ids of the file's groups so far, and `value` evaluates an argument.
    """
    source, call = statement.source, _group_call(names, statement)
    if call is None:
        return None
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    listed = given.get("members")
    if (
        assigned_value(statement.tree) is not call
        or len(statement.binds) != 1
        or len(call.args) != 1
        or given.keys() - {"description"} != {"members", "output"}
        or not isinstance(listed, ast.List | ast.Tuple)
    ):
        raise error_at(statement, call, "this group cannot be read from the source", _FORM)
    if statement.rebinds:
        raise error_at(statement, call, f"the name `{statement.label}` is bound twice", "Rename one of them.")

    def text(option: str, expression: ast.expr | None) -> str:
        found = value(option, expression) if expression else ""
        if not isinstance(found, str) or (option == "name" and not found.strip()):
            raise error_at(statement, call, f"the group's {option} is {found!r}", "Make it some text.")
        return found

    def member(option: str, expression: ast.expr) -> Member:
        if isinstance(expression, ast.Name) and (inner := f"group:{source.label}:{expression.id}") in earlier:
            return inner
        if dotted(expression) and isinstance(found := value(option, expression), NodeRef):
            return found
        fix = "Name a decorated function, or a group that is defined above in this file."
        raise error_at(statement, expression, f"`{_shortened(expression)}` cannot be in a group", fix)

    return Declared(
        id=f"group:{source.label}:{statement.label}",
        file=source.label,
        place=f"{source.label}:{call.lineno}",
        name=text("name", call.args[0]),
        description=text("description", given.get("description")),
        members=[member("members", each) for each in listed.elts],
        output=member("output", given["output"]),
    )


def link_group(declared: Declared, id_of: Callable[[Member], str], parents: dict[str, str]) -> Group:
    """Resolve and validate a group's members, and add them to `parents`, which has the earlier groups."""
    members, output, mine = list(map(id_of, declared.members)), id_of(declared.output), dict[str, str]()
    for member in members:
        if other := parents.get(member) or mine.get(member):
            raise UsageError(
                f"{declared.place}: {member} is already in {other}", "List each node or group only once."
            )
        mine[member] = declared.id
    outermost = output
    while outermost in parents:
        outermost = parents[outermost]
    if outermost not in mine:
        raise UsageError(
            f"{declared.place}: the output {output} is not in the group {declared.name!r}",
            "Add it to members=, or choose one of them.",
        )
    parents |= mine
    return Group(declared.id, declared.name, declared.description, members, output)


def _group_call(names: Names, statement: Statement) -> ast.Call | None:
    if isinstance(statement.tree, Definition) or statement.is_import:
        return None
    uses = names.facts(statement).uses
    refs = {ref for ref in uses if names.barca_name(names.resolve(statement.source, ref)) == "group"}
    calls = (node for node in (ast.walk(statement.tree) if refs else ()) if isinstance(node, ast.Call))
    return next((call for call in calls if dotted(call.func) in refs), None)


def _shortened(expression: ast.AST) -> str:
    text = ast.unparse(expression)
    return text if len(text) <= 60 else text[:57] + "..."
