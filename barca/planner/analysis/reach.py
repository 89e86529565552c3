"""Find the code that a step's result can depend on, and hash it.

A step *reaches* the statements that bind the names it uses, and so on transitively. It also reaches code
that runs at import and could change them (see `effects`), in any module that its own module loads.

Two things keep the work linear in a large project. The modules that many files load have a `Reach` of their
own (see `loading`), and much code that many steps reach is hashed as blocks (see `blocks`).
"""

import sys
from collections.abc import Collection, Iterable, Iterator, Set
from functools import cached_property, reduce
from operator import or_
from typing import TypeVar

from msgspec import Struct

from barca.planner.analysis import blocks
from barca.planner.analysis.blocks import Block, Blocks, Reached, SetUnion, merged
from barca.planner.analysis.digests import BlockOrder, Digests, FileAliases
from barca.planner.analysis.effects import Effects, ImportEffects, computes, import_effects, lists_subclasses
from barca.planner.analysis.factories import at_import, find_makers
from barca.planner.analysis.import_order import ImportOrder, Rank, SharedOrder
from barca.planner.analysis.introspection import (
    Ability,
    Introspection,
    Visibility,
    loads_code,
    with_libraries,
)
from barca.planner.analysis.library_effects import LibraryEffects
from barca.planner.analysis.loading import Loaded
from barca.planner.analysis.logging_setup import only_sets_up_logging
from barca.planner.analysis.modules import Module
from barca.planner.analysis.names import Links, Names
from barca.planner.analysis.source import Ref, Source, Statement
from barca.planner.block_parts import BlockParts, registered
from barca.planner.hashing import BLOCKS, ORDER, STEP_NAME, definition_hash, digest

T = TypeVar("T")
Place = tuple[str, int]
"""A top-level statement: its file and first line."""
_DATA = ("container", "constant", "value", "other")


class Code(Struct, frozen=True):
    """The code that one step reaches: the parts of its definition, and what a worker needs to know."""

    parts: dict[str, str]  # each piece's name as shown to the user, and its digest or version
    places: Set[Place]
    memoizing: Set[Place]  # a read made under one of these may be served from memory later
    words: Set[str]
    loads_code: bool  # may import what cannot be seen from here
    identity: str = ""  # a digest of the project's code in it, whatever the step and its files are called
    docstrings: str = ""  # a digest of those that other code could get at, if there are any
    reads_docstrings: bool = False
    makes_objects: bool = False  # its value may hold a class or a function of the project
    import_effects: ImportEffects = ImportEffects()  # of the step's file
    libraries: frozenset[str] = frozenset()  # that it names, Python's own included
    closure: str = ""  # for a generated node, a digest of the values that its function holds

    @property
    def blocks(self) -> tuple[Set[Place], ...]:
        """The places, as sets that other steps may share, so that each set need be searched only once."""
        return self.places.sets if isinstance(self.places, SetUnion) else (self.places,)


_self_contained_cache: dict[tuple[str, str], tuple[object, Code]] = {}

Vertex = Statement | str
"""A statement, a library's name for all that change its state, or one of these two groups of statements."""
_EVERYWHERE, _LOGGING = "what counts for every step", "what sets up logging"


class _Summary(Struct, eq=False):
    """What some statements, a block or a step's loose ones, contribute whichever step reaches them."""

    statements: Collection[Statement]
    sources: set[Source]
    external: set[Ref]
    packages: set[str]  # that they import inside functions
    abilities: Ability
    places: frozenset[Place]
    memoizing: frozenset[Place]
    mutates: bool


class _View(Struct):
    """What those statements show to a step with certain abilities."""

    seen: Visibility
    words: frozenset[str]
    querying: list[Statement]
    quoted: set[Ref]


class _HashedBlock(Struct):
    name: str
    parts: BlockParts
    docstrings: list[str]  # one digest of them all, if there are any


def reach_of(names: Names, module: Module, loaded: Loaded) -> "Reach":
    """Return the `Reach` of a pipeline file that loads these modules."""
    links = Links(names, loaded)
    if find_makers(links):  # what runs at import then depends on all of the modules
        links = Links(names, loaded.unsplit())
    features = loaded.any(names.has_string_annotations), loaded.any(lists_subclasses)
    if not (of_shared := links.shared):
        return Reach(links, module, None, *features)
    shared = of_shared.loaded.once((Reach, features), lambda: Reach(of_shared, None, None, *features))
    return Reach(links, module, shared, *features)


