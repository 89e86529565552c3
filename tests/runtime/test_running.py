"""Steps as they run: retries, timeouts, crashes, capacity, large results, output and isolation."""

import fcntl
import itertools
import json
import os
import signal
import subprocess

import pytest
from support.harness import BARCA, alive, until
from support.sources import compiles

WAIT_FOR = """
def wait_for(name, count=1):
    while not (OUT / name).exists() or len((OUT / name).read_text().split()) < count:
        time.sleep(0.01)
def attempt(name):
    trace(name)
    return len((OUT / name).read_text().split())
"""


def pipeline(project, text):
    project.pipeline(text)
    with (project.root / "pipeline.py").open("a") as file:
        file.write(WAIT_FOR)


def failed(project, **env):
    """The names of the steps that fail in a `get` of everything."""
    steps = json.loads(project.cli("get", **env).stdout)["steps"]
    return {step["id"].partition(":")[2] for step in steps if step["status"] == "failed"}


def test_a_flaky_step_is_tried_again_after_a_growing_wait(project):
    pipeline(project, """
        @asset(retries=3, retry_backoff=0.1)
        def flaky():
            trace("times", time.monotonic())
            if attempt("flaky") < 3: raise OSError("not yet")
            return 7
        @asset(inputs={"x": flaky})
        def after(x): return x + attempt("after")
        @asset(retries=2)
        def hopeless(): raise ValueError(f"attempt {attempt('hopeless')}")
    """)  # fmt: skip
    assert project.value("after") == 8
    first, second, third = map(float, project.lines("times"))
    assert second - first >= 0.1 and third - second >= 0.2
    assert "ValueError: attempt 2" in project.error("get", "hopeless")["error"]
    assert len(project.lines("hopeless")) == 2


def test_a_timeout_ends_a_step_whatever_it_is_doing(project):
    pipeline(project, """
        import asyncio, ctypes, subprocess
        @asset(timeout_seconds=1)
        def sleeps():
            trace("pids", subprocess.Popen(["sleep", "600"]).pid)
            try: time.sleep(600)
            finally: trace("cleaned", "sleeps")
        @asset(timeout_seconds=1)
        async def awaits():
            try: await asyncio.sleep(600)
            finally: trace("cleaned", "awaits")
        @asset(timeout_seconds=1)
        def holds_the_gil():
            trace("pids", os.getpid())
            libc = ctypes.PyDLL(None)
            mutex = ctypes.create_string_buffer(128)
            libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
        @asset(timeout_seconds=1)
        def carries_on():
            while True:
                try: time.sleep(600)
                except KeyboardInterrupt: pass
        @asset(timeout_seconds=1)
        def returns_a_part():
            try: time.sleep(600)
            except KeyboardInterrupt: return "partial"
        @asset(timeout_seconds=1, retries=2)
        def slow_once(): time.sleep(600 * (attempt("slow") == 1))
        @asset(inputs={"_s": slow_once})
        def bystander(_s): return attempt("bystander")
    """)  # fmt: skip
    timed_out = failed(project, BARCA_POOL_SIZE="6")
    assert timed_out == {"sleeps", "awaits", "holds_the_gil", "carries_on", "returns_a_part"}
    status = project.status()
    assert all("ran past its timeout_seconds=1" in json.dumps(status[name]) for name in timed_out)
    assert sorted(project.lines("cleaned")) == ["awaits", "sleeps"]
    assert project.value("bystander") == 1
    until(lambda: not any(map(alive, project.lines("pids"))))


def test_a_timeout_holds_inside_a_long_lease(project):
    pipeline(project, """
        @asset(timeout_seconds=1)
        def slow(): time.sleep(600)
        @asset()
        def behind(): return attempt("behind")
    """)  # fmt: skip
    assert failed(project, BARCA_POOL_SIZE="1", BARCA_COMM_COST_SECONDS="100") == {"slow"}
    assert project.value("behind") == 1


@pytest.mark.parametrize(
    ("death", "said"),
    [
        ("ctypes.string_at(0)", "exited with SIGSEGV"),
        ("os.abort()", "exited with SIGABRT"),
        ("os.kill(os.getpid(), 15); time.sleep(600)", "exited with SIGTERM"),
        ("os.kill(os.getpid(), 9)", "SIGKILL (possibly the OOM killer: out of memory)"),
        ("os.kill(os.getpid(), 40); time.sleep(600)", "exited with signal 40"),
        ("os._exit(7)", "exited with code 7"),
        ("sys.exit(4)", "SystemExit: 4"),
    ],
)
def test_a_dying_worker_costs_only_its_own_step(project, death, said):
    pipeline(project, f"""
        import ctypes, resource, sys
        @asset(partitions={{"k": partitions(list(range(40)))}})
        def part(k):
            trace("started", k)
            if k == 20 and not (OUT / "go").exists():
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                print("last words")
                ctypes.CDLL(None).puts(b"from C")
                {death}
            return k
    """)  # fmt: skip
    done = project.cli("get", "part", BARCA_POOL_SIZE="1", BARCA_COMM_COST_SECONDS="1")
    assert done.returncode == 1 and said in done.stderr
    printed = [line for line in done.stderr.splitlines() if line.startswith("[") and "[barca]" not in line]
    assert [line.rpartition("] ")[2] for line in printed] == ["last words", "from C"]
    assert all("k=20" in line for line in printed)
    assert sorted(map(int, project.lines("started"))) == list(range(40))
    (project.outside / "go").touch()
    assert project.executed("part") == 1


