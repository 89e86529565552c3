"""Resolve names through imports to the statements that bind them (`Names`), and follow those links
(`Links`).
"""

import builtins
import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import barca
from barca.planner.analysis.facts import PURE_BUILTINS, Facts, facts_of
from barca.planner.analysis.loading import Loaded, Loading
from barca.planner.analysis.modules import Module, Modules
from barca.planner.analysis.source import Import, Ref, Source, Statement

NODE_KINDS = ("asset", "task", "sensor", "check")
MAKE_NODES = (*NODE_KINDS, "sql_assets")
_BARCA_DECORATORS = (*NODE_KINDS, "sink", "unsafe")
_BARCA_MODULES = ("decorators", "markers", "branches", "sensors", "folders")
_EXPOSE_THE_MODULE = {("builtins", name) for name in ("globals", "vars", "eval", "exec")} | {
    ("sys", "modules")
}


class Resolution(NamedTuple):
    """Everything that a name may refer to. With `try` and `if`, more than one binding may win."""

    statements: list[Statement]  # that bind it, the imports on the way included
    modules: list[Module]  # when it is a first-party module itself
    external: list[Ref]  # its full names in Python or an installed package
    export_lists: list[Statement]  # each `__all__` that affects it

    @property
    def size(self) -> int:
        return len(self.statements) + len(self.modules) + len(self.external)


class _FileFacts:
    """The facts of a file's statements, which are valid while its decorators resolve to the same things."""

    def __init__(self, source: Source, decorators: dict[Ref, str | None]) -> None:
        self.source, self.resolutions = source, decorators
        self.decorators = {each: _barca_decorators(each, decorators) for each in source.statements}
        self._pure_names = _pure_names_in(source)
        self._facts: dict[Statement, Facts] = {}

    def facts(self, statement: Statement) -> Facts:
        facts = self._facts.get(statement)
        if facts is None:
            positions = tuple(self.decorators.get(statement, ()))
            facts = self._facts[statement] = facts_of(statement, positions, self._pure_names)
        return facts

    @cached_property
    def executing(self) -> list[Statement]:
        found = ((each, self.facts(each)) for each in self.source.statements if not each.is_import)
        return [each for each, facts in found if facts.has_effects or facts.consumes or each.imports]

    @cached_property
    def users(self) -> dict[str, list[Statement]]:
        """The statements by the last word of each name that they use."""
        found: dict[str, list[Statement]] = {}
        for statement in self.source.statements:
            for ref in self.facts(statement).uses:
                found.setdefault(ref[-1], []).append(statement)
        return found

    @cached_property
    def has_string_annotations(self) -> bool:
        return bool(self.source.future_annotations) or any(
            self.facts(each).hints for each in self.source.statements
        )


_file_facts_cache: dict[str, _FileFacts] = {}


