"""Docstrings, names, places and logging count exactly where code could notice them."""

import shutil

import pytest
from support.sources import read, result, sharing, step, write

from barca.planner.block_parts import BlockReader, in_use
from barca.planner.hashing import changed_parts

DOC = '"""<<One.|Two.>>"""'
HELPER = f"def f():\n    {DOC}\n    return 1\n"
CLASS = f"class C:\n    {DOC}\n    def f(self):\n        {DOC}\n"
LOG = "import logging\nLOG = logging.getLogger(__name__)\n"
RENAMED = "@asset(name='v')\ndef <<first|second>>(): "


def wirings(root, text, node="v", **environ):
    """The node before and after the edit. A file's name may be edited too."""
    found = []
    for edited in (False, True):
        for old in root.rglob("*.py"):
            old.unlink()
        write(root, text, edited)
        graph = read(root, **environ)
        wiring = graph.wirings[graph.find(node).id]
        found.append((wiring.definition, BlockReader(in_use).whole(wiring.parts)))
    return found


def causes(root, text, **environ):
    (before, then), (after, now) = wirings(root, text, **environ)
    found = changed_parts(then, now)
    assert bool(found) == (before != after)
    return found


def moved(text, to="marts/new.py"):
    return f"--- <<old.py|{to}>>\nfrom barca import *\n{text}"


def inputs(parameters, expression):
    """Whatever the two parameters are called, the first gets the asset `one`."""
    first, second = (each.partition(":")[0] for each in parameters.split(", "))
    return (
        "@asset()\ndef one(): ...\n@asset()\ndef two(): ...\n"
        f"@asset(inputs={{'{first}': one, '{second}': two}})\ndef v({parameters}): return {expression}\n"
    )


HARMLESS = {
    "the step's docstring": f"@asset()\ndef v():\n    {DOC}\n    return 1",
    "a docstring added": '@asset()\ndef v():\n    <<|"""Uses RATE in y ~ f(x)."""\n    >>return 1\nRATE = 1',
    "a helper's docstring": HELPER + step("f()"),
    "a docstring beside a library": "import shop\n" + HELPER + step("shop.price(f())"),
    "the docstring of a function given to pandas": "import pandas as pd\n"
    + HELPER
    + step("pd.Series().apply(f)"),
    "a class's docstrings": CLASS + step("C().f()"),
    "a module's docstring": "import lib" + step("lib.N") + f"--- lib.py\n{DOC}\nN = 1",
    "a cached helper's docstring": "import functools\n@functools.cache\n" + HELPER + step("f()"),
    "renamed": RENAMED + "return 1",
    "renamed, beside a setting": "import random\nrandom.seed(1)\n" + RENAMED + "return random.random()",
    "an input renamed, with its parameter": inputs("<<a|z>>, b", "[<<a|z>> + n for n in b], b.a, f(a=1)"),
    "name= added": "@asset(<<|name='other'>>)\ndef v(): return 1",
    "moved": moved("RATE = 2\ndef f(x): return RATE * x" + step("sorted([1], key=f), (lambda: f(1))()")),
    "moved, with a logger": moved(LOG + step("LOG.info('a')")),
    "moved, with module-level code": moved("import random\nrandom.seed(1)\nA = []\nA.append(1)" + step("A")),
    "moved within its folder": moved(
        "from pathlib import Path\nHERE = Path(__file__).resolve().parent" + step("HERE"), "new.py"
    ),
    "its helpers moved": "from <<old|marts.new>> import f"
    + step("f()")
    + moved("from lib import N\ndef f(): return N\n")
    + "--- lib.py\nN = 1",
    "logging set up": "import logging\n<<|logging.basicConfig(level='INFO')>>" + step("logging.info('a')"),
    "a handler added": LOG + "import sys\n<<|h = logging.StreamHandler(sys.stderr)\n"
    "h.setFormatter(logging.Formatter('%(message)s'))\nLOG.addHandler(h)\nLOG.propagate = False>>"
    + step("LOG.info('a')"),
    "loggers silenced": LOG
    + "for name in ['a'<<|, 'b'>>]: logging.getLogger(name).setLevel(logging.ERROR)"
    + step("1"),
    "logging set up by a helper": "from lib import set_up\nset_up(<<10|20>>)"
    + step("1")
    + "--- lib.py\nimport logging, os\ndef set_up(level):\n"
    "    logging.basicConfig(level=os.getenv('LEVEL', level))",
    "logging from a dict": "import logging.config\nC = {'version': 1<<|, 'root': {}>>}\n"
    "logging.config.dictConfig(C)" + step("1"),
    "loguru": "from loguru import logger\n<<|logger.remove()\nlogger.add('a.log')>>"
    + step("logger.info('a')"),
    "warnings silenced": "import warnings, pandas as pd\n"
    "<<|warnings.simplefilter(action='ignore', category=pd.errors.PerformanceWarning)>>"
    + step("warnings.warn('a')"),
    "an indexed table": "import pandas as pd\ndf = pd.DataFrame()\nX = df.set_index('<<a|b>>')" + step("1"),
    "a table beside a literal query": "import duckdb, pandas as pd\nT = pd.DataFrame([<<1|2>>])\n"
    "Q = 'select 1'" + step("duckdb.sql(Q)"),
    "a list beside a query from a file": "import duckdb\nA = [<<1|2>>]"
    + step("duckdb.sql(open('q.sql').read())"),
    "a helper beside safe YAML": "import yaml\ndef f(): return <<1|2>>"
    + step("yaml.load('a', yaml.SafeLoader)"),
    "a package imported for another step": "<<|import shop\ndef f(): return shop.price()>>" + step("1"),
}

