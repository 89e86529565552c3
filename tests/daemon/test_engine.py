"""The resident engine: starting, ending, and what it keeps on the machine meanwhile."""

import ipaddress
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path

import pytest
from support.harness import alive, until
from support.processes import in_a_task, process_named, processes_of

from barca.system.process_tree import descendants, kill

ONE_TASK = "@task()\ndef parent(): return engine_pid()"


def engine_that_ran(project, **env):
    """An engine is the parent of its workers' monitors."""
    return project.json("run", "parent", "-o", "value", **env)["final_output"]


def leftovers(project):
    return os.listdir(project.env["BARCA_ENGINE_DIR"])


def test_many_commands_start_one_engine_and_stop_removes_it(lone_project):
    project = lone_project
    project.pipeline("""
        @task()
        def waits():
            trace("engines", engine_pid())
            gate()
    """)
    assert project.json("engine", "status") == {"running": False, "engines": []}
    runs = [project.start("run", "waits") for _ in range(5)]
    until(lambda: len(project.lines("engines")) == 5, 90)
    (engine,) = project.json("engine", "status")["engines"]
    assert set(project.lines("engines")) == {str(engine["pid"])}
    assert project.json("engine", "stop") == {"stopped": [engine["pid"]]}
    assert [run.wait(60) for run in runs] == [130] * 5
    assert leftovers(project) == []
    until(lambda: not any(map(alive, engine["processes"])))


def test_an_idle_engine_ends_and_a_busy_one_does_not(lone_project):
    project = lone_project
    project.pipeline("@task()\ndef parent(): return time.sleep(1.5) or engine_pid()")
    engine = engine_that_ran(project, BARCA_ENGINE_IDLE_SECS="1")
    until(lambda: not alive(engine))
    assert leftovers(project) == []


def test_a_private_engine_leaves_nothing_behind(lone_project):
    project = lone_project
    project.pipeline("""
        from barca.system.process_tree import descendants
        @task()
        def family(): return [engine_pid(), *descendants(engine_pid())]
    """)
    pids = project.json("run", "family", "-o", "value", BARCA_ENGINE="off")["final_output"]
    assert len(pids) > 4 and not any(map(alive, pids))
    assert leftovers(project) == []


def test_an_engine_is_replaced_when_packages_change_or_ray_dies(lone_project, tmp_path):
    project = lone_project
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    project.pipeline(ONE_TASK)

    def barca(*arguments):
        command = [tmp_path / "venv/bin/python", "-m", "barca", *arguments]
        return subprocess.check_output(command, cwd=project.root, env=project.env, timeout=120)

    def engine():
        return int(barca("run", "parent", "-o", "value"))

    try:
        first = engine()
        assert engine() == first
        (packages / "new_package.py").touch()
        second = engine()
        assert second != first
        until(lambda: not alive(first))
        os.kill(process_named(descendants(second), "raylet"), signal.SIGKILL)
        assert engine() != second
    finally:
        barca("engine", "stop")


@pytest.mark.parametrize(("weight", "killed"), [(1, False), (2, False), (1, True), (2, True)])
def test_workers_that_wait_for_a_run_do_its_task_once_or_are_replaced(project, weight, killed):
    project.pipeline(f"""
        import ray
        @task(weight={weight})
        def once():
            trace("workers", os.getpid())
            return [engine_pid(), ray.get_runtime_context().get_assigned_resources()["CPU"]]
    """)
    waiting = []

    def two_wait(engine):
        waiting[:] = in_a_task(set(descendants(engine)) - {*map(int, project.lines("workers"))})
        return len(waiting) >= 2

    engine, _ = project.json("run", "once", "-o", "value", BARCA_CAPACITY="2")["final_output"]
    until(lambda: two_wait(engine))
    for pid in waiting if killed else ():
        kill(pid)
    assert project.json("run", "once", "-o", "value", BARCA_CAPACITY="2")["final_output"] == [engine, weight]
    assert len(project.lines("workers")) == 2