class Names:
    """Resolves the names in a project's files, and caches the facts of their statements."""

    def __init__(self, modules: Modules) -> None:
        self.modules, self.loading = modules, Loading(modules)
        self._resolutions: dict[tuple[Source, Ref], Resolution] = {}
        self._file_facts: dict[Source, _FileFacts] = {}

    def resolve(self, source: Source, ref: Ref) -> Resolution:
        resolved = self._resolutions.get((source, ref))
        if resolved is None:
            resolved = self._resolutions[source, ref] = Resolution([], [], [], [])
            self._in_source(source, ref, resolved, set())
            if not any(resolved) and hasattr(builtins, ref[0]):
                resolved.external.append(("builtins", *ref))
        return resolved

    def resolve_in(self, statement: Statement, ref: Ref) -> Resolution:
        """Resolve a name as seen from inside a statement, whose functions may have their own imports."""
        resolved = self.resolve(statement.source, ref)
        local = [imported for imported in statement.local_imports if imported.name == ref[0]]
        if local:
            resolved = Resolution._make(each[:] for each in resolved)
            for imported in local:
                self._through(statement.source, imported, ref[1:], resolved, set())
        return resolved

    def export_list(self, module: Module) -> list[Statement]:
        source = module.source
        return (
            self.resolve(source, ("__all__",)).statements if source and "__all__" in source.bindings else []
        )

    def barca_name(self, resolved: Resolution) -> str | None:
        """Return the public name of Barca that this resolves to, such as `asset`, under whatever alias."""
        return next((ref[1] for ref in resolved.external if ref[0] == "barca" and len(ref) == 2), None)

    def decorators(self, statement: Statement) -> dict[int, str]:
        """Return Barca's decorators on a function, by position."""
        return self._facts_of_file(statement.source).decorators.get(statement, {})

    def facts(self, statement: Statement) -> Facts:
        return self._facts_of_file(statement.source).facts(statement)

    def executing(self, module: Module) -> list[Statement]:
        """Return the statements that do more at import than bind a name."""
        return self._facts_of_file(module.source).executing if module.source else []

    def users_of(self, source: Source, words: Iterable[str]) -> list[Statement]:
        """Return the statements that use a name which ends in one of these words."""
        users = self._facts_of_file(source).users
        return [each for word in words for each in users.get(word, ())]

    def has_string_annotations(self, module: Module) -> bool:
        return module.source is not None and self._facts_of_file(module.source).has_string_annotations

    def _facts_of_file(self, source: Source) -> _FileFacts:
        file_facts = self._file_facts.get(source)
        if file_facts is None:
            resolutions = {ref: self.barca_name(self.resolve(source, ref)) for ref in source.decorators}
            file_facts = _file_facts_cache.get(source.path)
            if not (file_facts and file_facts.source is source and file_facts.resolutions == resolutions):
                file_facts = _file_facts_cache[source.path] = _FileFacts(source, resolutions)
            self._file_facts[source] = file_facts
        return file_facts

    def _in_source(self, source: Source, ref: Ref, into: Resolution, seen: set[tuple[Source, Ref]]) -> None:
        if (source, ref) in seen:
            return
        seen.add((source, ref))
        bindings = source.bindings.get(ref[0], [])
        for statement in bindings:
            into.statements.append(statement)
            for imported in statement.imports:
                if imported.name == ref[0]:
                    self._through(source, imported, ref[1:], into, seen)
            for imported in statement.local_imports:  # bound through `global`
                if imported.name == ref[0]:
                    self._through(source, imported, ref[1:], into, seen)
        for statement in source.bindings.get("*", []):
            for imported in statement.imports:
                if imported.name == "*":
                    self._through_star(statement, imported, ref, bool(bindings), into, seen)

    def _through_star(
        self,
        statement: Statement,
        imported: Import,
        ref: Ref,
        bound: bool,
        into: Resolution,
        seen: set[tuple[Source, Ref]],
    ) -> None:
        chain: list[Module] = []
        if imported.module == ("barca",):
            exports = ref[0] in barca.__all__ and not bound
        elif chain := self.modules.chain(statement.source, imported):
            exports = True
        else:
            exports = not bound and not hasattr(builtins, ref[0])
        before = into.size
        if exports:
            self._through(statement.source, imported, ref, into, seen)
        if into.size > before:
            into.statements.append(statement)
            if chain and _all_decides(chain[-1].source, ref[0]):
                into.export_lists.extend(self.export_list(chain[-1]))

    def _through(
        self, source: Source, imported: Import, rest: Ref, into: Resolution, seen: set[tuple[Source, Ref]]
    ) -> None:
        chain = self.modules.chain(source, imported)
        path = (*imported.target, *rest)
        if chain:
            # An import finds its module by file, whatever the packages on the way bind to that name.
            depth = min(len(imported.module), len(imported.target))
            for module in chain[depth - (not imported.level) :][:1]:
                self._in_module(module, path[depth:], into, seen)
        elif not imported.level:
            inner = path[0] == "barca" and len(path) > 2 and path[1] in _BARCA_MODULES
            into.external.append(("barca", *path[2:]) if inner else path)

    def _in_module(self, module: Module, ref: Ref, into: Resolution, seen: set[tuple[Source, Ref]]) -> None:
        source = module.source
        if not ref or (module.path and not source):
            into.modules.append(module)
            return
        before = len(into.statements)
        if source:
            self._in_source(source, ref, into, seen)
        if source and len(ref) == 1 and _hides_its_module(source, ref[0]):
            return
        if submodule := self.modules.submodule(module, ref[0]):
            self._in_module(submodule, ref[1:], into, seen)
        elif (
            source
            and len(into.statements) == before
            and (ref[0] == "__dict__" or "__getattr__" in source.bindings)
        ):
            into.modules.append(module)


def _barca_decorators(statement: Statement, resolutions: dict[Ref, str | None]) -> dict[int, str]:
    names = [resolutions[ref] if ref else None for ref in statement.decorators]
    found = {position: name for position, name in enumerate(names) if name and name in _BARCA_DECORATORS}
    is_helper = set(found.values()) == {"unsafe"} and names[1:]  # whose other decorators are not a step's
    return {} if is_helper else found


