"""`barca doctor`."""

import json
import os
import signal
import socket
import time
from importlib import metadata

from barca.commands.doctor import Check, Probe, check_cache_size, check_python, run_probes
from barca.settings.config import load_settings

PIPELINE = """
    trace("imported")
    @asset()
    def a(): return 1
"""
NAMES = {
    "project_root",
    "configuration",
    "environment",
    "capacity",
    "discovery",
    "source:pipeline.py",
    "plan",
}
NAMES |= {"python", "engine", "local_cache", "ledger", "metadata", "cache_size", "state", "store:artifacts"}


def checks(project, *arguments, **env):
    done = project.cli("doctor", "--json", *arguments, **env)
    report = json.loads(done.stdout)
    assert report["ok"] == all(check["ok"] for check in report["checks"])
    assert done.returncode == (0 if report["ok"] else 3)
    assert report["ok"] or json.loads(done.stderr)["kind"] == "infra"
    return {check["name"]: check for check in report["checks"]}


def failures(project, *arguments, **env):
    return {name: c["detail"] for name, c in checks(project, *arguments, **env).items() if not c["ok"]}


def contents(folder):
    return {
        path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if path.name != "lock.mdb"
    }


def test_a_new_project_passes_and_nothing_is_imported_started_or_written(lone_project):
    project = lone_project
    project.pipeline(
        PIPELINE + '    @asset(partitions={"k": partitions(os.listdir(OUT))})\n    def b(k): ...'
    )
    before = contents(project.root)
    found = checks(project, BARCA_CAPACITY="1", BARCA_CACHE_MAX_SIZE="5GB")
    assert set(found) == NAMES and all(check["ok"] for check in found.values())
    assert found["source:pipeline.py"]["data"] == {"file": "pipeline.py", "nodes": 2}
    assert (found["capacity"]["data"]["capacity"], found["cache_size"]["data"]["limit_bytes"]) == (
        1,
        5 * 10**9,
    )
    assert contents(project.root) == before and not project.lines("imported")
    assert not os.listdir(project.env["BARCA_ENGINE_DIR"])


def test_a_used_project_passes_until_everything_is_broken_and_then_every_check_is_still_made(project):
    project.pipeline(PIPELINE)
    project.executed("a")
    before = contents(project.root)
    found = checks(project)
    assert found["engine"]["data"]["running"] and found["ledger"]["data"]["records"] == 1
    assert all(check["ok"] for check in found.values()) and contents(project.root) == before

    project.write("barca.toml", "[cache\n")
    project.write("broken.py", "from barca import asset\ndef (")
    os.truncate(project.root / ".barca/ledger/data.mdb", 9000)
    with (project.root / ".barca/metadata.db").open("r+b") as export:
        export.seek(60)
        export.write((99).to_bytes(4))
    found = checks(project, BARCA_ENGINE="maybe")
    assert set(found) == NAMES | {"source:broken.py"}
    assert {name for name in found if found[name]["ok"]} == {
        *("project_root", "discovery", "source:pipeline.py", "python", "local_cache", "cache_size")
    }
    for name, cause in {
        "configuration": "barca.toml",
        "source:broken.py": "broken.py:2",
        "ledger": "damaged",
        "metadata": "format 99",
        "engine": "BARCA_ENGINE",
    }.items():
        problem, *_, fix = found[name]["detail"].splitlines()
        assert cause in problem and fix.endswith(".")
    lines = project.cli("doctor", "--pretty", BARCA_ENGINE="maybe").stdout.splitlines()
    assert [line.split(": ")[0] for line in lines] == [
        f"[{'ok' if check['ok'] else 'error'}] {name}" for name, check in found.items()
    ]


def test_mistakes_in_the_project_and_its_surroundings(project):
    assert "no @asset" in failures(project)["discovery"]
    project.pipeline('@asset(inputs={"x": asset_ref("nowhere")})\ndef a(x): ...')
    (project.root / ".barca").symlink_to("gone")
    found = failures(project, BARCA_REQUIRE_ENV="1", BARCA_ENGINE_DIR="relative")
    assert set(found) == {"environment", "plan", "engine", "local_cache"}
    assert "--env" in found["environment"] and "nowhere" in found["plan"]
    assert "a link to nothing" in found["local_cache"] and "BARCA_ENGINE_DIR" in found["engine"]
    assert project.error("doctor", "--nope")["code"] == 2


def test_the_store_is_listed_and_no_credential_is_shown(project, s3):
    project.pipeline(PIPELINE)
    project.env |= s3
    found = checks(project)
    assert (
        found["store:artifacts"]["ok"]
        and found["store:artifacts"]["data"]["enabled"]
        and found["store:backups"]["ok"]
    )

    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://me:hunter2hunter2@127.0.0.1:{silent.getsockname()[1]}"
        options = json.dumps({"s3": {"endpoint_url": endpoint, "secret": "hunter2hunter2"}})
        found = checks(project, BARCA_STORAGE_OPTIONS=options, BARCA_TRANSFER_TIMEOUT="1")
    assert not found["store:artifacts"]["ok"] and "hunter2" not in str(found)
    assert "hunter2" not in str(checks(project, BARCA_REMOTE_URI="s3://me:hunter2@bucket/x?sig=hunter2"))


def test_a_check_that_hangs_crashes_or_raises_fails_alone():
    found = run_probes(
        [
            Probe("hangs", lambda: time.sleep(600), "Wake it.", 0.1),
            Probe("crashes", lambda: os.kill(os.getpid(), signal.SIGKILL), "Mend it.", 60),
            Probe("raises", lambda: int("s3://me:hunter2@bucket"), "Mend it.", 60),
            Probe("passes", lambda: Check("passes", True, "fine"), "", 60),
        ]
    )
    assert [check.ok for check in found] == [False, False, False, True]
    assert found[0].detail == "no answer within 0.1 s\nWake it." and "crashed" in found[1].detail
    assert "ValueError" in found[2].detail and "hunter2" not in found[2].detail


def test_a_dependency_that_is_missing_or_of_the_wrong_version_fails(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda _: ["ray<1", "absent", "other; extra == 'dev'"])
    check = check_python()
    assert not check.ok and "needs ray<1, and 2." in check.detail
    assert "needs absent, and none is installed" in check.detail and "other" not in check.detail


def test_a_full_disk_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(
        os, "statvfs", lambda _: os.statvfs_result((4096, 4096, 10**6, 9, 9, 9, 9, 9, 0, 255))
    )
    check = check_cache_size(load_settings(str(tmp_path), {}))
    assert not check.ok and "nearly full" in check.detail and "barca gc" in check.detail
