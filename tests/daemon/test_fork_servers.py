"""The reader and the preloader: what they prepare changes no result, and no command waits for them."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
from support.harness import alive, until
from support.processes import in_a_task, process_named, processes_of

from barca.runtime import ray_compat
from barca.system.process_tree import kill

DRAWS = """
    import numpy as np, pandas as pd, pyarrow.compute as pc, random
    @task()
    def draw():
        frame = pd.DataFrame({"x": np.ones((300, 300)) @ np.ones(300)})
        frame.to_parquet(OUT / "frame.parquet")
        total = float(pd.read_parquet(OUT / "frame.parquet").x.sum())
        spawned = np.random.Generator(np.random.get_bit_generator().spawn(1)[0])
        drawn = [np.random.rand(), spawned.random(), random.random(), pc.random(1)[0].as_py()]
        return [drawn, total, os.environ.get("COLOUR")]
"""
needs_forked_workers = pytest.mark.skipif(
    not ray_compat.can_fork_workers(), reason="this Ray starts each worker as a new interpreter"
)


def engine_log(project, *command, **env):
    done = project.cli("-v", *command, **env)
    assert done.returncode == 0, done.stderr
    return done.stderr


def run_until_preloaded(project, task, **env):
    until(lambda: "the preloader forked" in engine_log(project, "run", task, **env), 90)


@needs_forked_workers
def test_forked_workers_draw_their_own_numbers_and_have_their_runs_variables(project):
    project.pipeline(DRAWS)
    run_until_preloaded(project, "draw", COLOUR="red")
    colours = ["red", "red", "red", "blue", None]
    runs = [
        project.json("run", "draw", "-o", "value", **({"COLOUR": colour} if colour else {}))["final_output"]
        for colour in colours
    ]
    drawn, totals, seen = zip(*runs, strict=True)
    assert [len(set(numbers)) for numbers in zip(*drawn, strict=True)] == [5] * 4
    assert (set(totals), list(seen)) == ({90_000}, colours)


@needs_forked_workers
def test_a_project_that_sets_variables_before_its_imports_gets_no_preloaded_worker(project):
    project.pipeline(DRAWS)
    run_until_preloaded(project, "draw")
    project.pipeline("""
        import sys
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        WAS_IMPORTED = "numpy" in sys.modules
        import numpy, pandas
        @task()
        def look(): return WAS_IMPORTED
    """)
    assert project.json("run", "look", "-o", "value")["final_output"] is False


@pytest.mark.parametrize("name", ["calendar", "dateutil"])
def test_a_module_that_hides_a_library_hides_it_from_pandas_whatever_ran_before(project, name):
    project.pipeline(DRAWS)
    run_until_preloaded(project, "draw") if ray_compat.can_fork_workers() else project.json("run", "draw")
    project.write(f"{name}.py", "raise ImportError('pandas got the project\\'s module')")
    project.pipeline(f"""
        import pandas
        @task()
        def look():
            import {name}
    """)
    assert "import pandas" in project.cli("run", "look").stderr


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_commands_go_on_while_the_reader_is_stuck_or_dead(lone_project, number):
    """A stopped reader stands for one that is analysing a very large module."""
    project = lone_project
    project.pipeline("@task()\ndef t(): return 1")
    project.json("run", "t")
    until(lambda: len(in_a_task(processes_of(project))) == 3)  # the spare's workers and the standby's
    (reader,) = re.findall(r"fork server (\d+) prepared", engine_log(project, "list"))
    os.kill(int(reader), number)
    for _ in range(4):
        assert project.json("run", "t", "-o", "value")["final_output"] == 1


def test_a_fork_server_that_is_preparing_ends_with_its_engine():
    engine = """if True:
        import os, time
        from barca.daemon.fork_server import ForkServer
        def prepare(_):
            print(os.getpid(), flush=True)
            time.sleep(600)
        server = ForkServer(None, prepare, print, 0)
        time.sleep(600)
    """
    with subprocess.Popen([sys.executable, "-c", engine], stdout=subprocess.PIPE) as process:
        server = int(process.stdout.readline())
        process.kill()
    try:
        until(lambda: not alive(server))
    finally:
        kill(server)


def test_a_runner_that_is_waiting_for_ray_ends_with_its_engine(lone_project):
    project = lone_project
    project.pipeline("@task()\ndef t():\n    gate()\n    return 1")
    run = project.start("run", "t")
    until((project.outside / "waiting").exists)
    before = processes_of(project)
    os.kill(process_named(before, "gcs_server"), signal.SIGSTOP)
    (project.outside / "go").touch()
    assert run.wait(60) == 0

    def has_begun_to_prewarm():
        time.sleep(0.2)  # each command puts prewarming off, so asking without a pause would prevent it
        return "prewarms" in engine_log(project, "list")

    until(has_begun_to_prewarm)
    (engine,) = project.json("engine", "status")["engines"]
    kill(engine["pid"])
    until(lambda: not any(map(alive, engine["processes"])), 10)
    until(lambda: not os.path.exists(engine["folder"]))