def _pure_names_in(source: Source) -> frozenset[str]:
    """Return the pure built-ins that the file does not shadow, and its names for Barca's helpers."""
    ours = {i.name for i in source.imports if not i.level and i.module[0] == "barca"}
    if "*" in ours:
        ours.update(name for name in barca.__all__ if name not in source.bindings)
    ours -= {*source.ambiguous, "parallel", "parallel_map"}
    return (PURE_BUILTINS | {"print"}).difference(source.bindings) | ours


def _all_decides(source: Source | None, name: str) -> bool:
    """Return whether `__all__` may change how `import *` treats the name."""
    if not source or "__all__" not in source.bindings or name == "__all__":
        return False
    return source.exported is None or (name in source.exported) == name.startswith("_")


def _hides_its_module(package: Source, name: str) -> bool:
    """Return whether a name shadows its submodule, as after `from .clean import clean`."""
    imports = (statement.imports[0] for statement in package.bindings.get(name, ()) if statement.is_import)
    return any(imported.target[-2:] == (name, name) == (*imported.module[-1:], name) for imported in imports)


class ClosureTooLarge(Exception):
    """A closure has exceeded the limit that its caller set."""


class Links:
    """The references between statements, in the first-party modules `loaded` by one pipeline file."""

    def __init__(self, names: Names, loaded: Loaded) -> None:
        self.names, self.loaded, shared = names, loaded, loaded.shared
        self.shared: Links | None = shared.once(Links, lambda: Links(names, shared)) if shared else None
        self._annotations: dict[Statement, Resolution] = {}
        self._links: dict[Statement, Resolution] = {}

    def of(self, statement: Statement) -> Resolution:
        """Return everything that the statement's names refer to."""
        links = self._links.get(statement)
        if links is None:
            if self.shared and statement.source in self.shared.loaded.own_sources:
                return self.shared.of(statement)
            links = self._links[statement] = self.through(statement, self.names.facts(statement).uses)
        return links

    def annotations(self, statement: Statement) -> Resolution:
        """Return what the annotations refer to that this statement could expose to a library.

        Those of a plain function are not exposed as long as it is only ever called.
        """
        if statement in self._annotations:
            return self._annotations[statement]
        names, links, facts = self.names, self.of(statement), self.names.facts(statement)
        found = self._annotations[statement] = Resolution([], [], [], [])
        shown = [each for ref in facts.holds for each in names.resolve_in(statement, ref).statements]
        if facts.shape != "function" or facts.annotated - {statement.label}:
            shown.append(statement)
        for each in shown + links.statements if links.modules else shown:
            if (its := names.facts(each)).annotated:
                quoted = self.through(each, its.hints)
                found.statements.extend(
                    (*each.source.future_annotations, *quoted.statements, *quoted.export_lists)
                )
                found.external.extend(quoted.external)
        return found

    def through(self, statement: Statement, refs: Iterable[Ref]) -> Resolution:
        """Return what some of a statement's names refer to."""
        links = Resolution([], [], [], [])
        for ref in refs:
            found = self.names.resolve_in(statement, ref)
            links.statements.extend(found.statements)
            links.modules.extend(found.modules)
            links.external.extend(found.external)
            links.export_lists.extend(found.export_lists)
        if ("barca", "duckdb_connection") in links.external:
            links.external.append(("duckdb", "default_connection"))
        if any(ref[:2] in _EXPOSE_THE_MODULE for ref in links.external):
            links.modules.extend(self._add_all_of(statement.source, links))
        seen = set(links.modules)
        for module in links.modules:  # one that is passed around could have any of its names looked up
            inner = self.loaded.inside(module) if module.folder else []
            inner += self._add_all_of(module.source, links) if module.source else ()
            links.modules.extend(m for m in dict.fromkeys(inner) if m not in seen)
            seen.update(inner)
        return links

    def closure(self, starts: Iterable[Statement], limit: float = math.inf) -> dict[Statement, None]:
        """Return all the statements that names lead to from `starts`."""
        reached: dict[Statement, None] = {}
        waiting = list(starts)
        while waiting:
            statement = waiting.pop()
            if statement not in reached:
                reached[statement] = None
                if len(reached) > limit:
                    raise ClosureTooLarge
                waiting += self.of(statement).statements
        return reached

    def _add_all_of(self, source: Source, links: Resolution) -> list[Module]:
        """Add all of a file's statements and libraries to `links`, and return the modules that it imports."""
        modules = self.names.modules
        links.statements.extend(source.statements)
        links.external.extend(
            i.target for i in source.imports if not i.level and not modules.chain(source, i)
        )
        return modules.imported_by(source)
