"""What native code and child processes read counts for the step and the key that caused it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import pytest
from support.harness import BARCA, Project, until
from support.staleness import sql, stale, steps

RUN = """
import subprocess, sys
def sh(line, **options): return subprocess.check_output(line, shell=True, text=True, **options).strip()
def python(*words, **options):
    return subprocess.check_output([sys.executable, *words], text=True, **options).strip()
"""


@pytest.fixture
def project(project):
    project.env["BARCA_POOL_SIZE"] = "1"
    return project


def write_h5(path, number):
    with h5py.File(path, "w") as file:
        file["n"] = [number]


def test_each_kind_of_child_counts_and_reruns_only_its_step(project, tmp_path):
    def write(n):
        project.write("sourced.sh", f"N={n}")
        project.write("tools/imported.py", f"N = {n}" + " " * n)
        project.write("bin/tool", f"#!/bin/sh\necho {n}")
        (project.root / "bin/tool").chmod(0o755)
        for name in "forked", "spawned", "joblib", "piped", "sub/relative":
            project.write(f"{name}.txt", str(n))
        project.write("sized.bin", "x" * n)
        project.write(f"listed/{n}", "")
        (tmp_path / "far.txt").write_text(str(n))

    write(1)
    project.write("tools/main.py", "import imported; print(imported.N)")
    project.env["PATH"] = f"{project.root}/bin:{project.env['PATH']}"
    prelude = f"""{RUN}
import joblib, multiprocessing
def text(name): return Path(name).read_text()
def in_pool(method, name):
    with multiprocessing.get_context(method).Pool(1) as pool: return pool.apply(text, [name])"""
    reads = {
        "sourced": "sh('. ./sourced.sh; echo $N')",
        "imported": "python('-m', 'main', cwd='tools')",
        "tool": "sh('tool')",
        "forked": "in_pool('fork', 'forked.txt')",
        "spawned": "in_pool('spawn', 'spawned.txt')",
        "loky": "joblib.Parallel(2)([joblib.delayed(text)('joblib.txt')])[0]",
        "piped": "sh('cat $(echo piped).txt | cat')",
        "relative": "sh('cd sub && cat ../sub/relative.txt')",
        "sized": "sh('stat -c %s sized.bin')",
        "listed": "sh('ls listed | tail -n 1')",
        "missing": "sh('test -e later && echo 2 || echo 1')",
        "far": f"sh('cat {tmp_path}/far.txt')",
    }
    project.pipeline(steps({"nothing": "sh('echo 2')"} | reads, prelude))
    assert set(project.value("every").values()) == {"1", "2"}
    project.write("notes.md", "")
    project.write("tools/notes.md", "")
    project.edit("def text(", "def unused(): pass\ndef text(")
    assert stale(project) == {}
    write(2)
    project.write("later", "")
    causes = stale(project)
    assert causes.keys() == reads.keys() and {len(each) for each in causes.values()} == {1}, causes
    assert set(project.value("every").values()) == {"2"}


def test_names_that_resemble_unwatched_ones_and_the_kinds_of_entries_count(project):
    def write(n):
        project.write("r-packages/n.txt", str(n))
        project.write("sales-journal", str(n))
        (project.root / "dangling").unlink(missing_ok=True)
        (project.root / "dangling").symlink_to(str(n))

    write(1)
    project.write("tree/entry", "")
    reads = {
        "packages": "sh('cat r-packages/n.txt')",
        "journal": "Path('sales-journal').read_text()",
        "link": "os.readlink('dangling')",
        "childs_link": "sh('readlink dangling')",
        "walked": "str(len(list(os.walk('tree'))))",
    }
    project.pipeline(steps(reads, RUN))
    assert (set(project.value("every").values()), stale(project)) == ({"1"}, {})
    write(2)
    (project.root / "tree/entry").unlink()
    (project.root / "tree/entry").mkdir()
    assert set(project.value("every").values()) == {"2"}


def test_a_childs_search_for_package_metadata_is_no_listing_of_the_project(project):
    ask = "len(list(importlib.metadata.distributions()))"
    project.write("asks.py", f"import importlib.metadata; {ask}")
    project.write("lists.py", f"import importlib.metadata, os; {ask}; os.listdir(); {ask}")
    prelude = f"""{RUN}
