"""Asking git which commit a project is at."""

import os
import selectors
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    import subprocess

_GIT = ("git", "--no-optional-locks", "-c", "core.fsmonitor=false")


class GitState(NamedTuple):
    commit: str | None = None
    branch: str | None = None
    dirty: bool | None = None  # whether a tracked file differs from the commit, if git could say in time


class GitQuery:
    """A `git status` that runs while the command does other work."""

    def __init__(self, folder: str, environ: dict[str, str]) -> None:
        self._folder, self._environ = folder, environ
        self._status: subprocess.Popen[bytes] | None = None

    def begin(self) -> Self:
        """Start the query, unless the folder is in no repository."""
        folder = self._folder
        while not os.path.exists(os.path.join(folder, ".git")):
            if folder == (folder := os.path.dirname(folder)):
                return self
        self._status = self._start("status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-uno")
        return self

    def result(self, seconds: float) -> GitState:
        """Wait for the answer. If it takes longer, as in a huge repository, ask only for the commit."""
        if not self._status:
            return GitState()
        if (lines := _lines(self._status, seconds)) is None:
            lines = _lines(self._start("rev-parse", "HEAD", "--abbrev-ref", "HEAD"), 1)
            return GitState(lines[0], None if lines[1] == "HEAD" else lines[1]) if lines else GitState()
        headers = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# "))
        commit, branch = (headers.get(f"branch.{name}", "(") for name in ("oid", "head"))
        return GitState(
            None if commit[0] == "(" else commit,  # "(initial)" and "(detached)" stand for none
            None if branch[0] == "(" else branch,
            len(lines) > len(headers) if lines else None,
        )

    def _start(self, *arguments: str) -> "subprocess.Popen[bytes] | None":
        import subprocess

        try:
            return subprocess.Popen(
                (*_GIT, *arguments),
                cwd=self._folder,
                env=self._environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        except OSError:  # git is not installed
            return None


def _lines(process: "subprocess.Popen[bytes] | None", seconds: float) -> list[str] | None:
    """Return what a process printed, which is nothing if it failed, or None if it has not begun in time."""
    if not (process and process.stdout):
        return []
    with process, selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        if not selector.select(seconds):
            process.kill()
            return None
        output = process.stdout.read()
    return [] if process.returncode else output.decode(errors="replace").splitlines()
