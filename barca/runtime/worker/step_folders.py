"""The folders of one step: its `output_dir()`, its `scratch_dir()`, and its copies of inputs that are files.

All are under `.barca/`, where nothing is watched. Only the scratch folder outlasts the step, unless it
succeeds.
"""

import fcntl
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from barca.planner.hashing import digest
from barca.store import values
from barca.store.values import folders
from barca.tracking import hooks

Resume = Callable[[str, Callable[[], None]], None]
"""Takes the path of a log of reads, and a function to call first if that log is of another computation."""


class StepFolders:
    def __init__(
        self, root: str, cleanup: ExitStack, scratch: Callable[[], tuple[str, Resume]] | None
    ) -> None:
        """`scratch` gives the folder that lasts between this step's attempts, if there is to be one."""
        self._token, self._scratch, self._cleanup = os.urandom(8).hex(), scratch, cleanup
        self._folder = f"{os.path.realpath(root)}/.barca/staging/{os.getpid()}/{self._token}"
        self._marks = [self._token]  # the parts of these folders' paths that occur in no other
        self._roots: set[str] = set()
        self._given: dict[str, str] = {}
        self._lock = threading.Lock()
        self._lasting = ""
        cleanup.callback(self._remove)

    def output(self) -> str:
        with self._lock, hooks.paused():
            return self._given.get("output") or self._give("output", f"{self._folder}/output")

    def scratch(self) -> str:
        with self._lock, hooks.paused():
            return self._given.get("scratch") or self._give("scratch", self._open_scratch())

    def load(self, artifact: str) -> Any:
        """Unpack an input, and return its value."""
        into = f"{self._folder}/{len(self._roots)}"
        with hooks.paused():
            self._roots |= {
                f"{into}/{each.name.partition('/')[0]}" for each in folders.unpack(artifact, into)
            }
        return folders.value_of(artifact, into)

    def with_files(self, value: Any, packed: values.Packed, is_only: bool) -> values.Packed:
        """Return `packed`, or if the value has paths in these folders, the value with those files.

        Unless it `is_only` result of the call, another may need the same files.
        """
        # NumPy stores text with four bytes to a character.
        marks = [*self._marks, *("\0\0\0".join(each) for each in self._marks if packed.format == "pickle")]
        if not any(map(packed.has_text, marks)):
            return packed
        if packed.format != "parquet":
            with hooks.paused():
                packed = folders.PackedFiles(values.execute(value), self._roots, f"{self._folder}/" * is_only)
        if any(map(packed.has_text, marks)):
            raise values.ValueFault(
                "its result has a path to the step's own folder inside a table or a longer text, and that "
                "folder is about to be removed. Return the path as a value of its own."
            )
        return packed

    def succeeded(self) -> None:
        """Remove the scratch folder, since there is nothing left to resume."""
        with hooks.paused():
            if self._lasting:
                os.unlink(f"{self._lasting}/reads")  # first, so that a part of the files is never resumed
                shutil.rmtree(self._lasting, ignore_errors=True)

    def _give(self, name: str, path: str) -> str:
        os.makedirs(path, exist_ok=True)
        self._roots.add(path)
        self._given[name] = path
        return path

    def _open_scratch(self) -> str:
        """Return the lasting folder, unless another run is computing this step and holds it."""
        if self._scratch:
            folder, resume = self._scratch()
            os.makedirs(folder := os.path.realpath(folder), exist_ok=True)
            self._cleanup.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = os.path.samestat(os.fstat(descriptor), os.stat(folder))
            except (BlockingIOError, FileNotFoundError):
                is_ours = False
            if is_ours:
                self._marks.append(name := digest(folder)[:16])
                resume(f"{folder}/reads", lambda: _empty(folder))
                self._lasting = folder
                return f"{folder}/{name}"
        return f"{self._folder}/scratch"

    def _remove(self) -> None:
        with hooks.paused():
            shutil.rmtree(self._folder, ignore_errors=True)
            _remove_if_empty(os.path.dirname(self._folder))


def _empty(folder: str) -> None:
    for entry in list(os.scandir(folder)):
        (shutil.rmtree if entry.is_dir() else os.unlink)(entry.path)


def _remove_if_empty(folder: str) -> None:
    if os.path.isdir(folder) and not os.listdir(folder):
        os.rmdir(folder)
