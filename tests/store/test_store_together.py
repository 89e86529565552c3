"""Where the parts of the store meet: pins, sinks, eviction, uploads, restores and environments."""

import json
import shutil
from pathlib import Path

import pytest

PINNED = """
    @asset(freshness=Manual)
    def pin(): return os.urandom(4).hex()

    @asset(inputs={"pin": pin})
    @sink("out/label.json")
    def label(pin): return "a" + pin
"""


@pytest.fixture
def store(project):
    project.env["BARCA_REMOTE_URI"] = str(project.outside / "store")
    return project.outside / "store"


def evict_all(project, **env):
    return [each["node"] for each in project.json("gc", "--max-size", "1", **env)["evicted"]]


def test_a_run_with_a_pin_fetches_what_its_steps_read(project, store):
    project.pipeline(PINNED)
    project.json("get")
    pin = project.value("pin")
    assert len(evict_all(project)) == 2
    project.edit('"a"', '"b"')
    assert project.value("label") == "b" + pin
    assert (project.root / "out/label.json").read_text().strip() == f'"b{pin}"'


def test_a_pin_is_not_evicted_once_the_store_has_lost_its_copy(project, store):
    project.pipeline(PINNED)
    project.json("get")
    pin = project.value("pin")
    shutil.rmtree(store / "default/artifacts/pipeline.py--pin")
    assert evict_all(project) == ["pipeline.py:label"]
    assert project.value("pin") == pin


def test_an_accepted_result_comes_back_from_the_store_also_on_a_restored_machine(project, store):
    project.pipeline(PINNED)
    project.json("get")
    label = project.value("label")
    evict_all(project)
    project.edit('"a" + pin', 'f"a{pin}"')
    assert project.json("accept", "label")["stale"] == []
    shutil.rmtree(project.root / ".barca"), shutil.rmtree(project.root / "out")
    project.json("state", "restore")
    assert project.executed("label") == 0
    assert (project.root / "out/label.json").read_text().strip() == f'"{label}"'


def test_nothing_is_written_to_a_store_that_is_not_mounted(project, store):
    project.pipeline(PINNED)
    project.json("get")
    mounted = store.rename(store.with_name("elsewhere"))
    result = project.json("get", "pin", "--refresh", "pin")
    assert "mount it" in result["uploads"]["error"] and not store.exists()
    checks = json.loads(project.cli("doctor", "--json").stdout)["checks"]
    assert [check["name"] for check in checks if not check["ok"]] == ["store:artifacts"]
    mounted.rename(store)
    assert "uploads" not in project.json("get", "pin")
    assert len(list(store.glob("default/artifacts/pipeline.py--pin/*"))) == 2


def test_environments_share_nothing_in_the_store_or_through_a_restore(project, store):
    project.pipeline(PINNED)
    pins = {}
    for env in ("default", "artifacts"):
        project.json("get", "--take-over", BARCA_ENV=env)
        pins[env] = project.value("pin", BARCA_ENV=env)
    refusal = project.error("state", "restore", "--from", ".barca/metadata.db", BARCA_ENV="artifacts")
    assert "is the history of env default, not of artifacts" in refusal["error"]
    project.json("state", "reset", "--yes", BARCA_ENV="artifacts")
    evict_all(project)
    project.json("state", "restore", BARCA_ENV="artifacts")
    assert {env: project.value("pin", BARCA_ENV=env) for env in pins} == pins
    assert len(set(pins.values())) == 2
    warned = project.cli("get", "--dry-run", "--env", "dev", BARCA_ARTIFACT_URI=str(store)).stderr
    assert "BARCA_ARTIFACT_URI is used as written" in warned


def test_a_second_restore_keeps_what_the_first_replaced(project):
    project.pipeline(PINNED)
    project.json("get")
    project.json("state", "backup")
    pin = project.value("pin", "--refresh", "pin")
    for _ in range(2):
        project.json("state", "restore")
    (earlier,) = project.root.glob(".barca/metadata.db.pre-restore-*Z")
    project.json("state", "restore", "--from", str(earlier))
    assert project.value("pin") == pin


