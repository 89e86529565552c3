"""Keys, fan-out and fan-in, through the command."""

import json
import shutil

from support.harness import until

KEYED = """
import json
@sensor()
def versions(): return json.loads((OUT / "versions").read_text())

@asset(partitions={"shop": partitions_from(versions)})
def cleaned(shop, versions):
    assert not (OUT / f"fail-{shop}").exists()
    return {"rows": versions}

@asset(partitions={"shop": partitions_from(cleaned)})
def scored(shop, cleaned): return cleaned["rows"] * 2

@asset(inputs={"parts": collect(scored)})
def total(parts): return sum(parts)
"""


def tick(project, versions, *flags, target="total"):
    (project.outside / "versions").write_text(json.dumps(versions))
    result = project.json("get", target, "-o", "value", *flags)
    return result["steps_executed"], result["final_output"]


def test_keys_come_change_go_and_return(project):
    project.pipeline(KEYED)
    assert tick(project, {"a": 1, "b": 2, "c": 3}) == (8, 12)
    assert tick(project, {"a": 1, "b": 5, "c": 3}) == (4, 18)
    assert tick(project, {"a": 1, "b": 5}) == (2, 12)
    assert tick(project, {"a": 1, "b": 2, "c": 3}) == (1, 12)
    assert tick(project, {}) == (2, 0)
    project.edit("* 2", "* 3")
    assert tick(project, {"c": 3, "a": 1}) == (4, 12)
    project.edit("* 3", "* 2")
    assert tick(project, {"a": 1, "b": 2, "c": 3}) == (1, 12)


def test_a_failure_a_selection_a_refresh_and_a_loss_each_cost_their_own_keys(project):
    project.pipeline(KEYED)
    versions = {"a": 1, "b": 2, "c": 3}
    assert tick(project, versions, "--partition", "shop=a", target="scored") == (3, {"shop=a": 2})
    (project.outside / "fail-b").touch()
    assert "cleaned[shop=b]" in project.error("get", "total")["error"]
    (project.outside / "fail-b").unlink()
    assert tick(project, versions) == (4, 12)
    only = ("--refresh", "cleaned", "--no-cascade")
    assert project.json("get", "total", "--dry-run", *only)["summary"]["will_run"] == 4
    assert tick(project, versions, *only) == (4, 12)
    shutil.rmtree(project.root / ".barca/artifacts")
    assert tick(project, versions) == (8, 12)


def test_keys_keep_their_type_however_they_are_given(project):
    project.pipeline("""
        from datetime import date, datetime
        def days(): return [date(2026, 1, d) for d in (3, 1)]
        @asset()
        def ids(): return {10: "x", 2: "y"}
        @asset()
        def times(): return [datetime(2026, 1, 1, 9), 0.5, True]
        @asset(partitions={"d": partitions(days())})
        def by_day(d): return repr(d)
        @asset(partitions={"i": partitions_from(ids)})
        def by_id(i, ids): return repr((i, ids))
        @asset(partitions={"t": partitions_from(times)})
        def by_time(t): return repr(t)
        @asset(inputs={"d": collect(by_day), "i": collect(by_id), "t": collect(by_time)})
        def every(d: dict, i: dict[int, str], t): return [d[days()[0]], list(i), *i.values(), *t]
    """)
    assert project.value("every") == [
        *("datetime.date(2026, 1, 3)", [10, 2], "(10, 'x')", "(2, 'y')"),
        *("datetime.datetime(2026, 1, 1, 9, 0)", "0.5", "True"),
    ]
    assert project.value("by_day", "--partition", "d=2026-01-02..") == {
        "d=2026-01-03": "datetime.date(2026, 1, 3)"
    }


