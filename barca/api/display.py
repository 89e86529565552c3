"""Showing a run's notes, output and progress on `sys.stderr`, which a notebook shows in the cell."""

from __future__ import annotations

import os
import sys
import time

from barca.text import terminal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NOTEBOOK_COLUMNS = 100


class Display:
    """Prints events and a progress bar. The bar is erased with spaces, since a notebook has no escape
    codes.
    """

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._columns = _columns()
        self._bar = ""

    def show(self, events: list[dict[str, Any]]) -> None:
        lines = [terminal.format_event(event) + "\n" for event in events if event["type"] in ("line", "log")]
        bar = self._bar
        for event in events if self._columns else ():
            if event["type"] == "running":
                bar = terminal.bar(event, time.monotonic() - self._started, self._columns)
        self._write("".join(lines), bar)

    def clear(self) -> None:
        self._write("", "")

    def _write(self, text: str, bar: str) -> None:
        wipe = f"\r{' ' * terminal.width(self._bar)}\r" if self._bar else ""
        self._bar = bar
        if wipe or text or bar:
            try:
                sys.stderr.write(wipe + text + bar)
                sys.stderr.flush()
            except (AttributeError, OSError, ValueError):  # a lost note is no reason to stop a run
                self._columns = 0


def _columns() -> int:
    """Return the width of the progress bar, or 0 for no bar."""
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return _NOTEBOOK_COLUMNS
    try:
        return (
            0 if os.environ.get("TERM") == "dumb" else os.get_terminal_size(sys.stderr.fileno()).columns or 80
        )
    except (AttributeError, OSError, ValueError):
        return 0
