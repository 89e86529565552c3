"""Ten years of days for 50 shops under a sensor, with a rolling week, monthly totals and a balance.

A day's version covers all its shops, so a late day loads 50 keys again. `cutoff=True` stops at the one that
changed. Dagster gets the same assets, with a run for each key, at the smaller sizes only.
"""

import json
from datetime import date, timedelta

from harness.projects import Project, Workload
from harness.scratch import DRIVERS, expect, folder
from harness.tables import Comparison

FIRST = date(2016, 1, 1)
DAGSTER_KEYS = 200
"""The most keys of one asset that Dagster is given."""

_SHOPS = """
import json
from pathlib import Path
from barca import asset, daily, monthly, partitions, partitions_from, sensor, window

@sensor()
def arrived():
    late = json.loads(Path("late.json").read_text())
    return {{day: late.get(day, "") for day in daily("{first}", "{last}")}}

@asset(partitions={{"shop": partitions({shops}), "day": partitions_from(arrived)}}, cutoff=True)
def visits(shop, day, arrived):
    return 1 + arrived.split().count(shop)

@asset(
    partitions={{"shop": partitions_from(visits), "day": partitions_from(visits)}},
    inputs={{"days": window(visits, -6, 0)}},
)
def week(shop, day, days):
    return sum(days)

@asset(
    partitions={{"shop": partitions_from(visits), "month": monthly("{first}", "{last}")}},
    inputs={{"days": window(visits)}},
)
def by_month(shop, month, days):
    return sum(days)
"""
_CHAIN = """
from barca import asset, daily, previous

@asset(partitions={{"day": daily("{first}", "{last}")}}, inputs={{"before": previous(default=0)}})
def balance(day, before):
    return before + 1 + __N__
"""
_GENERATED = """
import json
from pathlib import Path

def table(name, number):
    @asset(name=name)
    def load():
        return number

for name, number in json.loads(Path("tables.json").read_text()).items():
    table(name, number)
"""
_DAGSTER_HEAD = """
import dagster as dg

days = dg.DailyPartitionsDefinition(start_date="{first}", end_date="{end}")
"""
_DAGSTER_SHOPS = """
shops = dg.StaticPartitionsDefinition({shops})
months = dg.MonthlyPartitionsDefinition(start_date="{first}", end_date="{next_month}")
per_day = dg.MultiPartitionsDefinition({{"day": days, "shop": shops}})
per_month = dg.MultiPartitionsDefinition({{"month": months, "shop": shops}})

def window(dimension, start):
    times = dg.TimeWindowPartitionMapping(start_offset=start, allow_nonexistent_upstream_partitions=True)
    mapping = {{
        "day": dg.DimensionPartitionMapping(dimension, times),
        "shop": dg.DimensionPartitionMapping("shop", dg.IdentityPartitionMapping()),
    }}
    return {{"visits": dg.AssetIn(partition_mapping=dg.MultiPartitionMapping(mapping))}}

def total(visits):
    return sum(visits.values()) if isinstance(visits, dict) else visits

@dg.asset(partitions_def=per_day)
def visits():
    return 1

@dg.asset(partitions_def=per_day, ins=window("day", -6))
def week(visits):
    return total(visits)

@dg.asset(partitions_def=per_month, ins=window("month", 0))
def by_month(visits):
    return total(visits)
"""
_DAGSTER_CHAIN = """
before = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)

@dg.asset(partitions_def=days, ins={{"balance": dg.AssetIn(partition_mapping=before)}})
def balance(balance):
    return (balance or 0) + 1
"""


def _day(number):
    return (FIRST + timedelta(number)).isoformat()


def _projects(base, ours, theirs, days, shops=0):
    next_month = (date.fromisoformat(_day(days - 1)).replace(day=1) + timedelta(31)).replace(day=1)
    values = {"first": FIRST, "last": _day(days - 1), "end": _day(days)}
    values |= {"shops": [f"s{n}" for n in range(shops)], "next_month": next_month}
    files = {
        "barca": {"barca.toml": "", "late.json": "{}", "pipeline.py": ours.format(**values)},
        "dagster": {
            "dagster.yaml": "telemetry:\n  enabled: false\n",
            "pipeline.py": (_DAGSTER_HEAD + theirs).format(**values),
        },
    }
    return [Project(base / dialect, Workload("", files, None), dialect) for dialect in files]


def _time_barca(bench, table, row, project, steps):
    with table.attempt(row, bench.barca):
        seconds, report = bench.after_pause(bench.barca, bench.barca.ask, project.root, "get")
        expect(report["steps_executed"], steps)
        table.add(row, bench.barca, seconds)


