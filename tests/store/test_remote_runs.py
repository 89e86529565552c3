"""The remote store, from the command line: S3 behind a proxy that can fail, and a plain directory."""

import json
import shutil
import signal
import zipfile
from contextlib import closing

import pytest
from support.harness import until
from support.object_store import DIRECT, Proxy, endpoint, keys, request
from support.ports import free_port

CHAIN = """
@asset()
def numbers(): return [1, 2, 3]

@asset(inputs={"numbers": numbers})
def total(numbers): return sum(numbers) + 0
"""
KEYED = """
@asset(partitions={"k": partitions([str(i) for i in range(300)])})
def part(k): return int(k)

@asset(inputs={"parts": collect(part)})
def total(parts: list): return sum(parts) + 0
"""
WIDE = """
import duckdb, numpy as np, polars as pl
@asset()
def wide():
    random = np.random.default_rng(0)
    return pl.DataFrame({f"c{i}": random.integers(0, 2**40, 60_000) for i in range(10)})

@asset(inputs={"wide": wide})
def by_polars(wide: pl.LazyFrame):
    try:
        return wide.select(pl.col("c3").sum()).collect().item()
    except Exception:
        return "a fallback that must never be kept"

@asset(inputs={"wide": wide})
def by_duckdb(wide: duckdb.DuckDBPyRelation): return wide.sum("c7").fetchall()[0][0]
"""


@pytest.fixture
def proxy(project, s3, moto):
    with closing(Proxy(moto)) as made:
        project.env |= s3 | endpoint(made.port)
        yield made


@pytest.fixture
def folder(project):
    """The artifacts of a store that is a directory."""
    project.env["BARCA_REMOTE_URI"] = str(project.outside / "store")
    return project.outside / "store/default/artifacts"


def wipe(project):
    shutil.rmtree(project.root / ".barca/artifacts")


def stored(s3):
    return sorted(key.split("/")[2] for key in keys(s3) if key.startswith("default/artifacts/"))


def computed(project, target, *flags):
    result = project.json("get", target, "-o", "value", *flags)
    return result["steps_executed"], result["final_output"]


def reasons(project):
    return {name: node["cache"]["reason"] for name, node in project.status().items()}


def test_results_go_to_the_bucket_and_only_those_that_are_read_come_back(project, s3, proxy):
    project.pipeline(CHAIN)
    done = project.cli("get", "total")
    where = f"{s3['BARCA_REMOTE_URI']}/default/artifacts"
    assert f"[barca] env default (built-in default); artifact store {where}\n" in done.stderr
    assert stored(s3) == ["pipeline.py--numbers", "pipeline.py--total"]
    assert [seen.method for seen in proxy.seen if "/artifacts/" in seen.path] == ["PUT", "PUT"]

    proxy.seen.clear()
    assert project.executed("total") == 0
    assert project.states() == {"numbers": "cached", "total": "cached"}
    wipe(project)
    assert reasons(project) == {"numbers": "store_only", "total": "store_only"}
    assert project.json("get", "total", "--dry-run")["summary"]["will_run"] == 0
    assert proxy.seen == []

    assert computed(project, "total") == (0, 6)
    assert project.states() == {"numbers": "unsynced", "total": "cached"}
    project.edit("+ 0", "+ 1")
    assert computed(project, "total") == (1, 7)


def test_a_fetch_needs_no_engine_and_a_cached_get_no_fsspec(project, folder):
    project.pipeline(CHAIN)
    project.executed("total")
    project.env["BARCA_ENGINE"] = "off"
    for command in ("get", "status"):
        assert "fsspec" not in project.cli(command, "total", PYTHONPROFILEIMPORTTIME="1").stderr
    next((project.root / ".barca/artifacts/pipeline.py--total").iterdir()).write_text("9")
    assert reasons(project)["total"] == "mismatch"
    done = project.cli("get", "total", "-o", "value", PYTHONPROFILEIMPORTTIME="1")
    assert done.stdout == "6\n"
    assert "fetched 1 cached artifact" in done.stderr and "barca.daemon.control" not in done.stderr


def test_what_the_store_lost_or_damaged_is_computed_and_uploaded_again(project, folder):
    project.pipeline(CHAIN)
    project.executed("total")
    wipe(project)
    (total,) = (folder / "pipeline.py--total").iterdir()
    total.write_text("9")
    shutil.rmtree(folder / "pipeline.py--numbers")
    assert computed(project, "total") == (2, 6)
    assert total.read_text() == "6"

    wipe(project)
    folder.rename(folder.with_name("unmounted"))
    assert "is not there" in project.error("get", "total")["error"]
    assert not folder.exists()