import importlib.metadata, multiprocessing
def asks(): return {ask}
def lists(): return [os.listdir(), asks()]
def in_pool(method, function):
    with multiprocessing.get_context(method).Pool(1) as pool: return pool.apply(function)"""
    reads = {f"script_{name}": f"python('{name}.py')" for name in ("asks", "lists")}
    for method in "spawn", "fork":
        reads |= {f"{method}_{name}": f"in_pool('{method}', {name})" for name in ("asks", "lists")}
    project.pipeline(steps(reads | {"root": "'/' in sys.path"}, prelude))
    assert project.value("every")["root"] is False
    project.write("notes.md", "")
    assert stale(project) == {name: ["folder ."] for name in reads if name.endswith("lists")}


def test_every_form_of_duckdb_sql_counts(project):
    queries = {
        "described": "select count(*) from (describe 'described.csv')",
        "computed": "set variable p = (select 'compu' || 'ted.csv'); from read_csv(getvariable('p'))",
        "searched": "set file_search_path = 'sub'; from 'searched.csv'",
        "copied": "create table t(n int); copy t from 'copied.csv'; from t",
        "macro": "create macro load(p) as table from read_csv(p || '.csv'); from load('macro')",
        "attached": "attach 'attached.duckdb' as a (read_only); from a.t",
    }

    def write(n):
        for name in "computed", "sub/searched", "copied", "macro":
            project.write(f"{name}.csv", f"n\n{n}\n")
        project.write("described.csv", ",".join("ab"[:n]) + "\n" + ",".join("1" * n))
        code = (
            f"import duckdb; duckdb.connect('attached.duckdb').sql('create or replace table t as select {n}')"
        )
        subprocess.run([sys.executable, "-c", code], cwd=project.root, check=True)

    write(1)
    reads = {name: f"duckdb.connect().execute({query!r}).fetchall()[0][0]" for name, query in queries.items()}
    project.pipeline(steps(reads, "import duckdb"))
    assert set(project.value("every").values()) == {1}
    assert stale(project) == {}
    write(2)
    assert set(project.value("every").values()) == {2}


def test_a_file_that_a_pattern_does_not_match_reruns_nothing(project):
    project.write("data/a.csv", "n\n1\n")
    reads = {
        "globbed": "len(glob.glob('data/*.csv'))",
        "recursive": "len(list(Path('.').rglob('*.csv')))",
        "duck": "duckdb.sql(\"select count(*) from 'data/*.csv'\").fetchall()[0][0]",
        "polars": "len(pl.read_csv('data/*.csv'))",
    }
    project.pipeline(
        steps(reads | {"visible": "len(glob.glob('data/*'))"}, "import duckdb, glob, polars as pl")
    )
    project.executed("every")
    project.write("data/.DS_Store", "")
    assert stale(project) == {}
    project.write("data/notes.md", "")
    project.write("data/old/notes.md", "")
    assert set(stale(project)) == {"visible"}
    project.write("data/b.csv", "n\n1\n")
    assert {project.value(name) for name in reads} == {2}


READERS = {
    "native": ("import h5py", "int(h5py.File(f'{name}.h5')['n'][0])"),
    "child": (RUN, "int(sh(f'cat {name}.txt'))"),
    "joblib": (
        "import joblib\ndef text(name): return Path(name).read_text()",
        "int(joblib.Parallel(2)([joblib.delayed(text)(f'{name}.txt')])[0])",
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_read_counts_for_its_key_unless_an_import_or_a_cache_keeps_it(project, reader):
    def write(name, n):
        project.write(f"{name}.txt", str(n))
        write_h5(project.root / f"{name}.h5", n)

    for name in "a", "b", "c", "factor", "offset":
        write(name, 1)
    imports, read = READERS[reader]
    project.pipeline(f"""import functools
{imports}
def read(name): return {read}
{"OFFSET = 0" if reader == "joblib" else "OFFSET = read('offset') - 1"}
@functools.cache
def factor(): return read("factor")
@asset(partitions={{"k": partitions(["a", "b", "c"])}})
def part(k): return read(k) * factor() + OFFSET
@asset()
def other(): return 1
""")
    project.executed()
    assert project.executed() == 0
    write("b" if reader == "joblib" else "a", 2)
    assert project.executed() == 1
    write("factor", 10)
    assert sorted(project.value("part").values()) == [10, 10, 20]
    write("offset", 2)
    assert project.executed() == (0 if reader == "joblib" else 3)


def test_a_process_that_outlives_its_step_counts_for_those_that_use_it(project):
    project.write("rate.txt", "1")
    project.pipeline("""
        import functools, subprocess
        @functools.cache
        def server():
            line = 'while read question; do : ${rate:=$(cat rate.txt)}; echo $rate; done'
            return subprocess.Popen(line, shell=True, stdin=-1, stdout=-1, text=True, bufsize=1)
        def ask(): return server().stdin.write("?\\n") and int(server().stdout.readline())
        @asset()
        def started(): return bool(server())
        @asset(inputs={"_s": started})
        def first(_s): return ask()
        @asset(inputs={"_s": started})
        def second(_s): return ask()
        @asset(inputs={"_s": started})
        def unrelated(_s): return 0
    """)
    project.executed()
    project.write("rate.txt", "2")
    assert "unrelated" not in stale(project)
    assert [project.value("first"), project.value("second")] == [2, 2]


def test_the_variables_that_a_child_could_read_count(project):
    project.write("model.sql", "select '{{ env_var('IN_MODEL') }}'")
    project.write("run.sh", "echo ${in_script:-none}")
    project.write(
        "render.py",
        "import os, re; print(os.getenv(re.findall(\"'(\\\\w+)'\", open('model.sql').read())[0]))",
    )
    reads = {
        "line": "sh('echo $IN_LINE')",
        "script": "sh('sh run.sh')",
        "model": "python('render.py')",
        "zone": "sh('date -d @0 +%-H')",
    }
    project.pipeline(steps(reads, RUN))
    project.executed("every", TZ="UTC")
    assert stale(project, TZ="UTC", UNRELATED="1") == {}
    env = {"IN_LINE": "2", "in_script": "2", "IN_MODEL": "2", "TZ": "UTC"}
    assert stale(project, **env) == {
        "line": ["env IN_LINE"],
        "script": ["env in_script"],
        "model": ["env IN_MODEL"],
    }
    assert set(project.value("every", **env | {"TZ": "Etc/GMT-2"}).values()) == {"2"}


def test_the_packages_of_a_child_count(project, tmp_path):
    packages = tmp_path / "tool/lib/site-packages"
    (packages / "rates-1.dist-info").mkdir(parents=True)
    (packages / "rates.py").write_text("print(1)")
    project.pipeline(steps({"v": f"python('-B', '-m', 'rates', cwd='{packages}')"}, RUN))
    assert (project.value("v"), project.executed("v")) == ("1", 0)
    (packages / "rates-1.dist-info").rename(packages / "rates-2.dist-info")
    (packages / "rates.py").write_text("print(2)")
    assert project.value("v") == "2"


def test_a_file_that_changes_after_a_child_has_read_it_is_not_trusted(project):
    project.write("n.txt", "1")
    project.pipeline(steps({"v": "[sh('cat n.txt'), gate()][0]"}, RUN))
    run = project.start("get", "v")
    until((project.outside / "waiting").exists)
    project.write("n.txt", "2")
    (project.outside / "go").touch()
    assert run.wait(60) == 0
    assert project.value("v") == "2"


def test_a_long_path_that_ends_at_the_edge_of_mapped_memory_is_read(project):
    name = "/".join(["d" * 200] * 3) + "/n.txt"
    project.write(name, "1")
    project.pipeline(f"""
        import ctypes, mmap
        @asset()
        def v():
            libc, path = ctypes.CDLL(None), b"{name}\\0"
            pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
            pages[mmap.PAGESIZE - len(path) : mmap.PAGESIZE] = path
            edge = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
            libc.mprotect(ctypes.c_void_p(edge), mmap.PAGESIZE, 0)
            return os.read(libc.open(ctypes.c_void_p(edge - len(path)), os.O_RDONLY), 9).decode()
    """)
    assert (project.value("v"), project.executed("v")) == ("1", 0)
    project.write(name, "2")
    assert project.value("v") == "2"


def test_a_shells_signals_do_not_make_its_calls_fail(project):
    """Each child that ends signals the shell, which may be waiting for the monitor."""
    looks = "for j in 1 2 3 4 5 6; do test -e barca.toml || echo lost; done"
    line = f"for i in $(seq 400); do /bin/true & /bin/true & {looks}; done; wait"
    project.pipeline(steps({"v": f"sh({line!r})"}, RUN))
    assert project.value("v") == ""


def test_digesting_a_database_keeps_the_locks_of_a_step(project):
    sql(project.root / "app.db", "create table t(n)")
    project.pipeline(f"""{RUN}
