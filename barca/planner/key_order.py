"""Put one dimension's keys in order, and find the keys that fall in each key's window.

Keys that are dates or ISO text are in the order of time, and each stands for a period: an hour, a day, a
week, a month or a year. A key *falls in* the period in which it starts. Hours are counted in UTC and longer
periods on the calendar, so a day has 23 or 25 hours when the clocks change. Other keys go by their order.
"""

import re
from bisect import bisect_left
from datetime import UTC, date, datetime, time, tzinfo
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from barca.planner.keys import Keys, text_of

_ISO = re.compile(r"\d{4}(-\d\d|-W\d\d|-\d\d-\d\d([T ]\d\d.*)?)?")
_HOUR = 3600
_DAYS = {"daily": 1, "weekly": 7}
_MONTHS = {"monthly": 1, "yearly": 12}


class Timeline(NamedTuple):
    """A dimension whose keys are times."""

    starts: list[datetime]  # one per key
    period: str | None  # None for times that are not a whole number of hours apart, or of mixed forms
    zone: tzinfo | None  # if it was declared

    def instants(self, zone: tzinfo | None = None) -> list[float]:
        """Return each start as a timestamp. `zone` applies if neither the key nor the dimension has one."""
        zone = self.zone or zone or UTC
        return [(each if each.tzinfo else each.replace(tzinfo=zone)).timestamp() for each in self.starts]

    def dates(self, zone: tzinfo | None) -> list[date]:
        """Return the date of each start: in `zone` for a time of day that has a zone, or else as written."""
        if not zone or self.period not in ("hourly", None):
            return [each.date() for each in self.starts]
        return [datetime.fromtimestamp(each, zone).date() for each in self.instants(zone)]


@lru_cache(maxsize=16)
def timeline(keys: Keys, dimension: str) -> Timeline | None:
    """Return a dimension's keys as times, or None if any of them is not a time."""
    starts, periods = [], set[str | None]()
    for key in keys.axes[dimension]:
        if not (parsed := _parse(text_of(key))):
            return None
        starts.append(parsed[0])
        periods.add(parsed[1])
    if declared := keys.periods.get(dimension):
        return Timeline(starts, declared[0], ZoneInfo(declared[1]))
    found = Timeline(starts, periods.pop() if len(periods) == 1 else None, None)
    if found.period == "hourly" and all(each.time() == time.min for each in starts):
        return found._replace(period="daily")  # as a database gives for a timestamp truncated to its day
    if found.period == "hourly" and len({each % _HOUR for each in found.instants()}) > 1:
        return found._replace(period=None)
    return found


def _parse(text: str) -> tuple[datetime, str] | None:
    """Return the start of an ISO date or time, and the period that its form suggests."""
    if not _ISO.fullmatch(text):
        return None
    period = {4: "yearly", 7: "monthly", 8: "weekly", 10: "daily"}.get(len(text), "hourly")
    try:
        return datetime.fromisoformat(text + {"yearly": "-01-01", "monthly": "-01"}.get(period, "")), period
    except ValueError:
        return None


def time_dimensions(keys: Keys) -> list[str]:
    """Return the dimensions whose keys are times. Four digits alone are as likely to be an id as a year."""
    found = {name: timeline(keys, name) for name in keys.axes}
    return [name for name, times in found.items() if times and times.period != "yearly"]


def in_order(keys: Keys, dimension: str) -> list[int]:
    """Return the positions of a dimension's keys: by time if they are times, or else as declared."""
    times, positions = timeline(keys, dimension), range(len(keys.axes[dimension]))
    if times and times.period != "yearly":
        return sorted(positions, key=times.instants().__getitem__)
    return list(positions)


def windows_in_time(own: Timeline, upstream: Timeline, start: int, end: int) -> tuple[list[int], list[range]]:
    """Return the positions of the upstream keys in order, and for each own key its window in that list."""
    assert own.period
    instants = upstream.instants(own.zone)
    places: list[Any]
    bounds: list[tuple[Any, Any]]
    if own.period == "hourly":
        places = instants
        bounds = [(each + start * _HOUR, each + (end + 1) * _HOUR) for each in own.instants(upstream.zone)]
    else:
        days, length = upstream.dates(own.zone), _DAYS.get(own.period) or _MONTHS[own.period]
        number = date.toordinal if own.period in _DAYS else _month_number
        places = list(map(number, days))
        bounds = [(first + start * length, first + (end + 1) * length) for first in map(number, own.starts)]
    order = sorted(range(len(places)), key=list(zip(places, instants, strict=True)).__getitem__)
    places.sort()
    return order, [range(bisect_left(places, low), bisect_left(places, high)) for low, high in bounds]


def _month_number(day: date) -> int:
    return day.year * 12 + day.month
