#!/usr/bin/env python3
"""What `barca serve` promises under load, on loopback.

    serve.py kills ticks state

  kills   runs are submitted while the server is killed and restarted. Each must end, and no task
          may start twice
  ticks   the memory of the server, and of its engine, while a schedule ticks
  state   the time of `GET /state`, which the web UI polls, on a large graph while a run is going

Linux only: it reads /proc.
"""

import argparse
import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

BARCA = str(Path(sys.executable).with_name("barca"))
TOKEN = "a-token-for-the-benchmark"
PRELUDE = "import time\nfrom barca import Schedule, asset, partitions, sensor, task\n"


class Served:
    def __init__(self, folder, source, *flags):
        self.root, self.flags = Path(folder, "project"), flags
        self.root.mkdir()
        (self.root / "barca.toml").touch()
        (self.root / "pipeline.py").write_text(PRELUDE + source)
        self.env = os.environ | {"BARCA_TOKEN": TOKEN, "BARCA_ENGINE_DIR": f"{folder}/e"}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        self.cli("engine", "stop")

    def start(self):
        command = [BARCA, "serve", "--port", str(self.port), *self.flags]
        with open(self.root.with_name("log"), "a") as log:
            self.process = subprocess.Popen(command, cwd=self.root, env=self.env, stderr=log)
        wait_for(lambda: self.ask("GET", "/health"))

    def ask(self, method, path, body=None):
        """None if the server did not answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {TOKEN}"})
            response = connection.getresponse()
            answer = json.load(response)
            assert response.status < 300, answer
            return answer
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()

    def cli(self, *arguments):
        done = subprocess.run(
            [BARCA, *arguments], cwd=self.root, env=self.env, capture_output=True, check=True
        )
        return json.loads(done.stdout)

    def is_idle(self):
        queue = self.ask("GET", "/health")["queue"]
        return not (queue["running"] or queue["queued"])

    def megabytes(self):
        """The server's resident memory, and the engine's proportional memory."""
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        engine = sum(each["memory_bytes"] for each in self.cli("engine", "status")["engines"])
        return round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, 1), round(engine / 1e6)


def wait_for(condition, seconds=900):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def kills(folder, options):
    """Each run has a key of its own, so the trace shows how often its task started."""
    trace, draw = Path(folder, "trace"), random.Random(options.seed)
    source = f"""
@task(partitions={{"n": partitions(range({2 * options.runs}))}})
def effect(n):
    with open({str(trace)!r}, "a") as file:
        file.write(f"{{n}}\\n")
    time.sleep(0.02)
"""
    accepted, keys = {}, iter(range(2 * options.runs))

    def submit(upto):
        while len(accepted) < upto:
            key = next(keys)
            body = {"command": "run", "targets": ["effect"], "partition": f"n={key}"}
            if not (answer := server.ask("POST", "/runs", body)):
                return
            accepted[answer["run_id"]] = str(key)
            time.sleep(0.02)

    with Served(folder, source) as server:
        in_flight = 0
        for kill in range(1, options.kills + 1):
            submitting = threading.Thread(target=submit, args=(options.runs * kill // options.kills,))
            submitting.start()
            time.sleep(draw.uniform(0.5, 4))
            in_flight += server.ask("GET", "/health")["queue"]["running"]
            server.process.kill()
            server.process.wait()
            submitting.join()
            server.start()
        submit(options.runs)
        wait_for(server.is_idle)
        statuses = {run["run_id"]: run["status"] for run in server.cli("history")["runs"]}
    starts = Counter(trace.read_text().split())
    return {
        "accepted": len(accepted),
        "kills": options.kills,
        "going at a kill": in_flight,
        "ended as": Counter(statuses.get(run_id, "lost") for run_id in accepted),
        "successes whose task never ran": sum(
            statuses.get(run_id) == "success" and not starts[key] for run_id, key in accepted.items()
        ),
        "tasks that started twice": sum(count > 1 for count in starts.values()),
    }


def ticks(folder, options):
    """Each tick polls a sensor that has a new value, and runs an asset and a task."""
    source = "".join(
        f"""
@sensor(freshness=Schedule("* * * * * *"))
def clock{n}(): return time.time()
@asset(inputs={{"now": clock{n}}})
def later{n}(now): return now + 1
@task(inputs={{"then": later{n}}})
def tell{n}(then): print(then)
"""
        for n in range(3)
    )
    found = {}
    with Served(folder, source) as server:
        for fifth in range(6):
            count = 50 + options.ticks * fifth // 5
            while server.ask("GET", "/history?limit=0")["total"] < count:
                time.sleep(0.5)
            found[f"MB of server and engine at tick {count}"] = server.megabytes()
        found["ticks that failed"] = server.ask("GET", "/history?status=failed,error")["total"]
    return found


def state(folder, options):
    source = f"""
@asset(partitions={{"k": partitions(range({options.keys}))}})
def keyed(k): return k
@asset()
def n0(): return 0
""" + "".join(f"@asset(inputs={{'x': n{n // 2}}})\ndef n{n}(x): return x + 1\n" for n in range(1, 299))
    times = []
    with Served(folder, source) as server:
        server.ask("GET", "/state")
        run_id = server.ask("POST", "/runs", {"command": "get"})["run_id"]
        while not server.is_idle():
            started = time.perf_counter()
            assert server.ask("GET", "/state")
            times.append(1000 * (time.perf_counter() - started))
            time.sleep(0.25)
        run = server.ask("GET", f"/runs/{run_id}?limit=0")
    assert (run["status"], run["steps_executed"]) == ("success", options.keys + 299), run
    times.sort()
    return {
        "run seconds": round(run["elapsed_seconds"], 1),
        "requests": len(times),
        "median ms": round(statistics.median(times), 1),
        "p99 ms": round(times[len(times) * 99 // 100], 1),
        "max ms": round(times[-1], 1),
    }


def main():
    cases = {each.__name__: each for each in (kills, ticks, state)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=cases)
    for name, default in {"runs": 500, "kills": 10, "ticks": 500, "keys": 200_000, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    for name in options.cases:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder, suppress(KeyboardInterrupt):
            print(name, json.dumps(cases[name](folder, options), indent=1), flush=True)


if __name__ == "__main__":
    main()