import sqlite3
DB = sqlite3.connect("app.db", isolation_level=None)
TRY = "import sqlite3; sqlite3.connect('app.db', timeout=0).execute('begin exclusive')"
def is_locked(): return subprocess.run([sys.executable, "-c", TRY], capture_output=True).returncode != 0
@sensor()
def locks(): return bool(DB.execute("begin exclusive")) and list(file_versions("*.db"))
@asset(inputs={{"_l": locks}})
def first(_l): return DB.execute("insert into t values (1)") and is_locked()
@asset(inputs={{"was": first}})
def second(was): return [was, is_locked()]
""")
    assert project.value("second") == [True, True]


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_connection_that_one_step_left_open_does_not_count_for_the_next(project, mode):
    sql(project.root / "app.db", f"pragma journal_mode = {mode}")
    sql(project.root / "app.db", "create table t(n)")
    project.pipeline(f"""{RUN}
import gc, sqlite3
@asset(cutoff=True)
def first():
    sh("true")
    with sqlite3.connect("app.db") as connection:
        return connection.execute("select count(*) >= 0 from t").fetchone()[0]
@asset(inputs={{"_f": first}})
def second(_f): return gc.collect() >= 0
""")
    assert project.value("second") is True
    sql(project.root / "app.db", "insert into t values (1)")
    assert [step["status"] for step in project.json("get", "second")["steps"]] == ["ran", "cached"]


MIXED = f"""{RUN}
@asset()
def child(): return sh("cat data/n.txt")
@asset()
def plain(): return Path("plain.txt").read_text()
@task(inputs={{"_c": child}})
def privileges(_c): return sh("grep NoNewPrivs /proc/self/status")[-1]
"""


def through(launcher, project, *arguments):
    command = [*launcher, BARCA, *arguments]
    done = subprocess.run(
        command, cwd=project.root, env=project.env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


TAKES_THE_LISTENER = """
import ctypes, struct, subprocess, sys
libc, allow = ctypes.CDLL(None), ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
libc.prctl(38, 1, 0, 0, 0)
seccomp = {"aarch64": 277, "x86_64": 317}[__import__("os").uname().machine]
assert libc.syscall(seccomp, 1, 8, struct.pack("HP", 1, ctypes.addressof(allow))) >= 0
sys.exit(subprocess.call(sys.argv[1:]))
"""


def test_where_the_kernel_refuses_such_a_step_depends_on_the_whole_project(lone_project):
    project, launcher = lone_project, [sys.executable, "-c", TAKES_THE_LISTENER]
    project.env["BARCA_ENGINE"] = "off"
    for name in "data/n.txt", "plain.txt":
        project.write(name, "1")
    project.pipeline(MIXED)
    through(launcher, project, "get")
    project.write("run.log", "")
    assert stale(project) == {}
    project.write("data/n.txt", "2")
    assert stale(project) == {"child": ["a file in the project"]}
    assert through(launcher, project, "get", "child", "-o", "value").strip('"') == "2"


@pytest.mark.ray
def test_a_user_without_privileges_is_watched_and_a_task_can_still_gain_them():
    """Root becomes `nobody`, and keeps only the right to read, since the interpreter may be in its home."""
    rights = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    launcher = (
        [] if os.geteuid() else ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *rights]
    )
    with tempfile.TemporaryDirectory(prefix="barca-", dir="/tmp") as folder:
        project = Project(Path(folder), f"{folder}/e")
        project.env |= {"BARCA_ENGINE": "off", "BARCA_POOL_SIZE": "1", "HOME": folder}
        for name in "data/n.txt", "plain.txt":
            project.write(name, "1")
        project.pipeline(MIXED)
        if launcher:
            subprocess.run(["chown", "-R", "65534", folder], check=True)
        assert through(launcher, project, "run", "privileges", "-o", "value").strip('"') == "0"
        project.write("unread.txt", "")
        assert "file " not in through(launcher, project, "status", "child", "--json")
        project.write("data/n.txt", "2")
        assert "file data/n.txt" in through(launcher, project, "status", "child", "--json")
        project.close()


def test_on_a_cluster_a_workers_parent_watches_its_native_code_and_children(cluster_project, tmp_path):
    project, far = cluster_project, tmp_path / "far.txt"

    def write(n):
        project.write("n.txt", str(n))
        write_h5(project.root / "n.h5", n)
        far.write_text(str(n))

    write(1)
    reads = {
        "native": "str(h5py.File('n.h5')['n'][0])",
        "child": "sh('cat n.txt')",
        "far": f"sh('cat {far}')",
        "nested": "ray.get(ray.remote(sh).remote('cat n.txt'))",
    }
    project.pipeline(steps(reads, f"{RUN}\nimport h5py, ray"))
    project.executed("every")
    project.write("unread.txt", "")
    assert stale(project) == {}
    write(2)
    assert set(project.value("every").values()) == {"2"}
    far.unlink()
    assert set(stale(project)) == {"far"}
