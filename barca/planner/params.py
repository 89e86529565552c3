"""Parameters: the values that `param(...)` inputs and sink paths take from outside the code.

A parameter's value comes from `--set`, or else from its `file=` or `barca.toml`, or else from its default.
It is resolved whenever the graph is read, and becomes a part of the definition of each node that reads
it. So a change makes exactly those nodes stale, and going back to an earlier value is a cache hit.

An *override* (`--set`) is an experiment, which must not reach published data. So a run with overrides
leaves out each sink whose path does not name all of them.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time
from functools import cached_property, lru_cache
from typing import Any

from msgspec import structs

from barca.errors import UsageError, join_truncated, suggest
from barca.markers import NO_DEFAULT
from barca.planner.keys import text_of
from barca.planner.nodes import Node, Param, Sink
from barca.planner.variables import is_secret
from barca.settings.config import Settings
from barca.text.redaction import REDACTED

_PLACEHOLDER = re.compile(r"\{(?!env\})([\w.-]+)\}")
_SCALARS = (str, int, float, date, time, type(None))


class Params:
    """The parameters of one command. `read` returns a file's bytes."""

    def __init__(
        self, settings: Settings, overrides: Mapping[str, Any], read: Callable[[str], bytes]
    ) -> None:
        self._settings, self._read = settings, read
        self._overrides = dict(_leaves(overrides))
        self._files: dict[str, dict[str, Any]] = {}
        self._known: set[str] = set()  # every name that an override could have had
        self._invalid: UsageError | None = None
        self.applied: dict[str, Any] = {}  # the overrides that were used, with their types

    def resolve(self, node: Node, upstream: Callable[[], list[Node]]) -> Node:
        """Return the node with its parameters' values, and with the sinks that this command may write.

        A sink's path may name a parameter of the node, of an `upstream` node, or of `barca.toml`.
        """
        params = tuple(structs.replace(each, value=self._value(node, each)) for each in node.params)
        sinks = (
            self._sink(node, each, upstream) for each in node.sinks if each.is_written_in(self._settings.env)
        )
        others = (each for each in node.sinks if not each.is_written_in(self._settings.env))
        return structs.replace(node, params=params, sinks=(*filter(None, sinks), *others))

    def check_overrides(self, unresolved: UsageError | None) -> None:
        """Raise if an override is invalid or unused. The error of an `unresolved` node may be why."""
        if self._invalid:
            raise self._invalid
        for name in self._overrides:
            if name not in self.applied:
                known = sorted(self._known)
                raise unresolved or UsageError(
                    f"--set names `{name}`, which is not a parameter that any node reads",
                    f"The parameters are: {join_truncated(known)}.{suggest(name, known)}",
                )

    @cached_property
    def _configured(self) -> dict[str, Any]:
        return dict(by_dotted_name(self._settings.params))

    def _value(self, node: Node, param: Param) -> Any:
        file = param.file and param.file.replace("{env}", self._settings.env)
        available = self._in_file(node, file) if file else self._configured
        value = available.get(param.name, param.value)
        if value is NO_DEFAULT:
            where = file or f"[params] or [env.{self._settings.env}.params] of barca.toml"
            raise UsageError(
                f"{node.place}: {node.name} reads the parameter `{param.name}`, which is not in {where}",
                f"Add it there, or give param() a default=.{suggest(param.name, list(available))}",
            )
        if not is_plain(value):
            raise UsageError(
                f"{node.place}: the parameter `{param.name}` of {node.name} is not plain data",
                "Use strings, numbers, booleans, dates, lists and tables.",
            )
        return self._overridden(param.name, value)

    def _overridden(self, name: str, value: Any) -> Any:
        """Apply the override of this name, or in a section those of the names inside it."""
        if isinstance(value, dict) and value:
            if name in self._overrides:
                self._invalid = UsageError(
                    f"--set names the section `{name}`",
                    f"Set one of its values: {name}.{next(iter(value))}=...",
                )
            return {key: self._overridden(f"{name}.{key}", each) for key, each in value.items()}
        self._known.add(name)
        if name in self._overrides:
            try:
                value = self.applied[name] = _typed_like(value, self._overrides[name])
            except (ValueError, OverflowError):
                self._invalid = UsageError(
                    f"--set {name}={shown(name, self._overrides[name])!r} is not of the parameter's type",
                    f"Give a value like its current one, {json.dumps(shown(name, value))}.",
                )
        return value

    def _in_file(self, node: Node, file: str) -> dict[str, Any]:
        if file not in self._files:
            try:
                parsed = _parse(
                    os.path.splitext(file)[1].lower(), self._read(os.path.join(self._settings.root, file))
                )
                self._files[file] = dict(by_dotted_name(parsed))
            except (UsageError, ValueError, RecursionError) as error:
                cause = error.message if isinstance(error, UsageError) else error
                raise UsageError(
                    f"{node.place}: cannot read the parameters of {node.name} from {file}: {cause}",
                    "Name a YAML, TOML or JSON file of names and values, relative to the project root.",
                ) from None
        return self._files[file]

    def _sink(self, node: Node, sink: Sink, upstream: Callable[[], list[Node]]) -> Sink | None:
        names = _PLACEHOLDER.findall(sink.path)
        declared = [each for owner in upstream() for each in owner.params] if names else []
        if declared or (names and self._configured):  # or the braces are just a part of the path
            values = self._configured | dict(
                by_dotted_name({each.name: self._value(node, each) for each in declared})
            )
            path = _PLACEHOLDER.sub(lambda found: self._in_path(sink, found[1], values), sink.path)
            sink = structs.replace(sink, path=path)
        return sink if self._overrides.keys() <= set(names) else None

    def _in_path(self, sink: Sink, name: str, values: dict[str, Any]) -> str:
        if name not in values:
            raise UsageError(
                f"{sink.place}: the sink {sink.path} names the unknown parameter `{name}`",
                f"Add it to [params] in barca.toml.{suggest(name, list(values))}",
            )
        value = self._overridden(name, values[name])
        text = text_of(value)
        # Whoever may only start a run must not be able to move a sink out of its folder.
        escapes = name in self._overrides and ("/" in text or text.startswith("~") or "{" in text)
        if (
            isinstance(value, dict | list | tuple)
            or not text.isprintable()
            or not text.strip("./")
            or escapes
        ):
            error = UsageError(
                f"{sink.place}: the parameter `{name}` is {shown(name, value)!r}, which a path cannot hold",
                "Use a number, a date or a name. With --set, it cannot contain `/`.",
            )
            self._invalid = self._invalid or (error if name in self._overrides else None)
            raise error
        return text


