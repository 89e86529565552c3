"""The order in which importing a pipeline file runs top-level statements."""

from collections.abc import Container, Iterable, Iterator
from math import inf

from barca.planner.analysis.loading import Loaded
from barca.planner.analysis.modules import Module, Modules
from barca.planner.analysis.source import Statement

Rank = tuple[float, float]
LAST: Rank = (inf, inf)
"""The rank of a statement that only a function's import may run."""


class SharedOrder:
    """The statements of shared modules that have run after some imports of them, each with its position."""

    def __init__(self) -> None:
        self.positions: dict[Statement, int] = {}
        self._seen: set[Module] = set()
        self._after: dict[Module, SharedOrder] = {}

    def then(self, modules: Modules, module: Module) -> "SharedOrder":
        """Return the order after one more import, which is one object for all the files that import alike."""
        if module in self._seen:
            return self
        if module not in self._after:
            after = self._after[module] = SharedOrder()
            after.positions, after._seen = self.positions.copy(), self._seen.copy()
            for each in _run(modules, [module], after._seen, ()):
                assert isinstance(each, Statement)
                after.positions[each] = len(after.positions)
        return self._after[module]


class ImportOrder:
    """Ranks the statements that importing some modules runs. Lazily imported ones are left out."""

    def __init__(self, shared: SharedOrder, own: dict[Statement, Rank]) -> None:
        self.shared, self.own = shared, own

    @classmethod
    def of(cls, modules: Modules, module: Module, loaded: Loaded) -> "ImportOrder":
        shared = loaded.shared or Loaded([])
        order = cls(shared.once(SharedOrder, SharedOrder), {})
        for each in _run(modules, modules.packages_and(module), set(), shared.own_modules):
            if isinstance(each, Module):
                order.shared = order.shared.then(modules, each)
            else:
                order.own[each] = len(order.shared.positions), len(order.own)
        return order

    def __iter__(self) -> Iterator[Statement]:
        yield from self.shared.positions
        yield from self.own

    def rank(self, statement: Statement) -> Rank:
        position = self.shared.positions.get(statement)
        return self.own.get(statement, LAST) if position is None else (position, inf)


def _run(
    modules: Modules, starts: Iterable[Module], seen: set[Module], skipped: Container[Module]
) -> Iterator[Module | Statement]:
    """Yield the statements that importing `starts` runs, and in place of theirs the `skipped` modules."""
    stack: list[Iterator[Module | Statement]] = [iter(starts)]
    while stack:
        item = next(stack[-1], None)
        if item is None:
            stack.pop()
        elif isinstance(item, Statement) or item in skipped:
            yield item
        elif item not in seen:
            seen.add(item)
            stack.append(_run_by(modules, item))


def _run_by(modules: Modules, module: Module) -> Iterator[Module | Statement]:
    for statement in module.source.statements if module.source else ():
        for imported in statement.imports:
            yield from modules.loaded_by(statement.source, imported)
        yield statement
