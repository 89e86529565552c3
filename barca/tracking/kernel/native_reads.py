"""Dropping the accesses that a native library made only to expand a pattern or to open a file.

The kernel sees a folder being listed and each entry's status being taken. If a hook has reported the
pattern, the step depends on the files that match, and not on the rest of the folder.
"""

import os
from collections.abc import Iterable

from barca.planner import paths
from barca.planner.observed import CODE, DOTENV, FILE, FOLDER, GLOB, NAMES, PATH, TIME, UNKNOWN, Item
from barca.tracking.file_access import StepFiles


class NativeReads:
    """One step's file reads, grouped by whether a hook saw them, or the kernel in or below the worker."""

    def __init__(self, root: str) -> None:
        self._root = root
        self.in_process: set[Item] = set()
        self.in_children: set[Item] = set()
        self.from_hooks: set[Item] = set()
        self.reporting = self.from_hooks  # the one of these that the next item goes to
        self.possible_patterns: set[str] = set()

    def simplify(self, groups: list[set[Item]], files: StepFiles) -> None:
        """Take the redundant items out of each group, and put in each listing's patterns in its place."""
        redundant, replaced = self._redundant()
        for listing in redundant.intersection(replaced):
            is_settled = files.confirmed([listing], False)[listing] != UNKNOWN
            for pattern in replaced[listing] if is_settled else ():
                files.see(pattern)
            for group in groups:
                group.update(replaced[listing] if listing in group else ())
        for group in groups:
            group -= redundant

    def _redundant(self) -> tuple[set[Item], dict[Item, list[Item]]]:
        seen = self.in_process | self.in_children
        opened = {name for kind, name in (*seen, *self.from_hooks) if kind in (FILE, CODE, DOTENV)}
        redundant = {item for item in seen if item[0] in (TIME, PATH) and item[1] in opened}
        replaced: dict[Item, list[Item]] = {}
        patterns = [item for item in self.from_hooks if item[0] == GLOB]
        for pattern in self.possible_patterns:
            folder = paths.fixed_folder(pattern)
            if (FOLDER, folder.rstrip("/") or folder or ".") in self.in_process:
                patterns.append((NAMES, pattern))
        if patterns and self.in_process:
            redundant |= self._explained_by(patterns, replaced) - self.in_children
        return redundant - self.from_hooks, replaced

    def _explained_by(self, patterns: Iterable[Item], replaced: dict[Item, list[Item]]) -> set[Item]:
        matched: set[str] = set()
        explained: set[Item] = set()
        for kind, pattern in patterns:
            listed: set[str] = set()
            found = paths.matches(self._root, pattern, listed)
            # A text that matches nothing and names no folder is more likely a regular expression.
            for folder in listed if found or "/" in pattern else ():
                replaced.setdefault((FOLDER, folder), []).append((kind, pattern))
            matched.update(found)
            explained.update((FILE, name) for name in found if kind == GLOB)
        # Any other file that was read may have been found by another pattern.
        named = {name for kind, name in self.from_hooks if kind == FILE} | matched
        for kind, name in self.in_process:
            if kind == FILE and name not in named and not paths.is_database(name):
                replaced.pop((FOLDER, os.path.dirname(name) or "."), None)
        for item in self.in_process:
            is_status = item[0] in (TIME, PATH) and item[1] not in matched
            if item in replaced or (is_status and (FOLDER, os.path.dirname(item[1]) or ".") in replaced):
                explained.add(item)
        return explained & self.in_process
