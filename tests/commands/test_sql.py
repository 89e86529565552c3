"""`barca sql` shows current results and history, exactly, and runs nothing."""

import json
import shutil
import signal
from decimal import Decimal

from support.harness import until


def rows(project, query, *flags):
    return [tuple(row.values()) for row in project.json("sql", query, *flags)["rows"]]


def test_a_partitioned_view_holds_its_current_keys_and_says_when_it_is_stale(project):
    project.pipeline("""
        import polars as pl
        KEYS = ["emea", "it's [1]*", "old"]
        @asset(partitions={"region": partitions(KEYS)})
        def sales(region): return pl.DataFrame({"amount": [len(region), 10]})

        @asset(partitions={"region": partitions(KEYS)})
        def notes(region): return {"partition": region[0]}
    """)
    assert rows(project, "select count(*) from barca.runs") == [(0,)]
    assert not (project.root / ".barca").exists()
    project.executed()
    query = "select s.partition, sum(amount), min(n.partition) from sales s join notes n"
    query += " on s.partition = _partition group by 1 order by 1"
    kept = [("region=emea", 14, "e"), ("region=it's [1]*", 19, "i")]
    assert rows(project, query) == [*kept, ("region=old", 13, "o")]

    project.edit('"old"', '"new"')
    project.edit("10]", "20]")
    done = project.cli("sql", query)
    assert [tuple(row.values()) for row in json.loads(done.stdout)["rows"]] == kept
    assert "'sales' is stale (" in done.stderr and "1 of its keys has no rows yet" in done.stderr
    assert "Run `barca get sales`" in done.stderr
    assert rows(project, "select name, state, partitions_missing from barca.nodes order by 1") == [
        ("notes", "partial", 1),
        ("sales", "stale", 3),
    ]


def test_no_digit_and_no_column_is_lost(project):
    project.pipeline("""
        import datetime, decimal
        import pandas as pd
        import polars as pl

        @asset()
        def indexed(): return pd.DataFrame({"id": [1, 2, 3], "v": [4, 5, 6]}).set_index("id")

        @asset(partitions={"k": partitions([0, 1])})
        def filtered(k): return pd.DataFrame({"v": [4, 5, 6]}).iloc[[2, 0, 1] if k else slice(1)]

        @asset(partitions={"k": partitions([0, 1, 2])})
        def unlike(k): return pl.DataFrame([{"n": None}, {"n": 2**60 + 1}, {"s": "007"}][k:k + 1])

        @asset()
        def documents(): return [{"n": 2**70 + 1, "mixed": 2**60 + 1, "day": "2026-01-02"}, {"mixed": 0.5}]

        @asset()
        def plain(): return {"day": datetime.date(2026, 1, 2), "d": decimal.Decimal("0.10000000000000000001")}

        @asset(serializer="pickle")
        def pickled(): return pd.DataFrame({"v": [7]})

        @asset(name='a "b".csv', serializer="csv")
        def odd(): return pl.DataFrame({"zip": ["007"]})
    """)
    project.executed()
    names = ("indexed", "filtered", "unlike", "documents", "plain", "pickled", '"a ""b"".csv"')
    query = "select " + ", ".join(f"(select list(t order by t) from {name} t)" for name in names)
    (found,) = json.loads(project.cli("sql", query).stdout, parse_float=Decimal)["rows"]
    assert list(found.values()) == [
        [{"id": 1, "v": 4}, {"id": 2, "v": 5}, {"id": 3, "v": 6}],
        [{"v": 4, "partition": "k=0", "k": 0}, *({"v": v, "partition": "k=1", "k": 1} for v in (4, 5, 6))],
        [
            {"n": 2**60 + 1, "s": None, "partition": "k=1", "k": 1},
            {"n": None, "s": "007", "partition": "k=2", "k": 2},
            {"n": None, "s": None, "partition": "k=0", "k": 0},
        ],
        [{"n": 2**70 + 1, "mixed": 2**60 + 1, "day": "2026-01-02"}, {"n": None, "mixed": 0.5, "day": None}],
        [{"day": "2026-01-02", "d": Decimal("0.10000000000000000001")}],
        [{"v": 7}],
        [{"zip": "007"}],
    ]


