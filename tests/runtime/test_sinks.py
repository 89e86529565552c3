"""A sink holds the current result, whatever happened to its file, its declaration or its asset."""

import json
import os
import pickle
import shutil
import socket
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import s3fs
from support.object_store import endpoint


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def read(path):
    return json.loads(path.read_text())


def test_a_sink_is_written_again_from_the_cache(project):
    project.pipeline("""
        @asset()
        @sink("out/v.json")
        def v():
            trace("ran")
            return 100
    """)
    sunk = project.root / "out/v.json"
    project.json("get", "--dry-run")
    project.status()
    assert not sunk.parent.exists()
    assert (project.executed(), read(sunk)) == (1, 100)
    project.edit("100", "999")
    assert (project.executed(), read(sunk)) == (1, 999)
    project.edit("999", "100")
    assert (project.executed(), read(sunk)) == (0, 100)

    untouched = sunk.stat()
    assert (project.executed(), sunk.stat()) == (0, untouched)
    sunk.write_text("555")
    os.utime(sunk, ns=(untouched.st_atime_ns, untouched.st_mtime_ns))
    assert (project.executed(), read(sunk)) == (0, 100)
    shutil.rmtree(sunk.parent)
    project.json("get", "--dry-run")
    assert project.states() == {"v": "cached"} and not sunk.exists()
    assert (project.executed(), read(sunk)) == (0, 100)

    project.edit("@asset()", '@sink(f"{OUT}/a.json")\n@asset()\n@sink(Path(__file__).parent / "b.pkl")')
    assert (project.executed(), read(project.outside / "a.json")) == (0, 100)
    assert pickle.loads((project.root / "b.pkl").read_bytes()) == 100
    project.edit('a.json"', 'a.json", serializer="pickle"')
    assert (project.executed(), pickle.loads((project.outside / "a.json").read_bytes())) == (0, 100)
    assert len(project.lines("ran")) == 2


