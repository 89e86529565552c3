"""A step's result does not depend on which steps shared its worker."""

import os
import time

import pytest

ONE_WORKER = {"BARCA_POOL_SIZE": "1"}


@pytest.mark.parametrize("where", ["project", "cluster_project"])
def test_an_isolated_step_has_a_process_of_its_own_that_ends_cleanly(where, request):
    """first -> alone[3 keys] -> last"""
    project = request.getfixturevalue(where)
    project.pipeline("""
        import atexit
        log = (OUT / "unflushed").open("a")
        @asset()
        def first():
            trace("first")
            return os.getpid()
        @asset(inputs={"_first": first}, partitions={"k": partitions([1, 2, 3])}, isolated=True)
        def alone(k, _first):
            log.write(f"{k}\\n")
            atexit.register(print, f"goodbye from {k}")
            return [os.getpid(), "x" * 5_000_000]
        @asset(inputs={"first": first, "alone": collect(alone)})
        def last(first, alone):
            trace("processes", len({pid for pid, _ in alone} - {first, os.getpid()}))
    """)
    done = project.cli("get", "last", **ONE_WORKER)
    assert done.returncode == 0, done.stderr
    assert project.lines("processes") == ["3"]
    assert project.lines("first") == ["x"]
    assert sorted(project.lines("unflushed")) == ["1", "2", "3"]
    assert all(f"[pipeline.py:alone[k={k}]] goodbye from {k}" in done.stderr for k in (1, 2, 3))
    assert "attempt" not in done.stderr


SERVERS = {
    "process": "trace('pid', subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(99)'], "
    "pass_fds=[server.fileno()], start_new_session=True).pid); server.server_close()",
    "thread": "trace('pid', os.getpid()); threading.Thread(target=server.serve_forever, daemon=True).start()",
}


@pytest.mark.parametrize("start", SERVERS.values(), ids=SERVERS)
def test_a_server_that_a_task_starts_lasts_until_the_run_ends(project, start):
    """serve -> use, which needs another worker"""
    project.pipeline(f"""
        import socket, socketserver, subprocess, sys, threading
        @task()
        def serve():
            server = socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler)
            {start}
            return server.server_address[1]
        @task(inputs={{"port": serve}}, isolated=True)
        def use(port): socket.create_connection(("127.0.0.1", port)).close()
    """)
    done = project.cli("run", "use", **ONE_WORKER)
    assert done.returncode == 0, done.stderr
    deadline = time.monotonic() + 10
    while os.path.exists(f"/proc/{project.lines('pid')[0]}"):
        assert time.monotonic() < deadline
        time.sleep(0.05)


KEYS = '@asset(partitions={"k": partitions([1, 2, 3])})'

