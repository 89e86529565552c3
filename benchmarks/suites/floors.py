"""Barca beside the floors that Python and Ray set, and what an idle engine costs."""

import json
import statistics
import time

from harness.projects import Project, pipeline
from harness.scratch import DRIVERS, cpu_seconds, expect, folder
from harness.tables import figure, print_head, print_row
from harness.workloads import hello, pandas_edit
from suites.pipelines import mean_of_burst

IDLE_SECONDS = 10
_FLOOR_OF = {
    "First run, no engine up": "Ray's start and one task",
    "First run of `pandas_edit`, no engine up": "Ray's start and one task",
    "Each run of a burst": "A new Ray worker",
    "Cached `get`": "`python -c pass`",
    "Cached `get` straight after an edit": "`python -c pass`",
    "Cached `get` straight after a burst": "`python -c pass`",
    "Cached `get` straight after another project's very large module": "`python -c pass`",
    "Cached `get`, no engine up": "`python -c pass`",
    "Cached `barca.get()`, no engine up: a script's first": "Cached `get`, no engine up",
    "Cached `barca.get()`, no engine up: its second": "Cached `get`, no engine up",
}
_LARGE_MODULE_FUNCTIONS = 20_000
_TWO_CALLS = """
import time, barca
for _ in range(2):
    start = time.perf_counter()
    value = barca.get("total", quiet=True)
    print(time.perf_counter() - start, value)
"""


def _large_module(root, functions):
    helpers = "".join(f"def f{n}(x): return [x + {n} for _ in range(2)][0]\n" for n in range(functions))
    return pipeline(root, f"{helpers}@asset()\ndef total(): return f1(1)")


def _round(bench, project):
    barca, times = bench.barca, {}
    bench.engine.stop()
    with folder(short=True) as cluster:
        start = time.monotonic()
        first_task, times["A new Ray worker"] = json.loads(
            barca.call(cluster, "python", DRIVERS / "start_ray.py", cluster)[1]
        )
    times["Ray's start and one task"] = first_task - start
    times["`python -c pass`"] = barca.call(project.root, "python", "-c", "pass")[0]
    times["First run, no engine up"] = bench.after_pause(barca, barca.get, project)
    times["Each run of a burst"] = bench.after_pause(barca, mean_of_burst, barca, project)
    times["Cached `get` straight after a burst"] = barca.get(project)
    times["Cached `get`"] = bench.after_pause(barca, barca.get, project)
    project.edit()
    bench.after_pause(barca, barca.get, project)
    times["Cached `get` straight after an edit"] = barca.get(project)
    large = _large_module(project.root.with_suffix(".large"), bench.scaled(_LARGE_MODULE_FUNCTIONS))
    expect(barca.ask(large.root, "get", "total", "-o", "value")[1]["final_output"], 2)
    times["Cached `get` straight after another project's very large module"] = barca.get(project)
    bench.engine.stop()
    times["Cached `get`, no engine up"] = barca.get(project)
    calls = barca.call(project.root, "python", "-c", _TWO_CALLS)[1].splitlines()
    for which, (seconds, value) in zip(
        ("a script's first", "its second"), map(str.split, calls), strict=True
    ):
        expect(int(value), project.expected)
        times[f"Cached `barca.get()`, no engine up: {which}"] = float(seconds)
    barca.get(project)  # so that the engine which the script started is up, and can be stopped
    bench.engine.stop()
    frames = Project(project.root.with_suffix(".pandas"), pandas_edit(), "barca")
    times["First run of `pandas_edit`, no engine up"] = barca.get(frames)
    return times


def floors(bench):
    repeats = bench.options.repeats
    caption = f"Medians of {repeats} on `hello`. Ray's floors are taken with its own worker command."
    print_head("Floors", caption, "Barca", "Seconds", "Floor", "Seconds", "Ratio")
    with folder() as base:
        rounds = [_round(bench, Project(base / str(n), hello(), "barca")) for n in range(repeats)]
    for case, floor in _FLOOR_OF.items():
        ours, least = (statistics.median(each[name] for each in rounds) for name in (case, floor))
        print_row(case, figure(ours), floor, figure(least), figure(ours / least))
    print_head("An idle engine", f"Over {IDLE_SECONDS} s.", "After", "MB (PSS)", "Share of a core")
    for workload in (hello, pandas_edit):
        with folder() as base:
            bench.barca.get(Project(base / "idle", workload(), "barca"))
        time.sleep(5)
        engine = bench.engine.describe()
        before = cpu_seconds(engine["processes"])
        time.sleep(IDLE_SECONDS)
        busy = (cpu_seconds(engine["processes"]) - before) / IDLE_SECONDS
        print_row(f"`{workload.__name__}`", figure(engine["memory_bytes"] / 1e6), f"{busy:.1%}")
