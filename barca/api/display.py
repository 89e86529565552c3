"""Showing a run's notes, output and progress on `sys.stderr`, which a notebook shows in the cell."""

from __future__ import annotations

import os
import sys

from barca.text import terminal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Display:
    def __init__(self) -> None:
        self._bar = terminal.ProgressBar(sys.stderr, os.environ)

    def show(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["type"] == "running":
                self._bar.update(event)
        printed = ("line", "log") if self._bar.is_shown else ("line", "log", "bar")
        self._write("".join(f"{terminal.format_event(e)}\n" for e in events if e["type"] in printed))

    def clear(self) -> None:
        self._bar.clear()
        self._write("")

    def _write(self, lines: str) -> None:
        if text := self._bar.redraw(lines):
            try:
                sys.stderr.write(text)
                sys.stderr.flush()
            except (AttributeError, OSError, ValueError):
                return  # a note that cannot be written must not stop a run
