"""Divide what a statement reaches into *blocks*, so that steps can share the work on a large amount of code.

A vertex of the graph reaches some blocks and some loose vertices: itself, and those that its successors
reach. Once the loose ones are many, they become a new block. A cycle counts as one vertex. The division
enters a hash, so it depends only on the graph that is reached, and not on the order of the walk.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from itertools import chain
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)
BLOCK_SIZE = 200
Block = frozenset[Any]
"""Its vertices. Two blocks may overlap."""


class Reached(NamedTuple):
    loose: frozenset[Any]
    blocks: frozenset[Block] = frozenset()

    def has_any(self, vertices: Set[Any]) -> bool:
        return not all(map(vertices.isdisjoint, (self.loose, *self.blocks)))


def merged(loose: Iterable[Any], others: Iterable[Reached]) -> Reached:
    """Return all of these together. Many loose vertices are first cleared of those that are in a block."""
    others = list(others)
    vertices = frozenset(loose).union(*[each.loose for each in others])
    blocks = frozenset[Block]().union(*[each.blocks for each in others])
    for block in blocks if len(vertices) >= BLOCK_SIZE else ():
        if not vertices.isdisjoint(block):
            vertices -= block
    return Reached(vertices, blocks)


class Blocks:
    """What each vertex of one graph reaches. `known` may give that for a vertex, to save the walk."""

    def __init__(
        self, successors: Callable[[Any], list[Any]], known: Callable[[Any], Reached | None]
    ) -> None:
        self._successors, self._known = successors, known
        self._reached: dict[Any, Reached] = {}
        self.made: dict[Block, Block] = {}  # so that equal blocks are one object, which compares at once

    def of(self, vertex: Any) -> Reached:
        if not self._is_done(vertex):
            self._walk(vertex)
        return self._reached[vertex]

    def _is_done(self, vertex: Any) -> bool:
        if vertex not in self._reached and (known := self._known(vertex)):
            self._reached[vertex] = known
        return vertex in self._reached

    def _walk(self, start: Any) -> None:
        """Finish each cycle after all that it leads to, by the path-based search for strong components."""
        unfinished: dict[Any, tuple[int, list[Any]]] = {}  # each with its position and its successors
        cycles: list[int] = []  # the positions at which the possible cycles start
        path: list[tuple[int, Iterator[Any]]] = [(-1, iter([start]))]
        while path:
            position, successors = path[-1]
            for vertex in successors:
                if vertex in unfinished:
                    while cycles[-1] > unfinished[vertex][0]:
                        cycles.pop()
                elif not self._is_done(vertex):
                    cycles.append(len(unfinished))
                    unfinished[vertex] = cycles[-1], (following := self._successors(vertex))
                    path.append((cycles[-1], iter(following)))
                    break
            else:
                path.pop()
                if cycles and cycles[-1] == position:
                    cycles.pop()
                    members = [unfinished.popitem() for _ in range(len(unfinished) - position)]
                    self._finish({vertex: following for vertex, (_, following) in members})

    def _finish(self, cycle: dict[Any, list[Any]]) -> None:
        following = set(chain.from_iterable(cycle.values())).difference(cycle)
        reached = merged(cycle, map(self._reached.__getitem__, following))
        if len(reached.loose) >= BLOCK_SIZE:
            block = self.made.setdefault(reached.loose, reached.loose)
            reached = Reached(frozenset(), reached.blocks | {block})
        self._reached.update(dict.fromkeys(cycle, reached))


class SetUnion(Set[T]):
    """A view of several sets as one, which saves each step a copy of what it shares with others."""

    def __init__(self, *sets: Set[T]) -> None:
        self.sets = tuple(filter(None, sets))

    def __contains__(self, item: object) -> bool:
        return any(item in each for each in self.sets)

    def __iter__(self) -> Iterator[T]:
        return iter(frozenset().union(*self.sets))

    def __len__(self) -> int:
        return len(frozenset().union(*self.sets))

    def __bool__(self) -> bool:
        return bool(self.sets)

    @classmethod
    def _from_iterable(cls, items: Iterable[Any]) -> frozenset[Any]:
        return frozenset(items)
