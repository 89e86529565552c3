"""A snapshot of the source that was hashed, so that workers run exactly those bytes."""

import ast
from collections.abc import Iterable, Mapping

from msgspec import Struct

from barca.planner.analysis.modules import Modules
from barca.planner.analysis.source import Source
from barca.planner.declarations.decorators import Declarations
from barca.planner.graph import Graph
from barca.planner.nodes import Expression, Node


class SourceFile(Struct):
    data: bytes
    code: bytes
    statements: list[tuple[int, list[str]]]  # the first line of each, and the names it binds
    has_nodes: bool
    key_lines: frozenset[int]  # where a node's decorator computes its keys


class Snapshot(Struct):
    """The project as it was hashed."""

    root: str
    python_path: list[str]
    search_path: list[str]
    modules: dict[str, tuple[str | None, str | None]]  # name -> its file, and a package's folder
    files: dict[str, SourceFile]
    records_nodes: bool = False  # whether some are known only by importing their files


def snapshot_of(graph: Graph) -> Snapshot:
    return _snapshot(graph.modules, graph.files, any(each.is_imported for each in graph.files.values()))


def snapshot_for_import(modules: Modules, source: Source) -> Snapshot:
    """Return the snapshot from which a file is imported to find its nodes."""
    return _snapshot(modules, {source.path: None}, True)


def module_places(modules: Modules) -> dict[str, tuple[str | None, str | None]]:
    return {name: (module.path, module.folder) for name, module in modules.by_name.items()}


def _snapshot(modules: Modules, files: Mapping[str, Declarations | None], records_nodes: bool) -> Snapshot:
    sources = [source for module in list(modules.by_name.values()) if (source := module.source)]
    siblings = filter(None, (modules.sibling_folder(source) for source in sources if source.path in files))
    nodes = {path: declared.nodes.values() for path, declared in files.items() if declared}
    return Snapshot(
        root=modules.root,
        python_path=modules.python_path,
        search_path=list(dict.fromkeys([modules.root, *siblings])),
        modules=module_places(modules),
        files={
            source.path: SourceFile(
                source.data,
                source.code,
                [(statement.line, statement.binds) for statement in source.statements],
                bool(nodes.get(source.path)),
                _key_lines(nodes.get(source.path, ()), source),
            )
            for source in sources
        },
        records_nodes=records_nodes,
    )


def _key_lines(nodes: Iterable[Node], source: Source) -> frozenset[int]:
    computed = {n.function for n in nodes if any(isinstance(d, Expression) for d in n.dimensions.values())}
    return frozenset(
        line
        for statement in (source.statements if computed else ())
        if statement.label in computed
        for decorator in getattr(statement.tree, "decorator_list", ())
        for keyword in getattr(decorator, "keywords", ())
        if keyword.arg == "partitions" and not any(isinstance(n, ast.NamedExpr) for n in ast.walk(keyword))
        for line in range(keyword.lineno, (keyword.end_lineno or keyword.lineno) + 1)
    )
