"""What the kernel watch costs: the same function as an asset, and as a task, which is not watched."""

import shutil
from statistics import median

from harness.projects import pipeline
from harness.scratch import expect, folder
from harness.tables import figure, print_head, print_row

STEPS = """
import ctypes, subprocess
def native():
    libc = ctypes.CDLL(None)
    return sum(libc.close(libc.open(b"data/%d.txt" % n, 0)) == 0 for n in range({size}))
def child():
    return int(subprocess.check_output("cat data/*.txt | wc -c", shell=True))
def duck():
    import duckdb
    return duckdb.sql("select sum(length(content))::int from read_text('data/*.txt')").fetchall()[0][0]
def dbt():
    quiet = {{"DO_NOT_TRACK": "1", "DBT_SEND_ANONYMOUS_USAGE_STATS": "false"}}
    subprocess.run([{dbt!r}, "run"], env=os.environ | quiet, check=True, capture_output=True)
    return {size}
"""
CASES = {
    "native": "C opens {:,} files",
    "child": "`cat` reads {:,} files",
    "duck": "DuckDB reads {:,} files",
    "dbt": "`dbt run` of 20 models on DuckDB",
}


def _project(root, size, dbt):
    nodes = (
        f"@asset()\ndef watched_{name}(): return {name}()\n@task()\ndef plain_{name}(): return {name}()\n"
        for name in CASES
    )
    project = pipeline(root, STEPS.format(size=size, dbt=dbt) + "".join(nodes))
    files = {f"data/{n}.txt": "x" for n in range(size)}
    files |= {f"models/m{n}.sql": f"select {n} as n" for n in range(20)}
    files["dbt_project.yml"] = "name: shop\nprofile: shop\n"
    files["profiles.yml"] = "shop:\n  target: dev\n  outputs:\n    dev: {type: duckdb, path: wh.duckdb}\n"
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return project


def _seconds(bench, project, command, target, size):
    shutil.rmtree(project.root / ".barca", ignore_errors=True)
    seconds, report = bench.after_pause(
        bench.barca, bench.barca.ask, project.root, command, target, "-o", "value"
    )
    expect(report["final_output"], size)
    return seconds


def _measure(bench, project, name, size):
    ways = (("run", f"plain_{name}"), ("get", f"watched_{name}"))
    rounds = [
        [_seconds(bench, project, *way, size) for way in ways] for _ in range(1 + bench.options.repeats)
    ]
    plain, watched = map(median, zip(*rounds[1:], strict=True))  # the first tells the engine what to import
    print_row(CASES[name].format(size), *map(figure, (plain, watched, watched - plain)))


def watching(bench):
    dbt = shutil.which("dbt")
    caption = f"Seconds from an empty cache, with the engine up. Medians of {bench.options.repeats}."
    print_head("The kernel watch", caption, "Step", "Unwatched", "Watched", "Extra")
    for size in bench.sizes(10_000):
        with folder() as base:
            project = _project(base / "project", size, dbt)
            for name in CASES.keys() if dbt else [*CASES][:-1]:
                _measure(bench, project, name, size)