LEAKS = {
    # A name: what runs at import, what each key looks at first, and what it then leaves.
    "random": ("import random; random.seed(1)", "random.random()", ""),
    "numpy": ("import numpy as np; np.random.seed(1)", "np.random.rand()", ""),
    "generator": ("RNG = np.random.default_rng(1)", "RNG.random()", ""),
    "own_random": ("DICE = {'a': random.Random(1)}", "DICE['a'].random()", ""),
    "counter": ("import itertools; IDS = itertools.count()", "next(IDS)", ""),
    "variable": ("", "os.environ.get('LEFT')", "os.environ['LEFT'] = 'x'"),
    "removed": ("os.environ['GIVEN'] = 'x'", "os.environ.get('GIVEN')", "del os.environ['GIVEN']"),
    "zone": ("", "time.localtime(0).tm_hour", "os.environ['TZ'] = 'EST+5'; time.tzset()"),
    "directory": ("", "os.path.basename(os.getcwd())", "os.chdir('/')"),
    "search_path": ("import sys", "len(sys.path)", "sys.path.insert(0, 'x')"),
    "new_search_path": ("", "len(sys.path)", "sys.path = ['x', *sys.path]"),
    "digits": ("import decimal", "str(decimal.Decimal(1) / 3)", "decimal.getcontext().prec = 2"),
    "language": ("import locale", "locale.setlocale(locale.LC_TIME)", "locale.setlocale(2, 'C.UTF-8')"),
    "printed": ("", "str(np.array([1 / 3]))", "np.set_printoptions(precision=2)"),
    "errors": ("", "np.geterr()", "np.seterr(all='raise')"),
    "pandas": (
        "import pandas as pd",
        "pd.get_option('display.precision')",
        "pd.options.display.precision = 1",
    ),
    "polars": (
        "import polars as pl",
        "str(pl.Series([1 / 3] * 9))",
        "pl.Config.set_float_precision(1); pl.Config.set_tbl_rows(2)",
    ),
    "figures": ("import matplotlib.pyplot as plt", "len(plt.gca().lines)", "plt.plot([k])"),
    "style": ("", "plt.rcParams['axes.facecolor']", "plt.style.use('ggplot')"),
    "tables": (
        "import duckdb; duckdb.sql('create macro twice(x) as 2 * x')",
        "duckdb.sql('show tables').fetchall() + duckdb.sql('select twice(1)').fetchall()",
        "duckdb.execute('create table t as select 1; create view v as from t; create macro m() as 1')",
    ),
    "division": ("", "duckdb.sql('select 1 / 2').fetchall()", "duckdb.sql('set integer_division = true')"),
    "rows": (
        "CON = duckdb.connect(); CON.execute('create table t (n int)')",
        "CON.execute('from t').fetchall()",
        "CON.execute('insert into t values (1)')",
    ),
    "nested": ("DEFAULTS = {'a': {'b': [1]}}", "str(DEFAULTS)", "dict(DEFAULTS)['a']['b'].append(k)"),
    "large": ("LARGE = {i: [i] for i in range(5000)}", "LARGE[7][:]", "row = LARGE[7]; row.append(k)"),
    "rebound": ("N = 0\ndef bump():\n    global N\n    N += 1", "N", "bump()"),
    "of_class": ("class Model:\n    rate = 1", "Model.rate", "Model.rate += 1"),
    "frame": ("FRAME = pd.DataFrame({'a': [1]})", "FRAME.to_dict('list')", "FRAME[f'c{k}'] = k"),
    "cell": ("CELLS = pd.DataFrame({'a': [1]})", "int(CELLS.a.sum())", "CELLS.loc[0, 'a'] += 1"),
    "relation": (
        "OWN = duckdb.connect(); OWN.execute('create table t (n int)')",
        "OWN.sql('show tables').fetchall() + OWN.table('t').fetchall()",
        "OWN.table('t').insert([1]); OWN.sql('select 1').create('u'); OWN.sql('select 2').create_view('v')",
    ),
    "array": ("ARRAY = np.zeros(2)", "ARRAY.sum()", "ARRAY[:1][0] += 1"),
    "polars_frame": (
        "COLUMNS = pl.DataFrame({'a': [1]})",
        "COLUMNS.height",
        "COLUMNS.extend(COLUMNS.clone())",
    ),
    "default": ("def add(items=[]): items.append(1); return len(items)", "add()", ""),
    "closure": (
        "def make(n=0):\n    def count():\n        nonlocal n\n        n += 1\n        return n\n"
        "    return count\ncount = make()",
        "count()",
        "",
    ),
    "by_a_library": ("import operator; HEAP = [1]", "HEAP[:]", "operator.iadd(HEAP, [k])"),
    "new_global": ("", "'MADE' in globals()", "globals()['MADE'] = 1"),
    "per_thread": ("import threading; LOCAL = threading.local()", "vars(LOCAL).copy()", "LOCAL.k = k"),
    "context": ("import contextvars; KEY = contextvars.ContextVar('key')", "KEY.get(0)", "KEY.set(k)"),
    "position": ("TEXT = open(os.__file__)", "TEXT.readline()", ""),
    "sqlite": (
        "import sqlite3; DB = sqlite3.connect(':memory:')",
        "DB.execute('select name from sqlite_master').fetchall()",
        "DB.execute('create table t (n)')",
    ),
    "transaction": (
        "",
        "duckdb.sql('show tables').fetchall()",
        "duckdb.begin(); duckdb.sql('create table t(n int)')",
    ),
    "cursor": ("", "CON.execute('show tables').fetchall()", "CON.cursor().execute('create table u (n int)')"),
    "closed": ("", "CON.execute('select 1').fetchall()", "CON.close()"),
    "registered": (
        "",
        "duckdb.sql('show tables').fetchall() + duckdb.sql('from duckdb_variables()').fetchall()",
        "duckdb.register('r', FRAME); duckdb.create_function('f', lambda n: n, [int], int); "
        "duckdb.execute('set variable v = 1; attach \\':memory:\\' as other; use other')",
    ),
    "view": ("GRID = np.ones((2, 2))", "GRID.sum()", "flat = np.asarray(GRID).reshape(-1); flat += 1"),
    "axis": ("", "FRAME.index.name", "FRAME.index.name = 'row'"),
    "chained": ("import collections; CHAIN = collections.ChainMap({})", "len(CHAIN)", "CHAIN[k] = 1"),
    "parser": ("import configparser; INI = configparser.ConfigParser()", "len(INI)", "INI.add_section('a')"),
    "queued": ("import queue; QUEUE = queue.Queue()", "QUEUE.qsize()", "QUEUE.put(k)"),
    "hashed": ("import hashlib; HASH = hashlib.sha256()", "HASH.hexdigest()", "HASH.update(b'a')"),
    "buffer": ("import io; BUFFER = io.BytesIO(b'ab')", "BUFFER.read()", "BUFFER.write(b'c')"),
    "csv_rows": ("import csv; ROWS = csv.reader('abc')", "next(ROWS)", ""),
    "defaults": ("BY = collections.defaultdict(int, dict.fromkeys(range(99)))", "len(BY)", "BY[-k]"),
    "assigned": (
        "import pydantic\nclass Options(pydantic.BaseModel):\n    n: int = 0\nOPTIONS = Options()",
        "OPTIONS.model_dump(exclude_unset=True)",
        "OPTIONS.n = k",
    ),
    "single": (
        "class Single:\n    it = None\n    def __new__(cls):\n        if cls.it is None:\n"
        "            cls.it = super().__new__(cls)\n            cls.it.items = []\n        return cls.it",
        "Single().items[:]",
        "Single().items.append(k)",
    ),
    "semaphore": (
        "import asyncio; LIMIT = asyncio.Semaphore(1)\nasync def one():\n    async with LIMIT:\n"
        "        await asyncio.sleep(0)\nasync def both(): return await asyncio.gather(one(), one())",
        "asyncio.run(both())",
        "",
    ),
    "dict_rows": (
        "NAMED = sqlite3.connect(':memory:'); NAMED.row_factory = lambda _, row: {'row': row}",
        "NAMED.execute('select name from sqlite_master').fetchall()",
        "NAMED.execute('create table t (n)')",
    ),
    "patched": ("import string", "string.digits", "string.digits = 'x'"),
}


