"""Past results: `--at`, `barca.load`, tags, `history.NAME` and `barca diff`."""

import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from support.harness import Project

from barca.system.git import GitQuery, GitState

SCORE = """
import numpy as np
@asset(inputs={"rate": param("rate", default=1)})
def score(rate): return {"accuracy": np.float64(0.5) * rate}
@asset(inputs={"score": score})
def report(score): return 1
"""


def rows(project, query, *flags):
    return [tuple(row.values()) for row in project.json("sql", query, *flags)["rows"]]


def git(project, *words):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
    return subprocess.check_output(command, cwd=project.root, text=True).strip()


def test_the_result_that_was_current_at_a_run_or_a_time(project):
    project.pipeline(SCORE)
    runs = [project.json("get", "score")["run_id"], project.json("get", "report")["run_id"]]
    project.edit("0.5", "0.75")
    runs.append(project.json("get", "score")["run_id"])
    moment = datetime.now(UTC).isoformat()
    project.edit("0.75", "0.5")
    runs.append(project.json("get", "score")["run_id"])
    runs.append(project.json("get", "score", "--set", "rate=2")["run_id"])
    found = [project.value("score", "--at", each)["accuracy"] for each in (*runs, moment, moment[:10])]
    assert found == [0.5, 0.5, 0.75, 0.5, 1, 0.75, 1]
    assert len(project.json("history")["runs"]) == 5, "nothing ran"
    for flags in (["2001-01-01"], ["2026-13-01"], ["nonsense"], [runs[0], "--refresh", "score"]):
        assert project.error("get", "score", "--at", *flags)["code"] == 2
    assert project.error("get", "report", "--at", runs[0])["code"] == 2

    script = f"""if True:
        import barca, pipeline
        barca.tag("score", "first", at="{runs[0]}")
        print(barca.load(pipeline.score)["accuracy"], barca.get("score", at="first")["accuracy"])
        print(barca.diff(pipeline.score, at="first")["causes"])
    """
    said = subprocess.check_output(
        [sys.executable, "-c", script], cwd=project.root, env=project.env, text=True
    )
    assert said == "1.0 0.5\n['param rate']\n"
    project.json("gc", "--max-size", "1")
    assert "evicted" in project.error("get", "score", "--at", runs[2])["error"]


def test_a_partitioned_node_has_the_keys_that_it_had_then(project):
    project.pipeline('@asset(partitions={"n": partitions([10, 2])})\ndef v(n): return {"x": n}')
    runs = [project.json("get")["run_id"]]
    for old, new in [("[10, 2]", "[2, 3]"), ("[2, 3]", "[10, 2, 3]")]:
        project.edit(old, new)
        runs.append(project.json("get")["run_id"])
    assert [list(project.value("v", "--at", run)) for run in runs] == [
        ["n=10", "n=2"],
        ["n=2", "n=3"],
        ["n=10", "n=2", "n=3"],
    ]
    assert list(project.value("v", "--at", runs[2], "--partition", "n=3..10")) == ["n=10", "n=3"]
    assert rows(project, "select n, _run_id from history.v where n > 2 order by n") == [
        (3, runs[1]),
        (10, runs[0]),
    ]
    keys = project.json("diff", "v", "--at", runs[0], "--to", runs[1])["keys"]
    assert keys == {"added": 1, "removed": 1, "changed": 0, "unchanged": 1, "names": ["n=10", "n=3"]}


def test_a_tag_outlasts_eviction_retention_a_rename_and_a_restore(project):
    project.env["BARCA_REMOTE_URI"] = str(project.outside / "store")
    project.write("barca.toml", "[history]\nkeep_runs = 2\n")
    project.pipeline("@asset\ndef v(): return int(Path('n').read_text())")
    project.write("n", "0")
    first = project.json("get")["run_id"]
    assert project.json("tag", "v", "baseline")["tags"][0]["run_id"] == first
    for n in range(1, 70):
        project.write("n", str(n))
        project.executed()
    project.json("gc", "--max-size", "1")
    assert project.value("v", "--at", "baseline", BARCA_REMOTE="off") == 0
    assert "goes back only" in project.error("get", "v", "--at", "2026-01-01")["error"]
    assert "--force" in project.error("tag", "v", "baseline")["remediation"]

    project.edit("def v", "def w")
    project.executed()
    project.json("tag", "w", "last")
    shutil.rmtree(project.root / ".barca")
    project.json("state", "restore")
    assert [project.value("w", "--at", tag) for tag in ("baseline", "last")] == [0, 69]
    assert rows(project, "select json from history.w where 'baseline' in _tags") == [(0,)]
    project.json("tag", "w", "baseline", "--delete")
    assert [each["tag"] for each in project.json("tag")["tags"]] == ["last"]


def test_a_team_shares_tags_and_history(tmp_path, engines, s3):
    server, one, two = (Project(tmp_path / name, engines) for name in ("server", "one", "two"))
    try:
        for each in (server, one, two):
            each.env |= s3
            each.write("pipeline.py", "from barca import *\n" + SCORE)
        url = server.serve().url
        for each in (one, two):
            each.env |= {"BARCA_SERVER": url, "BARCA_TOKEN": server.env["BARCA_TOKEN"]}
        one.executed("score")
        one.json("tag", "score", "baseline")
        one.json("get", "score", "--set", "rate=2")
        assert two.value("score", "--at", "baseline") == {"accuracy": 0.5}
        assert rows(two, "select accuracy, _params from history.score order by 1") == [
            (0.5, {}),
            (1, {"rate": 2}),
        ]
        assert '+  "accuracy": 1.0' in two.json("diff", "score")["text"]
        two.executed("score")
        assert (
            "another machine"
            in two.error("get", "score", "--at", two.json("history")["runs"][0]["run_id"])["error"]
        )
        two.json("tag", "score", "baseline", "--delete")
        assert server.json("tag")["tags"] == []
    finally:
        for each in (server, one, two):
            each.close()


