"""When an expression fires, above all while real zones change their clocks."""

import time
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from barca.planner.declarations.cron import cron_fault, last_fire, next_fire

HOUR, DAY = 3600, 86400
NEW_YORK = ZoneInfo("America/New_York")
# Among them: changes at midnight, by half an hour, by two hours, and for Ramadan.
ZONES = """America/New_York Europe/London Europe/Dublin America/Santiago America/Havana Australia/Lord_Howe
Antarctica/Troll Africa/Casablanca Pacific/Chatham Asia/Beirut""".split()
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def at(text):
    return datetime.fromisoformat(text).timestamp()


@cache
def changes(name):
    """The day before each change of the zone's clocks."""
    zone, days = ZoneInfo(name), range(int(at("2023-01-01T00:00Z")), int(at("2026-01-01T00:00Z")), DAY)
    offsets = [datetime.fromtimestamp(day, zone).utcoffset() for day in days]
    return [(zone, day) for day, (then, now) in zip(days, pairwise(offsets), strict=False) if then != now]


around_a_change = st.sampled_from(ZONES).flatmap(lambda name: st.sampled_from(changes(name)))


def fires(cron, start, end, zone):
    found = []
    while (start := next_fire(cron, start, zone)) <= end:
        found.append(start)
    return found


@seeded
@given(around_a_change, st.sampled_from([0, 1, 2, 3, 12, 22]), st.integers(0, 59), st.integers(0, DAY))
def test_a_daily_job_fires_exactly_once_a_day(change, hour, minute, offset):
    zone, day = change
    cron = f"{minute} {hour} * * *"
    ticks = fires(cron, day - 2 * DAY, day + 3 * DAY, zone)
    shown = [datetime.fromtimestamp(tick, zone) for tick in ticks]
    assert {(b.date() - a.date()).days for a, b in pairwise(shown)} == {1}
    for tick, clock in zip(ticks, shown, strict=True):
        before = datetime.fromtimestamp(tick - 1, zone)
        assert (clock.hour, clock.minute) == (hour, minute) or before.utcoffset() < clock.utcoffset()
    # A server that starts at any moment agrees.
    assert next_fire(cron, day + offset, zone) == min(tick for tick in ticks if tick > day + offset)


@settings(seeded, max_examples=40)
@given(
    around_a_change,
    st.sampled_from([("*/15 * * * *", 900), ("7,37 * * * *", 1800), ("5 */30 * * * *", 1800)]),
)
def test_an_interval_job_keeps_its_interval(change, job):
    (zone, day), (cron, seconds) = change, job
    assert {b - a for a, b in pairwise(fires(cron, day - HOUR, day + DAY + 3 * HOUR, zone))} == {seconds}


@seeded
@given(around_a_change, st.sampled_from(["0 * * * *", "30 1,2 * * *", "*/20 1-2 * * *"]), st.integers(0, DAY))
def test_the_latest_missed_tick_is_the_one_that_walking_finds(change, cron, offset):
    zone, day = change
    ticks = fires(cron, day - DAY, day + offset, zone)
    assert last_fire(cron, ticks[0], day + offset + 0.5, zone) == ticks[-1]


@pytest.mark.parametrize(
    "cron, after, expected",
    [
        ("30 1 * * *", "2026-11-01T01:30-04:00", "2026-11-02T01:30-05:00"),
        ("30 2 * * *", "2026-03-08T00:00-05:00", "2026-03-08T03:00-04:00"),
        ("0 * * * *", "2026-11-01T01:00-04:00", "2026-11-01T01:00-05:00"),
        ("*/30 1 1 11 *", "2026-11-01T01:45-04:00", "2026-11-01T01:00-05:00"),
        ("* * * * * *", "2026-11-01T01:59:59.9-04:00", "2026-11-01T01:00-05:00"),
        ("* * * * * *", "2026-03-08T01:59:59-05:00", "2026-03-08T03:00-04:00"),
        ("5-5 9 * * 1-1", "2026-01-01T00:00-05:00", "2026-01-05T09:05-05:00"),
        ("0 0 29 2 *", "2026-01-01T00:00-05:00", "2028-02-29T00:00-05:00"),
    ],
)
def test_known_ticks_in_a_named_zone_and_as_the_machines_own(cron, after, expected, monkeypatch):
    assert next_fire(cron, at(after), NEW_YORK) == at(expected)
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", NEW_YORK.key)
            time.tzset()
            assert next_fire(cron, at(after)) == at(expected)
    finally:
        time.tzset()


@pytest.mark.parametrize(
    "cron, spring, autumn",
    [
        ("*/15 * * * *", [0.25] * 72, [0.25] * 76),
        ("0 * * * *", [1] * 18, [1] * 19),
        ("0 */6 * * *", [5, 6, 6], [7, 6, 6]),
    ],
)
def test_the_hours_between_ticks_on_the_days_of_change(cron, spring, autumn):
    days = (("2026-03-08T00:00-05:00", 18, spring), ("2026-11-01T00:00-04:00", 19, autumn))
    for midnight, hours, gaps in days:
        ticks = fires(cron, at(midnight) - 1, at(midnight) + hours * HOUR, NEW_YORK)
        assert [(b - a) / HOUR for a, b in pairwise(ticks)] == gaps


def test_a_year_of_missed_seconds_is_not_walked():
    assert last_fire("* * * * * *", 0, 365 * DAY + 0.5, UTC) == 365 * DAY


@pytest.mark.parametrize(
    "written, meant",
    [
        ("0 05-5 * * *", "0 5 * * *"),
        ("0 5-005/2,7 * * *", "0 5,7 * * *"),
        ("00-0 0 0 * * *", "0 0 0 * * *"),
        ("59/15 23/2 * * *", "59 23 * * *"),
        ("0 0 31-L * *", "0 0 31 * *"),
        ("0 0 1 Mar-3,DEC/3 *", "0 0 1 3,12 *"),
        ("0 0 * * MON-mon", "0 0 * * 1"),
        ("0 0 * * 1-MON", "0 0 * * 1"),
        ("0 0 * * mon-MON#2", "0 0 * * 1#2"),
        ("0 0 * * sat/2", "0 0 * * 6"),
        ("0 0 * * 7-sun", "0 0 * * 0"),
        ("0 0 * * 7-07", "0 0 * * 0"),
        ("0 0 * * 0-7", "0 0 * * *"),
        ("0 0 * * SUN-7", "0 0 * * *"),
        ("5-55/25 1-11/10 * * *", "5,30,55 1,11 * * *"),
    ],
)
def test_a_range_whose_ends_are_equal_is_one_value_however_they_are_spelled(written, meant):
    found = expected = at("2026-01-01T00:00Z")
    for _ in range(8):
        found, expected = next_fire(written, found, UTC), next_fire(meant, expected, UTC)
        assert found == expected


@pytest.mark.parametrize("cron", ["0 5-5/0 * * *", "0 24-24 * * *", "0 mon-1 * * *", "0 0 * * x-y"])
def test_an_invalid_range_stays_invalid(cron):
    assert cron_fault(cron)
