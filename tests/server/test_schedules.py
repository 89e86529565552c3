"""Schedules, `--watch` and the shared capacity, on real servers."""

import json
import signal
import time

from support.harness import until

EVERY_SECOND = '"* * * * * *"'


def jobs(server):
    return {job["name"]: job for job in server.json("GET", "/schedule")}


def ticks_pass(server, name, reason):
    """Wait for a tick that is skipped for this reason, and is later than now."""
    now = time.time()
    until(lambda: (job := jobs(server)[name])["skip_reason"] == reason and job["last_skipped"] > now)
    return jobs(server)[name]


def test_one_bad_key_stops_a_schedule_only_once_no_new_key_arrives(project):
    project.pipeline(f"""
        @sensor(freshness=Schedule({EVERY_SECOND}, max_failures=1))
        def days():
            trace("ticks")
            return list(range(min(4, len((OUT / "ticks").read_text().split()) + 1)))

        @asset(partitions={{"day": partitions_from(days)}})
        def loaded(day):
            assert int(day)
            trace("loaded", day)
    """)
    job = ticks_pass(project.serve(), "days", "failing")
    assert (project.lines("loaded"), len(project.lines("ticks")), job["failures"]) == (["1", "2", "3"], 4, 1)


def test_ticks_follow_a_sensor_stop_when_failing_and_start_again_when_fixed(project):
    (project.outside / "feed").write_text("one")
    project.pipeline(f"""
        @sensor(freshness=Schedule({EVERY_SECOND}, max_failures=2))
        def feed():
            return (OUT / "feed").read_text()

        @task(inputs={{"text": feed}})
        def publish(text):
            trace("published", text)

        @asset(inputs={{"text": feed}})
        def parsed(text):
            trace("parsed")
            return int(text)
    """)
    project.write("broken.py", "import barca\ndef secret(:")
    server = project.serve()
    job = ticks_pass(server, "feed", "failing")
    assert (job["failures"], job["failing"], job["last_status"]) == (2, True, "failed")
    assert (project.lines("published"), len(project.lines("parsed"))) == (["one"], 3)
    status = project.status("--problems", "--server", server.url)["feed"]["schedule"]
    assert status["failing"] and status["live"] and "ValueError" in status["last_error"]
    assert "failing 2/2" in project.cli("status", "pipeline.py", "--pretty").stdout
    assert server.json("GET", "/health", token=None)["load_errors"] == [{}]
    assert [each["file"] for each in server.json("GET", "/health")["load_errors"]] == ["broken.py"]
    run = project.json("history", "--triggered-by", "schedule")["runs"][0]
    assert (run["command"], run["job"], run["schedule_id"]) == ("get", "pipeline.py:feed", "pipeline.py:feed")

    project.edit("int(text)", "len(text)")
    until(lambda: jobs(server)["feed"]["last_status"] == "success")
    assert (jobs(server)["feed"]["failures"], project.lines("published")) == (0, ["one"])
    project.edit(f"Schedule({EVERY_SECOND}, max_failures=2)", "Manual")
    ticks_pass(server, "feed", "not_loaded")


def test_a_tick_that_times_out_is_a_failure_of_the_step_that_it_was_in(project):
    project.pipeline(f"""
        @sensor(freshness=Schedule({EVERY_SECOND}, max_failures=1, timeout_seconds=8))
        def feed(): return 1

        @task(inputs={{"value": feed}})
        def export(value): gate()

        @task(inputs={{"done": export}})
        def announce(done): pass
    """)
    ticks_pass(project.serve(), "feed", "failing")
    nodes = project.status()
    assert [node["state"] for node in nodes.values()] == ["always_runs", "failed", "always_runs"]
    assert "timed out after 8s" in nodes["export"]["detail"]
    (project.outside / "go").touch()
    project.json("run", "export")
    assert project.status()["export"]["state"] == "always_runs"


def test_a_schedule_says_why_its_ticks_only_poll_or_cannot_start(project):
    project.pipeline(f"""
        @sensor(freshness=Schedule({EVERY_SECOND}))
        def feed(): return 1

        @asset(freshness=Manual)
        def rates(): return 1

        @task(inputs={{"value": feed, "rates": rates}})
        def export(value, rates): pass
    """)
    server = project.serve()
    until(lambda: (job := jobs(server)["feed"])["last_status"] == "skipped" and "rates" in job["reason"])
    project.json("get", "rates", "--refresh", "rates")
    until(lambda: jobs(server)["feed"]["state"] == "active")
    project.write("barca.toml", "[oops")
    until(lambda: "barca.toml" in (jobs(server)["feed"]["reason"] or ""))
    project.write("barca.toml", "")
    until(lambda: jobs(server)["feed"]["state"] == "active")


