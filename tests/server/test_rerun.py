"""Repeating a run over HTTP."""

PIPELINE = """
@asset()
def rate(): return Path("rate.txt").read_text()

@task(inputs={"rate": rate})
def load(rate): trace("steps", f"load {rate}")

@task(inputs={"rate": rate})
def mail(rate):
    assert not (OUT / "down").exists()
    trace("steps", f"mail {rate}")
"""


def test_a_retry_repeats_a_task_only_if_it_has_not_succeeded_since_with_the_same_inputs(project):
    project.pipeline(PIPELINE)
    project.write("rate.txt", "1")
    server = project.serve()

    def retry(run_id):
        (project.outside / "steps").unlink(missing_ok=True)
        accepted = server.json("POST", f"/runs/{run_id}/rerun", {"only_failed": True}, 202)
        assert server.outcome(accepted["run_id"])["status"] == "success"
        return sorted(project.lines("steps"))

    succeeded = project.json("run", "load,mail", "pipeline.py")["run_id"]
    (project.outside / "down").touch()
    failed = server.submit("run", "load", "mail")
    assert server.outcome(failed)["status"] == "failed"
    (project.outside / "down").unlink()
    assert retry(failed) == ["mail 1"]
    assert retry(failed) == []
    project.write("rate.txt", "22")
    assert retry(failed) == ["load 22", "mail 22"]

    refused = server.json("POST", f"/runs/{succeeded}/rerun", {"only_failed": True}, 409)
    assert "nothing failed" in refused["error"]
    assert server.json("GET", f"/runs/{succeeded}")["request"]["files"] == ["pipeline.py"]


def test_a_run_that_never_started_is_repeated_but_not_with_a_flag_that_destroys_data(project):
    project.pipeline(PIPELINE)
    project.write("rate.txt", "1")
    server = project.serve()
    server.json("POST", "/queue/pause")
    run_id = server.submit("run", "load", refresh=["rate"], prune=True, take_over=True)
    assert "still in the queue" in server.json("POST", f"/runs/{run_id}/rerun", {}, 409)["error"]
    server.json("DELETE", f"/runs/{run_id}")
    assert server.outcome(run_id)["status"] == "cancelled"
    server.json("POST", "/queue/resume")
    again = server.json("POST", f"/runs/{run_id}/rerun", {}, 202)["run_id"]
    assert server.outcome(again)["status"] == "success"
    request = project.json("history", again)["run"]["request"]
    assert request == {"command": "run", "targets": ["load"], "refresh": ["rate"]}
