"""A workload, and a copy of it on disk that a contender works on."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.dialects import EDIT, in_every_dialect


@dataclass(frozen=True)
class Workload:
    target: str
    files: dict[str, dict[str, str]]
    """For each dialect that can express it, the text of each file."""
    expected: Callable[[int], object]
    """The target's value after the n-th edit."""
    key: str | None = None
    """For a partitioned target, the key whose value that is."""


def from_steps(steps, expected):
    """The last step is the target."""
    return Workload(steps[-1].name, in_every_dialect(steps), expected)


class Project:
    def __init__(self, root, workload, dialect):
        self.root, self.workload, self.edits = root, workload, 0
        files = workload.files[dialect]
        self._edited = {root / name: text for name, text in files.items() if EDIT in text}
        root.mkdir()
        for name, text in files.items():
            (root / name).write_text(text.replace(EDIT, "0"))

    def edit(self):
        self.edits += 1
        for path, text in self._edited.items():
            path.write_text(text.replace(EDIT, str(self.edits)))
            # Python would miss an edit of the same length within the same second.
            for compiled in self.root.glob(f"__pycache__/{path.stem}.*.pyc"):
                compiled.unlink()

    @property
    def expected(self):
        return self.workload.expected(self.edits)


def pipeline(root, source):
    """A project for Barca alone, of one file that has its imports made for it."""
    files = {"barca.toml": "", "pipeline.py": f"import os, time\nfrom barca import *\n{source}"}
    return Project(root, Workload("", {"barca": files}, None), "barca")
