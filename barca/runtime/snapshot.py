"""Packing the source that was hashed, so that workers run those very bytes."""

from barca.planner.graph import Graph
from barca.runtime.messages import Snapshot, SourceFile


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
        modules={name: (module.path, module.folder) for name, module in modules.by_name.items()},
        files={
            source.path: SourceFile(
                source.data,
                source.code,
                [(statement.line, statement.binds) for statement in source.statements],
                source.path in graph.files and bool(graph.files[source.path].nodes),
            )
            for source in sources
        },
    )
