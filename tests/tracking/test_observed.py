"""What counts towards a result with nothing declared, through the real command."""

import json
import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing

import duckdb
import pytest
from support.harness import Project, until
from support.staleness import sql, stale, steps

from barca.planner.observed import signature


@pytest.fixture
def project(project):
    """One worker, so that every step meets whatever an earlier one left in memory."""
    project.env["BARCA_POOL_SIZE"] = "1"
    return project


def test_each_way_to_a_file_counts_and_reruns_only_its_reader(project):
    reads = {
        "at_import": "AT_IMPORT",
        "helper": "text('helper.txt')",
        "thread": "ThreadPoolExecutor().submit(text, 'thread.txt').result()",
        "branch": "parallel_map(text, ['branch.txt'])[0]",
        "coroutine": "asyncio.run(asyncio.to_thread(text, 'coroutine.txt'))",
        "absolute": "text(Path(__file__).parent / 'sub' / '..' / 'absolute.txt')",
        "child": "subprocess.check_output(['cat', 'child.txt'], text=True)",
    }
    for name in reads:
        project.write(f"{name}.txt", "1")
    project.write("sub/keep", "")
    prelude = """
import asyncio, subprocess
from concurrent.futures import ThreadPoolExecutor
def text(name): return Path(name).read_text()
AT_IMPORT = text("at_import.txt")"""
    project.pipeline(steps({"nothing": "'2'"} | reads, prelude))
    project.executed("every")
    for name in reads:
        project.write(f"{name}.txt", "1")
    assert stale(project) == {}
    for name in reads:
        project.write(f"{name}.txt", "2")
    assert stale(project) == {name: [f"file {name}.txt"] for name in reads}
    assert set(project.value("every").values()) == {"2"}


def test_listings_absent_files_sizes_and_times_count(project):
    project.write("data/a.csv", "n\n1\n")
    project.write("log.txt", "x")
    reads = {
        "listed": "len(list(Path('data').glob('*.csv')))",
        "native": "duckdb.sql(\"select count(*) from 'data/*.csv'\").fetchall()[0][0]",
        "exists": "os.path.exists('local.toml')",
        "folder": "len(glob.glob('later/*'))",
        "size": "os.path.getsize('log.txt')",
        "status": "Path('log.txt').stat().st_size",
        "modified": "Path('log.txt').stat().st_mtime > 1000",
        "present": "Path('log.txt').is_file()",
    }
    project.pipeline(steps(reads, "import duckdb, glob"))
    project.executed("every")
    os.utime(project.root / "log.txt", (5, 5))
    assert stale(project) == {"modified": ["file log.txt"]}
    assert project.value("modified") is False
    for name in "data/b.csv", "local.toml", "later/x", "log.txt":
        project.write(name, "n\n2\n")
    assert "present" not in stale(project)
    assert list(project.value("every").values()) == [2, 2, True, 1, 4, 4, True, True]
    (project.root / "data/a.csv").unlink()
    assert stale(project) == {
        "listed": ["files data/*.csv"],
        "native": ["file data/a.csv", "files data/*.csv"],
    }


def test_links_are_followed_and_a_virtual_environment_is_not_watched(project, tmp_path):
    (project.outside / "n.txt").write_text("1")
    (project.root / "mounted").symlink_to(project.outside)
    (project.root / "current.txt").symlink_to("v1.txt")
    (tmp_path / "shortcut").symlink_to(project.root)
    package = ".venv/lib/python3/site-packages/lib/n.txt"
    for name, text in {"v1.txt": "1", "v2.txt": "2", "n.txt": "1", package: "2"}.items():
        project.write(name, text)
    reads = {
        "through": "Path('mounted/n.txt').read_text()",
        "resolved": "Path('mounted').resolve().joinpath('n.txt').read_text()",
        "pointer": "Path('current.txt').resolve().read_text()",
        "inward": f"Path('{tmp_path}/shortcut/n.txt').read_text()",
        "installed": f"Path({package!r}).read_text()",
    }
    project.pipeline(steps(reads))
    project.executed("every", cwd=tmp_path / "shortcut")
    assert stale(project) == {}
    (project.outside / "n.txt").write_text("2")
    (project.root / "current.txt").unlink()
    (project.root / "current.txt").symlink_to("v2.txt")
    project.write("n.txt", "2")
    project.write(package, "3")
    assert set(project.value("every").values()) == {"2"}


