"""Connect a node to its upstream nodes, validate the connections, and complete its definition hash."""

import sys
from copy import copy
from operator import is_
from typing import NamedTuple

from msgspec import msgpack, structs

from barca.errors import UsageError, join_truncated, suggest
from barca.markers import OUTPUT
from barca.planner import hashing
from barca.planner.hashing import DOCSTRINGS, PARAM, PARAMETERS, TRACKING
from barca.planner.nodes import Edge, Input, Mode, Node, Pick, Previous, Upstream, Window
from barca.planner.renames import Identity

_TRACKING_VERSION = "2"
"""Increase this when tracking observes more, so that results with fewer dependencies recorded are stale."""
PARTITIONS = "decorator argument partitions"
"""The part of a definition that names its dimensions."""
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class _Read(NamedTuple):
    """An input with its upstream node, or a source of keys, which may fill no parameter."""

    parameter: str | None
    upstream: Node
    collected: bool = False
    keys: Window | Pick | None = None


class Wiring:
    """A node with its edges, and the `parts` and hash of its definition."""

    def __init__(self, node: Node, upstreams: list[Node]) -> None:
        self.declared, self.upstreams = node, upstreams
        if node.kind == "check":
            node = _completed_check(node, upstreams[0])
            upstreams = upstreams + upstreams[:1] * len(node.dimensions)
        self.node = node
        found = iter(upstreams)
        inputs = [_Read(each.parameter, next(found), each.collected, each.keys) for each in node.inputs]
        sources = {name: next(found) for name, spec in node.dimensions.items() if isinstance(spec, Upstream)}
        self.key_sources = {dimension: source.id for dimension, source in sources.items()}
        self.edges = _edges(node, inputs, sources)
        filling = self.edges + ([edge_to_itself(node, node.previous)] if node.previous else [])
        self.reads_other_keys = bool(node.previous or node.outputs) or any(
            e.keys or e.mode is Mode.KEYS for e in self.edges
        )
        _check_parameters(node, filling)
        self.may_hold_code = False  # its value may be, or hold, a function or a class of the project
        self._docstrings, self._reads_docstrings = "", False
        self.parts = node.code.parts | {
            TRACKING: _TRACKING_VERSION,
            "python": _PYTHON,
            "kind": node.kind,
            "decorator argument serializer": node.serializer or "",
            PARTITIONS: ",".join(sorted(node.dimensions)),
            "decorator argument inputs": hashing.digest(
                *[f"{e.loaded}:{e.mode.name}:{e.wanted.form}:{e.wanted.reader}" for e in filling]
            ),
            PARAMETERS: _filled_parameters(node, filling),
        }
        if node.outputs:
            self.parts["decorator argument outputs"] = hashing.digest(*sorted(node.outputs))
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
    """Give a check the dimensions of the checked node, and its first unfilled parameter for the value."""
    if checked.kind in ("task", "check"):
        raise UsageError(
            f"{check.place}: {check.name} checks the {checked.kind} {checked.name}",
            "Check an asset or a sensor.",
        )
    others = check.inputs[1:]
    filled = {
        *checked.dimensions,
        *(each.parameter for each in (*others, *check.params, check.previous) if each),
    }
    parameter = next((name for name in check.parameters if name not in filled), None)
    if parameter is None or parameter.startswith("_"):
        raise UsageError(
            f"{check.place}: the check {check.name} has no parameter for the value of {checked.name}",
            f"Write `def {check.function}({checked.function.lstrip('_')}):`, with no `_` before the name.",
        )
    if extra := [name for name in check.required if name != parameter and name not in filled]:
        raise UsageError(
            f"{check.place}: nothing fills the parameter `{extra[0]}` of the check {check.name}",
            f'A check gets the checked value and its keys. For more, add inputs={{"{extra[0]}": upstream}}.',
        )
    upstream = check.inputs[0].upstream
    return structs.replace(
        check,
        inputs=[Input(parameter, upstream, False), *others],
        dimensions=dict.fromkeys(checked.dimensions, upstream),
    )


