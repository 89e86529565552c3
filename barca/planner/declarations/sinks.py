"""`@sink`: its arguments, and the check that no two sinks can write the same file."""

import ast
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from msgspec import structs

from barca.errors import UsageError, suggest
from barca.planner.nodes import Node, Sink
from barca.settings.config import is_env_name

_OPTIONS = ("serializer", "partition_by", "rows_per_file", "envs", "prune")
_EXTENSIONS = {
    "json": (".json",),
    "pickle": (".pkl", ".pickle"),
    "parquet": (".parquet", ".parq", ".pq"),
    "csv": (".csv",),
    "raw": (),
}
_BY_EXTENSION = {extension: format for format, each in _EXTENSIONS.items() for extension in each}
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def read_sink(place: str, decorator: ast.expr, value_of: Callable[[str, ast.expr], Any]) -> Sink:
    """Read one `@sink` decorator. `value_of` evaluates an argument, given its name and its expression."""

    def invalid(cause: str, fix: str) -> UsageError:
        return UsageError(f"{place}: {cause}", fix)

    if not isinstance(decorator, ast.Call) or len(decorator.args) != 1:
        raise invalid(
            "@sink takes one argument by position, its path",
            'Write @sink("out/data.json"), and name the others: serializer="json".',
        )
    given = {}
    for keyword in decorator.keywords:
        if keyword.arg not in _OPTIONS:
            raise invalid(
                f"`{keyword.arg or '**'}` is not an argument of @sink, which accepts: {', '.join(_OPTIONS)}",
                f"Remove or rename it.{suggest(keyword.arg or '', list(_OPTIONS))}",
            )
        given[keyword.arg] = value_of(keyword.arg, keyword.value)
    path = value_of("path", decorator.args[0])
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    serializer, columns, rows, envs, prune = (given.get(name) for name in _OPTIONS)
    if not isinstance(path, str) or not path.isprintable() or not path.strip("./"):
        raise invalid(f"the path of @sink is {path!r}", 'Name a file, or a folder of its own: "out/orders/".')
    if serializer not in (None, *_EXTENSIONS):
        raise invalid(
            f"serializer= is {serializer!r}", f"Make it one of {', '.join(map(repr, _EXTENSIONS))}."
        )
    listed = isinstance(envs, list | tuple) and envs
    if envs is not None and not (listed and all(isinstance(env, str) and is_env_name(env) for env in envs)):
        raise invalid(f"envs= is {envs!r}", 'Make it a list of the names of environments: ["prod"].')
    if prune is not None and type(prune) is not bool:
        raise invalid(f"prune= is {prune!r}", "Make it True or False.")
    declared = partial(Sink, path, place, envs=tuple(envs or ()), prune=bool(prune))
    if not path.endswith("/"):
        if columns is not None or rows is not None:
            raise invalid(
                f"partition_by= and rows_per_file= are for a dataset, and {path} is a file",
                'End the path with `/`. A Path drops it, so write f"{folder}/".',
            )
        extension = os.path.splitext(path)[1].lower()
        return declared(serializer or (_BY_EXTENSION.get(extension, "raw") if extension else None))
    if serializer in ("pickle", "raw"):
        parts = "pickles" if serializer == "pickle" else "raw bytes"
        raise invalid(f"a dataset cannot be made of {parts}", "Use parquet, csv or json, or name a file.")
    columns = () if columns is None else columns
    named = isinstance(columns, list | tuple) and all(isinstance(name, str) and name for name in columns)
    if not named or len(set(columns)) < len(columns):
        raise invalid(f"partition_by= is {columns!r}", "Make it a list of column names, each given once.")
    if rows is not None and (type(rows) is not int or rows < 1):
        raise invalid(f"rows_per_file= is {rows!r}", "Make it a whole number of at least 1.")
    return declared(serializer, tuple(columns), rows)


def sinks_in(env: str, node: Node) -> list[Sink]:
    """Return a node's sinks in this environment, with the environment's name in place of `{env}`."""
    return [
        structs.replace(sink, path=sink.path.replace("{env}", env))
        for sink in node.sinks
        if sink.is_written_in(env)
    ]


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def locate(sink: Sink, root: str, environ: Mapping[str, str]) -> str:
    """Return a sink's URL or absolute path, with no trailing slash."""
    path = sink.path.removeprefix("file://")
    if is_url(path):
        return path.rstrip("/")
    if path.startswith("~/") and "HOME" in environ:
        path = environ["HOME"] + path[1:]
    return os.path.normpath(os.path.join(root, path))


def folded(name: str) -> str:
    """Fold case and Unicode forms. Two names with the same result are one file on some filesystems."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFKD", name).casefold()


def sink_faults(
    nodes: Iterable[Node], root: str, environ: Mapping[str, str]
) -> Iterator[tuple[Node, UsageError]]:
    """Yield an error for each node whose sink has an invalid path or collides with another sink."""
    claims: list[tuple[str, str, Node, Sink]] = []
    state = folded(os.path.realpath(f"{root}/.barca")) + "/"
    for node in nodes:
        for sink in sinks_in(environ["BARCA_ENV"], node):
            try:
                claims.append((*_claim(node, sink, locate(sink, root, environ), state), node, sink))
            except UsageError as error:
                yield node, error
    yield from _overlaps(sorted(claims, key=lambda claim: claim[0]))


def _claim(node: Node, sink: Sink, start: str, state: str) -> tuple[str, str]:
    """Return the prefix and the suffix of the paths that a sink may write.

    A sink claims its path and all below it. A partitioned file claims every name that a key could give it.
    """
    if repeated := [name for name in sink.partition_by if name in node.dimensions]:
        raise UsageError(
            f"{sink.place}: `{repeated[0]}` is a dimension of {node.name}, which already splits the dataset",
            "Remove it from partition_by=.",
        )
    end = ""
    if node.dimensions and not sink.is_dataset:
        start, extension = os.path.splitext(start)
        start, end = f"{start}_{min(node.dimensions)}_", folded(extension) + "/"
    try:
        start = folded(start if is_url(start) else os.path.realpath(start))
    except ValueError as error:  # a NUL, or a character that the locale lacks
        raise UsageError(
            f"{sink.place}: {sink.path!r} cannot be a path here: {error}",
            "Choose another name, or use a UTF-8 locale.",
        ) from None
    if (start + "/").startswith(state):
        raise UsageError(f"{sink.place}: the sink {sink.path} is in .barca/", "Choose another folder.")
    return start if end else start + "/", end


def _overlaps(claims: list[tuple[str, str, Node, Sink]]) -> Iterator[tuple[Node, UsageError]]:
    """Yield an error for both nodes of each pair of overlapping claims, which are sorted by prefix."""
    for position, (start, end, node, sink) in enumerate(claims):
        for other_start, other_end, other_node, other in claims[position + 1 :]:
            if not other_start.startswith(start):
                break
            name = (other_start[len(start) :] + other_end).partition("/")[0] + "/"
            if name.endswith(end):
                error = UsageError(
                    f"{other.place}: the sink {other.path} of {other_node.name} collides with the sink "
                    f"{sink.path} of {node.name} ({sink.place})",
                    "Give each a path of its own. Names that differ only in case count as one.",
                )
                yield from ((other_node, error), (node, error))