MEMOISED = """
import barca, duckdb, functools, jinja2, polars as pl
from pathlib import Path
def text(name): return Path(name + ".csv").read_text().split()[1]

@functools.lru_cache
def cached(): return text("cached")

@functools.cache
def warmed(): return text("warmed")
WARMED = warmed()

FOUND = {}
def by_dict():
    if "it" not in FOUND:
        FOUND["it"] = text("by_dict")
    return FOUND["it"]

SHARED = {}
def one():
    if not SHARED:
        SHARED["it"] = text("shared")
    return SHARED["it"]
def other():
    if not SHARED:
        SHARED["it"] = text("shared")
    return SHARED["it"]

kept = None
def by_global():
    global kept
    kept = kept or text("by_global")
    return kept

def by_default(seen=[]):
    if not seen:
        seen.append(text("by_default"))
    return seen[0]

def by_attribute():
    if not hasattr(by_attribute, "it"):
        by_attribute.it = text("by_attribute")
    return by_attribute.it

class Config:
    @functools.cached_property
    def n(self): return text("by_property")
CONFIG = Config()

class Lazy:
    def __init__(self): self.it = None
    def n(self):
        self.it = self.it or text("by_object")
        return self.it
LAZY = {"main": Lazy()}

class Single:
    it = None
    @staticmethod
    def n():
        Single.it = Single.it or text("by_class")
        return Single.it

wrapped = functools.cache(lambda: text("wrapped"))
load = functools.cache(pl.read_csv)

def make():
    box = []
    def get():
        if not box:
            box.append(text("closure"))
        return box[0]
    return get
closure = make()

STATE = {"cache": {}}
def nested():
    cache = STATE["cache"]
    if not cache:
        cache["it"] = text("nested")
    return cache["it"]

def forever():
    it = text("generator")
    while True:
        yield it
GENERATOR = forever()

@functools.cache
def branch(): return barca.parallel_map(text, ["branch"])[0]

SCAN = pl.scan_csv("scan.csv")
RELATION = (OF_RELATION := duckdb.connect()).read_csv("relation.csv")  # DuckDB 1.2 would close it
def table():
    if not duckdb.sql("select * from duckdb_tables() where table_name = 'kept'").fetchall():
        duckdb.sql("create table kept as from 'stored.csv'")
    return duckdb.sql("from kept").fetchall()[0][0]

@functools.cache
def connection():
    made = duckdb.connect()
    made.execute("create view v as from 'view.csv'")
    return made

TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader("."), auto_reload=False)
@functools.cache
def templates(): return jinja2.Environment(loader=jinja2.FileSystemLoader("."), auto_reload=False)
"""
MEMOISED_READS = {
    **{name: f"lib.{name}()" for name in "cached warmed by_dict by_global by_default by_attribute".split()},
    **{name: f"lib.{name}()" for name in "wrapped closure nested branch".split()},
    "generator": "next(lib.GENERATOR)",
    "shared": "lib.one()",
    "library": "lib.load('library.csv').item()",
    "by_property": "lib.CONFIG.n",
    "by_object": "lib.LAZY['main'].n()",
    "by_class": "lib.Single.n()",
    "scan": "lib.SCAN.collect().item()",
    "relation": "lib.RELATION.project('n').fetchall()[0][0]",
    "stored": "lib.table()",
    "view": "lib.connection().sql('from v').fetchall()[0][0]",
    "template": "lib.TEMPLATES.get_template('template.csv').render().split()[1]",
    "factory": "lib.templates().get_template('factory.csv').render().split()[1]",
}


def test_a_read_hidden_by_a_memoised_helper_counts_for_every_user(project):
    project.write("lib.py", MEMOISED)
    reads = {f"{name}_{n}": f"int({read})" for name, read in MEMOISED_READS.items() for n in (1, 2)}
    reads["shared_2"] = "int(lib.other())"
    for name in MEMOISED_READS:
        project.write(f"{name}.csv", "n\n1\n")
    project.pipeline(steps({"nothing": "lib.Path and 2"} | reads, "import lib"))
    project.executed("every")
    assert stale(project) == {}
    for name in MEMOISED_READS:
        project.write(f"{name}.csv", "n\n2\n")
    causes = stale(project)
    assert [name for name in reads if f"file {name[:-2]}.csv" not in (causes.get(name) or ())] == []
    assert "nothing" not in causes
    assert set(project.value("every").values()) == {2}


