"""Kill a run at random moments, and check that no result is wrong and no recorded one is lost.

Each round edits the pipeline so that all of it runs, notes what `barca status` calls cached at a
random moment, and sends SIGKILL to the client, the runner, a worker, the engine or Ray. Then:

  wrong   the next run fails or gives another value, or the two readers of a random step disagree
  lost    that run computes a step that was cached before the kill, or the last round's results are gone
  alive   a worker of the killed run lives on

A round whose run was over before the kill is not counted. Linux only: it reads /proc.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from harness.scratch import folder
from harness.tables import print_head, print_row

from barca.system.process_tree import children, descendants, is_ending

# Those that end the engine cost its start each, so they are drawn less often.
VICTIMS = {"client": 6, "runner": 6, "worker": 6, "engine": 1, "raylet": 1, "gcs_server": 1}
KEYS, LINKS, LARGE = 40, 5, 5 << 20
ROUNDS_PER_PROJECT = 20
PIPELINE = """
import os, time, uuid
from barca import asset, collect, partitions

def work(name, seconds):
    with open({trace!r}, "a") as file:
        file.write(f"{{name}} {{os.getpid()}} {{os.environ['RUN_TOKEN']}}\\n")
    time.sleep(seconds)
    return {version}

@asset()
def draw(): return [work("draw", 0.02), uuid.uuid4().hex]

@asset(inputs=dict(d=draw))
def left(d): return [work("left", 0.01), d]

@asset()
def large(): return bytes([work("large", 0.01) % 251]) * {large}

@asset(inputs=dict(data=large))
def size(data): return data.count(work("size", 0.01) % 251)

@asset()
def link0(): return work("link0", 0.01)
{links}
@asset(inputs=dict(n=link{last}), partitions=dict(k=partitions(list(range({keys})))))
def part(k, n): return work("part", 0.008) + k * n

@asset(inputs=dict(d=draw, _parts=collect(part)))
def right(d, _parts): return [work("right", 0.02), d]