def leaking(names):
    text = "".join(f"{LEAKS[name][0]}\n" for name in LEAKS if name in names)
    for name in names:
        _, seen, left = LEAKS[name]
        text += f"{KEYS}\ndef {name}_(k):\n    seen = {seen}\n    {left}\n    return repr(seen)\n"
    inputs = ", ".join(f"{name!r}: collect({name}_)" for name in names)
    return f"{text}@asset(inputs={{{inputs}}})\ndef every(**seen): return seen"


@pytest.mark.parametrize("where", ["project", "cluster_project"])
def test_no_key_sees_what_another_left(where, request):
    project = request.getfixturevalue(where)
    project.pipeline(leaking(LEAKS))
    seen = project.value("every", **ONE_WORKER)
    assert {name: values for name, values in seen.items() if len(set(values)) != 1} == {}
    assert (seen["removed"][0], seen["rows"][0], seen["figures"][0]) == ("'x'", "[]", "0")


def test_an_estimator_is_still_the_one_in_its_pipeline_after_it_is_put_back(project):
    project.pipeline(f"""
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler
        SCALER = StandardScaler()
        MODEL = make_pipeline(SCALER)
        {KEYS}
        def mean(k):
            was_fitted = hasattr(SCALER, "mean_")
            MODEL.fit([[0], [2 * k]])
            return [was_fitted, SCALER.mean_.item()]
    """)
    assert list(project.value("mean", **ONE_WORKER).values()) == [[False, 1], [False, 2], [False, 3]]


def test_unseeded_generators_run_on_even_after_a_step_that_seeds(project):
    project.pipeline("""
        import random, numpy as np
        OWN, NEW, OLD = random.Random(), np.random.default_rng(), np.random.RandomState()
        BY_CLOCK = np.random.default_rng(time.time_ns())
        state = random.getstate(); random.seed(1); random.setstate(state)
        @asset(partitions={"k": partitions(list(range(6)))})
        def v(k):
            drawn = [each.random() for each in (random, np.random, OWN, NEW, OLD, BY_CLOCK)]
            random.seed(0), np.random.seed(0)
            return drawn
    """)
    assert len({n for drawn in project.value("v", **ONE_WORKER).values() for n in drawn}) == 36


