"""Whether code can see docstrings, or the names of the step, its parameters and its files.

These enter a step's hash only if it can, so that editing a docstring or renaming a file reruns nothing.

A function that is only ever called exposes none of them. One that is passed on or decorated, and any
class, exposes its docstring to whatever reads docstrings, and its module's name to `pickle` and `repr`.
Code that inspects frames or a whole module sees them all.
"""

import ast
import os
import re
import sys
from collections.abc import Collection, Iterable
from enum import IntFlag

from msgspec import Struct

from barca.planner.analysis.facts import CALL_THEIR_ARGUMENT, PURE_BUILTINS, Facts
from barca.planner.analysis.logging_setup import may_read_a_logger, observes_logging
from barca.planner.analysis.names import Links
from barca.planner.analysis.source import Ref, Source, Statement

_LOAD_CODE = {("builtins", name) for name in ("__import__", "exec")} | {("sys", "modules"), ("sys", "path")}
_LOAD_CODE |= {("importlib", name) for name in ("import_module", "util", "machinery", "reload")}
_LOADERS = ("runpy", "pkgutil", "site")
_READ_NO_DOCSTRINGS = (
    sys.stdlib_module_names - set("cmd doctest inspect pydoc unittest xmlrpc".split())
) | set("barca dotenv duckdb numpy pandas polars pyarrow yaml".split())
_SHOW_NOTHING = {("builtins", name) for name in PURE_BUILTINS}
_SHOW_DOCSTRINGS = frozenset(("__doc__", "__dict__"))
_READS_DOCSTRINGS = re.compile(r"builtins\.(help|dir|vars)$")
_SEES_THE_MODULE = re.compile(r"builtins\.(globals|vars|eval|exec)$|sys\.modules")
_SHOW_EVERYTHING = frozenset(
    "__module__ __qualname__ __code__ __globals__ __closure__ _getframe f_code f_globals tb_frame".split()
)
_SEES_FRAMES = re.compile(
    r"inspect\.(?!(signature|getdoc|cleandoc|is\w+|Parameter|Signature)\b)|traceback\.(?!print_)"
    r"|(cloudpickle|dill|gc|dis)\b"
)
_NAME_THE_MODULE = frozenset("__package__ __spec__ __loader__ __path__".split())
_MAKE_A_CLASS = frozenset(
    "namedtuple NamedTuple TypedDict NewType Enum IntEnum StrEnum Flag make_dataclass new_class "
    "create_model make_class defstruct".split()
)
_SEARCHES_FROM_ITS_CALLER = re.compile(r"(dotenv|decouple|dynaconf|environs|hydra)\b")


class Ability(IntFlag):
    """What some of a step's code can do, and which therefore exposes the rest of it."""

    SEES_EVERYTHING = 1
    READS_DOCSTRINGS = 2
    READS_NAMES = 4  # it has the word `__name__`
    APPLIES = 8  # it defines a function with a name such as `apply`
    READS_A_LOGGER = 16
    OBSERVES_LOGGING = 32


def with_libraries(able: Ability, external: set[Ref]) -> Ability:
    """Complete the abilities of a step's statements with those of the library names that it uses."""
    if external and observes_logging(external, Ability.READS_A_LOGGER in able):
        able |= Ability.OBSERVES_LOGGING
    if Ability.SEES_EVERYTHING in able or any(ref[0] not in _READ_NO_DOCSTRINGS for ref in external):
        able |= Ability.READS_DOCSTRINGS
    return able


class Visibility(Struct):
    """The docstrings and names that some statements show to a step's code."""

    docstrings: Collection[Statement]  # the statements whose docstrings other code could get at
    places: Collection[tuple[Source, str]]  # files, each with the part of its path that matters
    objects: Collection[Statement]  # whose classes or functions could end up in a value
    named: Collection[Statement]


class _Exposed(Struct):
    """What one statement exposes to introspection."""

    named: frozenset[Statement]
    held: list[Statement]  # of those, the ones whose objects it does more with than call them
    kept: list[Statement]  # and of those, the ones that could end up in a value
    place: str | None  # its file's path, or only the folder, if it can see that
    makes_a_class: bool
    is_registered: bool  # a decorator of the project gets its function, and may store it
    abilities: int