def test_an_engines_files_are_private_and_do_not_pile_up(project):
    project.pipeline(ONE_TASK)
    folder = Path(project.env["BARCA_ENGINE_DIR"], str(engine_that_ran(project)))

    def holdings():
        files = sum(len(names) for _, _, names in os.walk(folder))
        return files, len(os.listdir(f"/proc/{folder.name}/fd")), len(descendants(int(folder.name)))

    files, descriptors, processes = holdings()
    for _ in range(30):
        engine_that_ran(project)
    # A run makes a dozen files, and they are removed a few runs at a time.
    until(lambda: all(map(int.__le__, holdings(), (files + 80, descriptors + 6, processes + 8))))
    assert {path.stat().st_mode & 0o077 for path in (folder.parent, folder / "token")} == {0}


def test_an_engine_has_no_dashboard_and_stays_on_loopback(project):
    project.pipeline(ONE_TASK)
    engine_that_ran(project)
    commands, sockets = [], set()
    for pid in processes_of(project):
        with suppress(OSError):
            commands += Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:3]
        for descriptor in Path(f"/proc/{pid}").glob("fd/*"):
            with suppress(OSError):
                sockets.add(os.readlink(descriptor))
    assert not [word for word in commands if word.endswith("dashboard.py")]
    tables = [path for name in ("tcp", "tcp6", "udp", "udp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    addresses = {address_of(row[1]) for row in rows if f"socket:[{row[9]}]" in sockets}
    assert addresses and all(address.is_loopback for address in addresses), addresses


def address_of(field):
    words = bytes.fromhex(field.partition(":")[0])
    ordered = [
        int.from_bytes(words[at : at + 4]).to_bytes(4, sys.byteorder) for at in range(0, len(words), 4)
    ]
    address = ipaddress.ip_address(b"".join(ordered))
    return getattr(address, "ipv4_mapped", None) or address


def test_the_engine_preloads_every_command_and_no_library_that_a_step_may_configure():
    script = "import sys; from barca.cli.resident import preload; preload(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert {"barca.runtime.worker.task", "barca.commands.gc", "barca.store.ledger.export"} <= loaded
    assert not loaded & {"numpy", "pandas", "polars", "pyarrow", "duckdb", "fsspec", "fastapi", "pydantic"}


def test_a_command_that_runs_no_step_never_imports_ray(project):
    project.pipeline("@asset()\ndef a(): return 1\n@asset()\ndef b(): return 2")
    project.executed("a")
    for command in ("get a", "get b --dry-run", "status", "list", "plan", "history", "engine status"):
        done = project.cli(*command.split(), BARCA_ENGINE="off", PYTHONPROFILEIMPORTTIME="1")
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0 and "click" in imported and "ray" not in imported


@pytest.mark.parametrize(
    "setting", [{"BARCA_ENGINE": "maybe"}, {"BARCA_ENGINE_IDLE_SECS": "0"}, {"BARCA_ENGINE_DIR": "relative"}]
)
def test_a_wrong_engine_setting_is_refused(lone_project, setting):
    lone_project.pipeline(ONE_TASK)
    error = lone_project.error("run", "parent", **setting)
    assert error["code"] == 2 and next(iter(setting)) in error["error"] + error["remediation"]


def test_clearing_up_takes_only_what_a_killed_engine_left(lone_project):
    folder = Path(lone_project.env["BARCA_ENGINE_DIR"])
    for name in ("9999998/notes.txt", "mine.sock", "9999999/barca-engine", "0123456789abcdef.sock"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(sys.prefix)
    assert lone_project.json("engine", "stop") == {"stopped": []}
    assert sorted(leftovers(lone_project)) == ["9999998", "mine.sock"]


def test_a_folder_that_others_can_enter_is_refused(lone_project):
    lone_project.pipeline(ONE_TASK)
    os.chmod(lone_project.env["BARCA_ENGINE_DIR"], 0o755)
    assert "chmod 700" in lone_project.error("run", "parent")["remediation"]
