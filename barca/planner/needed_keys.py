"""Find the keys that a command needs of each node, when those are not the keys that it names.

`pick` needs one key of its upstream. Under `--partition`, `window` and `previous` need keys outside the
selection. So the targets' keys are followed upstream, input by input. A node whose keys are not known yet
needs all of its inputs.
"""

from collections.abc import Callable, Mapping
from functools import cache

from barca.planner.node_state import Link, NodeState
from barca.planner.nodes import Edge, Mode
from barca.planner.outputs import rows_of_call
from barca.planner.scope import Scope

_BY_KEY = (Mode.SAME_KEY, Mode.PICK, Mode.WINDOW)
Rows = set[int] | None
"""Some rows of a node, or None for all."""


def applies_to(scope: Scope) -> bool:
    """Return whether any node may need other keys than those that the command names."""
    graph = scope.graph
    readers = [n for n in scope.order if graph.wirings[n].reads_other_keys]
    if not readers or scope.narrowed:
        return bool(readers)
    picked = {edge.upstream for n in readers for edge in graph.edges[n] if edge.skips_keys}
    return not picked.issubset(scope.roots)


def needed_rows(
    scope: Scope,
    states: Mapping[str, NodeState],
    named: Mapping[NodeState, list[int]],
    link_of: Callable[[NodeState, Edge], Link | None],
) -> dict[NodeState, Rows]:
    """Return the rows that are needed of each node. `named` has those that `--partition` names."""
    needed: dict[NodeState, Rows] = {state: set() for state in states.values()}
    added: list[tuple[NodeState, Rows]] = [(state, set()) for state in needed]

    def add(state: NodeState, rows: Rows) -> None:
        if (before := needed[state]) is None:
            return
        if rows and state.node.outputs and state.has_keys:
            rows = {each for row in rows for each in rows_of_call(state.keys, row)}
        if rows is None or not state.has_keys:
            needed[state] = None
            added.append((state, None))
        elif new := (state.chains.extended(rows, -1) if state.chains else rows) - before:
            before |= new
            added.append((state, new))

    roots = set(scope.roots)
    for node_id, state in states.items():
        if node_id in roots or not state.node.dimensions:
            add(state, set(named[state]) if state in named else None)
        if state.opened and node_id in scope.graph.checks:  # its checks take all the rows that it took
            add(state, set(state.rows))
    while added:
        state, rows = added.pop()
        for check in filter(None, map(states.get, scope.graph.checks.get(state.node.id, ()))):
            add(check, rows)
        for edge in () if scope.is_pinned_unpartitioned(state.node.id) else state.edges:
            if edge.mode is Mode.KEYS:
                continue
            source = states[edge.upstream]
            follows = edge.mode is Mode.PICK or (edge.mode in _BY_KEY and rows is not None)
            if follows and (link := link_of(state, edge)):
                readers = (range(len(state.keys)) if link.per_key else [0]) if rows is None else rows
                add(source, {each for row in readers for each in link.rows(row)})
            elif rows != set() or edge.mode not in _BY_KEY:
                add(source, None)
    return needed


def awaited_sources(scope: Scope) -> dict[str, set[str]]:
    """Return, for each node, the nodes whose results list the keys of its readers, direct or not.

    One with a partitioned node upstream of it is left out, since waiting for it could never end.
    """
    graph, order = scope.graph, [n for n in scope.order if n not in scope.skipped]

    @cache
    def sources(node: str) -> set[str]:
        found: set[str] = set()
        for source in graph.wirings[node].key_sources.values():
            if graph.nodes[source].dimensions:
                found |= sources(source)
            elif not any(graph.nodes[each].dimensions for each in graph.with_upstream([source])):
                found.add(source)
        return found

    for node in order:  # in dependency order, so that the recursion stays shallow
        sources(node)
    awaited: dict[str, set[str]] = {node: set() for node in order}
    for node in reversed(order):
        for edge in graph.edges[node]:
            if edge.mode in _BY_KEY and edge.upstream in awaited:
                awaited[edge.upstream] |= awaited[node] | sources(node)
    return awaited if scope.narrowed else awaited | {node: set() for node in scope.roots}
