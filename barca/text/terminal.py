"""Text for a terminal: a run's events, its progress bar, and escaping of the user's own text."""

from __future__ import annotations

import os
import time
import unicodedata

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any, TextIO

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}
_BAR_WIDTH = 20
_NOTEBOOK_COLUMNS = 100
_STEP_BARS = 5
_ERASE_LINE, _CURSOR_UP = "\r\x1b[K", "\x1b[A"


def format_event(event: dict[str, Any]) -> str:
    """Format a `line` event, or a `log` or `bar` event with its step's id before each line."""
    if event["type"] == "line":
        return escape_controls(event["line"])
    prefix = f"[{escape_controls(event['node_id'])}] "
    return prefix + f"\n{prefix}".join(event["lines"] if event["type"] == "log" else [event["line"]])


class ProgressBar:
    """A run's progress bar, kept on the last line of a terminal or of a notebook's cell.

    The bars that steps draw go above it. A notebook can redraw only one line, so there they follow it.
    """

    def __init__(self, stream: TextIO, environ: Mapping[str, str]) -> None:
        self._stream, self._started = stream, time.monotonic()
        self._in_notebook = type(stream).__module__.startswith("ipykernel")
        self._dumb = environ.get("TERM") == "dumb"
        self._line = self._drawn = ""

    @property
    def is_shown(self) -> bool:
        return bool(self._line)

    def update(self, event: dict[str, Any]) -> None:
        """Take in a `running` event. The bar changes at the next `redraw`."""
        if columns := self._columns():
            filled = _BAR_WIDTH * event["done"] // max(event["total"], 1)
            seconds = time.monotonic() - self._started
            bars = [f"[{_short(name)}] {line}" for name, line in event.get("bars", {}).items()][:_STEP_BARS]
            names = ", ".join(bars if bars and self._in_notebook else map(_short, event["running"]))
            steps = f"{event['done']}/{event['total']} steps"
            line = f"[{'#' * filled:.<{_BAR_WIDTH}}] {steps}  {seconds:.1f}s  {names}"
            lines = [line] if self._in_notebook else [*bars, line]
            self._line = "\n".join(clipped(single_line(each), columns - 1) for each in lines)

    def clear(self) -> None:
        self._line = ""

    def redraw(self, lines: str) -> str:
        """Return the text that erases the bar, prints `lines`, and draws the bar below them."""
        erase = ""
        if self._drawn:  # a notebook knows a carriage return, but not a terminal's codes
            erase = f"\r{' ' * width(self._drawn)}\r" if self._in_notebook else _ERASE_LINE
            erase += (_CURSOR_UP + _ERASE_LINE) * self._drawn.count("\n")
        self._drawn = self._line
        return erase + lines + self._line

    def _columns(self) -> int:
        """Return the width of the stream, or 0 if it cannot show a bar."""
        if self._in_notebook:
            return _NOTEBOOK_COLUMNS
        try:
            return 0 if self._dumb else os.get_terminal_size(self._stream.fileno()).columns or 80
        except (AttributeError, OSError, ValueError):
            return 0


def _short(step: str) -> str:
    return step.split(".py:", 1)[-1]


def single_line(text: str) -> str:
    """Remove a text's colours and cursor movements, so that it takes one line of a known width."""
    if not text.isprintable():
        import re

        text = escape_controls(re.sub(r"[\t\n]", " ", re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\x08", "", text)))
    return text.rstrip()


def escape_controls(text: str) -> str:
    """Spell out control characters, so that the user's text cannot send commands to a terminal."""
    return text if text.isprintable() else text.translate(_CONTROLS)


def width(text: str) -> int:
    """Return the number of terminal columns that the text takes."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def clipped(text: str, columns: int) -> str:
    """Shorten the text to fit in this many terminal columns."""
    text = text[:columns]
    while width(text) > columns:
        text = text[:-1]
    return text