def test_each_dimension_is_a_column_of_its_keys_type(project):
    project.pipeline("""
        import datetime, polars as pl
        KEYS = {
            "day": partitions([datetime.date(2026, 1, 2)]),
            "at": partitions([datetime.datetime(2026, 1, 2, 3)]),
            "open": partitions([False]),
            "mixed": partitions([1, "a,b=c"]),
            "shop": partitions([7]),
        }
        @asset(partitions=KEYS)
        def frames(**key): return pl.DataFrame({"SHOP": ["its own"]})
        @asset(partitions=KEYS)
        def dicts(**key): return {"SHOP": "its own"}
    """)
    assert project.json("get", "*s")["targets"].keys() == {"frames", "dicts"}
    for view in "frames", "dicts":
        query = f'select day + 1 as next, hour("at") as hour, open, mixed, shop from {view}'
        assert [list(row.values()) for row in project.json("sql", query)["rows"]] == [
            ["2026-01-03", 3, False, mixed, "its own"] for mixed in ("1", "a,b=c")
        ]


def test_only_named_views_are_opened_and_each_error_has_its_fix(project):
    project.pipeline("""
        @asset()
        def runs(): return [1, 2]
        @asset()
        def blob(): return range
        @asset()
        def never(): return ["a"]
        @asset(partitions={"k": partitions_from(never)})
        def derived(k): return k
        @asset()
        def twin(): return 1
        @asset()
        def broken(): return 1 / 0
    """)
    project.pipeline("@asset()\ndef twin(): return 2", "other.py")
    project.error("get", "runs,blob,other.py:twin,broken")
    assert rows(project, "select json as never, 'blob' from RUNS") == [(1, "blob"), (2, "blob")]
    assert rows(project, 'from "other.py:twin"') == rows(project, "from twin", "other.py") == [(2,)]
    assert [name for (name,) in rows(project, "show tables")] == [
        *("blob", "other.py:twin", "runs", "barca.materializations", "barca.nodes", "barca.runs")
    ]
    history = "select files, failure.node, m.error_type from barca.runs join barca.materializations m"
    assert rows(project, f"{history} using (run_id) where m.status = 'failed'") == [
        (["other.py", "pipeline.py"], "pipeline.py:broken", "ZeroDivisionError")
    ]
    shutil.rmtree(project.root / ".barca/artifacts/pipeline.py--runs")
    for query, said, fix in [
        ("from never", "'never' has no result yet", "Run `barca get never --env default`"),
        ("from derived", "not known until 'never' has run", "barca get derived"),
        ("from blob", "its result is a pickled type", "Return a table"),
        ("from twin", 'could be "other.py:twin", "pipeline.py:twin"', "Give the full id"),
        ("from rusn", "no view named 'rusn'", "Did you mean `runs`?"),
        ("from runs", "missing or damaged", "barca get runs"),
        ("select 'Z\udcfcrich'", "not valid UTF-8", "Convert it"),
        ("selec 1", "syntax error", "Views: blob"),
    ]:
        error = project.error("sql", query, "--env", "default")
        assert error["code"] == 2 and said in error["error"] and fix in error["remediation"], error


def test_limits_text_and_files(project):
    project.pipeline("@asset()\ndef v(): return 1")
    result = project.json("sql", "from range(20000)")
    assert (len(result["rows"]), result["total"], result["truncated"]) == (100, 20000, True)
    assert len(rows(project, "from range(200)", "--all")) == 200
    done = project.cli(
        "sql", "from (values (1, e'a\\nb'), (200, null), (3, 'c')) t(n, s)", "--pretty", "-l", "2"
    )
    assert done.stdout == "  n  s\n  1  a\\nb\n200  NULL\n" and "showing 2 of 3 rows" in done.stderr
    (project.root / "sub").mkdir()
    copy = "copy (select current_setting('autoinstall_known_extensions') as a) to 'a.csv'"
    assert project.cli("sql", copy, cwd=project.root / "sub").returncode == 0
    assert (project.root / "sub/a.csv").read_text() == "a\nfalse\n"


def test_ctrl_c_ends_a_query(project):
    project.pipeline("@asset()\ndef v(): return 1")
    query = project.start(
        "sql", "copy (select 1) to 'begun'; select sum(hash(range)) from range(1e15::bigint)"
    )
    until((project.root / "begun").exists)
    query.send_signal(signal.SIGINT)
    assert query.wait(40) == 130


def test_results_that_only_the_store_has_are_fetched(project):
    project.env["BARCA_REMOTE_URI"] = str(project.outside / "store")
    project.pipeline("""
        @asset(partitions={"k": partitions([1, 2])})
        @sink("v.json")
        def v(k): return {"n": k}
    """)
    project.executed()
    shutil.rmtree(project.root / ".barca/artifacts")
    assert rows(project, "from v") == [(1, "k=1", 1), (2, "k=2", 2)]
    shutil.rmtree(project.root / ".barca/artifacts")
    (project.root / "v_k_2.json").unlink()
    assert (project.executed(), (project.root / "v_k_2.json").read_text()) == (0, '{"n":2}')