def test_any_text_is_a_key(project):
    keys = ["", "a", "A", "a,b", "../x", "a\0b", "\udc80", "\xe9", "e\u0301", "k[1]", "a\nb", "x" * 500]
    project.pipeline(f"""
        @asset(partitions={{"k": partitions({keys!a})}})
        def echo(k): return ascii(k)
        @sensor()
        def versions(): return dict.fromkeys({keys!a}, "\\udc81")
        @asset(partitions={{"k": partitions_from(versions)}}, inputs={{"echo": echo}})
        def again(k, echo, versions):
            assert versions == "\\udc81"
            assert (OUT / "fixed").exists() or k != "\\udc80", k
            return echo
        @asset(inputs={{"parts": collect(again)}})
        def every(parts): return parts
        @asset()
        def echo_k_a(): return 1
    """)
    assert "AssertionError" in project.error("get")["error"]
    (project.outside / "fixed").touch()
    assert project.value("every") == list(map(ascii, keys))
    assert len(list((project.root / ".barca/artifacts").iterdir())) == 2 * len(keys) + 3
    assert project.value("echo", "--partition", "k=a,b", "--partition", "k=\udc80") == {
        "k=a,b": "'a,b'",
        "k=\\udc80": "'\\udc80'",
    }


def test_a_key_per_file_runs_only_the_files_that_changed(project):
    project.write("in/a", "1")
    project.write("in/b", "2")
    project.write("rates.txt", "a")
    project.pipeline("""
        from functools import cache
        NAMES = sorted(os.listdir("in"))
        @cache
        def rates(): return Path("rates.txt").read_text().split()

        @asset(partitions={"k": partitions(sorted(path.name for path in Path("in").glob("*")))})
        def inline(k): return Path("in", k).read_text()
        @asset(partitions={"k": partitions(NAMES)})
        def named(k): return Path("in", k).read_text()
        @asset(partitions={"k": partitions(rates())})
        def rated(k): return len(rates())
    """)
    assert project.executed() == 5
    project.write("in/b", "3")
    project.write("in/c", "4")
    assert project.executed() == 4
    assert project.value("inline") == {"k=a": "1", "k=b": "3", "k=c": "4"}
    project.write("rates.txt", "a b")
    assert project.value("rated") == {"k=a": 2, "k=b": 2}


def test_several_dimensions_mix_static_and_derived_keys(project):
    project.pipeline("""
        import json
        @sensor()
        def versions(): return json.loads((OUT / "versions").read_text())
        @asset(partitions={"year": partitions([2025, 2026, 2027])})
        def rate(year): return year - 2000
        @asset(
            partitions={"year": partitions([2026, 2025]), "shop": partitions_from(versions)},
            inputs={"rate": rate},
        )
        def sales(shop, year, rate, versions): return rate * versions
        @asset(inputs={"parts": collect(sales)})
        def total(parts: dict): return [[*key, value] for key, value in parts.items()]
    """)
    assert tick(project, {"a": 1, "b": 2}) == (
        9,
        [["a", 2026, 26], ["b", 2026, 52], ["a", 2025, 25], ["b", 2025, 50]],
    )
    selection = ("--partition", '{"shop": "b", "year": [2025]}')
    assert tick(project, {"a": 1, "b": 3}, *selection, target="sales") == (2, {"shop=b,year=2025": 75})
    assert tick(project, {"b": 3}) == (3, [["b", 2026, 78], ["b", 2025, 75]])


def test_a_fan_in_is_one_lazy_table_with_the_key_as_a_column(project):
    project.pipeline("""
        import json, duckdb, polars as pl
        @sensor()
        def versions(): return json.loads((OUT / "versions").read_text())
        @asset(partitions={"month": partitions_from(versions)})
        def rows(month): return pl.DataFrame({"n": [month, month]})
        @asset(inputs={"a": collect(rows), "b": collect(rows), "c": collect(rows)})
        def total(a: duckdb.DuckDBPyRelation, b: pl.LazyFrame, c: list[pl.DataFrame]):
            months = [list(row) for row in a.select("month").fetchall()]
            return [months, b.collect()["month"].to_list(), len(c)]
    """)
    assert tick(project, [10, 2])[1] == [[[10], [10], [2], [2]], [10, 10, 2, 2], 2]
    assert tick(project, [])[1] == [[], [], 0]