def test_a_run_records_its_commit(project):
    project.pipeline(SCORE)
    git(project, "init", "-q", "-b", "tuning")
    assert GitQuery(str(project.root), project.env).begin().result(30) == (None, "tuning", False)
    git(project, "add", "-A")
    git(project, "commit", "-qm", "first")
    project.executed("score")
    project.edit("0.5", "0.75")
    project.executed("score")
    commit = git(project, "rev-parse", "HEAD")
    query = "select accuracy, _git_commit, _git_branch from history.score order by _created_at"
    assert rows(project, query) == [(0.5, commit, "tuning"), (0.75, commit, "tuning")]
    assert project.json("history")["runs"][0]["git_commit"] == commit
    assert GitQuery(str(project.root), project.env).begin().result(30) == (commit, "tuning", True)
    assert GitQuery(str(project.root), project.env).begin().result(0)[:2] == (commit, "tuning")
    assert GitQuery(str(project.root), {"PATH": "/none"}).begin().result(30) == GitState()


TABLE = """
import json, polars as pl
@asset(partitions={"shop": partitions(["a", "b"])})
def v(shop): return pl.DataFrame(json.loads(Path(f"{shop}.json").read_text()))
"""


def test_a_diff_of_tables_across_keys_and_environments(project):
    project.pipeline(TABLE)
    project.write("a.json", json.dumps({"id": [1, 2, None, 4], "side": [1, 1, 1, 1], "old": [0] * 4}))
    project.write("b.json", json.dumps({"id": [1]}))
    project.executed()
    project.executed("--env", "prod")
    assert "no result before" in project.error("diff", "v")["error"]
    assert project.json("diff", "v", "--against", "prod")["identical"]
    project.write(
        "a.json", json.dumps({"id": [2, None, 4, 5, 6], "side": [1.0, 7.5, 1, 1, 1], "new": [""] * 5})
    )
    project.executed()

    report = project.json("diff", "v", "--key", "id")
    assert (report["causes"], report["keys"]["unchanged"]) == (["file a.json"], 1)
    assert report["schema"] == {
        "added": {"new": "VARCHAR"},
        "removed": {"old": "BIGINT"},
        "changed": {"side": ["BIGINT", "DOUBLE"]},
    }
    assert report["rows"] == {"added": 2, "removed": 1, "changed": 1}
    assert report["samples"]["removed"] == [{"id": 1, "side": 1, "shop": "a"}]
    assert report["samples"]["changed"] == [
        {"key": {"shop": "a", "id": None}, "before": {"side": 1}, "after": {"side": 7.5}}
    ]
    assert project.json("diff", "v", "--against", "prod")["rows"] == {"added": 3, "removed": 2, "changed": 0}
    assert "not unique" in project.error("diff", "v", "--key", "side")["error"]
    assert "Did you mean" in project.error("diff", "v", "--key", "idd")["remediation"]
    assert (
        '~ shop="a" id=null: side=1.0 -> side=7.5'
        in project.cli("diff", "v", "--key", "id", "--pretty").stdout
    )


@pytest.mark.parametrize(
    ("body", "lines"),
    [
        ("return {'a': 1, 'b': N}", ['-  "b": 1', '+  "b": 2']),
        ("return f'same\\n{N}'", [" same", "-1", "+2"]),
        (
            "(out := barca.output_dir() / 'w').write_text('x' * N); return out",
            ["+files/w  2 bytes  5dde896887f6"],
        ),
    ],
)
def test_a_diff_of_other_values(project, body, lines):
    project.pipeline(f"import barca\nN = 1\n@asset\ndef v():\n    {body}")
    project.executed()
    project.edit("N = 1", "N = 2")
    project.executed()
    report = project.json("diff", "v")
    assert set(lines) <= set(report["text"].splitlines()) and not report["identical"]
    assert report["causes"] == ["helper pipeline.py:N"]


def test_a_diff_with_an_empty_list_and_of_values_that_print_alike(project):
    project.pipeline("@asset\ndef v(): return [{'id': 1}]\n@asset\ndef n(): return '7'")
    project.executed()
    project.edit("[{'id': 1}]", "[]")
    project.edit("'7'", "7")
    project.executed()
    assert project.json("diff", "v", "--key", "id")["rows"] == {"added": 0, "removed": 1, "changed": 0}
    assert "differ in type" in project.json("diff", "n")["text"]


def test_a_table_called_history_may_have_a_column_named_like_a_node(project):
    project.pipeline("@asset\ndef history(): return [{'loss': 1}]\n@asset\ndef loss(): return 2")
    project.json("get", "history")
    assert rows(project, "select history.loss from history") == [(1,)]
    assert "no result that is kept" in project.error("sql", "from history.loss")["error"]


def test_a_history_whose_types_do_not_fit_is_an_error_without_a_traceback(project):
    project.pipeline("import pyarrow as pa\n@asset\ndef v(): return pa.table({'n': [2**53 + 1]})")
    project.executed()
    project.edit("2**53 + 1", "0.5")
    project.executed()
    assert "column `n` is int64" in project.error("sql", "from history.v")["error"]
