"""The manual's pages, as blocks that tests can load, parse and follow.

A block whose fence says `file=NAME` is added to that file. In a `console` block, what follows a `$` line
is its output, where `...` stands for any lines.
"""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from support.harness import BARCA

HOME = Path(__file__).parents[2]
PAGES = sorted([*HOME.glob("*.md"), *HOME.glob("docs/**/*.md"), *HOME.glob("examples/*/README.md")])
_FENCE = re.compile(r"^```(\w*)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)

UPSTREAM = """
from barca import *

@asset
def orders(): return [{"shop": "a", "cents": 1}]
@asset
def revenue(): ...
@asset
def report(): ...
@asset
def trips(): ...
@asset(partitions={"region": partitions(["emea", "amer"])})
def sales(region): ...
@asset(partitions={"shop": partitions(["a"])})
def cleaned(shop): ...
@task(inputs={"orders": orders})
def send_report(orders): ...
"""
"""What the examples take to exist."""


class Block(NamedTuple):
    place: str
    language: str
    file: str | None
    text: str

    @property
    def is_script(self):
        return self.language == "python" and bool(re.search(r"\bbarca\.\w+\(", self.text))


def blocks(*languages, pages=PAGES):
    found = []
    for page in pages:
        text = page.read_text()
        for fence in _FENCE.finditer(text):
            line = text.count("\n", 0, fence.start()) + 1
            found.append(Block(f"{page.relative_to(HOME)}:{line}", *fence.groups()))
    return [block for block in found if block.language in languages or not languages]


def prose(page):
    return _FENCE.sub("", page.read_text())


def follow(page, project):
    """Write the page's files and type its `console` blocks, as a reader does."""
    path = os.path.dirname(BARCA) + os.pathsep + os.environ["PATH"]
    shell = {"cwd": project.root, "env": project.env | {"PATH": path, "BARCA_OUTPUT": "pretty"}}
    for block in blocks(pages=[HOME / page]):
        if block.file:
            with (project.root / block.file).open("a") as file:
                file.write(block.text)
        elif block.language == "console":
            for command, stated in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.MULTILINE):
                done = subprocess.run(
                    ["bash", "-c", f"exec 2>&1; {command}"], capture_output=True, text=True, **shell
                )
                said = re.sub(r"(?m)^\[barca\].*still running.*\n", "", done.stdout)
                assert re.fullmatch(_pattern(stated), said), f"{block.place}: $ {command}\n{said}"
                assert bool(done.returncode) == ("error:" in stated), f"{block.place}: $ {command}"


def _pattern(stated):
    def line(text):
        return r"\d+\.\d+s".join(map(re.escape, re.split(r"\d+\.\d+s\b", text))) + "\n"

    return "".join("(?:.*\n)*" if text == "..." else line(text) for text in stated.splitlines())
