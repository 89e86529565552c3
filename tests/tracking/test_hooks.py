"""What the hooks report for real calls into real libraries, and that the calls behave as they do without.

An audit hook cannot be removed, so the snippets run in two shared subprocesses: one imports the libraries
before installing the hooks and one after. Each snippet gets its own copy of a small project.
"""

import json
import re
import subprocess
import sys

import pytest

IMPORTS = """
import duckdb, numpy as np, pandas as pd, polars as pl, pyarrow as pa, sqlite3
import pyarrow.csv, pyarrow.dataset as ds, pyarrow.feather, pyarrow.fs, pyarrow.json, pyarrow.orc
import pyarrow.parquet as pq
"""

DRIVER = """
import glob, inspect, io, json, linecache, os, pickle, pkgutil, shutil, subprocess, sys, tempfile, threading
import traceback, warnings
from pathlib import Path
from barca.tracking.hooks import install, paused

reports, existed = [], {}
SAME = {"read_natively": "read", "filled": "wrote", "partitioned": "wrote"}

class Recorder:
    def __getattr__(self, kind):
        kind = SAME.get(kind, kind)
        def record(subject=""):
            assert type(subject) is str
            # Like a real listener, this touches files, and fails on a name with a null byte.
            os.path.exists(subject)
            os.path.realpath(subject)
            if kind == "wrote":
                existed.setdefault(subject, os.path.exists(subject))
            subject = subject.replace(os.getcwd() + "/", "")
            if not subject.startswith("/"):
                reports.append(f"{kind} {subject}".strip())
        return record

def raises(kind, call, *args):
    try:
        call(*args)
    except kind as error:
        return error
    raise AssertionError("nothing was raised")

def connect(*args, **kwargs):
    return duckdb.connect(*args, config={"autoinstall_known_extensions": False, "threads": 1}, **kwargs)

before, after, snippets = json.load(sys.stdin)
exec(before)
install(Recorder())
exec(after)
duckdb.execute("set autoinstall_known_extensions = false")

top = Path.cwd()
(top / "seed/d/sub").mkdir(parents=True)
os.chdir("seed")
table, frame = pa.table({"n": [1]}), pl.DataFrame({"n": [1]})
for name in "a.csv", "b.csv", "k[1].csv", "d/x.csv", "d/sub/y.csv", "plain":
    Path(name).write_text("n\\n1\\n")
Path("a.json").write_text('{"n": 1}')
Path("run.sh").write_text("true")
Path("helper.py").write_text("def fail(): 1 / 0")
pq.write_table(table, "a.parquet")
pq.write_to_dataset(table, "p", basename_template="{i}.parquet")
pq.write_metadata(table.schema, "p/_metadata")
shutil.copytree("p", "q", ignore=shutil.ignore_patterns("_*"))
pa.orc.write_table(table, "a.orc")
frame.write_ipc("a.arrow"), frame.write_ipc_stream("a.arrows"), frame.write_avro("a.avro")
np.save("a.npy", np.ones(2))
sqlite3.connect("s.db").execute("create table t(n)").connection.close()
connect("w.duckdb").close()

results = {}
for number, snippet in enumerate(snippets):
    here = shutil.copytree(top / "seed", top / str(number))
    os.chdir(here)
    os.environ["HOME"] = str(here)
    scope = {**globals(), "con": connect()}
    reports.clear()
    try:
        exec(compile(snippet, "<snippet>", "exec"), scope)
        results[snippet] = {"reports": list(reports), "error": None}
    except Exception:
        results[snippet] = {"reports": [], "error": traceback.format_exc()}
(top / "results.json").write_text(json.dumps(results))
"""

