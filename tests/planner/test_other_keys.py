"""Which keys `window`, `previous` and `pick` read and run, and which keys `keep=True` keeps."""

from datetime import UTC, date, datetime
from random import Random

import pytest
from support.simulation import World

from barca.errors import UsageError
from barca.planner.graph import Graph
from barca.planner.node_state import State
from barca.planner.node_status import node_statuses
from barca.planner.scope import Request, Scope


@pytest.fixture
def world(tmp_path, monkeypatch):
    yield (made := World(tmp_path, monkeypatch))
    made.close()


def get(world, functions, *targets, **request):
    return world.run(functions, *targets, **request).finish(Random(0))


def ran(run, node):
    return sorted(call.key for call in run.calls if call.node == node)


def windows(world, upstream, own, arguments=""):
    """The upstream keys that each key of `v` receives."""
    names = [list(eval(each, {}, _AnyName())) for each in (upstream, own)]
    world.write(f"""
from datetime import *
@asset(partitions={upstream})
def up({", ".join(names[0])}): ...
@asset(partitions={own}, inputs={{"parts": window(up, {arguments})}})
def v(parts: dict, {", ".join(names[1])}): ...
""")
    run = get(world, {"up": lambda **key: 1, "v": lambda parts, **key: list(parts)}, "v")
    return run.results["v"]


class _AnyName(dict):
    def __missing__(self, name):
        return lambda *arguments, **options: None


def test_a_window_is_clipped_where_the_keys_end(world):
    days = '{"day": daily("2026-02-27", "2026-03-01")}'
    assert windows(world, days, days, "-1, 1") == {
        "2026-02-27": ["2026-02-27", "2026-02-28"],
        "2026-02-28": ["2026-02-27", "2026-02-28", "2026-03-01"],
        "2026-03-01": ["2026-02-28", "2026-03-01"],
    }


def test_dates_go_by_the_calendar_whatever_their_order_and_gaps(world):
    days = '{"day": partitions([date(2026, 1, 9), date(2026, 1, 2), date(2026, 1, 1)])}'
    found = windows(world, days, days, "-2, 0")
    assert {key.day: [each.day for each in keys] for key, keys in found.items()} == {
        9: [9],
        2: [1, 2],
        1: [1],
    }


def test_timestamps_at_midnight_are_days(world):
    days = '{"day": partitions([datetime(2026, 1, 1), datetime(2026, 1, 2)])}'
    assert list(map(len, windows(world, days, days, "-1, 0").values())) == [1, 2]


def test_other_keys_go_by_their_order(world):
    keys = '{"n": partitions([2030, 2010, 2020])}'
    assert windows(world, keys, keys, "-1, -1") == {2030: [], 2010: [2030], 2020: [2010]}


@pytest.mark.parametrize(
    ("own", "arguments", "sizes"),
    [
        ('{"week": weekly("2026-01-26", "2026-02-02")}', "", [7, 7]),
        ('{"week": partitions(["2026-W05"])}', "-1, 0", [14]),
        ('{"month": monthly("2025-12", "2026-03")}', "", [0, 31, 28, 1]),
        ('{"month": monthly("2026-02", "2026-02")}', "-1, 0", [59]),
        ('{"year": partitions([2025, 2026])}', "", [0, 60]),
        ('{"date": daily("2026-03-01", "2026-03-02")}', "-6, 0", [7, 6]),
    ],
)
def test_a_longer_period_reads_its_days(world, own, arguments, sizes):
    found = windows(world, '{"day": daily("2026-01-01", "2026-03-01")}', own, arguments)
    assert list(map(len, found.values())) == sizes


@pytest.mark.parametrize(
    ("hours", "days"),
    [
        ('"Europe/Paris"', 'daily({0}, {0}, "Europe/Paris")'),
        ('"UTC"', 'daily({0}, {0}, "Europe/Paris")'),
        ('"Asia/Tokyo"', 'daily({0}, {0}, "Europe/Paris")'),
        ('"Europe/Paris"', "partitions([{0}])"),
    ],
)
@pytest.mark.parametrize(("month", "day", "length"), [("03", 29, 23), ("10", 25, 25), ("10", 24, 24)])
def test_a_day_has_the_hours_that_the_clock_gives_it(world, hours, days, month, day, length):
    upstream = f'{{"hour": hourly("2026-{month}-{day - 1}", "2026-{month}-{day + 1}", {hours})}}'
    (found,) = windows(world, upstream, f'{{"day": {days.format(repr(f"2026-{month}-{day}"))}}}').values()
    assert len(found) == length


