"""A snapshot of the source that was hashed, so that workers run exactly those bytes."""

import ast

from msgspec import Struct

from barca.planner.analysis.source import Source
from barca.planner.graph import Graph
from barca.planner.nodes import Expression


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


def snapshot_of(graph: Graph) -> Snapshot:
    modules = graph.modules
    sources = [source for module in list(modules.by_name.values()) if (source := module.source)]
    siblings = filter(
        None, (modules.sibling_folder(source) for source in sources if source.path in graph.files)
    )
    return Snapshot(
        root=modules.root,
        python_path=modules.python_path,
        search_path=list(dict.fromkeys([modules.root, *siblings])),
        modules=module_places(graph),
        files={
            source.path: SourceFile(
                source.data,
                source.code,
                [(statement.line, statement.binds) for statement in source.statements],
                source.path in graph.files and bool(graph.files[source.path].nodes),
                _key_lines(graph, source),
            )
            for source in sources
        },
    )


def module_places(graph: Graph) -> dict[str, tuple[str | None, str | None]]:
    return {name: (module.path, module.folder) for name, module in graph.modules.by_name.items()}


def _key_lines(graph: Graph, source: Source) -> frozenset[int]:
    nodes = graph.files[source.path].nodes.values() if source.path in graph.files else ()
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
