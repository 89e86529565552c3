"""Shell completion, through click. Names come from the source, which is read and never imported."""

import re
from collections import Counter
from typing import Any

import click
from click.shell_completion import CompletionItem, shell_complete

from barca.cli.context import Context
from barca.cli.manual import topics
from barca.errors import BarcaError
from barca.planner.graph import Graph
from barca.settings.config import load_settings

_CACHED = ("asset", "check")
_KINDS = {"get": (*_CACHED, "sensor"), "accept": ("asset", "sensor"), "run": ("task",)}
_NEEDS_NO_QUOTES = re.compile(r"\w[\w./:@+-]*")
"""Bash puts a completion on the command line as it is."""


def complete(group: click.Group, context: Context, variable: str) -> int:
    """Print completions. Parameters get their completers only here, so that other commands start faster."""
    for command in group.commands.values():
        for parameter in command.params:
            if parameter.name in ("arguments", "target", "refresh", "files", "topic"):
                parameter.type = _Completed()
    return shell_complete(group, {"obj": context}, "barca", variable, context.environ[variable])


class _Completed(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        if param.name == "topic":
            return [CompletionItem(topic) for topic in topics() if topic.startswith(incomplete)]
        files = [CompletionItem(incomplete, type="file")]
        if param.name == "files" or (param.name == "arguments" and ctx.params.get("arguments")):
            return files
        *before, start = incomplete.split(",")
        kinds = _CACHED if param.name == "refresh" else _KINDS.get(ctx.command.name or "")
        names = [name for name in _names(ctx.obj, kinds) if name.startswith(start) and name not in before]
        found = [CompletionItem(",".join([*before, name])) for name in names]
        return found or (files if param.name == "arguments" else [])


def _names(context: Context, kinds: tuple[str, ...] | None) -> list[str]:
    """Return the names of the nodes of these kinds, skipping any file that does not parse."""
    try:
        nodes = Graph(load_settings(context.cwd, context.environ), [], tolerant=True).nodes.values()
    except BarcaError:
        return []
    uses = Counter(node.name for node in nodes)
    names = (
        node.name if uses[node.name] == 1 else node.id for node in nodes if not kinds or node.kind in kinds
    )
    return sorted(filter(_NEEDS_NO_QUOTES.fullmatch, names))
