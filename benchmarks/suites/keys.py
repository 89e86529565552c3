"""Barca's time and memory on `keyed` as its keys grow. Each key takes four inodes and 16 kB of disk."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from harness.projects import Project
from harness.scratch import folder
from harness.tables import figure, print_head, print_row
from harness.workloads import keyed


def _peak_memory(engine_pid):
    """The highest resident memory so far of any live child of the engine, in bytes."""
    peaks = [0]
    for pid in Path(f"/proc/{engine_pid}/task/{engine_pid}/children").read_text().split():
        with suppress(OSError, IndexError):
            peaks.append(int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024)
    return max(peaks)


def _watched(bench, action, project):
    """The command's seconds, and the most memory that any of its processes was seen to have used."""
    pid, peak = bench.engine.describe()["pid"], 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(bench.after_pause, bench.barca, action, project)
        while not running.done():
            peak = max(peak, _peak_memory(pid))
            time.sleep(0.02)
    return running.result(), peak


def keys(bench):
    caption = "Seconds, of one run each. `keyed` has two steps per key."
    print_head("Growth with the keys", caption, "Keys", "first", "edit", "status", "Largest process, MB")
    bench.warm_up()
    # Nothing is deleted until the end, since freeing inodes slows the creation of new ones.
    with folder() as base:
        for size in bench.sizes(20_000, 200_000, 1_000_000):
            project = Project(base / str(size), keyed(size), "barca")
            first = _watched(bench, bench.barca.get, project)
            project.edit()
            later = [_watched(bench, action, project) for action in (bench.barca.get, bench.barca.status)]
            times, peaks = zip(first, *later, strict=True)
            print_row(f"{size:,}", *map(figure, times), figure(max(peaks) / 1e6))
