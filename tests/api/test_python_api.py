"""The Python API, called from this test process and from scripts."""

import asyncio
import datetime
import importlib.util
import os
import pickle
import shutil
import signal
import subprocess
import sys
import textwrap
import traceback
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pandas as pd
import pexpect
import pytest
from support.harness import until

import barca

SHOP = """
import dataclasses
import duckdb, pandas as pd, polars as pl, pyarrow as pa

@dataclasses.dataclass
class Rate:
    percent: int

@asset()
def rows():
    print("counting")
    return [1, 2, 2**70]

@asset()
def in_pandas(): return pd.DataFrame({"n": [1, 2]}, index=pd.Index(["a", "b"], name="shop"))

@asset()
def in_polars(): return pl.DataFrame({"n": [1, 2]})

@asset()
def in_arrow(): return pa.table({"n": [1, 2]})

@asset()
def as_scan(): return pl.LazyFrame({"n": [1, 2]})

@asset()
def as_relation(): return duckdb.sql("select 1 as n")

@asset(serializer="csv")
def as_csv(): return pl.DataFrame({"n": [1, 2]})

@asset()
def rate(): return Rate(19)

@asset(partitions={"day": daily("2027-01-01", "2027-01-04")})
def sales(day): return pl.DataFrame({"day": [str(day)]})

@task(inputs={"rows": rows})
def send(rows):
    trace("sent")
    return pl.DataFrame({"sent": [len(rows)]})
"""
FAILING = """
import threading

class Declined(LookupError):
    def __init__(self, card, *, code):
        super().__init__(f"card {card} was declined")
        self.code, self.lock = code, threading.Lock()

@asset()
def builtin(): open("absent.csv")

@asset()
def own(): raise Declined("visa", code=51)

@asset()
def local():
    class Odd(KeyError): pass
    raise Odd("k")

@asset(timeout_seconds=0.2)
def slow(): time.sleep(30)

@asset()
def crash(): os._exit(7)

@task()
def nested():
    import barca
    barca.get("builtin")
"""