@pytest.mark.parametrize("how", ["reset", "deleted"])
def test_the_size_limit_counts_what_a_new_ledger_adds(project, how):
    project.pipeline("""
        @asset()
        def blob(): return os.urandom(3_000_000)
    """)
    project.env["BARCA_CACHE_MAX_SIZE"] = "5MB"
    assert "cache" not in project.json("get")
    if how == "reset":
        project.json("state", "reset", "--yes")
    else:
        shutil.rmtree(project.root / ".barca/ledger")
    assert project.json("get")["cache"]["limit_bytes"] == 5_000_000


def test_one_key_of_many_is_computed_again_when_its_file_is_gone(project):
    project.pipeline("""
        @asset()
        def versions(): return {k: "old" if k == 500 else "" for k in range(1100)}

        @asset(partitions={"k": partitions_from(versions)})
        def many(k): return {"n": 1, "too large for a pack": "x" * 5000}
    """)
    project.executed("many")
    project.edit('"old"', '"new"')
    assert project.executed("many") == 2
    assert project.json("gc", "--max-size", "off")["evicted_files"] == 2
    project.edit('"new"', '"old"')
    assert project.executed("many") == 2
    shutil.rmtree(project.root / ".barca/artifacts/pipeline.py--many_k_600")
    assert project.error("sql", "from many")["remediation"] == "Run `barca get many`."
    assert project.executed("many") == 1
    assert project.json("sql", "select sum(n) from many")["rows"] == [{"sum(n)": 1100}]


def test_status_does_not_call_missing_what_the_store_holds(project, store):
    project.pipeline("""
        @asset(partitions={"k": partitions(["a"])})
        def keyed(k): return k
    """)
    project.json("get")
    evict_all(project)
    assert project.status()["keyed"]["shape"] == {"note": "its file is only in the remote store"}
    assert len(project.json("history", "-l", "9" * 20)["runs"]) == 1


def test_the_environment_is_named_where_it_could_surprise_and_can_be_required(project):
    project.pipeline("@asset()\ndef one(): return 1")
    project.write("barca.toml", 'default_env = "prod"')
    line = "env prod (default_env in barca.toml); artifact store local (.barca/envs/prod/artifacts)\n"
    assert line in project.cli("get").stderr
    assert "note: no --env" not in project.cli("get", "--env", "dev").stderr
    assert "2 environments (dev, prod)" in project.cli("history").stderr
    project.env["BARCA_REQUIRE_ENV"] = "1"
    for command in ("get", "status", "history", "logs", "stats one", "sql from(one)", "state backups"):
        refusal = project.error(*command.split())
        assert refusal["code"] == 2 and "dev, prod" in refusal["error"]
    project.json("list"), project.json("plan")


def test_no_credential_reaches_the_output_the_ledger_or_a_backup(project, s3):
    secret = "not-a-real-secret-0123456789"
    project.env |= s3 | {"AWS_SECRET_ACCESS_KEY": secret}
    project.env["BARCA_STORAGE_OPTIONS"] = f'{{"s3": {{"key": "dummy", "secret": "{secret}"}}}}'
    project.pipeline(PINNED.replace("out/", "s3://no-such-bucket/"))
    commands = ("get", "get pin -o url", "history", "logs", "status", "doctor", "state backups")
    done = [project.cli(*command.split()) for command in commands]
    assert [each.returncode for each in done] == [1, 0, 0, 0, 0, 0, 0]
    assert secret not in "".join(each.stdout + each.stderr for each in done)
    assert list(project.root.glob(".barca/backups/*.db"))
    for path in filter(Path.is_file, project.root.glob(".barca/**/*")):
        assert secret.encode() not in path.read_bytes() and b"X-Amz-Signature" not in path.read_bytes()


def test_keys_in_a_store_that_has_moved_are_not_taken_for_evicted(project, store):
    project.pipeline("""
        @asset()
        def keys(): return ["a", "b"]

        @asset(partitions={"k": partitions_from(keys)})
        def keyed(k): return k
    """)
    project.json("get")
    evict_all(project)
    moved = store.rename(store.with_name("elsewhere"))
    assert "mount it" in project.error("sql", "from keyed")["error"]
    assert project.executed("keyed", BARCA_REMOTE_URI=str(moved)) == 0
