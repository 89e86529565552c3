"""What a server accepted outlives it."""

import json
import shutil
import signal
import sqlite3

import pytest
from support.harness import alive, until

from barca.commands.run import Output, RunCommand
from barca.errors import InfraError
from barca.planner.scope import Request
from barca.runtime.attempts import RunAttempt
from barca.server import queue_store

CHAIN = """
@asset()
def source():
    trace("source")
    return 1

@task(inputs={"n": source})
def first(n):
    trace("first")
    return n

@task(inputs={"n": first}%s)
def second(n):
    trace("second", os.getpid())
    gate()
    return n + 1
"""


def held_in_its_second_task(project, *flags, options=""):
    project.pipeline(CHAIN % options)
    server = project.serve(*flags)
    run_id = server.submit("run", "second", refresh=["source"])
    until((project.outside / "waiting").exists)
    return server, run_id


def counts(project):
    return [len(project.lines(name)) for name in ("source", "first", "second")]


def test_a_drain_waits_for_the_run_and_keeps_new_ones(project):
    server, run_id = held_in_its_second_task(project)
    server.process.terminate()
    until(lambda: server.json("GET", "/health")["status"] == "draining")
    later = server.submit("run", "first")
    (project.outside / "go").touch()
    assert server.process.wait(30) == 0
    assert counts(project) == [1, 1, 1]

    server = project.serve()
    assert server.outcome(later)["status"] == "success"
    assert server.outcome(run_id)["final_output"] == 2
    assert counts(project) == [1, 2, 1]


def test_a_client_outlasts_a_drain_that_requeues_its_run(project):
    project.pipeline(CHAIN % "")
    server = project.serve("--drain-timeout", "0")
    client = project.start("run", "second", "--refresh", "source", "-o", "value", "--server", server.url)
    until((project.outside / "waiting").exists)
    assert server.stop() == 0
    (project.outside / "go").touch()
    project.serve(port=server.port)
    assert client.wait(30) == 0
    assert project.lines("log1")[-1] == "2"
    assert counts(project) == [1, 1, 2]
    (run,) = project.json("history")["runs"]
    assert (run["status"], run["steps_executed"], run["error"]) == ("success", 3, None)
    assert project.json("sql", "select status from barca.runs")["rows"] == [{"status": "success"}]


def test_a_second_signal_cancels(project):
    server, run_id = held_in_its_second_task(project)
    server.process.terminate()
    until(lambda: server.json("GET", "/health")["status"] == "draining")
    assert server.stop() == 1
    assert project.json("history", run_id)["run"]["status"] == "cancelled"


def test_a_task_that_a_kill_interrupted_is_reported_and_not_repeated(project):
    server, run_id = held_in_its_second_task(project)
    server.stop(signal.SIGKILL)
    outcome = project.serve().outcome(run_id)
    assert outcome["status"] == "interrupted"
    assert "pipeline.py:second" in project.json("history", run_id)["run"]["error"]
    assert counts(project) == [1, 1, 1]
    until(lambda: not alive(int(project.lines("second")[0])))


def test_an_interrupted_task_with_retries_is_repeated(project):
    server, run_id = held_in_its_second_task(project, options=", retries=2")
    server.stop(signal.SIGKILL)
    server = project.serve()
    until(lambda: len(project.lines("second")) == 2)
    (project.outside / "go").touch()
    assert server.outcome(run_id)["final_output"] == 2
    assert counts(project) == [1, 1, 2]


def test_a_task_that_ends_just_after_a_kill_counts(project):
    server, run_id = held_in_its_second_task(project)
    server.stop(signal.SIGKILL)
    (project.outside / "go").touch()
    assert project.serve().outcome(run_id)["final_output"] == 2
    assert counts(project) == [1, 1, 1]


def test_a_pause_and_its_runs_survive_a_kill(project):
    project.pipeline("@task()\ndef a(): trace('order', 'a')\n@task()\ndef b(): trace('order', 'b')")
    server = project.serve("--max-runs", "1")
    assert project.json("queue", "pause", "--server", server.url)["paused"]
    ids = [server.submit("run", name) for name in "baab"]
    server.stop(signal.SIGKILL)
    project.edit("def a(", "def renamed(")
    server = project.serve("--max-runs", "1")
    assert [run["run_id"] for run in server.json("GET", "/queue")["queued"]] == ids
    project.json("queue", "resume", "--server", server.url)
    assert [server.outcome(each)["status"] for each in ids] == ["success", "error", "error", "success"]
    assert project.lines("order") == ["b", "b"]
    assert "'a' not found" in project.json("history", ids[1])["run"]["error"]


def test_a_server_outlives_the_deletion_of_its_folder(project):
    project.pipeline("@task(freshness=Schedule('0 0 1 1 *'))\ndef a(): trace('a')")
    server = project.serve(BARCA_TOKEN="")
    token = server.link.partition("=")[2]
    server.json("POST", "/queue/pause", token=token)
    server.json("POST", "/schedule/a/pause", token=token)
    ids = [server.json("POST", "/runs", {"command": "run", "targets": ["a"]}, 202, token)["run_id"]]
    shutil.rmtree((project.root / ".barca").rename(project.outside / "deleted"))
    ids += [server.json("POST", "/runs", {"command": "run", "targets": ["a"]}, 202, token)["run_id"]]
    until(lambda: "written again" in server.log.read_text())
    assert project.json("queue", "--server", server.url, BARCA_TOKEN="")["paused"]
    assert "`barca serve` is running" in project.cli("serve", "--port", "0").stderr
    server.stop(signal.SIGKILL)

    server = project.serve()
    assert server.json("GET", "/schedule")[0]["paused"]
    server.json("POST", "/queue/resume")
    assert [server.outcome(each)["status"] for each in ids] == ["success", "success"]


