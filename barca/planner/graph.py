"""The project's nodes and the edges between them, checked and in dependency order."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from barca.errors import NotFound, UsageError, join_truncated, suggest
from barca.planner.analysis.modules import Modules
from barca.planner.analysis.names import Names
from barca.planner.analysis.source import Source
from barca.planner.declarations.decorators import Declarations, NeedsImport, declarations_of
from barca.planner.declarations.discovery import blocking_checks, find_files, may_have_checks
from barca.planner.declarations.groups import Group, Member, link_group
from barca.planner.nodes import Edge, Node, NodeRef, Upstream
from barca.planner.params import Params, uses_params
from barca.planner.views import View, views_of, with_table_inputs
from barca.planner.wiring import Wiring, upstreams_of, wire
from barca.settings.config import Settings

if TYPE_CHECKING:
    from barca.planner.declarations.imported import Importer

_IMPORTS_BARCA = re.compile(rb"(?:from[ \t]+|import[ \t]+(?:[\w. ]+,[ \t]*)*)barca\b")
_MAY_DECORATE = re.compile(rb"@((?:\w+\.)*(?:asset|task|sensor|check))\b")
_LIST_HINT = "Run `barca list` to see the assets, tasks and sensors."


class _Linked(NamedTuple):
    """A project's nodes as they were last linked, before checks and parameters."""

    files: dict[str, Declarations]
    nodes: dict[str, Node]
    edges: dict[str, list[Edge]]
    wirings: dict[str, Wiring]


_linked: dict[str, _Linked] = {}


class NoNodes(UsageError):
    """The files declare no nodes."""


class LoadFault(Struct):
    """A file or nodes that a tolerant graph left out, and why. `nodes` is empty for an unreadable file."""

    file: str
    error: UsageError
    nodes: list[str] = []


