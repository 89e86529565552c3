"""Machines that run against a real server's ledger, with S3 as their store."""

import json
import shutil
import signal

import pytest
from support.harness import TOKEN, Project, until
from support.object_store import keys, new_bucket
from support.ports import free_port

PIPELINE = """
import polars as pl

@asset()
def orders(): return pl.DataFrame({"amount": [int(line) for line in open("in.txt")]})

@asset(inputs={"orders": orders})
def total(orders: pl.DataFrame): return orders["amount"].sum()

@asset(partitions={"k": partitions(range(100))})
def square(k): return [{"n": k * k}]

@asset()
def late(): return [{"n": 1}]

@task()
def held(): gate()
"""


@pytest.fixture(scope="module")
def head(tmp_path_factory, engines, moto):
    project = Project(tmp_path_factory.mktemp("head"), engines)
    project.pipeline(PIPELINE)
    project.write("in.txt", "1\n2\n")
    project.env |= new_bucket(moto)
    project.server = project.serve()
    yield project
    project.close()


@pytest.fixture
def laptop(head, tmp_path, engines):
    """Each call gives a checkout of the server's project with an empty disk."""

    def checkout(name="laptop", url=None):
        made = Project(tmp_path / name, engines)
        for file in ("pipeline.py", "in.txt"):
            shutil.copy(head.root / file, made.root)
        made.write("barca.toml", f'[server]\nurl = "{url or head.server.url}"')
        made.env = dict(head.env)
        return made

    return checkout


def test_the_teams_history_says_what_a_skipped_run_waited_for(laptop):
    ann = laptop()
    ann.pipeline("@sensor\ndef marker(): raise NotReady('later')", "export.py")
    ann.json("get", "marker")
    (run,) = ann.json("history", "--status", "skipped")["runs"]
    assert (run["triggered_by"], run["skipped"]) == (
        "client",
        {"export.py:marker": "'marker' is not ready: later"},
    )


def test_a_team_shares_results_history_status_and_sql(head, laptop):
    ann, bob = laptop("ann"), laptop("bob")
    done = ann.cli("get", "total,square", "--json")
    assert f"[barca] server {head.server.url} ([server] url in barca.toml)" in done.stderr
    run = json.loads(done.stdout)
    assert run["steps_executed"] == 102 and "backed up" not in done.stderr

    assert {(n["cache"]["state"], n["local"]) for n in bob.status("total").values()} == {("cached", False)}
    assert not (bob.root / ".barca").exists()
    shown = {node["name"]: node["state"] for node in head.server.json("GET", "/state")["nodes"]}
    assert (shown["total"], shown["square"]) == ("cached", "cached")
    assert bob.json("sql", "select sum(n) n from square")["rows"] == [{"n": 328350}]
    assert bob.json("get", "total", "--dry-run")["summary"]["will_run"] == 0
    assert (bob.executed("total"), bob.value("total")) == (0, 3)
    local = bob.json("sql", "select name from barca.nodes where local")["rows"]
    assert local == [{"name": "total"}] and "local" not in bob.status("total", "--server")["total"]
    assert bob.executed("total", "--server") == 0

    query = f"select triggered_by, steps_executed from barca.runs where client_run_id = '{run['run_id']}'"
    assert bob.json("sql", query)["rows"] == [{"triggered_by": "client", "steps_executed": 102}]
    assert f"barca logs {run['run_id']} --local" in ann.error("logs", run["run_id"])["remediation"]

    bob.write("in.txt", "5\n")
    assert (bob.value("total"), ann.value("total")) == (5, 3)
    bob.edit(".sum()", ".sum() + 0")
    assert bob.json("accept", "total")["accepted"] == [{"id": "pipeline.py:total", "steps": 1}]
    shutil.rmtree(bob.root / ".barca")
    assert bob.executed("total") == 0
    assert all(check["ok"] for check in bob.json("doctor")["checks"])


def test_a_read_only_server_lends_results_and_its_client_keeps_the_post(head, laptop):
    reader = head.serve("--read-only")
    ann = laptop(url=reader.url)
    done = ann.cli("get", "late")
    assert done.returncode == 0 and "this server is read-only; it is kept on this machine" in done.stderr
    (node,) = ann.status("--state", "unsynced").values()
    assert (node["name"], node["cache"]["reason"], node["local"]) == ("late", "not_in_ledger", True)
    assert "--local reads" in ann.error("sql", "from late")["remediation"]
    assert ann.json("sql", "from late", "--local")["rows"] == [{"n": 1}]
    assert ann.error("doctor")["error"] == "doctor found failed checks: server_posts"
    reader.stop()

    ann.env["BARCA_SERVER"] = head.server.url
    assert "[barca] recorded run " in ann.cli("get", "late").stderr
    assert laptop("bob").executed("late") == 0


def test_nothing_runs_without_the_right_server(head, laptop):
    ann, store = laptop(), head.env["BARCA_REMOTE_URI"]
    for variables, code, words in (
        ({"BARCA_SERVER": f"http://127.0.0.1:{free_port()}"}, 3, ["cannot reach", "--local"]),
        ({"BARCA_SERVER": f"{head.server.url}/wrong"}, 3, ["path prefix"]),
        ({"BARCA_REMOTE_URI": ""}, 2, ["[remote]"]),
        ({"BARCA_REMOTE_URI": f"{store}2"}, 2, [f"{store}/default", f"{store}2/default"]),
        ({"BARCA_ENV": "dev"}, 2, ["default", "dev"]),
        ({"BARCA_TOKEN": "wrong"}, 2, ["BARCA_TOKEN"]),
    ):
        error = ann.error("run", "held", **variables)
        assert error["code"] == code and all(word in error["error"] + error["remediation"] for word in words)
    assert not (ann.root / ".barca").exists()
    assert ann.error("doctor", BARCA_TOKEN="wrong")["error"].endswith(": server")
    assert ann.error("doctor", BARCA_REMOTE_URI=f"{store}2")["error"].endswith(": server_store")


def test_the_routes_refuse_what_is_not_a_lookup_or_a_post(head):
    for path in ("/ledger/lookup", "/ledger/runs"):
        assert head.server.request("POST", path, {}, token=None)[0] == 401
        for body in (b"", b"[]", {"place": {"env": "default", "store": None}, "wants": [[1]], "post": {}}):
            assert head.server.json("POST", path, body, 400)["kind"] == "usage"


def test_a_draining_server_refuses_posts_and_only_the_server_backs_up(project, s3, tmp_path, engines):
    project.pipeline("@asset()\ndef v(): return 1\n\n@task()\ndef held(): gate()")
    project.env |= s3
    server = project.serve()
    ann = Project(tmp_path / "ann", engines)
    shutil.copy(project.root / "pipeline.py", ann.root)
    ann.env |= s3 | {"BARCA_SERVER": server.url, "BARCA_TOKEN": TOKEN}
    server.submit("run", "held")
    until((project.outside / "waiting").exists)
    server.process.send_signal(signal.SIGTERM)
    until(lambda: server.json("GET", "/health")["status"] == "draining")
    done = ann.cli("get", "v")
    assert done.returncode == 0 and "the server is stopping; it is kept" in done.stderr
    assert not [key for key in keys(s3) if "/state/" in key]
    (project.outside / "go").touch()
    server.process.wait(60)
    assert [key for key in keys(s3) if "/state/" in key]
