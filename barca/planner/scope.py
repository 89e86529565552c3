"""The nodes that a command covers: its targets, their upstream nodes, and the user's overrides of the cache.

A schedule's *tick* updates the scheduled node as `get` or `run` would, and every `Always` node downstream
of it. The walk downstream passes through a `Manual` node, and stops at a node with its own schedule. A task
that is not the scheduled node or upstream of it is *conditional*: it runs only if its code or inputs differ
from those of its last success.
"""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct, structs

from barca.errors import UsageError, join_truncated
from barca.planner.graph import Graph
from barca.planner.nodes import Edge, Mode, Node
from barca.planner.patterns import is_pattern, select_nodes
from barca.planner.selection import Selection


class RunFlags(Struct, frozen=True, kw_only=True):
    """The flags of `get` and `run` that reach the planner just as the user gave them.

    A field added here is accepted by the Python API, `POST /runs` and `--server`. The server's queue
    stores these by name, so a new one needs a default.
    """

    command: str  # "get", "run", "status" or "accept"
    targets: list[str] = []
    refresh: list[str] = []
    cascade: bool = True
    refresh_all: bool = False
    dry_run: bool = False
    prune: bool = False  # a sink may lose most or all of its keys
    take_over: bool = False  # the sinks of other environments become this one's
    params: dict[str, Any] = {}  # `--set`: overrides of parameters, by dotted name
    reuse: str | None = None  # the environment whose results to take, in place of the setting's


class Request(RunFlags, frozen=True, kw_only=True):
    """What the planner is asked to plan: the user's flags, and the values parsed or derived from them."""

    selection: Selection = {}
    keys: list[Selection] = []  # if there are any, a key of `selection` must also be in one of them
    batch: dict[str, str] = {}  # by node name, or under "" for every node that batches
    tick: str | None = None  # a scheduled node, which then decides the command, the target and the batch
    retry_of: str | None = None  # a run whose finished tasks and refreshes count as done, as do later ones
    loads: bool = False  # the caller reads every key of the outputs, however many

    @property
    def executes(self) -> bool:
        return self.command in ("get", "run") and not self.dry_run


def parse_batches(arguments: Iterable[str]) -> dict[str, str]:
    """Parse `--batch` arguments, each of which is `SIZE` or `NODE=SIZE`."""
    return {name: size for name, _, size in (each.rpartition("=") for each in arguments)}