class Graph:
    """The nodes declared in some files, or in the whole project, and all that is upstream of them.

    In `nodes`, each node comes before its checks, and those before its downstream nodes. `own` lists the
    nodes in the requested files. A `tolerant` graph, as a server needs, leaves out a broken file or node
    and everything downstream of it, instead of raising.
    """

    def __init__(
        self,
        settings: Settings,
        files: Sequence[str],
        read: dict[str, int | UsageError] | None = None,
        tolerant: bool = False,
        overrides: Mapping[str, Any] | None = None,
        importer: "Importer | None" = None,
    ) -> None:
        """If `read` is given, it receives each file's node count or error, and no such error is raised.

        `overrides` are the parameters given with `--set`. Without an `importer`, a file that has to be
        imported is an error, unless an earlier import still holds.
        """
        self.modules = Modules(settings.root, settings.cwd, settings.environ, settings.ignored_packages)
        self.files: dict[str, Declarations] = {}
        self.nodes: dict[str, Node] = {}
        self.edges: dict[str, list[Edge]] = {}
        self.wirings: dict[str, Wiring] = {}
        self.faults: list[LoadFault] = []
        self.overrides: dict[str, Any] = {}  # with their types
        self.withheld_sinks: set[str] = set()  # the nodes with a sink that the overrides leave out
        self.unresolved: dict[str, UsageError] = {}  # the nodes that lack a parameter, and cannot be planned
        self._tolerant, self._importer = tolerant, importer
        self._looked_for_a_file = False
        self._left_out: dict[str, UsageError] = {}
        self.checks: dict[str, list[str]] = {}  # by the node that they check
        self.groups: dict[str, Group] = {}  # each after the groups in it
        self.parents: dict[str, str] = {}  # the group that each member is in
        self._names = Names(self.modules)
        self._by_id: dict[str, Node] = {}
        self._by_name: dict[str, tuple[Node, ...]] = {}
        self._views: tuple[int, dict[str, View]] = 0, {}  # with the number of nodes that they were made for
        found = find_files(settings, files)
        for path, named in found.items():
            self._read_file(path, named, read)
        for path in self._calling_factories(found):
            self._read_file(path, True, read)
        own = list(self._by_id)
        if not own and not self.faults:
            raise NoNodes(
                f"no @asset, @task or @sensor found in {', '.join(files) or settings.root}",
                "Run barca inside a project, or name the file: `barca list pipeline.py`.",
            )
        self._link_all(own)
        if files:
            self._load_checks(settings)
        self._attach_checks()
        self._resolve_params(settings, overrides or {})
        self.has_sinks = any(node.sinks for node in self.nodes.values())
        if self.has_sinks:
            self._check_sinks(settings)
        if self.faults:
            self._leave_out_unguarded(settings.root)
            self._drop_what_is_left_out()
        self._link_groups()
        self.own = [node_id for node_id in own if node_id in self.nodes]

    def find(self, name: str) -> Node:
        """Return the node that a user means by an id, a name or a function name."""
        found = self._matching(name, lambda node: node.id in self.nodes)
        if len(found) > 1:
            raise UsageError(
                f"'{name}' could be {join_truncated([n.id for n in found])}", "Give the full id."
            )
        if not found:
            for node_id, error in self._left_out.items():
                if name.removeprefix("./") in (node_id, node_id.rpartition(":")[2]):
                    raise UsageError(f"'{name}' is not loaded: {error.message}", error.remediation)
            hint = suggest(name, [node.name for node in self.nodes.values()])
            if self.faults:
                hint += f" It may be in what could not be loaded: {self.faults[0].error.message}."
            raise NotFound(
                f"'{name}' not found. Available: {join_truncated(list(self.nodes))}",
                (hint + " " + _LIST_HINT).strip(),
            )
        return self.nodes[found[0].id]

    def has(self, name: str) -> bool:
        """Return whether any node has exactly this id, name or function name."""
        return name in self._by_name

    def with_upstream(self, targets: Iterable[str], stops: Iterable[str] = ()) -> list[str]:
        """Return the targets, their upstream nodes and all their checks, in dependency order.

        The walk does not continue upstream of `stops`.
        """
        reached, waiting, stops = set(), list(targets), set(stops)
        while waiting:
            node_id = waiting.pop()
            if node_id not in reached:
                reached.add(node_id)
                if node_id in self.checks:
                    waiting += self.checks[node_id]
                if node_id not in stops:
                    waiting += self.wirings[node_id].identity.inputs
        return list(filter(reached.__contains__, self.nodes))

    def inputs(self, node_id: str) -> list[str]:
        return list(dict.fromkeys(edge.upstream for edge in self.edges[node_id]))

    def checked(self, check_id: str) -> Node:
        """Return the node that a check checks."""
        return self.nodes[self.edges[check_id][0].upstream]

    def _read_file(self, path: str, named: bool, read: dict[str, int | UsageError] | None = None) -> None:
        try:
            if source := self._pipeline_source(path, named):
                declared = self._load(source)
                if read is not None:
                    read[path] = len(declared.nodes)
        except UsageError as error:
            if read is None:
                self._leave_out(os.path.relpath(path, self.modules.root), error, [])
            else:
                read[path] = error

    def _calling_factories(self, paths: Iterable[str]) -> Iterator[str]:
        """Yield the unread files that may import a factory from a file that was read, and not Barca."""
        having = [path for path, declared in self.files.items() if declared.has_factories]
        names = {self.modules.of_file(self.modules.source(path)).name for path in having}
        if words := "|".join(re.escape(word) for name in names for word in name.split(".")):
            imports = re.compile(rf"(?m)^[ \t]*(from|import)\b.*\b({words})\b".encode())
            for path in paths:
                is_unread = path not in self.files and os.access(path, os.R_OK)
                if is_unread and imports.search(self.modules.read(path)):
                    yield path

    def _link_all(self, own: list[str]) -> None:
        """Link the nodes. The result is kept for the next graph, unless it needed other files."""
        found, before = self.files.copy(), _linked.pop(self.modules.root, None)
        if self.faults or not (before and self._link_changed(before)):
            self.nodes, self.edges, self.wirings = {}, {}, {}
            for node_id in own:
                self._add_with_upstream(self._by_id[node_id])
        if not (self.faults or self._looked_for_a_file or len(self.files) > len(found)):
            kept = _Linked(found, self.nodes.copy(), self.edges.copy(), self.wirings.copy())
            _linked[self.modules.root] = kept

    def _link_changed(self, before: _Linked) -> bool:
        """Link only the nodes of changed files and all downstream of them, and take the rest from `before`.

        Return False if the graph's shape may have changed, and with it the order of the nodes.
        """
        if list(before.files) != list(self.files):
            return False
        changed: set[str] = set()
        for old, new in zip(before.files.values(), self.files.values(), strict=True):
            if old is not new:
                if _names_in(old) != _names_in(new):
                    return False
                changed.update(new.by_id)
        if changed and any(each.is_imported for each in self.files.values()):  # a query may name any node
            return False
        _, self.nodes, self.edges, self.wirings = before
        for node_id in self.nodes if changed else ():
            wiring = self.wirings[node_id]
            if node_id not in changed and changed.isdisjoint(wiring.identity.inputs):
                continue
            changed.add(node_id)
            node = self._by_id[node_id]
            if not all(isinstance(each, NodeRef) and each.path in self.files for each in upstreams_of(node)):
                return False
            try:
                del self.edges[node_id]
                self._link(node)
            except UsageError:
                return False
            if self.wirings[node_id].identity.inputs != wiring.identity.inputs:
                return False
            self._add(node_id)
        return True

    def _leave_out(self, file: str, error: UsageError, node_ids: Iterable[str]) -> None:
        """Raise the error or, in a tolerant graph, note it and exclude these nodes."""
        if not self._tolerant:
            raise error
        fault = next((each for each in self.faults if each.error.message == error.message), None)
        if fault is None:
            self.faults.append(fault := LoadFault(file, error))
        for node_id in node_ids:
            if node_id not in self._left_out:
                self._left_out[node_id] = error
                fault.nodes.append(node_id)

    def _resolve_params(self, settings: Settings, overrides: Mapping[str, Any]) -> None:
        """Give the nodes their parameters' values. A missing one is an error only once its node is needed."""
        users = [
            n for n in self.nodes.values() if n.params or (n.sinks and (overrides or uses_params(n.sinks)))
        ]
        if not (users or overrides):
            return
        declared = self.nodes.copy()

        def upstream(node: Node) -> list[Node]:
            return [declared[each] for each in self.with_upstream([node.id])]

        params = Params(settings, overrides, self.modules.read)
        for node in users:
            try:
                resolved = self.nodes[node.id] = params.resolve(node, partial(upstream, node))
            except UsageError as error:
                self.unresolved[node.id] = error
                if self._tolerant:
                    self._leave_out(node.file, error, [node.id])
                continue
            self.wirings[node.id] = self.wirings[node.id].resolved(resolved)
            if len(resolved.sinks) < len(node.sinks):
                self.withheld_sinks.add(node.id)
        params.check_overrides(next(iter(self.unresolved.values()), None))
        self.overrides = params.applied

    def _check_sinks(self, settings: Settings) -> None:
        from barca.planner.declarations.sinks import sink_faults

        for node, error in sink_faults(self.nodes.values(), settings.root, settings.environ):
            self._leave_out(node.file, error, [node.id])

    def _drop_what_is_left_out(self) -> None:
        """Drop the excluded nodes, all downstream of them, and each node that loses a blocking check."""
        size = -1
        while size != (size := len(self.nodes)):
            for node in list(self.nodes.values()):
                guards = node.kind == "check" and node.blocking
                for error in filter(None, map(self._left_out.get, [node.id, *self.inputs(node.id)])):
                    self._leave_out(node.file, error, [node.id, *self.inputs(node.id)[:1] * guards])
                    self.nodes.pop(node.id, None)
        self.checks = {
            n: list(filter(self.nodes.get, ids)) for n, ids in self.checks.items() if n in self.nodes
        }

    def _load_checks(self, settings: Settings) -> None:
        """Load the checks of the whole project, since they apply whichever files were requested."""
        found = find_files(settings, ())
        for path in found:
            is_unread = path not in self.files and os.access(path, os.R_OK)
            if is_unread and may_have_checks(self.modules.read(path)):
                self._read_file(path, False)
        if any(
            each.has_factories and may_have_checks(self.modules.read(p)) for p, each in self.files.items()
        ):
            for path in self._calling_factories(found):
                self._read_file(path, True)

    def _attach_checks(self) -> None:
        """Add the checks of the nodes in the graph. Their inputs may add nodes, which may have checks too."""
        attached, size = set[str](), -1
        while size != (size := len(self.nodes)):
            for check in [n for n in self._by_id.values() if n.kind == "check" and n.id not in attached]:
                try:
                    checked = self._resolve(check, check.inputs[0].upstream).id
                except UsageError as error:
                    self._leave_out(check.file, error, [check.id])
                    continue
                if checked in self.nodes:
                    attached.add(check.id)
                    self._add_with_upstream(check)
                    if check.id in self.nodes:
                        self.checks.setdefault(checked, []).append(check.id)
        if self.checks:
            others = [node.id for node in self.nodes.values() if node.kind != "check"]
            self.nodes = {n: self.nodes[n] for node in others for n in (node, *self.checks.get(node, ()))}
            if any(len(self.edges[check]) > 1 for checks in self.checks.values() for check in checks):
                self._order_checks()

    def _order_checks(self) -> None:
        """Put each check after all of its inputs, and each blocking one before the readers of its node."""
        from graphlib import CycleError, TopologicalSorter

        blocking = {n: [c for c in checks if self.nodes[c].blocking] for n, checks in self.checks.items()}
        awaited = {n: self.inputs(n) for n in self.nodes}
        for node in self.nodes.values():
            if node.kind != "check":  # a check reads a result without waiting for the other checks
                awaited[node.id] += [check for each in awaited[node.id] for check in blocking.get(each, ())]
        while True:
            try:
                (sorter := TopologicalSorter(awaited)).prepare()
                break
            except CycleError as cycle:
                check = next(self.nodes[n] for n in cycle.args[1] if self.nodes[n].kind == "check")
                error = UsageError(
                    f"{check.place}: dependency cycle: the check {check.name} blocks its own input: "
                    + " -> ".join(cycle.args[1]),
                    "Check the node that is furthest downstream, or give the check blocking=False.",
                )
                self._leave_out(check.file, error, [check.id])
                awaited[check.id] = []
        rank, order = {n: position for position, n in enumerate(self.nodes)}, []
        ready: list[tuple[int, str]] = []
        while sorter.is_active():  # otherwise the order stays as it is
            for node_id in sorter.get_ready():
                heappush(ready, (rank[node_id], node_id))
            order.append(heappop(ready)[1])
            sorter.done(order[-1])
        self.nodes = {n: self.nodes[n] for n in order}

    def _link_groups(self) -> None:
        def id_of(member: Member) -> str:
            found = member if isinstance(member, str) else self._declared(member).id
            if found in self._left_out:
                raise self._left_out[found]
            return found

        for declared in [group for file in self.files.values() for group in file.groups.values()]:
            try:
                self.groups[declared.id] = link_group(declared, id_of, self.parents)
            except UsageError as error:
                self._leave_out(declared.file, error, [declared.id])

    def _leave_out_unguarded(self, root: str) -> None:
        """Exclude each node whose blocking check could not be loaded, so that it does not run unchecked."""
        loaded = {(node.file, node.function) for node in self.nodes.values()}
        for fault in self.faults[:]:
            path = os.path.normpath(os.path.join(root, fault.file))
            for function, names in blocking_checks(
                self.modules.read(path) if os.access(path, os.R_OK) else b""
            ):
                if (fault.file, function) not in loaded:
                    guarded = [node.id for name in names for node in self._by_name.get(name, ())]
                    self._leave_out(fault.file, fault.error, guarded)

    def _pipeline_source(self, path: str, named: bool) -> Source | None:
        """Parse a file if it may declare nodes, or else return None."""
        data = self.modules.read(path)
        if named or _IMPORTS_BARCA.search(data):
            return self.modules.source(path)
        if b"\0" in data and b"barca" in data.replace(b"\0", b""):
            raise UsageError(f"{path} is saved as UTF-16, which Python cannot import", "Save it as UTF-8.")
        refs = {tuple(name.decode().split(".")) for name in _MAY_DECORATE.findall(data)}
        try:  # the decorator may be Barca's, imported from a module of the project, or another library's
            resolutions = [self._names.resolve(self._module_source(path), ref) for ref in refs]
        except UsageError:
            if b"barca" in data:  # its import line may be what is broken
                raise
            return None
        return self.modules.source(path) if any(map(self._names.barca_name, resolutions)) else None

    def _module_source(self, path: str) -> Source:
        source = self.modules.source(path)
        self.modules.of_file(source)  # which finds the packages that its relative imports start from
        return source

    def _load(self, source: Source) -> Declarations:
        if source.path not in self.files:
            declared = declarations_of(self._names, source)
            if isinstance(declared, NeedsImport):
                from barca.planner.declarations.imported import imported_declarations

                declared = imported_declarations(self._names, source, declared, self._importer)
            self.files[source.path] = declared
            for function, error in declared.faults.items():
                self._leave_out(source.label, error, [f"{source.label}:{function}"])
            self._index(declared)
        return self.files[source.path]

    def _index(self, declared: Declarations) -> None:
        """Make a file's nodes known by their ids and names."""
        if len(declared.by_id) == len(declared.nodes) and self._by_id.keys().isdisjoint(declared.by_id):
            self._by_id |= declared.by_id
        else:
            for node in declared.nodes.values():
                if (other := self._by_id.setdefault(node.id, node)) is not node:
                    taken = f"{node.place}: the name '{node.id}' is taken by {other.place}"
                    self._leave_out(node.file, UsageError(taken, "Rename one."), [node.id])
        by_name = self._by_name
        shared = {
            name: by_name[name] + declared.by_name[name] for name in by_name.keys() & declared.by_name.keys()
        }
        by_name |= declared.by_name
        by_name |= shared

    def _declared(self, ref: NodeRef) -> Node:
        file_read = self.files.get(ref.path) or self._load(self.modules.source(ref.path, ref.module))
        if ref.function in file_read.faults:
            raise file_read.faults[ref.function]
        if ref.function not in file_read.nodes:
            raise UsageError(
                f"{os.path.relpath(ref.path, self.modules.root)}: its source does not show '{ref.function}'",
                "Make the node with `asset` or its like, imported from Barca in the project's own code.",
            )
        return file_read.nodes[ref.function]

    def _resolve(self, downstream: Node, upstream: Upstream) -> Node:
        if isinstance(upstream, NodeRef):
            return self._declared(upstream)
        file, _, function = upstream.name.rpartition(":")
        self._looked_for_a_file |= file.endswith(".py")
        for folder in (self.modules.root, os.path.dirname(downstream.path)):
            if file.endswith(".py") and os.path.isfile(path := os.path.normpath(os.path.join(folder, file))):
                self._load(self.modules.source(path))
                found = [node for node in self._by_name.get(function, ()) if node.path == path]
                found = [node for node in found if node.function == function] or found
                break
        else:
            found = self._matching(upstream.name, lambda node: True)
        if len(found) != 1:
            what = (
                f"could be {join_truncated([node.id for node in found])}"
                if found
                else "is not an asset, task or sensor"
            )
            raise UsageError(
                f"{downstream.place}: {downstream.name} reads asset_ref({upstream.name!r}), which {what}",
                f'Write it as asset_ref("path/from/root.py:function"). {_LIST_HINT}',
            )
        return found[0]

    def _matching(self, name: str, allowed: Callable[[Node], bool]) -> list[Node]:
        found = list(
            filter(allowed, self._by_name.get(name) or self._by_name.get(name.removeprefix("./"), ()))
        )
        return [node for node in found if node.id == name] or found

    def _add_with_upstream(self, start: Node) -> None:
        path: dict[str, Iterator[Edge]] = {start.id: iter(())}
        try:
            path[start.id] = iter(self._link(start))
            self._descend(path)
        except UsageError as error:
            self._leave_out(self._by_id[next(reversed(path))].file, error, reversed(path))

    def _descend(self, path: dict[str, Iterator[Edge]]) -> None:
        """Add nodes depth first. It does not recurse, since a chain may be thousands of nodes long."""
        while path:
            node_id = next(reversed(path))
            edge = next((edge for edge in path[node_id] if edge.upstream not in self.nodes), None)
            if edge is None:
                self._add(node_id)
                path.popitem()
            elif edge.upstream in path:
                cycle = [*list(path)[list(path).index(edge.upstream) :], edge.upstream]
                raise UsageError(
                    f"{self._by_id[node_id].place}: dependency cycle: {' -> '.join(cycle)}",
                    "Remove one of those inputs.",
                )
            else:
                path[edge.upstream] = iter(())  # so that it is blamed if it cannot be linked
                path[edge.upstream] = iter(self._link(self._by_id[edge.upstream]))

    def _add(self, node_id: str) -> None:
        """Add a linked node, whose upstream nodes have been added."""
        wiring = self.wirings[node_id]
        wiring.inherit([self.wirings[each.upstream] for each in wiring.edges])
        self.nodes[node_id] = wiring.node

    def _with_tables(self, model: Node) -> Node:
        """Return a node of `sql_assets` with the tables that its query names turned into inputs."""
        if self._views[0] != len(self._by_id):
            self._views = len(self._by_id), {n.lower(): v for n, v in views_of(self._by_id.values()).items()}
        return with_table_inputs(model, self._views[1])

    def _link(self, node: Node) -> list[Edge]:
        if node.id in self._left_out:
            raise self._left_out[node.id]
        if node.id not in self.edges:
            node = self._with_tables(node) if node.defined_at else node
            upstreams = [self._resolve(node, upstream) for upstream in upstreams_of(node)]
            wiring = self.wirings[node.id] = wire(node, upstreams)
            self.edges[node.id] = wiring.edges
        return self.edges[node.id]


def _names_in(declared: Declarations) -> list[tuple[str, str]]:
    return [(function, node.id) for function, node in declared.nodes.items()]