def test_earlier_results_are_uploaded_to_a_new_store_and_off_leaves_it_alone(project, folder):
    project.pipeline(CHAIN)
    assert project.executed("total", BARCA_REMOTE="off") == 2
    assert not folder.exists()
    assert reasons(project) == {"numbers": "local_only", "total": "local_only"}
    assert "uploading 2 pending results" in project.cli("get", "numbers").stderr
    project.edit("+ 0", "+ 1")
    assert project.executed("total", BARCA_REMOTE="off") == 1
    assert project.executed("numbers") == 0
    assert len(list(folder.glob("*/*.json"))) == 3

    other = project.outside / "other"
    assert project.executed("total", BARCA_ARTIFACT_URI=str(other)) == 0
    assert sorted(path.parent.name for path in other.glob("*/*")) == sorted(
        path.parent.name for path in folder.glob("*/*")
    )


def test_each_environment_has_a_place_of_its_own(project, folder):
    project.pipeline(CHAIN)
    place = project.outside / "store/dev/artifacts"
    assert f"env dev (--env); artifact store {place}\n" in project.cli("get", "total", "--env", "dev").stderr
    assert (len(list(place.glob("pipeline.py--*/*.json"))), folder.exists()) == (2, False)
    shutil.rmtree(project.root / ".barca/envs/dev/artifacts")
    assert computed(project, "total", "--env", "dev") == (0, 6)


def test_uploads_overlap_compute(project, folder):
    project.pipeline(CHAIN.replace("return sum", "gate(); return sum"))
    running = project.start("get", "total")
    until(lambda: list(folder.glob("pipeline.py--numbers/*.json")))
    (project.outside / "go").touch()
    assert running.wait() == 0


def test_many_small_results_are_packed_and_fetched_for_steps_downstream_of_a_sensor(project, folder):
    project.pipeline(KEYED)
    project.executed("total", BARCA_REMOTE="off")
    project.executed("total")
    (pack,) = folder.glob("*/*")
    assert json.loads(zipfile.ZipFile(pack).read(zipfile.ZipFile(pack).namelist()[7])) in range(300)
    wipe(project)
    project.pipeline(
        KEYED
        + """
@sensor()
def rate(): return 2

@asset(inputs={"n": part, "rate": rate}, partitions={"k": partitions_from(part)})
def scaled(k, n, rate): return n * rate
"""
    )
    executed, values = computed(project, "scaled")
    assert (executed, sum(values.values())) == (301, 299 * 300)


def test_a_list_of_keys_in_the_store_serves_a_preview_and_a_run(project, folder):
    project.pipeline("""
        @asset()
        def regions(): return ["emea", "amer"]
        @asset(partitions={"region": partitions_from(regions)})
        def sales(region): return region
    """)
    project.executed("sales")
    wipe(project)
    assert project.status()["sales"]["partitions"]["cached"] == 2
    assert not (project.root / ".barca/artifacts").exists()
    assert project.executed("sales") == 0


def test_a_cached_get_does_not_wait_for_the_upload_of_another_asset(project, s3, proxy):
    project.pipeline(CHAIN)
    project.env |= s3 | endpoint(proxy.port)
    project.executed("numbers")
    project.executed("total", BARCA_REMOTE="off")
    proxy.fault = lambda method, path: "stall"
    result = project.json("get", "numbers")
    assert (result["steps_executed"], result["uploads"]["nodes"]) == (0, ["pipeline.py:total"])
    proxy.fault = lambda method, path: None
    assert "uploads" not in project.json("get", "numbers")


def test_failed_uploads_are_a_warning_and_resume_with_the_next_command(project, s3, proxy):
    project.pipeline(CHAIN)
    proxy.fault = lambda method, path: "stall" if method == "PUT" and "--total" in path else None
    result = project.json("get", "total", BARCA_TRANSFER_TIMEOUT="3")
    assert (result["uploads"]["pending"], result["uploads"]["nodes"]) == (1, ["pipeline.py:total"])
    assert "transfer_timeout" in result["uploads"]["error"]
    assert project.json("get", "total", "--dry-run")["uploads"] == result["uploads"]
    assert reasons(project) == {"numbers": "materialized", "total": "local_only"}

    faults = [500, "cut"]
    proxy.fault = lambda method, path: faults.pop() if faults and "--total" in path else None
    result = project.json("get", "total")
    assert (result["steps_executed"], "uploads" in result, faults) == (0, False, [])
    assert stored(s3) == ["pipeline.py--numbers", "pipeline.py--total"]


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_run_that_is_stopped_while_it_uploads_loses_nothing(project, s3, proxy, stop, code):
    project.pipeline(CHAIN)
    stalled = []
    proxy.fault = lambda method, path: method == "PUT" and (stalled.append(path) or "stall") or None
    running = project.start("get", "total")
    until(lambda: len(stalled) >= 2 and project.json("history")["runs"][0]["status"] == "success")
    running.send_signal(stop)
    assert running.wait(20) == code
    proxy.fault = lambda method, path: None
    until(lambda: project.executed("total") == 0 and len(stored(s3)) == 2)