MEMOS = """
import duckdb, functools, numpy as np, pandas as pd, sys
from dotenv import load_dotenv
def load(name, value=1):
    trace("loads", name)
    return value

@functools.lru_cache(maxsize=4)
def cached(): return load("cached", {"n": 1})
MODEL = None
def by_global():
    global MODEL
    if MODEL is None:
        MODEL = load("by_global")
    return MODEL
CACHE = {}
def by_key(name):
    if name in CACHE:
        return CACHE[name]
    value = CACHE[name] = load(name)
    return value
TABLE, ready = {}, False
def fill(): TABLE.update(n=load("by_flag"))
def by_flag():
    global ready
    if not ready:
        fill()
        ready = True
    return TABLE["n"]
class Lazy:
    def __init__(self): self.it, self.calls = None, []
    def get(self):
        self.calls.append(1)
        self.it = self.it or load("by_object")
        return self.it * len(self.calls)
    @functools.cached_property
    def n(self): return load("by_property")
LAZY = Lazy()
def remember(function):
    results = {}
    def wrapper(*arguments):
        try:
            return results[arguments]
        except KeyError:
            return results.setdefault(arguments, function(*arguments))
    return wrapper
@remember
def decorated(): return load("decorated")
@functools.cache
def frame(): return load("frame", pd.DataFrame({"n": [1]}))
def filtered():
    rows = frame()[frame().n > 0]
    rows["m"] = 1
    return int(rows.m.sum())

@functools.cache
def configure(): load("dotenv", load_dotenv(".env"))
@functools.cache
def tables(): duckdb.sql(f"create table kept as select {load('tables')} as n")
def query():
    duckdb.sql("create table scratch as select 0 as n")
    tables()
    return duckdb.sql("select kept.n + scratch.n from kept, scratch").fetchall()[0][0]
@functools.cache
def seed(): np.random.seed(load("seed"))
def plugin():
    sys.path.insert(0, "plugins")
    import extra
    return extra.N
def imported():
    import late
    return int(os.environ["LATE"])
"""
MEMOISED = {
    "cached": "cached()['n']",
    "by_global": "by_global()",
    "by_key": "by_key('by_key')",
    "by_flag": "by_flag()",
    "by_object": "LAZY.get()",
    "by_property": "LAZY.n",
    "decorated": "decorated()",
    "frame": "filtered()",
    "dotenv": "configure() or int(os.environ['FROM_FILE'])",
    "tables": "query()",
    "seed": "seed() or int(np.random.rand() == np.random.RandomState(1).rand())",
    "plugin": "plugin()",
    "late": "imported()",
}


def test_memoised_loads_are_shared_with_whatever_they_set_up(project):
    project.write(".env", "FROM_FILE=1")
    project.pipeline("trace('loads', 'plugin'); N = 1", "plugins/extra.txt")
    (project.root / "plugins/extra.txt").rename(project.root / "plugins/extra.py")
    project.pipeline("trace('loads', 'late'); os.environ['LATE'] = '1'", "late.py")
    steps = "".join(f"{KEYS}\ndef {name}_(k): return {call}\n" for name, call in MEMOISED.items())
    project.pipeline(MEMOS + steps)
    for name in MEMOISED:
        assert list(project.value(f"{name}_", **ONE_WORKER).values()) == [1, 1, 1], name
    assert project.lines("loads") == list(MEMOISED)


def test_what_a_memoised_helper_sets_up_is_hidden_from_steps_that_do_not_use_it(project):
    project.pipeline(f"""
        import duckdb, functools
        @functools.cache
        def connect():
            trace("loads")
            os.environ["REGION"] = "eu"
            duckdb.sql("create table t as select 1")
        def seen(): return [os.environ.get("REGION"), len(duckdb.sql("show tables").fetchall())]
        {KEYS}
        def user(k): return connect() or seen()
        @asset(inputs={{"user": user}}, partitions={{"k": partitions_from(user)}})
        def other(k, user): return user + seen()
    """)
    assert list(project.value("other", **ONE_WORKER).values()) == [["eu", 1, None, 0]] * 3
    assert project.lines("loads") == ["x"]