CHANGE_THE_RESULT = {
    "__doc__": HELPER + step("f.__doc__"),
    "a method of __doc__": HELPER + step("f.__doc__.strip()"),
    "getattr": HELPER + step("getattr(f, '__doc__')"),
    "a template": HELPER + step("'{0.__doc__}'.format(f)"),
    "getdoc": "import inspect\n" + HELPER + step("inspect.getdoc(f)"),
    "its own docstring": f"@asset()\ndef v():\n    {DOC}\n    return v.__doc__",
    "a module's __doc__": "import lib" + step("lib.__doc__") + f"--- lib.py\n{DOC}",
    "an instance's docstring": CLASS + step("C().__doc__"),
    "a method's docstring": CLASS + "def doc(thing): return thing.f.__doc__" + step("doc(C())"),
    "a nested docstring": f"@asset()\ndef v():\n    def f():\n        {DOC}\n    return f.__doc__",
    "a decorator that reads it": "def doc(f): return f.__doc__\n@doc\n" + HELPER + step("f"),
    "a registry's docstrings": "R = []\ndef add(f): R.append(f)\n@add\n"
    + HELPER
    + step("[g.__doc__ for g in R]"),
    "a docstring through globals()": HELPER + step("globals()['f'].__doc__"),
    "a docstring through a frame": f"import sys\n@asset()\ndef v():\n    {DOC}\n"
    "    return sys._getframe().f_code.co_consts",
    "two files' constants swapped": "from <<a|b>> import N\nfrom <<b|a>> import M"
    + step("N - M")
    + "--- a.py\nN = M = 1\n--- b.py\nN = M = 2",
    "two files swapped, and named": "import a, b\nfrom <<a|b>> import X\nfrom <<b|a>> import Y"
    + step("X, Y, a.N - b.N")
    + "--- <<a|b>>.py\nN = 1\nX = 0\n--- <<b|a>>.py\nN = 2\nY = 0",
    "a logger's level": LOG + "LOG.setLevel(<<10|30>>)" + step("LOG.isEnabledFor(20)"),
    "the root logger's level": "import logging\nlogging.basicConfig(level=<<10|30>>)"
    + step("logging.getLogger().level"),
    "a log kept in memory": LOG
    + "import io\nOUT = io.StringIO()\nlogging.basicConfig(stream=OUT, level=<<10|30>>)"
    + step("LOG.info('a'), OUT.getvalue()"),
    "warnings as errors": "import warnings\nwarnings.simplefilter('<<ignore|error>>')\ndef f():\n"
    "    try: warnings.warn('a')\n    except Warning: return 1" + step("f()"),
    "an exception to errors": "import warnings\nwarnings.simplefilter('error')\n"
    "<<|warnings.simplefilter('ignore')>>\n"
    "def f():\n    try: warnings.warn('a')\n    except Warning: return 1" + step("f()"),
    "recorded warnings": "import warnings\n<<|warnings.simplefilter('ignore')>>\ndef f():\n"
    "    with warnings.catch_warnings(record=True) as seen: warnings.warn('a')\n    return len(seen)"
    + step("f()"),
    "a set-up that does more": "import logging\nA = []\ndef set_up(n):\n    logging.basicConfig()\n"
    "    A.append(n)\nset_up(<<1|2>>)" + step("A"),
}

