"""An asset with several outputs."""

import pytest
from support.sources import graph_of

from barca.errors import UsageError

PIPELINE = """
import random, polars as pl

@asset(partitions={"day": partitions([1, 2])})
def raw(day): return int(Path("size").read_text()) * day

@asset(partitions={"day": partitions_from(raw)}, outputs=["good", "note"], cutoff=True, deterministic=False)
def split(day, raw, **rest):
    trace("split", day)
    assert not rest
    call = Path(OUT, "call").read_text()
    return {"good": pl.DataFrame({"n": [day], "call": [call]}).lazy(), "note": {"raw": raw, "call": call}}

@check(split)
def only_good_is_a_table(part, output): assert isinstance(part, dict) == (output == "note")

@asset(partitions={"day": partitions_from(split)}, inputs={"rows": pick(split, "good")})
def counted(day, rows: pl.DataFrame):
    trace("counted", day)
    return rows["n"].sum()

@asset(outputs=["a", "b"])
def short(): return {"a": 1}

@asset(outputs=["a", "b"], retries=2)
@sink("out/pair.json")
def pair():
    trace("pair")
    assert len(Path(OUT, "pair").read_text().split()) > 1
    return {"b": 2, "a": 1}

@asset(inputs={"b": pick(pair, "b")})
def second(b): return b
"""


def test_one_call_gives_each_part_as_a_result_of_its_own(project):
    def rows(query):
        return [tuple(row.values()) for row in project.json("sql", query)["rows"]]

    project.pipeline(PIPELINE)
    project.write("size", "1")
    (project.outside / "call").write_text("first")
    assert project.json("get", "counted", "--partition", "day=2", "-o", "value")["final_output"] == {
        "day=2": 2
    }
    assert project.lines("split") == ["2"]
    assert rows("from split_note") == [(2, "first", "day=2", 2)]
    assert project.json("get", "counted", "-o", "value")["final_output"] == {"day=1": 1, "day=2": 2}
    assert rows("select day, n from split_good") == [(1, 1), (2, 2)]

    project.write("size", "10")  # which changes only the notes
    project.json("get", "counted")
    assert (sorted(project.lines("split")), project.lines("counted")) == (["1", "1", "2", "2"], ["2", "1"])

    (project.outside / "call").write_text("second")
    lost = project.json("get", "split")["final_output"]["day=1,output=note"]["_barca_artifact"]["path"]
    (project.root / lost).unlink()
    project.json("get", "split")
    for view in "split_good", "split_note":
        assert rows(f"select call from {view} order by day") == [("second",), ("first",)]

    planned = project.json("get", "second", "--dry-run")["steps"][0]
    assert planned["partitions"]["will_run_keys"] == ["output=a", "output=b"]
    assert project.json("get", "second", "-o", "value")["final_output"] == 2
    assert (project.lines("pair"), rows("from pair_a")) == (["x", "x"], [(1,)])
    assert (project.root / "out/pair_output_a.json").read_text().strip() == "1"
    assert "Return a dict with the keys ['a', 'b']" in project.error("get", "short")["error"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("@asset(outputs=['a', 'a'])\ndef v(): pass", "each given once"),
        ("@asset(outputs='ab')\ndef v(): pass", "a list of names"),
        ("@task(outputs=['a'])\ndef v(): pass", "not an argument of @task"),
        ("@asset(outputs=['a'], batch=2)\ndef v(): pass", "both outputs= and batch="),
        ("@asset(outputs=['a'])\ndef v(output): pass", "has no input and no default"),
        ("@asset(outputs=['a'])\ndef v(): pass\n@asset(inputs={'v': v})\ndef w(v): pass", "pick.v, .a.."),
    ],
)
def test_a_mistake_is_named(tmp_path, source, said):
    with pytest.raises(UsageError, match=said):
        graph_of(tmp_path, source)