def test_what_only_looks_memoised_is_not_shared(project):
    bodies = {
        "changed": "settings().append(k); return len(settings())",
        "changed_global": "lazy().append(k); return len(lazy())",
        "drawn": "return int(generator().random() == random.Random(1).random())",
        "unkeyed": "return int(first(k) == k)",
        "seen": "return int(is_new(k % 1))",
        "counted": "return count('all')",
        "switched": "region(k % 2); return int(os.environ['REGION'] == str(k % 2))",
    }
    steps = "".join(f"{KEYS}\ndef {name}(k): {body}\n" for name, body in bodies.items())
    inputs = ", ".join(f"{name!r}: collect({name})" for name in bodies)
    project.pipeline(f"""
import functools, random
@functools.cache
def settings(): return []
@functools.cache
def generator(): return random.Random(1)
@functools.cache
def region(name): os.environ["REGION"] = str(name)
LAZY, FIRST, SEEN, COUNTS = None, None, set(), {{}}
def lazy():
    global LAZY
    if LAZY is None: LAZY = list()
    return LAZY
def first(k):
    global FIRST
    if FIRST is None: FIRST = int(k)
    return FIRST
def is_new(group):
    if group in SEEN: return False
    SEEN.add(group)
    return True
def count(name):
    if name not in COUNTS: COUNTS[name] = int()
    COUNTS[name] += 1
    return COUNTS[name]
{steps}
@asset(inputs={{{inputs}}})
def every(**seen): return seen
""")
    assert project.value("every", **ONE_WORKER) == {name: [1, 1, 1] for name in bodies}


@pytest.mark.parametrize("where", ["project", "cluster_project"])
def test_importing_one_file_does_nothing_to_the_steps_of_another(where, request):
    """loud[k] -> quiet[k] -> last[k], where only the file of `loud` has effects"""
    project = request.getfixturevalue(where)
    project.write("data/keep", "")
    project.write(
        "lib.py",
        """
        import duckdb, os, random
        RULES = []
        def seen():
            seeded = random.random() == random.Random(1).random()
            tables = duckdb.sql("show tables").fetchall()
            return [os.environ.get("MODE"), os.getcwd().endswith("data"), len(RULES), seeded, len(tables)]
        """,
    )
    project.pipeline(
        f"""
        import duckdb, lib, random
        trace("imports", os.getpid())
        os.environ["MODE"] = "loud"
        os.chdir("data")
        lib.RULES.append("loud")
        random.seed(1)
        duckdb.sql("create table t as select 1")
        {KEYS}
        def loud(k): return [lib.seen()]
        @asset(inputs={{"seen": asset_ref("quiet.py:quiet")}}, partitions={{"k": partitions([1, 2, 3])}})
        def last(k, seen): return [*seen, lib.seen()]
        """,
        "loud.py",
    )
    project.pipeline(
        """
        import lib
        @asset(inputs={"seen": asset_ref("loud.py:loud")}, partitions={"k": partitions([1, 2, 3])})
        def quiet(k, seen): return [*seen, lib.seen()]
        """,
        "quiet.py",
    )
    loud, quiet = ["loud", True, 1, True, 1], [None, False, 0, False, 0]
    assert list(project.value("last", **ONE_WORKER).values()) == [[loud, quiet, loud]] * 3
    assert len(project.lines("imports")) == len(set(project.lines("imports")))


def test_a_library_that_one_file_patches_is_whole_for_another(project):
    project.pipeline("import string\nstring.digits = 'x'\n@asset()\ndef a(): return string.digits", "a.py")
    project.pipeline("""
        import string
        @asset(inputs={"a": asset_ref("a.py:a")})
        def b(a): return a + string.digits
    """)
    assert project.value("b", **ONE_WORKER) == "x0123456789"


def test_a_file_that_cannot_be_imported_twice_gets_a_fresh_worker(project):
    project.pipeline(f"""
        import itertools, multiprocessing
        multiprocessing.set_start_method("spawn")
        IDS = itertools.count()
        {KEYS}
        def v(k): return next(IDS)
    """)
    assert list(project.value("v", **ONE_WORKER).values()) == [0, 0, 0]


def test_each_key_imports_from_its_own_folder_and_each_branch_starts_afresh(project):
    for key in 1, 2, 3:
        project.write(f"plugins/{key}/rules.py", f"N = {key}")
    project.pipeline(f"""
        import sys
        SEEN = []
        def branch(n):
            SEEN.append(n)
            return len(SEEN)
        {KEYS}
        def v(k):
            sys.path.insert(0, f"plugins/{{k}}")
            import rules
            return [rules.N, *parallel_map(branch, range(3))]
    """)
    assert list(project.value("v", **ONE_WORKER).values()) == [[k, 1, 1, 1] for k in (1, 2, 3)]


