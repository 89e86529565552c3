"""The server's graph, in which a broken file or node takes out only itself and its dependents."""

import pytest
from support.sources import read, write

from barca.errors import UsageError
from barca.planner.graph import Graph
from barca.settings.config import load_settings

READERS = """
@asset()
def healthy(): pass
@asset(inputs={"x": broken})
def reader(x): pass
@task(inputs={"x": reader, "y": healthy})
def last(x, y): pass
"""


def tolerant(root, text):
    write(root, text)
    return Graph(load_settings(str(root), {}), [], tolerant=True)


@pytest.mark.parametrize(
    "broken, cause",
    [
        ('@asset(freshness=Schedule("0 0 30 2 *"))\ndef broken(): pass', "never fires"),
        ('@asset(freshness=Schedule("* * * * *", batch=0))\ndef broken(): pass', "batch= is 0"),
        ("@asset(weight=0)\ndef broken(): pass", "weight= is 0"),
        ("@asset()\ndef broken(x): pass", "has no input"),
        ('@asset(inputs={"x": asset_ref("gone")})\ndef broken(x): pass', "is not an asset"),
        ('@asset(inputs={"x": asset_ref("reader")})\ndef broken(x): pass', "dependency cycle: "),
        ('@asset()\n@sink(".barca/x.json")\ndef broken(): pass', "is in .barca/"),
    ],
)
def test_a_broken_node_takes_out_its_dependents_and_leaves_its_siblings(tmp_path, broken, cause):
    graph = tolerant(tmp_path, broken + READERS)
    assert list(graph.nodes) == graph.own == ["pipeline.py:healthy"]
    (fault,) = graph.faults
    assert fault.file == "pipeline.py" and cause in fault.error.message
    assert sorted(fault.nodes) == ["pipeline.py:broken", "pipeline.py:last", "pipeline.py:reader"]
    with pytest.raises(UsageError, match=f"'last' is not loaded: .*{cause}"):
        graph.find("last")
    with pytest.raises(UsageError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize("fault", ["def oops(:", "@asset(input=1)\ndef oops(): pass"])
def test_a_file_that_cannot_be_imported_takes_out_all_its_nodes(tmp_path, fault):
    readers = READERS.replace("broken", 'asset_ref("other.py:sibling")')
    other = f"--- other.py\nfrom barca import *\n@asset()\ndef sibling(): pass\n{fault}\n"
    graph = tolerant(tmp_path, readers + other)
    assert list(graph.nodes) == ["pipeline.py:healthy"]
    assert [(f.file, f.nodes) for f in graph.faults] == [
        ("other.py", ["pipeline.py:reader", "pipeline.py:last"])
    ]
    with pytest.raises(UsageError, match="could not be loaded: other.py:4"):
        graph.find("sibling")


def test_neither_of_two_nodes_gets_a_name_or_a_sink_that_both_claim(tmp_path):
    twins = '@asset(name="n")\ndef a(): pass\n@asset(name="n")\ndef b(): pass\n'
    sinks = "".join(f'@asset()\n@sink("out.json")\ndef {name}(): pass\n' for name in "cd")
    assert tolerant(tmp_path, twins + sinks).nodes == {}