# Each row: the reports expected, then the snippets that must give them. Probes and the environment,
# which libraries also ask about for themselves, are compared only in rows that name them.
PYTHON = {
    "read a.csv": [
        "open('a.csv').close()",
        "open(b'a.csv', 'rb').close()",
        "Path('a.csv').read_text()",
        "os.close(os.open('a.csv', os.O_RDONLY))",
        "t = threading.Thread(target=Path('a.csv').read_text); t.start(); t.join()",
        "with paused():\n t = threading.Thread(target=Path('a.csv').read_text); t.start(); t.join()",
        "with paused():\n with paused(): pass\n open('b.csv').close()\nopen('a.csv').close()",
        "linecache.getline('a.csv', 1)",
        "import importlib.machinery as m; m.SourceFileLoader('x', 'helper.py').get_data('a.csv')",
    ],
    "read missing": ["raises(FileNotFoundError, open, 'missing')"],
    "read d/x.csv": ["os.open('x.csv', os.O_RDONLY, dir_fd=os.open('d', os.O_RDONLY | os.O_DIRECTORY))"],
    "spawned": [
        "subprocess.run(['true', 'a.csv'])",
        "os.system('true')",
        "os.waitpid(os.posix_spawnp('true', ['true'], {}), 0)",
        "os.waitpid(os.fork() or os._exit(0), 0)",
        "from multiprocessing import util; os.waitpid(util.spawnv_passfds(b'/bin/true', ['true'], ()), 0)",
    ],
    "unhooked": [
        "import ctypes; ctypes.CDLL(None).fopen",
        "sqlite3.connect(':memory:').execute('attach ? as s', ['s.db'])",
        "pl.sql(\"select * from read_csv('a.csv')\").collect()",
        "class Odd:\n def __fspath__(self): raise KeyError\nraises(KeyError, os.stat, Odd())",
    ],
    "listed d": ["os.listdir('d')", "list(Path('d').iterdir())"],
    "globbed d/[!.]*.csv": ["glob.glob('d/*.csv')", "glob.glob('*.csv', root_dir='d')"],
    "globbed d/*.csv": ["list(Path('d').glob('*.csv'))", "glob.glob('d/**.csv', include_hidden=True)"],
    "globbed d/**/*.csv": ["list(Path('d').rglob('*.csv'))"],
    "listed .": ["os.listdir()"],
    "listed d, listed d/sub": ["list(os.walk('d'))"],
    "probed a.csv": [
        "os.stat(path='a.csv')",
        "os.path.exists('a.csv')",
        "os.path.lexists('a.csv')",
        "Path('a.csv').is_file()",
        "os.access('a.csv', os.R_OK)",
        "raises(FileExistsError, open, 'a.csv', 'x')",
    ],
    "opened a.csv": ["open('a.csv', 'r+').close()", "open('a.csv', 'a+').close()"],
    "wrote new": [f"open('new', '{mode}').close()" for mode in ("w", "w+", "x")],
    "appended a.csv": ["open('a.csv', 'a').close()", "os.truncate('a.csv', 0)"],
    "logged out": ["import logging; logging.FileHandler('out').close()"],
    "made_folder d": ["os.makedirs('d', exist_ok=True)"],
    "wrote a.csv": ["os.remove('a.csv')"],
    "read a.csv, wrote a.csv, wrote new": ["os.replace('a.csv', 'new')"],
    "read a.csv, wrote new": [
        "shutil.copy('a.csv', 'new')",
        "os.link('a.csv', 'new')",
        "os.symlink('a.csv', 'new')",
    ],
    "connected s.db": [
        "sqlite3.connect(Path('s.db'))",
        "sqlite3.connect('file:s.db?cache=private', uri=True)",
    ],
    "queried s.db": ["sqlite3.connect('file:s%2Edb?mode=ro', uri=True)"],
    "variable REGION": [
        "os.getenv('REGION')",
        "raises(KeyError, lambda: os.environ['REGION'])",
        "'REGION' in os.environ",
        "os.environb.get(b'REGION')",
        "os.path.expandvars('$REGION')",
    ],
    "environment": [
        "dict(os.environ)",
        "os.environ.copy()",
        "list(os.environ.items())",
        "list(os.environb.values())",
        "{**os.environ}",
    ],
    "environment, variable HOME, variable X": [
        "os.environ['X'] = '1'; list(os.environ); os.environ['HOME'], os.environ['X']"
    ],
    "": [
        "os.close(os.dup(0)); open(0, closefd=False).close(); os.stat(0)",
        "sqlite3.connect('file:x?mode=memory', uri=True)",
        "sys.path.insert(0, ''); import helper; sys.path.pop(0)\n"
        "assert '1 / 0' in ''.join(traceback.format_exception(raises(ZeroDivisionError, helper.fail)))",
    ],
}