class Introspection:
    def __init__(self, links: Links) -> None:
        self._links, self._names = links, links.names
        self._exposed: dict[Statement, _Exposed] = {}

    def abilities(self, statements: Iterable[Statement]) -> Ability:
        found = 0
        for statement in statements:
            found |= (self._exposed.get(statement) or self._exposed_by(statement)).abilities
        return Ability(found)

    def visible(self, statements: Collection[Statement], able: Ability, step: Statement | None) -> Visibility:
        """Return what these statements show to code with such abilities, which they are a part of."""
        facts, everything = self._names.facts, Ability.SEES_EVERYTHING in able
        named: set[Statement] = set()
        held: set[Statement] = set()
        kept: set[Statement] = set()
        objects: set[Statement] = set()
        places: set[tuple[Source, str]] = set()
        for statement in statements:
            exposed = self._exposed.get(statement) or self._exposed_by(statement)
            named.update(exposed.named)
            held.update(exposed.held)
            kept.update(exposed.kept)
            if exposed.makes_a_class or (exposed.is_registered and statement is not step):
                objects.add(statement)
            if exposed.place is not None:
                places.add((statement.source, exposed.place))
        if Ability.APPLIES in able:  # the project's own `apply` may do anything with a function
            kept = held
        objects.update(each for each in (statements if everything else kept) if facts(each).defines)
        places.update((each.source, each.source.label) for each in objects)
        if Ability.OBSERVES_LOGGING in able:  # a logger has its module's name
            places.update((s.source, s.source.label) for s in statements if ("__name__",) in facts(s).uses)
        documented = (each for each in held.union(statements) if facts(each).docstrings)
        shown = [each for each in documented if everything or each in held or self._shows_docstring(each)]
        return Visibility(shown, places, objects, named)

    def _shows_docstring(self, statement: Statement) -> bool:
        """Return whether the statement has a docstring other than that of a plain top-level function."""
        facts = self._names.facts(statement)
        return facts.shape != "function" or len(facts.docstrings) > 1 or facts.docstrings[0].col_offset > 0

    def _exposed_by(self, statement: Statement) -> _Exposed:
        facts, links = self._names.facts(statement), self._links.of(statement)
        external = [".".join(ref) for ref in links.external if ref not in _SHOW_NOTHING]
        sees_a_module = bool(links.modules) or any(map(_SEES_THE_MODULE.match, external))
        loads = any(map(loads_code, links.external))
        place = None
        if sees_a_module or facts.location_uses > facts.folder_uses or facts.names & _NAME_THE_MODULE:
            place = statement.source.label
        elif facts.location_uses or loads or any(map(_SEARCHES_FROM_ITS_CALLER.match, external)):
            place = os.path.dirname(statement.source.label)
        held = kept = links.statements
        if held and not sees_a_module:
            owners = [ref[:-1] for ref in facts.calls if ref[1:]]  # as in `f.__doc__.strip()`
            held = self._bound_to(statement, [*facts.holds, *owners])
            kept = self._bound_to(statement, facts.keeps)
        abilities = {
            Ability.SEES_EVERYTHING: facts.names & _SHOW_EVERYTHING or any(map(_SEES_FRAMES.match, external)),
            Ability.READS_DOCSTRINGS: loads
            or sees_a_module
            or facts.names & _SHOW_DOCSTRINGS
            or any(map(_READS_DOCSTRINGS.match, external)),
            Ability.READS_NAMES: "__name__" in facts.names,
            Ability.APPLIES: facts.defines & CALL_THEIR_ARGUMENT,
            Ability.READS_A_LOGGER: may_read_a_logger(self._links, statement),
        }
        exposed = self._exposed[statement] = _Exposed(
            frozenset(links.statements),
            held,
            kept,
            place,
            facts.defines_a_class
            or bool(facts.names & _MAKE_A_CLASS)
            or _calls_type_to_make_a_class(facts, statement),
            any(not each.is_import for each in self._bound_to(statement, facts.decorators)),
            sum(each for each, has in abilities.items() if has),
        )
        return exposed

    def _bound_to(self, statement: Statement, refs: Collection[Ref]) -> list[Statement]:
        return [each for ref in refs for each in self._names.resolve_in(statement, ref).statements]


def loads_code(name: Ref) -> bool:
    """Return whether the library function may import code that cannot be found from the source."""
    return name[:2] in _LOAD_CODE or name[0] in _LOADERS


def _calls_type_to_make_a_class(facts: Facts, statement: Statement) -> bool:
    return ("type",) in facts.calls and any(
        isinstance(node, ast.Call) and len(node.args) == 3 and getattr(node.func, "id", "") == "type"
        for node in ast.walk(statement.tree)
    )
