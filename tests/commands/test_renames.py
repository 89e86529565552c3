"""A step that is renamed or moved keeps its results, its pin and its past."""

import pytest
from support.harness import until

PIPELINE = """
@sensor()
def edition(): return "first"

@asset(freshness=Manual)
def snapshot(): return time.time()

@asset(inputs={"_e": edition}, partitions={"k": partitions(["a", "b"])})
def part(_e, k):
    print("making", k)
    trace("ran", k)
    return k

@check(part)
def is_short(value):
    trace("ran", "check")

@asset(inputs={"p": collect(part), "s": snapshot})
@sink("out/total.json")
def total(p, s):
    trace("ran", "total")
    return [p, s]
"""
TWINS = """
@asset(freshness=Manual)
def left(): return time.time()

@asset(freshness=Manual)
def right(): return time.time()
"""


def computed(project):
    project.pipeline(PIPELINE)
    project.executed("snapshot", "--refresh", "snapshot")
    run = project.json("get", "total", "-o", "value")
    (project.outside / "ran").unlink()
    return run


def move(project, to, name="pipeline.py"):
    project.write(to, (project.root / name).read_text())
    (project.root / name).unlink()


def test_results_pins_checks_sinks_history_and_logs_follow(project):
    first = computed(project)
    written = (project.root / "out/total.json").stat().st_mtime_ns
    for old, new in [("edition", "issue"), ("snapshot", "frozen"), ("part)", "piece)"), ("part(", "piece(")]:
        project.edit(old, new)
    project.edit('"s": frozen})', '"s": frozen}, name="sum")')
    move(project, "marts/sales.py")

    assert project.json("get", "sum", "--dry-run")["summary"]["will_run"] == 1  # the sensor
    assert set(project.states().values()) == {"cached", "always_runs"}
    assert project.value("sum") == first["final_output"]
    assert project.lines("ran") == []
    assert (project.root / "out/total.json").stat().st_mtime_ns == written
    assert project.json("stats", "piece")["total_runs"] == 2
    assert {each["line"] for each in project.json("logs", first["run_id"], "--step", "piece")} == {
        "making a",
        "making b",
    }
    assert project.json("history", "--target", "sum")["runs"][-1]["run_id"] == first["run_id"]


def test_a_pin_follows_with_its_drift_and_back_again_and_is_not_evicted(project):
    computed(project)
    project.edit("return time.time()", "return time.time() + 1")
    pinned = project.value("snapshot")
    project.edit("snapshot", "frozen")
    assert project.status()["frozen"]["cache"]["detail"].startswith("changed: code")
    project.json("gc", "--max-size", "1")
    assert project.value("frozen") == pinned
    refreshed = project.value("frozen", "--refresh", "frozen")
    project.edit("frozen", "snapshot")
    assert project.value("snapshot") == refreshed != pinned


def test_steps_with_one_body_stay_apart(project):
    project.pipeline(TWINS)
    pins = [project.value(name, "--refresh", name) for name in ("left", "right")]
    move(project, "new.py")
    project.edit("right", "other", "new.py")
    assert [project.value("left"), project.value("other")] == pins

    project.pipeline(TWINS.replace("left", "third").replace("right", "fourth"), "more.py")
    assert "never been computed" in project.error("get", "third", "more.py")["error"]
    (project.root / "new.py").unlink()
    assert "never been computed" in project.error("get", "third")["error"]


@pytest.mark.parametrize("edit", [("eu_raw}", "us_raw}"), ("RATE = 1", "RATE = 2")])
def test_a_pin_does_not_pass_to_a_step_with_other_inputs_or_constants(project, edit):
    project.pipeline("""
        RATE = 1
        @asset()
        def eu_raw(): return 1
        @asset()
        def us_raw(): return 2
        @asset(freshness=Manual, inputs={"n": eu_raw})
        def before(n): return n * RATE
    """)
    project.executed()
    project.edit("before", "after")
    project.edit(*edit)
    assert "never been computed" in project.error("get", "after")["error"]


def test_a_step_in_a_file_that_is_not_read_has_not_gone(project):
    project.write("barca.toml", "[discovery]\nexclude = ['hidden.py']")
    project.pipeline("@asset()\ndef a(): return time.time()", "hidden.py")
    project.pipeline("@asset()\ndef b(): return time.time()")
    first = project.value("a", "hidden.py")
    assert project.value("b") != first
    assert project.value("a", "hidden.py") == first


def test_a_rename_waits_for_a_run_under_the_old_name(project):
    project.pipeline("@asset()\ndef slow():\n    gate()\n    return time.time()")
    running = project.start("get", "slow")
    until((project.outside / "waiting").exists)
    project.edit("slow", "patient")
    assert "a run in progress" in project.error("get", "patient")["error"]
    (project.outside / "go").touch()
    assert running.wait(60) == 0
    assert project.executed("patient") == 0


def test_a_moved_step_that_returns_its_own_class_runs_again_so_that_its_pickle_loads(project):
    project.pipeline("""
        class Box: n = 1
        @asset()
        def box(): return Box()
        @asset(inputs={"b": box})
        def v(b): return b.n
    """)
    project.executed("v")
    move(project, "new.py")
    assert "may name code in pipeline.py" in project.json("accept")["reasons"]["new.py:box"]
    project.edit("b.n", "b.n + 1", "new.py")
    assert project.value("v") == 2
