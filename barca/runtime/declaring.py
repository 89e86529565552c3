"""The subprocess that imports a file to learn which nodes it makes, and what that depends on.

The import is watched as a step is. `barca.planner.declarations.imported` turns the result into nodes.
"""

import datetime
import decimal
import inspect
import os
import pickle
import sys
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from importlib import import_module
from itertools import islice, pairwise
from operator import is_
from types import SimpleNamespace
from typing import Any

from barca import markers
from barca.errors import UsageError
from barca.periods import MAX_KEYS
from barca.planner import variables
from barca.planner.analysis.nested import Closure
from barca.planner.analysis.reach import Code
from barca.planner.changes import NO_COVERAGE
from barca.planner.declarations.imported import (
    NEVER_CURRENT,
    Call,
    Declaration,
    Imported,
    untracked_fingerprint,
)
from barca.planner.nodes import Expression, NodeRef
from barca.planner.snapshot import Snapshot
from barca.store.sql.models import SqlModel
from barca.tracking import hooks, importing, registry
from barca.tracking.closures import masks_for
from barca.tracking.recorder import reads_for_the_user
from barca.tracking.watcher import Watcher

_PLAIN = (
    *(str, int, float, bool, bytes, type(None), type(markers.NO_DEFAULT), decimal.Decimal, uuid.UUID),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
)


def declared(snapshot: Snapshot, module_name: str, key: str) -> bytes | tuple[str, ...]:
    """In the subprocess, return a pickled `Imported`, or the cause and the fix of a `UsageError`."""
    environ, sys.argv = dict(os.environ), ["barca"]
    watcher = _ImportWatcher(snapshot, environ, {})
    importing.install(snapshot, watcher.loaded)
    hooks.install(watcher)
    registry.start(snapshot)
    words = frozenset(word for file in snapshot.files.values() for word in variables.quoted_words(file.data))
    code = Code({}, frozenset(), frozenset(), words, loads_code=True)
    watcher.begin(
        SimpleNamespace(module=module_name, function="", kind="sensor", code=code, cover=NO_COVERAGE)
    )
    try:
        entries = registry.of(import_module(module_name))
        nodes = _Describer(entries.closures(snapshot)).describe_all(entries.entries)
    except UsageError as error:
        return error.args
    with hooks.paused():
        watcher.end()
    reads = {item for each in watcher.ids.unsent.values() for item in each.items}
    untracked = {name: untracked_fingerprint(name, environ.get(name)) for name in watcher.untracked}
    given, secrets = pickle.dumps(nodes), masks_for(os.sep, os.environ)
    if watcher.has_connected or any(os.fsencode(secret) in given for secret in secrets):
        reads.add(NEVER_CURRENT)
    return pickle.dumps(Imported(key, nodes, sorted(reads), untracked, watcher.fingerprints.learned))