def test_a_fork_pool_works_after_a_step_that_used_polars(project):
    project.pipeline("""
        import multiprocessing, polars as pl
        def total(n): return pl.DataFrame({"a": range(n)}).group_by(pl.col("a") % 2).len()["len"].sum()
        @asset()
        def first(): return total(10_000)
        @asset(inputs={"n": first}, timeout_seconds=20)
        def pooled(n):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pool.map(total, [n, 5])
    """)
    assert project.value("pooled", **ONE_WORKER) == [10_000, 5]
    assert project.value("pooled", "--refresh", "pooled", **ONE_WORKER) == [10_000, 5]  # on a warmed worker


def test_a_global_that_one_step_fills_is_empty_for_a_step_that_does_not(project):
    project.write("registry.py", "NAMES = []")
    project.write("plugin.py", "import registry\nregistry.NAMES.append('plugin')")
    project.pipeline(f"""
        import registry
        SETTINGS = None
        def configure():
            global SETTINGS
            if SETTINGS is None:
                SETTINGS = dict(depth=trace("loads") or 3)
        {KEYS}
        def first(k): return [SETTINGS, registry.NAMES[:]]
        @asset(inputs={{"first": first}}, partitions={{"k": partitions_from(first)}})
        def filler(k, first):
            configure()
            import plugin
            return [first, [SETTINGS, registry.NAMES[:]]]
        @asset(inputs={{"filler": filler}}, partitions={{"k": partitions_from(first)}})
        def last(k, filler): return [*filler, [SETTINGS, registry.NAMES[:]]]
    """)
    empty, full = [None, []], [{"depth": 3}, ["plugin"]]
    assert list(project.value("last", **ONE_WORKER).values()) == [[empty, full, empty]] * 3
    assert project.lines("loads") == ["x"]


LATER_FILES = {
    "imports the helper's module": "import table",
    "registers a function": "import table\ncommon.HOOKS.append(table.grow)",
}


@pytest.mark.parametrize("at_import", LATER_FILES.values(), ids=LATER_FILES)
def test_a_helper_is_followed_into_what_a_later_file_brings(project, at_import):
    project.write("table.py", "ROWS = [0] * 100\ndef grow():\n    ROWS.append(1)\n    return len(ROWS)")
    lazily = "\n    if wanted:\n        import table\n        return table.grow()"
    hooks = "\n    return HOOKS[0]() if wanted else None"
    project.write("common.py", f"HOOKS = []\ndef size(wanted):{hooks if 'HOOKS' in at_import else lazily}")
    head = "from barca import *\nimport common\n"
    project.write("early.py", f"{head}@asset()\ndef first(): return common.size(False)")
    project.write(
        "late.py",
        f"{head}from early import first\n{at_import}\n"
        '@asset(inputs={"_first": first}, partitions={"k": partitions([1, 2, 3])})\n'
        "def sizes(k, _first): return common.size(True)",
    )
    assert list(project.value("sizes", **ONE_WORKER).values()) == [101] * 3


def test_a_helper_that_many_steps_give_their_own_objects_changes_none_for_the_next_key(project):
    steps = (f"ROWS{n} = [0] * 100\n{KEYS}\ndef a{n}(k): trace('sizes', grow(ROWS{n}))" for n in range(40))
    project.pipeline("def grow(rows):\n    rows.append(1)\n    return len(rows)\n" + "\n".join(steps))
    project.json("get", **ONE_WORKER)
    assert project.lines("sizes") == ["101"] * 120


def test_a_large_constant_that_is_only_read_costs_a_key_nothing(project):
    """Comparing it after each key would take a minute."""
    project.pipeline("""
        TABLE = {n: {"n": n} for n in range(300_000)}
        def scaled(rows, k):
            row = dict(rows[k])
            row["n"] *= 2
            return row
        @asset(partitions={"k": partitions(list(range(3000)))})
        def v(k): return scaled(TABLE, k)["n"]
    """)
    started = time.monotonic()
    assert project.executed("v", **ONE_WORKER) == 3000
    assert time.monotonic() - started < 20
