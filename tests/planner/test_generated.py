"""Nodes made in loops and factories are found by an import, and hashed with what they closed over."""

import os
import subprocess

import pytest
from support.harness import BARCA, alive, until
from support.sources import graph_of, read, write

from barca.errors import UsageError
from barca.planner.declarations import imported
from barca.planner.graph import Graph
from barca.planner.nodes import Mode
from barca.runtime import probe
from barca.settings.config import load_settings

SOURCES = """
import json, time
from pathlib import Path
RATE = <<2|2>>
def source(table, spec):
    @asset(name=table, **spec.get("options", {}))
    def load(scale=spec["scale"]):
        time.sleep(0)
        return scale * RATE, table
    return load

for table, spec in json.loads(Path("sources.json").read_text()).items():
    source(table, spec)

@asset(inputs={"rows": asset_ref("a")})
def v(rows): return rows
--- sources.json
{"a": {"scale": 1}, "b": {"scale": <<2|3>>, "options": {"retries": 4}}<<|, "c": {"scale": 1}>>}
"""


def definitions(root, **environ):
    graph = read(root, **environ)
    return {node.name: graph.wirings[node.id].definition for node in graph.nodes.values()}


def changed(root, text):
    write(root, text)
    before = definitions(root)
    write(root, text, edited=True)
    return {name for name, now in definitions(root).items() if before.get(name) != now}


@pytest.fixture
def imports(monkeypatch):
    """The modules that have been imported to find their nodes."""
    asked, ask = [], probe.ask
    monkeypatch.setattr(probe, "ask", lambda *given: asked.append(given[-2]) or ask(*given))
    return asked


def test_editing_one_entry_changes_one_node(tmp_path):
    assert changed(tmp_path, SOURCES) == {"b", "c"}
    graph = read(tmp_path)
    assert (graph.find("b").retries, graph.find("b").place) == (4, "pipeline.py:13")
    assert graph.inputs("pipeline.py:v") == ["a"]
    loop = (str(tmp_path / "pipeline.py"), 12)
    assert not any(loop in node.code.places for node in graph.nodes.values()), "it would inherit its reads"


def test_a_file_is_imported_again_only_when_what_it_read_changes(tmp_path, imports):
    text = """
        import glob, os
        for name in [*glob.glob("*.txt"), os.environ["EXTRA"], *["secret"] * ("API_TOKEN" in os.environ)]:
            asset(name=name)(lambda token=os.getenv("API_TOKEN"): 1)
    """
    write(tmp_path, text)
    assert set(definitions(tmp_path, EXTRA="x")) == {"x"}
    imported._cache.clear()
    (tmp_path / "other.csv").touch()
    assert set(definitions(tmp_path, EXTRA="x", UNREAD="1")) == {"x"}
    assert imports == ["pipeline"]
    (tmp_path / "a.txt").touch()
    assert set(definitions(tmp_path, EXTRA="x")) == {"a.txt", "x"}
    before = definitions(tmp_path, EXTRA="y", API_TOKEN="first-value")
    assert set(before) == {"a.txt", "y", "secret"}
    assert len(imports) == 3
    for entry in (tmp_path / ".barca/declared").iterdir():
        assert b"first-value" not in entry.read_bytes()
        entry.write_bytes(b"damaged")
    imported._cache.clear()
    assert definitions(tmp_path, EXTRA="y", API_TOKEN="second-value") == before


def test_a_credential_in_a_decorator_is_neither_stored_nor_out_of_date(tmp_path):
    text = """
        import os
        asset(name="v")(sink(f"sftp://me:{os.environ['DB_PASSWORD']}@host/v.json")(lambda: 1))
    """
    write(tmp_path, text)
    for password in ("first-value", "second-value"):
        assert password in read(tmp_path, DB_PASSWORD=password).find("v").sinks[0].path
    assert not any(b"-value" in each.read_bytes() for each in tmp_path.glob(".barca/declared/*"))


def test_what_a_child_process_read_counts(tmp_path):
    text = """
        import subprocess
        for name in subprocess.check_output(["/bin/cat", "names.txt"], text=True).split():
            asset(name=name)(lambda: 1)
        --- names.txt
        a <<|b>>
    """
    assert changed(tmp_path, text) == {"b"}


