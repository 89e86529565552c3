#!/usr/bin/env python3
"""Time a cold run over many keys with an S3 store that is slow to answer, side by side.

    remote_store.py --barca .venv/bin/barca --peer PEER_VENV/bin/barca [--keys 2000]

The store is moto on loopback, behind a proxy that delays each request. Both executables have the
same settings, which are their defaults unless --concurrency is given, and take turns. Each timed
run has a new project and a new bucket, and lasts from process start to exit, uploads and backup
included. One untimed run comes first, so starting an engine is not in the figures.

After each run the answer is checked, and the bucket is read back without the executable's help:
every file in `.barca/artifacts/` must be there with the same bytes, as an object or in a pack.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from object_store import Proxy, endpoint, keys, moto_server, new_bucket, request  # noqa: E402

PIPELINE = """from barca import asset, collect, partitions

@asset(partitions={{"k": partitions({keys})}})
def part(k: str) -> dict:
    return {{"n": int(k)}}

@asset(inputs={{"parts": collect(part)}})
def total(parts: list) -> int:
    return sum(part["n"] for part in parts)
"""
# Users' interpreters cache bytecode. No setting of the caller's may point at a real store,
# and telemetry stays off, since only BARCA_TELEMETRY turns it on.
ENV = {
    name: value
    for name, value in os.environ.items()
    if name == "BARCA_ENGINE_DIR"
    or not name.startswith(("PYTHONDONTWRITEBYTECODE", "BARCA_", "AWS_", "FSSPEC_", "DD_"))
}


def arrived(bucket: dict[str, str]) -> dict[str, bytes]:
    found = {}
    for key in keys(bucket):
        if (name := key.removeprefix("default/artifacts/")) != key:
            data = request(bucket, "GET", key)
            if name.startswith(".packs/"):
                pack = zipfile.ZipFile(io.BytesIO(data))
                found |= {member: pack.read(member) for member in pack.namelist()}
            else:
                found[name] = data
    return found


def cold_run(exe: str, count: int, proxy: Proxy, settings: dict[str, str]) -> tuple[float, Counter[str]]:
    """Its seconds, and its requests by method."""
    bucket = new_bucket(proxy.upstream)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "barca.toml").touch()
        (root / "pipeline.py").write_text(PIPELINE.format(keys=[str(n) for n in range(count)]))
        command = [exe, "get", "total", "-o", "value", "--json"]
        env = ENV | bucket | endpoint(proxy.port) | settings
        proxy.seen.clear()
        start = time.perf_counter()
        done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
        seconds, requests = time.perf_counter() - start, Counter(seen.method for seen in proxy.seen)
        if done.returncode:
            raise SystemExit(f"{exe}: exit {done.returncode}: {done.stderr[-600:]}")
        result = json.loads(done.stdout)
        if (result["final_output"], result["steps_executed"]) != (sum(range(count)), count + 1):
            raise SystemExit(f"{exe}: wrong answer: {done.stdout[:600]}")
        local = root / ".barca/artifacts"
        files = {str(path.relative_to(local)): path.read_bytes() for path in local.glob("*/*.json")}
        if "uploads" in result or len(files) != count + 1 or files != arrived(bucket):
            raise SystemExit(f"{exe}: the bucket does not hold the {count + 1} results")
    return seconds, requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--barca", required=True)
    parser.add_argument("--peer")
    parser.add_argument("--keys", type=int, default=2000)
    parser.add_argument("--delay", type=float, default=0.02, help="seconds added to each request")
    parser.add_argument("--concurrency", help="transfers in flight, for both")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pause", type=float, default=2, help="seconds before each run")
    args = parser.parse_args()
    exes = {name: os.path.abspath(exe) for name, exe in (("barca", args.barca), ("peer", args.peer)) if exe}
    settings = {"BARCA_TRANSFER_CONCURRENCY": args.concurrency} if args.concurrency else {}
    runs: dict[str, list[tuple[float, Counter[str]]]] = {name: [] for name in exes}
    with moto_server() as port, closing(Proxy(port, args.delay)) as proxy:
        for exe in exes.values():
            cold_run(exe, 2, proxy, settings)
        for _ in range(args.repeats):
            for name, exe in exes.items():
                time.sleep(args.pause)
                runs[name].append(cold_run(exe, args.keys, proxy, settings))
    print(f"{args.keys} keys, {args.delay * 1000:g} ms added to each request")
    medians = {name: statistics.median(seconds for seconds, _ in each) for name, each in runs.items()}
    for name, each in runs.items():
        times = ", ".join(f"{seconds:.2f}" for seconds, _ in each)
        requests = ", ".join(f"{number} {method}" for method, number in sorted(each[-1][1].items()))
        print(f"{name:6} {medians[name]:6.2f} s  ({times})  {requests}")
    if args.peer:
        print(f"speedup {medians['peer'] / medians['barca']:.1f}x")


if __name__ == "__main__":
    main()