def test_a_slow_step_does_not_hold_up_those_fused_behind_it(project):
    """The slow key can only end once every other has."""
    pipeline(project, """
        @asset(partitions={"k": partitions(list(range(300)))})
        def part(k):
            if k == 100: wait_for("done", 299)
            trace("done", k)
    """)  # fmt: skip
    assert project.executed("part") == 300
    assert sorted(map(int, project.lines("done"))) == list(range(300))


def test_a_pool_larger_than_the_machine_runs_all_at_once(project):
    pipeline(project, """
        @asset(partitions={"k": partitions(list(range(16)))})
        def part(k):
            trace("arrived", os.getpid())
            wait_for("arrived", 16)
    """)  # fmt: skip
    assert project.executed("part", BARCA_POOL_SIZE="16") == 16
    assert len(set(project.lines("arrived"))) == 16


def test_weights_stay_within_the_capacity_and_a_heavy_step_keeps_its_turn(project):
    weights = {"a": 1, "b": 2, "c_heavy": 99, "d": 1, "e": 2, "f": 1}
    step = """
        @asset(weight={1})
        def {0}():
            trace("load", "{0} {2}")
            time.sleep(0.1)
            trace("load", "{0} -{2}")
    """
    pipeline(project, "".join(step.format(name, w, min(w, 3)) for name, w in weights.items()))
    assert project.executed(BARCA_POOL_SIZE="4", BARCA_CAPACITY="3") == 6
    names, changes = zip(*map(str.split, project.lines("load")), strict=True)
    assert max(itertools.accumulate(map(int, changes))) == 3
    assert names[4:6] == ("c_heavy", "c_heavy")


# The writer is held back until the reader has its input, which so cannot have come from the disk.
# Two steps that wait for each other come first, so that both workers have imported that hold.
LARGE = """
    import numpy as np, pandas as pd
    from barca.store import artifacts
    def held_write(root, folder, *rest, write=artifacts.write):
        if folder.endswith("--big"):
            wait_for("read")
            {in_writer}
        return write(root, folder, *rest)
    artifacts.write = held_write

    @asset(partitions=dict(k=partitions([0, 1])))
    def both(k):
        trace("both")
        wait_for("both", 2)
    @asset(inputs=dict(_both=collect(both)))
    def big(_both):
        trace("big")
        n = np.arange(400_000)
        return pd.DataFrame(dict(n=n, x=n / 7, at=pd.to_datetime(n, unit="s")))
    @asset(inputs=dict(frame=big), retries=2)
    def reader(frame):
        trace("read", bool(list(Path(".barca/artifacts").glob("*--big/*.parquet"))))
        {in_reader}
        frame.loc[0, "n"] = -1
        return [str(frame.dtypes), str(pd.util.hash_pandas_object(frame).sum())]
"""


def test_a_large_result_reaches_its_reader_before_the_disk_and_is_the_same(project):
    pipeline(project, LARGE.format(in_writer="pass", in_reader="pass"))
    from_store = project.value("reader")
    assert project.value("reader", "--refresh", "reader") == from_store
    assert project.lines("read") == ["False", "True"]


def test_a_large_result_outlives_its_writer_and_its_reader(project):
    dies = "attempt({!r}) == 1 and os.kill(os.getpid(), 9)"
    pipeline(project, LARGE.format(in_writer=dies.format("writer"), in_reader=dies.format("reader")))
    value = project.value("reader")
    assert project.lines("writer") and project.lines("big") == ["x"] and len(project.lines("reader")) == 2
    assert project.executed("reader") == 0
    assert project.value("reader", "--refresh", "reader") == value


def test_ctrl_c_lets_a_finished_steps_writer_finish(project):
    pipeline(project, LARGE.format(in_writer="wait_for('cleaned')", in_reader="stay()") + """
    def stay():
        try: gate()
        finally: trace("cleaned")
    """)  # fmt: skip
    run = project.start("get", "reader")
    until((project.outside / "waiting").exists)
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    assert project.executed("big") == 0


