"""Decorators are read as Python would read them, or refused with a place and a fix."""

import pytest
from support.sources import graph_of

from barca.errors import UsageError
from barca.planner.nodes import Expression, Mode

RAW = "@asset()\ndef raw(): ...\n"


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ("N = 1 + 2\n@asset(retries=N)", "retries", 3),
        ("N = 1\nN = N + 1\n@asset(retries=N)", "retries", 2),
        ("A = B = 4\n@asset(weight=B)", "weight", 4),
        (
            "import datetime as d\n@asset(timeout_seconds=d.timedelta(hours=1).total_seconds())",
            "timeout_seconds",
            3600,
        ),
        ("P = 'shop'\n@asset(description=f'{P.upper()} rows')", "description", "SHOP rows"),
        ("T = {'a': 'b'}\n@asset(tags={**T, 'n': 1})", "tags", {"a": "b", "n": "1"}),
        ("@asset(env=('A', 'B'))", "env", ["A", "B"]),
        ("@asset(freshness=Manual())", "freshness", "manual"),
        ("@asset(freshness=Schedule('0 5 * * *'))", "freshness", "schedule"),
        ("@sensor", "freshness", "manual"),
        ("import barca as b\n@b.task", "kind", "task"),
        ("from barca import sensor as watch\n@watch()", "kind", "sensor"),
        ("from barca.decorators import task as t\n@t()", "kind", "task"),
        (
            "class Job:\n    task: str\nA = [asset for asset in 'ab']\nf = lambda sensor: sensor\n@asset",
            "kind",
            "asset",
        ),
    ],
)
def test_options_are_read(tmp_path, text, field, value):
    assert getattr(graph_of(tmp_path, text + "\ndef v(): ...").find("v"), field) == value


@pytest.mark.parametrize(
    "text",
    [
        RAW + "@asset(inputs=dict(x=raw))",
        RAW + "D = {'y': raw}\nD = {'x': raw}\n@asset(inputs=D)",
        RAW + "alias = raw\n@asset(inputs={name: alias for name in ['x']})",
        RAW + "@asset(inputs={'x': asset_ref('raw')})",
        RAW + "@asset(inputs={'x': asset_ref('pipeline.py:raw')})",
    ],
)
def test_inputs_are_read(tmp_path, text):
    (edge,) = graph_of(tmp_path, text + "\ndef v(x): ...").edges["pipeline.py:v"]
    assert (edge.parameter, edge.upstream, edge.mode) == ("x", "pipeline.py:raw", Mode.WHOLE)


@pytest.mark.parametrize(
    ("setup", "keys"),
    [
        ("K = ['a', 'b']\nP = {'k': partitions(K)}", ["a", "b"]),
        ("P = {'k': partitions(f'{a}{b}' for a in 'ab' for b in range(2) if b)}", ["a1", "b1"]),
        (
            "from itertools import product\nP = {'k': partitions(map(''.join, product('a', 'bc')))}",
            ["ab", "ac"],
        ),
        ("K = ['a']\nK.append('b')\nP = {'k': partitions(K)}", Expression("partitions(K)")),
        ("K = (['a'],)\nK[0].append('b')\nP = {'k': partitions(K[0])}", Expression("partitions(K[0])")),
        (
            "import lib\nlib.N = 3\nP = {'k': partitions(range(lib.N))}",
            Expression("partitions(range(lib.N))"),
        ),
        ("def f(): ...\nP = {'k': partitions(f())}", Expression("partitions(f())")),
    ],
)
def test_keys_are_read_or_left_to_the_module(tmp_path, setup, keys):
    graph = graph_of(tmp_path, setup + "\n@asset(partitions=P)\ndef v(k): ...\n--- lib.py\nN = 1")
    assert graph.find("v").dimensions == {"k": keys}


def test_a_batch_rule_may_be_a_constant(tmp_path):
    text = "B = batches_by(lambda k: k)\n@asset(partitions={'k': partitions([1])}, batch=B)\ndef v(k): ..."
    assert graph_of(tmp_path, text).find("v").batch == Expression("B")


@pytest.mark.parametrize(
    "text",
    [
        "@asset(**{'retries': 2})\ndef v(): ...",
        "N = 1\nfrom os import O_RDWR as N\n@asset(retries=N)\ndef v(): ...",
        "N = 1\nif N: N = 2\n@asset(retries=N)\ndef v(): ...",
        "def f():\n    global N\n    N = 2\nN = 1\nf()\n@asset(retries=N)\ndef v(): ...",
        "N = [1]\nN[0] = 2\n@asset(retries=N[0])\ndef v(): ...",
        "if True:\n    @asset(retries=2)\n    def v(): ...",
        "def v(): ...\nw = asset(retries=2)(v)",
        "from lib import slow\n@slow\ndef v(): ...\n--- lib.py\nfrom barca import *\nslow = asset(retries=2)",
    ],
)
def test_an_argument_that_source_does_not_show_has_the_value_that_an_import_gives(tmp_path, text):
    assert graph_of(tmp_path, text).find("v").retries == 2


