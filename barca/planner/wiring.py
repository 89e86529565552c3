"""Connect a node to its upstream nodes, validate the connections, and complete its definition hash."""

import sys
from copy import copy
from operator import is_

from msgspec import msgpack, structs

from barca.errors import UsageError, join_truncated, suggest
from barca.planner import hashing
from barca.planner.hashing import DOCSTRINGS, PARAM, PARAMETERS, TRACKING
from barca.planner.nodes import Edge, Input, Mode, Node, Upstream
from barca.planner.renames import Identity

_TRACKING_VERSION = "2"
"""Increase this when tracking observes more, so that results with fewer dependencies recorded are stale."""
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Wiring:
    """A node with its edges, and the `parts` and hash of its definition."""

    def __init__(self, node: Node, upstreams: list[Node]) -> None:
        self.declared, self.upstreams = node, upstreams
        if node.kind == "check":
            node = _completed_check(node, upstreams[0])
            upstreams = upstreams * (1 + len(node.dimensions))
        self.node = node
        found = iter(upstreams)
        inputs = [(each.parameter, next(found), each.collected) for each in node.inputs]
        sources = {name: next(found) for name, spec in node.dimensions.items() if isinstance(spec, Upstream)}
        self.key_sources = {dimension: source.id for dimension, source in sources.items()}
        self.edges = _edges(node, inputs, sources)
        _check_parameters(node, self.edges)
        self.may_hold_code = False  # its value may be, or hold, a function or a class of the project
        self._docstrings, self._reads_docstrings = "", False
        self.parts = node.code.parts | {
            TRACKING: _TRACKING_VERSION,
            "python": _PYTHON,
            "kind": node.kind,
            "decorator argument serializer": node.serializer or "",
            "decorator argument partitions": ",".join(sorted(node.dimensions)),
            "decorator argument inputs": hashing.digest(
                *[f"{e.loaded}:{e.mode.name}:{e.wanted.form}:{e.wanted.reader}" for e in self.edges]
            ),
            PARAMETERS: _filled_parameters(node, self.edges),
        }
        self.definition = hashing.definition_hash(self.parts)
        code, read = (
            " ".join((node.code.identity, *sorted(node.dimensions))),
            [e.upstream for e in self.edges],
        )
        self.identity = Identity(node.kind, node.file, node.function, code, tuple(read))
        self.packed_identity = msgpack.encode(self.identity)

    def resolved(self, node: Node) -> "Wiring":
        """Return a copy for one command, with the values of `node`'s parameters in its definition."""
        wiring, positions = copy(self), {name: position for position, name in enumerate(node.parameters)}
        readers: dict[str, list[str]] = {}
        for each in node.params:
            filled = "" if each.parameter.startswith("_") else positions.get(each.parameter, each.parameter)
            readers.setdefault(PARAM + each.name, []).append(f"{filled}={each.value!r}")
        wiring.node = node
        if readers:
            wiring.parts = self.parts | {
                part: hashing.digest(*sorted(each)) for part, each in readers.items()
            }
            wiring.definition = hashing.definition_hash(wiring.parts)
        return wiring

    def inherit(self, upstreams: list["Wiring"]) -> None:
        """Account for project objects that inputs may carry, and for code that reads their docstrings."""
        code = self.node.code
        self.may_hold_code = code.makes_objects or any(each.may_hold_code for each in upstreams)
        self._reads_docstrings = code.reads_docstrings or any(each._reads_docstrings for each in upstreams)
        docstrings = [code.docstrings, *[each._docstrings for each in upstreams]]
        self._docstrings = hashing.digest(*docstrings) if any(docstrings) else ""
        counted = self._docstrings if self._reads_docstrings else ""
        if counted != self.parts.get(DOCSTRINGS, ""):
            self.parts = {
                part: value
                for part, value in (self.parts | {DOCSTRINGS: counted}).items()
                if value or part != DOCSTRINGS
            }
            self.definition = hashing.definition_hash(self.parts)


def _filled_parameters(node: Node, edges: list[Edge]) -> str:
    """Describe which parameter each input fills: by position, unless SQL or `**kwargs` sees its name."""
    positions = {name: str(position) for position, name in enumerate(node.parameters)}
    inputs = [
        str(e.parameter if e.wanted.reader == "duckdb" else positions.get(e.parameter or "", e.parameter))
        for e in edges
    ]
    return " ".join(inputs + [f"{name}={positions.get(name)}" for name in sorted(node.dimensions)])


def upstreams_of(node: Node) -> list[Upstream]:
    """Return the node's inputs, then the nodes that provide its partition keys."""
    sources = [spec for spec in node.dimensions.values() if isinstance(spec, Upstream)]
    return [each.upstream for each in node.inputs] + sources


_wired: dict[tuple[str, str], Wiring] = {}


def wire(node: Node, upstreams: list[Node]) -> Wiring:
    """Return the node's wiring, which is cached until the node or an upstream node is read again."""
    before = _wired.get((node.path, node.function))
    if not (before and before.declared is node and all(map(is_, before.upstreams, upstreams))):
        before = _wired[node.path, node.function] = Wiring(node, upstreams)
    return before


