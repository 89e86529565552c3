"""Projects written as one text, for tests of the planner that need no engine.

A line `--- lib.py` starts another file, and the text before the first such line is `pipeline.py`.
`<<old|new>>` marks an edit.
"""

import os
import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest

import barca
from barca.runtime.graphs import read_graph
from barca.settings.config import load_settings

_EDIT = re.compile(r"<<(.*?)\|(.*?)>>", re.DOTALL)
_KEPT = [
    ("graph", "_linked"),
    ("wiring", "_wired"),
    ("declarations.decorators", "_cache"),
    ("analysis.names", "_file_facts_cache"),
    ("analysis.reach", "_self_contained_cache"),
    ("analysis.source", "_parsed"),
]


def step(expression):
    return f"\n@asset()\ndef v(): return {expression}\n"


def write(root, text, edited=False):
    text = _EDIT.sub(lambda edit: edit[1 + edited], textwrap.dedent(text))
    first, *rest = re.split(r"^--- (.+)\n", text, flags=re.MULTILINE)
    files = dict(zip(rest[::2], rest[1::2], strict=True))
    if first.strip():
        files["pipeline.py"] = "from barca import *\n" + first.lstrip("\n")
    for name, content in {"barca.toml": "", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def read(root, *files, **environ):
    return read_graph(load_settings(str(root), environ), files)


@contextmanager
def nothing_kept():
    """Empty what this process has kept from earlier commands, and put it back afterwards."""
    with pytest.MonkeyPatch.context() as patch:
        for module, name in _KEPT:
            patch.setattr(f"barca.planner.{module}.{name}", {})
        patch.setattr("barca.store.cache.known_hits", lambda ledger: {})
        yield


@contextmanager
def sharing(modules, statements):
    """Analyse afresh, sharing as few modules and making blocks of as few statements as given."""
    with nothing_kept(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("barca.planner.analysis.loading.MIN_SHARED", modules)
        patch.setattr("barca.planner.analysis.blocks.BLOCK_SIZE", statements)
        yield


def graph_of(root, text, *files, **environ):
    write(root, text)
    return read(root, *files, **environ)


def hashed(root, text, edited, **environ):
    """What is hashed for the node `v`."""
    write(root, text, edited)
    return read(root, **environ).find("v").code.parts


def hashed_in_blocks(root, text, edited, **environ):
    """What is hashed for the node `v` in a project where any few statements make a block."""
    with sharing(1, 2):
        return hashed(root, text, edited, **environ)


def result(root):
    """What the step really returns."""
    path = os.pathsep.join([os.path.dirname(barca.__path__[0]), "libs"])
    command = [sys.executable, "-SBc", "import pipeline; print(pipeline.v())"]
    return subprocess.check_output(command, cwd=root, env={"PYTHONPATH": path})


def compiles(data):
    """Python 3.14 refuses a comment that is not UTF-8, which earlier versions pass over."""
    try:
        compile(data, "pipeline.py", "exec")
    except SyntaxError:
        return False
    return True
