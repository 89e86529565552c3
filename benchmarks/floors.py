#!/usr/bin/env python3
"""Time Barca beside the floors that Python and Ray set, and measure an idle engine.

    floors.py --barca .venv/bin/barca

Ray's floors are taken with its own worker command, in the Python next to that executable.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import engine_processes as engine
from compare import ENV, call
from workloads import WORKLOADS

BARE_RAY = """
import os, sys, time
from barca.runtime import cluster
cluster.import_ray(sys.argv[1])
import ray
cluster.start(sys.argv[1], None)
in_a_new_worker = ray.remote(max_calls=1)(lambda: None)
ray.get(in_a_new_worker.remote())
print(flush=True)
time.sleep(2)
start = time.perf_counter()
ray.get(in_a_new_worker.remote())
print(time.perf_counter() - start)
"""


def bare_ray(python):
    """Seconds from process start to the end of a first task, and for a task in a new worker."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        start = time.perf_counter()
        with subprocess.Popen(
            [python, "-P", "-c", BARE_RAY, folder], env=ENV, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            process.stdout.readline()
            return time.perf_counter() - start, float(process.stdout.readline())


def one_round(barca, python, root, load, edits):
    def get(edit):
        if edit:
            load.change(next(edits))
        return call(barca, root, "get", load.target, "--json")[0]

    ray_start, new_worker = bare_ray(python)
    times = {"Ray's start and one task": ray_start, "a new Ray worker": new_worker}
    times["first run, no engine up"] = get(edit=True)
    time.sleep(1)
    times["python -c pass"] = call(python, root, "-c", "pass")[0]
    get(edit=True)
    times["cached get straight after an edit"] = get(edit=False)
    times["each of 20 runs back to back"] = statistics.mean(get(edit=True) for _ in range(20))
    engine.stop(barca)
    times["cached get, no engine up"] = get(edit=False)
    return times


def idle(barca, root, name, seconds=20):
    load = WORKLOADS[name](root)
    call(barca, root, "get", load.target)
    time.sleep(5)
    described = engine.describe(barca)
    before = engine.cpu_seconds(described["processes"])
    time.sleep(seconds)
    busy = (engine.cpu_seconds(described["processes"]) - before) / seconds
    print(f"idle engine after {name:12} {described['memory_bytes'] / 1e6:5.0f} MB PSS, {busy:.1%} of a core")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--barca", required=True, type=os.path.abspath)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    python = str(Path(args.barca).with_name("python"))
    with tempfile.TemporaryDirectory() as tmp, engine.own_engine(args.barca):
        root, edits = Path(tmp, "edited"), iter(range(1, 10**6))
        load = WORKLOADS["hello"](root)
        rounds = [one_round(args.barca, python, root, load, edits) for _ in range(args.repeats)]
        for name in rounds[0]:
            print(f"{name:36} {statistics.median(each[name] for each in rounds):7.3f} s", flush=True)
        for name in ("hello", "pandas_edit"):
            idle(args.barca, Path(tmp, name), name)


if __name__ == "__main__":
    main()
