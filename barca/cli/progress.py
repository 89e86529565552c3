"""Showing a run as it goes: a bar in a terminal, plain lines with `--agent`, and what steps print."""

import os
import sys
import time

from barca.cli.console import Console, clipped, harmless
from barca.runtime.narrating import Narrator
from barca.runtime.reports.wording import Document

_BAR_WIDTH = 20


class Progress(Narrator):
    """It shows the events of a run in this process, and takes those of one elsewhere through `show`."""

    def __init__(self, console: Console, agent: bool = False) -> None:
        super().__init__(self.show, console.flush, agent)
        self._console = console

    def show(self, event: Document) -> None:
        if event["type"] == "line":
            self._console.say(harmless(event["line"]))
        elif event["type"] == "log":
            prefix = f"[{harmless(event['node_id'])}] "
            self._console.say(prefix + f"\n{prefix}".join(event["lines"]))
        elif event["type"] == "running" and self._console.interactive and not self.agent:
            filled = _BAR_WIDTH * event["done"] // max(event["total"], 1)
            names = ", ".join(name.split(".py:", 1)[-1] for name in event["running"])
            line = (
                f"[{'#' * filled:.<{_BAR_WIDTH}}] {event['done']}/{event['total']} steps  "
                f"{time.monotonic() - self._started:.1f}s  {names}"
            )
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            self._console.show_bar(clipped(harmless(line).replace("\n", " "), columns - 1))