def test_output_appears_while_its_step_runs(project):
    pipeline(project, """
        import ctypes, logging, subprocess, sys
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        @asset()
        def first(): print("no newline", end="")
        @asset(inputs={"_f": first})
        def talks(_f):
            print("by print")
            print("by the original stream", file=sys.__stdout__)
            logging.info("by logging")
            ctypes.CDLL(None).puts(b"by C")
            subprocess.run("echo by a child >&2", shell=True)
            os.write(1, b"by bytes \\xff\\n")
            gate()
    """)  # fmt: skip
    run = project.start("get", "talks")
    until(lambda: sum("talks] by " in line for line in project.lines("log0")) == 6)
    assert any(line.endswith("first] no newline") for line in project.lines("log0"))
    (project.outside / "go").touch()
    assert run.wait(60) == 0


def test_a_step_that_meddles_with_its_streams_does_not_silence_the_next(project):
    meddling = [
        "sys.stdout.close()",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "sys.stdout = os.fdopen(1, 'w')",
        "sys.stdout = sys.stderr = None",
        "pass",
    ]
    step = "@asset()\ndef s{0}():\n    print('heard {0}')\n    {1}\n"
    pipeline(project, "import io, sys\n" + "".join(step.format(*each) for each in enumerate(meddling)))
    done = project.cli("get", BARCA_POOL_SIZE="1")
    assert done.returncode == 0, done.stderr
    assert all(f"s{n}] heard {n}" in done.stderr for n in range(5))


def test_a_traceback_has_the_users_frames_only(project):
    project.write("helpers.py", "import json\ndef parse(text):\n    return json.loads(text)\n")
    pipeline(project, """
        from helpers import parse
        @asset()
        def bad():
            try: parse("{")
            except ValueError as error: raise KeyError("wrapped") from error
    """)  # fmt: skip
    traceback = project.error("get", "bad")["traceback"]
    files = [line.split('"')[1] for line in traceback.splitlines() if line.startswith("  File")]
    assert files == [str(project.root / name) for name in ("pipeline.py", "helpers.py", "pipeline.py")]
    assert "return json.loads(text)" in traceback and "JSONDecodeError" in traceback


def test_a_traceback_shows_its_line_in_a_file_with_a_form_feed_and_a_windows_comment(project):
    source = "from barca import asset  # caf\xe9\n\f\n@asset()\ndef share():\n    return 1 / 0\n"
    data = source.encode("cp1252")
    (project.root / "pipeline.py").write_bytes(data if compiles(data) else source.encode())
    done = project.cli("get", "share", "--pretty")
    assert done.returncode == 1
    assert "line 5, in share\n    return 1 / 0\n" in done.stderr


def test_a_run_inherits_nothing_from_the_one_before(project):
    pipeline(project, """
        import builtins, random, numpy as np
        @task()
        def look():
            seen = dict(
                variables=[os.environ.get(name) for name in ("FIRST_ONLY", "LEFT_BEHIND")],
                zone=time.tzname[0], umask=os.umask(0o777), cwd=os.getcwd(),
                patched=hasattr(builtins, "left") or hasattr(np, "left"),
                chance=[random.random(), np.random.random()],
            )
            os.environ["LEFT_BEHIND"] = builtins.left = np.left = "1"
            os.umask(seen["umask"]), os.chdir("/")
            return seen
    """)  # fmt: skip
    (project.root / "sub").mkdir()

    def look(umask, **env):
        options = {"cwd": project.root / "sub", "env": project.env | env, "umask": umask}
        return json.loads(subprocess.check_output([BARCA, "run", "look", "-o", "value"], **options))

    project.env["TZ"] = "UTC0"
    runs = [look(0o027, FIRST_ONLY="$HOME", TZ="JST-9"), look(0o002), look(0o002), look(0o002)]
    assert len({number for run in runs for number in run.pop("chance")}) == 8
    plain = {"variables": [None, None], "zone": "UTC", "umask": 2, "cwd": str(project.root), "patched": False}
    assert runs == [plain | {"variables": ["$HOME", None], "zone": "JST", "umask": 0o027}, *[plain] * 3]


def test_packages_loaded_ahead_never_get_in_a_projects_way(project):
    threads = "import polars as pl\n@task()\ndef t(): return pl.thread_pool_size()\n"

    def answer(**env):
        return project.json("run", "t", "-o", "value", **env)["final_output"]

    project.pipeline(threads)
    assert answer(POLARS_MAX_THREADS="3") == 3
    assert answer(POLARS_MAX_THREADS="5") == 5
    project.pipeline("os.environ['POLARS_MAX_THREADS'] = '7'\n" + threads)
    assert answer(POLARS_MAX_THREADS="5") == 7
    project.pipeline(threads)
    assert answer() == answer()
    project.write("polars.py", "def thread_pool_size(): return 'mine'")
    assert answer() == "mine"


