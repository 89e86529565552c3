"""How well a run keeps a cluster busy, and how many steps a second its driver can handle.

The cluster is the tests' own, on loopback: a head with no CPUs and two nodes. The nodes run this
Python, so its Barca is the one measured. Their workers share this machine's cores with the driver,
so the ceiling is worked out from the driver's CPU time per step.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness.contenders import Barca
from harness.projects import pipeline
from harness.scratch import Failure, cpu_seconds, own_engine
from harness.tables import figure, print_head, print_row
from support.ray_cluster import running_cluster

from barca.system.process_tree import children

KEYS_PER_SLOT, MOST_SLOTS = 60, 32
PIPELINE = """
@asset(partitions={{"k": partitions(list(range({keys})))}})
def work(k):
    started = time.time()
    {body}
    return [os.getpid(), started, time.time()]
"""


def _run(engine, cluster, name, keys, body="pass", **env):
    """Each step's worker, start and end, and samples of the time and the driver's CPU seconds."""
    root = pipeline(cluster.hidden / name, PIPELINE.format(keys=keys, body=body)).root
    pid, samples = engine.describe()["pid"], []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(engine.barca.ask, root, "get", "work", env=cluster.env | env)
        while not running.done():
            samples.append((time.time(), cpu_seconds(children(pid))))
            time.sleep(0.05)
    running.result()
    return [json.loads(path.read_text()) for path in root.glob(".barca/artifacts/*/*.json")], samples


def _once_workers_are_up(steps, count):
    """From the first step of the last worker to the end of the last step."""
    firsts = {pid: started for pid, started, _ in sorted(steps, key=lambda step: -step[1])}
    return sorted(firsts.values())[:count][-1], max(ended for _, _, ended in steps)


def _use(slots, steps, samples):
    start, end = _once_workers_are_up(steps, slots)
    busy = sum(max(0, ended - max(started, start)) for _, started, ended in steps)
    return f"{busy / (slots * (end - start)):.1%}", figure(end - start), figure(start - samples[0][0])


def _ceiling(steps, samples):
    start, end = _once_workers_are_up(steps, 1)
    during = [each for each in samples if start <= each[0] <= end]
    if not during or during[0][1] == during[-1][1]:
        raise Failure("The run was too short to sample: give it more keys.")
    (first, cpu_then), (last, cpu_now) = during[0], during[-1]
    count, cpu = sum(first < ended <= last for _, _, ended in steps), cpu_now - cpu_then
    return figure(count / (last - first)), figure(cpu / count * 1e3), figure(count / cpu)


def cluster(bench):
    keys = bench.sizes(2000)[0]
    slots = max(2, min(MOST_SLOTS, keys // KEYS_PER_SLOT))
    with (
        running_cluster(loopback=True) as nodes,
        own_engine(Barca(sys.prefix, bench.options.limit), 0) as engine,
    ):
        for cpus in (slots // 2, slots - slots // 2):
            nodes.add_node(cpus)
        first = pipeline(nodes.hidden / "first", "@asset()\ndef start(): return 1")
        engine.barca.ask(first.root, "get", env=nodes.env)
        run = partial(_run, engine, nodes)
        columns = "Keys", "Slots", "In use", "Over, s", "After starting workers for, s"
        print_head("A cluster's slots", "Each key sleeps for 0.5 s.", *columns)
        print_row(f"{keys:,}", slots, *_use(slots, *run("sleeping", keys, "time.sleep(0.5)")))
        columns = "Steps", "Steps/s here", "The driver's CPU a step, ms", "Steps/s of one core"
        print_head("A cluster's driver", "The steps do nothing.", *columns)
        single = run("single", 2 * keys, BARCA_POOL_SIZE="4", BARCA_COMM_COST_SECONDS="0")
        print_row("A Ray task each", *_ceiling(*single))
        print_row("Fused", *_ceiling(*run("fused", 20 * keys, BARCA_POOL_SIZE="4")))
