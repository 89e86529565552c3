"""The files for which a sensor's value stands in, so that a change to them reruns only some keys.

By default these are the databases and tables that the sensor read, and only for steps that have the keys
of its `{key: version}` dict. With `covers=` they are the paths that it names, for every step below it.
"""

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from barca.planner import observed, paths
from barca.planner.nodes import Mode

if TYPE_CHECKING:
    from barca.planner.node_state import NodeState

_DATA = (*observed.CONTENTS, observed.NAMES, observed.SIZE, observed.TIME, observed.OUTPUT)
"""A sensor never covers code or a `.env` file."""


class Cover(NamedTuple):
    names: frozenset[str] = frozenset()
    patterns: tuple[str, ...] = ()

    def has(self, kind: str, name: str) -> bool:
        if kind in _DATA and name in self.names:
            return True
        if not self.patterns or kind not in (*_DATA, observed.FOLDER, observed.PATH):
            return False
        return any(paths.is_within(paths.database_of(name), pattern) for pattern in self.patterns)


NOTHING = Cover()


def covered_by_default(read: Iterable[tuple[str, str, str]]) -> set[str]:
    """The databases, their journals, and the table files and datasets among what a sensor read."""
    names = {name for kind, name, _ in read if kind in (*observed.CONTENTS, observed.NAMES)}
    return {
        name
        for name in names
        if paths.is_table(name)
        or paths.is_database(name)
        or name.endswith("/**")
        or paths.database_of(name) + paths.JOURNALS[0] in names
    }


def cover_of(state: "NodeState", fingerprints: observed.Fingerprints) -> Cover:
    """What the sensors above a node cover, as far as they have been run."""
    if not state.sensors:
        return NOTHING
    if state.cover is None:
        root, home = fingerprints.root, fingerprints.home
        patterns = (each for sensor in state.sensors for each in sensor.node.covers or ())
        cover = Cover(
            frozenset().union(*[each.sensed for each in _sensors_of_keys(state) if each.node.covers is None]),
            tuple(sorted({_as_evidence_names_it(pattern, root, home) for pattern in patterns})),
        )
        if not state.links:  # it has not been opened yet
            return cover
        state.cover = cover
    return state.cover


def _sensors_of_keys(state: "NodeState") -> Iterator["NodeState"]:
    """The sensors whose version of a key reaches this node's step for that key."""
    for link in state.links:
        if link.listing and link.source.node.kind == "sensor":
            yield link.source
        elif link.edge.mode is Mode.SAME_KEY and not link.source.node.by_value:
            yield from _sensors_of_keys(link.source)


def _as_evidence_names_it(pattern: str, root: str, home: str) -> str:
    full = os.path.normpath(os.path.join(root, home + pattern[1:] if pattern[:2] == "~/" else pattern))
    return "." if full == root else full.removeprefix(os.path.join(root, ""))
