"""Signals, kills, rival runs, damaged files and failing disks: nothing false is kept, and nothing is lost."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import warnings
from pathlib import Path

import pytest
from support.harness import BARCA, alive, until
from support.processes import process_named, processes_of, runner_of

STOPPABLE = """
    import subprocess
    @asset()
    def quick():
        trace("quick")
        return 1
    @asset(inputs={"q": quick})
    def slow(q):
        if not (OUT / "go").exists():
            trace("pids", os.getpid())
            trace("pids", subprocess.Popen(["sleep", "600"]).pid)
            trace("pids", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
            trace("pids", int(subprocess.check_output("setsid sleep 600 >&- & echo $!", shell=True)))
        try: gate()
        finally: trace("cleaned")
        return q + int(os.environ["ADD"])
"""


def start_until_slow(project):
    project.pipeline(STOPPABLE)
    run = project.start("get", "slow", ADD="100")
    until((project.outside / "waiting").exists)
    until(lambda: project.states()["quick"] == "cached")
    return run


def assert_ended_and_resumes(project, status):
    until(lambda: not any(map(alive, project.lines("pids"))))
    until(lambda: project.json("history")["runs"][0]["status"] == status)
    (project.outside / "go").touch()
    assert project.value("slow", ADD="1") == 2
    assert project.lines("quick") == ["x"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_cancelled_run_cleans_up_and_resumes(project, number):
    run = start_until_slow(project)
    run.send_signal(number)
    assert run.wait(60) == 130
    assert project.lines("cleaned") == ["x"]
    assert_ended_and_resumes(project, "cancelled")


def test_a_second_ctrl_c_does_not_wait_for_clean_up(project):
    project.pipeline("""
        @asset()
        def stubborn():
            try: gate()
            finally:
                trace("cleaning", os.getpid())
                time.sleep(8)
                trace("cleaned")
    """)
    run = project.start("get")
    until((project.outside / "waiting").exists)
    run.send_signal(signal.SIGINT)
    until(lambda: project.lines("cleaning"))
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    until(lambda: not alive(*project.lines("cleaning")))
    assert project.lines("cleaned") == []


@pytest.mark.parametrize("engine", ["on", "off"])
def test_ctrl_c_while_planning(project, engine):
    project.pipeline("@asset()\ndef up(): pass")
    project.executed("up")
    project.pipeline("""
        def keys():
            trace("pids", os.getpid())
            gate()
        @asset(partitions={"k": partitions(keys())})
        def part(k): pass
    """)
    run = project.start("get", BARCA_ENGINE=engine)
    until((project.outside / "waiting").exists)
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    assert "Traceback" not in "".join(project.lines("log0"))
    until(lambda: not alive(*project.lines("pids")))


def test_ctrl_c_while_the_engine_starts(lone_project):
    project = lone_project
    project.pipeline("@asset()\ndef a():\n    gate()\n    return 1")
    run = project.start("get")
    until(lambda: list(Path(project.env["BARCA_ENGINE_DIR"]).glob("*/session_latest")))
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    assert "Traceback" not in "".join(project.lines("log0"))
    (project.outside / "go").touch()
    assert project.value("a") == 1


@pytest.mark.parametrize(
    ("victim", "code", "status"),
    [("client", -9, "interrupted"), ("runner", 3, "interrupted"), ("worker", 1, "failed")],
)
def test_a_killed_run_leaves_nothing_running_and_resumes(project, victim, code, status):
    run = start_until_slow(project)
    pids = {"client": run.pid, "runner": runner_of(project), "worker": int(project.lines("pids")[0])}
    os.kill(pids[victim], signal.SIGKILL)
    assert run.wait(60) == code
    assert_ended_and_resumes(project, status)


@pytest.mark.parametrize("victim", ["engine", "raylet", "gcs_server"])
def test_a_killed_engine_leaves_nothing_and_the_next_command_resumes(lone_project, victim):
    project = lone_project
    run = start_until_slow(project)
    pids = processes_of(project)
    os.kill(pids[0] if victim == "engine" else process_named(pids, victim), signal.SIGKILL)
    assert run.wait(60) == 3
    until(lambda: not any(map(alive, pids)))
    assert os.listdir(project.env["BARCA_ENGINE_DIR"]) == []
    assert_ended_and_resumes(project, "interrupted")


def test_a_step_that_ends_after_its_run_was_killed_is_not_recorded(project):
    run = start_until_slow(project)
    runner = runner_of(project)
    os.kill(runner, signal.SIGSTOP)
    try:
        (project.outside / "go").touch()
        until(lambda: list(project.root.glob(".barca/artifacts/*--slow/*.json")))
    finally:
        os.kill(runner, signal.SIGKILL)
    assert run.wait(60) == 3
    assert project.executed("slow", ADD="100") == 1


def test_simultaneous_runs_compute_each_result_once(project):
    project.pipeline("""
        import uuid
        @asset()
        def draw():
            trace("computed", "draw")
            gate()
            return uuid.uuid4().hex
        @asset(inputs={"d": draw}, partitions={"k": partitions(list(range(60)))})
        def part(k, d):
            trace("computed", k)
            time.sleep(0.005)
            return d
        @asset(inputs={"parts": collect(part)})
        def total(parts):
            trace("computed", "total")
            return sorted(set(parts))
    """)
    runs = [project.start("get", "total", "-o", "value", "--json") for _ in range(3)]
    until(lambda: sum("waiting for" in line for n in range(3) for line in project.lines(f"log{n}")) >= 2)
    (project.outside / "go").touch()
    assert [run.wait(90) for run in runs] == [0, 0, 0]
    assert sorted(project.lines("computed")) == sorted(["draw", "total", *map(str, range(60))])
    reports = [json.loads(line) for n in range(3) for line in project.lines(f"log{n}") if line[0] == "{"]
    assert [report["final_output"] for report in reports] == [project.value("total")] * 3


def test_a_waiting_run_takes_over_from_one_that_dies(project):
    first = start_until_slow(project)
    second = project.start("get", "slow", ADD="1")
    until(lambda: any("waiting for" in line for line in project.lines("log1")))
    first.kill()
    until(lambda: len(project.lines("pids")) == 8)
    (project.outside / "go").touch()
    assert second.wait(60) == 0
    assert project.value("slow", ADD="1") == 2 and project.lines("quick") == ["x"]


def garble(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [garble, lambda path: os.truncate(path, 3), Path.unlink])
def test_a_harmed_artifact_is_computed_again(project, harm):
    project.pipeline("""
        import polars as pl
        @asset()
        def as_json(): return trace("made") or [1000]
        @asset()
        def as_pickle(): return trace("made") or {200}
        @asset()
        def as_parquet(): return trace("made") or pl.select(n=pl.int_range(1_000_000))
        @asset(inputs={"a": as_json, "b": as_pickle, "c": as_parquet})
        def total(a, b, c: pl.DataFrame): return sum(a) + sum(b) + c["n"].sum()
    """)
    project.executed("as_json,as_pickle,as_parquet")
    for path in project.root.glob(".barca/artifacts/*/*"):
        harm(path)
    assert project.value("total") == 1200 + sum(range(1_000_000))
    assert len(project.lines("made")) == 6
    assert project.executed("total") == 0


TRY = """
    try() { "$BARCA" get "$@" -o value --json > out 2> err; echo "$? $(cat out err | tr -d '\\n')"; }
"""
# It runs in a mount namespace of its own, and so has an engine of its own.
SMALL_DISK = """
    mkdir .barca && mount -t tmpfs -o size=2m tmpfs .barca || exit
    fill() { cat /dev/zero > .barca/filler 2> /dev/null; }
    fill; try small; rm .barca/filler
    try big
    try small
    fill; try other; rm .barca/filler
    mount -o remount,ro .barca; try other
    mount -o remount,rw,size=20m .barca; try other; try size
"""
SMALL_FILES = """
    (ulimit -f 8; try small)
    LIMIT=1000000 try big
    try small
    (ulimit -f 8; try small)
    try size
"""
UNSHARE = ["unshare", "--map-root-user", "--mount"]
FULL, TOO_LARGE = ("3", "No space left on device"), ("3", "File too large")
ONE, TWO, SIZE = (("0", f'"final_output":{value},') for value in (1, 2, 3_000_000))
READ_ONLY = ("3", "Read-only file system")
FAILING_DISKS = {
    "limit": ([], SMALL_FILES, [TOO_LARGE, TOO_LARGE, ONE, TOO_LARGE, SIZE]),
    "tmpfs": (UNSHARE, SMALL_DISK, [FULL, FULL, ONE, FULL, READ_ONLY, TWO, SIZE]),
}


@pytest.mark.parametrize("disk", FAILING_DISKS)
def test_a_full_or_read_only_disk_is_named_and_nothing_false_is_recorded(lone_project, disk):
    project = lone_project
    project.pipeline("""
        import resource
        @asset()
        def small(): return 1
        @asset()
        def other(): return 2
        @asset()
        def big():
            if limit := int(os.environ.get("LIMIT", 0)):
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            return os.urandom(3_000_000)
        @asset(inputs={"b": big})
        def size(b): return len(b)
    """)
    prefix, script, expected = FAILING_DISKS[disk]
    if prefix:
        probe = subprocess.run([*prefix, "mount", "-t", "tmpfs", "x", "/tmp"], capture_output=True, text=True)
        if probe.returncode:
            reason = f"the full-disk case did not run, since no tmpfs can be mounted: {probe.stderr.strip()}"
            warnings.warn(reason, stacklevel=1)
            pytest.skip(reason)
    options = {"cwd": project.root, "env": project.env | {"BARCA": BARCA}, "text": True, "timeout": 120}
    tries = subprocess.check_output([*prefix, "bash", "-c", TRY + script], **options).splitlines()
    for said, (code, wanted) in zip(tries, expected, strict=True):
        assert said.startswith(code) and wanted in said, tries


def test_a_step_that_runs_out_of_its_memory_says_so(project):
    project.pipeline("""
        import resource
        @asset()
        def greedy():
            resource.setrlimit(resource.RLIMIT_DATA, (1 << 31, 1 << 31))
            return len(bytes(1 << 32))
    """)
    assert "MemoryError" in project.error("get")["error"]
    assert project.states() != {"greedy": "cached"}


def harmed_ledgers(data):
    """Cut short, zeroed, and with pages of noise behind sound page headers."""
    page, chance = os.sysconf("SC_PAGESIZE"), random.Random(0)
    yield data[: 3 * page]
    yield bytes(len(data))
    yield data[: 2 * page].ljust(len(data), b"\0")
    starts = range(2 * page, len(data), page)
    yield data[: 2 * page] + b"".join(data[at : at + 16] + chance.randbytes(page - 16) for at in starts)


@pytest.mark.parametrize("engine", ["on", "off"])
def test_a_damaged_ledger_gives_a_way_back(project, engine):
    project.pipeline("@asset()\ndef a(): return trace('made') or 1")
    project.executed("a")
    ledger = project.root / ".barca/ledger/data.mdb"
    for harmed in harmed_ledgers(ledger.read_bytes()):
        ledger.write_bytes(harmed)
        error = project.error("get", "a", BARCA_ENGINE=engine)
        assert error["code"] == 3
        advice = error["remediation"]
        if "`barca doctor`" in advice:  # it crashed LMDB
            checks = json.loads(project.cli("doctor", "--json").stdout)["checks"]
            advice = next(check["detail"] for check in checks if check["name"] == "ledger")
        assert "damaged" in error["error"] + advice
    project.json(*shlex.split(advice.split("`")[1])[1:], BARCA_ENGINE=engine)
    assert project.value("a", BARCA_ENGINE=engine) == 1 and project.lines("made") == ["x"]


def test_a_crash_with_no_engine_is_reported(project):
    project.pipeline("""
        @asset(partitions={"k": partitions(gate())})
        def part(k): pass
    """)
    run = project.start("status", BARCA_ENGINE="off")
    until((project.outside / "waiting").exists)
    run.send_signal(signal.SIGBUS)
    assert run.wait(60) == 3
    said = project.lines("log0")[-1]
    assert "crashed with SIGBUS in native code called from" in said and "ledger" not in said


def test_deleting_the_state_folder_during_a_run_is_an_error(project):
    project.pipeline("@asset()\ndef a(): return gate() or 1")
    run = project.start("get", "a")
    until((project.outside / "waiting").exists)
    shutil.rmtree((project.root / ".barca").rename(project.outside / "deleted"))
    (project.outside / "go").touch()
    assert run.wait(60) == 3
    assert ".barca was deleted during the run" in project.lines("log0")[-1]
    assert project.value("a") == 1


@pytest.mark.parametrize(
    ("redirection", "code"),
    [(">&-", 0), ("2>&-", 0), ("<&- >&- 2>&-", 0), ("2>/dev/full", 0), (">/dev/full", 3), ("2>&1 | true", 0)],
)
def test_a_closed_or_broken_stream_does_not_stop_a_run(project, redirection, code):
    project.pipeline("@asset()\ndef a(): print('line\\n' * 20_000)")
    for engine in ("on", "off"):  # the second finds it cached, and so answers by itself
        command = ["bash", "-o", "pipefail", "-c", f'"$0" get a {redirection}', BARCA]
        env = project.env | {"BARCA_ENGINE": engine}
        done = subprocess.run(command, cwd=project.root, env=env, capture_output=True, timeout=120)
        assert done.returncode == code and b"Traceback" not in done.stderr
        assert project.states() == {"a": "cached"}
