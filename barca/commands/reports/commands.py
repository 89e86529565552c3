"""Commands for the user to copy from a message."""

import shlex

from barca.planner.keys import text_of
from barca.planner.node_state import NodeState
from barca.planner.nodes import Node
from barca.runtime.project import Project


def command_to_make(project: Project, node: Node) -> str:
    name = _name(project, node)
    pinned = node.kind == "asset" and node.freshness == "manual"
    return _command(project, ["run" if node.kind == "task" else "get", name, *["--refresh", name] * pinned])


def command_to_debug(project: Project, state: NodeState, row: int) -> str:
    words = ["debug", _name(project, state.node)]
    for dimension, part in zip(state.keys.dimensions, state.keys.parts(row), strict=True):
        words += ["--partition", f"{dimension}={text_of(part)}"]
    return _command(project, words)


def _name(project: Project, node: Node) -> str:
    sharing = sum(node.name in (each.name, each.function) for each in project.graph.nodes.values())
    return node.id if sharing > 1 else node.name


def _command(project: Project, words: list[str]) -> str:
    settings = project.settings
    return shlex.join(["barca", *words, *["--env", settings.env] * (settings.env_source == "--env")])
