"""How well a run keeps a cluster busy, and how many steps a second its driver can handle.

    python benchmarks/cluster.py [--keys 2000] [--slots 32]

The cluster is the tests' own, on loopback: a head with no CPUs and two nodes. Its workers share this
machine's cores with the driver, so the ceiling is worked out from the driver's CPU time per step.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness import Project
from ray_cluster import running_cluster

from barca.runtime import family

PIPELINE = """
    @asset(partitions={{"k": partitions(list(range({keys})))}})
    def work(k):
        started = time.time()
        {body}
        return [os.getpid(), started, time.time()]
"""


def run(project, keys, body, **env):
    """Each step's worker, start and end, and samples of the time and the driver's CPU seconds."""
    project.pipeline(PIPELINE.format(keys=keys, body=body))
    process, samples = project.start("get", "work", **env), []
    (engine,) = project.json("engine", "status")["engines"]
    while process.poll() is None:
        samples.append((time.time(), sum(map(cpu_seconds, family.children(engine["pid"])))))
        time.sleep(0.05)
    assert process.returncode == 0, project.lines(f"log{len(project.started) - 1}")[-3:]
    files = (project.root / ".barca" / "artifacts").glob("*/*.json")
    return [json.loads(path.read_text()) for path in files], samples


def cpu_seconds(pid):
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return 0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def once_workers_are_up(steps, count):
    """From the first step of the last worker to the end of the last step."""
    firsts = {pid: started for pid, started, _ in sorted(steps, key=lambda step: -step[1])}
    return sorted(firsts.values())[:count][-1], max(ended for _, _, ended in steps)


def slots_used(project, keys, slots):
    steps, samples = run(project, keys, "time.sleep(0.5)")
    start, end = once_workers_are_up(steps, slots)
    busy = sum(max(0, ended - max(started, start)) for _, started, ended in steps)
    print(
        f"{keys:,} keys of 0.5 s on {slots} slots: {busy / (slots * (end - start)):.1%} used over "
        f"{end - start:.1f} s, after {start - samples[0][0]:.1f} s of starting workers"
    )


def ceiling(project, name, keys, **env):
    steps, samples = run(project, keys, "pass", BARCA_POOL_SIZE="4", **env)
    start, end = once_workers_are_up(steps, 1)
    (first, cpu_then), *_, (last, cpu_now) = [each for each in samples if start <= each[0] <= end]
    count = sum(first < ended <= last for _, _, ended in steps)
    print(
        f"{name}: {count / (last - first):,.0f} steps/s here. The driver takes "
        f"{(cpu_now - cpu_then) / count * 1e3:.2f} ms of CPU a step, "
        f"so one core handles {count / (cpu_now - cpu_then):,.0f} steps/s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=2000)
    parser.add_argument("--slots", type=int, default=32)
    given = parser.parse_args()
    with running_cluster() as cluster, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for cpus in (given.slots // 2, given.slots - given.slots // 2):
            cluster.add_node(cpus)

        def project(name):
            made = Project(Path(folder, name), f"{folder}/e", root=cluster.hidden / name)
            made.env |= cluster.env
            del made.env["BARCA_POOL_SIZE"]
            return made

        first = project("first")
        try:
            first.pipeline("@asset()\ndef start(): return 1")
            first.json("get")  # starts the engine
            slots_used(project("sleeping"), given.keys, given.slots)
            ceiling(project("single"), "a Ray task per step", 2 * given.keys, BARCA_COMM_COST_SECONDS="0")
            ceiling(project("fused"), "cheap steps, fused", 20 * given.keys)
        finally:
            first.cli("engine", "stop")


if __name__ == "__main__":
    main()