@pytest.mark.parametrize(
    "read",
    ["text(f'{k}.csv')", "FOLDER.text(k)", "CONNECTION.sql(f\"from '{k}.csv'\").fetchall()[0][0]"],
)
def test_a_file_per_key_reruns_its_key_and_a_shared_one_reruns_all(project, read):
    for name in "a", "b", "c", "factor":
        project.write(f"{name}.csv", "n\n1\n")
    project.pipeline(f"""
        import functools{", duckdb; CONNECTION = duckdb.connect()" * ("CONNECTION" in read)}
        def text(name): return Path(name).read_text().split()[1]
        class Folder:
            def __init__(self, path): self.path = path
            def text(self, key): return text(self.path / f"{{key}}.csv")
        FOLDER = Folder(Path("."))
        @functools.cache
        def factor(): return int(text("factor.csv"))
        @asset(partitions={{"k": partitions(["a", "b", "c"])}})
        def part(k): return int({read}) * factor()
    """)
    project.executed("part")
    project.write("a.csv", "n\n2\n")
    assert project.executed("part") == 1
    project.write("factor.csv", "n\n10\n")
    assert project.value("part") == {"k=a": 20, "k=b": 10, "k=c": 10}


def test_the_reads_of_a_memoised_helper_are_stored_once_and_not_once_per_key(project):
    for key in range(600):
        project.write(f"data/{key}.txt", "1")
    project.pipeline("""
        import functools
        @functools.cache
        def load(k): return int(Path(f"data/{k}.txt").read_text())
        @asset(partitions={"k": partitions(list(range(600)))})
        def part(k): return load(k)
        @asset(inputs={"parts": collect(part)})
        def total(parts): return sum(parts)
    """)
    assert project.value("total") == 600
    assert (project.root / ".barca/ledger/data.mdb").read_bytes().count(b"data/1.txt") < 10
    project.write("data/590.txt", "2")
    assert project.value("total") == 601


def test_an_outside_change_to_a_database_counts_for_its_readers_and_writers(project):
    for name in "plain.db", "logged.sqlite", "kept.db", "own.db":
        sql(project.root / name, "create table t as select 1 as n")
    sql(project.root / "logged.sqlite", "pragma journal_mode = wal")
    with duckdb.connect(project.root / "shop.duckdb") as connection:
        connection.execute("create table t as select 1 as n")
    prelude = """
import duckdb, sqlite3
KEPT = sqlite3.connect("kept.db", isolation_level=None)
def n(connection): return connection.execute("select max(n) from t").fetchall()[0][0]
def add(connection): return connection.executescript("insert into t values (0)") and 2"""
    reads = {
        "kept_writer": "add(KEPT)",
        "own": "add(sqlite3.connect('own.db'))",
        "plain": "n(sqlite3.connect('plain.db'))",
        "logged": "n(sqlite3.connect('logged.sqlite'))",
        "duck": "n(duckdb.connect('shop.duckdb'))",
    }
    reader = "@asset(inputs={'_w': kept_writer})\ndef kept(_w): return n(KEPT)"
    project.pipeline(steps(reads, prelude) + reader)
    project.executed()
    assert stale(project) == {}
    with closing(sqlite3.connect(project.root / "logged.sqlite", isolation_level=None)) as writer:
        writer.execute("update t set n = 2")  # only the journal has this until the writer closes
        for name in "plain.db", "kept.db", "own.db":
            sql(project.root / name, "update t set n = 2")
        with duckdb.connect(project.root / "shop.duckdb") as connection:
            connection.execute("update t set n = 2")
        assert set(stale(project)) == {"plain", "logged", "duck", "kept", "kept_writer", "own"}
        assert {*project.value("every").values(), project.value("kept")} == {2}


def test_a_database_changed_under_a_reader_is_not_taken_for_its_output(project):
    sql(project.root / "shop.db", "create table t as select 1 as n")
    project.pipeline("""
        import sqlite3
        @asset()
        def v():
            rows = sqlite3.connect("shop.db").execute("select n from t").fetchall()
            gate()
            return rows[0][0]
    """)
    run = project.start("get", "v")
    until((project.outside / "waiting").exists)
    sql(project.root / "shop.db", "update t set n = 2")
    (project.outside / "go").touch()
    assert run.wait(60) == 0
    assert project.value("v") == 2


