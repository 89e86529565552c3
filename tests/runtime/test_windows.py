"""`window`, `previous`, `pick` and kept keys with real workers: tables, batches, sinks and the commands."""

import json

PIPELINE = """
import polars as pl
DAYS = daily("2026-01-30", os.environ.get("LAST_DAY", "2026-02-02"))

@asset(partitions={"day": DAYS, "shop": partitions(["a", "b"])})
def visits(day, shop):
    late = Path("late", day + shop)
    return pl.DataFrame({"n": [int(late.read_text()) if late.exists() else 1]})

KEYS = {"day": partitions_from(visits), "shop": partitions_from(visits)}

@asset(partitions=KEYS, inputs={"days": window(visits, -1, 0)})
@sink("out/rolling.json")
def rolling(day, shop, days: pl.LazyFrame):
    trace("ran", f"rolling {day} {shop}")
    return days.select(pl.col("n").sum()).collect().item()

@asset(
    partitions={"month": monthly("2026-01", "2026-02"), "shop": partitions_from(visits)},
    inputs={"days": window(visits)},
    batch="all",
)
def by_month(month, shop, days: pl.DataFrame):
    return days.group_by(pl.col("day").str.head(7).alias("month"), "shop").agg(pl.col("n").sum())

@asset(partitions=KEYS, inputs={"before": previous(default=100)}, batch="all")
def balance(day, shop, visits, before):
    trace("calls", f"{day} {shop}")
    return {key: before[key] + visits[key]["n"][0] for key in visits}

@asset(partitions={"shop": partitions_from(visits)}, inputs={"n": pick(balance, day="2026-02-01")})
def closing(shop, n): return n
"""


def test_a_late_day_in_a_warehouse(project):
    project.pipeline(PIPELINE)
    assert project.value("closing") == {"shop=a": 103, "shop=b": 103}
    assert project.lines("calls") == [
        f"{[day] * 2} ['a', 'b']" for day in ("2026-01-30", "2026-01-31", "2026-02-01")
    ]
    project.executed()
    before = len(project.lines("ran"))
    project.write("late/2026-01-31b", "5")
    assert project.status()["rolling"]["partitions"]["cached"] == 6
    assert project.executed() == 1 + 2 + 1 + 3 + 1
    assert sorted(project.lines("ran")[before:]) == ["rolling 2026-01-31 b", "rolling 2026-02-01 b"]
    assert [json.loads(path.read_text()) for path in project.root.glob("out/*02-01*b.json")] == [6]
    assert project.value("by_month", "--partition", "shop=b") == {
        "month=2026-01,shop=b": [{"month": "2026-01", "shop": "b", "n": 6}],
        "month=2026-02,shop=b": [{"month": "2026-02", "shop": "b", "n": 2}],
    }
    key = ("--partition", "day=2026-02-02", "--partition", "shop=b")
    assert project.value("balance", *key) == {"day=2026-02-02,shop=b": 108}
    for command in (["debug", "balance", *key], ["debug", "rolling", *key], ["graph"], ["list"], ["plan"]):
        done = project.cli(*command)
        assert done.returncode == 0, done.stderr
    project.edit("else 1]", "else 2 - 1]")
    project.edit('trace("calls"', 'trace("other"')
    project.json("accept")
    assert project.executed() == 0


def test_large_results_pass_along_a_chain_and_into_a_window(project):
    project.pipeline("""
        @asset(partitions={"n": partitions(range(4))}, inputs={"before": previous(default=b"")})
        def grown(n, before): return before + bytes(5 << 20)

        @asset(partitions={"n": partitions_from(grown)}, inputs={"parts": window(grown, 0, 1)})
        def sizes(n, parts): return [len(part) >> 20 for part in parts]
    """)
    assert list(project.value("sizes").values()) == [[5, 10], [10, 15], [15, 20], [20]]
    for path in project.root.glob(".barca/artifacts/*grown*/*"):
        path.unlink()
    project.edit(">> 20", ">> 21")
    assert project.value("sizes", "--partition", "n=2") == {"n=2": [7, 10]}


def test_archived_files_keep_their_results_through_eviction_and_a_rename(project):
    for name in "ab":
        project.write(f"drop/{name}.txt", "1")
    project.pipeline("""
        @sensor()
        def files(): return file_versions("drop/*.txt")

        @asset(partitions={"path": partitions_from(files, keep=True)})
        def loaded(path): return int(Path(path).read_text())

        @asset(inputs={"parts": collect(loaded)})
        def total(parts): return sum(parts)
    """)
    assert project.value("total") == 2
    (project.root / "drop/a.txt").unlink()
    assert project.executed("total") == 1
    project.json("gc", "--max-size", "1KB")
    project.edit("loaded", "parsed")
    project.write("drop/c.txt", "10")
    assert project.value("total") == 12
    assert project.states()["parsed"] == "cached"
