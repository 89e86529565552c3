"""Expand a node into rows: find its partition keys, the upstream rows that each reads, and the stale rows."""

from collections.abc import Iterable
from typing import Any

from barca import markers
from barca.errors import UsageError, join_truncated
from barca.planner.cache_reader import CacheReader, Listing
from barca.planner.keys import Keys, checked_keys, text_of
from barca.planner.node_state import Link, NodeState
from barca.planner.nodes import Expression, Mode, Node
from barca.planner.partition_index import PartitionIndex
from barca.planner.progress import Progress
from barca.planner.scope import Scope
from barca.planner.selection import select, unmatched
from barca.planner.staleness import changed_reads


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
            *filter(progress.has_run, scope.conditional_tasks),
        }
        self._listings: dict[str, Listing] = {}
        self._matched: set[tuple[str, str]] = set()
        self.lost_a_source = False

    def find_keys(self, state: NodeState) -> bool:
        """Set the node's partition keys if they can be known yet, and return whether it has them."""
        if not state.has_keys:
            node, scope = state.node, self._scope
            sources = {name: self._states[n] for name, n in scope.graph.wirings[node.id].key_sources.items()}
            if not all(map(self._has_provided_keys, sources.values())):
                return False
            state.keys = self._keys_of(node, sources)
            if node.id in scope.narrowed:
                state.selected = select(state.keys, scope.request.selection, self._matched)
        return True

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

    def _keys_of(self, node: Node, sources: dict[str, NodeState]) -> Keys:
        axes: dict[str, list[Any]] = {}
        for name, spec in node.dimensions.items():
            owner = f"{node.place}: the dimension `{name}` of {node.name}"
            if source := sources.get(name):
                listing = self._listings.get(source.node.id)
                axes[name] = listing.keys if listing else source.keys.axes[name]
            elif isinstance(spec, Expression):
                axes[name] = checked_keys(self._cache.evaluate_keys(node, spec), owner)
            elif isinstance(spec, markers.Periods):
                try:
                    axes[name] = checked_keys(spec, owner)
                except (ValueError, KeyError, TypeError, AttributeError, OverflowError, OSError) as error:
                    raise UsageError(
                        f"{owner}: {error}", 'Give ISO dates, and a zone such as "Europe/Paris".'
                    ) from None
            else:
                axes[name] = spec
        for source in sources.values():
            theirs = source.keys.axes
            if list(theirs) == list(axes) and all(theirs[name] is axes[name] for name in axes):
                return source.keys
        return Keys(axes, f"{node.place}: {node.name}")

    def link(self, state: NodeState) -> None:
        """Create the node's links to its upstream nodes."""
        keys = state.keys
        for edge in state.edges:
            source = self._states[edge.upstream]
            if edge.mode is Mode.SAME_KEY:
                state.links.append(link := Link(edge, source, _positions(state, source)))
                if source.selected is not None:
                    # `k=a,b` is one key where such a key exists and two where it does not.
                    updated = set(source.selected)
                    state.selected = [index for index in state.rows if link.row(index) in updated]
            elif edge.dimension and (listing := self._listings[edge.upstream]).versions is not None:
                axis = Keys({edge.dimension: keys.axes[edge.dimension]})
                positions = keys.positions_in(axis) if len(keys.dimensions) > 1 else None
                state.links.append(Link(edge, source, positions, listing))
            elif edge.parameter or not edge.dimension:  # a list that only provides keys is not an input
                state.links.append(Link(edge, source))
        for link in state.links:
            link.barrier = state.waits_at(link.source)


def _positions(state: NodeState, source: NodeState) -> list[int] | None:
    try:
        return state.keys.positions_in(source.keys)
    except KeyError as missing:
        raise UsageError(
            f"{state.node.place}: {state.node.name} has the partition key {missing.args[0]}, which its "
            f"upstream {source.node.name} does not have",
            f"Take the keys from it with partitions_from({source.node.function}).",
        ) from None