def test_a_file_edited_during_a_step_and_then_reverted_poisons_nothing(project):
    project.write("n.csv", "n\n1\n")
    project.pipeline("""
        import polars as pl
        @asset()
        def first():
            scan = pl.scan_csv("n.csv")
            gate()
            n = scan.collect().item()
            if not (OUT / "reverted").exists():
                (OUT / "read").touch()
            while not (OUT / "reverted").exists():
                time.sleep(0.02)
            return n
    """)
    run = project.start("get", "first")
    until((project.outside / "waiting").exists)
    project.write("n.csv", "n\n2\n")
    (project.outside / "go").touch()
    until((project.outside / "read").exists)
    project.write("n.csv", "n\n1\n")
    (project.outside / "reverted").touch()
    assert run.wait(60) == 0
    assert project.value("first") == 1


def test_a_scan_made_at_import_notices_an_edit_between_steps(project):
    project.write("n.csv", "n\n1\n")
    project.pipeline("""
        import polars as pl
        SCAN = pl.scan_csv("n.csv")
        @asset()
        def first(): return 0
        @asset(inputs={"_first": first})
        def second(_first):
            gate()
            return SCAN.collect().item()
    """)
    run = project.start("get", "second")
    until((project.outside / "waiting").exists)
    project.write("n.csv", "n\n2\n")
    (project.outside / "go").touch()
    assert run.wait(60) == 0
    project.write("n.csv", "n\n1\n")
    assert project.value("second") == 1


def test_a_file_that_one_step_writes_counts_for_the_next_even_after_a_revert(project):
    project.pipeline("""
        @asset()
        def export():
            Path("out").mkdir(exist_ok=True)
            Path("out/n.tmp").write_text("1")
            Path("out/n.tmp").replace("out/n.txt")
            trace("listed", os.listdir("out"))
        @asset(inputs={"_export": export})
        def v(_export): return Path("out/n.txt").read_text()
    """)
    assert project.value("v") == "1"
    assert project.executed("v") == 0
    project.edit('write_text("1")', 'write_text("2")')
    assert project.value("v") == "2"
    project.edit('write_text("2")', 'write_text("1")')
    assert project.value("v") == "1"
    project.write("out/n.txt", "3")
    assert stale(project)["export"] == ["written file out/n.txt"]
    assert project.value("v") == "1"


def test_a_read_that_cannot_be_followed_makes_the_result_unreusable(project):
    project.write("n.txt", "1")
    project.pipeline("""
        from unittest import mock
        @asset()
        def v():
            with mock.patch("os.path.abspath", side_effect=RuntimeError):
                return Path("n.txt").read_text()
    """)
    assert project.value("v") == "1"
    project.write("n.txt", "2")
    assert stale(project) == {"v": ["reads that could not be followed"]}
    assert project.value("v") == "2"


def test_code_loaded_by_a_computed_name_or_path_counts(project):
    files = [project.root / f"{name}.py" for name in ("plugins/named", "scripts/located", "extra/added")]
    files.append(project.outside / "far.py")
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("def n(): return 1")
    prelude = """
import importlib, importlib.util, sys
def located_module():
    spec = importlib.util.spec_from_file_location("located", "scripts/located.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
def from_folder(folder, name):
    sys.path.insert(0, str(folder))
    return __import__(name)
def optional():
    try:
        return importlib.import_module("plugins." + "later").n()
    except ImportError:
        return 1"""
    loads = {
        "named": "importlib.import_module('plugins.' + 'named').n()",
        "located": "located_module().n()",
        "added": "from_folder('extra', 'added').n()",
        "far": "from_folder(OUT, 'far').n()",
        "later": "optional()",
    }
    reads = {f"{name}_{n}": load for name, load in loads.items() for n in (1, 2)}
    project.pipeline(steps({"nothing": "2"} | reads, prelude))
    project.executed("every")
    assert stale(project) == {}
    project.write("plugins/later.py", "def n(): return 2")
    assert set(stale(project)) == {"later_1", "later_2"}
    for file in files:
        file.write_text("def n(): return 2")
    assert "nothing" not in stale(project)
    assert set(project.value("every").values()) == {2}


