"""Opening a table: working out its keys, and which rows of its inputs each key reads."""

from typing import Any

from barca import markers
from barca.errors import UsageError
from barca.planner.keys import Keys, checked_keys
from barca.planner.known import Known, Listing
from barca.planner.nodes import Expression, Mode, Node
from barca.planner.tables import Link, Table


def keys_of(node: Node, sources: dict[str, Table], listings: dict[str, Listing], known: Known) -> Keys:
    """`sources` has the node behind each derived dimension, and `listings` their lists and dicts."""
    axes: dict[str, list[Any]] = {}
    for name, spec in node.dimensions.items():
        owner = f"{node.place}: the dimension `{name}` of {node.name}"
        if name in sources:
            source = sources[name]
            axes[name] = source.keys.axes[name] if source.node.dimensions else listings[source.node.id].keys
        elif isinstance(spec, Expression):
            axes[name] = checked_keys(known.evaluate_keys(node, spec), owner)
        elif isinstance(spec, markers.Periods):
            try:
                axes[name] = checked_keys(spec, owner)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UsageError(
                    f"{owner}: {error}", 'Give ISO dates, and a zone such as "Europe/Paris".'
                ) from None
        else:
            axes[name] = spec
    for source in sources.values():
        if list(source.keys.axes) == list(axes) and all(
            source.keys.axes[name] is axes[name] for name in axes
        ):
            return source.keys
    return Keys(axes, f"{node.place}: {node.name}")


def links_of(table: Table, tables: dict[str, Table], listings: dict[str, Listing]) -> list[Link]:
    links, keys = [], table.keys
    for edge in table.edges:
        source = tables[edge.upstream]
        if edge.mode is Mode.SAME_KEY:
            try:
                links.append(Link(edge, source, keys.positions_in(source.keys)))
            except KeyError as missing:
                raise UsageError(
                    f"{table.node.place}: {table.node.name} has the key {missing}, which its "
                    f"input {source.node.name} lacks",
                    f"Take the keys from it with partitions_from({source.node.function}).",
                ) from None
        elif edge.dimension and listings[edge.upstream].versions is not None:
            axis = Keys({edge.dimension: keys.axes[edge.dimension]})
            positions = keys.positions_in(axis) if len(keys.dimensions) > 1 else None
            links.append(Link(edge, source, positions, listings[edge.upstream]))
        elif edge.parameter or not edge.dimension:  # a list that only gives keys is no input
            links.append(Link(edge, source))
    return links
