"""Saving a notebook's steps as a file, for the calls that are about them.

The file is under `.barca/`, where no other command looks for nodes. Its name is the notebook's, so its
nodes keep their ids and results when the kernel restarts. It lasts only for the call, since a variable in it
may be a secret.
"""

import ast
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import barca
from barca.api.notebook.cells import Cells
from barca.api.notebook.module import Module
from barca.api.unpickling import notebook_files
from barca.errors import UsageError
from barca.settings.config import find_root
from barca.system.file_locks import locked_file

_ABOUT_EVERY_NODE = ("status", "graph")


@contextmanager
def with_cells(
    shell: Any, function: str, arguments: dict[str, Any], keywords: Mapping[str, object]
) -> Iterator[tuple[dict[str, Any], Mapping[str, object]]]:
    """Yield a call's arguments and keywords, with the notebook's file in place of any cells that it needs."""
    cells, root = Cells(shell), find_root(os.getcwd())
    nodes, path = cells.nodes(), f"{root}/.barca/notebooks/{_file_name(cells)}"
    wanted = set(re.findall(r"\w+", arguments.get("query") or "")) & nodes.keys()

    functions: list[str] = []

    def located(given: Any) -> Any:
        if isinstance(given, list | tuple | set):
            return list(map(located, given))
        if isinstance(given, str):
            names = set(map(str.strip, given.split(",")))
            wanted.update(name for name, tree in nodes.items() if names & {name, _given_name(tree)})
        elif callable(given) and getattr(inspect.unwrap(given), "__globals__", None) is cells.variables:
            name = next((name for name in nodes if cells.variables[name] is given), given.__name__)
            if name not in nodes:
                raise UsageError(
                    f"`{name}` is not a node at the top level of a cell",
                    "Define it there with `def`, under @asset or its like, in a cell with no %% line.",
                )
            wanted.add(name)
            functions.append(name)
            return f"{os.path.relpath(path, root)}:{name}"
        return given

    targets, refresh = located(arguments.get("targets")), located(keywords.get("refresh"))
    if function in _ABOUT_EVERY_NODE and not (arguments["targets"] or arguments["files"]):
        wanted.update(nodes)
    if not wanted:
        yield arguments, keywords
        return
    if keywords.get("server"):
        raise UsageError(
            f"`{min(wanted)}` is defined in a cell, which a server cannot see", "Move it to a .py file."
        )
    module = Module(cells, root)
    for name, tree in nodes.items():  # all of them, so that the file does not depend on the target
        try:
            module.add(name)
        except UsageError:
            if name in wanted or barca.check in cells.marks(tree):
                raise
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with locked_file(f"{path}.lock"):  # another thread or kernel may have other cells under this name
        notebook_files.add(path)
        saved = {"targets": targets, "notebook": {"path": path, "functions": functions}}
        with open(path, "wb", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            try:
                file.write(module.text().encode())
                yield arguments | saved, {**keywords, "refresh": refresh} if refresh else keywords
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(path)


def _given_name(tree: Any) -> object:
    keywords = (each for decorator in tree.decorator_list for each in getattr(decorator, "keywords", ()))
    return next(
        (k.value.value for k in keywords if k.arg == "name" and isinstance(k.value, ast.Constant)), None
    )


def _file_name(cells: Cells) -> str:
    """Name the file after the notebook, where Jupyter or VS Code tells the kernel which that is."""
    path = cells.variables.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME") or "cells.ipynb"
    return re.sub(r"\W", "_", os.path.basename(path)) + ".py"
