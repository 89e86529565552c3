"""Where a parameter's value comes from, what it makes stale, and which sinks an override leaves out."""

from datetime import date

import pytest
from support.sources import write

from barca.errors import UsageError
from barca.planner.graph import Graph
from barca.planner.params import shown_params
from barca.planner.scope import Request, Scope
from barca.settings.config import load_settings

PIPELINE = """
@asset(inputs={"rows": param("data.rows")})
def prepared(rows): return rows

@asset(inputs={"n": prepared, "train": param("train")})
def model(n, train): return n, train

@asset()
def other(): pass
--- barca.toml
[params]
data.rows = <<5|5>>
train = {rate = 0.5, name = "a", deep = false, since = 2026-01-01, layers = [1], unset = {}}
[env.prod.params]
train.rate = 0.1
"""


def graph(root, text=None, env=None, tolerant=False, **overrides):
    if text:
        write(root, text)
    overrides = {name.replace("__", "."): value for name, value in overrides.items()}
    return Graph(load_settings(str(root), {}, env), [], tolerant=tolerant, overrides=overrides)


def value(graph, node="model"):
    return graph.find(node).params[0].value


def scope(graph, **request):
    return Scope(graph, Request(command="get", **request), lambda _: False)


def definitions(graph):
    return {node.name: graph.wirings[node.id].definition for node in graph.nodes.values()}


def changed(before, after):
    return [
        name for name, definition in definitions(before).items() if definitions(after)[name] != definition
    ]


def test_an_environment_overlays_a_section_and_changes_only_its_readers(tmp_path):
    default, prod = graph(tmp_path, PIPELINE), graph(tmp_path, env="prod")
    assert value(prod) == value(default) | {"rate": 0.1}
    assert changed(default, prod) == ["model"]
    assert changed(default, graph(tmp_path, data__rows="6")) == ["prepared"]
    assert changed(default, graph(tmp_path, data__rows="5")) == changed(default, graph(tmp_path)) == []


def test_swapping_two_parameters_changes_the_definition(tmp_path):
    text = '@asset(inputs={{"{}": param("x", 1), "{}": param("y", 2)}})\ndef v(a, b): return a - b'
    assert changed(graph(tmp_path, text.format("a", "b")), graph(tmp_path, text.format("b", "a"))) == ["v"]


@pytest.mark.parametrize(
    ("name", "given", "wanted"),
    [
        ("rate", "1", 1.0),
        ("rate", "1e-3", 0.001),
        ("rate", ".5", 0.5),
        ("rate", 2, 2.0),
        ("rate", "null", None),
        ("name", "007", "007"),
        ("name", "true", "true"),
        ("deep", "true", True),
        ("deep", "True", True),
        ("since", "2026-02-03", date(2026, 2, 3)),
        ("layers", "[2, 3]", [2, 3]),
    ],
)
def test_an_override_keeps_the_parameters_type(tmp_path, name, given, wanted):
    for overrides in {f"train__{name}": given}, {"train": {name: given}}:
        assert repr(value(graph(tmp_path, PIPELINE, **overrides))[name]) == repr(wanted)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"train__rat": "2"}, "Did you mean `train.rate`"),
        ({"train__rate": "fast"}, "not of the parameter's type"),
        ({"train__rate": "true"}, "not of the parameter's type"),
        ({"train__deep": "1"}, "not of the parameter's type"),
        ({"train__name": 3}, "not of the parameter's type"),
        ({"train__since": "soon"}, "not of the parameter's type"),
        ({"train": "1"}, "names the section"),
    ],
)
@pytest.mark.parametrize("tolerant", [False, True])
def test_a_wrong_override_is_refused(tmp_path, overrides, said, tolerant):
    with pytest.raises(UsageError, match=said):
        graph(tmp_path, PIPELINE, tolerant=tolerant, **overrides)