def test_a_package_elsewhere_counts_with_its_data(project):
    package = project.outside / "src/shoplib"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(
        "from importlib.resources import files\ndef rate(): return (files(__name__) / 'rate.txt').read_text()"
    )
    (package / "rate.txt").write_text("1")
    project.env["PYTHONPATH"] = str(package.parent)
    project.pipeline("import shoplib\n@asset()\ndef v(): return shoplib.rate()")
    assert project.value("v") == "1"
    assert project.executed("v") == 0
    (package / "rate.txt").write_text("2")
    assert project.value("v") == "2"


def test_an_upgrade_reruns_those_who_use_the_package_and_says_so(project):
    folder = project.outside / "site-packages"
    (folder / "shoplib-1.0.dist-info").mkdir(parents=True)
    (folder / "shoplib.py").write_text("RATE = 1")
    project.env["PYTHONPATH"] = str(folder)
    reads = {
        "plain": "shoplib.RATE",
        "computed": "importlib.import_module('shop' + 'lib').RATE",
        "other": "20",
    }
    project.pipeline(steps(reads, "import importlib, shoplib"))
    project.executed("every")
    assert stale(project) == {}
    (folder / "shoplib-1.0.dist-info").rename(folder / "shoplib-2.0.dist-info")
    (folder / "shoplib.py").write_text("RATE = 20")
    assert stale(project) == dict.fromkeys(["plain", "computed"], ["package shoplib 1.0 -> 2.0"])
    assert set(project.value("every").values()) == {20}


def test_each_way_to_a_variable_counts(project):
    project.write("query.sql", "{IN_FILE}")
    prelude = """
import functools, string
from pydantic_settings import BaseSettings
class Settings(BaseSettings, env_prefix="APP_"):
    zone: str = "unset"
SETTINGS = Settings()
AT_IMPORT = os.getenv("AT_IMPORT")
@functools.cache
def region(): return os.getenv("REGION")"""
    reads = {
        "nothing": "'2'",
        "both": "[os.getenv('REGION'), region()][1]",
        "memoised": "region()",
        "at_import": "AT_IMPORT",
        "settings": "SETTINGS.zone",
        "copied": "dict(os.environ).get('COPIED')",
        "template": "string.Template('$' + 'templated'.upper()).safe_substitute(os.environ)",
        "in_file": "Path('query.sql').read_text().format(**os.environ)",
    }
    project.pipeline(steps(reads, prelude))
    project.executed("every", IN_FILE="1")
    assert stale(project, IN_FILE="1", UNRELATED="1") == {}
    names = "REGION REGION AT_IMPORT APP_ZONE COPIED TEMPLATED IN_FILE".split()
    env = dict.fromkeys(names, "2")
    assert stale(project, **env) == {
        step: [f"env {name}"] for step, name in zip(list(reads)[1:], names, strict=True)
    }
    assert set(project.value("every", **env).values()) == {"2"}


def test_a_dotenv_file_counts_but_for_its_credentials_even_below_a_sensor_that_loads_it(project):
    project.write(".env", "ZONE=${CONTINENT}-1\nAPI_TOKEN=first\n")
    project.env["CONTINENT"] = "eu"
    project.pipeline("""
        from dotenv import load_dotenv
        @sensor()
        def tick(): return int(load_dotenv())
        @asset(inputs={"_tick": tick})
        def v(_tick):
            load_dotenv()
            return os.environ["ZONE"]
    """)
    assert project.value("v") == "eu-1"
    project.write(".env", "# rotated\nZONE=${CONTINENT}-1\nAPI_TOKEN=second\n")
    assert stale(project) == {}
    assert project.value("v", CONTINENT="us") == "us-1"
    project.write(".env", "ZONE=${CONTINENT}-2\n")
    assert project.value("v") == "eu-2"


def test_credentials_rerun_nothing_and_no_value_is_stored_or_shown(project):
    project.pipeline("""
        @asset(env=["DECLARED_URL"])
        def v(): return len([os.environ[name] for name in ("API_TOKEN", "DB_URL", "REGION", "HOME", "PATH")])
    """)
    env = {"API_TOKEN": "hush1", "DB_URL": "pg://me:hush2@db/a", "DECLARED_URL": "pg://me:hush3@db/a"}
    env["REGION"] = "hush4"
    said = [project.cli("get", "v", "--json", **env)]
    assert stale(project, **env | {"API_TOKEN": "hush5", "DB_URL": "pg://me:hush6@db/a"}) == {}
    env["DB_URL"] = "pg://me:hush2@db/b"
    for command in ["status"], ["get", "v", "--dry-run"], ["get", "v"]:
        said.append(project.cli(*command, "--pretty", **env))
        assert "env DB_URL" in said[-1].stdout + said[-1].stderr
    assert not any("hush" in done.stdout + done.stderr for done in said)
    assert not any(b"hush" in f.read_bytes() for f in (project.root / ".barca").rglob("*") if f.is_file())


