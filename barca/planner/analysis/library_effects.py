"""Dependencies through libraries that no name in the step leads to.

- A package that is imported and never named is there for its side effects, so its version counts.
- So is a call into a library at import whose result nothing uses. It counts for the steps that use
  a library with which that one shares a package.
- A query whose text is not in the source may name any table that its file holds in a variable.
- A loader that builds Python objects from text may fetch anything from the imported modules.
"""

import ast
import re
import sys
from functools import cached_property

from barca.planner.analysis.effects import Effects
from barca.planner.analysis.libraries import is_unknown
from barca.planner.analysis.names import Links
from barca.planner.analysis.source import Definition, Import, Ref, Source, Statement

_TABLE_LIBRARIES = ("pandas", "geopandas", "polars", "pyarrow", "duckdb", "numpy")
_FETCHES_BY_NAME = re.compile(
    r"yaml\.((unsafe|full)_load|(c?loader\.|cyaml\.)?C?(Unsafe|Full)?Loader)|jsonpickle\.|pydoc\.locate"
    r"|ruamel\.yaml\.(Unsafe)?Loader"
)


class LibraryEffects:
    def __init__(self, links: Links, effects: Effects, shared: "LibraryEffects | None") -> None:
        self._links, self._names, self._effects, self._shared = links, links.names, effects, shared
        self._tables: dict[Source, list[Statement]] = {}

    @cached_property
    def imported_for_effect(self) -> set[str]:
        """The packages that some loaded file imports with a plain `import`, and that none of them names."""
        imported = {
            each.name
            for source in self._links.loaded.own_sources
            for statement in source.statements
            for each in statement.imports
            if self._is_plain_import(source, each)
        }
        imported.update(self._shared.imported_for_effect if self._shared else ())
        return {name for name in imported if not self._is_named([name])}

    def imported_inside(self, statement: Statement) -> list[str]:
        """Return the packages that the statement's functions import, whether or not they use them."""
        chain, source = self._names.modules.chain, statement.source
        return [each.module[0] for each in statement.local_imports if not (each.level or chain(source, each))]

    def affecting(self, external: set[Ref]) -> list[Statement]:
        """Return the statements that count for a step which uses these library names."""
        if any(_FETCHES_BY_NAME.match(".".join(ref)) for ref in external):
            return [
                each
                for source in self._sources
                for each in source.statements
                if not self._names.decorators(each)
            ]
        if not self._calls_for_effect:
            return []
        used = self._packages_of({ref[0] for ref in external})
        return [each for each, packages in self._calls_for_effect.items() if not used.isdisjoint(packages)]

    def tables_for(self, statement: Statement) -> list[Statement]:
        """Return the variables that its queries could name, if their text is not in the source."""
        names, source = self._names, statement.source

        def is_literal(ref: Ref | None) -> bool:
            bound = names.resolve_in(statement, ref).statements if ref else []
            return bool(bound) and all(names.facts(each).shape in ("constant", "import") for each in bound)

        if all(map(is_literal, names.facts(statement).computed_queries)):
            return []
        if source not in self._tables:
            visible = (
                {name for each in self._sources for name in each.bindings}
                if "*" in source.bindings
                else source.bindings
            )
            bound = (names.resolve(source, (name,)).statements for name in visible)
            self._tables[source] = [
                each for found in bound if any(map(self._may_be_table, found)) for each in found
            ]
        return self._tables[source]

    def _may_be_table(self, statement: Statement) -> bool:
        if self._names.facts(statement).shape not in ("other", "container", "value"):
            return (
                "global" in statement.text
                and not self._names.decorators(statement)
                and statement.binds[1:] != []
            )
        used = (ref for each in self._links.closure([statement]) for ref in self._links.of(each).external)
        return any(ref[0] in _TABLE_LIBRARIES or is_unknown(ref) for ref in used)

    @cached_property
    def _calls_for_effect(self) -> dict[Statement, set[str]]:
        """The library calls at import whose results are unused, with the packages that each may change."""
        shared = self._shared._calls_for_effect if self._shared else {}
        found = {
            each: packages
            for each, packages in shared.items()
            if not self._is_named(each.binds) and each not in self._effects.everywhere
        }
        for statement in self._effects.active.difference(self._effects.everywhere):
            if statement.binds and not isinstance(statement.tree, Definition):
                facts = self._names.facts(statement)
                called = self._links.through(statement, facts.calls & facts.runs)
                further = self._links.closure(called.statements)
                external = [
                    *called.external,
                    *(ref for each in further for ref in self._links.of(each).external),
                ]
                libraries = {ref[0] for ref in external if is_unknown(ref)}
                if libraries and not self._is_named(statement.binds):
                    found[statement] = self._packages_of(libraries)
        return found

    @cached_property
    def _sources(self) -> list[Source]:
        return [module.source for module in self._links.loaded if module.source]

    def _is_named(self, names: list[str]) -> bool:
        return not self._named.isdisjoint(names) or bool(self._shared and self._shared._is_named(names))

    @cached_property
    def _named(self) -> set[str]:
        """Every name that the own files read, also in the arguments of Barca's decorators."""
        named: set[str] = set()
        for statement in (each for source in self._links.loaded.own_sources for each in source.statements):
            named.update(*self._names.facts(statement).uses)
            for position in self._names.decorators(statement):
                for node in ast.walk(getattr(statement.tree, "decorator_list", [])[position]):
                    named.add(getattr(node, "id", None) or getattr(node, "attr", ""))
        return named

    def _packages_of(self, modules: set[str]) -> set[str]:
        packages = self._names.modules.packages
        return {
            name
            for module in modules - sys.stdlib_module_names - {"barca"}
            for name in packages.versions(module)
        }

    def _is_plain_import(self, source: Source, imported: Import) -> bool:
        is_plain = not imported.level and imported.target == imported.module[:1] == (imported.name,)
        return is_plain and is_unknown(imported.module) and not self._names.modules.chain(source, imported)
