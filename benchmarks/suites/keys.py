"""Barca's time, memory and disk space on `keyed` as its keys grow."""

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


def _on_disk(folder):
    """The bytes that a folder takes, as `du` counts them, and its number of inodes."""
    sizes = [path.lstat().st_blocks * 512 for path in (folder, *folder.rglob("*"))]
    return sum(sizes), len(sizes)


def keys(bench):
    caption = (
        "Seconds, of one run each. `keyed` has two steps per key. Memory includes the mapped pages of the "
        "ledger.\nDisk space and inodes are those after the first run."
    )
    sizes = "Largest process, MB", "Results, MB", "All of `.barca/`, MB", "Inodes"
    print_head("Growth with the keys", caption, "Keys", "first", "edit", "status", *sizes)
    bench.warm_up()
    # Nothing is deleted until the end, since freeing inodes slows the creation of new ones.
    with folder() as base:
        for size in bench.sizes(20_000, 200_000, 1_000_000):
            project = Project(base / str(size), keyed(size), "barca")
            first = _watched(bench, bench.barca.get, project)
            results, _ = _on_disk(project.root / ".barca/artifacts")
            whole, inodes = _on_disk(project.root / ".barca")
            project.edit()
            later = [_watched(bench, action, project) for action in (bench.barca.get, bench.barca.status)]
            times, peaks = zip(first, *later, strict=True)
            megabytes = (figure(each / 1e6) for each in (max(peaks), results, whole))
            print_row(f"{size:,}", *map(figure, times), *megabytes, f"{inodes:,}")
