"""Importing the project from its snapshot, so that an edit during a run changes nothing.

First-party code outside the snapshot (reached through `importlib`, or a path added at import) is
compiled from its source, never from a `.pyc` that may be a second out of date, and is reported.
"""

import importlib
import io
import linecache
import marshal
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, ModuleType

import barca
from barca import branches
from barca.planner.analysis.packages import count_as_installed, installed, is_installed_path
from barca.planner.analysis.source import source_text
from barca.planner.snapshot import Snapshot
from barca.tracking.finder import Finder

_BARCA = os.path.dirname(barca.__file__) + os.sep
_VENDORED_BY_RAY = os.path.join("ray", "thirdparty_files")
_RUN_THE_WORKER = {"barca", "ray", "msgspec"}


def is_users(path: str) -> bool:
    """Return whether a source file is the user's, and not Python's, a package's or Barca's."""
    return path[:1] == "/" and not (is_installed_path(path) or path.startswith(_BARCA))


class _LastFinder:
    """Comes last in `sys.meta_path`, so that it hears of each module that cannot be found."""

    def __init__(self, not_found: Callable[[str, list[str]], None]) -> None:
        self._not_found = not_found

    def find_spec(self, name: str, path: Sequence[str] | None = None, *_: object) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame and str(frame.f_globals.get("__name__")).startswith(
            ("importlib", "_frozen_imp", __name__)
        ):
            frame = frame.f_back
        if frame and is_users(frame.f_code.co_filename):
            stems = [os.path.join(folder, name.rpartition(".")[2]) for folder in path or sys.path]
            self._not_found(name, [stem + suffix for stem in stems for suffix in ("", ".py")])


def watch(imported: Callable[[str, str], None], not_found: Callable[[str, list[str]], None]) -> None:
    """Report dynamic imports that involve project code, and where a missing module was looked for."""
    import_module = importlib.import_module

    def watched_import_module(name: str, package: str | None = None) -> ModuleType:
        module = import_module(name, package)
        caller, path = sys._getframe(1).f_code.co_filename, getattr(module, "__file__", None) or ""
        if is_users(caller) or (is_users(path) and not caller.startswith(_BARCA)):
            imported(getattr(module, "__name__", name), path)
        return module

    importlib.import_module = watched_import_module
    sys.meta_path.append(_LastFinder(not_found))


def install(snapshot: Snapshot, on_load: Callable[[str, bytes], None]) -> None:
    """Import project modules from the snapshot. `on_load` gets each first-party file's path and bytes."""
    branches.in_barcas_process = True
    get_installed_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = os.path.abspath(loader.path)
        file = snapshot.files.get(path)
        if file is None and not is_users(path):
            return get_installed_code(loader, name)
        data = file.data if file else loader.get_data(path)
        on_load(path, data)
        # With no modification time, linecache never goes back to the disk for it.
        linecache.cache[path] = (len(data), None, io.StringIO(source_text(data)).readlines(), path)
        code: CodeType = marshal.loads(file.code) if file else compile(data, path, "exec", dont_inherit=True)
        return code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(0, Finder(snapshot.modules))
    # The finder serves whatever the project imports by name, so its folders can come last, where
    # a pipeline called `calendar.py` does not stand in for the standard library's.
    vendored = [entry for entry in sys.path if entry.endswith(_VENDORED_BY_RAY)]
    sys.path[:] = [
        *snapshot.python_path,
        *(e for e in sys.path if e not in (*vendored, "/")),  # the root is the engine's directory
        *snapshot.search_path,
        *vendored,
    ]
    targeted = installed(tuple(snapshot.python_path)).targeted if snapshot.python_path else ()
    count_as_installed(targeted)
    names = {*snapshot.modules, *(set(map(os.path.basename, targeted)) - _RUN_THE_WORKER)}
    if shadowed := names & sys.modules.keys():
        for name in [name for name in sys.modules if name.partition(".")[0] in shadowed]:
            del sys.modules[name]
