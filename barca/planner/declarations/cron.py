"""Cron expressions: five fields, or six with the seconds first.

croniter only matches wall-clock times here, since across a daylight saving change it fires a
daily job twice. What a change means is decided below, much as Vixie cron does:

- An *interval* (every hour, or a minute field that starts with `*`) fires whenever the clock shows a
  match: in both passes of a repeated hour, and never for a time that is skipped.
- Any other expression names *times of day*, each of which fires once: in the first pass of a repeated
  hour, or at the end of a skipped one.
"""

import re
from bisect import bisect_left
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache

from croniter import CroniterError, croniter

Zone = tzinfo | None
"""A time zone, or None for the local one."""


def cron_fault(cron: object) -> str | None:
    """Return why the expression is invalid, or None if it is valid."""
    if not isinstance(cron, str) or len(cron.split()) not in (5, 6):
        return "does not have five or six fields"
    if re.search(r"\b[RH]\b", cron, re.IGNORECASE):
        return "has a random field"
    try:
        _next_wall_time(cron, datetime(2000, 1, 1))
    except CroniterError as error:
        return f"is not valid, or never fires: {error}"
    return None


def next_fire(cron: str, after: float, zone: Zone = None) -> float:
    """Return the first tick later than `after`. Both are seconds since the epoch."""
    after, interval = int(after), _is_interval(cron)
    wall_time = _wall_time(after, zone)
    first, second = _instants(wall_time, zone)
    if interval and after == first < second:  # the clock is about to go back
        change = _change_between(first, second, zone)
        if (fire := _search(cron, wall_time, after, zone)) < change:
            return fire
        return _search(cron, _wall_time(change, zone) - timedelta(seconds=1), change - 1, zone)
    return _search(cron, wall_time, after, zone)


def last_fire(cron: str, due: float, now: float, zone: Zone = None) -> float:
    """Return the latest tick up to `now`, given the earlier tick `due`, without visiting all between."""
    span = 1
    while now - span > due and next_fire(cron, now - span, zone) > now:
        span *= 2
    following = next_fire(cron, max(due, now - span), zone)
    while following <= now:
        due, following = following, next_fire(cron, following, zone)
    return due


def _search(cron: str, wall_time: datetime, after: int, zone: Zone) -> float:
    interval = _is_interval(cron)
    while True:
        wall_time = _next_wall_time(cron, wall_time)
        first, second = _instants(wall_time, zone)
        if first > second:  # the clock skips this time
            change = _change_between(second, first, zone)
            if not interval:
                return change
            wall_time = _wall_time(change, zone) - timedelta(seconds=1)
        elif first > after:
            return first
        elif interval and second > after:
            return second


def _next_wall_time(cron: str, after: datetime) -> datetime:
    fire: datetime = croniter(_without_equal_ranges(cron), after, second_at_beginning=True).get_next(datetime)
    return fire


def _without_equal_ranges(cron: str) -> str:
    """Rewrite a range such as 5-5 as 5, since croniter reads it as "every"."""
    return re.sub(r"\b(\w+)-\1\b(/\d+)?", r"\1", cron)


@lru_cache(1024)
def _is_interval(cron: str) -> bool:
    hours = croniter(_without_equal_ranges(cron), second_at_beginning=True).expanded[1]
    return hours == ["*"] or len(hours) == 24 or cron.split()[-5].startswith("*")


def _wall_time(instant: int, zone: Zone) -> datetime:
    return datetime.fromtimestamp(instant, zone).replace(tzinfo=None, fold=0)


def _instants(wall_time: datetime, zone: Zone) -> tuple[int, int]:
    """Return a wall time's two possible instants: usually equal, rising if repeated, falling if skipped."""
    first, second = (int(wall_time.replace(tzinfo=zone, fold=fold).timestamp()) for fold in (0, 1))
    return first, second


def _change_between(start: int, end: int, zone: Zone) -> int:
    """Return the first second that has the same offset from UTC as `end`."""

    def offset(instant: int) -> timedelta:
        return _wall_time(instant, zone) - datetime.min - timedelta(seconds=instant)

    return start + bisect_left(range(start, end), True, key=lambda each: offset(each) == offset(end))
