"""The code that a step's result can depend on, and its digests.

A step reaches the statements that bind the names it uses, and so on from those. It also reaches
what runs at import and could change them, in any module that its own module loads:

- A change to a plain list, dict or set counts for the steps that reach that container.
- A call or decorator whose result is bound to a name counts for the steps that reach anything
  mutable which the call could touch.
- Every other effect (a library setting, a patched attribute, a bare call) counts for every step.
"""

import ast
import sys
from collections.abc import Iterable

from msgspec import Struct

from barca.planner.facts import ANYTHING
from barca.planner.hashing import bytes_digest, digest
from barca.planner.modules import Module
from barca.planner.names import Meaning, Names
from barca.planner.source import Ref, Statement

Place = tuple[str, int]
"""A top-level statement: its file and first line."""
ORDER = "statement order"
_SEE_THE_MODULE = {("builtins", name) for name in ("globals", "vars", "eval", "exec")} | {("sys", "modules")}
_LOAD_CODE = {("builtins", name) for name in ("__import__", "exec")} | {("sys", "modules"), ("sys", "path")}
_LOAD_CODE |= {("importlib", name) for name in ("import_module", "util", "machinery", "reload")}
_LOADERS = ("runpy", "pkgutil", "site")


class Code(Struct, frozen=True):
    parts: dict[str, str]  # what to call each piece when it changes, and its digest or version
    places: frozenset[Place]
    remembering: frozenset[Place]  # a read made under one of these may be served from memory later
    words: frozenset[str]
    loads_code: bool  # may import what cannot be seen from here


