"""Choosing nodes by pattern, wherever a command takes the names of targets or of assets to refresh.

raw_*             the nodes whose name or id matches, with `*` and `?` as in a shell
tag:team=finance  the nodes with that tag. The value may have wildcards, and `tag:team` matches any
raw+              a name or one of the above, and everything downstream

A node's exact name is never read as a pattern. A pattern matches only the kinds of node that the command
can take, so `get raw+` leaves out tasks. It never matches a check, which runs with its asset.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from barca.errors import NotFound, join_truncated, suggest
from barca.planner.graph import Graph
from barca.planner.nodes import Node

_TAG = "tag:"
_ALL_KINDS = ("asset", "sensor", "task")
_KINDS = {"get": ("asset", "sensor"), "accept": ("asset", "sensor"), "run": ("task",), "refresh": ("asset",)}


def is_pattern(graph: Graph, text: str) -> bool:
    looks_like_one = text.startswith(_TAG) or text.endswith("+") or "*" in text or "?" in text
    return looks_like_one and not graph.has(text)


def select_nodes(graph: Graph, texts: Iterable[str], command: str) -> dict[str, Node]:
    """Return the nodes that some names and patterns stand for, each by the name that a report gives it.

    `command` is "get", "run", "accept", "status" or "refresh". A pattern that matches nothing is an error.
    """
    found: dict[str, Node] = {}
    for text in texts:
        if not is_pattern(graph, text):
            found[text] = graph.find(text)
            continue
        kinds, matches = _KINDS.get(command, _ALL_KINDS), _matches(graph, text)
        if not (usable := [node for node in matches if node.kind in kinds]):
            raise _no_match(graph, text, kinds, matches)
        uses, chosen = (
            Counter(node.name for node in graph.nodes.values()),
            {node.id for node in found.values()},
        )
        found |= {n.name if uses[n.name] == 1 else n.id: n for n in usable if n.id not in chosen}
    return found


def _matches(graph: Graph, text: str) -> list[Node]:
    """Return the matching nodes of every kind, in dependency order."""
    nodes = graph.nodes.values()
    if not is_pattern(graph, text):
        return [graph.find(text)]
    if text.endswith("+"):
        reached = {node.id for node in _matches(graph, text.rstrip("+"))}
        for node in nodes:
            if any(edge.upstream in reached for edge in graph.edges[node.id]):
                reached.add(node.id)
        return [node for node in nodes if node.id in reached]
    pattern = text.replace("[", "[[]")  # a path may have brackets
    if text.startswith(_TAG):
        tag, equals, _ = text.removeprefix(_TAG).partition("=")
        value = pattern.partition("=")[2] if equals else "*"
        return [node for node in nodes if tag in node.tags and fnmatchcase(node.tags[tag], value)]
    # Only a pattern with a file in it is tried on ids, or `p*` would match all of pipeline.py.
    return [n for n in nodes if fnmatchcase(f"{n.file}:{n.name}" if ":" in text else n.name, pattern)]


def _no_match(graph: Graph, text: str, kinds: Sequence[str], others: list[Node]) -> NotFound:
    fix = "Run `barca list` to see the assets, tasks and sensors."
    if others:
        fix = f"It matches only {join_truncated([f'the {node.kind} {node.name}' for node in others], 5)}."
    elif text.startswith(_TAG):
        tags = sorted({f"{_TAG}{tag}={value}" for n in graph.nodes.values() for tag, value in n.tags.items()})
        fix = f"The tags are: {join_truncated(tags)}.{suggest(text, tags)}"
    return NotFound(f"'{text}' matches no {' or '.join(kinds)}", fix)