def test_a_window_of_hours_counts_the_repeated_hour_twice(world):
    hours = '{"hour": hourly("2026-10-25T01:00", "2026-10-25T03:00", "Europe/Paris")}'
    assert windows(world, hours, hours, "-2, -1")["2026-10-25T03:00+01:00"] == [
        "2026-10-25T02:00+02:00",
        "2026-10-25T02:00+01:00",
    ]


def test_shared_dimensions_stay_fixed_and_others_are_collected(world):
    upstream = (
        '{"shop": partitions(["a", "b"]), "day": daily("2026-01-31", "2026-02-01"), "x": partitions([1, 2])}'
    )
    own = '{"month": monthly("2026-01", "2026-02"), "shop": partitions(["b"])}'
    assert windows(world, upstream, own) == {
        ("2026-01", "b"): [("2026-01-31", "b", 1), ("2026-01-31", "b", 2)],
        ("2026-02", "b"): [("2026-02-01", "b", 1), ("2026-02-01", "b", 2)],
    }


SHOPS = """
@sensor()
def versions(): ...
@asset(partitions={"shop": partitions(["a", "b"]), "day": partitions_from(versions)}, cutoff=True)
def visits(shop, day, versions): ...
@asset(
    partitions={"day": partitions_from(visits), "shop": partitions_from(visits)},
    inputs={"days": window(visits, -2, 0)},
)
def rolling(shop, day, days): ...
@asset(
    partitions={"shop": partitions_from(visits), "month": monthly("2026-01", "2026-02")},
    inputs={"days": window(visits)},
)
def by_month(shop, month, days): ...
@asset(
    partitions={"day": partitions_from(visits), "shop": partitions_from(visits)},
    inputs={"before": previous(default=100)},
)
def balance(shop, day, visits, before): ...
@asset(inputs={"n": pick(rolling, shop="b", day="2026-02-01")})
def one(n): ...
"""
DAYS = ["2026-01-29", "2026-01-30", "2026-01-31", "2026-02-01", "2026-02-02", "2026-02-03"]


@pytest.fixture
def shops(world):
    world.write(SHOPS)
    data = {day: {"a": n, "b": 10 * n} for n, day in reversed(list(enumerate(DAYS)))}
    functions = {
        "versions": lambda: data,
        "visits": lambda shop, day, versions: versions[shop],
        "rolling": lambda shop, day, days: days,
        "by_month": lambda shop, month, days: days,
        "balance": lambda shop, day, visits, before: before + visits,
        "one": lambda n: n,
    }
    return data, functions


def test_a_late_day_reruns_only_what_reads_it(world, shops):
    data, functions = shops
    assert get(world, functions).results["balance"][DAYS[-1], "b"] == 250
    data["2026-01-31"]["b"] += 1
    run = get(world, functions)
    assert ran(run, "rolling") == [(day, "b") for day in DAYS[2:5]]
    assert ran(run, "by_month") == [("2026-01", "b")]
    assert ran(run, "balance") == [(day, "b") for day in DAYS[2:]]
    assert (run.results["balance"][DAYS[-1], "b"], run.results["one"][()]) == (251, [10, 21, 30])
    assert len(get(world, functions).calls) == 1


def test_two_days_that_swap_their_values_rerun_their_month(world, shops):
    data, functions = shops
    get(world, functions)
    data[DAYS[0]], data[DAYS[1]] = data[DAYS[1]], data[DAYS[0]]
    assert get(world, functions).results["by_month"]["2026-01", "a"] == [1, 0, 2]


