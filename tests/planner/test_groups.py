"""`group()`: read from source, checked, and ignored by the cache."""

import pytest
from msgspec import structs
from support.sources import graph_of, write

from barca.commands.list_nodes import groups_of
from barca.errors import UsageError
from barca.planner.graph import Graph
from barca.settings.config import load_settings

NODES = "@asset\ndef a(): return 1\n@asset(inputs={'a': a})\ndef b(a): return a\n"
INNER = "inner = group('Inner', members=[a], output=a)\n"


def test_groups_nest_take_nodes_from_other_files_and_change_no_hash(tmp_path):
    before = [each.definition for each in graph_of(tmp_path, NODES).wirings.values()]
    graph = graph_of(
        tmp_path,
        f"{NODES}{INNER}--- views.py\nimport barca, pipeline\n"
        "one = barca.group('One', members=(pipeline.b,), output=pipeline.b, description='b alone')\n"
        "two = barca.group('Two', members=[one], output=pipeline.b)\n",
    )
    assert [each.definition for each in graph.wirings.values()] == before
    assert [list(structs.astuple(group)) for group in groups_of(graph, graph.nodes)] == [
        ["group:pipeline.py:inner", "Inner", "", ["pipeline.py:a"], "pipeline.py:a"],
        ["group:views.py:one", "One", "b alone", ["pipeline.py:b"], "pipeline.py:b"],
        ["group:views.py:two", "Two", "", ["group:views.py:one"], "pipeline.py:b"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("group('G', members=[a], output=a)", "pipeline.py:6: this group cannot be read"),
        ("if True:\n    g = group('G', members=[a], output=a)", "cannot be read"),
        ("g = group('G', members=[n for n in (a, b)], output=a)", "cannot be read"),
        ("g = group('G', members=[a])", "cannot be read"),
        ("g = group(3, members=[a], output=a)", "the group's name is 3"),
        ("g = group('G', members=['a'], output=a)", "`'a'` cannot be in a group"),
        ("g = group('G', members=[*[a]], output=a)", "cannot be in a group"),
        ("g = group('G', members=[g], output=a)", "name 'g' is not defined"),
        ("g = group('G', members=[a, a], output=a)", "pipeline.py:a is already in group:pipeline.py:g"),
        (INNER + "g = group('G', members=[a], output=a)", "is already in group:pipeline.py:inner"),
        (INNER + "g = group('G', members=[b], output=a)", "the output pipeline.py:a is not in the group 'G'"),
        (INNER + INNER, "`inner` is bound twice"),
        (INNER + "@task(inputs={'x': inner})\ndef t(x): pass", "group('Inner') is not an asset"),
    ],
)
def test_a_wrong_group_is_refused(tmp_path, text, message):
    with pytest.raises(UsageError) as raised:
        graph_of(tmp_path, NODES + text)
    assert message in str(raised.value)


def test_a_server_leaves_out_only_the_groups_of_a_broken_node(tmp_path):
    outer = "g = group('G', members=[b], output=b)\nh = group('H', members=[g], output=g)"
    write(tmp_path, NODES.replace("def b(a)", "def b()") + INNER + outer)
    graph = Graph(load_settings(str(tmp_path), {}), [], tolerant=True)
    assert (list(graph.nodes), list(graph.groups)) == (["pipeline.py:a"], ["group:pipeline.py:inner"])
