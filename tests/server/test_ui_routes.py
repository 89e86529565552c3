"""The routes behind the web UI."""

import re
from pathlib import Path

from msgspec import to_builtins
from support.harness import until

import barca.server
from barca.commands.web_ui import format_sample

PIPELINE = """
class Loud:
    def __reduce__(self): return trace, ("unpickled",)

@asset()
def pickled(): return Loud()

@asset()
def broken(): raise ValueError("no")

@asset(inputs={"x": broken})
def below_broken(x): return 1

@asset()
def few(): return []

@check(few)
def some(few): return bool(few)

@asset(inputs={"x": few})
def below_few(x): return 1

@asset(partitions={"k": partitions(["a,b", "a", "b"])})
def keyed(k): return k

@task()
def slow(): gate()
"""


def test_the_state_follows_the_sources_the_ledger_and_a_killed_run(project):
    server = project.serve(port=0)

    def state():
        return server.json("GET", "/state")

    def states():
        return {node["name"]: node["state"] for node in state()["nodes"]}

    assert (state()["nodes"], state()["error"]) == ([], None)
    project.pipeline(PIPELINE)
    until(lambda: states().get("keyed") == "never_run")
    project.cli("get")
    expected = {"pickled": "cached", "keyed": "cached", "broken": "failed", "few": "check_failed"}
    expected |= {"below_broken": "blocked", "below_few": "blocked", "slow": "always_runs"}
    until(lambda: states() == expected and not state()["live"])

    def holds():
        etag = server.request("GET", "/state")[1]["ETag"]
        return server.request("GET", "/state", **{"If-None-Match": f"W/{etag}"})[::2] == (304, b"")

    until(holds)
    assert server.json("GET", "/node?id=pipeline.py:broken")["failures"]["first"]["error"] == "ValueError: no"
    before = project.lines("unpickled")
    assert server.json("GET", "/node/sample?id=pickled").keys().isdisjoint({"table", "text"})
    assert project.lines("unpickled") == before
    assert server.json("GET", "/node/sample?id=keyed&key=k=a,b")["text"] == '"a,b"'
    grid = server.json("GET", "/node/partitions?id=keyed")
    assert (grid["axes"], grid["states"]) == ([{"name": "k", "keys": ["a,b", "a", "b"]}], [["cached", 3]])
    assert "axes" not in server.json("GET", f"/node/partitions?id=keyed&known={grid['digest']}")
    for path in ("/node?id=x", "/node/sample?id=keyed&key=k=z", "/node/sample?id=keyed", "/runs/zz/timeline"):
        assert server.json("GET", path, status=404)["remediation"]

    shell = project.start("run", "slow")
    until(lambda: [list(run["steps"]) for run in state()["live"]] == [["pipeline.py:slow"]])
    shell.kill()
    until(lambda: not state()["live"])
    assert list((project.root / ".barca/live").iterdir()) == []

    for path in (
        "/state",
        "/node?id=few",
        "/node/sample?id=few",
        "/node/partitions?id=keyed",
        "/ui/../state",
    ):
        assert server.request("GET", path, token=None)[0] == (404 if "/ui/" in path else 401)
    status, headers, _ = server.request("GET", "/", token=None)
    assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]


def test_the_grid_follows_a_first_run_and_a_later_one(project):
    project.env["BARCA_POOL_SIZE"] = "1"
    project.pipeline("""
        @asset(partitions={"k": partitions(["a", "b", "c", "d"])})
        def keyed(k):
            if k == "b": raise ValueError("no")
            if k == "c": gate()
            return 1

        @asset(inputs={"keyed": keyed}, partitions={"k": partitions_from(keyed)})
        def same_keys(keyed, k): return k

        @asset(inputs={"keyed": collect(keyed)}, partitions={"k": partitions(["x"])})
        def all_keys(keyed, k): return k
    """)
    server = project.serve()

    def states(node):
        return server.json("GET", f"/node/partitions?id={node}")["states"]

    run_id = server.submit("get", "keyed")
    until(lambda: states("keyed") == [["cached", 1], ["failed", 1], ["never_run", 2]])
    assert (states("same_keys"), states("all_keys")) == ([["never_run", 4]], [["never_run", 1]])
    (project.outside / "go").touch()
    server.events(run_id)
    assert states("keyed") == [["cached", 1], ["failed", 1], ["cached", 2]]

    (project.outside / "go").unlink()
    project.edit("return 1", "return 2")
    server.submit("get", "keyed")
    until(lambda: states("keyed") == [["cached", 1], ["failed", 1], ["stale", 2]])


def test_the_page_parses_no_markup_and_names_no_other_host():
    for path in (Path(barca.server.__file__).parent / "ui").rglob("*.*"):
        text = path.read_text().replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"innerHTML|outerHTML|insertAdjacent|document\.write|https?://", text), path


def test_a_sample_is_a_table_only_if_it_is_a_list_of_objects():
    table, omissions = format_sample([{"a": 2**70, "b": None}, {"c": ["é"], "b": "x" * 999}], {"rows": 3})
    assert to_builtins(table) == {
        "columns": ["a", "b", "c"],
        "rows": [[str(2**70), None, None], [None, "x" * 300 + "…", '["é"]']],
    }
    assert omissions == ["Showing the first 2 of 3 rows.", "Cells are cut after 300 characters."]
    assert [format_sample(each, {}) for each in ([], None, [{}])] == [
        ("[]", []),
        ("null", []),
        ("[\n  {}\n]", []),
    ]
    assert format_sample("x" * 29_998, {})[1] == ["Showing the first 20,000 of 30,000 characters."]