def test_a_backfill_selects_a_range_and_leaves_the_fan_in_out(project):
    project.pipeline("""
        @asset(partitions={"day": daily("2026-01-30", "2026-02-03")})
        def sales(day): return day
        @asset(partitions={"hour": hourly("2026-01-31T22:00", "2026-02-01T01:00")})
        def visits(hour): return hour
        @asset(inputs={"parts": collect(sales)})
        def total(parts): return len(parts)
    """)
    result = project.json("get", "--partition", "day=2026-01-31..2026-02-01", "--partition", "hour=..2026-01")
    assert result["steps_executed"] == 4
    assert result["partition_selection"]["skipped_nodes"] == ["pipeline.py:total"]
    assert "every key" in project.error("get", "total", "--partition", "day=2026-01-31")["error"]
    assert project.executed() == 6


def test_a_key_that_is_known_late_is_selected_then(project):
    project.pipeline(KEYED)
    assert tick(project, {"a": 1}, "--partition", "shop=a", target="scored") == (3, {"shop=a": 2})
    assert project.json("get", "scored", "--partition", "shop=b", "--dry-run")["dry_run"]
    assert tick(project, {"a": 2, "b": 2}, "--partition", "shop=b", target="scored") == (3, {"shop=b": 4})
    done = project.cli("get", "scored", "--partition", "shop=c")
    assert done.returncode == 0 and "shop=c names a key that does not exist" in done.stderr


def test_sensors_per_key_and_sensors_with_flags(project):
    project.pipeline("""
        @sensor(partitions={"k": partitions(["a", "b"])})
        def stamp(k): return (OUT / k).exists(), k
        @sensor()
        def flag(): return (OUT / "flag").exists()
        @asset(partitions={"k": partitions_from(stamp)}, inputs={"_flag": flag})
        def load(k, stamp, _flag): trace("loaded", stamp)
    """)
    assert project.executed("load") == 5
    assert project.executed("load") == 3
    (project.outside / "b").touch()
    assert project.executed("load") == 4
    (project.outside / "b").rename(project.outside / "flag")
    assert project.executed("load") == 5
    (project.outside / "flag").unlink()
    assert project.executed("load") == 3
    assert sorted(project.lines("loaded")) == ["a", "a", "b", "b", "b"]


def test_cutoff_is_per_key_and_manual_pins_each_key(project):
    project.pipeline("""
        @asset(partitions={"k": partitions([1, 2])}, cutoff=True)
        def size(k): return min(k, 5)
        @asset(partitions={"k": partitions_from(size)})
        def price(k, size): return size * 10
        @asset(partitions={"k": partitions_from(price)}, freshness=Manual)
        def quote(k, price): return price
    """)
    assert project.executed("quote") == 6
    project.edit("min(k, 5)", "min(k, 1)")
    project.edit("[1, 2]", "[1, 2, 3]")
    assert project.executed("price") == 5
    assert project.value("quote") == {"k=1": 10, "k=2": 20, "k=3": 10}
    assert project.value("quote", "--refresh", "quote", "--partition", "k=2") == {"k=2": 10}
    shutil.rmtree(project.root / ".barca/artifacts/pipeline.py--quote_k_1")
    assert "--refresh quote --partition k=1" in project.error("get", "quote")["remediation"]


def test_a_preview_below_a_cutoff_doubts_only_the_keys_that_wait(project):
    project.pipeline("""
        @asset(partitions={"k": partitions([1, 2])}, cutoff=True)
        def size(k): return k
        @asset(partitions={"k": partitions_from(size)})
        def price(k, size): return size * 10
    """)
    assert project.executed("price") == 4
    project.edit("[1, 2]", "[1, 2, 3]")
    preview = project.json("get", "price", "--dry-run")
    assert preview["summary"] == {"will_run": 1, "cached": 4, "unknown": 1}
    assert preview["steps"][1]["detail"].startswith("2 of 3 keys cached")


