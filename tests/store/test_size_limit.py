"""The size limit, through the commands."""

import json

from support.harness import until

BLOBS = """
    @asset()
    def a(): return "a" * 10**6
    @asset()
    def b(): return "b" * 10**6
    @asset(inputs={"a": a})
    def c(a): return a.upper()
"""


def stored(project):
    return sorted(path.parent.name.split("--")[1] for path in project.root.glob(".barca/artifacts/*/*"))


def test_the_least_recently_read_result_goes_and_comes_back_when_it_is_needed(project):
    project.pipeline(BLOBS + '    @asset()\n    def d(): return "d" * 2 * 10**6')
    project.write("barca.toml", '[cache]\nmax_size = "4.9MB"')
    assert "cache" not in project.json("get", "b,c")
    before = project.status()["b"]["cache"]["run_hash"]
    assert project.executed("a") == 0

    done = project.cli("get", "d", "--json")
    assert stored(project) == ["a", "d"]
    cache = json.loads(done.stdout)["cache"]
    assert (cache["limit_bytes"], cache["evicted_files"]) == (4_900_000, 2)
    assert 3e6 < cache["size_bytes"] <= 0.8 * 4.9e6 and 2e6 < cache["evicted_bytes"] < 2.1e6
    assert "over its 4.9 MB limit; evicted 2 files (2.0" in done.stderr
    assert "MB): 2 least recently read results\n" in done.stderr

    state = project.status()["b"]["cache"]
    assert (state["state"], state["reason"]) == ("stale", "evicted")
    predicted = project.json("get", "b", "--dry-run")["steps"][0]
    assert (predicted["action"], predicted["reason"]) == ("run", "evicted")
    done = project.cli("get", "b", "--json")
    step = json.loads(done.stdout)["steps"][0]
    assert (step["status"], step["reason"], step["run_hash"]) == ("ran", "evicted", before)
    assert "pipeline.py:b: its cached result was evicted" in done.stderr

    next(project.root.glob(".barca/artifacts/*--b/*")).unlink()
    assert project.status()["b"]["cache"]["reason"] == "artifact_missing"


def test_what_a_command_produced_read_or_returned_stays_whatever_the_limit(project):
    project.pipeline(BLOBS)
    project.executed("a,b")
    done = project.cli("get", "c", "-o", "path", BARCA_CACHE_MAX_SIZE="1KB")
    assert stored(project) == ["a", "c"]
    assert (project.root / done.stdout.strip()).exists()
    assert "is larger than max_size 1 KB" in done.stderr

    # A walk would find this leftover and `a`, which a cached `get c` does not read.
    project.write(".barca/staging/99999999/part", "x")
    assert project.json("get", "c", BARCA_CACHE_MAX_SIZE="1KB")["cache"]["evicted_files"] == 0
    assert project.json("get", "c", BARCA_CACHE_MAX_SIZE="2KB")["cache"]["evicted_files"] == 2
    assert stored(project) == ["c"]
    assert "cache" not in project.json("get", "c", BARCA_CACHE_MAX_SIZE="off")


def test_a_copy_that_the_store_holds_costs_a_download_which_counts_towards_the_limit(project):
    project.pipeline(BLOBS)
    project.env |= {"BARCA_REMOTE_URI": str(project.outside / "store"), "BARCA_CACHE_MAX_SIZE": "1.9MB"}
    project.executed("a")
    assert "1 local copy held by the store" in project.cli("get", "b").stderr
    assert stored(project) == ["b"]
    assert project.status()["a"]["cache"]["reason"] == "store_only"
    assert project.json("get", "a", "--dry-run")["steps"][0]["action"] == "cached"
    result = project.json("get", "a")
    assert (result["steps_executed"], result["cache"]["evicted_files"]) == (0, 1)
    assert stored(project) == ["a"]


def test_a_run_in_flight_keeps_its_input_even_once_that_is_superseded(project):
    project.pipeline("""
        import duckdb, pyarrow
        @asset(deterministic=False)
        def raw(): return pyarrow.table({"n": [7], "at": [time.time()]})
        @asset(deterministic=False)
        def other(): return time.time()
        @asset(inputs={"raw": raw})
        def slow(raw: duckdb.DuckDBPyRelation):
            gate()
            return raw.fetchall()[0][0]
    """)
    project.executed("raw,other")
    running = project.start("get", "slow", "-o", "value")
    until((project.outside / "waiting").exists)
    project.executed("raw,other", "--refresh-all")
    report = project.json("gc", "--max-size", "1")
    assert [(each["tier"], each["node"]) for each in report["evicted"]] == [
        ("superseded", "pipeline.py:other")
    ]
    assert report["restricted"]
    assert project.json("get", "other", BARCA_CACHE_MAX_SIZE="1")["cache"]["evicted_files"] == 0

    (project.outside / "go").touch()
    assert running.wait() == 0
    assert "7" in project.lines("log0") and "computed again" not in str(project.lines("log0"))
    project.executed("other", BARCA_CACHE_MAX_SIZE="1")
    assert stored(project) == ["other"]


def test_evicted_keys_of_a_large_node_are_noticed(project):
    project.pipeline("""
        @asset(partitions={"k": partitions(range(1200))})
        def many(k): return f"{k:5000}"
    """)
    project.executed("many")
    project.executed("many", "--partition", "k=0,1199")
    size = project.json("gc", "--dry-run")["size_bytes"]
    evicted = project.json("gc", "--max-size", str(size))["evicted_files"]
    assert 0 < evicted < 1198
    assert len(list(project.root.glob(".barca/artifacts/*"))) == 1200 - evicted
    assert project.status()["many"]["partitions"]["missing"] == evicted
    assert project.executed("many") == evicted


def test_gc_says_what_it_does_and_what_holds_the_rest(project):
    project.pipeline(BLOBS)
    project.executed("a")
    project.edit('"a" *', '"z" *')
    project.executed("a")
    project.edit('"z" *', '"a" *')
    reverted = project.json("get", "a")["final_output"]["_barca_artifact"]["path"]
    assert project.cli("gc", "--pretty").stdout.startswith("Nothing to evict: 2.")
    text = project.cli("gc", "--max-size", "1KB", "--dry-run", "--pretty").stdout
    assert text.startswith("Would evict 2 files") and "ledgers and history (never evicted)" in text
    assert project.json("gc", "--max-size", "off")["evicted_files"] == 1
    assert (project.root / reverted).exists()
    project.executed("c")
    project.json("gc", "--max-size", "1")
    assert [step["reason"] for step in project.json("get", "c", "--dry-run")["steps"]] == ["evicted"] * 2
    assert project.status()["c"]["cache"]["reason"] == "evicted"
    assert [step["reason"] for step in project.json("get", "c")["steps"]] == ["evicted"] * 2
    assert "--max-size" in project.error("gc", "--max-size", "lots")["error"]
    assert project.error("gc", BARCA_REQUIRE_ENV="1")["code"] == 2