def uses_params(sinks: Iterable[Sink]) -> bool:
    return any(_PLACEHOLDER.search(sink.path) for sink in sinks)


def by_dotted_name(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every value and section in a nested table, each with its dotted name."""
    for key, value in table.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from by_dotted_name(value, f"{prefix}{key}.")


def _leaves(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in by_dotted_name(table) if not (isinstance(value, dict) and value))


def is_plain(value: object) -> bool:
    """Return whether a value is data whose `repr` is the same in every process, so that it can be hashed."""
    if isinstance(value, dict):
        return all(map(is_plain, value.items()))
    return all(map(is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _SCALARS)


def shown(name: str, value: Any) -> Any:
    """Return a value as JSON data for reports and history, with anything like a credential redacted."""
    if isinstance(value, dict):
        return {str(key): shown(f"{name}.{key}", each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [shown(name, each) for each in value]
    if isinstance(value, str):
        return REDACTED if is_secret(name.replace(".", "_"), value) else value
    is_json = value is None or isinstance(value, int) or (isinstance(value, float) and value - value == 0)
    return value if is_json else text_of(value)


def shown_params(node: Node) -> dict[str, Any]:
    return {each.name: shown(each.name, each.value) for each in node.params}


def shown_leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return single values by dotted name, as `--set` takes them, for reports and history."""
    return {name: shown(name, value) for name, value in _leaves(values)}


def overrides_text(overrides: Mapping[str, Any]) -> str:
    """Return a run's overrides as history stores them."""
    return json.dumps(shown_leaves(overrides))


def repeatable_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return overrides as the user gave them, with a value that holds any credential redacted whole."""

    def has_secret(name: str, value: Any) -> bool:
        parsed = _parse_text(value) if isinstance(value, str) else None
        return REDACTED in json.dumps(shown(name, [value, parsed]))

    return {name: REDACTED if has_secret(name, each) else shown(name, each) for name, each in _leaves(given)}


def _typed_like(current: Any, given: Any) -> Any:
    """Convert an override, which may be text from a command line, to the type of the value it replaces."""
    if isinstance(current, date | time):
        return type(current).fromisoformat(str(given))
    if isinstance(given, str) and not isinstance(current, str):
        given = _parse_text(given)
    if isinstance(current, float) and type(given) is int:
        return float(given)
    if isinstance(current, tuple) and isinstance(given, list):
        return tuple(given)
    if (
        None in (current, given)
        or type(given) is type(current)
        or (type(current), type(given)) == (int, float)
    ):
        return given
    raise ValueError


def _parse_text(text: str) -> Any:
    for parse in (json.loads, int, float):
        with suppress(ValueError, RecursionError):
            return parse(text)
    return {"True": True, "False": False, "None": None}.get(text, text)


@lru_cache(32)
def _parse(extension: str, data: bytes) -> dict[Any, Any]:
    text = data.decode("utf-8-sig")
    if extension == ".toml":
        import tomllib

        return tomllib.loads(text)
    if extension not in (".json", ".yaml", ".yml"):
        raise ValueError("its name does not end in .yaml, .yml, .toml or .json")
    table = json.loads(text) if extension == ".json" else _parse_yaml(text) or {}
    if not isinstance(table, dict):
        raise ValueError(f"it holds a {type(table).__name__}")
    return table


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Reads `1e-3` as a number, as YAML 1.2 does. To PyYAML it is a string."""

    exponent = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+.0123456789"))
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:  # whose own text quotes the line, which may hold a secret
        raise ValueError(f"line {error.problem_mark.line + 1}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
