"""Files that steps write: a writer runs again when its file matters and is no longer as steps left it."""

import os
import shutil
import tempfile
from pathlib import Path

import duckdb
import pytest
from support.harness import Project
from support.staleness import sql, stale, steps

WRITERS = """
import duckdb, h5py, logging, subprocess, tempfile, polars as pl
def put(name): Path(name).write_text("1")
def h5(name):
    with h5py.File(name, "w") as file: file["n"] = [1]
def staged(name):
    Path(name + ".new").mkdir()
    put(name + ".new/weights")
    shutil.rmtree(name, ignore_errors=True)
    os.rename(name + ".new", name)
def scratch():
    put(name := tempfile.mkdtemp() + "/x")
    trace("scratch", Path(name).read_text() and Path(name).parent)
def logs():
    logging.getLogger("own").addHandler(handler := logging.FileHandler("messages"))
    handler.close()
    put("run.log")
import shutil
"""


def test_a_file_matters_if_the_result_names_it_a_step_reads_it_or_nothing_is_returned(project, tmp_path):
    writes = {
        "named": "put('named.txt') or {'path': 'named.txt'}",
        "as_path": "put('as_path.txt') or Path('as_path.txt')",
        "in_table": "put('in_table.txt') or pl.DataFrame({'path': ['in_table.txt']})",
        "folder": "staged('folder') or 'folder'",
        "nothing": "put('nothing.txt')",
        "native": "h5('native.h5')",
        "child": "subprocess.run('echo 1 > child.txt', shell=True) and None",
        "dataset": "pl.DataFrame({'k': [1], 'n': [1]}).write_parquet('dataset', partition_by='k')",
        "far": f"put('{tmp_path}/far.txt')",
        "counted": "put('counted.txt') or 1",
    }
    others = {"incidental": "put('incidental.txt') or 1", "logged": "logs()", "temporary": "scratch()"}
    reader = "@asset(inputs={'n': counted})\ndef reader(n): return Path('counted.txt').read_text()"
    project.pipeline(steps(writes | others, WRITERS) + reader)
    project.executed()
    assert stale(project) == {}
    files = [path for path in project.root.rglob("*") if path.is_file() and ".barca" not in path.parts]
    files = [tmp_path / "far.txt", *(path for path in files if path.suffix not in (".py", ".toml"))]
    for path in files:
        path.unlink()
    shutil.rmtree(project.lines("scratch")[0])
    assert stale(project).keys() == {*writes, "reader"}
    project.executed()
    assert {path.name for path in files if not path.exists()} == {"incidental.txt", "messages", "run.log"}
    (project.root / "named.txt").write_text("2")
    assert stale(project) == {"named": ["written file named.txt"]}
    assert project.executed() == 1, "the same file is made again, so nothing below it runs"


def test_a_log_or_a_temporary_file_that_another_step_reads_is_put_back(project):
    temporary = Path(tempfile.gettempdir(), f"barca-export-{os.getpid():06}.txt")
    (project.root / "logs").mkdir()
    project.pipeline(f"""
        def copy(name): Path(name).write_text(Path("n.txt").read_text())
        @asset()
        def logged(): copy("logs/day.json")
        @asset()
        def exported(): copy("{temporary}")
        @asset()
        def unread(): copy("logs/run.txt")
        @asset(inputs={{"_l": logged, "_e": exported, "_u": unread}})
        def v(_l, _e, _u): return Path("logs/day.json").read_text() + Path("{temporary}").read_text()
    """)
    for n in "12":
        project.write("n.txt", n)
        assert project.value("v") == n + n
    project.write("n.txt", "1")
    assert stale(project).keys() == {"logged", "exported", "v"}
    assert project.value("v") == "11"
    temporary.unlink()