@pytest.mark.parametrize(
    ("file", "text"),
    [("p.yaml", "t:\n  lr: 1e-3"), ("p.toml", "[t]\nlr = 1e-3"), ("default.json", '{"t": {"lr": 0.001}}')],
)
def test_a_parameter_may_come_from_a_file(tmp_path, file, text):
    named = file.replace("default", "{env}")
    pipeline = (
        f'@asset(inputs={{"lr": param("t.lr", file="{named}")}})\ndef model(lr): pass\n--- {file}\n{text}'
    )
    assert value(found := graph(tmp_path, pipeline)) == 0.001
    assert str(tmp_path / file) in found.modules.paths_read
    assert value(graph(tmp_path, t__lr="2")) == 2.0


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("lrr: 1", "Did you mean `lrr`"),
        ("lr: [", "line 1"),
        ("- 1", "holds a list"),
        ("lr: !!set {a}", "not plain"),
    ],
)
def test_a_missing_or_unreadable_parameter_stops_only_the_nodes_that_need_it(tmp_path, text, said):
    pipeline = (
        '@asset(inputs={"lr": param("lr", file="p.yml")})\ndef model(lr): pass\n@asset()\ndef other(): pass'
    )
    found = graph(tmp_path, f"{pipeline}\n--- p.yml\n{text}")
    assert scope(found, targets=["other"]).order == ["pipeline.py:other"]
    with pytest.raises(UsageError, match=said):
        scope(found, targets=["model"])
    assert list(graph(tmp_path, tolerant=True).nodes) == ["pipeline.py:other"]


SINKS = """
@asset(inputs={"rate": param("rate", default=1), "name": param("name", default="a")})
def tuned(rate, name): pass

@asset(inputs={"_t": tuned})
@sink("out/all.json")
@sink("{folder}/{env}/{rate}.json")
@sink("out/{name}/{rate}.json")
def v(_t): pass
--- barca.toml
params.folder = "s3://bucket/x"
"""


def test_a_run_with_overrides_has_only_the_sinks_whose_paths_name_them_all(tmp_path):
    def paths(**overrides):
        return [sink.path for sink in graph(tmp_path, SINKS, **overrides).find("v").sinks]

    assert paths() == ["out/all.json", "s3://bucket/x/{env}/1.json", "out/a/1.json"]
    assert paths(rate="2") == ["s3://bucket/x/{env}/2.json", "out/a/2.json"]
    assert paths(rate="2", name="b") == ["out/b/2.json"]


@pytest.mark.parametrize("name", ["..", "../x", "/etc", "", "~", "{env}"])
def test_an_override_cannot_move_a_sink_out_of_its_folder(tmp_path, name):
    with pytest.raises(UsageError, match="a path cannot hold"):
        graph(tmp_path, SINKS, tolerant=True, name=name)


def test_braces_in_a_path_are_a_parameter_only_where_there_are_parameters(tmp_path):
    text = '@asset()\n@sink("out/{rat}.json")\ndef v(): pass\n'
    assert graph(tmp_path, text).find("v").sinks[0].path == "out/{rat}.json"
    with pytest.raises(UsageError, match="Did you mean `rate`"):
        scope(graph(tmp_path, text + "--- barca.toml\nparams.rate = 1"))


def test_an_override_becomes_a_pin_only_with_refresh(tmp_path):
    found = graph(
        tmp_path, PIPELINE.replace('param("train")}', 'param("train")}, freshness=Manual'), data__rows="6"
    )
    with pytest.raises(UsageError, match="add --refresh model"):
        scope(found)
    assert scope(found, refresh=["model"]).overridden == {"pipeline.py:prepared", "pipeline.py:model"}


def test_credentials_are_not_shown(tmp_path):
    db = '{"password": "hunter2", "url": "pg://me:hunter2@db", "max_tokens": 5}'
    found = graph(tmp_path, f'@asset(inputs={{"db": param("db", {db})}})\ndef model(db): pass')
    assert "hunter2" not in str(shown := shown_params(found.find("model"))) and shown["db"]["max_tokens"] == 5
