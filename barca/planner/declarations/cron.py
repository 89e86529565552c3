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
_RANGE = re.compile(r"(?P<low>\w{1,99})(-(?P<high>\w{1,99}))?(?P<step>/0*[1-9]\d*)?(?P<nth>#\d)?", re.ASCII)
_MONTHS = {name: n for n, name in enumerate("jan feb mar apr may jun jul aug sep oct nov dec".split(), 1)}
_WEEKDAYS = {name: n for n, name in enumerate("sun mon tue wed thu fri sat".split())}
_FIELDS = [(59, {}), (59, {}), (23, {}), (31, {"l": 31}), (12, _MONTHS), (6, _WEEKDAYS)]
"""The last value of each field, from the seconds on, and the words that it has for values."""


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


@lru_cache(1024)
def _without_equal_ranges(cron: str) -> str:
    """Rewrite a range of one value, such as 05-5, MON-1 or 59/5, since croniter reads it as "every"."""
    fields = cron.lower().split()
    return " ".join(
        ",".join(_as_single_value(item, *rules) for item in field.split(","))
        for field, rules in zip(fields, _FIELDS[-len(fields) :], strict=True)
    )


def _as_single_value(item: str, last: int, names: dict[str, int]) -> str:
    found = _RANGE.fullmatch(item)
    if not found or not (found["high"] or found["step"]):
        return item
    ends = found["low"], found["high"] or str(last)
    low, high = (int(end) if end.isdigit() else names.get(end, end) for end in ends)
    # Sunday is both 0 and 7. So 0-7 is the whole week, and 7-0 is one day.
    is_single = low == high or (names is _WEEKDAYS and (low, high) == (7, 0))
    return found["low"] + (found["nth"] or "") if is_single else item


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
