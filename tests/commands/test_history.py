import json
import os
import shutil
import signal

from support.harness import until
from support.ledgers import query

TALKERS = """
    import ctypes, logging, subprocess
    @asset(partitions={"k": partitions(["a", "b"])})
    def talk(k):
        print("print", k)
        logging.warning("log %s", k)
        subprocess.run(["echo", "child", k])
        ctypes.CDLL(None).printf(f"c {k}".encode())

    @asset(retries=2)
    def bad():
        print("trying")
        raise KeyError("x")

    @asset()
    def crash():
        print("last words")
        os._exit(9)
"""
WAITER = """
    @asset()
    def first(): return 1

    @asset(inputs={"_first": first})
    def slow(_first):
        print("before")
        gate()
        print("after")
"""


def lines(project, *flags):
    return [entry["line"] for entry in project.json("logs", *flags)]


def test_a_run_is_told_in_history_logs_and_stats(project):
    assert project.error("logs")["code"] == 2
    project.pipeline(TALKERS)
    run_id = json.loads(project.cli("get").stdout)["run_id"]

    assert sorted((e["node_id"], e["stream"], e["line"]) for e in project.json("logs", "--step", "talk")) == [
        (f"pipeline.py:talk[k={k}]", stream, f"{text} {k}")
        for k in "ab"
        for stream, text in (
            ("stderr", "WARNING:root:log"),
            *(("stdout", t) for t in ("c", "child", "print")),
        )
    ]
    assert lines(project, "--step", "talk[k=b]", "--stream", "stderr") == ["WARNING:root:log b"]
    assert lines(project, "--step", "crash") == [
        "last words",
        "worker for pipeline.py:crash exited with code 9",
    ]
    assert lines(project, run_id[:6], "--step", "pipeline.py:bad").count("KeyError: 'x'") == 2
    (first, _) = project.json("logs", "--step", "bad", "--stream", "stdout")
    stamped = project.cli("logs", "--step", "bad", "--stream", "stdout", "--timestamps", "--pretty")
    assert stamped.stdout.startswith(f"{first['ts']} trying\n")
    assert project.cli("logs", "-f").returncode == 1
    assert "Did you mean `talk`" in project.error("logs", "--step", "tlak")["remediation"]

    detail = project.json("history", run_id, "--limit", "1")
    steps = {step["node_id"]: step for step in detail["steps"]}
    assert detail["steps_page"] == {"total": 4, "truncated": True}
    bad, crash = steps.pop("pipeline.py:bad"), steps.pop("pipeline.py:crash")
    assert (bad["attempts"], bad["error_type"], bad["error_message"], steps) == (2, "KeyError", "'x'", {})
    assert (crash["worker_exit"], crash["output_tail"][0]) == ("exited with code 9", "last words")
    assert project.cli(*detail["hint"].split()[1:]).returncode == 0
    assert 'raise KeyError("x")' in project.cli("history", run_id, "--pretty").stdout

    again = project.json("get", "talk", "--refresh", "talk")["run_id"]
    stats = project.json("stats", "talk")
    assert (stats["total_runs"], stats["cache_hit_rate"]) == (4, 0.5)
    assert (
        stats["max_rss_bytes"] > 10**6 and stats["max_elapsed_seconds"] >= stats["median_elapsed_seconds"] > 0
    )
    assert [each["run_id"] for each in stats["recent_runs"]] == [again, again, run_id, run_id]
    assert "peak memory" in project.cli("stats", "talk", "--pretty").stdout
    assert project.json("stats", "bad")["max_elapsed_seconds"] is None

    def found(*flags):
        return [run["run_id"] for run in project.json("history", *flags)["runs"]]

    assert found("--status", "failed,interrupted") == [run_id]
    assert found("--target", "talk") == found("--target", "pipeline.py:talk") == found("-l", "1") == [again]
    assert found("--since", "1h", "--triggered-by", "manual") == [again, run_id]
    assert found("--since", "2999-01-01") == found("--triggered-by", "schedule") == []
    for mistake in (
        ["--since", "soon"],
        ["nothing"],
        [run_id, "--status", "failed"],
        ["--reconcile", run_id],
    ):
        assert project.error("history", *mistake)["code"] == 2


def test_follow_prints_lines_as_they_come_and_ends_with_the_run(project):
    project.pipeline(WAITER)
    project.start("get", "slow")
    until((project.outside / "waiting").exists)
    follower = project.start("logs", "-f", "--pretty")
    until(lambda: "before" in project.lines("log1"))
    (project.outside / "go").touch()
    assert follower.wait(40) == 0
    assert project.lines("log1")[1:3] == ["before", "after"]


def test_a_killed_run_keeps_its_lines_and_reaches_the_export(project):
    project.pipeline(WAITER)
    export = project.root / ".barca/metadata.db"
    running = project.start("get", "slow")
    until(lambda: export.exists() and query(export, "select line from log_lines") == [("before",)])
    ((run_id, status),) = query(export, "select run_id, status from runs")
    assert status == "running"
    for command in (["reset", "--yes"], ["restore", "--from", str(export)]):
        refusal = project.error("state", *command)
        assert (refusal["code"], "nothing was changed" in refusal["error"]) == (3, True)

    os.kill(running.pid, signal.SIGKILL)
    until(lambda: project.json("history")["runs"][0]["status"] == "interrupted")
    assert project.json("history", "--reconcile", run_id)["total"] == 1
    assert lines(project) == ["before"]
    assert query(export, "select status from runs") == [("interrupted",)]

    export.unlink()
    done = project.cli("get", "first", BARCA_HISTORY_KEEP_RUNS="1")
    assert (json.loads(done.stdout)["steps_executed"], done.stderr.count("barca state reset")) == (0, 1)
    assert query(export, "select status from runs") == [("success",)]
    assert query(export, "select node_id from materializations") == [("pipeline.py:first",)]

    query(export, "pragma user_version = 99")
    assert project.error("get", "first")["remediation"] == "Upgrade Barca."


def test_a_machine_that_lost_its_folder_gets_everything_back_from_s3(project, s3):
    project.env |= s3
    project.pipeline("""
        @asset(partitions={"k": partitions(["a", "b"])})
        def part(k):
            print("made", k)
            return k

        @asset(inputs={"parts": collect(part)}, freshness=Manual)
        def total(parts): return len(parts)
    """)
    run_id = project.json("get", "total", "--refresh", "total")["run_id"]
    shutil.rmtree(project.root / ".barca")
    (listed,) = project.json("state", "backups")["backups"]
    assert (listed["where"], listed["run_id"], listed["rows"]) == ("store", run_id, 4)
    assert project.json("state", "restore")["from"] == "store"
    assert sorted(lines(project, run_id)) == ["made a", "made b"]
    result = project.json("get", "total", "-o", "value")
    assert (result["steps_executed"], result["final_output"]) == (0, 2)
    assert project.executed("part") == 0


def test_sheets_and_pins_outlive_their_run(project):
    project.env["BARCA_HISTORY_KEEP_RUNS"] = "1"
    project.pipeline("""
        @asset(freshness=Manual)
        def rate(): return 2

        @asset(partitions={"k": partitions([1, 2])}, inputs={"rate": rate})
        def part(k, rate): return k * rate
    """)
    first = project.json("get", "part", "--refresh", "rate")["run_id"]
    project.edit("return 2", "return 3")
    assert [project.executed("part") for _ in range(3)] == [0, 0, 0]
    assert project.error("history", first)["code"] == 2
    assert project.value("rate") == 2
    assert [each["run_id"] for each in project.json("stats", "part")["recent_runs"]] == [None, None]