COUNT = {
    "parameters swapped": (inputs("<<a|b>>, <<b|a>>", "a - b"), "code"),
    "a parameter in locals()": (inputs("<<a|z>>, b", "locals()"), "code"),
    "a parameter that a query could name": (inputs("<<a|z>>, b", "b.query(open('q').read())"), "code"),
    "a parameter that a string names": (inputs("<<a|z>>, b", "evaluate('a * 2')"), "code"),
    "a parameter that is hidden or not": (inputs("<<a|z>>, b", "(lambda a: <<a|z>>)(1)"), "code"),
    "a parameter that is no longer loaded": (inputs("<<a|_a>>, b", "b"), "decorator argument inputs"),
    "a DuckDB view": ("import duckdb\n" + inputs("<<a|z>>: duckdb.DuckDBPyRelation, b", "b"), "parameters"),
    "dimensions swapped": (
        "@asset(partitions={'a': partitions([1]), 'b': partitions([2])})\n"
        "def v(<<a, b|b, a>>): return <<a|b>>",
        "parameters",
    ),
    "help": (HELPER + step("help(f)"), "docstrings"),
    "a model's docstring": (
        f"import pydantic\nclass M(pydantic.BaseModel):\n    {DOC}" + step("M.model_json_schema()"),
        "docstrings",
    ),
    "a function handed to a library": ("import shop\n" + HELPER + step("shop.tool(f)"), "docstrings"),
    "docopt": (
        "from lib import options"
        + step("options()")
        + f"--- lib.py\n{DOC}\nimport docopt\ndef options(): return docopt.docopt(__doc__)",
        "helper lib.py:__doc__",
    ),
    "the docstring of an input": (
        CLASS + "@asset()\ndef a(): return C()\n@asset(inputs={'a': a})\ndef b(a): return a\n"
        "@asset(inputs={'b': b})\ndef v(b): return b.__doc__",
        "docstrings",
    ),
    "its name in a frame": (
        "import inspect\n" + RENAMED + "return inspect.stack()[0].function",
        "the step's name",
    ),
    "its name in a decorator": (
        "def named(f): return lambda: f.__name__\n" + RENAMED.replace("def", "@named\ndef") + "...",
        "the step's name",
    ),
    "__name__": (moved(step("__name__")), "the name of a file"),
    "__file__": (moved(step("__file__"), "new.py"), "the name of a file"),
    "its folder": (moved("import os" + step("os.path.dirname(__file__)")), "the name of a file"),
    "a logger's name": (moved(LOG + step("LOG.name")), "the name of a file"),
    "a class, which a pickle names": (moved("class C: ..." + step("C()")), "the name of a file"),
    "a function that is returned": (moved("def f(): ..." + step("[f]")), "the name of a file"),
    "a table that only a query file names": (
        "import duckdb, pandas as pd\nT = pd.DataFrame([<<1|2>>])" + step("duckdb.sql(open('q.sql').read())"),
        "helper pipeline.py:T",
    ),
    "what YAML fetches by name": (
        "import yaml, lib" + step("yaml.unsafe_load(open('a'))") + "--- lib.py\ndef f(): return <<1|2>>",
        "helper lib.py:f",
    ),
    "a patch whose result is kept": (
        "import shop\nP = shop.patch_numpy(<<1|2>>)" + step("1"),
        "helper pipeline.py:P",
    ),
    "a package imported for its effect": ("<<|import shop.pandas>>" + step("1"), "package shop"),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_an_edit_that_no_code_could_notice_keeps_the_definition(tmp_path, case):
    assert causes(tmp_path, HARMLESS[case]) == []


@pytest.mark.parametrize("case", CHANGE_THE_RESULT)
def test_an_edit_that_changes_the_result_changes_the_definition(tmp_path, case):
    with sharing(1, 2):
        assert causes(tmp_path, CHANGE_THE_RESULT[case])
    assert causes(tmp_path, CHANGE_THE_RESULT[case])
    after = result(tmp_path)
    write(tmp_path, CHANGE_THE_RESULT[case])
    assert result(tmp_path) != after


@pytest.mark.parametrize("case", COUNT)
def test_what_a_library_or_a_pickle_could_notice_is_the_cause(tmp_path, case):
    text, cause = COUNT[case]
    assert causes(tmp_path, text) == [cause]
    with sharing(1, 2):
        assert causes(tmp_path, text) == [cause]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import pandas as pd\ndef f(): ..." + step("<<1|pd.Series(f())>>"), ["code"]),
        ("import pandas as pd\ndef f(): return <<pd.NA|1>>" + step("f()"), ["helper pipeline.py:f"]),
        (
            "from a import A\nfrom b import B" + step("<<|A, >>B") + "--- a.py\nA = 1\n--- b.py\nB = 1",
            ["code"],
        ),
        (moved("A = 1\nB = <<1|2>>" + step("A, B")), ["helper marts/new.py:B"]),
    ],
)
def test_a_cause_names_only_what_changed(tmp_path, text, expected):
    assert causes(tmp_path, text) == expected


