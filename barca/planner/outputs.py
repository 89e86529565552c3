"""`@asset(outputs=[...])`: one call that returns a dict, each part of which is a result of its own.

The names are the keys of one more partition dimension, `output`. So a part is stored, picked, checked and
written to a sink as any key is. The keys that differ only in that dimension share one call, as a batch does,
and are computed together, so that the parts of a random split always come from the same call.
"""

from collections.abc import Iterable

from msgspec import structs

from barca.errors import UsageError
from barca.markers import OUTPUT
from barca.planner.keys import Keys
from barca.planner.nodes import Node


def with_output_dimension(node: Node) -> Node:
    """Return a node that declares `outputs` with their dimension added."""
    clashes = {"batch=": node.batch is not None, "previous()": node.previous, "keep=True": node.keeps}
    clashes[f"a dimension named `{OUTPUT}`"] = OUTPUT in node.dimensions
    for other in filter(clashes.get, clashes):
        raise UsageError(
            f"{node.place}: {node.name} has both outputs= and {other}",
            "Remove one of them. A second asset can split this one's result into outputs.",
        )
    dimensions = node.dimensions | {OUTPUT: list(node.outputs)}
    return structs.replace(node, dimensions=dimensions, batch="all", outputs=tuple(node.outputs))


def rows_of_call(keys: Keys, row: int) -> range:
    """Return the rows that one call computes together with `row`. `output` is the fastest-changing axis."""
    size = len(keys.axes[OUTPUT])
    return range(first := row - row % size, first + size)


def group_by_call(keys: Keys, rows: Iterable[int]) -> list[list[int]]:
    calls: dict[int, list[int]] = {}
    for row in rows:
        calls.setdefault(rows_of_call(keys, row).start, []).append(row)
    return list(calls.values())