class _ImportWatcher(Watcher):
    """Also notes what a step's result does not depend on, but a file's nodes may."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.untracked: set[str] = set()
        self.has_connected = False
        sys.addaudithook(self._on_audit)

    def variable(self, name: str) -> None:
        super().variable(name)
        if not variables.is_tracked(name) and reads_for_the_user():
            self.untracked.add(name)

    def _on_audit(self, event: str, _: object) -> None:
        self.has_connected |= event == "socket.connect"


class _Invalid(Exception):
    """A node cannot be declared. The arguments are the cause and the fix."""


class _Describer:
    """Turns recorded decorators into plain data."""

    def __init__(self, closures: dict[registry.Entry, Closure]) -> None:
        self._closures = closures
        self._nodes: dict[int, list[registry.Entry]] = {}  # by function, in any module
        for module in filter(inspect.ismodule, list(sys.modules.values())):
            for entry in registry.of(module).nodes.values():
                self._nodes.setdefault(id(inspect.unwrap(entry.function)), []).append(entry)
                if entry.written_as:  # a decorator above Barca's may have replaced it
                    self._nodes[id(inspect.unwrap(vars(module).get(entry.name, entry.function)))] = [entry]

    def describe_all(self, entries: list[registry.Entry]) -> list[Declaration]:
        sinks: dict[int, list[registry.Entry]] = {}
        for entry in reversed([each for each in entries if each.kind == "sink"]):
            sinks.setdefault(id(inspect.unwrap(entry.function)), []).append(entry)
        nodes = [each for each in entries if each.kind != "sink"]
        uses = Counter(getattr(each.function, "__code__", None) for each in nodes)
        # A decorator without `functools.wraps` hides the sink below it, which comes just before the node.
        functions = {id(inspect.unwrap(each.function)) for each in nodes}
        hiding = {b for a, b in pairwise(entries) if id(inspect.unwrap(a.function)) not in functions}
        found = []
        for entry in nodes:
            call, its_sinks, signature, error = Call([], {}), [], "", None
            place = f"{entry.function.path}:1" if isinstance(entry.function, SqlModel) else ""
            try:
                if not entry.name.isprintable() or entry.name[:1] in ("", "<"):
                    raise _Invalid("this node's function has no name", "Give it one with name=.")
                if entry in hiding:
                    raise _Invalid(
                        "the @sink here is not on this node's function", "Put it just below @asset."
                    )
                if uses[getattr(entry.function, "__code__", None)] > 1:
                    _reject_late_binding(entry)
                call, signature = self._call(entry), "" if entry.written_as else _signature(entry.function)
                alike = sinks.get(id(inspect.unwrap(entry.function)), ())
                its_sinks = [
                    self._call(each) for each in alike if _are_stacked(each.function, entry.function)
                ]
            except _Invalid as invalid:
                error = (
                    f"{place or f'{os.path.relpath(entry.path)}:{entry.line}'}: {invalid.args[0]}",
                    invalid.args[1],
                )
            except UsageError as invalid:
                error = invalid.args
            closure = None if entry.written_as else self._closures.get(entry) or _REPLACED
            found.append(
                Declaration(
                    entry.kind, entry.name, entry.line, call, its_sinks, signature, closure, place, error
                )
            )
        return found

    def _call(self, entry: registry.Entry) -> Call:
        options = dict(entry.options)
        if isinstance(entry.function, SqlModel):
            options["inputs"] = entry.function.tables()
        if isinstance(tags := options.get("tags"), Mapping):
            options["tags"] = {tag: str(value) for tag, value in tags.items()}
        if isinstance(options.get("batch"), markers.batches_by):
            options["batch"] = Expression(f"{registry.VARIABLE}.nodes[{entry.name!r}].options['batch']")
        return Call(self._plain(entry.arguments), {name: self._plain(v) for name, v in options.items()})

    def _plain(self, value: Any) -> Any:
        """Return a decorator's argument as plain data, with each node's function as a `NodeRef`."""
        kind = type(value)
        if kind in _PLAIN or kind is Expression or value is markers.Always or value is markers.Manual:
            return value
        if isinstance(value, markers.param | markers.previous):
            _reject_converted(value.default)
        if kind.__module__ == markers.__name__:
            marker = copy(value)
            vars(marker).update(self._plain(vars(value)))
            return marker
        if callable(value):
            return self._reference(value)
        if isinstance(value, Mapping):
            return {self._plain(key): self._plain(each) for key, each in value.items()}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return self._plain(value.tolist())
        if isinstance(value, str | int):  # an enum's member
            return str.__str__(value) if isinstance(value, str) else int(value)
        if isinstance(value, Iterable):
            items = map(self._plain, islice(value, MAX_KEYS + 1))
            return (kind if kind in (tuple, set, frozenset) else list)(items)
        raise _Invalid(
            f"a decorator's argument holds a {kind.__name__}", "Convert it to a string, a number or a date."
        )

    def _reference(self, function: Any) -> NodeRef:
        entries, name = self._nodes.get(id(inspect.unwrap(function)), []), getattr(function, "__name__", "it")
        entries = [each for each in entries if each.function is function] or entries
        if len(entries) != 1:
            what = "is the function of several nodes" if entries else "is a plain function, and not a node"
            raise _Invalid(f"`{name}` {what}", 'Name a decorated function, or use asset_ref("name").')
        return NodeRef(entries[0].path, entries[0].module, entries[0].name)


_REPLACED = Closure({}, (), frozenset(), True, False)
"""The closure of a node whose name a later one took, which the planner reports."""


def _are_stacked(one: Any, other: Any) -> bool:
    """Return whether these functions are the same, or one of them wraps the other."""
    return any(inspect.unwrap(a, stop=partial(is_, b)) is b for a, b in ((one, other), (other, one)))


def _reject_converted(default: Any) -> None:
    """Reject a default that is not plain data already, since its step would get another type."""
    kind = type(default)
    if kind in (dict, list, tuple, set, frozenset):
        for each in default.items() if kind is dict else default:
            _reject_converted(each)
    elif kind not in _PLAIN:
        raise _Invalid(
            f"the default of an input holds a {kind.__name__}",
            "Use None, numbers, strings, dates, or lists and dicts of these. Build the rest in the function.",
        )


def _reject_late_binding(entry: registry.Entry) -> None:
    """Reject a function in a loop that uses the loop's variable, since it would see only the last value."""
    now = registry.variables_of(entry.function)
    for name, then in entry.variables.items():
        if now.get(name) is not then:
            raise _Invalid(
                f"{entry.name} uses `{name}`, which has another value by the time that it runs",
                f"Bind it with a default argument, `{name}={name}`, or make the node in a function.",
            )


def _signature(function: Any) -> str:
    """Return the source of a function that has this one's parameters, and its annotations as strings."""
    if isinstance(function, SqlModel):  # like any query, it may use a table or a macro that the import made
        return "def node(**tables): duckdb.sql(tables)"
    lazily: dict[str, Any] = {"annotation_format": 3} if sys.version_info >= (3, 14) else {}  # FORWARDREF
    try:
        given = inspect.signature(function, **lazily).parameters.values()
    except (TypeError, ValueError):
        raise _Invalid(f"{function!r} is not a Python function", "Decorate a function.") from None
    namespace = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    parameters = []
    for each in given:
        annotation = each.annotation
        with suppress(Exception):  # it may name what only a type checker imports
            annotation = eval(annotation, namespace) if isinstance(annotation, str) else annotation
        if annotation is not each.empty and not isinstance(annotation, str):
            annotation = inspect.formatannotation(annotation).replace("_duckdb.", "duckdb.")
        # A decorator of the user's own may supply arguments.
        is_optional = each.default is not each.empty or hasattr(function, "__wrapped__")
        is_variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        default = None if is_optional and not is_variadic else each.empty
        parameters.append(each.replace(annotation=annotation, default=default))
    return f"def node{inspect.Signature(parameters)}: ..."