def test_the_rest_of_a_chain_is_due_at_once_when_a_key_has_a_new_input(world):
    """So the keys share a task, although each has a result under its run hash."""
    world.write("""
@asset(partitions={"n": partitions(range(5))})
def up(n): ...
@asset(partitions={"n": partitions_from(up)}, inputs={"before": previous(default=0)})
def total(n, up, before): ...
""")
    functions = {"up": lambda n: 1, "total": lambda n, up, before: before + up}
    get(world, functions, "total")
    get(world, {"up": lambda n: 10}, "up", selection={"n": ["1"]}, refresh=["up"])
    run = world.run(functions, "total")
    steps = run.plan.states["pipeline.py:total"].steps
    assert {row: step.state for row, step in steps.items()} == dict.fromkeys((1, 2, 3, 4), State.DUE)
    assert run.finish(Random(0)).results["total"][4] == 14


def test_a_new_default_reruns_the_chain(world, shops):
    get(world, shops[1], "balance")
    world.write(SHOPS.replace("100", "0"))
    assert get(world, shops[1], "balance").results["balance"][DAYS[-1], "b"] == 150


@pytest.mark.parametrize(
    ("target", "selection", "days"),
    [
        ("one", {}, DAYS[1:4]),
        ("rolling", {"day": [DAYS[4]], "shop": ["b"]}, DAYS[2:5]),
        ("by_month", {"month": ["2026-02"], "shop": ["b"]}, DAYS[3:]),
        ("balance", {"day": [DAYS[1]], "shop": ["b"]}, DAYS[:2]),
    ],
)
def test_only_the_needed_keys_run(world, shops, target, selection, days):
    get(world, shops[1], "versions")
    preview = world.run(shops[1], target, selection=selection, dry_run=True)
    assert node_statuses(preview.plan)["pipeline.py:visits"].will_run == len(days)
    preview.close()
    run = get(world, shops[1], target, selection=selection)
    assert ran(run, "visits") == [(day, "b") for day in days]
    assert len(run.outputs) == 1


def test_a_refresh_of_one_key_leaves_the_keys_that_it_reads(world, shops):
    get(world, shops[1])
    run = get(
        world, shops[1], "balance", selection={"day": [DAYS[3]], "shop": ["a"]}, refresh=["visits", "balance"]
    )
    assert ran(run, "visits") == ran(run, "balance") == [(DAYS[3], "a")]


def test_a_month_cannot_be_computed_from_some_of_its_days(world, shops):
    with pytest.raises(UsageError, match="depends on every key"):
        get(world, shops[1], "by_month", selection={"day": [DAYS[0]]})


def test_an_upstream_waits_to_learn_which_keys_its_reader_has(world):
    world.write("""
@asset(partitions={"n": partitions(range(9))})
def up(n): ...
@sensor()
def listed(): ...
@asset(partitions={"n": partitions_from(listed)}, inputs={"parts": window(up, -1, 0)})
def v(n, parts): ...
""")
    functions = {"up": lambda n: n, "listed": lambda: [3, 7], "v": lambda n, parts: parts}
    run = get(world, functions, "v", selection={"n": ["7"]})
    assert (ran(run, "up"), run.results["v"]) == ([6, 7], {7: [6, 7]})


def test_taking_the_keys_of_one_dimension_runs_none_of_them(world):
    world.write(SHOPS + '@asset(partitions={"shop": partitions_from(visits)})\ndef v(shop): ...')
    run = get(world, {"versions": lambda: DAYS, "v": lambda shop: shop}, "v")
    assert (run.results["v"], ran(run, "visits")) == ({"a": "a", "b": "b"}, [])


def test_a_failed_check_holds_back_the_keys_that_follow_from_its_key(world):
    world.write("""
@asset(partitions={"n": partitions([1, 2, 3])}, inputs={"before": previous(default=0)})
def total(n, before): ...
@check(total)
def fine(value, n): ...
@asset(partitions={"n": partitions_from(total)}, inputs={"parts": window(total)})
def v(n, parts): ...
""")
    functions = {"total": lambda n, before: before + n, "v": lambda n, parts: parts}
    run = get(world, functions | {"fine": lambda value, n: n != 2 or None}, "v")
    assert run.results["v"] == {1: [1]}
    run = get(world, functions | {"fine": lambda value, n: True}, "v")
    assert (run.results["v"], ran(run, "total")) == ({1: [1], 2: [3], 3: [6]}, [])


