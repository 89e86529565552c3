"""The statements, modules and libraries that a statement refers to."""

import math
from collections.abc import Callable, Iterable

from barca.planner.analysis.modules import Module
from barca.planner.analysis.names import Meaning, Names
from barca.planner.analysis.source import Ref, Source, Statement

_SEE_THE_MODULE = {("builtins", name) for name in ("globals", "vars", "eval", "exec")} | {("sys", "modules")}


class TooWide(Exception):
    """A closure has passed the limit that its caller set."""


class Links:
    """`loaded` are the first-party modules that one pipeline file may load."""

    def __init__(self, names: Names, loaded: list[Module]) -> None:
        self.names, self.loaded = names, loaded
        self._annotations: dict[Statement, Meaning] = {}
        self._links: dict[Statement, Meaning] = {}

    def of(self, statement: Statement) -> Meaning:
        links = self._links.get(statement)
        if links is None:
            links = self._links[statement] = self.through(statement, self.names.facts(statement).uses)
        return links

    def annotations(self, statement: Statement) -> Meaning:
        """What gives a meaning to the annotations that it could show to a library.

        Those of a plain function stay unseen for as long as it is only ever called.
        """
        if statement in self._annotations:
            return self._annotations[statement]
        names, links, facts = self.names, self.of(statement), self.names.facts(statement)
        found = self._annotations[statement] = Meaning([], [], [], [])
        shown = [each for ref in facts.holds for each in names.meaning_in(statement, ref).statements]
        if facts.shape != "function" or facts.annotated - {statement.label}:
            shown.append(statement)
        for each in shown + links.statements if links.modules else shown:
            if (its := names.facts(each)).annotated:
                quoted = self.through(each, its.hints)
                found.statements.extend((*each.source.postponing, *quoted.statements, *quoted.export_lists))
                found.external.extend(quoted.external)
        return found

    def through(self, statement: Statement, refs: Iterable[Ref]) -> Meaning:
        """What some of a statement's names lead to."""
        links = Meaning([], [], [], [])
        for ref in refs:
            found = self.names.meaning_in(statement, ref)
            links.statements.extend(found.statements)
            links.modules.extend(found.modules)
            links.external.extend(found.external)
            links.export_lists.extend(found.export_lists)
        if ("barca", "duckdb_connection") in links.external:
            links.external.append(("duckdb", "default_connection"))
        if any(ref[:2] in _SEE_THE_MODULE for ref in links.external):
            links.modules.extend(self._add_all_of(statement.source, links))
        seen = set(links.modules)
        for module in links.modules:  # one that is passed around could have any of its names looked up
            inner = [m for m in self.loaded if m.name.startswith(module.name + ".")] if module.folder else []
            inner += self._add_all_of(module.source, links) if module.source else ()
            links.modules.extend(m for m in dict.fromkeys(inner) if m not in seen)
            seen.update(inner)
        return links

    def closure(
        self,
        starts: Iterable[Statement],
        known: dict[Statement, None] | None = None,
        also: Callable[[Statement], Iterable[Statement]] | None = None,
        limit: float = math.inf,
    ) -> dict[Statement, None]:
        reached, waiting = dict(known or {}), list(starts)
        while waiting:
            statement = waiting.pop()
            if statement not in reached:
                reached[statement] = None
                if len(reached) > limit:
                    raise TooWide
                waiting += self.of(statement).statements
                if also:
                    waiting += also(statement)
        return reached

    def _add_all_of(self, source: Source, links: Meaning) -> list[Module]:
        """Returns the modules that the file imports."""
        modules = self.names.modules
        links.statements.extend(source.statements)
        links.external.extend(
            i.target for i in source.imports if not i.level and not modules.chain(source, i)
        )
        return modules.imported_by(source)