class Reach:
    """The reach of the steps in one module."""

    def __init__(self, names: Names, loaded: list[Module]) -> None:
        self._names = names
        self._loaded = loaded
        self._links: dict[Statement, Meaning] = {}
        self._changers: dict[Statement, list[Statement]] = {}
        self._wrapped: set[Statement] = set()
        self._everywhere: list[Statement] = []
        for module in loaded:
            for statement in module.source.statements if module.source else ():
                self._note_effects(statement)
        self._shared = self._closure(self._everywhere, {}, with_changers=True)

    def may_change(self, statement: Statement) -> bool:
        """Whether something that runs at import could alter the object that `statement` binds."""
        changers = (changer for changer in self._changers.get(statement, ()) if changer is not statement)
        return any(changers) or statement in self._shared

    @property
    def changes_environment(self) -> bool:
        """Whether importing the module may set a variable or `sys.path` before a package loads."""
        used = (ref for statement in self._shared for ref in self._links_of(statement).external)
        return any(
            ref[:2] in (("os", "environ"), ("os", "putenv"), ("sys", "path")) or ref[0] in ("dotenv", "site")
            for ref in used
        )

    def of(self, step: Statement) -> Code:
        reached = self._closure([step], self._shared, with_changers=True)
        facts = [self._names.facts(statement) for statement in reached]
        words = frozenset().union(*[fact.words for fact in facts])
        for statement, fact in zip(list(reached), facts, strict=True):
            if fact.queries:
                reached = self._closure(self._named_in(statement, words), reached, with_changers=True)
        external = {ref for statement in reached for ref in self._links_of(statement).external}
        return Code(
            parts=self._digests(step, reached) | self._versions({ref[0] for ref in external}),
            places=frozenset([(s.source.path, s.line) for s in reached]),
            remembering=frozenset([(s.source.path, s.line) for s in reached if self._remembers(s)]),
            words=words,
            loads_code=any(ref[:2] in _LOAD_CODE or ref[0] in _LOADERS for ref in external),
        )

    def _note_effects(self, statement: Statement) -> None:
        names, facts = self._names, self._names.facts(statement)
        if not facts.runs and not facts.changes:
            return
        changed = [names.meaning_in(statement, ref) for ref in facts.changes]
        executed = self._closure(self._statements(statement, facts.runs), {}, with_changers=False)
        self._wrapped.update(self._statements(statement, facts.passes))
        if (
            ANYTHING in facts.changes
            or not all(map(self._is_container, changed))
            or any(self._changes_a_module(each) for each in executed)
        ):
            self._everywhere.append(statement)
            return
        mutable = [each for each in executed if self._is_mutable(each)]
        for target in (*mutable, *(each for meaning in changed for each in meaning.statements)):
            self._changers.setdefault(target, []).append(statement)

    def _is_container(self, meaning: Meaning) -> bool:
        shapes = {self._names.facts(statement).shape for statement in meaning.statements}
        return shapes <= {"container", "constant", "import"} and not meaning.external and not meaning.modules

    def _is_mutable(self, statement: Statement) -> bool:
        facts = self._names.facts(statement)
        return facts.shape not in ("constant", "import", "function") or facts.remembers

    def _changes_a_module(self, statement: Statement) -> bool:
        for ref in self._names.facts(statement).changes_later:
            meaning = self._names.meaning_in(statement, ref)
            if meaning.modules or any(
                name[0] != "builtins" or name[1] == "setattr" for name in meaning.external
            ):
                return True
        return False

    def _remembers(self, statement: Statement) -> bool:
        facts = self._names.facts(statement)
        changed = self._statements(statement, facts.changes_later)
        return facts.remembers or statement in self._wrapped or any(map(self._is_mutable, changed))

    def _statements(self, statement: Statement, refs: Iterable[Ref]) -> list[Statement]:
        return [each for ref in refs for each in self._names.meaning_in(statement, ref).statements]

    def _named_in(self, statement: Statement, words: frozenset[str]) -> list[Statement]:
        """The variables of this module that a query could name, as in `select * from rates`."""
        refs = [(word,) for word in words if word in statement.source.bindings]
        meanings = [self._names.meaning(statement.source, ref).statements for ref in refs]
        data = ("container", "constant", "other")
        return [
            s for found in meanings if any(self._names.facts(s).shape in data for s in found) for s in found
        ]

    def _links_of(self, statement: Statement) -> Meaning:
        links = self._links.get(statement)
        if links is None:
            links = self._links[statement] = Meaning([], [], [])
            for ref in self._names.facts(statement).uses:
                for mine, found in zip(links, self._names.meaning_in(statement, ref), strict=True):
                    mine += found  # type: ignore[operator]
            if any(ref[:2] in _SEE_THE_MODULE for ref in links.external):
                links.statements.extend(statement.source.statements)
            self._add_whole_modules(links)
        return links

    def _add_whole_modules(self, links: Meaning) -> None:
        """A module that is passed around could have any of its names looked up."""
        for module in links.modules:
            inner = [m for m in self._loaded if m.name.startswith(module.name + ".")]
            if source := module.source:
                links.statements.extend(source.statements)
                inner += self._names.modules.imported_by(source)
                links.external.extend(
                    i.target for i in source.imports if not self._names.modules.chain(source, i) and i.target
                )
            links.modules.extend(m for m in dict.fromkeys(inner) if m not in links.modules)

    def _closure(
        self, starts: Iterable[Statement], known: dict[Statement, None], with_changers: bool
    ) -> dict[Statement, None]:
        reached, waiting = dict(known), list(starts)
        while waiting:
            statement = waiting.pop()
            if statement not in reached:
                reached[statement] = None
                waiting += self._links_of(statement).statements
                if with_changers:
                    waiting += self._changers.get(statement, ())
        return reached

    def _digests(self, step: Statement, reached: Iterable[Statement]) -> dict[str, str]:
        parts: dict[str, str] = {}
        order = []
        for statement in sorted(reached, key=lambda each: (each.source.label, each.position)):
            facts, file = self._names.facts(statement), statement.source.label
            name = f"helper {file}:{statement.label}" if statement.label else f"module-level code in {file}"
            name = "code" if statement is step else name
            parts[name] = digest(parts[name], facts.digest) if name in parts else facts.digest
            if self._order_matters(statement):
                order.append(facts.digest)
            for module in self._links_of(statement).modules:
                if module.path and not module.source:
                    parts[f"helper {module.name}"] = bytes_digest(self._names.modules.read(module.path))
        if len(order) > 1:
            parts[ORDER] = digest(*order)
        return parts

    def _order_matters(self, statement: Statement) -> bool:
        """Moving a function, an import or a literal is layout, unless its name is bound twice."""
        facts, tree = self._names.facts(statement), statement.tree
        if any(len(statement.source.bindings[name]) > 1 for name in statement.binds):
            return True
        if isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef) and facts.shape == "function":
            defaults = (*tree.args.defaults, *filter(None, tree.args.kw_defaults))
            return not all(isinstance(default, ast.Constant) for default in defaults)
        return facts.shape not in ("import", "constant")

    def _versions(self, top_levels: set[str]) -> dict[str, str]:
        third_party = top_levels - sys.stdlib_module_names - {"barca"}
        versions = (self._names.modules.packages.versions(name) for name in third_party)
        return {f"package {name}": version for each in versions for name, version in each.items()}