class Scope:
    """The nodes of one request in dependency `order`, and which are pinned, forced to run or skipped.

    A *pinned* node, such as a `Manual` one, is served its last result whatever has changed.
    """

    def __init__(
        self,
        graph: Graph,
        request: Request,
        has_result: Callable[[str], bool],
        pins: bool = True,
        reuses: bool = False,
    ) -> None:
        self.tick = graph.find(request.tick) if request.tick else None
        if self.tick:
            request = _as_tick(request, self.tick)
        self.graph, self.request = graph, request
        self.targets = select_nodes(graph, request.targets, request.command)
        for name, target in self.targets.items():
            _check_kind(request.command, name, target)
        # A report lists its targets by name if there could have been several.
        self.lists_targets = len(request.targets) > 1 or any(is_pattern(graph, t) for t in request.targets)
        nodes = graph.nodes
        roots = updated_by(graph, self.tick) if self.tick else [node.id for node in self.targets.values()]
        roots = roots or [n for n in graph.own if nodes[n].kind != "task" or request.command == "status"]
        self.roots, self._named = roots, self._ids(request.refresh, "refresh")
        manual = {node.id for node in nodes.values() if pins and self._may_pin(node, roots)}
        self.pinned = manual if self.tick else set(filter(has_result, manual))
        stops = [] if request.command == "status" else list(filter(self.is_pinned_unpartitioned, self.pinned))
        self.order = graph.with_upstream(roots, stops)
        for node_id in filter(graph.unresolved.get, self.order) if graph.unresolved else ():
            raise graph.unresolved[node_id]
        self.overridden = self._overridden() if graph.overrides else set()  # by `--set`, or downstream of it
        self.uncomputed: list[str] = []  # Manual nodes that may not run, and so must be reused
        if self.targets and request.command in ("get", "run"):
            unpinned = manual - self.pinned
            self.uncomputed = [n for n in self.order if n in unpinned and not nodes[n].dimensions]
        for node_id in self.uncomputed:
            if not (reuses and nodes[node_id].is_cached):
                raise never_computed(nodes[node_id])
        self.forced: dict[str, tuple[str, str]] = {}  # node -> reason, and the node it cascaded from
        self.not_cascaded: dict[str, str] = {}  # served from cache despite this refreshed upstream node
        self._apply_refresh()
        self.narrowed = {
            n for n in self.order if not nodes[n].dimensions.keys().isdisjoint(request.selection)
        }
        self.skipped = self._skipped_by_selection()
        if self.skipped and self.targets:  # those that a pattern matched
            self.targets = {name: node for name, node in self.targets.items() if node.id not in self.skipped}
            roots[:] = [node for node in roots if node not in self.skipped]
        producers = [n for n in self.order if n not in self.skipped and nodes[n].kind != "check"]
        consumed = {edge.upstream for n in producers for edge in graph.edges[n]}
        self.outputs = roots if self.targets else [n for n in producers if n not in consumed]
        self.conditional_tasks: set[str] = set()  # the conditional tasks
        if self.tick:
            self.outputs = [*(n for n in roots[1:] if n not in consumed), self.tick.id]
            tasks = {n for n in self.order if nodes[n].kind == "task"}
            self.conditional_tasks = tasks - self.pinned - set(graph.with_upstream([self.tick.id], stops))
        elif request.command == "accept":
            self.conditional_tasks = {n for n in self.order if nodes[n].kind == "task"} - self.pinned
        self.retried_tasks: set[str] = set()  # conditional, but only on a success since the retried run began
        if request.retry_of:
            tasks = {n for n in self.order if nodes[n].kind == "task"}
            self.retried_tasks = tasks - self.pinned - self.conditional_tasks
            self.conditional_tasks |= self.retried_tasks
        self.batch = self._batch_overrides()

    def is_pinned_unpartitioned(self, node_id: str) -> bool:
        """Return whether the node is pinned and unpartitioned, so that its inputs are not planned at all."""
        return node_id in self.pinned and not self.graph.nodes[node_id].dimensions

    def _ids(self, texts: Iterable[str], command: str) -> set[str]:
        return {node.id for node in select_nodes(self.graph, texts, command).values()}

    def _may_pin(self, node: Node, roots: list[str]) -> bool:
        if self.tick and _has_another_schedule(node, self.tick):
            return True
        if self.request.command == "accept" and node.kind == "task":
            return node.freshness != "always"
        if node.freshness != "manual" or node.kind == "sensor" or node.id in self._named:
            return False
        return node.id not in roots if node.kind == "task" else not self.request.refresh_all

    def _overridden(self) -> set[str]:
        """Return the nodes whose results depend on `--set`. Only `--refresh` lets one become a pin."""
        graph, found = self.graph, set[str]()
        for node in map(graph.nodes.__getitem__, self.order):
            reads_one = any(
                f"{name}.".startswith(f"{each.name}.") for each in node.params for name in graph.overrides
            )
            if self.is_pinned_unpartitioned(node.id) or not (
                reads_one or found.intersection(graph.inputs(node.id))
            ):
                continue
            if node.kind == "asset" and node.is_irreplaceable and node.id not in self._named:
                what = "has keep=True" if node.keeps else "is Manual"
                raise UsageError(
                    f"'{node.name}' {what}, so its result with --set could be served to later runs too",
                    f"If that is what you want, add --refresh {node.name}.",
                )
            found.add(node.id)
        return found

    def _apply_refresh(self) -> None:
        nodes, request = self.graph.nodes, self.request
        assets = [n for n in self.order if nodes[n].is_cached]
        if not request.cascade and not request.refresh:
            raise UsageError(
                "--no-cascade has no meaning without --refresh", "Add --refresh NAME, or remove it."
            )
        for text in request.refresh:
            if (matched := self._ids([text], "refresh")).isdisjoint(assets):
                name = text if is_pattern(self.graph, text) else nodes[min(matched)].name
                raise UsageError(
                    f"--refresh names '{name}', which is not an asset of this run",
                    f"Name any of: {join_truncated([nodes[n].name for n in assets])}.",
                )
        for node in assets if self._named or request.refresh_all else ():
            if request.refresh_all or node in self._named:
                self.forced[node] = ("refresh_all" if request.refresh_all else "refresh", node)
                continue
            upstream = [
                edge.upstream
                for edge in self.graph.edges[node]
                if not nodes[edge.upstream].cutoff or not request.cascade
            ]
            origins = [self.forced[n][1] if n in self.forced else self.not_cascaded.get(n) for n in upstream]
            origin = next(filter(None, origins), None)
            if origin and node not in self.pinned:
                if request.cascade:
                    self.forced[node] = ("refresh_cascade", origin)
                elif nodes[node].kind != "check":  # a new result is always checked
                    self.not_cascaded[node] = origin

    def _skipped_by_selection(self) -> set[str]:
        """Return the nodes that `--partition` skips: fan-ins, which need every key, and their downstream."""
        nodes, skipped = self.graph.nodes, set[str]()
        dimensions = sorted({dimension for n in self.order for dimension in nodes[n].dimensions})
        for name in self.request.selection:
            if name not in dimensions:
                raise UsageError(
                    f"unknown partition dimension `{name}` in --partition",
                    f"The dimensions of this run are: {join_truncated(dimensions)}.",
                )
        for node in self.order if self.narrowed else ():
            edges = [] if self.is_pinned_unpartitioned(node) else self.graph.edges[node]
            if any(e.upstream in skipped or self._gathers_selected(nodes[node], e) for e in edges):
                skipped.add(node)
        for check in map(nodes.__getitem__, sorted(skipped)):
            if check.kind == "check" and check.blocking and self.graph.checked(check.id).id not in skipped:
                raise UsageError(
                    f"the check '{check.name}' depends on every key, so it cannot run with --partition",
                    "Run without --partition, or give the check blocking=False.",
                )
        # A name or a pattern is refused only if nothing of it is left.
        request = self.request
        given = [(each, "refresh") for each in request.refresh] + [
            (t, request.command) for t in request.targets
        ]
        chosen = (self._ids([text], command).intersection(self.order) for text, command in given if skipped)
        if wanted := sorted(node for each in chosen if each <= skipped for node in each):
            raise UsageError(
                f"'{nodes[wanted[0]].name}' depends on every key, so it cannot be computed from some of them",
                "Run it without --partition, or name the partitioned node as the target.",
            )
        return skipped

    def _gathers_selected(self, node: Node, edge: Edge) -> bool:
        """Return whether an input takes every key of a dimension that `--partition` narrows."""
        if edge.mode is not Mode.WINDOW:
            return edge.mode is Mode.COLLECT and edge.upstream in self.narrowed
        gathered = self.graph.nodes[edge.upstream].dimensions.keys() - node.dimensions.keys()
        return not gathered.isdisjoint(self.request.selection)

    def _batch_overrides(self) -> dict[str, int | str]:
        overrides: dict[str, int | str] = {}
        for name, text in sorted(self.request.batch.items()):
            if text not in ("none", "all") and not (text.isdecimal() and int(text) > 0):
                raise UsageError(
                    f"--batch {text!r} is not a size", "Use none, all or a whole number, or NODE=SIZE."
                )
            nodes = [self.graph.find(name)] if name else list(self.graph.nodes.values())
            if name and (nodes[0].batch is None or nodes[0].outputs):
                raise UsageError(
                    f"--batch names '{name}', which takes one key at a time", "Give it batch= first."
                )
            size = 1 if text == "none" else text if text == "all" else int(text)
            overrides |= {node.id: size for node in nodes if node.batch is not None}
        return overrides