def _expect_value(bench, project, target, value, **key):
    report = bench.barca.ask(project.root, "get", target, "-o", "value", "--partition", json.dumps(key))[1]
    expect(list(report["final_output"].values()), [value])


def _time_dagster(bench, table, row, project, keys, target, key, value):
    for dagster in (each for each in bench.contenders if each.name == "Dagster" and keys <= DAGSTER_KEYS):
        with table.attempt(row, dagster):
            script, home = DRIVERS / "backfill_dagster.py", {"DAGSTER_HOME": str(project.root)}
            seconds, found = dagster.run_script(project, script, target, key, env=home)
            expect(found, value)
            table.add(row, dagster, seconds)


def _shops(bench, table, base, days, shops):
    ours, theirs = _projects(base, _SHOPS, _DAGSTER_SHOPS, days, shops)
    label, repeats, last = f"{days:,} days, {shops} shops", bench.options.repeats, _day(days - 1)
    months = len({_day(n)[:7] for n in range(days)})
    _time_barca(bench, table, (label, "backfill"), ours, 1 + shops * (2 * days + months))
    _time_dagster(bench, table, (label, "backfill"), theirs, days * shops, "week", f"{last}|s0", min(days, 7))
    table.print((label, "backfill"), 1)
    late = days // 2
    for rows in range(1, repeats + 1):
        (ours.root / "late.json").write_text(json.dumps({_day(late): "s0 " * rows}))
        _time_barca(bench, table, (label, "late day"), ours, 1 + shops + min(7, days - late) + 1)
    table.print((label, "late day"), repeats)
    for _ in range(repeats):
        _time_barca(bench, table, (label, "noop"), ours, 1)
    table.print((label, "noop"), repeats)
    _expect_value(bench, ours, "week", min(late + 1, 7) + repeats, day=_day(late), shop="s0")


def _chain(bench, table, base, days):
    ours, theirs = _projects(base, _CHAIN, _DAGSTER_CHAIN, days)
    label, repeats = f"Chain of {days:,}", bench.options.repeats
    _time_barca(bench, table, (label, "backfill"), ours, days)
    _time_dagster(bench, table, (label, "backfill"), theirs, days, "balance", _day(days - 1), days)
    table.print((label, "backfill"), 1)
    for _ in range(repeats):
        ours.edit()
        _time_barca(bench, table, (label, "edit"), ours, days)
    table.print((label, "edit"), repeats)
    _expect_value(bench, ours, "balance", days * (1 + repeats), day=_day(days - 1))


def _status(bench, table, base, count):
    sources = {
        "written": "".join(f"@asset()\ndef t{n}():\n    return {n}\n" for n in range(count)),
        "generated": _GENERATED,
    }
    for style, source in sources.items():
        files = {"barca.toml": "", "pipeline.py": "from barca import asset\n" + source}
        files["tables.json"] = json.dumps({f"t{n}": n for n in range(count)})
        project = Project(base / style, Workload("", {"barca": files}, None), "barca")
        _time_barca(bench, table, row := (f"{count:,} {style} nodes", "first"), project, count)
        table.print(row, 1)
        for _ in range(bench.options.repeats):
            with table.attempt(row := (row[0], "status"), bench.barca):
                seconds, report = bench.after_pause(
                    bench.barca, bench.barca.ask, project.root, "status", "--all"
                )
                expect([node["cache"]["state"] for node in report["nodes"]], ["cached"] * count)
                table.add(row, bench.barca, seconds)
        table.print(row, bench.options.repeats)


def warehouse(bench):
    caption = (
        f"`backfill` is one run from an empty cache, and the rest are medians of {bench.options.repeats}. "
        "`late day` reruns\nthe sensor, that day's loads, and one shop's 7 windows and its month."
    )
    contenders = [each for each in bench.contenders if each.name in ("Barca", "Dagster")]
    bench.warm_up()
    # Nothing is deleted until the end, since freeing inodes slows the creation of new ones.
    with (
        Comparison(bench, "A warehouse", caption, ("Workload", "Phase"), contenders) as table,
        folder() as base,
    ):
        for days in bench.sizes(60, 3650):
            for name in ("shops", "chain"):
                (base / f"{name}{days}").mkdir()
            _chain(bench, table, base / f"chain{days}", days)
            _shops(bench, table, base / f"shops{days}", days, 50 if days > DAGSTER_KEYS else 3)
        _status(bench, table, base, max(int(1000 * bench.options.scale), 1))
