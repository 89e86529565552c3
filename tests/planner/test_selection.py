from datetime import date

import pytest

from barca.errors import UsageError
from barca.planner.keys import Keys
from barca.planner.selection import parse_selection, select, unmatched

HOURS = ["2026-01-30T23:00", "2026-01-31T00:00", "2026-01-31T23:00", "2026-02-01T00:00"]
ID = 10**18


def chosen(axes, *arguments):
    keys = Keys(axes)
    return [keys.values[index] for index in select(keys, parse_selection(arguments), set())]


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        (["c", "a", "b"], "b,c", ["c", "b"]),
        (["a", "b", "a,b"], "a,b", ["a,b"]),
        (["a", "b", "a..b"], "a..b", ["a..b"]),
        (["", "a=b"], "", [""]),
        (["", "a=b"], "a=b", ["a=b"]),
        ([1, 2, 10, -3], "-3..2", [1, 2, -3]),
        (["1", "2", "10"], "2..", ["2", "10"]),
        ([0.5, 1.5, 2.5], "..1.5,2.5", [0.5, 1.5, 2.5]),
        ([ID, ID + 1, ID + 2], f"{ID + 1}..{ID + 1}", [ID + 1]),
        ([1, 2], "a..z", []),
        (["ab", "b", "bb", "c"], "b..bz", ["b", "bb"]),
        (["1000x", "1000xy"], "1000x..1000x", ["1000x"]),
        ([date(2026, 1, 31), date(2026, 2, 1)], "2026-01..2026-01", [date(2026, 1, 31)]),
        (HOURS, "2026-01-31..2026-01-31", HOURS[1:3]),
        (["2025-12", "2026-01", "2026-02"], "2026-01-15..2026-01-20", ["2026-01"]),
    ],
)
def test_keys_lists_and_ranges(keys, text, expected):
    assert chosen({"k": keys}, f"k={text}") == expected


def test_json_and_repeated_flags_select_across_dimensions():
    axes = {"shop": ["a", "b,c", "d"], "year": [25, 26]}
    assert chosen(axes, '{"shop": ["b,c"], "year": 26}', "shop=a") == [("a", 26), ("b,c", 26)]


def test_a_value_is_unmatched_only_when_no_node_has_it():
    selection, matched = parse_selection(("k=a,b,typo", "k=x,y")), set()
    for keys in (["a"], ["b", "x,y"]):
        select(Keys({"k": keys}), selection, matched)
    assert unmatched(selection, matched) == [("k", "typo")]


@pytest.mark.parametrize("argument", ["emea", "=emea", "{nope"])
def test_a_selection_that_cannot_be_read_is_refused(argument):
    with pytest.raises(UsageError):
        parse_selection((argument,))