@pytest.mark.parametrize("env", [{}, {"OMP_NUM_THREADS": "3"}])
def test_every_task_sees_the_shells_thread_limit(project, env):
    project.env.pop("OMP_NUM_THREADS", None)
    pipeline(project, """
        def look(): trace("seen", os.environ.get("OMP_NUM_THREADS"))
        @task()
        def one(): look()
        @task(inputs={"_o": one})
        def two(_o): look()
    """)  # fmt: skip
    project.json("run", "two", BARCA_POOL_SIZE="1", **env)
    assert project.lines("seen") == [env.get("OMP_NUM_THREADS", "None")] * 2


def test_a_run_has_the_limits_of_its_own_shell(project):
    pipeline(project, "@task()\ndef t(): return os.nice(0)")
    assert project.json("run", "t", "-o", "value")["final_output"] == os.nice(0)
    command = ["nice", "-n", "1", BARCA, "run", "t", "-o", "value"]
    niced = subprocess.check_output(
        command, cwd=project.root, env=project.env | {"BARCA_ENGINE_IDLE_SECS": "1"}
    )
    assert int(niced) == min(os.nice(0) + 1, 19)


def test_a_step_may_use_processes_threads_and_signals_as_a_script_would(project):
    pipeline(project, """
        import asyncio, multiprocessing, signal, subprocess, sys
        from concurrent.futures import ThreadPoolExecutor
        def square(n): return n * n
        def in_pool(method):
            with multiprocessing.get_context(method).Pool(1) as pool: return pool.map(square, [2, 3])
        @asset()
        def pools(): return [in_pool(method) for method in ("fork", "spawn", "forkserver")]
        @asset()
        def terminates():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start(), child.terminate(), child.join()
            return child.exitcode
        @asset()
        def forks():
            if not (pid := os.fork()): sys.exit(5)
            return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), subprocess.call("exit 3", shell=True)]
        @asset()
        def threads():
            with ThreadPoolExecutor() as pool: return list(pool.map(square, [4]))
        @asset()
        def loops(): return asyncio.run(asyncio.to_thread(square, 5))
        @asset()
        def handles():
            heard = []
            signal.signal(signal.SIGALRM, lambda *_: heard.append("alarm"))
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            while not heard: time.sleep(0.01)
            return heard
        @asset()
        def asks():
            try: return input()
            except EOFError: return "no input"
    """)  # fmt: skip
    expected = {
        "pools": [[4, 9]] * 3,
        "terminates": -signal.SIGTERM,
        "forks": [5, 3],
        "threads": [16],
        "loops": 25,
        "handles": ["alarm"],
        "asks": "no input",
    }
    done = project.cli("get", "--pretty")
    assert done.returncode == 0 and "Traceback" not in done.stderr and "SIGTERM" not in done.stderr, (
        done.stderr
    )
    assert {name: project.value(name) for name in expected} == expected


def test_exit_handlers_run_when_the_run_ends(project):
    pipeline(project, """
        import atexit, logging.handlers, tempfile
        SCRATCH = tempfile.TemporaryDirectory(dir=OUT, prefix="scratch")
        log = logging.getLogger("mine")
        log.addHandler(logging.handlers.MemoryHandler(99, target=logging.FileHandler(OUT / "logged")))
        @asset()
        def a():
            atexit.register(trace, "exited")
            log.warning(SCRATCH.name)
    """)  # fmt: skip
    project.executed("a")
    assert project.lines("exited") == ["x"]
    assert [os.path.exists(scratch) for scratch in project.lines("logged")] == [False]


@pytest.mark.parametrize("lock", [fcntl.lockf, fcntl.flock])
def test_a_lock_that_a_module_keeps_is_free_when_the_command_returns(project, lock):
    """The worker has much memory to give back, so that its exit is slow."""
    project.pipeline(f"""
        import fcntl
        HELD = open(OUT / "lock", "w")
        fcntl.{lock.__name__}(HELD, fcntl.LOCK_EX)
        KEPT = b"x" * 500_000_000
        @task()
        def t(): return 1
    """)
    project.json("run", "t")
    with open(project.outside / "lock", "w") as file:
        assert lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None


def test_a_failed_run_names_every_node_that_failed(project):
    project.pipeline("""
        @asset(partitions={"n": partitions([1, 2, 3])})
        def left(n): raise ValueError("no left")
        @asset(partitions={"n": partitions([1, 2, 3])})
        def right(n): raise ValueError("no right")
    """)
    said = project.cli("get", "--pretty").stderr
    first, other = ("left", "right") if "error: step 'pipeline.py:left" in said else ("right", "left")
    assert f"[barca] 3 keys of pipeline.py:{first} failed\n" in said
    assert f"[barca] also failed: pipeline.py:{other}[n=" in said
    assert f"] and 2 more keys: ValueError: no {other}\n" in said
