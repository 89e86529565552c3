"""Cron expressions: five fields, or six with the seconds first.

croniter only matches readings of a wall clock here, since across a change of the clocks it fires a
daily job twice. What a change means is decided below, much as Vixie cron does:

- An *interval* (every hour, or a minute field that starts with `*`) fires whenever the clock shows a
  match: in both passes of a repeated hour, and never for a reading that is skipped.
- Any other names *times of day*, each of which fires once: in the first pass of a repeated hour, or
  at the end of a skipped one.
"""

import re
from bisect import bisect_left
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache

from croniter import CroniterError, croniter

Zone = tzinfo | None
"""None is the machine's own."""


def cron_fault(cron: object) -> str | None:
    """Why the expression cannot be used, if it cannot."""
    if not isinstance(cron, str) or len(cron.split()) not in (5, 6):
        return "does not have five or six fields"
    if re.search(r"\b[RH]\b", cron, re.IGNORECASE):
        return "has a random field"
    try:
        _next_reading(cron, datetime(2000, 1, 1))
    except CroniterError as error:
        return f"is not valid, or never fires: {error}"
    return None


def next_fire(cron: str, after: float, zone: Zone = None) -> float:
    """The first tick later than `after`. Both are seconds since the epoch."""
    after, interval = int(after), _is_interval(cron)
    reading = _reading(after, zone)
    first, second = _instants(reading, zone)
    if interval and after == first < second:  # the clock is about to go back
        change = _change_between(first, second, zone)
        if (fire := _search(cron, reading, after, zone)) < change:
            return fire
        return _search(cron, _reading(change, zone) - timedelta(seconds=1), change - 1, zone)
    return _search(cron, reading, after, zone)


def last_fire(cron: str, due: float, now: float, zone: Zone = None) -> float:
    """The latest tick from `due`, which is one, up to `now`. The cost hardly grows with their number."""
    span = 1
    while now - span > due and next_fire(cron, now - span, zone) > now:
        span *= 2
    following = next_fire(cron, max(due, now - span), zone)
    while following <= now:
        due, following = following, next_fire(cron, following, zone)
    return due


def _search(cron: str, reading: datetime, after: int, zone: Zone) -> float:
    interval = _is_interval(cron)
    while True:
        reading = _next_reading(cron, reading)
        first, second = _instants(reading, zone)
        if first > second:  # the clock skips this reading
            change = _change_between(second, first, zone)
            if not interval:
                return change
            reading = _reading(change, zone) - timedelta(seconds=1)
        elif first > after:
            return first
        elif interval and second > after:
            return second


def _next_reading(cron: str, after: datetime) -> datetime:
    fire: datetime = croniter(_plain(cron), after, second_at_beginning=True).get_next(datetime)
    return fire


def _plain(cron: str) -> str:
    """croniter reads a range with equal ends, such as 5-5, as "every"."""
    return re.sub(r"\b(\w+)-\1\b(/\d+)?", r"\1", cron)


@lru_cache(1024)
def _is_interval(cron: str) -> bool:
    hours = croniter(_plain(cron), second_at_beginning=True).expanded[1]
    return hours == ["*"] or len(hours) == 24 or cron.split()[-5].startswith("*")


def _reading(instant: int, zone: Zone) -> datetime:
    return datetime.fromtimestamp(instant, zone).replace(tzinfo=None, fold=0)


def _instants(reading: datetime, zone: Zone) -> tuple[int, int]:
    """Equal for most readings, rising for a repeated one and falling for a skipped one."""
    first, second = (int(reading.replace(tzinfo=zone, fold=fold).timestamp()) for fold in (0, 1))
    return first, second


def _change_between(start: int, end: int, zone: Zone) -> int:
    """The first second with the offset from UTC that `end` has."""

    def offset(instant: int) -> timedelta:
        return _reading(instant, zone) - datetime.min - timedelta(seconds=instant)

    return start + bisect_left(range(start, end), True, key=lambda each: offset(each) == offset(end))