def _edges(node: Node, inputs: list[_Read], sources: dict[str, Node]) -> list[Edge]:
    order = {name: position for position, name in enumerate(node.parameters)}
    wiring = sorted(inputs, key=lambda each: (order.get(each.parameter or "", len(order)), each.parameter))
    if node.kind == "check":  # its first edge is to the node that it checks
        wiring.sort(key=lambda each: each is not inputs[0])
    for dimension, source in sources.items():
        if source.dimensions and dimension not in source.dimensions:
            raise UsageError(
                f"{node.place}: {node.name} calls its dimension `{dimension}`, but {source.name} "
                f"has {join_truncated(list(source.dimensions))}",
                "Use the same name in both.",
            )
        if source.dimensions and dimension in node.keeps:
            raise UsageError(
                f"{node.place}: {node.name} has keep=True, but {source.name} is itself partitioned",
                "Put keep=True where the keys are taken from the sensor or asset that lists them.",
            )
        reads = [each for each in wiring if each.upstream is source]
        if all(each.collected or each.keys for each in reads):
            taken = {each.parameter for each in (*wiring, *node.params, node.previous) if each}
            names = [
                name for name in (source.function, source.name) if name not in {*taken, *node.dimensions}
            ]
            parameter = next((name for name in names if name in node.parameters), None)
            if parameter or not any(each.keys for each in reads):  # a window need not include its own key
                wiring.append(_Read(parameter, source))
    edges = []
    for parameter, upstream, collected, keys in wiring:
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
        if keys:
            mode = _keyed_mode(node, upstream, keys, collected)
            edges.append(Edge(upstream.id, mode, parameter, wanted, keys=keys))
        elif parameter is None and not upstream.dimensions.keys() <= node.dimensions.keys():
            edges.append(Edge(upstream.id, Mode.KEYS, None))
        elif given and not collected and not upstream.dimensions:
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
    if upstream.outputs and OUTPUT not in node.dimensions:
        raise UsageError(
            f"{node.place}: {node.name} reads {upstream.name}, which has several outputs",
            f'Name one, as in pick({upstream.function}, "{upstream.outputs[0]}").',
        )
    raise UsageError(
        f"{node.place}: {node.name} reads {upstream.name}, which has a result per "
        f"{' and '.join(upstream.dimensions)}",
        f"Use collect({upstream.function}) for all of them, partitions_from({upstream.function}) to run once "
        "per key, or window() or pick() for some of them.",
    )


def _keyed_mode(node: Node, upstream: Node, keys: Window | Pick, collected: bool) -> Mode:
    """Check that a `window` or a `pick` fits the dimensions of both nodes."""
    marker, theirs = type(keys).__name__.lower(), list(upstream.dimensions)
    if not theirs:
        raise UsageError(
            f"{node.place}: {node.name} reads {marker}({upstream.name}), which has no partitions",
            f"Read {upstream.function} as it is.",
        )
    if isinstance(keys, Window):
        _check_over(node, marker, keys.over)
        return Mode.WINDOW
    for name in keys.key.keys() - theirs:
        raise UsageError(
            f"{node.place}: {node.name} picks by `{name}`, which is not a dimension of {upstream.name}",
            f"Its dimensions are: {join_truncated(theirs)}.",
        )
    if collected and len(keys.key) < len(theirs):
        return Mode.COLLECT
    for name in theirs:
        if name not in keys.key and name not in node.dimensions:
            raise UsageError(
                f"{node.place}: {node.name} picks no `{name}` of {upstream.name}",
                f"Add {name}= to pick(), give {node.name} that dimension, or write collect(pick(...)).",
            )
    return Mode.PICK


def edge_to_itself(node: Node, previous: Previous) -> Edge:
    """Return the edge of a `previous` input. It is not among the graph's edges, which have no cycle."""
    _check_over(node, "previous", previous.over)
    return Edge(node.id, Mode.PREVIOUS, previous.parameter, node.parameters.get(previous.parameter, _ANY))


def _check_over(node: Node, marker: str, over: str | None) -> None:
    if not node.dimensions:
        raise UsageError(
            f"{node.place}: {node.name} has a {marker}() input, but no partitions",
            "Add partitions=, or use collect() or pick() to read a partitioned node.",
        )
    if over is not None and over not in list(node.dimensions):
        raise UsageError(
            f"{node.place}: {marker}() runs over `{over}`, which is not a dimension of {node.name}",
            f"Its dimensions are: {join_truncated(list(node.dimensions))}.",
        )


def _check_parameters(node: Node, edges: list[Edge]) -> None:
    passed = [each.parameter for each in (*node.inputs, *node.params, node.previous) if each]
    passed += [name for name in node.dimensions if not (node.outputs and name == OUTPUT)]
    for name in passed:
        if name in node.dimensions and passed.count(name) > 1:
            raise UsageError(
                f"{node.place}: `{name}` is both an input and a dimension of {node.name}", "Rename one."
            )
        optional = node.kind == "check" and name in node.dimensions
        if name not in node.parameters and not node.takes_any_keyword and not optional:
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
    if node.batch is not None and not node.outputs:
        if not node.dimensions:
            raise UsageError(f"{node.place}: {node.name} has batch= but no partitions=", "Remove batch=.")
        for name in node.dimensions:
            if node.parameters.get(name, _ANY).form == "scalar":
                raise UsageError(
                    f"{node.place}: with batch=, `{name}` receives a list of keys, but is "
                    "annotated as one key",
                    "Annotate it as a list.",
                )
