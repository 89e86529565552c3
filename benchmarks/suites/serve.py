"""What `barca serve` promises under load: across kills, over many ticks, and while a large run is going."""

import os
import random
import statistics
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from harness.projects import pipeline
from harness.scratch import Failure, expect, folder
from harness.servers import Served
from harness.tables import figure, print_head, print_row

RUNS_PER_KILL = 50
NODES = 300
_EFFECT = """
@task(partitions={{"n": partitions(range({keys}))}})
def effect(n):
    with open({trace!r}, "a") as file:
        file.write(f"{{n}}\\n")
    time.sleep(0.02)
"""
_CLOCK = """
@sensor(freshness=Schedule("* * * * * *"))
def clock{n}(): return time.time()
@asset(inputs={{"now": clock{n}}})
def later{n}(now): return now + 1
@task(inputs={{"then": later{n}}})
def tell{n}(then): print(then)
"""
_KEYED = """
@asset(partitions={{"k": partitions(range({keys}))}})
def keyed(k): return k
@asset()
def n0(): return 0
"""


@contextmanager
def _serving(bench, source):
    with folder() as base, closing(Served(bench.barca, pipeline(base / "project", source).root)) as server:
        yield server


def _polling(server, seconds):
    """Yields at that interval, for as long as one call may take."""
    deadline = time.monotonic() + server.barca.limit
    while time.monotonic() < deadline:
        yield
        time.sleep(seconds)
    raise Failure("", f"over {server.barca.limit:g} s")


def _while_busy(server):
    for _ in _polling(server, 0.25):
        queue = server.ask("/health")["queue"]
        if not (queue["running"] or queue["queued"]):
            return
        yield


def _submit_across_kills(server, runs, kills, chance):
    """The key of each accepted run by its id, and how many runs were going at a kill."""
    accepted, keys, going = {}, iter(range(runs + kills)), 0

    def submit(upto):
        with suppress(Failure):  # the server was killed
            while len(accepted) < upto:
                key = next(keys)
                body = {"command": "run", "targets": ["effect"], "partition": f"n={key}"}
                accepted[server.ask("/runs", body)["run_id"]] = str(key)
                time.sleep(0.02)

    for kill in range(1, kills + 1):
        submitting = threading.Thread(target=submit, args=(runs * kill // kills,))
        submitting.start()
        time.sleep(chance.uniform(0.5, 4))
        going += server.ask("/health")["queue"]["running"]
        server.process.kill()
        server.process.wait()
        submitting.join()
        server.start()
    submit(runs)
    return accepted, going


def restarts(bench):
    """Each run has a key of its own, so the trace shows how often its task started."""
    seed, columns = bench.options.seed, ("Lost", "Successes whose task never ran", "Tasks started twice")
    caption = f"Runs are submitted while the server is killed and restarted, with seed {seed}."
    print_head("Restarts", caption, "Accepted", "Kills", "Going at a kill", "Succeeded", *columns)
    for runs in bench.sizes(500):
        kills = max(1, runs // RUNS_PER_KILL)
        with folder() as outside:
            trace = outside / "trace"
            trace.touch()
            with _serving(bench, _EFFECT.format(keys=runs + kills, trace=str(trace))) as server:
                accepted, going = _submit_across_kills(server, runs, kills, random.Random(seed))
                list(_while_busy(server))
                history = bench.barca.ask(server.root, "history", "--all")[1]["runs"]
            starts = Counter(trace.read_text().split())
        statuses = {run["run_id"]: run["status"] for run in history}
        succeeded = [key for run_id, key in accepted.items() if statuses.get(run_id) == "success"]
        faults = (
            len(accepted.keys() - statuses.keys()),
            sum(not starts[key] for key in succeeded),
            sum(count > 1 for count in starts.values()),
        )
        print_row(len(accepted), kills, going, len(succeeded), *faults)
        bench.failed |= any(faults)


def ticks(bench):
    caption = "Each tick polls a sensor that has a new value, and runs an asset and a task."
    print_head("Memory over ticks", caption, "Tick", "Server, MB (RSS)", "Engine, MB (PSS)")
    size = bench.sizes(500)[0]
    with _serving(bench, "".join(_CLOCK.format(n=n) for n in range(3))) as server:
        for fifth in range(6):
            count = max(1, size // 10) + size * fifth // 5
            next(_ for _ in _polling(server, 0.5) if server.ask("/history?limit=0")["total"] >= count)
            pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1])
            held = pages * os.sysconf("SC_PAGE_SIZE"), bench.engine.describe()["memory_bytes"]
            print_row(count, *(figure(each / 1e6) for each in held))
        expect(server.ask("/history?status=failed,error")["total"], 0)


def state(bench):
    caption = f"`GET /state`, which the web UI polls, with {NODES} nodes and during a cold run."
    print_head("The UI's state", caption, "Keys", "The run, s", "Requests", "Median, ms", "Slowest, ms")
    tree = "".join(
        f"@asset(inputs={{'x': n{n // 2}}})\ndef n{n}(x): return x + 1\n" for n in range(1, NODES - 1)
    )
    for keys in bench.sizes(200_000):
        with _serving(bench, _KEYED.format(keys=keys) + tree) as server:
            server.ask("/state")
            run_id, times = server.ask("/runs", {"command": "get"})["run_id"], []
            for _ in _while_busy(server):
                start = time.perf_counter()
                server.ask("/state")
                times.append(1000 * (time.perf_counter() - start))
            run = server.ask(f"/runs/{run_id}?limit=0")
        expect((run["status"], run["steps_executed"]), ("success", keys + NODES - 1))
        typical, slowest = figure(statistics.median(times)), figure(max(times))
        print_row(f"{keys:,}", figure(run["elapsed_seconds"]), len(times), typical, slowest)