def test_one_keys_chain_ends_while_another_key_is_held_up(project):
    project.pipeline("""
        @asset(partitions={"k": partitions(["slow", "quick"])})
        def first(k):
            if k == "slow": gate()
        @asset(partitions={"k": partitions_from(first)}, cutoff=True)
        def second(k): return k
        @task(partitions={"k": partitions_from(second)})
        def third(k): trace("done", k)
    """)
    run = project.start("run", "third")
    until(lambda: project.lines("done") == ["quick"])
    (project.outside / "go").touch()
    assert run.wait() == 0


def test_a_crashed_key_costs_only_itself(project):
    project.pipeline("""
        @asset(partitions={"k": partitions(range(60))})
        def part(k):
            if k == 30 and not (OUT / "fixed").exists(): os._exit(3)
        @task(partitions={"k": partitions_from(part)})
        def send(k): trace("sent", k)
    """)
    done = project.cli("run", "send")
    assert done.returncode == 1 and "part[k=30]" in done.stderr and "RAY_" not in done.stderr
    assert sorted(map(int, project.lines("sent"))) == [k for k in range(60) if k != 30]
    (project.outside / "fixed").touch()
    assert project.executed("part") == 1


def test_no_task_runs_twice_when_artifacts_vanish_during_a_run(project):
    project.pipeline("""
        import shutil
        @asset()
        def names(): return ["a", "b"]
        @asset(partitions={"k": partitions_from(names)})
        def part(k): return k
        @task()
        def wipe():
            trace("ran", "wipe")
            shutil.rmtree(".barca/artifacts")
            return 1
        @task(partitions={"k": partitions_from(part)}, inputs={"wipe": wipe})
        def send(k, part, wipe): trace("ran", part * wipe)
    """)
    project.executed("part")
    project.json("run", "send")
    assert sorted(project.lines("ran")) == ["a", "b", "wipe"]


def test_losses_that_come_to_light_one_by_one_are_all_made_good(project):
    """Every other link of a long chain is edited, and each hides the loss of the next behind its cutoff."""
    links = [
        f"@asset(inputs={{'x': n{n - 1}}}, cutoff=True)\ndef n{n}(x): return x + 1{' * 1' * (n % 2)}\n"
        for n in range(1, 46)
    ]
    project.pipeline("@asset()\ndef n0(): return 0\n" + "".join(links))
    assert project.value("n45") == 45
    project.edit("1 * 1", "1 // 1")
    shutil.rmtree(project.root / ".barca/artifacts")
    assert project.value("n45") == 45


def test_many_keys_are_summed_up_and_an_emptied_folder_is_noticed(project):
    project.pipeline(KEYED)
    versions = {f"s{n}": 1 for n in range(1001)}

    def summary():
        found = tick(project, versions, target="cleaned")[1]["_barca_partitions"]
        return found["keys"], found["computed"], found["cached"], found["truncated"], len(found["outputs"])

    assert summary() == (1001, 1001, 0, True, 1000)
    versions["s7"] = 2
    assert summary() == (1001, 1, 1000, False, 1)
    shutil.rmtree(project.root / ".barca/artifacts")
    assert summary() == (1001, 1001, 0, True, 1000)


def test_a_careless_product_is_refused_before_anything_runs(project):
    project.pipeline("""
        @sensor()
        def poll(): trace("ran")
        @asset(partitions={"a": partitions(range(3000)), "b": partitions(range(3000))}, inputs={"_p": poll})
        def cell(a, b, _p): pass
    """)
    error = project.error("get", "cell")
    assert (error["code"], project.lines("ran")) == (2, [])
    assert "5,000,000" in error["error"]


def test_a_numpy_flag_is_a_flag(project):
    project.pipeline("""
        import numpy as np
        @sensor()
        def newer(): return np.int64(2) > 1
        @sensor()
        def same(): return np.int64(2) < 1, "etag"
        @asset(inputs={"_newer": newer, "same": same})
        def load(_newer, same): return same
    """)
    assert project.value("load") == "etag"
    assert project.executed("load") == 3