@pytest.fixture
def inside(project, monkeypatch):
    """Makes this process the project's user. Call it once the project is written and its variables set."""

    def enter():
        monkeypatch.chdir(project.root)
        for name in os.environ.keys() - project.env.keys() - {"PYTEST_CURRENT_TEST"}:
            monkeypatch.delenv(name)
        for name, value in project.env.items():
            monkeypatch.setenv(name, value)
        spec = importlib.util.spec_from_file_location("pipeline", project.root / "pipeline.py")
        monkeypatch.setitem(sys.modules, "pipeline", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return enter


def python(project, *arguments, cwd=None, **env):
    options = {"cwd": cwd or project.root, "env": project.env | env, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-W", "error", *arguments], timeout=120, **options)


def failure(*arguments, call=barca.get, **options):
    with pytest.raises(barca.BarcaError) as caught:
        call(*arguments, **options)
    return caught.value


def check_types(shop, **where):
    tables = [shop.in_pandas, shop.in_polars, shop.in_arrow, shop.as_scan, shop.as_relation, shop.as_csv]
    got = barca.get([*tables, shop.rows, shop.rate, shop.sales], **where)
    assert [type(got[each.__name__]) for each in tables] == [type(each()) for each in tables]
    pd.testing.assert_frame_equal(got["in_pandas"], shop.in_pandas())
    assert got["as_scan"].collect().equals(got["in_polars"]) and got["as_csv"].equals(shop.as_csv())
    assert got["as_relation"].fetchall() == [(1,)]
    assert got["rows"] == [1, 2, 2**70] and len(got["sales"]) == 4
    assert barca.get(shop.rate, **where) == shop.Rate(19)
    sales = barca.get(shop.sales, partition={"day": [datetime.date(2027, 1, 2)]}, **where)
    assert {key: frame.item() for key, frame in sales.items()} == {"day=2027-01-02": "2027-01-02"}
    assert barca.run(shop.send, **where).to_dicts() == [{"sent": 3}]


def test_a_function_gives_what_it_returned_and_a_name_what_the_original_gave(project, inside, capsys):
    project.pipeline(SHOP)
    shop = inside()
    check_types(shop)
    assert "[pipeline.py:rows] counting" in capsys.readouterr().err

    assert barca.get("in_polars", "pipeline.py").equals(pd.DataFrame({"n": [1, 2]}))
    assert barca.get("in_pandas", Path("."), reader="polars").columns == ["shop", "n"]
    assert list(barca.get("sales", partition="day=2027-01-01..2027-01-02")) == [
        "day=2027-01-01",
        "day=2027-01-02",
    ]
    assert barca.get("rows,rate") == {"rows": [1, 2, 2**70], "rate": shop.Rate(19)}
    assert barca.get("row?") == {"rows": [1, 2, 2**70]}
    assert list(barca.get("row?", output="path")) == ["rows"]
    assert barca.get(["rows"], refresh=[shop.rows], quiet=True) == {"rows": [1, 2, 2**70]}
    assert "counting" not in capsys.readouterr().err
    assert barca.run("send", "pipeline.py", refresh=["rows"], cascade=False)["sent"].tolist() == [3]
    assert project.lines("sent") == ["x", "x"]

    assert barca.get(shop.rows, dry_run=True, env="other")["summary"]["will_run"] == 1
    assert barca.get(shop.rows, output="json")["steps_executed"] == 0
    path = Path(barca.get(shop.rate, output="path"))
    path.write_bytes(pickle.dumps(shop.Rate(91)))
    assert barca.get(shop.rate) == shop.Rate(19)  # a changed file is computed again

    assert barca.plan("pipeline.py") == project.json("plan", "pipeline.py")
    assert barca.status() == project.json("status")
    assert [node["name"] for node in barca.status(shop.send, state="cached")["nodes"]] == ["rows"]
    assert barca.stats("rows", "pipeline.py") == barca.stats(shop.rows) == project.json("stats", "rows")
    assert barca.history(3) == project.json("history", "--limit", "3")["runs"]
    (sent, _) = barca.history(target="send", since=datetime.timedelta(hours=1))
    assert barca.history(run_id=sent["run_id"])["run"] == sent


def test_sql_gives_a_frame_and_leaves_the_callers_duckdb_alone(project, inside, monkeypatch):
    project.pipeline("@asset()\ndef orders(): return [{'n': 1}, {'n': 2}]")
    project.write("notes/factor.csv", "factor\n10\n")
    barca.get(inside().orders)
    monkeypatch.chdir("notes")
    duckdb.sql("create or replace temp view mine as select 42")
    total = barca.sql("select sum(n * factor) as total from orders, 'factor.csv'")
    assert total.to_dict("list") == {"total": [30]} and total["total"].dtype == "int64"
    assert duckdb.sql("from mine").fetchall() == [(42,)]
    assert barca.sql("from range(500)", reader="polars").height == 500
    assert barca.sql("select 1 as a, 2 as a from range(9)", limit=2, reader="arrow").shape == (2, 2)
    usual = "select 2 ** 0.5 as x, 1.5, date '2027-01-02', 'é', 1::hugeint << 70, null::int"
    for query in (usual, f"{usual}, interval 1 day as i, [1] as l", "select 1 as n where false"):
        expected = duckdb.sql(query).to_arrow_table()
        assert barca.sql(query, reader="arrow").equals(expected)
    assert barca.sql("describe orders")["column_name"].tolist() == ["n"]
    assert barca.sql("select status from barca.runs")["status"].tolist() == ["success"]
    assert barca.sql("set threads = 1").empty
    assert "no view named 'nothing'" in failure("from nothing", call=barca.sql).message


def test_every_key_is_returned_however_many_and_wherever_it_is(project, inside):
    project.env["BARCA_REMOTE_URI"] = str(project.outside / "store")
    project.pipeline("""
        @asset(partitions={"k": partitions(range(1100))})
        def square(k): return k * k
    """)
    square = inside().square
    expected = {f"k={k}": k * k for k in range(1100)}
    assert barca.get(square) == expected
    shutil.rmtree(project.root / ".barca/artifacts/pipeline.py--square_k_500")
    assert barca.get(square) == expected
    assert barca.history(1)[0]["steps_executed"] == 0


def test_a_failure_has_the_steps_own_exception_as_its_cause(project, inside):
    project.pipeline(FAILING)
    failing = inside()
    error = failure(failing.builtin)
    assert (error.kind, error.code, error.node) == ("step_failed", 1, "pipeline.py:builtin")
    assert type(error.__cause__) is FileNotFoundError and error.__cause__.filename == "absent.csv"
    assert 'open("absent.csv")' in "".join(traceback.format_exception(error.__cause__))
    assert pickle.loads(pickle.dumps(error)).envelope() == error.envelope()

    cause = failure("own").__cause__
    assert (type(cause), str(cause), cause.code) == (failing.Declined, "card visa was declined", 51)
    cause = failure("local").__cause__
    assert isinstance(cause, KeyError) and (type(cause).__name__, str(cause)) == ("Odd", "'k'")
    assert type(failure("slow").__cause__) is TimeoutError
    assert failure("crash").__cause__ is None
    assert "inside a step" in failure(failing.nested, call=barca.run).message


def test_mistakes_are_named(project, inside):
    project.pipeline("@asset()\ndef one(): return 1\n@task()\ndef act(): pass")
    module = inside()
    error = failure("on")
    assert (error.kind, error.node, error.traceback, error.__cause__) == ("usage", None, None, None)
    assert "Did you mean `one`?" in error.remediation
    assert "is a task" in failure(module.act).message
    assert "not found" in failure(module.trace).message
    assert "top level of a file" in failure(lambda: 1).message
    assert "as a list" in failure(module.one, module.one).remediation
    assert "3 is not a target" in failure(3).message
    assert "invalid refresh_all=" in failure("one", refresh_all="no").message
    assert "invalid limit=" in failure(-1, call=barca.history).message
    assert "invalid reader=" in failure("one", reader="panda").message
    assert "no server is configured" in failure("one", server=True).message
    with pytest.raises(TypeError, match="Did you mean `refresh`"):
        barca.get("one", refesh=["one"])


def test_threads_and_an_event_loop_share_one_computation(project, inside):
    project.pipeline("""
        @asset()
        def base():
            trace("base")
            return 10

        @asset(inputs={"base": base}, partitions={"k": partitions([1, 2, 3])})
        def scaled(k, base): return (k * base,)
    """)
    scaled = inside().scaled
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(lambda k: barca.get(scaled, partition={"k": k}), (1, 2, 3)))
        counts = list(
            pool.map(lambda k: barca.sql(f"select {k} as k", reader="arrow")["k"][0].as_py(), (1, 2))
        )
    assert got == [{"k=1": (10,)}, {"k=2": (20,)}, {"k=3": (30,)}] and counts == [1, 2]
    assert project.lines("base") == ["x"]

    async def both():
        return barca.get("base"), await asyncio.to_thread(barca.get, "base")

    assert asyncio.run(both()) == (10, 10)


def test_a_server_runs_it_and_the_values_are_the_same(project, inside, capsys):
    project.pipeline(SHOP + "@asset()\ndef broken(): return 1 / 0")
    url = project.serve().url
    shop = inside()
    check_types(shop, server=url)
    assert "[pipeline.py:rows] counting" in capsys.readouterr().err
    assert {run["triggered_by"] for run in barca.history(None, server=url)} == {"api"}
    assert type(failure(shop.broken, server=url).__cause__) is ZeroDivisionError
    assert barca.status(shop.rows, server=url)["nodes"][0]["cache"]["state"] == "cached"
    assert "cannot go with" in failure("rows", server=url, local=True).message


def test_links_to_a_result_and_to_any_object(project, inside, s3):
    project.env |= s3
    project.pipeline("@asset()\ndef one(): return 1")
    link = barca.get(inside().one, output="url", expires=datetime.timedelta(minutes=5))
    with urllib.request.urlopen(link) as response:
        assert response.read() == b"1"
    stored = barca.get("one", output="path").partition("/.barca/")[2]
    uri = f"{s3['BARCA_REMOTE_URI']}/default/{stored}"
    with urllib.request.urlopen(barca.signed_url(uri, expires=60)) as response:
        assert response.read() == b"1"
    assert "no object" in failure(f"{uri}x", call=barca.signed_url).message


SCRIPT = """
import dataclasses, barca

@dataclasses.dataclass
class Total:
    cents: int

@asset()
def total(): return Total(3)

{guard}
    assert barca.get(total) == Total(3)
    print("right")
"""


def test_a_script_may_hold_its_own_assets_if_it_has_the_guard(project):
    project.pipeline(SCRIPT.format(guard="if True:"), "jobs/my-script.py")
    done = python(project, "jobs/my-script.py")
    assert done.returncode == 1 and 'under `if __name__ == "__main__":`' in done.stderr
    assert len(project.json("history")["runs"]) == 1

    project.edit("if True:", 'if __name__ == "__main__":', "jobs/my-script.py")
    done = python(project, project.root / "jobs/my-script.py", cwd=project.outside)
    assert done.stdout == "right\n", done.stderr
    assert project.executed("total") == 0  # the command and the API share results


def test_the_caller_is_left_as_it_was_and_a_cached_call_starts_no_engine(lone_project):
    project = lone_project
    project.pipeline("""
        import signal, sys
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        os.environ["SET_AT_IMPORT"] = "1"
        sys.path.append("/nowhere")
        class Box:
            size = 1

        @asset()
        def box(): return Box()

        @asset()
        def one(): return 1
    """)
    watched = """
        import os, signal, sys, barca
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            paths = os.getcwd(), sys.path[:], sys.meta_path[:]
            return paths, dict(os.environ), handlers, os.listdir("/dev/fd")
        before, sys.dont_write_bytecode = state(), False
        assert barca.get("box").size == barca.get("one") == 1
        written = os.stat("pipeline.py").st_mtime
        with open("pipeline.py", "r+") as file:
            text = file.read().replace("size = 1", "size = 2")
            file.seek(0), file.write(text)
        os.utime("pipeline.py", (written, written))  # to a .pyc, as if within the same second
        assert barca.get("box").size == 2
        assert state() == before and "ray" not in sys.modules and "lmdb" not in sys.modules
    """
    done = python(project, "-P", "-c", textwrap.dedent(watched))
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr

    project.cli("engine", "stop")
    assert python(project, "-c", "import barca; print(barca.get('one'))").stdout == "1\n"
    assert not list(Path(project.env["BARCA_ENGINE_DIR"]).iterdir())
    assert python(project, "-c", "import barca; print(barca.get('one'), barca.get('one'))").stdout == "1 1\n"
    until(lambda: project.json("engine", "status")["running"])


def test_a_cached_call_imports_next_to_nothing(project):
    project.pipeline("@asset()\ndef one(): return 1")
    project.executed("one")
    listing = "import sys, barca; {}; print(*sys.modules)"
    bare, used = (
        python(project, "-c", listing.format(call)).stdout.split() for call in (0, "barca.get('one')")
    )
    assert "barca.api" not in bare
    assert {name for name in set(used) - set(bare) if not name.startswith("barca.")} <= {
        "_socket",
        "__future__",
    }


def test_ctrl_c_in_a_terminal_cancels_the_run(project):
    project.pipeline("""
        @asset()
        def stuck():
            try:
                gate()
            finally:
                trace("cleaned")
    """)
    script = (
        "import barca\ntry: barca.get('stuck')\nexcept KeyboardInterrupt: print(barca.history()[0]['status'])"
    )
    child = pexpect.spawn(
        sys.executable,
        ["-c", script],
        cwd=project.root,
        env=project.env | {"TERM": "xterm"},
        encoding="utf-8",
        timeout=60,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    child.expect(r"0/1 steps +\S+ +stuck")
    until((project.outside / "waiting").exists)
    child.sendintr()
    assert child.read().strip().endswith("cancelled")
    child.close()
    assert project.lines("cleaned") == ["x"]


def test_a_type_checker_knows_what_comes_back(tmp_path):
    (tmp_path / "use.py").write_text(
        textwrap.dedent("""
        from typing import Any, assert_type
        import barca

        @barca.asset()
        def total() -> int: return 1

        @barca.task
        async def send() -> str: return ""

        assert_type(barca.get(total, refresh_all=True, env="test"), int)
        assert_type(barca.get(total, partition={"k": 1}), dict[str, int])
        assert_type(barca.get(total, dry_run=True), Any)
        assert_type(barca.get("total"), Any)
        assert_type(barca.run(send), str)
        assert_type(barca.history(3), list[dict[str, Any]])
        barca.get(total, refesh_all=True)  # type: ignore[call-overload]
        barca.gett  # type: ignore[attr-defined]
        """)
    )
    # With no packages, since following pandas and Ray would take a minute.
    flags = ["--strict", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "use.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(Path(barca.__file__).parent.parent)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


def test_ctrl_c_ends_a_query_also_once_polars_has_its_own_handler(project):
    project.pipeline("@asset()\ndef one(): return 1")
    project.executed("one")
    script = """
        import glob, os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import barca, polars

        def interrupt():
            while not glob.glob("begun.csv"):
                time.sleep(0.02)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt, daemon=True).start()
        endless = "select max(hash(range)) from range(1e12::bigint)"
        try:
            barca.sql(f"copy (select 1) to 'begun.csv'; {endless}", reader="polars")
        except KeyboardInterrupt:
            print(barca.get("one"))
    """
    done = python(project, "-c", textwrap.dedent(script))
    assert done.stdout == "1\n", done.stderr
