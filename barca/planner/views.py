"""The names by which SQL knows nodes, in `barca sql` and in the files of `sql_assets`."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import structs

from barca.errors import UsageError, join_truncated, suggest
from barca.markers import OUTPUT, table_ref
from barca.planner.nodes import Input, InputType, Node, NodeRef, Pick


class View(NamedTuple):
    node: Node
    output: str | None = None  # the one of the node's `outputs` that it shows


def views_of(nodes: Iterable[Node]) -> dict[str, View]:
    """Return each view by its name, which is the node's id if another has the same name in any case."""
    nodes = [node for node in nodes if node.kind != "check"]
    taken = Counter(node.name.lower() for node in nodes)
    views = {node.name if taken[node.name.lower()] == 1 else node.id: View(node) for node in nodes}
    for node in nodes:
        for output in node.outputs:
            name = f"{node.name}_{output}"
            if taken[node.name.lower()] > 1 or taken[name.lower()]:
                name = f"{node.file}:{node.function}_{output}"
            taken[name.lower()] += 1
            views[name] = View(node, output)
    return views


def with_table_inputs(model: Node, views: dict[str, View]) -> Node:
    """Make each table that a query names an input, with all of its keys. `views` has lower-case names."""
    inputs = []
    for each in model.inputs:
        assert isinstance(each.upstream, table_ref)
        if "." in each.parameter and ".py:" not in each.parameter and each.parameter not in views:
            continue  # a file, which DuckDB reads itself
        node, output = _view_for(model, each.upstream, views)
        upstream, keys = NodeRef(node.path, node.module, node.function), output and Pick({OUTPUT: output})
        inputs.append(Input(each.parameter, upstream, bool(node.dimensions), keys or None))
    parameters = {each.parameter: InputType("view", "duckdb") for each in inputs}
    return structs.replace(model, inputs=inputs, parameters=parameters)


def _view_for(model: Node, table: table_ref, views: dict[str, View]) -> View:
    name = table.name.lower()
    if name.startswith("_"):
        raise UsageError(f"{table.place}: a query cannot read `{table.name}`", "Give it a name without `_`.")
    if name in views:
        return views[name]
    if shared := [
        f'"{each}"' for each, view in views.items() if not view.output and view.node.name.lower() == name
    ]:
        raise UsageError(
            f"{table.place}: `{table.name}` could be {join_truncated(shared)}",
            "Give the full id, with its quotes.",
        )
    hint = suggest(name, [each for each, view in views.items() if view.node is not model])
    raise UsageError(
        f"{table.place}: `{table.name}` is not an asset or a sensor",
        f"{hint} For a table that your code makes in DuckDB, write main.{table.name}.".strip(),
    )
