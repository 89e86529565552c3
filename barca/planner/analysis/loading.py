"""The modules that a pipeline file loads, split into a large set that other files load too, and the rest.

A project's files often all import one module that imports hundreds more. That shared set is walked and
analysed once, and each file adds only its own modules. The split saves time and must change no result, so
it may depend on the order in which files are read.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from statistics import median_high
from typing import Any, TypeVar

from barca.planner.analysis.modules import Module, Modules
from barca.planner.analysis.source import Source
from barca.planner.hashing import digest

T = TypeVar("T")
MIN_SHARED = 32
"""The fewest modules that are worth sharing."""


class Loaded:
    """Modules that include all that they import: those of `shared`, which has no such part, and `own`."""

    def __init__(self, own: list[Module], shared: "Loaded | None" = None) -> None:
        self.own, self.shared = own, shared
        self._listed: set[str] = set()
        self._results: dict[Hashable, Any] = {}

    def __iter__(self) -> Iterator[Module]:
        return chain(self.shared.own if self.shared else (), self.own)

    def unsplit(self) -> "Loaded":
        return Loaded(list(self))

    @cached_property
    def own_modules(self) -> frozenset[Module]:
        return frozenset(self.own)

    @cached_property
    def own_sources(self) -> dict[Source, None]:
        return {module.source: None for module in self.own if module.source}

    @cached_property
    def content(self) -> str:
        """A digest that is equal between commands for as long as the modules are unchanged."""
        return digest(self.shared.content if self.shared else "", *sorted(each.content for each in self.own))

    @cached_property
    def packages(self) -> set[str]:
        """The installed modules that importing these is sure to import."""
        return set().union(self.shared.packages if self.shared else (), *[m.packages for m in self.own])

    def any(self, test: Callable[[Module], bool]) -> bool:
        """Return whether any module passes a test. The answer for the shared ones is kept."""
        shared = self.shared
        return bool(shared and shared.once(test, lambda: shared.any(test))) or any(map(test, self.own))

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something about these modules only for the first of the files that share them."""
        if key not in self._results:
            self._results[key] = compute()
        result: T = self._results[key]
        return result

    def inside(self, package: Module) -> list[Module]:
        """Return the modules in a package, at any depth."""
        self._listed.add(prefix := package.name + ".")
        return [each for each in self if each.name.startswith(prefix)]

    @property
    def is_split_wrongly(self) -> bool:
        """Whether shared code was found to expose a package, in which it would also see an own module."""
        listed = tuple(self.shared._listed) if self.shared else ()
        return bool(listed) and any(each.name.startswith(listed) for each in self.own)


class Loading:
    """Finds what each file loads, and notices the modules that several have in common."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._walks = Counter[Module]()  # how often each module was among a file's many own ones
        self._by_root: dict[Module, list[tuple[set[Module], Loaded]]] = {}

    def of(self, module: Module) -> Loaded:
        """Return the module, its packages, and every first-party module that importing it may load."""
        own, shared = self._walk(module)
        if len(own) >= MIN_SHARED:
            usual = median_high(self._walks[each] for each in own)
            common = [each for each in own if usual and self._walks[each] >= usual]
            self._walks.update(own)
            if common:
                shared = self._share([*common, *(shared or ())])
                own = [each for each in own if each not in shared.own_modules]
        return Loaded(own, shared)

    def _walk(self, module: Module) -> tuple[list[Module], Loaded | None]:
        """Follow imports, but not into a shared set once all of its roots have been met."""
        found: list[Module] = []
        seen: set[Module] = set()
        shared: Loaded | None = None
        known = frozenset[Module]()

        def meet(modules: Iterable[Module]) -> None:
            nonlocal shared, known
            for each in modules:
                if each not in seen:
                    seen.add(each)
                    found.append(each)
                    for roots, candidate in self._by_root.get(each, ()):
                        if roots <= seen and known < candidate.own_modules:
                            shared, known = candidate, candidate.own_modules

        meet(self._modules.packages_and(module))
        for each in found:
            if each not in known:
                meet(self._imported_by(each))
        return [each for each in found if each not in known], shared

    def _share(self, modules: list[Module]) -> Loaded:
        """Register these modules and their imports under their *roots*: a few that load all the others."""
        roots: set[Module] = set()
        covered: dict[Module, None] = {}
        for root in sorted(modules, key=lambda each: (-len(self._imported_by(each)), each.name)):
            if root in covered:
                continue
            waiting = [root]
            while waiting:
                roots.discard(each := waiting.pop())
                if each not in covered:
                    covered[each] = None
                    waiting += self._imported_by(each)
            roots.add(root)
        shared = Loaded(list(covered))
        for root in roots:
            self._by_root.setdefault(root, []).append((roots, shared))
        return shared

    def _imported_by(self, module: Module) -> list[Module]:
        return self._modules.imported_by(module.source) if module.source else []
