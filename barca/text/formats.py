"""Counts and times, as messages, reports and the export show them."""

import time
from functools import lru_cache

STATE_COLOURS = {
    **dict.fromkeys(("cached", "passed"), "#d5f0dc"),
    **dict.fromkeys(("stale", "partial", "unsynced", "blocked"), "#fdf0c8"),
    **dict.fromkeys(("failed", "check_failed"), "#f9d3d0"),
}
PLAIN_COLOUR = "#eceef1"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def utc(seconds: float) -> str:
    """Format a time as `2026-10-22 08:00:00`, in UTC."""
    return _second(int(seconds))


def iso(seconds: float) -> str:
    """Format a time as `2026-10-22T08:00:00`, in UTC."""
    return utc(seconds).replace(" ", "T")


def zulu(seconds: float) -> str:
    """Format a time as `2026-10-22T08:00:00Z`."""
    return f"{iso(seconds)}Z"


def precise(seconds: float) -> str:
    """Format a time as `2026-10-22T08:00:00.250Z`."""
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{iso(whole)}.{milliseconds:03}Z"


@lru_cache(16)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))
