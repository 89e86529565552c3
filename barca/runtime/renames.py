"""Move the results of renamed or moved nodes to their new ids, before any command looks at them.

A dry run does this too, so that it agrees with the run. Renaming a node back works in the same way.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from barca.errors import UsageError
from barca.planner.graph import Graph
from barca.planner.renames import Identity
from barca.runtime.graphs import read_graph
from barca.settings.config import Settings
from barca.store.ledger.identities import Identities
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.usage import Usage


class Renames:
    def __init__(self, settings: Settings, graph: Graph, is_whole: bool, ledger: Ledger) -> None:
        """`is_whole` says whether the graph covers the whole project, rather than some of its files."""
        self._settings, self._graph, self._is_whole, self._ledger = settings, graph, is_whole, ledger
        self._identities = Identities(ledger)
        self._postponed: dict[str, str] = {}

    @cached_property
    def declared(self) -> dict[str, Identity]:
        """Every node of the project, whichever files the command is about."""
        return _identities_of(self._graphs(()))

    def follow(self) -> None:
        """Apply renames to the ledger. If a running run uses an old id, leave them to a later command."""
        identities, nodes = self._identities, self._graph.nodes
        if identities.stored.keys() <= nodes.keys():
            return
        if not (candidates := identities.renames(_identities_of([self._graph]))):
            return
        # A node that this graph lacks may be alive in a file that was not asked for, or cannot be read.
        graphs = self._graphs(identities.files(candidates.values()))
        unreadable = {fault.file for graph in graphs for fault in graph.faults}
        found, in_use = (
            identities.renames(_identities_of(graphs), unreadable),
            Usage(self._ledger).nodes_in_use(),
        )
        if not in_use.isdisjoint(found.values()):
            self._postponed = found
        elif found:
            from barca.store.rename import rename

            rename(self._ledger, found)
            self._identities = Identities(self._ledger)

    def note_run(self, planned: list[str]) -> None:
        """Store the current identities of the planned nodes, and of the nodes that have run before."""
        for node in filter(self._postponed.get, planned) if self._postponed else ():
            raise UsageError(
                f"'{self._postponed[node]}' is now '{node}', and a run in progress still uses the old names",
                "Wait for that run to end, so that its results can be moved to the new names.",
            )
        identities, graph = self._identities, self._graph
        for node in {*planned, *(identities.stored.keys() & graph.nodes.keys())}:
            identities.keep(node, graph.wirings[node].packed_identity)

    def _graphs(self, files: Iterable[str]) -> list[Graph]:
        """Return this command's graph, that of the whole project, and one for each of `files` that exists."""
        paths = {os.path.join(self._settings.root, file) for file in files}.difference(self._graph.files)
        wanted = [[path] for path in filter(os.path.isfile, paths)] + ([] if self._is_whole else [[]])
        graphs = [self._graph]
        for each in wanted:
            with suppress(UsageError):  # they declare no nodes
                graphs.append(read_graph(self._settings, each, tolerant=True))
        return graphs


def _identities_of(graphs: list[Graph]) -> dict[str, Identity]:
    return {node: graph.wirings[node].identity for graph in graphs for node in graph.nodes}
