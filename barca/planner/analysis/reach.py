"""Find the code that a step's result can depend on, and hash it.

A step *reaches* the statements that bind the names it uses, and so on transitively. It also reaches code
that runs at import and could change them (see `effects`), in any module that its own module loads.
"""

import ast
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from msgspec import Struct

from barca.planner.analysis.effects import Effects, ImportEffects, import_effects
from barca.planner.analysis.factories import at_import
from barca.planner.analysis.facts import Facts
from barca.planner.analysis.introspection import Introspection, loads_code
from barca.planner.analysis.library_effects import LibraryEffects
from barca.planner.analysis.logging_setup import observes_logging, only_sets_up_logging
from barca.planner.analysis.modules import Module, Modules
from barca.planner.analysis.names import Links, Names
from barca.planner.analysis.source import Function, Ref, Source, Statement
from barca.planner.hashing import (
    ALIAS,
    IMPORTS,
    MODULE_NAMES,
    ORDER,
    STEP_NAME,
    bytes_digest,
    definition_hash,
    digest,
)

Place = tuple[str, int]
"""A top-level statement: its file and first line."""
_DATA = ("container", "constant", "value", "other")


class Code(Struct, frozen=True):
    """The code that one step reaches: the parts of its definition, and what a worker needs to know."""

    parts: dict[str, str]  # each piece's name as shown to the user, and its digest or version
    places: frozenset[Place]
    memoizing: frozenset[Place]  # a read made under one of these may be served from memory later
    words: frozenset[str]
    loads_code: bool  # may import what cannot be seen from here
    identity: str = ""  # a digest of the project's code in it, whatever the step and its files are called
    docstrings: str = ""  # a digest of those that other code could get at, if there are any
    reads_docstrings: bool = False
    makes_objects: bool = False  # its value may hold a class or a function of the project
    import_effects: ImportEffects = ImportEffects()  # of the step's file
    libraries: frozenset[str] = frozenset()  # that it names, Python's own included
    closure: str = ""  # for a generated node, a digest of the values that its function holds


_self_contained_cache: dict[tuple[str, str], tuple[object, Code]] = {}


class _FileAliases:
    """The names under which a step's files are hashed, so that moving a file changes no hash.

    The step's own file is `.`. A file that it gets names from with `from ... import` is numbered in the
    order in which those imports lead to it. Any other kind of import puts a module's name in the code that
    uses it, so then the other files keep their paths.
    """

    def __init__(self, modules: Modules, step: Statement, reached: Collection[Statement]) -> None:
        self._aliases = {step.source: "."}
        self.imports: dict[Statement, str] = {}  # the digests of imports, without the path of their module
        self.parts: dict[str, str] = {}  # for the step's definition
        if len(reached) == 1:
            return
        origins: dict[Statement, Source] = {}
        names_a_module = False
        for statement in reached:
            if origin := _origin(modules, statement):
                origins[statement] = origin
                self.imports[statement] = digest(statement.label, statement.imports[0].target[-1])
            elif statement.imports or statement.local_imports:
                imports = (*statement.imports, *statement.local_imports)
                names_a_module |= any(modules.chain(statement.source, each) for each in imports)
        if origins and not names_a_module:
            self._number(step.source, origins)
        self.parts = {ALIAS + source.label: alias for source, alias in self._aliases.items()}
        if origins:
            routes = (
                f"{self.alias(s.source)} {s.label} {self.alias(origin)}" for s, origin in origins.items()
            )
            self.parts[IMPORTS] = digest(*sorted(set(routes)))

    def alias(self, source: Source) -> str:
        return self._aliases.get(source, source.label)

    def _number(self, own: Source, origins: dict[Statement, Source]) -> None:
        imported: dict[Source, list[Source]] = {}
        for statement in sorted(origins, key=lambda each: each.label):
            imported.setdefault(statement.source, []).append(origins[statement])
        found = [own]
        for source in found:
            for origin in imported.get(source, ()):
                if origin not in self._aliases:
                    self._aliases[origin] = str(len(found))
                    found.append(origin)


