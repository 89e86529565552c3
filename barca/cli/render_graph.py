"""The dependency graph as a tree, as Mermaid and as DOT. Nothing here recurses, since a chain may be long."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator

from barca.commands.graph import GraphNode, GraphReport
from barca.commands.list_nodes import GroupsReport
from barca.planner.declarations.groups import Group
from barca.text.formats import PLAIN_COLOUR, STATE_COLOURS, count
from barca.text.terminal import escape_controls

_MAX_DEPTH = 12
"""Deeper nodes start a new tree, so that the text grows linearly with the graph."""
_EXPLAINED = ("stale", "failed", "blocked", "unknown")
_OPEN, _NODE, _CLOSE = range(3)


def tree(report: GraphReport) -> str:
    """Draw each final node with its inputs below it. A node is drawn once, and referred to afterwards."""
    nodes, names = {node.id: node for node in report.nodes}, _names(report)
    groups = {group.id: group.name for group in report.groups}
    branches: dict[str, list[str]] = {node: [] for node in nodes}
    for node in nodes.values():
        if node.kind == "check":
            branches[node.inputs[0]].append(node.id)
    for node in nodes.values():
        branches[node.id] += node.inputs[1:] if node.kind == "check" else node.inputs
    inner = {branch for each in branches.values() for branch in each}
    # A check may read what is downstream of its node, and then none of them is final.
    roots, shown, lines = deque([*(node for node in nodes if node not in inner), *reversed(nodes)]), set(), []
    while roots:
        waiting = [] if (root := roots.popleft()) in shown else [(root, "", "")]
        while waiting:
            node_id, lead, indent = waiting.pop()
            node, below = nodes[node_id], branches[node_id]
            if node_id in shown:
                lines.append(f"{lead}{names[node_id]}  (see above)")
            elif below and len(indent) >= 3 * _MAX_DEPTH:
                lines.append(f"{lead}{names[node_id]}  (see below)")
                roots.appendleft(node_id)
            else:
                shown.add(node_id)
                group = f"  [{groups[node.group]}]" if node.group else ""
                why = f": {node.detail}" if node.state in _EXPLAINED else ""
                lines.append(f"{lead}{names[node_id]}{group}  {_state(node)}{why}")
                waiting += [(each, indent + "└─ ", indent + "   ") for each in below[-1:]]
                waiting += [(each, indent + "├─ ", indent + "│  ") for each in reversed(below[:-1])]
    return "\n".join(map(_one_line, lines))


def mermaid(report: GraphReport) -> str:
    def text(words: str) -> str:
        return re.sub(r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])", lambda m: f"#{ord(m[0])};", _one_line(words))

    def box(name: str, label: str, node: GraphNode) -> str:
        start, end = {"sensor": ("([", "])"), "task": ("[[", "]]"), "check": ("{{", "}}")}.get(
            node.kind, ("[", "]")
        )
        return f'{name}{start}"{text(label)}<br>{text(_state(node))}"{end}:::{node.state}'

    lines = _drawing(
        report, lambda name, label: f'subgraph {name}["{text(label)}"]', box, "end", "{} --> {}", "{} -.-> {}"
    )
    states = sorted({node.state for node in report.nodes})
    lines += [
        f"classDef {state} fill:{STATE_COLOURS.get(state, PLAIN_COLOUR)},color:#111" for state in states
    ]
    return "\n  ".join(["flowchart LR", *lines])


def dot(report: GraphReport) -> str:
    def text(words: str) -> str:
        return _one_line(words).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    def box(name: str, label: str, node: GraphNode) -> str:
        shape = {"sensor": "ellipse", "task": "component", "check": "hexagon"}.get(node.kind, "box")
        colour = STATE_COLOURS.get(node.state, PLAIN_COLOUR)
        return f'{name} [label="{text(label)}\\n{text(_state(node))}", shape={shape}, fillcolor="{colour}"]'

    def cluster(name: str, label: str) -> str:
        return f'subgraph cluster_{name} {{ label="{text(label)}"'

    lines = _drawing(report, cluster, box, "}", "{} -> {}", "{} -> {} [style=dashed]")
    return "\n  ".join(["digraph barca {", "rankdir=LR", "node [style=filled]", *lines]) + "\n}"


def groups(report: GroupsReport) -> str:
    lines = []
    for event, depth, member, group in _nested(report.groups):
        if event != _CLOSE:
            line = f"{group.name} [{member}] → {group.output}" if event == _OPEN else member
            lines.append("  " * depth + _one_line(line))
    return "\n".join(lines) or "No groups: see `barca docs graph`."


def _drawing(
    report: GraphReport,
    start: Callable[[str, str], str],
    box: Callable[[str, str, GraphNode], str],
    end: str,
    arrow: str,
    check_arrow: str,
) -> list[str]:
    """Return the lines of a diagram. Boxes are numbered, so the user's names appear only in quoted labels."""
    nodes, names = {node.id: node for node in report.nodes}, _names(report)
    numbers = {node: f"n{number}" for number, node in enumerate(nodes)}
    boxes = {each: box(numbers[each], names[each], node) for each, node in nodes.items()}
    lines = [boxes[each] for each, node in nodes.items() if not node.group]
    for event, _, member, group in _nested(report.groups):
        lines.append(
            start(f"g{len(lines)}", group.name)
            if event == _OPEN
            else boxes[member]
            if event == _NODE
            else end
        )
    for each, node in nodes.items():
        form = check_arrow if node.kind == "check" else arrow
        lines += [form.format(numbers[upstream], numbers[each]) for upstream in node.inputs]
    return lines


def _nested(listed: list[Group]) -> Iterator[tuple[int, int, str, Group]]:
    """Walk the groups, yielding each one's opening, members and close, with their depth."""
    by_id = {group.id: group for group in listed}
    inner = {member for group in listed for member in group.members}
    waiting = [(_OPEN, 0, group.id, group) for group in reversed(listed) if group.id not in inner]
    while waiting:
        event, depth, member, group = item = waiting.pop()
        yield item
        if event == _OPEN:
            waiting.append((_CLOSE, depth, member, group))
            waiting += [
                (_OPEN if each in by_id else _NODE, depth + 1, each, by_id.get(each, group))
                for each in reversed(group.members)
            ]


def _names(report: GraphReport) -> dict[str, str]:
    uses = Counter(node.name for node in report.nodes)
    return {node.id: node.name if uses[node.name] == 1 else node.id for node in report.nodes}


def _state(node: GraphNode) -> str:
    words = [node.kind] if node.kind != "asset" else []
    if keys := node.partitions:
        some_of = f"{keys.cached:,} of " if node.state == "partial" else ""
        words.append(some_of + count(keys.total, "key"))
    return ", ".join([*words, node.state.replace("_", " ")])


def _one_line(text: str) -> str:
    return escape_controls(text).replace("\n", " ").replace("\t", " ")