def test_a_read_only_queue_store_finds_the_file_that_a_server_makes_later(tmp_path):
    path = tmp_path / "home/queue.db"
    path.parent.mkdir()
    reader = queue_store.QueueStore(str(path), read_only=True)
    assert reader.get_value("n") is None
    writer = queue_store.QueueStore(str(path), read_only=False)
    writer.set_value("n", 1)
    assert reader.get_value("n") == 1
    shutil.rmtree(path.parent)
    writer.set_value("m", 2)
    assert (reader.get_value("n"), reader.get_value("m")) == (1, 2)


def test_a_run_is_stopped_at_its_timeout(project):
    project.write("barca.toml", "[server]\nrun_timeout_seconds = 0.5")
    project.pipeline("@asset()\ndef slow(): gate()")
    error = project.error("get", "slow", "--server", project.serve().url)
    assert (error["code"], error["error"]) == (3, "run timed out after 0.5s ([server] run_timeout_seconds)")
    assert project.json("history")["runs"][0]["status"] == "error"


def test_a_server_keeps_the_cache_under_its_limit_and_backs_up_as_it_stops(project, tmp_path):
    project.env["BARCA_REMOTE_URI"] = str(tmp_path / "store")
    project.pipeline("@asset()\ndef big(): return 'x' * 3_000_000 + '1'\n@task()\ndef t(): ...")
    project.executed("big")
    project.edit("'1'", "'2'")
    project.executed("big")
    backups = len(project.json("state", "backups")["backups"])
    server = project.serve(BARCA_CACHE_MAX_SIZE="6MB")
    until(lambda: len(list(project.root.glob(".barca/artifacts/*big/*"))) == 1)
    run_id = server.submit("run", "t")
    server.outcome(run_id)
    assert len(project.json("state", "backups")["backups"]) == backups
    assert server.stop() == 0
    assert len(project.json("state", "backups")["backups"]) == backups + 1


def test_the_queue_file_keeps_only_the_latest_outcomes(tmp_path, monkeypatch):
    monkeypatch.setattr(queue_store, "KEPT_OUTCOMES", 3)
    monkeypatch.setattr(queue_store, "KEPT_OUTCOME_BYTES", 100)
    kept = queue_store.QueueStore(str(tmp_path / "queue.db"), read_only=False)
    for name in "abcde":
        kept.finish(name, {"n": 1})
    assert [name for name in "abcde" if kept.outcome(name)] == ["c", "d", "e"]
    for name in "fg":
        kept.finish(name, {"n": "x" * 200})
    assert [name for name in "abcdefg" if kept.outcome(name)] == ["f", "g"]


def test_a_key_lasts_as_long_as_its_outcome_also_in_a_queue_file_from_before_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(queue_store, "KEPT_OUTCOMES", 2)
    path = str(tmp_path / "queue.db")
    sqlite3.connect(path).executescript(queue_store._SCHEMA).connection.close()
    kept = queue_store.QueueStore(path, read_only=False)
    for name in "abc":
        command = RunCommand(request=Request(command="get"))
        kept.save(
            queue_store.QueuedRun(command=command, attempt=RunAttempt(run_id=name), nodes=[], queued_at=0),
            name.upper(),
        )
        kept.finish(name, {"n": 1})
    kept.close()
    assert list(map(queue_store.QueueStore(path, read_only=False).run_with_key, "ABC")) == [None, "b", "c"]


def test_a_queue_file_from_a_newer_barca_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "queue.db").execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(InfraError, match="newer Barca"):
        queue_store.QueueStore(str(tmp_path / "queue.db"), read_only=False)


def test_a_run_that_an_earlier_version_queued_is_read_and_saved_under_the_same_names(tmp_path):
    request = {"command": "get", "targets": ["a"], "selection": {"k": ["1"]}, "batch": {"": "2"}, "tick": "a"}
    row = {
        "update": {"files": ["p.py"], "request": request, "wanted": [True, False, None], "ticket": None},
        "ticket": {"run_id": "abc", "attempt": 2, "drained": True},
        "nodes": ["p.py:a"],
        "queued_at": 1.0,
    }
    store = queue_store.QueueStore(str(tmp_path / "queue.db"), read_only=False)
    store._database.execute("INSERT INTO orders VALUES (1, 'abc', ?)", [json.dumps(row)])
    (run,) = store.runs()
    assert run.command == RunCommand(files=["p.py"], request=Request(**request), output=Output(values=True))
    assert run.attempt == RunAttempt(run_id="abc", number=2, drained=True)
    store.save(run)
    saved = json.loads(store._database.execute("SELECT body FROM orders").fetchone()[0])
    assert (saved["ticket"]["attempt"], saved["update"]["wanted"]) == (2, [True, False, None])