def test_a_shell_run_holds_ticks_back_and_a_pause_outlives_a_kill(project):
    project.pipeline(
        f"""
        @task(freshness=Schedule({EVERY_SECOND}))
        def beat():
            gate()
            trace("beats")
        """,
        "jobs/beats.py",
    )
    shell = project.start("run", "beat")
    until((project.outside / "waiting").exists)
    server = project.serve()
    skipped_for = ticks_pass(server, "beat", "in_flight")["skipped_for"]
    assert [run["run_id"] for run in project.json("history")["runs"]] == [skipped_for]
    for until_ in ("soon", "2001-01-01T00:00:00Z", "2999-01-01T00:00:00"):
        server.json("POST", f"/schedule/beat/pause?until={until_}", status=400)
    server.json("POST", "/schedule/other/pause", status=404)
    paused = server.json("POST", "/schedule/jobs%2Fbeats.py:beat/pause?until=2100-01-01T00:00:00Z")
    assert (paused["paused"], paused["paused_until"]) == (True, 4102444800)
    (project.outside / "go").touch()
    assert shell.wait(60) == 0
    server.stop(signal.SIGKILL)
    schedule = project.status("--problems")["beat"]["schedule"]
    assert (schedule["paused_until"], schedule["live"]) == ("2100-01-01T00:00:00Z", False)
    server = project.serve()
    ticks_pass(server, "beat", "paused")
    assert len(project.lines("beats")) == 1
    server.json("POST", "/schedule/beat/resume")
    until(lambda: len(project.lines("beats")) > 1)


def test_downtime_is_caught_up_once_and_watch_follows_the_files(project):
    yearly = """
        @task(freshness=Schedule("0 0 1 1 *", timeout_seconds=0.5))
        def yearly():
            gate()
    """
    project.pipeline(yearly)
    project.write(
        ".barca/schedules.json", json.dumps({"pipeline.py:yearly": {"cron": "0 0 1 1 *", "handled": 1}})
    )
    server = project.serve("--watch", "--timezone", "Asia/Tokyo")
    until(lambda: jobs(server)["yearly"]["failures"])
    assert "Schedule(timeout_seconds=) of yearly" in jobs(server)["yearly"]["last_error"]
    (run,) = project.json("history")["runs"]
    assert run["scheduled_at"].endswith("-12-31T15:00:00Z")

    project.pipeline(yearly.replace("yearly", "new").replace("0 0 1 1", "0 0 30 2"), "new.py")
    until(lambda: server.json("GET", "/health")["load_errors"])
    assert list(jobs(server)) == ["yearly"]
    assert "is not loaded" in project.error("run", "new", "--server", server.url)["error"]
    project.edit("30 2", "29 2", "new.py")
    until(lambda: "new" in jobs(server))
    assert server.json("GET", "/health")["load_errors"] == []


def test_a_wrong_zone_or_path_or_an_impossible_cron_keeps_the_server_from_starting(project):
    project.pipeline('@task(freshness=Schedule("0 0 30 2 *"))\ndef never(): pass')
    causes = {"--timezone=Mars/Base": "not a time zone", "typo.py": "no such file", "--watch": "never fires"}
    for argument, cause in causes.items():
        done = project.cli("serve", "--port", "0", argument)
        assert done.returncode == 2 and cause in done.stderr


def test_runs_share_the_capacity_in_turn_and_a_cancelled_one_gives_its_weight_back(project):
    project.pipeline(f"""
        @task(weight=3)
        def heavy():
            gate()

        @task(weight=3)
        def rebuild():
            trace("order", "rebuild")

        @task(freshness=Schedule({EVERY_SECOND}))
        def light():
            trace("order", "light")
    """)
    server = project.serve("--capacity", "4", "--max-runs", "3", "--no-schedule")

    def waiting():
        return [step["node_id"] for step in server.json("GET", "/queue")["capacity"]["waiting"]]

    heavy = server.submit("run", "heavy")
    until((project.outside / "waiting").exists)
    assert server.outcome(server.submit("run", "light"))["status"] == "success"
    rebuild = server.submit("run", "rebuild")
    until(lambda: len(waiting()) == 1)
    light = server.submit("run", "light")
    until(lambda: waiting() == ["pipeline.py:rebuild", "pipeline.py:light"])
    health = server.json("GET", "/health", token=None)
    assert health["queue"]["capacity"] == {"total": 4, "in_use": 3, "waiting": 2}
    assert not health["scheduler_enabled"] and project.lines("order") == ["light"]
    server.request("DELETE", f"/runs/{heavy}")
    assert [server.outcome(run)["status"] for run in (heavy, rebuild, light)] == [
        "cancelled",
        *["success"] * 2,
    ]
    assert server.json("GET", "/queue")["capacity"]["in_use"] == 0