def test_a_decorator_of_the_users_may_supply_an_argument(tmp_path):
    text = "def with_db(f): return lambda: f(1)\n@asset()\n@with_db\ndef v(db): ..."
    assert graph_of(tmp_path, text).own == ["pipeline.py:v"]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("@asset(retrys=2)\ndef v(): ...", 2, "`retrys` is not an argument"),
        ("@asset('v')\ndef v(): ...", 2, "only named arguments"),
        ("@asset(weight=0)\ndef v(): ...", 2, "weight= is 0"),
        ("@asset(env='A')\ndef v(): ...", 2, "env= is 'A'"),
        ("@asset(retries=1 // 0)\ndef v(): ...", 2, "ZeroDivisionError"),
        ("@asset(freshness=Schedule('0 0 30 2 *'))\ndef v(): ...", 2, "never fires"),
        ("@asset(freshness=Schedule('* * * * *', max_failures='x'))\ndef v(): ...", 2, "max_failures"),
        ("@asset(inputs={'x': raw})\ndef v(x): ...\n" + RAW, 2, "NameError"),
        ("@asset(inputs={'x': 'raw'})\ndef v(x): ...", 2, "is not an asset"),
        ("def f(): ...\n@asset(inputs={'x': f})\ndef v(x): ...", 3, "plain function"),
        (RAW + "@asset(inputs={'row': raw})\ndef v(rows): ...", 5, "no such parameter"),
        ("@asset()\ndef v(x): ...", 3, "no input and no default"),
        ("@asset(inputs={'x': asset_ref('v')})\ndef v(x): ...", 3, "dependency cycle: "),
        ("@asset(partitions={'k': [1]})\ndef v(k): ...", 2, "is a list"),
        ("@asset(partitions={'k': partitions([1, 1])})\ndef v(k): ...", 2, "duplicate partition keys"),
        ("@asset()\n@task()\ndef v(): ...", 4, "more than one"),
        (RAW + RAW, 3, "bound again on line 4"),
        ("@asset(name='a')\ndef v(): ...\n@asset(name='a')\ndef w(): ...", 5, "is taken"),
        ("for n in 'ab':\n    @asset()\n    def v(): ...", 3, "more than one node here"),
        ("import barca\nb = barca\n@b.asset()\ndef v(): ...", 5, "not imported from Barca"),
        ("@barca.asset()\ndef v(): ...", 3, "not imported from Barca"),
        ("def v(:", 2, "SyntaxError"),
    ],
)
def test_what_cannot_be_read_is_refused_at_its_line(tmp_path, text, line, cause):
    with pytest.raises(UsageError) as refusal:
        graph_of(tmp_path, text)
    assert refusal.value.message.startswith(f"pipeline.py:{line}: ")
    assert cause in refusal.value.message
    assert refusal.value.remediation


@pytest.mark.parametrize(
    ("annotation", "form", "reader"),
    [
        ("pl.LazyFrame", "table", "lazy"),
        ("'pl.DataFrame | None'", "table", "polars"),
        ("t.Optional[Frame]", "table", "polars"),
        ("t.Annotated[pa.Table, 1]", "table", "arrow"),
        ("dict[str, Frame]", "dict", "polars"),
        ("t.Sequence[int]", "list", None),
        ("'not Python'", "", None),
    ],
)
def test_an_annotation_picks_the_reader(tmp_path, annotation, form, reader):
    text = f"import polars as pl, typing as t\nFrame = pl.DataFrame\n@task()\ndef v(x: {annotation}): ..."
    assert graph_of(tmp_path, text).find("v").parameters["x"] == (form, reader)


@pytest.mark.parametrize(
    ("body", "unused"),
    [
        ("return 1", ["x"]),
        ("del x", ["x"]),
        ("return x", []),
        ("sql('from x')", []),
        ("sql(Q)", []),
        ("...", []),
    ],
)
def test_an_unused_input_is_noticed(tmp_path, body, unused):
    text = RAW + f"@asset(inputs={{'x': raw, '_y': raw}})\ndef v(x, _y): {body}"
    assert graph_of(tmp_path, text).find("v").unused == unused