def install(root, name, version, requires=None):
    folder = root / "site-packages"
    for old in folder.glob(f"{name}-*"):
        shutil.rmtree(old)
    (info := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Requires-Dist: {requires}\n" if requires else "")
    (folder / name).mkdir(exist_ok=True)


@pytest.mark.parametrize("text", ["import shop" + step("1"), "@asset()\ndef v():\n    import shop"])
def test_the_version_of_a_package_that_is_only_imported_counts(tmp_path, text):
    install(tmp_path, "shop", "1.0")
    assert wirings(tmp_path, text, PYTHONPATH="site-packages")[0][1]["package shop"] == "1.0"


def test_an_unused_call_counts_for_the_libraries_that_its_own_is_built_on(tmp_path):
    install(tmp_path, "shop", "1.0", requires="till")
    install(tmp_path, "till", "1.0")
    text = "import json, shop, till\nA = shop.Session(<<1|2>>)"
    assert causes(tmp_path, text + step("till.total()"), PYTHONPATH="site-packages") == [
        "helper pipeline.py:A"
    ]
    assert causes(tmp_path, text + step("json.dumps(1)"), PYTHONPATH="site-packages") == []


def test_an_ignored_package_is_left_out_also_where_another_requires_it(tmp_path):
    install(tmp_path, "shop", "1.0", requires="My.Bar")
    install(tmp_path, "my_bar", "1.0")
    text = "import shop, my_bar" + step("shop.price(my_bar.show())")

    def packages(settings):
        parts = wirings(tmp_path, f"{text}--- barca.toml\n{settings}", PYTHONPATH="site-packages")[0][1]
        return {part for part in parts if part.startswith("package ")}

    assert packages("") == {"package shop", "package my-bar"}
    assert packages("[cache]\nignore_packages = ['My_Bar']") == {"package shop"}
