"""The keys of `hourly`, `daily`, `weekly` and `monthly`.

A period that has not ended is left out unless `end` asks for it: its data is still arriving, and
a result cached now would be served as if it were whole.
"""

from calendar import monthrange
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

MAX_KEYS = 5_000_000
"""The most keys that one node may have, from any source."""


def period_keys(
    period: str, start: str | date, end: str | date | None, tz: str, now: datetime | None = None
) -> list[str]:
    """Return the partition keys from `start` to `end` or, with no `end`, to the last complete period."""
    zone = ZoneInfo(tz)
    first = _moment(start, zone, time.min)
    last = (now or datetime.now(UTC)).astimezone(zone) if end is None else _moment(end, zone, time.max)
    if end is not None and last < first:
        raise ValueError(f"{period}() ends on {end}, before its start {start}")
    included = end is not None
    if period == "hourly":
        # Counted in UTC, so the hour that a clock change repeats is there twice and a skipped one is not.
        origin = first.replace(minute=0, second=0, microsecond=0).astimezone(UTC)
        count = (last - origin) // timedelta(hours=1) + included
        if count > MAX_KEYS:
            raise ValueError(f"hourly() would have {count:,} keys, and the limit is {MAX_KEYS:,}")
        hours = ((origin + timedelta(hours=n)).astimezone(zone) for n in range(count))
        width = 16 if tz == "UTC" else None
        return [hour.isoformat(timespec="minutes")[:width] for hour in hours]
    if period == "monthly":
        months = range(first.year * 12 + first.month - 1, last.year * 12 + last.month - 1 + included)
        return [f"{month // 12:04}-{month % 12 + 1:02}" for month in months]
    days = 7 if period == "weekly" else 1
    first_day = first.date() - timedelta(first.weekday() % days)
    count = (last.date() - first_day).days // days + included
    return [(first_day + timedelta(days * n)).isoformat() for n in range(count)]


def _moment(value: str | date, zone: ZoneInfo, time_of_day: time) -> datetime:
    if isinstance(value, str):
        text = value
        if len(value) == len("2026-01"):  # as an end, a month runs to its last day
            month = date.fromisoformat(value + "-01")
            text += f"-{monthrange(month.year, month.month)[1] if time_of_day == time.max else 1:02}"
        value = date.fromisoformat(text) if len(text) <= len("2026-01-01") else datetime.fromisoformat(text)
    moment = value if isinstance(value, datetime) else datetime.combine(value, time_of_day)
    return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)
