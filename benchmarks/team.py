#!/usr/bin/env python3
"""Time a teammate's cached `get` against a server's ledger, side by side.

    team.py --barca .venv/bin/barca --peer PEER_VENV/bin/barca [--keys 1,300,10000]

The server and the store (moto) are on loopback. One client computes a node's keys and their sum. Then
`barca get total -o value` is timed, from process start to exit, for a teammate:

    empty    with an empty disk, so it looks every key up and fetches the sum
    again    straight afterwards
    changed  after the first client has refreshed one key

Each must run no step and give the right sum. The server and the clients have an engine each, both up.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scratch import ENV

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from harness import until
from object_store import free_port, listening, moto_server, new_bucket

PIPELINE = """from barca import asset, collect, partitions

@asset(partitions={{"k": partitions({keys})}})
def part(k: str) -> dict:
    return {{"n": int(k)}}

@asset(inputs={{"parts": collect(part)}})
def total(parts: list) -> int:
    return sum(part["n"] for part in parts)
"""


def get(exe: str, root: Path, env: dict[str, str], *arguments: str) -> tuple[float, dict[str, object]]:
    start = time.perf_counter()
    done = subprocess.run(
        [exe, "get", *arguments, "--json"], cwd=root, env=env, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if done.returncode or "not recorded" in done.stderr:
        raise SystemExit(f"{exe} get {arguments} in {root.name}: {done.stderr[-600:]}")
    return seconds, json.loads(done.stdout)


def measure(
    exe: str, count: int, args: argparse.Namespace, base: Path, env: dict[str, str]
) -> dict[str, list[float]]:
    keys = [str(n) for n in range(count)] if count <= 1000 else f"[str(n) for n in range({count})]"
    for name in ("server", "author", "teammate"):
        (base / name).mkdir()
        (base / name / "barca.toml").touch()
        (base / name / "pipeline.py").write_text(PIPELINE.format(keys=keys))
    port, times = free_port(), dict[str, list[float]]()
    server = subprocess.Popen(
        [exe, "serve", "--host", "127.0.0.1", "--port", str(port)],
        cwd=base / "server",
        env=env | {"BARCA_ENGINE_DIR": f"{env['BARCA_ENGINE_DIR']}-server"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    env = env | {"BARCA_SERVER": f"http://127.0.0.1:{port}"}

    def cached(case: str) -> None:
        time.sleep(1)
        seconds, result = get(exe, base / "teammate", env, "total", "-o", "value")
        if (result["steps_executed"], result["final_output"]) != (0, sum(range(count))):
            raise SystemExit(f"{exe}: wrong answer: {str(result)[:600]}")
        times.setdefault(case, []).append(seconds)

    try:
        until(lambda: listening(port))
        times["compute"] = [get(exe, base / "author", env, "total", *["--server"] * args.on_server)[0]]
        for _ in range(args.repeats):
            shutil.rmtree(base / "teammate/.barca", ignore_errors=True)
            cached("empty")
            cached("again")
            get(exe, base / "author", env, "part", "--refresh", "part", "--partition", "k=0")
            cached("changed")
    finally:
        server.terminate()
        server.wait()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--barca", required=True)
    parser.add_argument("--peer")
    parser.add_argument("--keys", default="1,300,10000")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", action="store_true", help="a directory as the store, not moto")
    parser.add_argument("--on-server", action="store_true", help="the first results are the server's own")
    args = parser.parse_args()
    exes = {name: os.path.abspath(exe) for name, exe in (("barca", args.barca), ("peer", args.peer)) if exe}
    with moto_server() as store, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        shared = ENV | {"BARCA_TOKEN": "benchmark", "BARCA_ENGINE_DIR": f"{folder}/e"}
        try:
            for count in map(int, args.keys.split(",")):
                for name, exe in exes.items():
                    base = Path(tempfile.mkdtemp(dir=folder))
                    place = {"BARCA_REMOTE_URI": f"{base}/store"} if args.directory else new_bucket(store)
                    times = measure(exe, count, args, base, shared | place)
                    medians = (f"{case} {statistics.median(each):.3f} s" for case, each in times.items())
                    print(f"{count:>7} keys  {name:6}", "  ".join(medians), flush=True)
        finally:
            for engine in (f"{folder}/e", f"{folder}/e-server"):
                stop = [exes["barca"], "engine", "stop"]
                subprocess.run(stop, env=ENV | {"BARCA_ENGINE_DIR": engine}, capture_output=True)


if __name__ == "__main__":
    main()