def _origin(modules: Modules, statement: Statement) -> Source | None:
    """For `from module import name`, return the project file that binds the name, unless it is a package."""
    if not statement.is_import or statement.rebinds:
        return None
    imported = statement.imports[0]
    chain = modules.chain(statement.source, imported)
    is_found = len(chain) == len(imported.module) + bool(imported.level)
    if not (chain and is_found and len(imported.target) > len(imported.module)) or chain[-1].folder:
        return None
    source = chain[-1].source
    return source if source and imported.target[-1] in source.bindings else None


class Reach:
    """Finds the code that each step in `module` reaches."""

    def __init__(self, names: Names, module: Module, loaded: list[Module]) -> None:
        self._names, self._module = names, module
        self._links = Links(names, loaded)
        self._effects = Effects(at_import(self._links))
        self._has_strings = any(map(names.has_string_annotations, loaded))
        self._introspection = Introspection(self._links)
        self._libraries = LibraryEffects(self._links, self._effects)
        everywhere = self._effects.everywhere
        self._logging = dict.fromkeys(each for each in everywhere if only_sets_up_logging(self._links, each))
        self._shared = self._closure([each for each in everywhere if each not in self._logging], {})

    def may_change(self, statement: Statement) -> bool:
        """Return whether something that runs at import could alter the object that `statement` binds."""
        return self._effects.is_changed(statement) or statement in self._shared

    def is_reassigned(self, statement: Statement) -> bool:
        return statement in self._effects.reassigned

    @property
    def changes_environment(self) -> bool:
        """Whether importing the module may set a variable or `sys.path` before a package loads."""
        used = (ref for statement in self._shared for ref in self._links.of(statement).external)
        return any(
            ref[:2] in (("os", "environ"), ("os", "putenv"), ("sys", "path")) or ref[0] in ("dotenv", "site")
            for ref in used
        )

    def of(self, step: Statement) -> Code:
        """Return a step's code. For a self-contained step it is cached across edits to its file."""
        if not self._is_self_contained(step):
            return self._analyse(step)
        name = (step.source.path, step.label)
        key = (self._names.facts(step), step.source.label, step.line, *self._links.of(step).external)
        before = _self_contained_cache.get(name)
        if before is None or before[0] != key:
            before = _self_contained_cache[name] = (key, self._analyse(step))
        return before[1]

    def of_generated(self, step: Statement, held: list[Statement], libraries: Iterable[str]) -> Code:
        """Return the code of a generated step, whose values hold these statements and libraries."""
        return self._analyse(step, held, {(name,) for name in libraries})

    def _is_self_contained(self, step: Statement) -> bool:
        """Return whether the step uses only built-ins, and no other statement or import affects it."""
        facts, links = self._names.facts(step), self._links.of(step)
        return not (
            self._shared
            or self._effects.outward
            or links.statements
            or self._libraries.imported_for_effect
            or self._implied_by(step)
            or facts.queries
            or facts.has_effects
            or step.local_imports
            or step.rebinds
            or step in self._effects.wrapped
            or any(ref[0] != "builtins" for ref in links.external)
        )

    def _analyse(
        self, step: Statement, held: Iterable[Statement] = (), libraries: Iterable[Ref] = ()
    ) -> Code:
        reached, size = self._closure([step, *held], self._shared), 0
        while size < len(reached):  # an implicit dependency may have dependencies of its own
            size = len(reached)
            external = self._external(reached).union(libraries)
            seen = self._introspection.of(step, reached, external)
            facts = {statement: self._names.facts(statement) for statement in reached}
            if seen.reads_docstrings:
                facts |= {each: facts[each].documented for each in seen.docstrings}
            words = frozenset().union(*[fact.words for fact in facts.values()])
            if implicit := self._implicit_dependencies(facts, words, external):
                reached = self._closure(implicit, reached)
        files = _FileAliases(self._names.modules, step, reached)
        parts = self._digests(step, reached, files) | self._order(step, reached, files) | files.parts
        identity = definition_hash(parts)
        if (
            seen.step_name
            or seen.step_parameters
            or any(fact.queries for fact in facts.values())
            or not words.isdisjoint(facts[step].parameters)
        ):
            parts["code"] = digest(parts["code"], *facts[step].parameters)
        if seen.step_name:
            parts[STEP_NAME] = step.label
        if seen.places:
            parts[MODULE_NAMES] = digest(*sorted(f"{files.alias(f)} {place}" for f, place in seen.places))
        docstrings = [
            files.alias(each.source) + self._names.facts(each).documented.digest for each in seen.docstrings
        ]
        return Code(
            parts=parts | self._versions({ref[0] for ref in external} | self._side_effect_packages(reached)),
            places=frozenset([(s.source.path, s.line) for s in reached]),
            memoizing=frozenset([(s.source.path, s.line) for s in reached if self._may_memoize(s)]),
            words=words,
            loads_code=any(map(loads_code, external)),
            identity=identity,
            docstrings=digest(*sorted(docstrings)) if docstrings else "",
            reads_docstrings=seen.reads_docstrings,
            makes_objects=seen.makes_objects,
            import_effects=self._import_effects,
            libraries=frozenset(ref[0] for ref in external),
        )

    @cached_property
    def _import_effects(self) -> ImportEffects:
        effects = self._effects
        statements = [each for each in (*effects.everywhere, *effects.outward) if each not in self._logging]
        return import_effects(self._links, effects, statements, lambda: self._ranks)

    def _external(self, reached: Iterable[Statement]) -> set[Ref]:
        external = {ref for statement in reached for ref in self._links.of(statement).external}
        if self._has_strings:
            external.update(ref for each in reached for ref in self._links.annotations(each).external)
        return external

    def _implicit_dependencies(
        self, facts: dict[Statement, Facts], words: frozenset[str], external: set[Ref]
    ) -> list[Statement]:
        """Return the statements that a library could find or be affected by, though no name leads there."""
        found = self._libraries.affecting(external)
        if self._logging and observes_logging(self._links, facts, external):
            found += self._logging
        if querying := [each for each, fact in facts.items() if fact.queries]:
            quoted = {ref for fact in facts.values() for ref in fact.quoted}
            found += [s for each in querying for s in self._named_by_queries(each, words, quoted)]
            found += [s for each in querying for s in self._libraries.tables_for(each)]
        return found

    def _side_effect_packages(self, reached: Iterable[Statement]) -> set[str]:
        local = (each for statement in reached for each in self._libraries.imported_inside(statement))
        return self._libraries.imported_for_effect.union(local)

    def _closure(self, starts: Iterable[Statement], known: dict[Statement, None]) -> dict[Statement, None]:
        return self._links.closure(starts, known, self._implied_by)

    def _implied_by(self, statement: Statement) -> list[Statement]:
        """Return the statements that count along with this one, though none of its names leads there."""
        implied = self._effects.changers(statement) + self._links.of(statement).export_lists
        return implied + self._links.annotations(statement).statements if self._has_strings else implied

    def _may_memoize(self, statement: Statement) -> bool:
        facts, effects = self._names.facts(statement), self._effects
        changed = effects.bound_to(statement, facts.changes_later)
        return (
            facts.may_memoize
            or statement in effects.wrapped
            or any(self._holds_state(each, facts.patches) for each in changed)
        )

    def _holds_state(self, statement: Statement, patched: bool) -> bool:
        facts = self._names.facts(statement)
        return facts.may_memoize or (
            patched if facts.shape == "function" else facts.shape not in ("constant", "import")
        )

    def _named_by_queries(
        self, statement: Statement, words: frozenset[str], quoted: set[Ref]
    ) -> Iterator[Statement]:
        """Yield what a query could name: a variable, as in `select * from rates`, or anything `quoted`."""
        names, bindings = self._names, statement.source.bindings
        for word in words if "*" in bindings else bindings.keys() & words:
            found = names.resolve(statement.source, (word,)).statements
            if any(names.facts(each).shape in _DATA for each in found):
                yield from found
        for ref in quoted:
            found = names.resolve_in(statement, ref).statements
            if not all(each.is_import for each in found):
                yield from found

    def _digests(self, step: Statement, reached: Iterable[Statement], files: _FileAliases) -> dict[str, str]:
        named: dict[str, list[str]] = {}
        for statement in reached:
            facts, file = self._names.facts(statement), statement.source.label
            name = f"helper {file}:{statement.label}" if statement.label else f"module-level code in {file}"
            digests = named.setdefault("code" if statement is step else name, [])
            own = self._digest(step, statement, files)
            if facts.shape != "import" or own not in digests:  # `import a.b` and `import a.c` bind one `a`
                digests.append(own)
            for module in self._links.of(statement).modules:
                if module.path and not module.source:
                    named[f"helper {module.name}"] = [bytes_digest(self._names.modules.read(module.path))]
        return {name: digest(*sorted(each)) if each[1:] else each[0] for name, each in sorted(named.items())}

    def _digest(self, step: Statement, statement: Statement, files: _FileAliases) -> str:
        facts = self._names.facts(statement)
        return facts.nameless_digest if statement is step else files.imports.get(statement, facts.digest)

    def _order(self, step: Statement, reached: Iterable[Statement], files: _FileAliases) -> dict[str, str]:
        """Hash the order of statements, but only relative to those that change or rebind something."""
        mutating = {s for s in reached if s in self._effects.active or s.rebinds}
        if not mutating:
            return {}
        ranks = self._ranks
        ordered = sorted(
            (s for s in reached if s in mutating or self._reads_at_import(s)),
            key=lambda s: (ranks.get(s, len(ranks)), files.alias(s.source), s.position),
        )
        order: list[str] = []
        between: set[str] = set()
        for statement in ordered:
            own = files.alias(statement.source) + self._digest(step, statement, files)
            if statement in mutating:
                certain = "!" if statement in ranks else "?"
                order += [*sorted(between), certain + own]
                between.clear()
            else:
                between.add(own)
        return {ORDER: digest(*order)}

    def _reads_at_import(self, statement: Statement) -> bool:
        facts, tree = self._names.facts(statement), statement.tree
        if "*" in statement.source.bindings:
            return True
        if isinstance(tree, Function) and facts.shape == "function":
            defaults = (*tree.args.defaults, *filter(None, tree.args.kw_defaults))
            return not all(isinstance(default, ast.Constant) for default in defaults)
        return facts.shape == "import" or bool(facts.uses)

    @cached_property
    def _ranks(self) -> dict[Statement, int]:
        """The order in which importing the module runs statements. Lazily imported ones are left out."""
        modules = self._names.modules
        ranks: dict[Statement, int] = {}
        seen: set[Module] = set()
        stack: list[Iterator[Module | Statement]] = [iter(modules.packages_and(self._module))]
        while stack:
            item = next(stack[-1], None)
            if item is None:
                stack.pop()
            elif isinstance(item, Statement):
                ranks.setdefault(item, len(ranks))
            elif item not in seen:
                seen.add(item)
                stack.append(self._run_by(item))
        return ranks

    def _run_by(self, module: Module) -> Iterator[Module | Statement]:
        for statement in module.source.statements if module.source else ():
            for imported in statement.imports:
                yield from self._names.modules.loaded_by(statement.source, imported)
            yield statement

    def _versions(self, imported: set[str]) -> dict[str, str]:
        third_party = imported - sys.stdlib_module_names - {"barca"}
        modules = self._names.modules
        versions = (modules.packages.versions(name, modules.ignored_packages) for name in third_party)
        return {f"package {name}": version for each in versions for name, version in each.items()}
