"""The nodes of a file that has to be imported, because its source does not show them.

`barca.runtime.declaring` imports the file in another process, and stores what its decorators were given
in `.barca/declared/`. That entry is used for as long as the code, the packages, and the files and variables
that the import read are unchanged. The arguments then go through the same checks as written ones.
"""

import ast
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pickle import Unpickler, UnpicklingError
from typing import Any

from msgspec import Struct, structs

import barca
from barca.errors import UsageError
from barca.markers import NO_DEFAULT
from barca.planner import variables
from barca.planner.analysis.factories import reads_the_clock
from barca.planner.analysis.loading import Loaded
from barca.planner.analysis.modules import Module, Modules
from barca.planner.analysis.names import Links, Names
from barca.planner.analysis.nested import Closure, NestedCode, statement_at
from barca.planner.analysis.reach import Code
from barca.planner.analysis.source import Function, Source, Statement
from barca.planner.declarations.decorators import Declarations, NeedsImport, keywords_of
from barca.planner.declarations.sinks import read_sink
from barca.planner.hashing import digest
from barca.planner.nodes import Node, Sink
from barca.planner.observed import UNKNOWN, Digests, Fingerprints

_FORMAT = "declared/1"
_STORED_MODULES = (
    *("barca.markers", "barca.planner.nodes", "barca.planner.analysis.nested", __name__),
    *("datetime", "decimal", "uuid", "zoneinfo"),
)
NEVER_CURRENT = ("the network or a credential", "", UNKNOWN)
"""A read of an import that used the network or gave a decorator a credential. Such an entry is not stored."""


class Call(Struct, frozen=True):
    """The arguments that a decorator was given, with each node among them as a `NodeRef`."""

    arguments: list[Any]
    options: dict[str, Any]


class Declaration(Struct, frozen=True):
    """One node that an import made."""

    kind: str
    function: str  # what a worker finds it by: a top-level function's name, or else the node's
    line: int  # in the imported file
    call: Call
    sinks: list[Call]
    signature: str  # its parameters, as source text
    closure: Closure | None  # None for a top-level function under `@asset(...)` or its like
    place: str = ""  # where it is defined, if not in Python
    error: tuple[str, str] | None = None  # a message and a fix


class Imported(Struct):
    """What importing a file declared, and what it depended on."""

    key: str  # see `import_key`
    nodes: list[Declaration]
    reads: list[tuple[str, str, str]]  # observed dependencies, with their fingerprints
    variables: dict[str, str]  # the fingerprints of variables that steps' results do not depend on
    digests: Digests

    def is_current(self, modules: Modules) -> bool:
        now, environ = Fingerprints(modules.root, modules.environ, self.digests.get), modules.environ
        return all(now.take(kind, name) == then for kind, name, then in self.reads) and all(
            untracked_fingerprint(name, environ.get(name)) == then for name, then in self.variables.items()
        )


Importer = Callable[[Modules, Source, str], Imported]
"""Imports a file in another process and stores the result, given its `import_key`."""


def untracked_fingerprint(name: str, value: str | None) -> str:
    """Return a variable's fingerprint. Of a credential, only whether it is set counts."""
    return variables.fingerprint(name, value and "set" if variables.is_credential(name) else value)


def entry_path(modules: Modules, source: Source) -> str:
    name = digest(source.path, modules.environ.get("BARCA_ENV", ""))
    return os.path.join(modules.root, ".barca", "declared", name)


def import_key(names: Names, loaded: Loaded) -> str:
    """Return a digest of the code and the packages that importing these modules is known to use.

    If the import may read the clock, the key changes every quarter of an hour, and so at every midnight.
    """
    modules, period = names.modules, time.time() // 900 if reads_the_clock(Links(names, loaded)) else None
    sources = [each.source for each in loaded if each.source]
    packages = {each.module[0] for source in sources for each in source.imports if not each.level}
    packages -= {*sys.stdlib_module_names, *modules.by_name, "barca"}
    return digest(
        *(_FORMAT, barca.__version__, sys.version, modules.root, str(period)),
        *(f"{each.name} {each.path} {each.source and each.source.digest}" for each in loaded),
        *(str(sorted(modules.packages.versions(name).items())) for name in sorted(packages)),
    )