def test_a_sensor_speaks_for_its_database_and_for_no_other_file(project):
    sql(project.root / "shop.db", "create table t (k, n); insert into t values ('a', 1), ('b', 1)")
    project.write("factor.txt", "1")
    project.write("rules.py", "BONUS = 0")
    project.pipeline("""
        import importlib, sqlite3
        def rows(): return dict(sqlite3.connect("shop.db").execute("select k, n from t"))
        def bonus(): return importlib.import_module("ru" + "les").BONUS
        @sensor()
        def versions(): return [bonus(), rows()][1]
        @asset(partitions={"k": partitions_from(versions)})
        def part(k): return rows()[k] * int(Path("factor.txt").read_text()) + bonus()
        @asset()
        def unsensed(): return rows()
    """)
    project.executed()
    sql(project.root / "shop.db", "update t set n = 2 where k = 'b'")
    assert project.executed("part") == 2
    assert project.value("unsensed") == {"a": 1, "b": 2}
    project.write("factor.txt", "10")
    assert project.value("part") == {"k=a": 10, "k=b": 20}
    project.write("rules.py", "BONUS = 1")
    assert project.value("part") == {"k=a": 11, "k=b": 21}


def test_sensor_values_compare_by_meaning(project):
    project.pipeline("""
        @sensor()
        def seen(): return eval((OUT / "value").read_text())
        @asset(inputs={"s": seen})
        def v(s): return repr(s)
    """)
    executed = []
    for value in "[1]", "[1.0]", "[True]", "{'a': 1, 'b': {2, 3}}", "{'a': 1, 'b': {3, 2}}":
        (project.outside / "value").write_text(value)
        executed.append(project.executed("v"))
    assert executed == [2, 2, 2, 2, 1]


def test_a_touched_large_file_has_its_digest_renewed_by_a_cached_run(project):
    """Which is what spares the next command from reading it."""
    big = project.root / "big.bin"
    big.write_bytes(bytes(300_000))
    project.pipeline("@asset()\ndef v(): return len(Path('big.bin').read_bytes())")
    project.executed("v")
    big.touch()
    remembered = signature(big.stat()).encode()
    ledger = project.root / ".barca/ledger/data.mdb"
    until(lambda: project.executed("v") == 0 and remembered in ledger.read_bytes())
    assert len([run for run in project.json("history")["runs"] if run["steps_executed"]]) == 1


@pytest.mark.parametrize("maker", ["asset()", "asset(cutoff=True)", "sensor()"])
def test_the_methods_of_a_pickled_input_count(project, maker):
    project.write("models.py", "class Model:\n    def predict(self): return 1")
    project.pipeline(f"""
        from models import Model
        @{maker}
        def model(): return Model()
        @asset(inputs={{"m": model}})
        def v(m): return m.predict()
    """)
    assert project.value("v") == 1
    project.edit("return 1", "return 2", "models.py")
    assert project.value("v") == 2


def test_a_manual_pin_is_served_and_its_drift_is_named(project):
    project.write("n.txt", "1")
    project.pipeline("""
        @asset(freshness=Manual)
        def pinned(): return Path("n.txt").read_text()
        @asset(inputs={"p": pinned})
        def v(p): return p
    """)
    assert project.value("v", "--refresh", "pinned") == "1"
    project.write("n.txt", "2")
    done = project.cli("get", "v", "-o", "value", "--json")
    assert json.loads(done.stdout)["final_output"] == "1"
    assert "file n.txt" in done.stderr
    assert "file n.txt" in project.status()["pinned"]["cache"]["detail"]
    assert project.value("v", "--refresh", "pinned") == "2"


