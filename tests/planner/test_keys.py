import pickle
from datetime import UTC, date, datetime
from itertools import count
from zoneinfo import ZoneInfo

import pytest

from barca.errors import UsageError
from barca.periods import period_keys
from barca.planner import keys as keys_module
from barca.planner.keys import Keys, checked_keys
from barca.store.safe_pickle import NotPlain, loads_plain


def labels(keys):
    return [keys.label(index) for index in range(len(keys))]


def test_keys_keep_their_type_and_order_and_a_set_is_sorted():
    given = [10, "2", 0.5, date(2026, 1, 1)]
    assert checked_keys(given, "k") == given
    assert checked_keys({10, 2, 33}, "k") == [2, 10, 33]


@pytest.mark.parametrize(
    "given",
    [["a", "a"], [1, "1"], [1, 1.0], [True, 1], [date(2026, 1, 1), "2026-01-01"], ["\udc80", "\\udc80"]],
    ids=ascii,
)
def test_keys_that_are_the_same_or_print_alike_are_named(given):
    with pytest.raises(UsageError) as raised:
        checked_keys(["other", *given], "k")
    assert raised.value.message.endswith(", ".join(map(repr, given)))


@pytest.mark.parametrize("given", ["abc", None, 3, [None], [("a", 1)], [b"a"]])
def test_a_value_that_is_not_a_list_of_keys_is_refused(given):
    with pytest.raises(UsageError):
        checked_keys(given, "k")


def test_a_product_runs_in_declared_order_and_its_keys_are_in_the_order_of_the_names():
    keys = Keys({"year": [26, 25], "shop": ["a", "b"]})
    assert keys.values == [("a", 26), ("b", 26), ("a", 25), ("b", 25)]
    assert labels(keys)[0] == "shop=a,year=26"
    assert keys.positions_in(Keys({"year": [24, 25, 26]})) == [2, 2, 1, 1]


def test_an_equal_key_of_another_type_is_another_key():
    assert Keys({"k": [1.0, 2]}).positions_in(Keys({"k": [1, 2]})) == [-1, 1]


def test_pairs_that_print_alike_are_refused():
    with pytest.raises(UsageError, match="print alike"):
        Keys({"a": ["x", "x,b=y"], "b": ["z", "y,b=z"]})


def test_too_many_keys_are_refused_before_they_are_built(monkeypatch):
    with pytest.raises(UsageError, match="1,000,000,000,000"):
        Keys({name: list(range(1000)) for name in "abcd"})
    monkeypatch.setattr(keys_module, "MAX_KEYS", 10)
    with pytest.raises(UsageError, match="more than 10"):
        checked_keys(count(), "k")


def test_periods_stop_at_the_last_whole_one():
    now = datetime(2026, 3, 2, 1, 30, tzinfo=UTC)  # a Monday, and still Sunday in New York
    assert period_keys("hourly", "2026-03-01T23:00", None, "UTC", now) == [
        "2026-03-01T23:00",
        "2026-03-02T00:00",
    ]
    assert period_keys("daily", "2026-02-28", None, "UTC", now) == ["2026-02-28", "2026-03-01"]
    assert period_keys("daily", "2026-02-28", None, "America/New_York", now) == ["2026-02-28"]
    assert period_keys("weekly", "2026-02-18", None, "UTC", now) == ["2026-02-16", "2026-02-23"]
    assert period_keys("monthly", "2025-12", None, "UTC", now) == ["2025-12", "2026-01", "2026-02"]
    assert period_keys("daily", "2027-01-01", None, "UTC", now) == []


def test_a_day_with_a_clock_change_has_each_of_its_hours_once():
    for day, hours in [("2026-03-29", 23), ("2026-10-25", 25)]:
        keys = period_keys("hourly", day, day, "Europe/Paris")
        assert len(keys) == len(set(keys)) == hours


def test_a_source_of_keys_may_hold_zoned_times_but_nothing_that_imports():
    versions = {date(2026, 1, 1): datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))}
    assert loads_plain(pickle.dumps(versions)) == versions
    for odd in (Keys({}), date.today):
        with pytest.raises(NotPlain):
            loads_plain(pickle.dumps(odd))
