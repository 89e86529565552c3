"""The debug log of `barca -v` and `BARCA_LOG_LEVEL=debug`."""

import json
import re
import subprocess
import sys


def processes_in(stderr):
    return set(re.findall(r"(?m)^\d\d:\d\d:\d\d\.\d{3} DEBUG barca\.(\w+)\[\d+\] ", stderr))


def test_only_the_command_that_asks_gets_a_log_of_every_process(project):
    project.pipeline("@task()\ndef hello(): print('printed')")
    assert not processes_in(project.cli("run", "hello").stderr)  # the engine is up from here on
    for flags, variables in ((["-v"], {}), ([], {"BARCA_LOG_LEVEL": "DEBUG"})):
        done = project.cli(*flags, "run", "hello", **variables)
        assert processes_in(done.stderr) == {"engine", "runner", "worker"}
        assert "calling pipeline.hello" in done.stderr
        stored = project.cli("logs", json.loads(done.stdout)["run_id"]).stdout
        assert "printed" in stored and "calling" not in stored
    assert not processes_in(project.cli("run", "hello").stderr)


def test_the_python_api_prints_the_runners_log(project):
    project.pipeline("@task()\ndef hello(): ...")
    command = [sys.executable, "-c", "import barca; barca.run('hello')"]
    env = project.env | {"BARCA_LOG_LEVEL": "debug"}
    done = subprocess.run(command, cwd=project.root, env=env, capture_output=True, text=True, check=True)
    assert processes_in(done.stderr) == {"engine", "runner", "worker"}


def test_the_log_and_a_steps_own_logging_leave_each_other_alone(project):
    project.pipeline("""
        import logging
        @task()
        def first():
            found = [len(logging.root.handlers), logging.root.level]
            logging.basicConfig(filename=OUT / "own.log", level=logging.DEBUG, format="%(message)s")
            logging.debug("mine")
            logging.disable()
            return found
        @task(inputs={"first": first})
        def second(first): return first
    """)
    quiet = project.json("run", "second", "-o", "value")["final_output"]
    done = project.cli("-v", "run", "second", "-o", "value", "--json")
    assert json.loads(done.stdout)["final_output"] == quiet
    assert project.lines("own.log") == ["mine", "mine"]
    assert "calling pipeline.second" in done.stderr


def test_the_log_holds_no_secret_and_changes_no_hash(project):
    project.pipeline("""
        @asset()
        def size(): return [len(os.environ["API_TOKEN"]), len(dict(os.environ)) > 0]
    """)
    project.env["API_TOKEN"] = "s3cr3t-value-1234"
    done = project.cli("-v", "get", "size")
    assert done.returncode == 0 and processes_in(done.stderr) and "s3cr3t" not in done.stderr
    assert project.executed("size") == 0


def test_a_command_without_the_log_does_not_import_logging(project):
    project.pipeline("@asset()\ndef a(): return 1")
    done = project.cli("status", BARCA_ENGINE="off", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and "logging" not in imported
