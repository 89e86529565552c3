"""A sensor that has no value yet skips what reads it, and nothing fails."""

import json
import subprocess
import sys

from support.harness import until

EXPORT = """
    @sensor(retries=3, freshness=Schedule("* * * * * *", max_failures=1))
    def marker():
        trace("polls")
        if not (OUT / "_SUCCESS").exists():
            raise NotReady(f"waiting for _SUCCESS {os.environ['SHOP_TOKEN']}")
        return (OUT / "_SUCCESS").read_text()

    @asset(inputs={"version": marker})
    def orders(version):
        return version

    @task(inputs={"orders": orders})
    def publish(orders):
        trace("published", orders)

    @asset
    def other():
        return 1

    @on_failure
    def page(run):
        trace("paged")
"""
WHY = "'marker' is not ready: waiting for _SUCCESS <redacted>"


def exporting(project):
    project.env["SHOP_TOKEN"] = "shop-93f1a7"
    project.pipeline(EXPORT)
    return project.outside / "_SUCCESS"


def steps(report):
    return {step["id"].partition(":")[2]: (step["status"], step.get("reason")) for step in report["steps"]}


def test_readers_are_skipped_on_the_first_run_and_later_and_no_old_value_is_served(project):
    success = exporting(project)
    report = project.json("run", "publish")
    assert (report["status"], report["final_output"], len(project.lines("polls"))) == ("skipped", None, 1)
    assert steps(report) == {
        "marker": ("not_ready", "not_ready"),
        "orders": ("skipped", "not_ready"),
        "publish": ("skipped", "not_ready"),
    }
    detail = project.json("history", report["run_id"])
    assert detail["run"]["skipped"] == {"pipeline.py:orders": WHY, "pipeline.py:publish": WHY}
    assert (detail["run"]["steps_cached"], [step["status"] for step in detail["steps"]]) == (0, ["not_ready"])
    status = project.status()["marker"]
    assert (status["state"], status["last_materialization"]["status"]) == ("not_ready", "not_ready")
    assert project.status()["orders"]["detail"] == "it needs 'marker', which is not ready"
    assert "waiting for _SUCCESS" in project.cli("status", "--pretty").stdout
    assert project.json("stats", "marker")["failed_runs"] == 0
    assert project.json("get")["status"] == "success"

    success.write_text("one")
    assert project.value("orders") == "one"
    success.unlink()
    done = project.cli("get", "orders", "-o", "value")
    assert (done.returncode, done.stdout) == (0, "") and WHY in done.stderr
    targets = project.json("get", "orders,other")["targets"]
    assert [each["status"] for each in targets.values()] == ["skipped", "success"]
    call = [sys.executable, "-c", "import barca; barca.get('orders')"]
    said = subprocess.run(call, cwd=project.root, env=project.env, capture_output=True, text=True).stderr
    assert said.endswith(f"NotReady: {WHY}\n")
    success.write_text("one")
    assert steps(project.json("get", "orders"))["orders"][0] == "cached"
    assert project.lines("paged") == project.lines("published") == []


def test_only_the_keys_that_are_not_ready_wait_and_their_sink_keeps_them(project):
    project.pipeline("""
        @sensor(partitions={"day": partitions(["a", "b", "c"])})
        def marker(day):
            return NotReady if (OUT / day).exists() else os.environ["VERSION"]

        @sink("out/")
        @asset(inputs={"version": marker}, partitions={"day": partitions(["a", "b", "c"])})
        def daily(day, version):
            import polars
            return polars.DataFrame({"version": [version]})

        @asset(inputs={"days": collect(daily)})
        def total(days):
            return len(days)
    """)
    assert project.value("total", VERSION="1") == 3
    (project.outside / "b").touch()
    report = project.json("get", "total", VERSION="2")
    assert steps(report) == {
        "marker": ("partial", "not_ready"),
        "daily": ("partial", "not_ready"),
        "total": ("skipped", "not_ready"),
    }
    assert report["steps"][-1]["detail"] == "'marker[day=b]' is not ready: it gave no reason"
    assert len(list((project.root / "out").glob("**/*.parquet"))) == 3
    assert project.status(VERSION="2")["marker"]["detail"] == "1 key, first day=b: it gave no reason"
    assert list(project.json("get", "daily", VERSION="3")["final_output"]) == ["day=a", "day=c"]


def test_a_failure_is_still_a_failure_and_only_a_sensor_can_be_not_ready(project):
    project.pipeline("""
        @sensor
        def days():
            raise NotReady("no listing")

        @asset(partitions={"day": partitions_from(days)})
        def daily(day): ...

        @asset
        def early():
            raise NotReady("no")
    """)
    report = json.loads(project.cli("get", "--json").stdout)
    assert (report["status"], steps(report)["daily"]) == ("failed", ("skipped", "not_ready"))
    assert "only a @sensor" in report["error"]


def test_a_schedule_says_what_it_waits_for_and_goes_on(project):
    success, server = exporting(project), project.serve()
    until(lambda: len(project.lines("polls")) > 2)
    until(lambda: (job := server.json("GET", "/schedule")[0])["last_status"] == "skipped" and WHY in str(job))
    assert server.json("GET", "/schedule")[0]["failures"] == 0
    metrics = server.request("GET", "/metrics")[2].decode()
    assert 'status="not_ready"}' in metrics and "last_success_timestamp_seconds{" not in metrics
    done = project.cli("get", "orders", "-o", "value", "--server", server.url)
    assert (done.returncode, done.stdout) == (0, "") and WHY in done.stderr
    success.with_name("new").write_text("one")
    success.with_name("new").rename(success)
    until(lambda: project.lines("published") == ["one"])
    assert project.lines("paged") == []
