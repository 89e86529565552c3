"""Durations as people write them: `90s`, `30m`, `12h`, `7d` or `2w`."""

import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_duration(text: str, default_unit: str = "") -> int | None:
    """Return the seconds, or None if `text` is not a duration. A bare number needs a `default_unit`."""
    found = re.fullmatch(r"(\d{1,9})([smhdw]?)", text)
    if not found or not (unit := found[2] or default_unit):
        return None
    return int(found[1]) * _SECONDS[unit]
