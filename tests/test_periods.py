"""The keys of calendar periods."""

from datetime import UTC, date, datetime

import pytest

from barca import daily, hourly, monthly, weekly
from barca.periods import period_keys


@pytest.mark.parametrize(
    ("periods", "keys"),
    [
        (daily("2024-02-28", date(2024, 3, 1)), ["2024-02-28", "2024-02-29", "2024-03-01"]),
        (daily("2024-02-28", "2024-02"), ["2024-02-28", "2024-02-29"]),
        (weekly("2026-01-01", "2026-01-05"), ["2025-12-29", "2026-01-05"]),
        (monthly("2025-12", "2026-01"), ["2025-12", "2026-01"]),
        (hourly("2026-01-01T22:30", "2026-01-01"), ["2026-01-01T22:00", "2026-01-01T23:00"]),
    ],
)
def test_both_ends_are_included(periods, keys):
    assert list(periods) == keys


@pytest.mark.parametrize(
    ("period", "last"),
    [
        ("hourly", "2026-03-04T08:00"),
        ("daily", "2026-03-03"),
        ("weekly", "2026-02-23"),
        ("monthly", "2026-02"),
    ],
)
def test_a_period_that_has_not_ended_is_left_out(period, last):
    now = datetime(2026, 3, 4, 9, 30, tzinfo=UTC)
    assert period_keys(period, "2026-01-01", None, "UTC", now)[-1] == last
    assert period_keys(period, "2027-01-01", None, "UTC", now) == []


@pytest.mark.parametrize(("day", "hours"), [("2026-03-29", 23), ("2026-10-25", 25)])
def test_a_clock_change_gives_each_real_hour_one_key(day, hours):
    assert len(set(hourly(day, day, "Europe/Paris"))) == hours


@pytest.mark.parametrize(
    ("periods", "said"),
    [
        (daily("2026-01-02", "2026-01-01"), "before its start"),
        (hourly("1000-01-01", "2026-01-01"), "the limit"),
    ],
)
def test_an_impossible_range_is_refused(periods, said):
    with pytest.raises(ValueError, match=said):
        list(periods)