FRAMES = {
    "read b.csv, read a.csv": [
        "pl.scan_csv(np.array(['a.csv', 'b.csv']))",
        "import collections; pl.scan_csv(collections.deque(['a.csv', 'b.csv']))",
    ],
    "read a.csv": [
        "pl.read_csv('a.csv')",
        "from polars import scan_csv; scan_csv(source=Path('a.csv')).collect()",
        "pl.read_csv('~/a.csv')",
        "pl.scan_csv(Path('a.csv').absolute().as_uri()).collect()",
        "pl.read_lines('a.csv')",
        "pl.read_csv_batched('a.csv').next_batches(1)",
        "pd.read_csv('a.csv')",
        "pd.read_csv('a.csv', engine='pyarrow')",
        "pd.read_fwf('a.csv')",
        "np.loadtxt('a.csv', skiprows=1)",
        "np.fromfile('a.csv', 'u1')",
        "pa.csv.read_csv('a.csv')",
        "pa.csv.open_csv(input_file='a.csv')",
        "pa.OSFile('a.csv')",
        "pa.memory_map('a.csv')",
        "pa.input_stream('a.csv')",
        "pa.CompressedInputStream('a.csv', 'gzip')",
        "pa.fs.LocalFileSystem().open_input_stream('a.csv')",
        "pa.fs.FileSystem.from_uri(os.getcwd())[0].open_input_file('a.csv')",
        "ds.dataset('a.csv', format='csv').to_table()",
    ],
    "read a.parquet": [
        "pl.read_parquet('a.parquet')",
        "pl.read_parquet('a.parquet', use_pyarrow=True)",
        "pl.read_parquet_schema('a.parquet')",
        "pl.read_parquet_metadata('a.parquet')",
        "pd.read_parquet('a.parquet')",
        "pq.read_table('a.parquet')",
        "pq.read_table('a.parquet', filesystem=pa.fs.LocalFileSystem())",
        "pq.ParquetFile('a.parquet')",
        "pq.read_metadata('a.parquet')",
        "pq.read_schema('a.parquet')",
        "pq.ParquetDataset(['a.parquet']).read()",
        "ds.ParquetFileFormat().inspect('a.parquet', pa.fs.LocalFileSystem())",
        "ds.FileSystemDataset.from_paths("
        "['a.parquet'], table.schema, ds.ParquetFileFormat(), pa.fs.LocalFileSystem()).to_table()",
    ],
    "read a.arrow": [
        "pl.read_ipc('a.arrow')",
        "pl.scan_ipc('a.arrow').collect()",
        "pd.read_feather('a.arrow')",
        "pa.feather.read_table('a.arrow')",
        "pa.ipc.open_file('a.arrow')",
    ],
    "read a.arrows": ["pl.read_ipc_stream('a.arrows')", "pa.ipc.open_stream('a.arrows')"],
    "read a.json": [
        "pl.read_json('a.json')",
        "pl.read_ndjson('a.json')",
        "pd.read_json('a.json', lines=True)",
        "pd.read_json('a.json', lines=True, engine='pyarrow')",
        "pa.json.read_json('a.json')",
    ],
    "read a.orc": ["pd.read_orc('a.orc')", "pa.orc.read_table('a.orc')", "pa.orc.ORCFile('a.orc')"],
    "read a.avro": ["pl.read_avro('a.avro')"],
    "read a.npy": ["np.load('a.npy')", "np.load('a.npy', mmap_mode='r')"],
    "read a.csv, read b.csv": ["pl.scan_csv(['a.csv', Path('b.csv')]).collect()"],
    "read d/x.csv": [
        "pa.fs.SubTreeFileSystem('d', pa.fs.LocalFileSystem()).open_input_file('x.csv')",
        "ds.dataset(['x.csv'], format='csv', filesystem=Path('d').absolute().as_uri())",
    ],
    "matched d/**/*.csv": ["pl.read_csv('d/**/*.csv')"],
    "matched k[1].csv, read k[1].csv": ["pl.read_csv('k[1].csv', glob=False)"],
    "read k[1].csv": ["pa.csv.read_csv('k[1].csv')"],
    "matched q/**": [
        "pl.read_parquet('q')",
        "pd.read_parquet('q')",
        "pq.read_table('q/')",
        "ds.dataset('q')",
    ],
    "matched p/**": ["ds.parquet_dataset('p/_metadata')"],
    "listed d, listed d/sub": [
        "pa.fs.LocalFileSystem().get_file_info(pa.fs.FileSelector('d', recursive=True))"
    ],
    "opened a.csv": ["pa.memory_map('a.csv', 'r+')"],
    "read a.csv, wrote new": ["pa.fs.LocalFileSystem().copy_file('a.csv', 'new')"],
    "wrote new": [
        *(f"frame.write_{kind}('new')" for kind in ("csv", "parquet", "ipc", "json", "ndjson", "avro")),
        "frame.lazy().sink_parquet(path='new')",
        "frame.lazy().sink_csv(pl.PartitionBy('new', key='n'), mkdir=True)",
        "frame.lazy().sink_csv(pl.PartitionByKey('new', by='n'), mkdir=True)",
        *(f"table.to_pandas().to_{kind}('new')" for kind in ("csv", "parquet", "feather", "orc")),
        "pq.write_table(table, 'new')",
        "pq.write_to_dataset(table, 'new')",
        "pa.csv.write_csv(table, 'new')",
        "pa.csv.CSVWriter('new', table.schema).close()",
        "pa.feather.write_feather(table, 'new')",
        "pa.ipc.new_file('new', table.schema).close()",
        "pa.OSFile('new', mode='wb').close()",
    ],
    "": [
        "pl.read_csv(b'n\\n1')",
        "pl.read_csv(io.StringIO('n\\n1'))",
        "pa.input_stream(pa.py_buffer(b'a.csv'))",
    ],
}