class Reach:
    """Finds the code that each step in `module` reaches. That of `shared` modules has no module."""

    def __init__(
        self, links: Links, module: Module | None, shared: "Reach | None", has_strings: bool, subclasses: bool
    ) -> None:
        self._links, self._names, self._module, self._shared = links, links.names, module, shared
        self._has_strings = has_strings
        self._effects: Effects = Effects(at_import(links), shared._effects if shared else None, subclasses)
        self._libraries: LibraryEffects = LibraryEffects(
            links, self._effects, shared._libraries if shared else None
        )
        self._introspection = Introspection(links)
        self._groups: dict[str, list[Statement]] = {}  # without those of the shared modules
        for each in self._effects.everywhere:
            group = _LOGGING if only_sets_up_logging(links, each) else _EVERYWHERE
            self._groups.setdefault(group, []).append(each)
        self._touched = self._effects.touched.union(self._groups) if shared else set()
        self._blocks: Blocks = Blocks(self._successors, self._reached_in_shared)
        self._summaries: dict[Block, _Summary] = {}
        self._views: dict[tuple[Block, Ability], _View] = {}
        self._hashed: dict[tuple[Block, Ability, Source | None], _HashedBlock] = {}
        self._block_orders: dict[tuple[frozenset[Block], SharedOrder], BlockOrder] = {}
        self._shared_effects: dict[SharedOrder, tuple[ImportEffects, Rank]] = {}

    def may_change(self, statement: Statement) -> bool:
        """Return whether something that runs at import could alter the object that `statement` binds."""
        return self._effects.is_changed(statement) or self._everywhere.has_any({statement})

    def is_reassigned(self, statement: Statement) -> bool:
        return self._effects.is_reassigned(statement)

    @property
    def changes_environment(self) -> bool:
        """Whether importing the module may set a variable or `sys.path` before a package loads."""
        loose, found = self._everywhere
        used = self._external(_statements(loose)).union(*[self._of_block(each).external for each in found])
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
            any(each._effects.outward or _EVERYWHERE in each._groups for each in self._layers)
            or links.statements
            or self._libraries.imported_for_effect
            or self._effects.library_changers("builtins")
            or self._implied_by(step)
            or facts.queries
            or facts.has_effects
            or step.local_imports
            or step.rebinds
            or self._effects.is_wrapped(step)
            or any(ref[0] != "builtins" for ref in links.external)
        )

    def _analyse(
        self, step: Statement, held: Iterable[Statement] = (), libraries: Iterable[Ref] = ()
    ) -> Code:
        starts: set[Vertex] = {*held, _EVERYWHERE}
        while True:  # an implicit dependency may have dependencies of its own
            reached = self._reached(step, starts)
            own = self._summarise(reached.loose)
            summaries = [own, *map(self._of_block, reached.blocks)]
            external = set(libraries).union(*[each.external for each in summaries])
            able = with_libraries(reduce(or_, [each.abilities for each in summaries]), external)
            views = [self._view(own, able, step), *[self._view_of(each, able) for each in reached.blocks]]
            implicit: set[Vertex] = {*self._libraries.affecting(external)}
            if Ability.OBSERVES_LOGGING in able:
                implicit.add(_LOGGING)
            if has_queries := any(each.querying for each in views):
                implicit.update(self._found_by_queries(views))
            if implicit <= starts:
                break
            starts |= implicit

        files = FileAliases(self._names.modules, step.source, own.statements, bool(reached.blocks))
        digests = Digests(self._links, self._effects, files, step)
        parts, docstrings = digests.of_statements(own.statements), digests.of_docstrings(views[0].seen)
        if any(each.mutates for each in summaries):
            between = self._order_of(reached.blocks, step.source)
            parts[ORDER] = digests.of_order(own.statements, self._order, between)
        if hashed := [self._hash(each, able, step.source) for each in reached.blocks]:
            parts[BLOCKS] = " ".join(sorted(each.name for each in hashed))
            docstrings += [text for each in hashed for text in each.docstrings]
        identity, facts = definition_hash(parts), self._names.facts(step)
        words = _union([each.words for each in views])
        is_decorated = facts.shape != "function"  # its decorator gets the function
        if is_decorated or facts.shows_parameters or has_queries or not words.isdisjoint(facts.parameters):
            parts["code"] = digest(parts["code"], *facts.parameters)
        if (is_decorated and able & (Ability.READS_DOCSTRINGS | Ability.READS_NAMES)) or any(
            step in each.seen.named or step in each.seen.objects for each in views
        ):
            parts[STEP_NAME] = step.label
        used = frozenset(ref[0] for ref in external)
        packages = self._libraries.imported_for_effect.union(used, *[each.packages for each in summaries])
        return Code(
            parts=parts | digests.of_file_names(views[0].seen) | self._versions(packages),
            places=_union([each.places for each in summaries]),
            memoizing=_union([each.memoizing for each in summaries]),
            words=words,
            loads_code=any(map(loads_code, external)),
            identity=identity,
            docstrings=digest(*sorted(docstrings)) if docstrings else "",
            reads_docstrings=Ability.READS_DOCSTRINGS in able,
            makes_objects=any(each.seen.objects for each in views),
            import_effects=self._import_effects,
            libraries=used,
        )

    # The graph

    @property
    def _layers(self) -> list["Reach"]:
        return [self._shared, self] if self._shared else [self]

    def _successors(self, vertex: Vertex) -> list[Vertex]:
        if isinstance(vertex, str):
            grouped = [each for layer in self._layers for each in layer._groups.get(vertex, ())]
            return [*grouped, *self._effects.library_changers(vertex)]
        links = self._links.of(vertex)
        return [*links.statements, *self._implied_by(vertex), *[ref[0] for ref in links.external]]

    def _implied_by(self, statement: Statement) -> list[Statement]:
        """Return the statements that count along with this one, though none of its names leads there."""
        implied = self._effects.changers(statement) + self._links.of(statement).export_lists
        return implied + self._links.annotations(statement).statements if self._has_strings else implied

    def _reached(self, step: Statement, starts: Iterable[Vertex]) -> Reached:
        """Return what a step reaches. It is itself always loose, as is everything if there is little."""
        first = {*starts, *self._successors(step)}
        found: set[Vertex] = {step}
        fresh = first - found
        while fresh and len(found) + len(fresh) < blocks.BLOCK_SIZE:
            found |= fresh
            fresh = {each for vertex in fresh for each in self._successors(vertex)} - found
        if not fresh:
            return Reached(frozenset(found))
        reached = merged((), map(self._blocks.of, first))
        return reached._replace(loose=reached.loose | {step})

    @cached_property
    def _everywhere(self) -> Reached:
        return self._blocks.of(_EVERYWHERE)

    def _reached_in_shared(self, vertex: Vertex) -> Reached | None:
        """Return what a vertex reaches in the shared modules, unless this file's own could change that."""
        shared = self._shared
        if shared and (isinstance(vertex, str) or vertex.source in shared._links.loaded.own_sources):
            reached = shared._blocks.of(vertex)
            return None if reached.has_any(self._touched) else reached
        return None

    def _owner(self, block: Block) -> "Reach":
        """Return the `Reach` that keeps the work on a block: the shared one, if it would get the same."""
        shared = self._shared
        return shared if shared and block in shared._blocks.made and self._touched.isdisjoint(block) else self

    # What the statements contribute

    def _summarise(self, vertices: Iterable[Vertex]) -> _Summary:
        statements = _statements(vertices)
        return _Summary(
            statements,
            {each.source for each in statements},
            self._external(statements),
            {name for each in statements for name in self._libraries.imported_inside(each)},
            self._introspection.abilities(statements),
            frozenset([(each.source.path, each.line) for each in statements]),
            frozenset([(each.source.path, each.line) for each in statements if self._may_memoize(each)]),
            any(self._effects.is_active(each) or each.rebinds for each in statements),
        )

    def _of_block(self, block: Block) -> _Summary:
        owner = self._owner(block)
        if block not in owner._summaries:
            owner._summaries[block] = owner._summarise(block)
        return owner._summaries[block]

    def _view(self, summary: _Summary, able: Ability, step: Statement | None) -> _View:
        seen = self._introspection.visible(summary.statements, able, step)
        facts = {each: self._names.facts(each) for each in summary.statements}
        if Ability.READS_DOCSTRINGS in able:
            facts |= {each: self._names.facts(each).documented for each in seen.docstrings}
        return _View(
            seen,
            frozenset().union(*[each.words for each in facts.values()]),
            [statement for statement, each in facts.items() if each.queries],
            {ref for each in facts.values() for ref in each.quoted},
        )

    def _view_of(self, block: Block, able: Ability) -> _View:
        owner = self._owner(block)
        if (block, able) not in owner._views:
            owner._views[block, able] = owner._view(self._of_block(block), able, None)
        return owner._views[block, able]

    def _hash(self, block: Block, able: Ability, file: Source) -> _HashedBlock:
        """Hash a block for the steps of a file. Those of other files share that, unless it has their code."""
        owner, summary = self._owner(block), self._of_block(block)
        key = block, able, file if file in summary.sources else None
        if key not in owner._hashed:
            files = FileAliases(self._names.modules, key[2], summary.statements, True)
            digests, seen = (
                Digests(owner._links, owner._effects, files, None),
                self._view_of(block, able).seen,
            )
            name, parts = registered(digests.of_statements(summary.statements) | digests.of_file_names(seen))
            docstrings = sorted(digests.of_docstrings(seen))
            owner._hashed[key] = _HashedBlock(name, parts, [digest(*docstrings)] if docstrings else [])
        return owner._hashed[key]

    def _order_of(self, found: frozenset[Block], file: Source) -> BlockOrder:
        if not found:
            return BlockOrder()
        summaries, owner = list(map(self._of_block, found)), self
        if self._shared and all(
            self._owner(block) is self._shared
            and each.sources.isdisjoint(self._links.loaded.own_sources)
            and file not in each.sources
            for block, each in zip(found, summaries, strict=True)
        ):
            owner = self._shared
        if (key := (found, self._order.shared)) not in owner._block_orders:
            statements = {statement for each in summaries for statement in each.statements}
            digests = Digests(
                self._links, self._effects, FileAliases(self._names.modules, file, statements, True), None
            )
            owner._block_orders[key] = digests.of_block_order(statements, self._order)
        return owner._block_orders[key]

    @cached_property
    def _order(self) -> ImportOrder:
        assert self._module
        return ImportOrder.of(self._names.modules, self._module, self._links.loaded)

    @cached_property
    def _outward(self) -> list[Statement]:
        """The own modules' statements whose effects another file could notice."""
        return [*self._groups.get(_EVERYWHERE, ()), *self._effects.outward]

    @cached_property
    def _import_effects(self) -> ImportEffects:
        shared = self._shared
        if not any(each._outward for each in self._layers):
            return ImportEffects()
        if shared and not self._outward:
            if (key := self._order.shared) not in shared._shared_effects:
                order = ImportOrder(key, {})
                shared._shared_effects[key] = import_effects(
                    self._links, self._effects, shared._outward, order
                )
            found, last = shared._shared_effects[key]
            if not any(rank < last and computes(self._links, each) for each, rank in self._order.own.items()):
                return found
        statements = [statement for each in self._layers for statement in each._outward]
        return import_effects(self._links, self._effects, statements, self._order)[0]

    def _external(self, reached: Iterable[Statement]) -> set[Ref]:
        external = {ref for statement in reached for ref in self._links.of(statement).external}
        if self._has_strings:
            external.update(ref for each in reached for ref in self._links.annotations(each).external)
        return external

    def _found_by_queries(self, views: list[_View]) -> Iterator[Statement]:
        words = frozenset().union(*[each.words for each in views])
        quoted = {ref for each in views for ref in each.quoted}
        for statement in (statement for each in views for statement in each.querying):
            yield from self._named_by_queries(statement, words, quoted)
            yield from self._libraries.tables_for(statement)

    def _may_memoize(self, statement: Statement) -> bool:
        facts, effects = self._names.facts(statement), self._effects
        changed = effects.bound_to(statement, facts.changes_later)
        return (
            facts.may_memoize
            or effects.is_wrapped(statement)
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

    def _versions(self, imported: set[str]) -> dict[str, str]:
        third_party = imported - sys.stdlib_module_names - {"barca"}
        modules = self._names.modules
        versions = (modules.packages.versions(name, modules.ignored_packages) for name in third_party)
        return {f"package {name}": version for each in versions for name, version in each.items()}


def _statements(vertices: Iterable[Vertex]) -> list[Statement]:
    return [each for each in vertices if not isinstance(each, str)]


def _union(sets: list[frozenset[T]]) -> Set[T]:
    return SetUnion(*sets) if sets[1:] else sets[0]