def test_the_listing_that_removes_a_folder_is_no_dependency(project):
    project.write("inbox/a", "1")
    project.write("queue/a", "")
    project.write("build/old/a", "")
    project.write("staged/a", "")
    project.pipeline("""
        import shutil
        def empty(name): shutil.rmtree(name), os.mkdir(name)
        @asset()
        def taken(): return [[path.read_text() for path in Path("inbox").iterdir()], empty("inbox")][0]
        @asset()
        def named(): return os.path.isdir("queue") and [os.listdir("queue"), shutil.rmtree("queue")][0]
        @asset()
        def cleaned(): empty("build"), os.system("mkdir new; rm -r staged; mv new staged")
        @asset(inputs={"_c": cleaned})
        def built(_c): Path("build/old").mkdir(), Path("build/old/b").touch(), Path("staged/b").touch()
    """)
    assert [project.executed() for _ in range(2)] == [4, 0]
    project.write("inbox/b", "2")
    project.write("queue/b", "")
    assert (project.value("taken"), project.value("named")) == (["2"], ["b"])


def test_environments_that_write_one_file_each_put_theirs_back(project):
    project.pipeline("""
        @asset()
        def model(): return Path("model.txt").write_text(os.environ["BARCA_ENV"]) and "model.txt"
    """)
    for env, executed in ("prod", 1), ("dev", 1), ("prod", 1), ("prod", 0):
        assert project.executed("model", "--env", env) == executed
        assert (project.root / "model.txt").read_text() == env


WAREHOUSE = """
    import {library}
    def run(query):
        connection = {library}.connect("wh.db"{options})
        rows = connection.execute(query).fetchall()
        connection.close()
        return rows
    def table(name, query): run(f"drop table if exists {{name}}"), run(f"create table {{name}} as {{query}}")
    @asset()
    def staged(): table("staged", "select sum(n) as n from raw")
    @asset(inputs={{"_s": staged}})
    def factor(_s): return int(run("select n from staged")[0][0])
    @asset(inputs={{"f": factor}}, partitions={{"k": partitions(["a", "b", "c"])}})
    def mart(k, f): table(k, f"select {{f}} * 10 as n")
    @asset(inputs={{"_s": staged}})
    def other(_s): table("other", "select n + 100 as n from staged")
    @asset(inputs={{"_m": collect(mart), "_o": other}})
    def report(_m, _o): return int(run("select a.n + other.n from a, other")[0][0])
"""


@pytest.mark.parametrize(
    ("library", "options", "workers"), [("duckdb", "", "1"), ("sqlite3", ", 60, isolation_level=None", "2")]
)
def test_writers_of_one_database_settle_and_see_reverts_and_outside_changes(
    project, library, options, workers
):
    def outside(statement):
        if library == "sqlite3":
            sql(project.root / "wh.db", statement)
            return
        with duckdb.connect(project.root / "wh.db") as connection:
            connection.execute(statement)

    def settled():
        """A step that only reads the database looks once more after the others have written to it."""
        value = project.value("report")
        assert project.executed("report") <= 1 and project.executed("report") == 0
        return value

    project.env["BARCA_POOL_SIZE"] = workers
    outside("create table raw as select 1 as n")
    project.pipeline(WAREHOUSE.format(library=library, options=options))
    assert settled() == 111
    project.edit("n + 100", "n + 200")
    assert set(stale(project)) == {"other", "report"}
    assert settled() == 211
    project.edit("n + 200", "n + 100")
    assert settled() == 111
    outside("insert into raw values (1)")
    assert settled() == 122
    outside("drop table a")
    assert settled() == 122


def test_a_write_that_was_left_in_a_journal_is_missed_when_it_is_undone(project):
    """Undoing it gives the database's own file the very bytes that it had when the step ended."""
    project.env["BARCA_POOL_SIZE"] = "1"
    sql(project.root / "wh.db", "pragma journal_mode = wal; create table t(n)")
    project.pipeline("""
        import sqlite3
        DB = sqlite3.connect("wh.db", isolation_level=None)
        @asset()
        def first(): DB.execute("insert into t select 1 where not exists (select * from t where n = 1)")
        @asset(inputs={"_f": first})
        def closed(_f): DB.close()
    """)
    empty = (project.root / "wh.db").read_bytes()
    project.executed("closed")
    assert "first" not in stale(project)
    (project.root / "wh.db").write_bytes(empty)
    assert stale(project)["first"] == ["written file wh.db"]