def test_a_package_in_a_target_folder_wins_over_the_one_that_ray_imported(project):
    project.write("vendor/yaml/__init__.py", "VERSION = 1")
    project.write("vendor/pyyaml-1.dist-info/RECORD", "yaml/__init__.py,,")
    project.pipeline("""
        import yaml
        @asset()
        def version(): return yaml.VERSION
    """)
    assert project.value("version", PYTHONPATH="vendor") == 1
    project.write("vendor/yaml/__init__.py", "VERSION = 20")
    (project.root / "vendor/pyyaml-1.dist-info").rename(project.root / "vendor/pyyaml-20.dist-info")
    assert project.status(PYTHONPATH="vendor")["version"]["cache"]["changed"] == ["package pyyaml 1 -> 20"]
    assert project.value("version", PYTHONPATH="vendor") == 20


def test_code_that_a_pickle_or_a_library_reaches_by_name_counts(project):
    project.write("rates.py", "RATE = 1")
    project.write("models.py", "from rates import RATE\nclass Model:\n    def predict(self): return RATE")
    project.write("model.pkl", "cmodels\nModel\n)R.")
    project.pipeline("""
        import functools, pickle, models
        from pydantic import ImportString, TypeAdapter
        @functools.cache
        def model(): return pickle.loads(Path("model.pkl").read_bytes())
        @asset()
        def first(): return model().predict()
        @asset()
        def named(): return TypeAdapter(ImportString).validate_python("models.Model")().predict()
        @asset()
        def second(): return model().predict()
        @asset()
        def made(): return pickle.loads(pickle.dumps(models.Model()))
        @asset(inputs={"made": made})
        def reader(made): return made.predict()
    """)
    project.json("get", BARCA_POOL_SIZE="1")
    project.edit("RATE = 1", "RATE = 1  # a comment", "rates.py")
    assert [name for name, state in project.states().items() if state == "cached"] == ["made", "reader"]
    project.edit("RATE = 1", "RATE = 2", "rates.py")
    assert [project.value(name) for name in ("first", "second", "named", "reader")] == [2, 2, 2, 2]


def test_files_outside_the_project_count_and_a_large_one_is_never_read(project, tmp_path):
    (home := tmp_path / "home").mkdir()
    for path in tmp_path / "n.txt", home / "n.txt", home / ".tool":
        path.write_text("1")
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(1 << 40)
    reads = {
        "beside": "Path('../n.txt').read_text()",
        "home": "Path('~/n.txt').expanduser().read_text()",
        "missing": "os.path.exists('../later')",
        "huge": "open('../huge.bin').read(1)",
        "sizes": "sum(entry.stat().st_size for entry in os.scandir('../home') if entry.name == 'n.txt')",
    }
    unwatched = {
        "tool": "Path('~/.tool').expanduser().read_text()",
        "system": "len(open('/proc/uptime').read())",
    }
    project.env["HOME"] = str(home)
    project.pipeline(steps(reads | unwatched))
    project.executed("every")
    assert stale(project) == {}
    for path in tmp_path / "n.txt", home / "n.txt", home / ".tool", tmp_path / "later", tmp_path / "huge.bin":
        with path.open("r+" if path.exists() else "w") as file:
            file.write("22")
    assert stale(project).keys() == reads.keys()


def test_a_copy_of_the_project_has_its_own_files_beside_it(project, tmp_path):
    (tmp_path / "n.txt").write_text("1")
    project.pipeline(steps({"v": "Path('../n.txt').read_text()"}))
    project.executed("v")
    copy = Project(tmp_path / "copy", project.env["BARCA_ENGINE_DIR"])
    shutil.copytree(project.root, copy.root, dirs_exist_ok=True)
    (tmp_path / "copy/n.txt").write_text("2")
    assert copy.value("v") == "2"
    copy.close()


@pytest.mark.parametrize(
    ("covers", "covered"),
    [("", {"by_key"}), ("covers=[]", set()), ("covers=['data']", {"by_key", "whole", "text"})],
)
def test_what_a_sensor_covers(project, covers, covered):
    for name in "data/t.csv", "data/settings.json":
        project.write(name, "1")
    project.pipeline(f"""
        def read(name): return Path("data", name).read_text()
        @sensor({covers})
        def versions(): return read("t.csv") and read("settings.json") and {{"a": 1}}
        @asset(partitions={{"k": partitions_from(versions)}})
        def by_key(k): return read("t.csv")
        @asset(partitions={{"k": partitions_from(versions)}})
        def text(k): return read("settings.json")
        @asset(inputs={{"_v": versions}})
        def whole(_v): return read("t.csv")
    """)
    project.executed()
    for name in "data/t.csv", "data/settings.json":
        project.write(name, "2")
    assert {"by_key", "text", "whole"} - stale(project).keys() == covered