DUCKDB = {
    "may_match d/*.csv": [
        "con.execute(\"from 'd/*.csv'\")",
        "duckdb.sql(\"select count(*) from glob('~/d/*.csv')\")",
        "con.execute('from read_csv(?)', [['d/*.csv']])",
        "con.read_csv(Path('d/*.csv'))",
    ],
    "connected w.duckdb": ["connect(Path('w.duckdb'))"],
    "queried w.duckdb": ["connect('w.duckdb', read_only=True)"],
    "": ["connect(':memory:named')"],
}

UNCHANGED = [
    """
def step():
    local = pd.DataFrame({"n": [7]})
    for run in duckdb.sql, duckdb.execute, con.sql, con.execute, con.cursor().execute:
        assert run("select n from local").fetchall() == [(7,)]
    assert con.sql("select 1").query("t", "select n from local").fetchall() == [(7,)]
    assert pl.sql("select n from local").collect().item() == 7
    args = kwargs = real = pl.DataFrame({"n": [8]})
    assert con.execute("select args.n from args, kwargs, real").fetchall() == [(8,)]
    assert con.sql("select n from frame").fetchall() == [(1,)]
step()
""",
    """
con.execute("create view v as from 'a.csv'; begin; create table t as select 1")
con.execute("from v").fetchall()
con.execute("rollback")
assert con.execute("select count(*) from duckdb_tables()").fetchall() == [(0,)]
""",
    """
con.execute("create table t(n int)").executemany("insert into t values (?)", ([n] for n in range(3)))
assert con.execute("select count(*) from t").fetchall() == [(3,)]
""",
    """
import weakref
con.execute("from range(1)").fetchall()
reference = weakref.ref(con)
del con
assert reference() is None
""",
    """
for f in os.stat, pl.read_csv, pl.DataFrame.write_csv, pa.csv.read_csv, pa.OSFile, duckdb.connect:
    assert pickle.loads(pickle.dumps(f)) is f, f
""",
    """
assert list(inspect.signature(pl.read_csv).parameters)[0] == "source"
assert list(inspect.signature(os.stat).parameters)[0] == "path" and os.stat.__name__ == "stat"
assert os.stat in os.supports_dir_fd and os.open in os.supports_dir_fd
class Holder: stat = os.stat
assert Holder().stat("a.csv").st_size == 4
""",
    """
class Mine(pa.OSFile): pass
native = pa.lib.OSFile("a.csv")
assert isinstance(native, pa.OSFile) and type(pa.OSFile("a.csv")) is type(native)
assert isinstance(Mine("a.csv"), pa.OSFile) and not isinstance(native, Mine)
assert issubclass(pa.OSFile, pa.NativeFile) and issubclass(type(native), pa.OSFile)
""",
    """
error = raises(FileNotFoundError, os.stat, "missing")
assert [f.name for f in traceback.extract_tb(error.__traceback__)] == ["raises"] and error.__context__ is None
assert "null" in str(raises(ValueError, open, "a\\0"))
assert "path" in str(raises(TypeError, os.stat))
raises(duckdb.ParserException, con.execute, "from read_csv((('")
""",
    """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    pl.read_csv(open("a.csv"))
assert [w.filename for w in caught] == ["<snippet>"], caught
""",
    "assert type(pl.__loader__).__name__ == 'SourceFileLoader' and pl.__spec__.loader is pl.__loader__",
    "open('one', 'w').close(); frame.write_csv('two'); assert not existed['one'] and not existed['two']",
    "tempfile.NamedTemporaryFile(dir='d'), tempfile.TemporaryFile(dir='d'); assert 'wrote d' not in reports",
    "shutil.rmtree('d'); assert 'wrote d/sub/y.csv' in reports and 'wrote y.csv' not in reports",
    """
from pydantic_settings import BaseSettings
class Settings(BaseSettings): region: str = "eu"
reports.clear()
Settings()
assert "environment" in reports and "variable PATH" not in reports
""",
    "list(Path('d').glob('z.csv')); assert reports == ['globbed d/z.csv'], reports",
]

