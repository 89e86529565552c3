"""Finding the project, nodes and files that the arguments of an API call name.

A function arrives as its file and its name. It belongs to the project around that file, wherever the
caller's directory is.
"""

import os
from collections import Counter
from typing import Any

from barca.errors import UsageError
from barca.planner.declarations.discovery import is_path_argument
from barca.settings.config import find_root


class Targets:
    def __init__(self, cwd: str, targets: Any, files: list[Any], refresh: Any, notebook: Any) -> None:
        """`notebook` has the file of a notebook's cells, and the names of those given as functions."""
        for file in files:
            if not isinstance(file, str):
                raise UsageError(
                    "only files and folders may follow the target", "Give several targets as a list: [a, b]."
                )
        if isinstance(targets, str) and is_path_argument(targets, cwd):
            targets, files = None, [targets, *files]
        wanted = _each(targets, "target")
        if targets == []:
            raise UsageError("the list of targets is empty", "Name at least one, or leave the list out.")
        paths = [notebook["path"]] if notebook else []
        if notebook:
            label = os.path.relpath(paths[0], find_root(cwd))
            cells: dict[object, tuple[str, str]] = {
                f"{label}:{n}": (paths[0], n) for n in notebook["functions"]
            }
            wanted = [cells.get(each, each) for each in wanted]
        paths = list(dict.fromkeys([*paths, *(_real(each[0]) for each in wanted if isinstance(each, tuple))]))
        self.cwd = _directory_for(paths[0], cwd) if paths else cwd
        self._root = find_root(self.cwd)
        self.files = files if self.cwd == cwd else [os.path.join(cwd, file) for file in files]
        self.defining_files = paths
        """The functions' own files, which discovery may pass over, as it does a test's."""
        if paths and not files and (notebook or _is_project(self._root)):
            self.defining_files = [self._root, *paths]
        labels = {self._name(each): each[1] if isinstance(each, tuple) else each for each in wanted}
        uses = Counter(labels.values())
        self.labels = {name: label if uses[label] == 1 else name for name, label in labels.items()}
        """For each target as the planner names it, the name under which the caller gets its result."""
        self.given_as_functions = {self._name(each) for each in wanted if isinstance(each, tuple)}
        self.single = not isinstance(targets, list) and len(wanted) <= 1
        self.refresh = list(map(self._name, _each(refresh, "name in refresh=")))

    def _name(self, node: str | tuple[str, str]) -> str:
        return node if isinstance(node, str) else f"{os.path.relpath(_real(node[0]), self._root)}:{node[1]}"


def _each(given: Any, what: str) -> list[str | tuple[str, str]]:
    if isinstance(given, str):
        return [name.strip() for name in given.split(",")]
    found = [] if given is None else given if isinstance(given, list) else [given]
    for each in found:
        if not isinstance(each, str | tuple):
            raise UsageError(f"{each!r:.80} is not a {what}", "Give a function or a name, or a list of them.")
    return found


def _real(path: str) -> str:
    """Resolve links in the folder only. The file itself may be a link, which is how the project knows it."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _is_project(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "barca.toml"))


def _directory_for(path: str, cwd: str) -> str:
    """Return the directory to work from, for a function in the file `path` and a caller in `cwd`."""
    around, here = find_root(os.path.dirname(path)), find_root(cwd)
    if _is_project(around):
        return cwd if around == here else around
    return cwd if _is_project(here) or (path.startswith(cwd + os.sep) and cwd != os.sep) else around