MAKE = """
def make(name, held):
    @asset(name=name)
    def node(): return held
make("other", 0)
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("def f(): return <<1|2>>\nmake('v', f)", "v"),
        ("N = <<1|2>>\ndef f(): return N\nmake('v', [f])", "v"),
        ("make('v', lambda: <<1|2>>)", "v"),
        ("def m(n):\n    def f(): ...\n    f.__name__ = n\n    make('v', f)\nm('<<a|b>>')", "v"),
        ("make('v', (lambda: 1, lambda: 2)[<<0|1>>])", "v"),
        ("def add(n): return lambda x: x + n\nmake('v', add(<<1|2>>))", "v"),
        ("from functools import partial\nmake('v', partial(pow, <<1|2>>))", "v"),
        ("import math\nmake('v', math.<<sin|cos>>)", "v"),
        ("class C:\n    def f(self): return <<1|2>>\nmake('v', C().f)", "v"),
        ("import dataclasses as d\n@d.dataclass\nclass C: n: int\nmake('v', C(<<1|2>>))", "v"),
        ("import lib\nmake('v', lib.f)\n--- lib.py\ndef f(): return <<1|2>>", "v"),
        ("import sqlite3\nmake('v', sqlite3.connect(':memory:', <<1|2>>))", "v"),
        ("held = []\nmake('v', held)\nheld.append(<<1|2>>)", "v"),
        ("make('v', {'a', 'b', 'c'})<<|\nmake('w', 1)>>", "w"),
        ("def m(t):\n    def f(): ...\n    f.__doc__ = t\n    return f\nmake('v', m('<<a|b>>'))", "v"),
        ("held = <<1|2>>\nmake('v', 1)", ""),
        ("import decimal\nmake('v', 1)\ndecimal.getcontext().prec = <<3|4>>", "other v"),
        (
            "S = []\nfor n in [<<1|2>>]:\n    S.append(n)\n    make('w', 1)\n@asset\ndef v(): return S",
            "v",
        ),
        ("for n in (1, <<2|3>>):\n    @asset(name=f'n{min(n, 2)}')\n    def f(n=n): return n", "n2"),
        ("def m():\n    @asset\n    def v():\n        '<<a|b>>'\n        return 1\nm()", ""),
        ("def m():\n    @asset\n    def v(): return <<1|2>>\n    @asset\n    def w(): return 1\nm()", "v"),
    ],
)
def test_an_edit_changes_the_nodes_that_could_see_it(tmp_path, text, expected):
    assert changed(tmp_path, MAKE + text) == set(expected.split())


def test_nodes_with_values_that_cannot_be_hashed_differ(tmp_path):
    write(tmp_path, MAKE + "import threading\nfor n in 'ab': make(n, threading.Lock())")
    assert len(set(definitions(tmp_path).values())) == 3


def test_the_hash_is_the_same_in_a_copy_of_the_project(tmp_path):
    text = MAKE + "from pathlib import Path\nmake('v', Path(__file__).parent / 'data')"
    for name in ("one", "two"):
        write(tmp_path / name, text)
    assert definitions(tmp_path / "one") == definitions(tmp_path / "two")


def test_computed_arguments_leave_a_functions_hash_as_it_is(tmp_path):
    text = (
        "def n(): return 3\n@asset(<<retries=3|**{'retries': n()}>>)\n@sink(<<'3'|str(n())>>)\ndef v(): ..."
    )
    assert changed(tmp_path, text) == set()
    node = read(tmp_path).find("v")
    assert (node.retries, node.sinks[0].path, node.place) == (3, "3", "pipeline.py:5")


def test_generated_nodes_take_every_argument(tmp_path):
    graph = graph_of(
        tmp_path,
        """
        from factories import source
        days = source("days")
        --- factories.py
        from barca import *
        def source(name):
            @asset(name=name, partitions={"day": daily("2026-01-01", "2026-01-03")}, batch=batches_by(len))
            @sink(f"out/{name}/")
            def load(day): ...
            @check(load, name=f"{name}_checked")
            def _(value): ...
            return load
        --- reports.py
        from barca import *
        from pipeline import days
        @task(inputs={"week": window(days, -6, 0), "n": param("n", default=2)},
              freshness=Schedule("0 5 * * *"), partitions={"day": partitions_from(days)})
        def report(day, week: dict, n): ...
        --- more.py
        import factories
        factories.source("more")
        """,
    )
    assert graph.checks == {"days": ["days_checked"], "more": ["more_checked"]}
    assert graph.find("days").sinks[0].path == "out/days/"
    assert graph.find("report").schedule.cron == "0 5 * * *"
    assert Mode.WINDOW in [edge.mode for edge in graph.edges["reports.py:report"]]
    assert not graph.files[str(tmp_path / "factories.py")].is_imported


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("for n in 'ab':\n    @asset()\n    def v(): ...", 3, "more than one node here is called 'v'"),
        (
            "for n in 'ab':\n    @asset(name=n)\n    def v(): return n",
            3,
            "a uses `n`, which has another value",
        ),
        ("for n in 'ab':\n    asset(name=n, weight=0)(lambda: 1)", 3, "weight= is 0"),
        (
            "import functools\nfor n in 'ab':\n    @functools.cache\n    @asset(name=n)\n    def v(): ...",
            4,
            "would not apply to the node",
        ),
        (
            "def timed(f): return lambda: f()\nasset(name='v')(timed(sink('v.json')(lambda: 1)))",
            3,
            "not on this node's function",
        ),
        ("asset()(lambda: 1)", 2, "has no name"),
        ("asset(name='v')(lambda x: 1)", 2, "no input and no default"),
        ("asset(name='v', retries=object())(lambda: 1)", 2, "holds a object"),
        (
            "import numpy\nasset(name='v', inputs={'x': previous(numpy.zeros(2))})(lambda x: 1)",
            3,
            "holds a ndarray",
        ),
        (
            "import pathlib\nasset(name='v', inputs={'x': param('x', [pathlib.Path()])})(lambda x: 1)",
            3,
            "holds a PosixPath",
        ),
        ("x = 1\nasset(name=open('missing'))", 3, "FileNotFoundError"),
        ("import sys\nasset(name=sys.exit(3))", 3, "SystemExit"),
    ],
)
def test_a_mistake_is_reported_at_its_line(tmp_path, text, line, cause):
    with pytest.raises(UsageError) as refusal:
        graph_of(tmp_path, text)
    assert refusal.value.message.startswith(f"pipeline.py:{line}: ")
    assert cause in refusal.value.message


def test_wrappers_of_one_function_are_separate_nodes(tmp_path):
    graph = graph_of(
        tmp_path,
        """
        import functools
        def base(): return 1
        def scaled(n): return functools.wraps(base)(lambda: base() * n)
        made = {f"n{n}": asset(name=f"n{n}")(sink(f"{n}.json")(scaled(n))) for n in (2, 3)}
        @asset(inputs=made)
        def v(n2, n3): return n2 + n3
        """,
    )
    assert graph.inputs("pipeline.py:v") == ["n2", "n3"]
    assert [each.path for each in graph.find("n3").sinks] == ["3.json"]


def test_a_generated_node_takes_a_parameter_without_a_default(tmp_path):
    graph = graph_of(
        tmp_path,
        "for n in 'ab': asset(name=n, inputs={'x': param(n)})(lambda x: x)\n--- barca.toml\n[params]\na = 1",
    )
    assert graph.find("a").params[0].value == 1
    assert list(graph.unresolved) == ["b"]


def test_the_planner_alone_imports_nothing(tmp_path):
    write(tmp_path, SOURCES)
    settings = load_settings(str(tmp_path), {})
    with pytest.raises(UsageError, match="has not been imported"):
        Graph(settings, [])
    assert list(read(tmp_path).nodes) == list(Graph(settings, []).nodes)


def test_the_import_ends_when_the_command_is_killed(tmp_path):
    write(tmp_path, "import os, time\nos.mkdir(f'pid{os.getpid()}')\nasset(name=time.sleep(100))")
    command = subprocess.Popen([BARCA, "list"], cwd=tmp_path, env=os.environ | {"BARCA_ENGINE": "off"})
    until(lambda: any(tmp_path.glob("pid*")))
    command.kill()
    command.wait()
    until(lambda: not alive(next(tmp_path.glob("pid*")).name[3:]), 10)