@asset(inputs=dict(a=left, b=right, parts=collect(part), n=size))
def total(a, b, parts, n): return [work("total", 0.02), a == b, sum(parts), n]
"""
LINK = """
@asset(inputs=dict(n=link{before}))
def link{n}(n): return n + work("link{n}", 0.01)
"""


class Target:
    def __init__(self, base: Path, engine) -> None:
        self.root, self.trace = base / "project", base / "trace.log"  # a log, so a revert does not rewrite it
        self.barca, self.env = engine.barca.bin / "barca", engine.barca.env | {"BARCA_POOL_SIZE": "2"}
        self.env["RUN_TOKEN"] = "spared"  # named like a credential, so that its value reruns nothing
        self.engines = engine.path
        self.version = 0
        self.root.mkdir()

    def ask(self, *arguments: str) -> dict:
        options = {"cwd": self.root, "env": self.env, "capture_output": True, "text": True, "timeout": 120}
        done = subprocess.run([self.barca, *arguments, "--json"], **options)
        if done.returncode:
            print(f"barca {' '.join(arguments)}: {done.stderr}", file=sys.stderr)
        return json.loads(done.stdout or "{}")

    def edit(self, version: int) -> None:
        self.version = version
        links = "".join(LINK.format(n=n, before=n - 1) for n in range(1, LINKS))
        sizes = {"last": LINKS - 1, "keys": KEYS, "large": LARGE}
        text = PIPELINE.format(trace=str(self.trace), version=version, links=links, **sizes)
        (self.root / "pipeline.py").write_text(text)

    def is_right(self) -> bool:
        version = self.version
        parts = sum(version + k * version * LINKS for k in range(KEYS))
        return self.ask("get", "total", "-o", "value").get("final_output") == [version, True, parts, LARGE]

    def started(self, run: str) -> list[tuple[str, int]]:
        """The name and worker of each step that this kind of run has started in this round."""
        lines = map(str.split, read(self.trace).splitlines())
        return [(name, int(pid)) for name, pid, token in lines if token == run]

    def cached(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for node in self.ask("status")["nodes"]:
            keys = node.get("partitions") or {}
            found[node["name"]] = keys.get("cached", int(node["cache"]["state"] == "cached"))
        return found

    def find(self, victim: str, client: int) -> list[int]:
        engines = [int(path.name) for path in self.engines.iterdir() if path.name.isdecimal()]
        if victim in ("client", "engine"):
            return [client] if victim == "client" else engines
        if victim == "worker":
            return [pid for _, pid in self.started("doomed")[-2:]]
        if victim == "runner":
            forks = [pid for engine in engines for pid in children(engine)]
            return [pid for pid in forks if f"{self.root}/.barca/ledger" in read(f"/proc/{pid}/maps")]
        everyone = [pid for engine in engines for pid in descendants(engine)]
        return [pid for pid in everyone if read(f"/proc/{pid}/comm").strip() == victim]

    def kill_once(self, victim: str, delay: float, chance: random.Random) -> Counter[str]:
        self.trace.write_text("")
        self.edit(self.version + 1)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        env = self.env | {"RUN_TOKEN": "doomed"}
        with subprocess.Popen([self.barca, "get", "total"], cwd=self.root, env=env, **quiet) as run:
            time.sleep(delay)
            cached, pids = self.cached(), self.find(victim, run.pid)
            found: Counter[str] = Counter()
            if pids and run.poll() is None:
                with suppress(ProcessLookupError):
                    os.kill(chance.choice(pids), signal.SIGKILL)
                    found.update(kills=1, recorded=cached.total())
            found["ended early"] = int(run.wait(120) != 0)
        found["wrong"] = int(not self.is_right())
        resumed = self.started("spared")
        for name, count in Counter(name for name, _ in resumed).items():
            found["lost"] += max(0, count + cached[name] - (KEYS if name == "part" else 1))
        self.edit(self.version - 1)
        found["wrong"] += not self.is_right()
        found["lost"] += len(self.started("spared")) - len(resumed)
        found["alive"] = sum(not is_ending(pid) for pid in {pid for _, pid in self.started("doomed")})
        if found["wrong"] or found["lost"] or found["alive"]:
            print(f"{victim}: {found}\ncached: {cached}\n{read(self.trace)}", file=sys.stderr)
        self.version += 1
        return found

    def start_over(self) -> float:
        """An empty cache, then one whole run. Returns how long that took."""
        shutil.rmtree(self.root / ".barca", ignore_errors=True)
        self.edit(self.version + 1)
        start = time.monotonic()
        if not self.is_right():
            raise SystemExit("the pipeline is wrong with no kill at all")
        return time.monotonic() - start


def read(path: str | Path) -> str:
    with suppress(OSError):
        return Path(path).read_text()
    return ""


def measure(target: Target, count: int, seed: int) -> dict[str, Counter[str]]:
    chance = random.Random(seed)
    figures: dict[str, Counter[str]] = {victim: Counter() for victim in VICTIMS}
    cycle = [victim for victim, weight in VICTIMS.items() for _ in range(weight)]
    chance.shuffle(cycle)
    target.start_over()  # starts the engine
    for number in range(count):
        if number % ROUNDS_PER_PROJECT == 0:
            seconds = target.start_over()
        tally = figures[victim := cycle[number % len(cycle)]]
        before = tally["kills"]
        while tally["kills"] == before:
            tally.update(target.kill_once(victim, chance.uniform(0, seconds), chance))
    return figures


def kills(bench) -> None:
    seed, columns = bench.options.seed, ("kills", "ended early", "recorded", "wrong", "lost", "alive")
    print_head("Kills", f"SIGKILL at random moments, with seed {seed}.", "Victim", *columns)
    with folder() as base:
        figures = measure(Target(base, bench.engine), bench.sizes(200)[0], seed)
    total = figures["all"] = sum(figures.values(), Counter())
    for victim, tally in figures.items():
        print_row(victim, *(tally[column] for column in columns))
    bench.failed |= bool(total["wrong"] or total["lost"] or total["alive"])
