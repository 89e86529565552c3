"""Expand a node into rows: find its partition keys, the upstream rows that each reads, and the stale rows."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from barca import markers
from barca.errors import UsageError, join_truncated
from barca.planner import needed_keys
from barca.planner.cache_reader import CacheReader, ProvidedKeys
from barca.planner.keys import Keys, Period, checked_keys, text_of
from barca.planner.node_state import KEPT, Link, NodeState, PreviousLink, SubsetLink, WindowLink
from barca.planner.nodes import Edge, Expression, Mode, Window
from barca.planner.partition_index import PartitionIndex
from barca.planner.progress import Progress
from barca.planner.scope import Scope
from barca.planner.selection import select, select_any, unmatched
from barca.planner.staleness import changed_reads
from barca.planner.wiring import edge_to_itself


class PartitionExpander:
    """Opens the nodes of one plan. If the artifact of a source of keys is gone, it is marked as lost."""

    def __init__(
        self, scope: Scope, cache: CacheReader, states: dict[str, NodeState], progress: Progress
    ) -> None:
        self._scope, self._cache, self._states, self._lost = scope, cache, states, progress.lost
        # A task that an earlier plan or attempt ran is not run again, even if its inputs are new.
        self._without_index = {
            *scope.pinned,
            *scope.not_cascaded,
            *scope.retried_tasks,
            *filter(progress.has_run, scope.conditional_tasks),
        }
        self._listings: dict[str, ProvidedKeys] = {}
        self._matched: set[tuple[str, str]] = set()
        self._links: dict[tuple[NodeState, int], Link | None] = {}  # by node and edge, ahead of opening
        self._named: dict[NodeState, list[int]] = {}  # the rows that `--partition` names
        self._awaited = needed_keys.awaited_sources(scope) if needed_keys.applies_to(scope) else None
        self._needed: dict[NodeState, needed_keys.Rows] = {}
        self._without_keys: list[NodeState] = []  # when `_needed` was worked out
        self.lost_a_source = False

    def find_keys(self, state: NodeState) -> bool:
        """Set the node's partition keys if they can be known yet, and return whether it has them."""
        if not state.has_keys:
            node, scope = state.node, self._scope
            sources = {name: self._states[n] for name, n in scope.graph.wirings[node.id].key_sources.items()}
            if not all(map(self._has_provided_keys, sources.values())):
                return False
            keys, kept = self._keys_of(state, sources)
            if node.previous:
                from barca.planner.key_mapping import Chains

                state.chains = Chains(node, keys, node.previous.over)
            state.keys = keys
            if kept:
                state.kept = {row for row in range(len(keys)) if keys.label(row) in kept}
            if node.id in scope.narrowed:
                rows = select(keys, scope.request.selection, self._matched)
                if scope.request.keys:
                    rows = select_any(keys, rows, scope.request.keys)
                state.selected = self._named[state] = rows
        return True

    def awaited_sources(self, state: NodeState) -> list[NodeState]:
        """Return the unfinished sources of keys that decide which of this node's keys are needed."""
        if self._awaited is None:
            return []
        sources = map(self._states.__getitem__, sorted(self._awaited[state.node.id]))
        return [source for source in sources if not source.barrier.ended]

    def select_needed(self, state: NodeState) -> None:
        """Select the keys of a node that the command needs, if those may differ from the ones it names."""
        if self._awaited is None or not state.node.dimensions:
            return
        unknown = self._without_keys if self._needed else self._states.values()
        without_keys = [each for each in unknown if not self._try_to_find_keys(each)]
        if not self._needed or without_keys != self._without_keys:
            self._needed = needed_keys.needed_rows(self._scope, self._states, self._named, self._early_link)
            self._without_keys = without_keys
        rows, named = self._needed[state], self._named.get(state)
        if state.node.kind == "check":  # its node may have opened while less was known
            state.selected = self._states[self._scope.graph.checked(state.node.id).id].selected
        elif named is None and (rows is None or len(rows) == len(state.keys)):
            state.selected = None
        else:
            state.selected = sorted(range(len(state.keys)) if rows is None else rows)
        if named is not None:
            state.implied = set(state.rows).difference(named)

    def open(self, state: NodeState) -> Iterable[int]:
        """Link a node whose keys are known and load its partition index. Return the rows to look up."""
        cache, node = self._cache, state.node
        if not self._scope.is_pinned_unpartitioned(node.id):
            self.link(state)
        shared_hash = (
            state.shared_hash() if node.dimensions and state.results and self.keeps_index(state) else None
        )
        index = cache.partition_index(node.id, shared_hash, state.keys) if shared_hash else None
        state.index = index or PartitionIndex(len(state.keys))
        if index is None or node.id in self._scope.forced:
            return state.rows
        stale = index.stale(
            state.input_hashes(), lambda ids: not changed_reads(cache, state, ids.split()), self._lost
        )
        for link in state.links:
            if link.barrier is not link.source and link.barrier.steps:  # waiting for checks
                stale = sorted({*stale, *filter(link.step, state.rows)})
        return stale if state.selected is None else sorted(set(stale).intersection(state.selected))

    def keeps_index(self, state: NodeState) -> bool:
        """Return whether the node's partition index is read and saved in this plan."""
        return bool(state.node.dimensions) and state.reusable and state.node.id not in self._without_index

    def unmatched(self) -> list[tuple[str, str]]:
        """Return the `--partition` values that match no key, among the dimensions whose keys are known."""
        return [
            (name, piece)
            for name, piece in unmatched(self._scope.request.selection, self._matched)
            if (states := self._with_dimension(name)) and all(state.has_keys for state in states)
        ]

    def check_selection(self) -> None:
        """Reject a `--partition` value that matches no key, unless a sensor may still add that key."""
        for name, text in self.unmatched():
            states = self._with_dimension(name)
            if not any(
                state.sensors and self._scope.graph.wirings[state.node.id].key_sources for state in states
            ):
                keys = [text_of(key) for key in states[0].keys.axes[name]]
                raise UsageError(
                    f"unknown partition key in --partition {name}={text}",
                    f"The keys are: {join_truncated(keys)}.",
                )

    def _with_dimension(self, name: str) -> list[NodeState]:
        return [state for state in self._states.values() if name in state.node.dimensions]

    def _has_provided_keys(self, source: NodeState) -> bool:
        node = source.node
        if node.dimensions:
            return source.has_keys
        if source.barrier.ended and node.id not in self._listings:
            record = self._cache.record(source.index.ids[0])
            owner = f"{node.place}: the result of {node.name}"
            if listing := self._cache.listing(record.artifact, owner, fetch=self._scope.request.executes):
                self._listings[node.id] = listing
            else:
                self._lost.add(record.id)
                self.lost_a_source = True
        return node.id in self._listings

    def _try_to_find_keys(self, state: NodeState) -> bool:
        try:
            return self.find_keys(state)
        except UsageError:  # it is raised again when that node opens
            return False

    def _keys_of(self, state: NodeState, sources: dict[str, NodeState]) -> tuple[Keys, set[str]]:
        """Return a node's keys, and the labels of those that it keeps although they are no longer listed."""
        node, axes, periods = state.node, dict[str, list[Any]](), dict[str, Period]()
        for name, spec in node.dimensions.items():
            owner = f"{node.place}: the dimension `{name}` of {node.name}"
            if source := sources.get(name):
                listing = self._listings.get(source.node.id)
                axes[name] = listing.keys if listing else source.keys.axes[name]
                if name in source.keys.periods:
                    periods[name] = source.keys.periods[name]
            elif isinstance(spec, Expression):
                found, period = self._cache.evaluate_keys(node, spec)
                axes[name] = checked_keys(found, owner)
                if period:
                    periods[name] = period
            elif isinstance(spec, markers.Periods):
                axes[name], periods[name] = _period_keys(spec, owner), (type(spec).__name__, spec.tz)
            else:
                axes[name] = spec
        kept: set[str] = set()
        if node.keeps:
            from barca.planner.kept_keys import add_kept_keys

            kept = add_kept_keys(node, axes, self._cache)
        for source in sources.values():
            theirs = source.keys.axes
            if list(theirs) == list(axes) and all(theirs[name] is axes[name] for name in axes):
                return source.keys, kept
        return Keys(axes, f"{node.place}: {node.name}", periods), kept

    def link(self, state: NodeState) -> None:
        """Create the node's links to its upstream nodes, and to itself for `previous`."""
        for edge in state.edges:
            early = self._links.get((state, id(edge))) if self._links else None
            if link := early or self._new_link(state, edge):
                link.barrier = state.waits_at(link.source)
                state.links.append(link)
                if edge.mode is Mode.SAME_KEY and link.source.selected is not None and self._awaited is None:
                    # `k=a,b` is one key where such a key exists and two where it does not.
                    updated = {-1, *link.source.selected}
                    state.selected = [index for index in state.rows if link.row(index) in updated]
        if state.chains and (previous := state.node.previous):
            edge = edge_to_itself(state.node, previous)
            state.links.append(PreviousLink(edge, state, state.chains, previous.default))

    def _early_link(self, state: NodeState, edge: Edge) -> Link | None:
        """Return the link of a node that may not have opened yet, or None if it cannot be made yet."""
        place = state, id(edge)
        if place not in self._links and state.has_keys and self._states[edge.upstream].has_keys:
            with suppress(UsageError):  # it is raised again when the node opens
                self._links[place] = self._new_link(state, edge)
        return self._links.get(place)

    def _new_link(self, state: NodeState, edge: Edge) -> Link | None:
        node, keys, source = state.node, state.keys, self._states[edge.upstream]
        if edge.mode is Mode.SAME_KEY:
            return Link(edge, source, _positions(state, source))
        if edge.mode is Mode.KEYS:
            return None
        if edge.keys:
            from barca.planner.key_mapping import Windows, collected_rows, picked_rows

            if isinstance(edge.keys, Window):
                return WindowLink(edge, source, Windows(node, keys, source.node, source.keys, edge.keys))
            if edge.mode is Mode.COLLECT:
                return SubsetLink(edge, source, collected_rows(node, source.node, source.keys, edge.keys))
            return Link(edge, source, picked_rows(node, keys, source.node, source.keys, edge.keys))
        if edge.dimension and (listing := self._listings[edge.upstream]).versions is not None:
            axis = Keys({edge.dimension: keys.axes[edge.dimension]})
            if edge.dimension in node.keeps:
                listing = listing.rearranged(axis.values, KEPT)
            return Link(edge, source, keys.positions_in(axis) if len(keys.dimensions) > 1 else None, listing)
        # A list that only provides keys is not an input.
        return Link(edge, source) if edge.parameter or not edge.dimension else None


def _period_keys(periods: markers.Periods, owner: str) -> list[Any]:
    try:
        return checked_keys(periods, owner)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, OSError) as error:
        raise UsageError(f"{owner}: {error}", 'Give ISO dates, and a zone such as "Europe/Paris".') from None


def _positions(state: NodeState, source: NodeState) -> list[int] | None:
    """Return the upstream row with the same key as each row. Only a kept key may have none."""
    positions = state.keys.positions_in(source.keys)
    for row, position in enumerate(positions) if positions and -1 in positions else ():
        if position < 0 and row not in state.kept:
            from barca.planner.key_mapping import missing_key

            parts = dict(zip(state.keys.dimensions, state.keys.parts(row), strict=True))
            key = tuple(parts[name] for name in source.keys.dimensions)
            raise missing_key(state.node, source.node, repr(key if len(key) > 1 else key[0]))
    return positions