def test_the_time_zone_counts_for_steps_that_use_local_time(project):
    local = {
        "date": "datetime.fromtimestamp(0).hour",
        "helper": "hour()",
        "duck": "duckdb.sql('select hour(to_timestamp(0))').fetchall()[0][0]",
    }
    others = {"utc": "datetime.fromtimestamp(0, timezone.utc).hour + 9", "column": "len('timestamp')"}
    prelude = (
        "import duckdb\nfrom datetime import datetime, timezone\ndef hour(): return time.localtime(0).tm_hour"
    )
    project.pipeline(steps(local | others, prelude))
    project.executed("every", TZ="UTC")
    assert stale(project, TZ="Asia/Tokyo") == {name: ["env TZ"] for name in local}
    assert set(project.value("every", TZ="Asia/Tokyo").values()) == {9}


@pytest.mark.parametrize(
    "load", ["import rates", "rates = __import__('importlib').import_module('ra' + 'tes')"]
)
def test_a_package_that_is_replaced_during_a_run_is_not_recorded_as_the_old_one(project, load):
    def install(version):
        shutil.rmtree(folder, ignore_errors=True)
        (folder / f"rates-{version}.dist-info").mkdir(parents=True)
        (folder / "rates.py").write_text(f"VERSION = {version}")

    folder = project.outside / "site-packages"
    project.env |= {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    install(1)
    project.pipeline(f"@asset()\ndef v():\n    gate()\n    {load}\n    return rates.VERSION")
    run = project.start("get", "v")
    until((project.outside / "waiting").exists)
    install(2)
    (project.outside / "go").touch()
    assert run.wait(60) == 0
    install(1)
    assert project.value("v") == 1


def test_the_current_commit_counts_for_a_step_that_asks_git(project):
    def commit():
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(
            ["git", *identity, "commit", "--allow-empty", "-qm", "x"], cwd=project.root, check=True
        )

    subprocess.run(["git", "init", "-q"], cwd=project.root, check=True)
    commit()
    project.pipeline(steps({"v": "subprocess.getoutput('git rev-list --count HEAD')"}, "import subprocess"))
    assert (project.value("v"), project.executed("v")) == ("1", 0)
    commit()
    assert project.value("v") == "2"


def test_a_matplotlibrc_counts_for_every_step_that_uses_matplotlib(project):
    """Only the first step of a worker imports the package, and none does in a prewarmed worker."""
    width = "matplotlib.rcParams['lines.linewidth']"
    project.pipeline(steps({"first": width, "second": width + " + 0", "other": "0"}, "import matplotlib"))
    assert project.value("every") == {"first": 1.5, "second": 1.5, "other": 0}
    for number in 2, 3:
        time.sleep(2)  # for the next run's workers to import it
        project.write("matplotlibrc", f"lines.linewidth: {number}")
        assert {"first", "second"} <= set(stale(project))
        assert project.value("every") == {"first": number, "second": number, "other": 0}
    assert not stale(project)


def test_a_file_that_is_read_through_linecache_or_a_hard_link_counts_and_settles(project):
    prelude = """
import linecache, os
def staged():
    Path("staged.txt").unlink(missing_ok=True)
    os.link("linked.txt", "staged.txt")
    return Path("staged.txt").read_text()
"""
    line = "linecache.getline('lines.txt', 1).strip()"
    project.pipeline(steps({"first": line, "second": line + " + ''", "linked": "staged().strip()"}, prelude))
    for text in "1", "2":
        project.write("lines.txt", text)
        project.write("linked.txt", text)
        assert project.value("every") == {"first": text, "second": text, "linked": text}
        assert not stale(project)


def test_a_query_does_not_inherit_the_scratch_files_of_an_earlier_one(project):
    project.pipeline("@asset\ndef rows(): return [{'n': 1}]", "other.py")
    project.pipeline(
        """
        import barca
        connection = barca.duckdb_connection()
        connection.execute("create macro twice(n) as n * 2")
        barca.sql_assets("*.sql")
        """
    )
    project.write("first.sql", "from rows")
    project.write("second.sql", "select twice(n) as n from first")
    assert project.value("second") == [{"n": 2}]
    assert project.executed("second") == 0