class EntryReader(Unpickler):
    """Reads an `Imported`. It can build only Barca's own values and dates, and so runs no user code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # how a time zone is pickled
            return lambda *_: self.find_class("zoneinfo", "ZoneInfo")._unpickle
        if (module, name) == ("builtins", "Ellipsis"):
            return NO_DEFAULT
        found = super().find_class(module, name) if module in _STORED_MODULES else None
        if not isinstance(found, type) or found.__module__ not in _STORED_MODULES:
            raise UnpicklingError(f"{module}.{name}")
        return found


class ImportedDeclarations(Declarations):
    """A file's nodes: from its source where that can be read, and otherwise from its import."""

    def __init__(
        self, names: Names, module: Module, source: Source, loaded: Loaded, imported: Imported
    ) -> None:
        self.imported, self._source = imported, source
        self._signatures: dict[str, Statement] = {}
        self._codes: dict[Statement, Code] = {}
        self._unreadable: set[Statement] = set()
        super().__init__(names, module, source, loaded)
        self.is_imported, self.observed = True, [(kind, name) for kind, name, _ in imported.reads]
        for each in imported.nodes:
            if each.closure or statement_at(source, each.line) in self._unreadable:
                self._add(each)
        self.changes_environment = bool(self.nodes) and self._reach.changes_environment

    @cached_property
    def _nested(self) -> NestedCode:
        return NestedCode(self._names, self._reach)

    def _read(self, statement: Statement) -> None:
        try:
            super()._read(statement)
        except NeedsImport:
            self._unreadable.add(statement)

    def _add(self, declared: Declaration) -> None:
        place, name = f"{self._source.label}:{declared.line}", declared.function
        if name in self.nodes or name in self.faults:
            raise UsageError(
                f"{declared.place or place}: more than one node here is called '{name}'",
                'Give each a name of its own, as in @asset(name=f"raw_{table}").',
            )
        try:
            if declared.error:
                raise UsageError(*declared.error)
            self.nodes[name] = self._imported_node(declared, place)
        except UsageError as error:
            self.faults[name] = error

    def _imported_node(self, declared: Declaration, place: str) -> Node:
        declaring = statement_at(self._source, declared.line)
        statement = self._signature(declaring, declared.signature) if declared.closure else declaring
        if not isinstance(statement.tree, Function):
            raise UsageError(f"{place}: {declared.function} is not a function", "Decorate a function.")
        if declared.closure:
            self._codes[statement] = self._nested.of(declared.closure, statement, declaring)
        call = _as_syntax(declared.call, declared.line)
        given = keywords_of(statement, declared.kind, call)
        node = self._node(statement, statement.tree, declared.kind, call, given)
        sinks = [_as_syntax(each, declared.line) for each in declared.sinks]
        if sinks and declared.kind == "check":
            raise UsageError(f"{place}: the check {node.name} has a @sink", "Move it to the asset.")
        name = declared.call.options.get("name")
        return structs.replace(
            node,
            id=name or f"{node.file}:{declared.function}",
            name=name or declared.function,
            function=declared.function,
            line=declared.line if declared.closure else node.line,
            sinks=tuple(read_sink(place, each, lambda _, value: vars(value)["value"]) for each in sinks),
            is_imported=True,
            defined_at=declared.place,
        )

    def _signature(self, declaring: Statement, text: str) -> Statement:
        if text not in self._signatures:
            self._signatures[text] = declaring.variant(ast.parse(text).body[0])
            self._signatures[text].line = 0  # so that no read is attributed to it
        return self._signatures[text]

    def _code(self, statement: Statement) -> Code:
        return self._codes.get(statement) or super()._code(statement)

    def _sinks(self, statement: Statement, function: Function) -> tuple[Sink, ...]:
        is_imported = statement in self._unreadable or statement in self._codes
        return () if is_imported else super()._sinks(statement, function)


def _as_syntax(call: Call, line: int) -> ast.Call:
    """Return a decorator whose arguments are constants, which may hold any value."""
    arguments: list[ast.expr] = [ast.Constant(each, lineno=line) for each in call.arguments]
    options = [ast.keyword(k, ast.Constant(v, lineno=line), lineno=line) for k, v in call.options.items()]
    return ast.Call(ast.Name("decorator"), arguments, options, lineno=line)


_cache: dict[str, tuple[NeedsImport, ImportedDeclarations]] = {}


def imported_declarations(
    names: Names, source: Source, reason: NeedsImport, importer: Importer | None
) -> ImportedDeclarations:
    """Return a file's declarations from memory, from its stored entry, or else from a new import.

    `reason` is the same object for as long as the file and the modules that it loads are unchanged.
    """
    modules, before = names.modules, _cache.get(source.path)
    if before and before[0] is reason and before[1].imported.is_current(modules):
        return before[1]
    module = modules.of_file(source)
    loaded = Loaded(modules.loaded_with(module))
    key, imported = import_key(names, loaded), None
    with suppress(Exception), open(entry_path(modules, source), "rb") as file:  # damage may raise anything
        stored = EntryReader(file).load()
        imported = stored if stored.key == key and stored.is_current(modules) else None
    if imported is None:
        if importer is None:
            raise UsageError(f"{source.label} has not been imported since it changed", "Run `barca list`.")
        imported = importer(modules, source, key)
    _cache[source.path] = reason, ImportedDeclarations(names, module, source, loaded, imported)
    return _cache[source.path][1]
