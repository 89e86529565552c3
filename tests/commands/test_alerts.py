"""`@on_failure` functions, from the command line, from Python and under a server."""

import errno
import json
import os
import signal
import subprocess
import sys

from support.harness import alive, until

from barca.commands.base import CommandContext
from barca.commands.maintenance import CloseRun, SendAlerts
from barca.planner.scope import Request
from barca.runtime.attempts import RunAttempt
from barca.runtime.events import Observer
from barca.settings.config import load_settings
from barca.store.ledger.ledger import Ledger

HOOK = """
    import json

    @on_failure
    def page(run):
        trace("paged", json.dumps(run))
"""
BROKEN = """
    @asset(retries=2)
    def broken():
        raise KeyError("region")

    @asset
    def fine():
        return 1
"""


def paged(project):
    return [json.loads(line) for line in project.lines("paged")]


def test_a_hook_anywhere_in_the_project_gets_each_failed_run_once(project):
    project.pipeline(BROKEN)
    project.pipeline(HOOK, "ops/alerts.py")
    project.write("script.py", "on_failure = print\nopen('imported', 'w')\n")
    assert project.value("fine") == 1
    assert project.cli("get", "unknown").returncode == 2
    assert project.cli("get", "broken", "pipeline.py").returncode == 1
    call = subprocess.run(
        [sys.executable, "-c", "import barca; barca.get('broken', quiet=True)"],
        cwd=project.root,
        env=project.env,
        capture_output=True,
    )
    assert b"KeyError" in call.stderr
    assert paged(project) == project.json("history")["runs"][1::-1]
    assert [(run["failed_node"], run["attempts"]) for run in paged(project)] == [
        ("pipeline.py:broken", 2)
    ] * 2
    assert not (project.root / "imported").exists()


def test_hooks_that_raise_crash_or_hang_are_logged_and_change_nothing(project):
    project.env["PAGER_TOKEN"] = "pager-93f1a7"
    project.pipeline(f"""{BROKEN}
    import barca, subprocess, sys
    from barca import on_failure as alert

    @alert
    def raises(run):
        print("using", os.environ["PAGER_TOKEN"])
        raise OSError(os.environ["PAGER_TOKEN"])

    @barca.on_failure()
    def crashes(run):
        os._exit(7)

    @on_failure(timeout_seconds=5)
    def hangs(run):
        trace("child", subprocess.Popen(["sleep", "600"]).pid)
        time.sleep(600)

    if os.environ["BARCA_ENV"] == "default":
        @on_failure
        async def fails_again(run):
            trace("nested", subprocess.run([sys.executable, "-m", "barca", "get", "broken"]).returncode)
    """)
    project.write("unfinished.py", "from barca import on_failure\n@on_failure\ndef page(:")
    done = project.cli("get", "broken", "pipeline.py", "--json", BARCA_ENV="other")
    assert (done.returncode, json.loads(done.stdout)["error"]) == (1, "KeyError: 'region'")
    log = project.cli("logs", "--pretty", BARCA_ENV="other").stdout
    for text in (done.stderr, log):
        assert "pipeline.py:raises failed: OSError: <redacted>" in text and "using <redacted>" in text
        assert "pipeline.py:crashes failed: its process ended with status 7" in text
        assert "pipeline.py:hangs failed: it ran past its limit of 5s" in text
        assert "functions of unfinished.py were not called" in text and "93f1a7" not in text
    until(lambda: not any(map(alive, project.lines("child"))))
    assert project.lines("nested") == []
    (project.root / "unfinished.py").unlink()
    project.edit("time.sleep(600)", "pass")
    done = project.cli("get", "broken")
    assert (done.returncode, project.lines("nested")) == (1, ["1"]), done.stderr


def test_adding_or_editing_a_hook_reruns_nothing(project):
    project.pipeline(BROKEN)
    assert project.executed("fine") == 1
    project.pipeline(BROKEN + HOOK)
    assert project.executed("fine") == 0
    project.edit("@on_failure", "@on_failure(timeout_seconds=9)")
    project.edit("json.dumps(run)", "run")
    assert project.executed("fine") == 0


def test_a_server_calls_hooks_for_failures_and_timeouts_but_not_for_cancellations(project):
    project.pipeline(f"""{BROKEN}{HOOK}
    @task
    def slow():
        gate()

    @on_failure
    def tell(run):
        print("told of", run["status"])
    """)
    server = project.serve("--run-timeout", "8")
    done = project.cli("get", "broken", "--server", server.url)
    assert done.returncode == 1 and "[pipeline.py:tell] told of failed" in done.stderr
    cancelled = server.submit("run", "slow")
    server.request("DELETE", f"/runs/{cancelled}")
    assert server.outcome(cancelled)["status"] == "cancelled"
    assert server.outcome(late := server.submit("run", "slow"))["status"] == "error"
    assert paged(project) == project.json("history", "--status", "failed,error")["runs"][::-1]
    assert [run["status"] for run in paged(project)] == ["failed", "error"]
    assert "timed out" in paged(project)[1]["error"]
    assert project.json("logs", late)[-1]["line"] == "told of error"


def test_a_server_calls_hooks_for_a_run_that_it_gives_up_on(lone_project):
    project = lone_project
    project.pipeline(f"""{HOOK}
    @task
    def deploy():
        trace("engine", engine_pid())
        gate()
    """)
    server = project.serve()
    run_id = server.submit("run", "deploy")
    until((project.outside / "waiting").exists)
    os.kill(int(project.lines("engine")[0]), signal.SIGKILL)
    assert server.outcome(run_id)["status"] != "success"
    assert [(run["run_id"], "was killed" in run["error"]) for run in paged(project)] == [(run_id, True)]


def test_a_server_calls_hooks_for_a_run_whose_end_the_ledger_cannot_take(project, monkeypatch):
    project.pipeline(HOOK)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Ledger, "commit", full)
    attempt, request = RunAttempt(run_id="a" * 12), Request(command="get")
    end = CloseRun(attempt=attempt, request=request, files=[], job="all", error="no space", status="error")
    SendAlerts(end=end).execute(CommandContext(load_settings(str(project.root), project.env), Observer()))
    assert [(run["run_id"], run["status"], run["error"]) for run in paged(project)] == [
        ("a" * 12, "error", "no space")
    ]


def test_a_server_that_is_killed_during_a_hook_calls_it_again_and_repeats_no_step(project):
    project.pipeline("""
    @task
    def deploy():
        trace("deployed")
        raise KeyError("region")

    @on_failure(timeout_seconds=200)
    def page(run):
        trace("paged", run["status"])
        gate()
    """)
    server = project.serve()
    run_id = server.submit("run", "deploy")
    until((project.outside / "waiting").exists)
    server.stop(signal.SIGKILL)
    server = project.serve()
    until(lambda: len(project.lines("paged")) == 2)
    (project.outside / "go").touch()
    assert server.outcome(run_id)["status"] == "failed"
    assert (project.lines("deployed"), project.lines("paged")) == (["x"], ["failed"] * 2)
