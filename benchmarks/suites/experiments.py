"""Storing a folder beside digesting its files, and `barca diff` beside DuckDB's own query."""

import hashlib
import json
import os
import time
from statistics import median

from harness.projects import pipeline
from harness.scratch import expect, folder
from harness.tables import figure, print_head, print_row

FOLDER = """
import barca, time
@asset()
def model():
    out = barca.output_dir()
    for name in os.listdir({source!r}):
        with open(os.path.join({source!r}, name), "rb") as file:
            (out / name).write_bytes(file.read())
    print("returned at", time.time())
    return out
"""
TABLE = """
import duckdb
@asset()
def orders():
    edit = int(open("edit.txt").read())
    return duckdb.sql(f'''
        select range + 1000 * {{edit}} as id, hash(id) % 1000 as shop, 'item ' || hash(id, 1) % 5000 as item,
            hash(id, 2) % 100000 / 100 + {{edit}} * (id % 100 = 0)::int as price
        from range({rows})''')
"""
OWN_QUERY = """
import duckdb, json, sys
print(json.dumps(duckdb.execute('''
    select count(*) filter (b.id is null), count(*) filter (a.id is null),
        count(*) filter (a.id = b.id and (a.shop <> b.shop or a.item <> b.item or a.price <> b.price))
    from read_parquet(?) b full join read_parquet(?) a on a.id = b.id''', sys.argv[1:]).fetchone()))
"""


def _digest_seconds(source):
    started = time.perf_counter()
    for name in os.listdir(source):
        with open(os.path.join(source, name), "rb") as file:
            hashlib.file_digest(file, "sha256")
    return time.perf_counter() - started


def _store_seconds(bench, project, files):
    """The time from the step's return until the command has ended."""
    ask = bench.barca.ask
    report = bench.after_pause(bench.barca, ask, project.root, "get", "model")[1]
    ended = time.time()
    expect(ask(project.root, "status")[1]["nodes"][0]["shape"]["files"], files)
    return ended - float(ask(project.root, "logs", report["run_id"])[1][0]["line"].split()[-1])


def _row(label, rounds):
    theirs, ours = map(median, zip(*rounds, strict=True))
    print_row(label, figure(ours), figure(theirs), figure(ours / theirs))


def _folder(bench, files, size):
    with folder() as base:
        (source := base / "source").mkdir()
        for number in range(files):
            (source / f"{number}.bin").write_bytes(os.urandom(min(size, 1 << 20)) * max(size >> 20, 1))
        projects = (
            pipeline(base / str(n), FOLDER.format(source=str(source))) for n in range(bench.options.repeats)
        )
        rounds = [(_digest_seconds(source), _store_seconds(bench, project, files)) for project in projects]
    _row(f"Store {files:,} files of {size:,} bytes; digest them", rounds)


def _diff(bench, rows):
    with folder() as base:
        project, paths, rounds = pipeline(base / "project", TABLE.format(rows=rows)), [], []
        for edit in "01":
            (project.root / "edit.txt").write_text(edit)
            output = bench.barca.ask(project.root, "get", "orders")[1]["final_output"]
            paths.append(project.root / output["_barca_artifact"]["path"])
        bench.engine.note_run()
        for _ in range(bench.options.repeats):
            ours, report = bench.after_pause(
                bench.barca, bench.barca.ask, project.root, "diff", "orders", "--key", "id"
            )
            bench.engine.settle()
            theirs, found = bench.barca.call(project.root, "python", "-c", OWN_QUERY, *paths)
            rounds.append((theirs, ours))
            expect(list(report["rows"].values()), json.loads(found))
    _row(f"`barca diff` of {rows:,} rows; DuckDB's query", rounds)


def experiments(bench):
    caption = f"Seconds, as medians of {bench.options.repeats}. Storing is timed from the step's return."
    print_head("Files and diffs", caption, "Case", "Barca", "Floor", "Barca / floor")
    bench.warm_up()
    _folder(bench, 8, bench.scaled(250_000_000))
    _folder(bench, bench.scaled(10_000), 20_000)
    _diff(bench, bench.scaled(10_000_000))