INCIDENTAL = ("probed", "variable", "environment", "made_folder", "unhooked")
CASES = [
    (s, expected) for rows in (PYTHON, FRAMES, DUCKDB) for expected, group in rows.items() for s in group
]


@pytest.fixture(scope="module", params=["imported first", "imported later"])
def results(request, tmp_path_factory):
    top = tmp_path_factory.mktemp("hooks")
    imports = [IMPORTS, ""] if request.param == "imported first" else ["", IMPORTS]
    job = json.dumps([*imports, [snippet for snippet, _ in CASES] + UNCHANGED])
    done = subprocess.run([sys.executable, "-c", DRIVER], input=job, text=True, cwd=top, timeout=120)
    assert done.returncode == 0
    return json.loads((top / "results.json").read_text())


@pytest.mark.parametrize(("snippet", "expected"), CASES)
def test_an_access_is_reported(results, snippet, expected):
    result = results[snippet]
    if lacking := re.search(
        r"module 'polars' has no attribute .*|`\w+` was removed in .*", result["error"] or ""
    ):
        pytest.skip(lacking[0])
    assert not result["error"], result["error"]
    incidental = tuple(kind for kind in INCIDENTAL if kind not in expected)
    if "environment" in expected:
        incidental = ()
    assert {r for r in result["reports"] if not r.startswith(incidental)} == set(expected.split(", ")) - {""}


@pytest.mark.parametrize("snippet", UNCHANGED, ids=range(len(UNCHANGED)))
def test_user_code_behaves_as_it_would_unobserved(results, snippet):
    assert not results[snippet]["error"], results[snippet]["error"]


def test_installing_imports_no_library():
    code = """
import sys
from barca.tracking.hooks import install
install(object())
print(*{"duckdb", "numpy", "pandas", "polars", "pyarrow", "sqlite3"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("library", ["polars", "pyarrow.dataset", "pyarrow.orc", "pandas", "sqlite3", "h5py"])
def test_the_kernel_takes_over_only_for_code_that_no_hook_covers(library):
    code = f"from barca.tracking import hooks; hooks.install(None); import {library}\n"
    code += "print(hooks.report.unhooked_code)"
    found = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert (found != "set()") == (library == "h5py")


def test_the_kernel_takes_over_from_a_hook_that_cannot_be_installed():
    code = """
import polars
del polars.DataFrame.write_csv
from barca.tracking import hooks
hooks.install(None)
assert hooks.report.unhooked_code
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_kernel_takes_over_when_a_reader_of_a_later_polars_is_called():
    code = """
import polars
polars.read_future = lambda path: 7
from barca.tracking import hooks
hooks.install(None)
assert not hooks.report.unhooked_code
assert polars.read_future("a") == 7 and hooks.report.unhooked_code
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
