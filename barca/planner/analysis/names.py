"""What a name in a file stands for, followed through imports to the statements that bind it."""

import builtins
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import barca
from barca.planner.analysis.facts import PURE_BUILTINS, Facts, facts_of
from barca.planner.analysis.modules import Module, Modules
from barca.planner.analysis.source import Import, Ref, Source, Statement

NODE_KINDS = ("asset", "task", "sensor", "check")
_BARCA_DECORATORS = (*NODE_KINDS, "sink", "unsafe")
_BARCA_MODULES = ("decorators", "markers", "branches", "sensors")
_SEE_THE_MODULE = {("builtins", name) for name in ("globals", "vars", "eval", "exec")} | {("sys", "modules")}


class Meaning(NamedTuple):
    """A name may have several: `try` and `if` leave it open which binding wins."""

    statements: list[Statement]  # that bind it, the imports on the way included
    modules: list[Module]  # when it is a first-party module itself
    external: list[Ref]  # its full names in Python or an installed package
    export_lists: list[Statement]  # each `__all__` that has a say in it

    @property
    def size(self) -> int:
        return len(self.statements) + len(self.modules) + len(self.external)


class _Studied:
    """What is known of a file's statements. It holds for as long as its decorators mean the same."""

    def __init__(self, source: Source, decorators: dict[Ref, str | None]) -> None:
        self.source, self.meanings = source, decorators
        self.decorators = {each: _barcas_decorators(each, decorators) for each in source.statements}
        self._harmless = _harmless_in(source)
        self._facts: dict[Statement, Facts] = {}

    def facts(self, statement: Statement) -> Facts:
        facts = self._facts.get(statement)
        if facts is None:
            dropped = tuple(self.decorators[statement])
            facts = self._facts[statement] = facts_of(statement, dropped, self._harmless)
        return facts

    @cached_property
    def executing(self) -> list[Statement]:
        found = ((each, self.facts(each)) for each in self.source.statements if not each.is_import)
        return [each for each, facts in found if facts.acts or facts.consumes or each.imports]

    @cached_property
    def has_string_annotations(self) -> bool:
        return bool(self.source.postponing) or any(self.facts(each).hints for each in self.source.statements)


_studied_before: dict[str, _Studied] = {}


class Names:
    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self._meanings: dict[tuple[Source, Ref], Meaning] = {}
        self._studied: dict[Source, _Studied] = {}

    def meaning(self, source: Source, ref: Ref) -> Meaning:
        meaning = self._meanings.get((source, ref))
        if meaning is None:
            meaning = self._meanings[source, ref] = Meaning([], [], [], [])
            self._in_source(source, ref, meaning, set())
            if not any(meaning) and hasattr(builtins, ref[0]):
                meaning.external.append(("builtins", *ref))
        return meaning

    def meaning_in(self, statement: Statement, ref: Ref) -> Meaning:
        """As seen from inside a statement, whose functions may have imports of their own."""
        meaning = self.meaning(statement.source, ref)
        local = [imported for imported in statement.local_imports if imported.name == ref[0]]
        if local:
            meaning = Meaning._make(each[:] for each in meaning)
            for imported in local:
                self._through(statement.source, imported, ref[1:], meaning, set())
        return meaning

    def export_list(self, module: Module) -> list[Statement]:
        source = module.source
        return (
            self.meaning(source, ("__all__",)).statements if source and "__all__" in source.bindings else []
        )

    def barca_name(self, meaning: Meaning) -> str | None:
        """`asset` for something that is `barca.asset`, under whatever alias."""
        return next((ref[1] for ref in meaning.external if ref[0] == "barca" and len(ref) == 2), None)

    def decorators(self, statement: Statement) -> dict[int, str]:
        """Barca's decorators on a function, by position."""
        return self._study(statement.source).decorators[statement]

    def facts(self, statement: Statement) -> Facts:
        return self._study(statement.source).facts(statement)

    def executing(self, module: Module) -> list[Statement]:
        """The statements that do more, at import, than bind a name."""
        return self._study(module.source).executing if module.source else []

    def has_string_annotations(self, module: Module) -> bool:
        return module.source is not None and self._study(module.source).has_string_annotations

    def _study(self, source: Source) -> _Studied:
        studied = self._studied.get(source)
        if studied is None:
            meanings = {ref: self.barca_name(self.meaning(source, ref)) for ref in source.decorators}
            studied = _studied_before.get(source.path)
            if not (studied and studied.source is source and studied.meanings == meanings):
                studied = _studied_before[source.path] = _Studied(source, meanings)
            self._studied[source] = studied
        return studied

    def _in_source(self, source: Source, ref: Ref, into: Meaning, seen: set[tuple[Source, Ref]]) -> None:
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
        into: Meaning,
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
        self, source: Source, imported: Import, rest: Ref, into: Meaning, seen: set[tuple[Source, Ref]]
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

    def _in_module(self, module: Module, ref: Ref, into: Meaning, seen: set[tuple[Source, Ref]]) -> None:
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


def _barcas_decorators(statement: Statement, meanings: dict[Ref, str | None]) -> dict[int, str]:
    names = [meanings[ref] if ref else None for ref in statement.decorators]
    found = {position: name for position, name in enumerate(names) if name and name in _BARCA_DECORATORS}
    is_helper = set(found.values()) == {"unsafe"} and names[1:]  # whose other decorators are not a step's
    return {} if is_helper else found


def _harmless_in(source: Source) -> frozenset[str]:
    """The pure built-ins that the file does not shadow, and its names for Barca's helpers."""
    ours = {i.name for i in source.imports if not i.level and i.module[0] == "barca"}
    if "*" in ours:
        ours.update(name for name in barca.__all__ if name not in source.bindings)
    ours -= {*source.ambiguous, "parallel", "parallel_map"}
    return (PURE_BUILTINS | {"print"}).difference(source.bindings) | ours


def _all_decides(source: Source | None, name: str) -> bool:
    """Whether `import *` may treat the name otherwise than it would with no `__all__`."""
    if not source or "__all__" not in source.bindings or name == "__all__":
        return False
    return source.exported is None or (name in source.exported) == name.startswith("_")


def _hides_its_module(package: Source, name: str) -> bool:
    """After `from .clean import clean` in a package, `clean` is the function."""
    imports = (statement.imports[0] for statement in package.bindings.get(name, ()) if statement.is_import)
    return any(imported.target[-2:] == (name, name) == (*imported.module[-1:], name) for imported in imports)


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
