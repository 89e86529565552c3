"""Finding the project's `@on_failure` functions, and calling each in a process of its own.

They are no part of the graph, and nothing looks for them until a run has failed. They are found by
importing the files that use the decorator, so one that is defined under an `if` counts too.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from barca.errors import UsageError
from barca.planner.analysis.modules import Modules
from barca.planner.analysis.names import Names
from barca.planner.analysis.source import Source
from barca.planner.declarations.discovery import find_files
from barca.planner.snapshot import snapshot_for_import
from barca.runtime import probe
from barca.settings.config import Settings

_IMPORT_SECONDS = 60
_IN_A_HOOK = "BARCA_IN_FAILURE_HOOK"
"""Set for a hook, so that a failing `barca` command inside it does not call it again."""
_USE = re.compile(rb"(?m)^[^#\n]*?(?:\bon_failure[ \t]+as[ \t]+(\w+)|((?:\b\w+\.)*\bon_failure\b))")

Printed = Callable[[str, list[str]], None]
"""Gets a hook's id and the lines that it printed."""


def call_hooks(
    settings: Settings, files: Sequence[str], run: dict[str, Any], printed: Printed
) -> Iterator[str]:
    """Call the hooks of the whole project and of `files`, and yield a message for each that fails."""
    if _IN_A_HOOK in settings.environ:
        return
    modules = Modules(settings.root, settings.cwd, settings.environ, settings.ignored_packages)
    names, paths = Names(modules), find_files(settings, ())
    with suppress(UsageError):  # a file that is gone may be why the run failed
        paths |= find_files(settings, files) if files else {}
    for path in paths:
        try:
            if os.access(path, os.R_OK) and (source := _source_with_hooks(names, path)):
                yield from _call_hooks_of(modules, source, run, printed)
        except (UsageError, probe.Unanswered) as error:
            label = os.path.relpath(path, settings.root)
            yield f"the @on_failure functions of {label} were not called: {getattr(error, 'message', error)}"


def _source_with_hooks(names: Names, path: str) -> Source | None:
    """Parse a file if it uses Barca's `on_failure`, and not something else of that name."""
    data = names.modules.read(path)
    if b"on_failure" not in data or not (uses := {alias or name for alias, name in _USE.findall(data)}):
        return None
    source = names.modules.source(path)
    names.modules.loaded_with(names.modules.of_file(source))
    found = (names.barca_name(names.resolve(source, tuple(each.decode().split(".")))) for each in uses)
    return source if "on_failure" in found else None


def _call_hooks_of(modules: Modules, source: Source, run: dict[str, Any], printed: Printed) -> Iterator[str]:
    asked = snapshot_for_import(modules, source), {**modules.environ, _IN_A_HOOK: "1"}
    module = modules.of_file(source).name
    for position, (name, limit) in enumerate(probe.ask(*asked, "hooks", module, timeout=_IMPORT_SECONDS)):
        hook, output = f"{source.label}:{name}", list[str]()
        problem = None
        try:
            probe.ask(*asked, "call_hook", module, position, run, timeout=limit, output=output)
        except probe.Unanswered as error:
            problem = f"the @on_failure function {hook} failed: {error}"
        if output:
            printed(hook, output)
        if problem:
            yield problem
