"""What the last run was about, and so what the next is likely to be."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec import structs

from barca.planner.analysis.modules import Modules
from barca.planner.analysis.names import Names
from barca.planner.declarations.decorators import declarations_of
from barca.planner.graph import Graph
from barca.planner.snapshot import snapshot_of
from barca.runtime.messages import Warm
from barca.settings.config import Settings


class PrewarmHint(NamedTuple):
    settings: Settings
    files: list[str]
    warm: Warm
    at_once: int  # the most workers that it used

    def for_a_burst(self) -> "PrewarmHint":
        """With no worker to spare, since the cores are taken."""
        return self._replace(
            warm=structs.replace(self.warm, workers=max(1, min(self.at_once, self.warm.workers)))
        )

    def read_project(self) -> None:
        """So that this process, and its forks, find the unchanged files analysed."""
        with suppress(Exception):  # whoever asks for it next is told what is wrong
            snapshot_of(Graph(self.settings, self._present_files(), tolerant=self.settings.served))

    def read_in_turns(self) -> Iterator[object]:
        """The slow part of `read_project`, a file at a time, for a process that must stay responsive."""
        with suppress(Exception):
            modules = Modules(self.settings.root, self.settings.cwd, self.settings.environ)
            names, files = Names(modules), self._present_files()
            for source in map(modules.source, files):
                yield source.code, names.executing(modules.of_file(source))
            for source in map(modules.source, files):
                yield declarations_of(names, source)

    def _present_files(self) -> list[str]:
        return list(filter(os.path.exists, self.files))
