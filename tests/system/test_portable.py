"""Barca without Linux's own mechanisms: Ray's workers, no kernel watch, and psutil. See `system/linux.py`."""

import signal

import pytest
from support.harness import Project, alive, until
from support.processes import processes_of


@pytest.fixture
def project(tmp_path, engines):
    made = Project(tmp_path, engines)
    made.env["BARCA_PORTABLE"] = "1"
    yield made
    made.close()


def test_steps_run_in_rays_own_workers_with_the_shells_environment(project):
    project.pipeline("""
        import psutil
        @asset(partitions={"k": partitions(["a", "b"])})
        def keyed(k): return k + os.environ["SUFFIX"]
        @asset(inputs={"keys": collect(keyed)})
        def total(keys):
            print("printed")
            return [len(keys), "raylet" in [each.name() for each in psutil.Process().parents()]]
    """)
    project.env["SUFFIX"] = "1"
    done = project.cli("get", "total", "-o", "value")
    assert "printed" in done.stderr and project.value("total") == [2, True]
    assert project.executed("total") == 0
    assert project.executed("total", SUFFIX="2") == 3


def test_a_step_that_starts_a_program_depends_on_every_file_of_the_project(project):
    project.write("read.txt", "1")
    project.write("other.txt", "1")
    project.pipeline("""
        import subprocess
        @asset()
        def shelled(): return int(subprocess.check_output("cat re*d.txt", shell=True))
        @asset()
        def plain(): return int(Path("read.txt").read_text())
    """)
    assert (project.executed("shelled,plain"), project.executed("shelled,plain")) == (2, 0)
    project.write("other.txt", "22")
    assert project.executed("shelled,plain") == 1
    project.write("read.txt", "33")
    assert (project.value("shelled"), project.value("plain")) == (33, 33)


def test_a_crash_and_a_timeout_fail_only_their_steps(project):
    project.pipeline("""
        @asset()
        def crashes(): os.kill(os.getpid(), 9)
        @asset(timeout_seconds=1)
        def hangs(): time.sleep(60)
        @asset()
        def fine(): return 1
    """)
    assert project.error("get", "crashes,hangs,fine")["code"] == 1
    assert project.executed("fine") == 0


@pytest.mark.parametrize(("number", "own_session"), [(signal.SIGINT, True), (signal.SIGKILL, False)])
def test_ending_a_run_ends_its_steps_and_their_children(project, number, own_session):
    """With no process to adopt orphans, a killed run can find only the children in its workers' groups."""
    project.pipeline(f"""
        import subprocess
        @task()
        def waits():
            child = subprocess.Popen(["sleep", "100"], start_new_session={own_session})
            trace("pids", os.getpid())
            trace("pids", child.pid)
            gate()
    """)
    run = project.start("run", "waits")
    until((project.outside / "waiting").exists)
    run.send_signal(number)
    until(lambda: not any(map(alive, project.lines("pids"))))


def test_stopping_the_engine_leaves_no_process(lone_project):
    lone_project.env["BARCA_PORTABLE"] = "1"
    lone_project.pipeline("@asset()\ndef a(): return 1")
    assert lone_project.value("a") == 1
    pids = processes_of(lone_project)
    assert len(pids) > 4 and lone_project.json("engine", "stop")["stopped"]
    until(lambda: not any(map(alive, pids)))