def test_writing_a_sink_needs_no_engine(lone_project):
    project = lone_project
    project.pipeline('@asset()\n@sink("v.json")\ndef v(): return 1')
    project.executed()
    project.cli("engine", "stop")
    (project.root / "v.json").unlink()
    done = project.cli("get", PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 0 and read(project.root / "v.json") == 1
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "barca.store.sinks.updater" in imported and imported.isdisjoint(
        {"ray", "pyarrow", "fsspec", "pipeline"}
    )


def test_steps_below_can_rely_on_the_file(project):
    """first -> keyed (sink) -> copied (reads its key's file) -> publish (reads all the files)"""
    project.pipeline("""
        import json
        @asset()
        def first(): return 1

        @asset(inputs={"n": first}, partitions={"k": partitions(["a", "b"])})
        @sink("out/v.json")
        def keyed(k, n): return k * n

        @asset(inputs={"_after": keyed}, partitions={"k": partitions_from(keyed)})
        def copied(k, _after): return json.loads(Path(f"out/v_k_{k}.json").read_text())

        @task(inputs={"parts": collect(copied)})
        def publish(parts): return [parts, sorted(p.read_text() for p in Path("out").iterdir())]
    """)

    def published():
        result = project.json("run", "publish")
        return result["steps_executed"], result["final_output"]

    assert published() == (6, [["a", "b"], ['"a"', '"b"']])
    project.edit("return 1", "return 2")
    assert published() == (6, [["aa", "bb"], ['"aa"', '"bb"']])
    project.edit("return 2", "return 1")
    assert published() == (1, [["a", "b"], ['"a"', '"b"']])

    shutil.rmtree(project.root / "out")
    shutil.rmtree(project.root / ".barca/artifacts/pipeline.py--keyed_k_a")
    assert published() == (2, [["a", "b"], ['"a"', '"b"']])


def test_a_failed_sink_fails_the_command_and_is_tried_again_alone(project):
    project.pipeline("""
        @asset(partitions={"k": partitions(["a", "b"])})
        @sink("out/v.json")
        @sink("other/v.json")
        def v(k):
            trace("ran", k)
            return k

        @asset(inputs={"v": v}, partitions={"k": partitions_from(v)})
        def below(k, v):
            trace("below", k)
            return v
    """)
    (project.root / "out/v_k_a.json").mkdir(parents=True)
    for _ in range(2):
        error = project.error("get")
        assert (error["code"], error["node"]) == (1, "pipeline.py:v[k=a]")
        assert "SinkError: sink out/v.json: " in error["error"] and "is a folder" in error["error"]
    assert files(project.root / "other") == ["v_k_a.json", "v_k_b.json"]
    assert project.lines("below") == ["b"]
    (project.root / "out/v_k_a.json").rmdir()
    assert (project.executed(), read(project.root / "out/v_k_a.json")) == (1, "a")
    assert sorted(project.lines("ran")) == ["a", "b"]


def test_only_changed_keys_are_written_and_only_our_files_go(project):
    project.pipeline("""
        import json
        @sensor()
        def feed(): return json.loads((OUT / "feed").read_text())

        @asset(partitions={"k": partitions_from(feed)})
        @sink("out/v.json")
        @sink("set/")
        def v(k, feed): return [k, feed]
    """)
    out, dataset = project.root / "out", project.root / "set"

    def tick(**versions):
        (project.outside / "feed").write_text(json.dumps(versions))
        return project.executed("v", "--prune") - 1

    assert tick(A=1, b=1, c=1, d=1, e=1) == 5
    untouched = (out / "v_k_b.json").stat()
    (out / "v_k_mine.json").write_text("mine")
    (out / "v_k_d.json").write_text("mine now")
    (dataset / "k=c/notes.txt").write_text("mine")
    assert tick(A=1, a=2, b=1) == 1
    assert files(out) == ["v_k_%41.json", "v_k_a.json", "v_k_b.json", "v_k_d.json", "v_k_mine.json"]
    assert (read(out / "v_k_%41.json"), (out / "v_k_b.json").stat()) == (["A", 1], untouched)
    assert sorted(os.listdir(dataset)) == ["_barca_sink.json", "k=%41", "k=a", "k=b", "k=c"]
    assert files(dataset / "k=c") == ["notes.txt"]

    shutil.rmtree(project.root / ".barca")
    assert tick(b=1) == 1
    assert files(dataset) == ["_barca_sink.json", "k=b/part-0.jsonl", "k=c/notes.txt"]


def test_a_dataset_reads_back_as_one_table(project):
    project.pipeline("""
        import polars as pl
        DAYS = ["mon", "x/y", "mon", None, "mon", "NULL"]
        @asset(partitions={"shop": partitions(["007", "a b"])})
        @sink("set/", partition_by=["day"], rows_per_file=2)
        def sales(shop): return pl.DataFrame({"shop": shop, "day": DAYS, "n": range(len(DAYS))})
    """)
    dataset = project.root / "set"

    def rows():
        scan = f"read_parquet('{dataset}/**/*.parquet', hive_partitioning=true, hive_types_autocast=false)"
        day = "nullif(day, '__HIVE_DEFAULT_PARTITION__')"  # which DuckDB 1.2 leaves as text
        return duckdb.connect().execute(f"select shop, {day}, n from {scan} order by shop, n").fetchall()

    dataset.mkdir()
    (dataset / "part-0.parquet").write_text("mine")
    assert "holds files that Barca did not write" in project.error("get")["error"]
    (dataset / "part-0.parquet").unlink()
    assert project.executed() == 0
    days = ["mon", "x/y", "mon", None, "mon", "NULL"]
    assert rows() == [(shop, day, n) for shop in ("007", "a b") for n, day in enumerate(days)]
    assert files(dataset / "shop=007/day=mon") == ["part-0.parquet", "part-1.parquet"]

    project.edit(repr(days).replace("'", '"'), '["tue", "mon"]')
    project.executed()
    assert files(dataset / "shop=a%20b") == ["day=mon/part-0.parquet", "day=tue/part-0.parquet"]
    project.edit('partition_by=["day"], rows_per_file=2', 'serializer="csv"')
    assert project.executed() == 0
    assert sorted(os.listdir(dataset / "shop=007")) == ["part-0.csv"]
    assert (dataset / "shop=007/part-0.csv").read_text() == "day,n\ntue,0\nmon,1\n"
    assert not os.listdir(project.root / ".barca/staging")


def test_each_format_from_each_kind_of_result(project):
    project.pipeline("""
        import dataclasses, datetime, decimal
        import pandas as pd

        @asset()
        @sink("t.parquet")
        @sink("t.csv")
        @sink("t.json")
        @sink("t.pkl")
        @sink("t/", serializer="json")
        def t(): return pd.DataFrame({"n": [1, 2**60 + 1, 3]}).iloc[[1, 0, 2]]

        @dataclasses.dataclass
        class Point: x: int

        @asset()
        @sink("own.json")
        def own(): return [Point(1), datetime.date(2026, 1, 2), decimal.Decimal("1.10")]

        @asset()
        @sink("wrong.parquet")
        def wrong(): return {"a": 1}
    """)
    root, numbers = project.root, [2**60 + 1, 1, 3]
    (root / "t.json").symlink_to(project.outside / "linked.json")
    assert "a parquet file needs a table, and the result is a dict" in project.error("get")["error"]
    assert not (root / "wrong.parquet").exists()
    assert pq.read_table(root / "t.parquet").to_pydict() == {"n": numbers}
    assert (root / "t.csv").read_text().split() == ["n", *map(str, numbers)]
    assert read(project.outside / "linked.json") == [{"n": n} for n in numbers]
    assert pd.read_pickle(root / "t.pkl").equals(pd.DataFrame({"n": numbers}, index=[1, 0, 2]))
    assert Path(root, "t/part-0.jsonl").read_text().split() == [f'{{"n":{n}}}' for n in numbers]
    assert (root / "own.json").read_text() == '[{"x":1},"2026-01-02",1.10]'


def test_sinks_in_a_bucket(project, s3, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    url = s3.pop("BARCA_REMOTE_URI") + "/exports"
    project.env |= s3
    bucket = s3fs.S3FileSystem(
        key=s3["AWS_ACCESS_KEY_ID"],
        secret=s3["AWS_SECRET_ACCESS_KEY"],
        endpoint_url=s3["AWS_ENDPOINT_URL"],
        use_listings_cache=False,
    )
    project.pipeline(f"""
        @asset(partitions={{"k": partitions([f"k {{n}}" for n in range(10)])}})
        @sink("{url}/v.json")
        @sink("{url}/set/")
        def v(k): return k
    """)
    assert project.executed() == 10
    assert len(bucket.find(url)) == 21
    bucket.pipe_file(f"{url}/v_k_k%200.json", b'"bad"')
    bucket.pipe_file(f"{url}/set/k=k%209/mine.txt", b"mine")
    bucket.rm_file(f"{url}/set/k=k%201/part-0.jsonl")
    project.edit("range(10)", "range(2)")
    assert project.executed() == 0
    held = {name.partition("/exports/")[2]: bucket.cat_file(name) for name in bucket.find(url)}
    assert held.pop("set/_barca_sink.json") and held == {
        "set/k=k%200/part-0.jsonl": b'"k 0"\n',
        "set/k=k%201/part-0.jsonl": b'"k 1"\n',
        "set/k=k%209/mine.txt": b"mine",
        "v_k_k%200.json": b'"k 0"',
        "v_k_k%201.json": b'"k 1"',
    }
    project.edit(f"{url}/v.json", "s3://no-such-bucket/v.json")
    assert "the bucket `no-such-bucket` does not exist" in project.error("get")["error"]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        error = project.error("get", **endpoint(silent.getsockname()[1]), BARCA_TRANSFER_TIMEOUT="1")
    assert error["code"] == 1 and "transfer_timeout" in error["error"]
