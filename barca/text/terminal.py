"""Text for a terminal: what the user's own text may do there, and how a run's events read."""

from __future__ import annotations

import unicodedata

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}
_BAR_WIDTH = 20


def format_event(event: dict[str, Any]) -> str:
    """A `line` or a `log` event."""
    if event["type"] == "line":
        return escape_controls(event["line"])
    prefix = f"[{escape_controls(event['node_id'])}] "
    return prefix + f"\n{prefix}".join(event["lines"])


def bar(event: dict[str, Any], seconds: float, columns: int) -> str:
    """A `running` event."""
    filled = _BAR_WIDTH * event["done"] // max(event["total"], 1)
    names = ", ".join(name.split(".py:", 1)[-1] for name in event["running"])
    line = f"[{'#' * filled:.<{_BAR_WIDTH}}] {event['done']}/{event['total']} steps  {seconds:.1f}s  {names}"
    return clipped(escape_controls(line).replace("\n", " "), columns - 1)


def escape_controls(text: str) -> str:
    """The user's text with control characters spelled out, so that it cannot drive a terminal."""
    return text if text.isprintable() else text.translate(_CONTROLS)


def width(text: str) -> int:
    """The columns that text takes in a terminal."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def clipped(text: str, columns: int) -> str:
    text = text[:columns]
    while width(text) > columns:
        text = text[:-1]
    return text