@pytest.mark.parametrize(
    ("partitions", "marker", "message"),
    [
        ("", "window(up)", "but no partitions"),
        ("", "previous()", "but no partitions"),
        ("", "pick(up)", "names no key"),
        ("", 'pick(up, k="a")', "picks no `j`"),
        ("", 'pick(up, k="a", i=1)', "`i`, which is not a dimension of up"),
        ("", 'pick(up, k="c", j=1)', "picks k=c, which is not a key of up"),
        ('"k": partitions(["a"])', "window(up, 1, 0)", "runs from 1 to 0"),
        ('"k": partitions(["a"])', 'window(up, over="j")', "`j`, which is not a dimension of v"),
        ('"k": partitions(["c"])', "window(up)", "the partition key 'c', which its upstream"),
        ('"k": partitions(["a"])', "previous(default={1})", "the default of previous"),
        ('"i": partitions(["a"])', "window(up)", "cannot tell which keys"),
        ('"k": partitions(["a"]), "j": partitions([1])', "window(up)", "could run over k or j"),
        ('"k": partitions_from(up, keep=True)', "previous()", "is itself partitioned"),
        ('"k": partitions_from(up, drop=["a"])', "previous()", "without keep=True"),
    ],
)
def test_a_mistake_is_reported_with_its_place(world, partitions, marker, message):
    world.write(f"""@asset(partitions={{"k": partitions(["a", "b"]), "j": partitions([1])}})
def up(k, j): ...
@asset(partitions={{{partitions}}}, inputs={{"x": {marker}}})
def v(x, **keys): ...
""")
    with pytest.raises(UsageError, match=rf"pipeline.py:\d: .*{message}"):
        world.run({}, "v")


KEEP = """
@sensor()
def listed(): ...
@asset(partitions={"k": partitions_from(listed)})
def raw(k, listed): ...
@asset(partitions={"k": partitions_from(listed, keep=True, drop=[])}, inputs={"raw": raw})
def loaded(k, raw): return 1
@asset(inputs={"parts": collect(loaded)})
def v(parts: dict): ...
"""


def kept(world, listed, **request):
    functions = {
        "listed": lambda: listed,
        "raw": lambda k, listed: listed,
        "loaded": lambda k, raw: raw or None,
        "v": lambda parts: repr(parts),
    }
    return get(world, functions, "v", **request)


@pytest.mark.parametrize(
    "key",
    [
        "a,k=b",
        "7",
        7,
        2.5,
        True,
        date(2026, 1, 1),
        "2026-01-01",
        datetime(2026, 1, 1, tzinfo=UTC),
        "\udcff",
        "é" * 300,
    ],
)
def test_a_kept_key_has_its_type_and_reruns_nothing(world, key):
    world.write(KEEP)
    kept(world, {key: 1})
    run = kept(world, {})
    assert (run.results["v"][()], [call.node for call in run.calls]) == (repr({key: 1}), ["listed"])


def test_a_kept_result_outlives_edits_and_refreshes_until_it_is_listed_again(world):
    world.write(KEEP)
    kept(world, {"c": 3, "b": 2, "failed": 0})
    world.write(KEEP.replace("return 1", "return 2"))
    run = kept(world, {"a": 1, "c": 3}, refresh=["loaded"])
    assert (run.results["v"][()], ran(run, "loaded")) == ("{'a': 1, 'b': 2, 'c': 3}", ["a", "c"])
    assert ran(kept(world, {"b": 2}), "loaded") == ["b"]


def test_an_override_cannot_become_a_kept_result_by_accident(world):
    world.write(KEEP.replace('{"raw": raw}', '{"raw": param("rate", default=1)}'))
    with pytest.raises(UsageError, match="'loaded' has keep=True, so its result with --set"):
        Scope(Graph(world.settings, [], overrides={"rate": "2"}), Request(command="get"), lambda node: False)


def test_a_lost_kept_result_is_an_error_until_it_is_dropped(world):
    world.write(KEEP)
    kept(world, {1: 1, 2: 2, 10: 3})
    for path in world.root.glob(".barca/artifacts/*loaded_k_2/*"):
        path.unlink()
    with pytest.raises(UsageError, match=r"kept result of 'pipeline.py:loaded\[k=2\]' is missing"):
        kept(world, {11: 4})
    world.write(KEEP.replace("drop=[]", 'drop=["..2", 11]'))
    assert kept(world, {11: 4}).results["v"][()] == "{10: 3, 11: 4}"
