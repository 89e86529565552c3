"""What runs while a pipeline is imported, and which steps could notice it.

- A change to a plain list, dict or set counts for the steps that reach that container.
- A call or decorator whose result is bound to a name counts for the steps that reach anything
  mutable which the call could touch, or that use a library whose hidden state it may advance.
- Consuming an iterator counts for the steps that reach the iterator.
- Every other effect (a library setting, a patched attribute, a bare call) counts for every step.
  So does a call that could run a large part of the project, which keeps this linear.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import partial

from msgspec import Struct

from barca.planner.analysis.facts import ANYTHING, Facts
from barca.planner.analysis.import_order import LAST, ImportOrder, Rank
from barca.planner.analysis.libraries import has_hidden_state, is_setter, is_setting, is_unknown
from barca.planner.analysis.modules import Module, Modules
from barca.planner.analysis.names import ClosureTooLarge, Links, Resolution
from barca.planner.analysis.source import Definition, Function, Ref, Source, Statement, dotted
from barca.planner.analysis.syntax import (
    assigned_value,
    is_stateless_library_name,
    last_name,
    may_make_iterator,
)

_MAX_STATEMENTS = 400
"""The most statements that one call at import is followed through."""
EVERY_LIBRARY = "*"
_REVERSIBLE = re.compile(
    r"(os\.environ|sys\.(path|std)|pandas\.options|matplotlib|seaborn|logging|sklearn\.set_config)"
    r"|torch\.(.*seed|set_default_dtype)|faker\."
)
"""Library settings that a worker can restore, or that need no restoring."""
_CONFIGURES = ("update", "init", "apply")


class Effects:
    """The side effects of importing one pipeline file, and the statements that each affects.

    The attributes hold only what the file's own modules add to the effects of its `shared` ones.
    """

    def __init__(self, links: Links, shared: "Effects | None", lists_subclasses: bool) -> None:
        self._links, self._names, self._lists_subclasses = links, links.names, lists_subclasses
        self._layers: list[Effects] = [shared, self] if shared else [self]
        self._changers: dict[Statement, list[Statement]] = {}
        self._noted_again: set[tuple[Statement, Statement]] = set()
        self._related: dict[Statement, list[Statement]] = {}  # hashed with it, but not changing its value
        self._library_changers: dict[str, list[Statement]] = {}
        self._taken_as_flat: dict[Statement, list[Statement]] = {}  # lists, with the loops over each
        self._makes_iterator: dict[Statement, bool] = {}
        self.everywhere: list[Statement] = []
        self.outward: list[Statement] = []  # others that change another file's object or a library's state
        self.active: set[Statement] = set()  # the statements that change something
        self.wrapped: set[Statement] = set()  # passed to a call, which may have memoised them
        self.reassigned: set[Statement] = set()  # from outside their module, as in `lib.RATE = 3`
        too_large = []
        waiting = [each for module in links.loaded.own for each in self._names.executing(module)]
        while waiting:
            for statement in waiting:
                try:
                    self._note(statement)
                except ClosureTooLarge:
                    too_large.append(statement)
            waiting = self._misjudged_loops()
        self.everywhere += too_large
        self.active.update(too_large)
        self._note_star_imports()
        for each in links.closure(too_large):
            self.reassigned.update(self.bound_to(each, self._names.facts(each).assigns))

    def changers(self, statement: Statement) -> list[Statement]:
        """Return the statements that could alter what this one binds."""
        found: list[Statement] = []
        for layer in self._layers:
            found += layer._changers.get(statement, ())
            found += layer._related.get(statement, ())
        return found

    def library_changers(self, library: str) -> list[Statement]:
        """Return the statements that could alter a library's hidden state."""
        return [each for layer in self._layers for each in layer._library_changers.get(library, ())]

    @property
    def touched(self) -> set[Statement | str]:
        """The statements and libraries about which the file's own modules have added something."""
        return {*self._changers, *self._related, *self._library_changers, *self.active, *self.wrapped}

    def is_changed(self, statement: Statement) -> bool:
        return any(statement in layer._changers for layer in self._layers)

    def is_active(self, statement: Statement) -> bool:
        return statement in self.active or statement in self._layers[0].active

    def is_wrapped(self, statement: Statement) -> bool:
        return statement in self.wrapped or statement in self._layers[0].wrapped

    def is_reassigned(self, statement: Statement) -> bool:
        return any(statement in layer.reassigned for layer in self._layers)

    def is_mutable(self, statement: Statement, facts: Facts | None = None) -> bool:
        facts = facts or self._names.facts(statement)
        if facts.may_memoize or (facts.shape == "class" and self._lists_subclasses):
            return True
        if facts.shape in ("value", "class") and facts.runs | facts.assumed_pure:
            called = self.bound_to(statement, facts.runs | facts.assumed_pure)
            if any(isinstance(each.tree, Function) for each in called):  # the project's own `join`, say
                return True
        if facts.shape in ("value", "class"):  # what it is made of may be a library's own object
            made_of = facts.runs if facts.shape == "class" else facts.uses
            external = (name for ref in made_of for name in self._names.resolve_in(statement, ref).external)
            return not all(is_stateless_library_name(name[-1]) for name in external)
        return facts.shape not in ("constant", "import", "function")

    def bound_to(self, statement: Statement, refs: Iterable[Ref]) -> list[Statement]:
        return [each for ref in refs for each in self._names.resolve_in(statement, ref).statements]

    def _note(self, statement: Statement) -> None:
        names, facts = self._names, self._names.facts(statement)
        for iterator in self._iterators_in(self.bound_to(statement, facts.consumes)):
            if iterator is not statement:
                self._related.setdefault(iterator, []).append(statement)
                self.active.add(statement)
        if not (facts.has_effects or statement.imports):
            return
        passed = [names.resolve_in(statement, ref) for ref in facts.passes]
        self.wrapped.update(each for resolved in passed for each in resolved.statements)
        executed, libraries = self._executed(statement, facts)
        called = self._library_calls(statement, facts)
        changed = [names.resolve_in(statement, ref) for ref in facts.changes]
        patches = facts.patches or any(each.patches for each in executed.values())
        for each, its_facts in ((statement, facts), *executed.items()):
            self.reassigned.update(self.bound_to(each, its_facts.assigns))
        if (
            ANYTHING in facts.changes
            or any(map(is_setting, called))
            or not all(map(self._is_container, changed))
            or any(resolved.modules or (patches and resolved.external) for resolved in passed)
            or any(
                is_setter(ref[-1]) and names.resolve(statement.source, ref).external
                for ref in facts.decorators
            )
            or self._imports_on_a_condition(statement)
            or any(self._changes_a_module(*each) for each in executed.items())
        ):
            self.everywhere.append(statement)
            self.active.add(statement)
            return
        targets = [each for each, its_facts in executed.items() if self.is_mutable(each, its_facts)]
        if patches:
            targets += [each for each in executed if names.facts(each).shape in ("function", "class")]
        targets += [s for resolved in passed for s in resolved.statements if names.facts(s).shape == "class"]
        targets += [each for resolved in changed for each in resolved.statements]
        if targets and facts.decorators:  # whoever calls it through a registry makes its changes
            inside = self._closure([statement])
            later = [s for each in inside for s in self.bound_to(each, names.facts(each).changes_later)]
            targets += filter(self.is_mutable, self._closure(later))
        for target in dict.fromkeys(targets):
            if target is not statement:
                self._changers.setdefault(target, []).append(statement)
                self.active.add(statement)
        if any(each.source is not statement.source for each in targets) or any(
            has_hidden_state(name) or name[:2] == ("matplotlib", "pyplot") for name in libraries
        ):
            self.outward.append(statement)
        # The calls in a definition describe it, as a model's fields and a decorator's options do.
        unknown = () if isinstance(statement.tree, Definition) else filter(is_unknown, called)
        for library in {name[0] for name in (*filter(has_hidden_state, libraries), *unknown)}:
            self._library_changers.setdefault(library, []).append(statement)
            self.active.add(statement)

    def _note_star_imports(self) -> None:
        """Link effects to a package's `__all__`, which decides which modules `import *` runs."""
        names, modules, loaded = self._names, self._names.modules, self._links.loaded
        self._starred = {
            package
            for source in loaded.own_sources
            for statement in source.bindings.get("*", ())
            for imported in statement.imports
            for package in modules.chain(source, imported)[-1:]
            if package.folder and names.export_list(package)
        }
        for package in self._starred | self._layers[0]._starred:
            layers = [self] if package in self._layers[0]._starred else self._layers
            if active := [each for layer in layers for each in layer.active]:
                run = (loaded.shared or loaded).once(package, partial(_run_by_star, modules, package))
                for statement in (each for each in active if each.source in run):
                    self._related.setdefault(statement, []).extend(names.export_list(package))

    def _library_calls(self, statement: Statement, facts: Facts) -> list[Ref]:
        """Return the library calls that a statement makes at import, directly or through project code."""
        names, now = self._names, facts.calls & facts.runs
        calls = {each: names.facts(each).calls for each in self._closure(self.bound_to(statement, now))}
        calls[statement] = now
        return [
            name for each in calls for ref in calls[each] for name in names.resolve_in(each, ref).external
        ]

    def _iterators_in(self, waiting: list[Statement]) -> list[Statement]:
        """Return the possible iterators among these statements and the values that they are built from."""
        seen: dict[Statement, None] = {}
        while waiting:
            if (statement := waiting.pop()) not in seen:
                seen[statement] = None
                if not isinstance(statement.tree, Definition):
                    waiting += self._links.of(statement).statements
        return [each for each in seen if self._may_make_iterator(each)]

    def _may_make_iterator(self, statement: Statement) -> bool:
        if statement not in self._makes_iterator:
            own = {  # the project's `load` may be a generator, though a library's is none
                ref[-1]
                for ref in self._names.facts(statement).calls
                if any(isinstance(each.tree, Definition) for each in self.bound_to(statement, [ref]))
            }
            self._makes_iterator[statement] = may_make_iterator(statement, own)
        return self._makes_iterator[statement]

    def _executed(self, statement: Statement, facts: Facts) -> tuple[dict[Statement, Facts], list[Ref]]:
        """Return the project code and the library names that may run when this statement does."""
        links, names = self._links, self._names
        # What is stored in a container can be changed or called through it afterwards.
        refs = facts.runs | (facts.uses if facts.changes else set())
        if facts.runs_items:
            flat = {
                r
                for r in facts.uses
                if all(self._is_flat(each, statement) for each in self.bound_to(statement, [r]))
            }
            refs |= facts.uses - flat if facts.loops_over_names else facts.uses
        for ref in facts.assumed_pure:
            owners = self._closure(self.bound_to(statement, [ref]))
            if any(ref[-1] in names.facts(owner).defines for owner in owners):
                refs |= facts.uses
        starts = links.through(statement, refs)
        executed: dict[Statement, Facts] = {}
        for decorator in self.bound_to(statement, facts.decorators):
            if outer := names.facts(decorator).as_decorator:
                executed[decorator] = outer
                starts.statements.extend(links.through(decorator, outer.uses).statements)
            else:
                starts.statements.append(decorator)
        whole = self._closure(starts.statements)
        executed |= {each: names.facts(each) for each in whole}
        if facts.decorators and any(each.calls_argument for each in executed.values()):
            whole = self._closure([statement])
            executed = {each: names.facts(each) for each in whole}
        return executed, [*starts.external, *(name for each in whole for name in links.of(each).external)]

    def _closure(self, starts: list[Statement]) -> dict[Statement, None]:
        return self._links.closure(starts, limit=_MAX_STATEMENTS)

    def _is_flat(self, statement: Statement, loop: Statement) -> bool:
        """Return whether the statement's list has only literals when `loop` runs, so no item can change."""
        value = assigned_value(statement.tree)
        literal = isinstance(value, ast.List) and all(isinstance(item, ast.Constant) for item in value.elts)
        if is_flat := literal and not self._may_change_before(statement, loop):
            self._taken_as_flat.setdefault(statement, []).append(loop)
        return is_flat

    def _may_change_before(self, statement: Statement, loop: Statement) -> bool:
        changers = (each for layer in self._layers for each in layer._changers.get(statement, ()))
        return any(each.source is not loop.source or each.position < loop.position for each in changers)

    def _misjudged_loops(self) -> list[Statement]:
        """Return the loops over a list that was taken as flat, and that a statement noted later changes."""
        found = {
            (changed, loop)
            for changed in self._changers
            for layer in self._layers
            for loop in layer._taken_as_flat.get(changed, ())
            if (changed, loop) not in self._noted_again and self._may_change_before(changed, loop)
        }
        self._noted_again |= found
        return sorted({loop for _, loop in found}, key=lambda loop: (loop.source.label, loop.position))

    def _is_container(self, resolved: Resolution) -> bool:
        shapes = {self._names.facts(statement).shape for statement in resolved.statements}
        return (
            shapes <= {"container", "constant", "import"} and not resolved.external and not resolved.modules
        )

    def _imports_on_a_condition(self, statement: Statement) -> bool:
        tree = statement.tree
        if isinstance(tree, ast.If) and dotted(tree.test) and last_name(tree.test) == "TYPE_CHECKING":
            return False
        return any(self._names.modules.chain(statement.source, imported) for imported in statement.imports)

    def _changes_a_module(self, statement: Statement, facts: Facts) -> bool:
        for ref in facts.changes_later:
            resolved = self._names.resolve_in(statement, ref)
            if resolved.modules or any(
                name[0] != "builtins" or name[1] in ("setattr", "delattr", "globals", "exec")
                for name in resolved.external
            ):
                return True
        return any(self._names.modules.chain(statement.source, each) for each in statement.local_imports)


