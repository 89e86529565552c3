"""Opening a table: its keys, which rows of its inputs each key reads, and which rows need a decision."""

from collections.abc import Iterable
from typing import Any

from barca import markers
from barca.errors import UsageError, join_truncated
from barca.planner.cache_reader import CacheReader, Listing
from barca.planner.keys import Keys, checked_keys, text_of
from barca.planner.lookup import changed_reads
from barca.planner.node_state import Link, NodeState
from barca.planner.nodes import Expression, Mode, Node
from barca.planner.partition_index import PartitionIndex
from barca.planner.progress import Progress
from barca.planner.scope import Scope
from barca.planner.selection import select, unmatched


class PartitionExpander:
    """A source of keys whose artifact is found to be gone is added to the run's `lost`."""

    def __init__(
        self, scope: Scope, known: CacheReader, tables: dict[str, NodeState], progress: Progress
    ) -> None:
        self._scope, self._known, self._tables, self._lost = scope, known, tables, progress.lost
        # A task that an earlier plan or attempt ran stands for this run, though its inputs may be new.
        self._excepted = {*scope.pinned, *scope.behind, *filter(progress.has_run, scope.following)}
        self._listings: dict[str, Listing] = {}
        self._matched: set[tuple[str, str]] = set()
        self.lost_a_source = False

    def find_keys(self, table: NodeState) -> bool:
        """Give the table its keys, if they can be known yet."""
        if not table.has_keys:
            node, scope = table.node, self._scope
            sources = {name: self._tables[n] for name, n in scope.graph.wirings[node.id].key_sources.items()}
            if not all(map(self._gives_keys, sources.values())):
                return False
            table.keys = self._keys_of(node, sources)
            if node.id in scope.narrowed:
                table.selected = select(table.keys, scope.request.selection, self._matched)
        return True

    def open(self, table: NodeState) -> Iterable[int]:
        """Give a table that has keys its links and its sheet. Returns the rows that the sheet leaves open."""
        known, node = self._known, table.node
        if not self._scope.is_whole_pin(node.id):
            self.link(table)
        basis = table.basis() if node.dimensions and table.results and self.keeps_sheet(table) else None
        sheet = known.sheet(node.id, basis, table.keys) if basis else None
        table.sheet = sheet or PartitionIndex(len(table.keys))
        if sheet is None or node.id in self._scope.forced:
            return table.rows
        stale = sheet.stale(
            table.stamps(), lambda ids: not changed_reads(known, table, ids.split()), self._lost
        )
        for link in table.links:
            if link.outlet is not link.source and link.outlet.steps:  # these stand only if their checks pass
                stale = sorted({*stale, *filter(link.step, table.rows)})
        return stale if table.selected is None else sorted(set(stale).intersection(table.selected))

    def keeps_sheet(self, table: NodeState) -> bool:
        return bool(table.node.dimensions) and table.reusable and table.node.id not in self._excepted

    def unmatched(self) -> list[tuple[str, str]]:
        """The `--partition` values that are no key, as far as the keys are known."""
        return [
            (name, piece)
            for name, piece in unmatched(self._scope.request.selection, self._matched)
            if (tables := self._with_dimension(name)) and all(table.has_keys for table in tables)
        ]

    def check_selection(self) -> None:
        """Refuse a `--partition` value that is no key, unless a sensor may yet make it one."""
        for name, text in self.unmatched():
            tables = self._with_dimension(name)
            if not any(
                table.sensors and self._scope.graph.wirings[table.node.id].key_sources for table in tables
            ):
                keys = [text_of(key) for key in tables[0].keys.axes[name]]
                raise UsageError(
                    f"--partition {name}={text} names a key that does not exist",
                    f"The keys are: {join_truncated(keys)}.",
                )

    def _with_dimension(self, name: str) -> list[NodeState]:
        return [table for table in self._tables.values() if name in table.node.dimensions]

    def _gives_keys(self, source: NodeState) -> bool:
        node = source.node
        if node.dimensions:
            return source.has_keys
        if source.outlet.ended and node.id not in self._listings:
            record = self._known.record(source.sheet.ids[0])
            if listing := self._known.listing(record.artifact, f"{node.place}: the result of {node.name}"):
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
                axes[name] = checked_keys(self._known.evaluate_keys(node, spec), owner)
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

    def link(self, table: NodeState) -> None:
        keys = table.keys
        for edge in table.edges:
            source = self._tables[edge.upstream]
            if edge.mode is Mode.SAME_KEY:
                table.links.append(link := Link(edge, source, _positions(table, source)))
                if source.selected is not None:
                    # `k=a,b` is one key where such a key exists and two where it does not.
                    updated = set(source.selected)
                    table.selected = [index for index in table.rows if link.row(index) in updated]
            elif edge.dimension and (listing := self._listings[edge.upstream]).versions is not None:
                axis = Keys({edge.dimension: keys.axes[edge.dimension]})
                positions = keys.positions_in(axis) if len(keys.dimensions) > 1 else None
                table.links.append(Link(edge, source, positions, listing))
            elif edge.parameter or not edge.dimension:  # a list that only gives keys is no input
                table.links.append(Link(edge, source))
        for link in table.links:
            link.outlet = table.waits_at(link.source)


def _positions(table: NodeState, source: NodeState) -> list[int] | None:
    try:
        return table.keys.positions_in(source.keys)
    except KeyError as missing:
        raise UsageError(
            f"{table.node.place}: {table.node.name} has the key {missing.args[0]}, which its "
            f"input {source.node.name} lacks",
            f"Take the keys from it with partitions_from({source.node.function}).",
        ) from None
