"""Read a project's graph, importing in a subprocess the files whose source does not show their nodes."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from barca.errors import UsageError
from barca.planner.analysis.modules import Modules
from barca.planner.analysis.source import Source
from barca.planner.graph import Graph
from barca.settings.config import Settings
from barca.system.files import StagedFile, write_bytes

if TYPE_CHECKING:
    from barca.planner.declarations.imported import Imported


def read_graph(
    settings: Settings,
    files: Sequence[str],
    read: dict[str, int | UsageError] | None = None,
    tolerant: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Graph:
    """Return the `Graph` for these arguments."""
    return Graph(settings, files, read, tolerant, overrides, _import_file)


def _import_file(modules: Modules, source: Source, key: str) -> "Imported":
    """Import a file in another process, store what it declared, and return that."""
    from barca.planner.declarations.imported import NEVER_CURRENT, EntryReader, entry_path
    from barca.planner.snapshot import snapshot_for_import
    from barca.runtime import probe
    from barca.store.ledger.ledger import keep_out_of_git

    snapshot, name = snapshot_for_import(modules, source), modules.of_file(source).name
    try:
        reply = probe.ask(snapshot, dict(modules.environ), "declared", snapshot, name, key)
    except probe.Unanswered as error:
        found = re.findall(rf'File "{re.escape(source.path)}", line (\d+), in <module>', str(error))
        raise UsageError(
            f"{source.label}:{found[-1] if found else 1}: cannot import the file to find its nodes: {error}",
            "Fix the error. A file is imported when its source does not show its nodes or their arguments.",
        ) from None
    if isinstance(reply, tuple):
        raise UsageError(*reply)
    imported: Imported = EntryReader(io.BytesIO(reply)).load()
    if NEVER_CURRENT in imported.reads:
        return imported
    path = entry_path(modules, source)
    with suppress(OSError):  # a project that cannot be written to is imported by each command
        os.makedirs(os.path.dirname(path), exist_ok=True)
        keep_out_of_git(modules.root)
        with StagedFile(path) as staged:
            write_bytes(staged.path, reply)
            staged.commit()
    return imported