def _completed_check(check: Node, checked: Node) -> Node:
    """Give a check the dimensions of the checked node, and its first other parameter as the input."""
    if checked.kind in ("task", "check"):
        raise UsageError(
            f"{check.place}: {check.name} checks the {checked.kind} {checked.name}",
            "Check an asset or a sensor.",
        )
    parameter = next((name for name in check.parameters if name not in checked.dimensions), None)
    if parameter is None or parameter.startswith("_"):
        raise UsageError(
            f"{check.place}: the check {check.name} has no parameter for the value of {checked.name}",
            f"Write `def {check.function}({checked.function.lstrip('_')}):`, with no `_` before the name.",
        )
    if extra := [name for name in check.required if name != parameter and name not in checked.dimensions]:
        raise UsageError(
            f"{check.place}: nothing fills the parameter `{extra[0]}` of the check {check.name}",
            "A check takes one value, and any of its dimensions by name. To compare two assets, join "
            "them in a third and check that.",
        )
    upstream = check.inputs[0].upstream
    return structs.replace(
        check,
        inputs=[Input(parameter, upstream, False)],
        dimensions=dict.fromkeys(checked.dimensions, upstream),
    )


def _edges(node: Node, inputs: list[tuple[str, Node, bool]], sources: dict[str, Node]) -> list[Edge]:
    order = {name: position for position, name in enumerate(node.parameters)}
    wiring: list[tuple[str | None, Node, bool]] = []
    wiring += sorted(inputs, key=lambda each: (order.get(each[0], len(order)), each[0]))
    for dimension, source in sources.items():
        if source.dimensions and dimension not in source.dimensions:
            raise UsageError(
                f"{node.place}: {node.name} calls its dimension `{dimension}`, but {source.name} "
                f"has {join_truncated(list(source.dimensions))}",
                "Use the same name in both.",
            )
        if not any(upstream is source and not collected for _, upstream, collected in wiring):
            taken = {parameter for parameter, _, _ in wiring} | {
                *node.dimensions,
                *(p.parameter for p in node.params),
            }
            names = [name for name in (source.function, source.name) if name not in taken]
            wiring.append((next((name for name in names if name in node.parameters), None), source, False))
    edges = []
    for parameter, upstream, collected in wiring:
        if upstream.kind == "check":
            raise UsageError(
                f"{node.place}: {node.name} reads the check {upstream.name}, which has no value",
                "Read the asset that it checks: downstream steps wait for the check.",
            )
        if upstream.kind == "task" and node.kind != "task":
            raise UsageError(
                f"{node.place}: the {node.kind} {node.name} reads the task {upstream.name}, "
                "whose result is never cached",
                f"Make {upstream.name} an asset, or {node.name} a task.",
            )
        given = [dimension for dimension, source in sources.items() if source is upstream]
        wanted = node.parameters.get(parameter or "", _ANY)
        if given and not collected and not upstream.dimensions:
            edges += [Edge(upstream.id, Mode.SOURCE, parameter, wanted, dimension) for dimension in given]
        else:
            edges.append(Edge(upstream.id, _mode(node, upstream, collected), parameter, wanted))
    return edges


_ANY = Edge("", Mode.WHOLE, None).wanted


def _mode(node: Node, upstream: Node, collected: bool) -> Mode:
    if collected:
        return Mode.COLLECT
    if not upstream.dimensions:
        return Mode.WHOLE
    if upstream.dimensions.keys() <= node.dimensions.keys():
        return Mode.SAME_KEY
    raise UsageError(
        f"{node.place}: {node.name} reads {upstream.name}, which has a result per "
        f"{' and '.join(upstream.dimensions)}",
        f"Use collect({upstream.function}) for all of them, or "
        f"partitions_from({upstream.function}) to run once per key.",
    )


def _check_parameters(node: Node, edges: list[Edge]) -> None:
    passed = [
        *(each.parameter for each in node.inputs),
        *(each.parameter for each in node.params),
        *node.dimensions,
    ]
    for name in passed:
        if name in node.dimensions and passed.count(name) > 1:
            raise UsageError(
                f"{node.place}: `{name}` is both an input and a dimension of {node.name}", "Rename one."
            )
        if name not in node.parameters and not node.takes_any_keyword and node.kind != "check":
            raise UsageError(
                f"{node.place}: `{name}` is passed by name, but {node.function}() has no such parameter",
                f"Add the parameter `{name}`, or remove it from the "
                f"decorator.{suggest(name, list(node.parameters))}",
            )
    filled = {*passed, *(edge.parameter for edge in edges)}
    # A task may have parameters that only `parallel` fills.
    if node.kind != "task" and (missing := [name for name in node.required if name not in filled]):
        raise UsageError(
            f"{node.place}: the parameter `{missing[0]}` of {node.function}() has no input and no default",
            f'Add inputs={{"{missing[0]}": upstream}}, give it a default, or remove it.',
        )
    if node.batch is not None:
        if not node.dimensions:
            raise UsageError(f"{node.place}: {node.name} has batch= but no partitions=", "Remove batch=.")
        for name in node.dimensions:
            if node.parameters.get(name, _ANY).form == "scalar":
                raise UsageError(
                    f"{node.place}: with batch=, `{name}` receives a list of keys, but is "
                    "annotated as one key",
                    "Annotate it as a list.",
                )