def test_a_store_that_cannot_be_reached_fails_a_first_run_and_a_fetch(project, s3):
    project.pipeline(CHAIN)
    project.env |= s3
    closed = endpoint(free_port()) | {"BARCA_TRANSFER_TIMEOUT": "1"}
    assert project.error("get", "total", **closed)["code"] == 3
    assert "does not exist" in project.error("get", "total", BARCA_REMOTE_URI="s3://misspelt/x")["error"]
    assert project.executed("total") == 2
    assert project.executed("total", **closed) == 0
    wipe(project)
    assert "could not fetch 1 cached" in project.error("get", "total", **closed)["error"]
    assert computed(project, "total") == (0, 6)


def test_a_link_downloads_the_result_even_from_a_pack(project, s3):
    project.pipeline(KEYED)
    project.executed("total")
    assert "needs a cloud store" in project.error("get", "total", "-o", "url")["error"]
    project.env |= s3
    for flags in (["--expires", "1h"], ["-o", "url", "--expires", "8d"], ["-o", "url", "--expires", "soon"]):
        assert project.error("get", "total", *flags)["code"] == 2
    done = project.cli("get", "total", "-o", "url", "--expires", "30m")
    assert "X-Amz-Expires=1800" in done.stdout and "X-Amz" not in done.stderr
    with DIRECT.open(done.stdout.strip()) as response:
        assert json.load(response) == 299 * 150
        assert response.headers["Content-Disposition"] == 'attachment; filename="total.json"'
    output = project.json("get", "part", "--partition", "k=7", "-o", "url")["final_output"]["k=7"]
    assert output["_barca_artifact"]["url_expires_at"].endswith("Z")
    assert DIRECT.open(output["_barca_artifact"]["url"]).read() == b"7"


def test_a_lazy_input_fetches_its_column_once_and_is_never_altered(project, s3, proxy):
    project.pipeline(WIDE)
    targets = project.json("get", "by_polars,by_duckdb", "-o", "value")["targets"]
    expected = {name: target["final_output"] for name, target in targets.items()}
    ((key, size),) = [item for item in keys(s3).items() if "artifacts/pipeline.py--wide" in item[0]]

    def fetched_for(name):
        proxy.seen.clear()
        assert computed(project, name, "--refresh", name) == (1, expected[name])
        return sum(seen.size for seen in proxy.seen if "--wide" in seen.path)

    wipe(project)
    for name in expected:
        assert 0 < fetched_for(name) < size / 5
    assert fetched_for("by_polars") == 0
    assert not (project.root / ".barca/artifacts/pipeline.py--wide").exists()
    assert project.executed("by_polars,by_duckdb", AWS_SECRET_ACCESS_KEY="another-secret") == 0

    shutil.rmtree(project.root / ".barca/range-cache")
    proxy.fault = lambda method, path: 500 if "artifacts/pipeline.py--wide" in path else None
    error = project.error("get", "by_polars", "--refresh", "by_polars", BARCA_TRANSFER_TIMEOUT="2")
    assert error["code"] == 3 and "cannot read its input" in error["error"]
    proxy.fault = lambda method, path: None

    data = bytearray(request(s3, "GET", key))
    data[size * 35 // 100] ^= 1
    request(s3, "PUT", key, bytes(data))
    assert computed(project, "by_polars", "--refresh", "by_polars") == (2, expected["by_polars"])


def test_a_step_with_a_sink_downstream_of_a_sensor_fetches_an_input_from_the_store(project, tmp_path):
    """Each new plan decides such a step only once its sink is surveyed, too late to fetch for it."""
    project.env["BARCA_REMOTE_URI"] = str(tmp_path / "store")
    project.pipeline("""
        @sensor()
        def edition(): return int((OUT / "edition").read_text())
        @asset()
        def rate(): return 10
        @asset(inputs={"edition": edition, "rate": rate})
        @sink("total.json")
        def total(edition, rate): return edition * rate
    """)
    (project.outside / "edition").write_text("1")
    assert project.value("total") == 10
    shutil.rmtree(project.root / ".barca/artifacts/pipeline.py--rate")
    (project.outside / "edition").write_text("2")
    done = project.json("get", "total", "-o", "value")
    assert (done["final_output"], done["steps_executed"]) == (20, 2)


def test_a_server_fetches_an_artifact_that_only_the_store_has(project, folder):
    project.pipeline(CHAIN)
    project.executed("total")
    (file,) = (project.root / ".barca/artifacts/pipeline.py--total").iterdir()
    wipe(project)
    query = f"node=pipeline.py:total&path={file.relative_to(project.root)}"
    assert project.serve().request("GET", f"/artifact?{query}")[::2] == (200, b"6")