def lists_subclasses(module: Module) -> bool:
    return bool(module.source and b"__subclasses__" in module.source.data)


def _run_by_star(modules: Modules, package: Module) -> set[Source | None]:
    """Return the files that `from package import *` may run, and a plain import of it does not."""
    children = modules.children(package)
    further = set(modules.loaded_with(*children)).difference(modules.loaded_with(package))
    return {each.source for each in further.union(children)}


class ImportEffects(Struct, frozen=True):
    """What importing a pipeline file changes outside its own modules, which other files must not notice.

    A worker lets files with equal effects share one import of the project. None of this enters a hash.
    """

    files: tuple[str, ...] = ()  # in the order that they run: those that have effects or run before one
    lasting: frozenset[tuple[str, str]] = frozenset()
    """Each library that is changed in a way that cannot be undone, with the file that does it.

    The file is left out if it also reads what it replaces, so that running it twice would differ.
    """


def import_effects(
    links: Links, effects: Effects, statements: list[Statement], order: ImportOrder
) -> tuple[ImportEffects, Rank]:
    """Summarise the effects of `statements`. Also return the rank of the last that is sure to run."""
    last = max({*map(order.rank, statements)} - {LAST}, default=(-1, -1))
    earlier = [each for each in order if order.rank(each) < last and computes(links, each)]
    running = sorted({*earlier, *statements}, key=lambda each: (order.rank(each), each.source.label))
    lasting = frozenset(change for each in statements for change in _lasting(links, effects, each))
    return ImportEffects(tuple(dict.fromkeys(each.source.label for each in running)), lasting), last


def computes(links: Links, statement: Statement) -> bool:
    facts = links.names.facts(statement)
    return facts.shape in ("value", "container", "other") and bool(facts.uses)


def _lasting(links: Links, effects: Effects, statement: Statement) -> Iterator[tuple[str, str]]:
    names = links.names
    facts = names.facts(statement)
    for each in (statement, *links.closure(effects.bound_to(statement, facts.calls & facts.runs))):
        its, file = names.facts(each), statement.source.label
        for ref in its.assigns:
            for name in names.resolve_in(each, ref).external:
                if name[0] != "builtins" and not _REVERSIBLE.match(".".join(name)):
                    wraps = each.source.data.count(".".join(ref).encode()) > 1
                    yield name[0], "" if wraps else file
        for ref in its.calls & its.runs if each is statement else its.calls:
            for name in names.resolve_in(each, ref).external:
                if (is_unknown(name) or name[0] == "yaml") and not _REVERSIBLE.match(".".join(name)):
                    if is_setting(name):
                        yield EVERY_LIBRARY if is_unknown(name) else name[0], file
                    elif is_setter(name[-1]) or name[-1] in _CONFIGURES:
                        yield name[0], file