@pytest.mark.parametrize(
    "write",
    [
        "frame.write_parquet('dataset', partition_by='k')",
        "frame.to_pandas().to_parquet('dataset', partition_cols=['k'], basename_template='{i}.parquet')",
    ],
)
def test_each_key_that_adds_to_a_dataset_answers_for_its_own_files(project, write):
    project.pipeline(f"""
        import polars as pl
        @asset(partitions={{"k": partitions(list("abcdefgh"))}})
        def part(k):
            frame = pl.DataFrame({{"k": [k], "n": [1]}})
            {write}
    """)
    assert [project.executed("part") for _ in range(2)] == [8, 0]
    for key in "ab":
        shutil.rmtree(project.root / f"dataset/k={key}")
    assert [project.executed("part") for _ in range(2)] == [2, 0]


def test_a_step_that_adds_to_a_dataset_and_reads_it_sees_the_files_of_others(project):
    project.pipeline("""
        import polars as pl
        @asset()
        def rows():
            pl.DataFrame({"k": ["a"], "n": [1]}).write_parquet("dataset", partition_by="k")
            return len(pl.read_parquet("dataset"))
    """)
    assert (project.value("rows"), project.executed("rows")) == (1, 0)
    shutil.copytree(project.root / "dataset/k=a", project.root / "dataset/k=b")
    assert (project.value("rows"), project.executed("rows")) == (2, 0)


def test_a_connection_that_stays_open_settles(project):
    project.env["BARCA_POOL_SIZE"] = "1"
    project.pipeline("""
        import duckdb
        DB = duckdb.connect("wh.duckdb")
        @asset()
        def first(): DB.execute("create or replace table a as select 1 n")
        @asset(inputs={"_f": first})
        def second(_f): DB.execute("create or replace table b as select n + 1 n from a")
        @asset(inputs={"_s": second})
        def v(_s): return DB.execute("from b").fetchall()[0][0]
    """)
    assert (project.value("v"), project.executed("v")) == (2, 0)
    project.edit("select 1 n", "select 5 n")
    assert (project.value("v"), project.executed("v")) == (6, 0)
    project.edit("select 5 n", "select 1 n")
    project.edit("[0][0]", "[0][0] + 0")
    assert (project.value("v"), project.executed("v")) == (2, 0)


def test_steps_that_overwrite_one_working_file_do_not_rerun_each_other(project):
    project.env["BARCA_POOL_SIZE"] = "1"
    project.pipeline("""
        @asset(partitions={"k": partitions(["a", "b", "c"])})
        def part(k):
            Path("work.txt").write_text(k)
            trace("ran", Path("work.txt").read_text())
    """)
    assert [project.executed("part") for _ in range(2)] == [3, 0]


def test_a_result_with_the_projects_path_is_not_served_to_a_copy(project, tmp_path):
    project.write("n.txt", "1")
    results = {
        "text": "os.path.abspath('n.txt')",
        "path": "Path(__file__).with_name('n.txt')",
        "frame": "pd.DataFrame({'path': [os.path.abspath('n.txt')]})",
        "nested": "pl.DataFrame({'paths': [[os.path.abspath('n.txt')]]})",
    }
    project.pipeline(steps(results | {"relative": "'n.txt'"}, "import pandas as pd, polars as pl"))
    project.executed(",".join([*results, "relative"]))
    copy = Project(tmp_path / "copy", project.env["BARCA_ENGINE_DIR"])
    shutil.copytree(project.root, copy.root, dirs_exist_ok=True)
    assert stale(project) == {}
    assert stale(copy) == {name: ["location of the project"] for name in results}
    copy.close()