def never_computed(node: Node) -> UsageError:
    how = f"get {node.name} --refresh {node.name}" if node.kind == "asset" else f"run {node.name}"
    return UsageError(
        f"'{node.name}' is Manual and has never been computed", f"Compute it with `barca {how}`."
    )


def _as_tick(request: Request, node: Node) -> Request:
    batch = {"": str(node.schedule.batch)} if node.schedule and node.schedule.batch else {}
    command = "run" if node.kind == "task" else "get"
    return structs.replace(request, command=command, targets=[node.id], batch=batch)


def _check_kind(command: str, name: str, node: Node) -> None:
    if command == "get" and node.kind == "task":
        raise UsageError(f"'{name}' is a task, which is never cached", f"Use `barca run {name}`.")
    if command == "run" and node.kind != "task":
        raise UsageError(f"'{name}' is not a task", f"Use `barca get {name}`.")


def updated_by(graph: Graph, scheduled: Node) -> list[str]:
    """Return the ids of the scheduled node and of the `Always` nodes downstream of it."""
    reached = {scheduled.id: scheduled}
    for node in graph.nodes.values():
        if node.kind == "check":  # it joins whichever run has its node
            continue
        if not node.schedule and any(edge.upstream in reached for edge in graph.edges[node.id]):
            reached[node.id] = node
    return [node.id for node in reached.values() if node is scheduled or node.freshness == "always"]


def _has_another_schedule(node: Node, scheduled: Node) -> bool:
    """Return whether the node is a task that only its own schedule may run."""
    return node.kind == "task" and node.schedule is not None and node is not scheduled
