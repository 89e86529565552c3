#!/usr/bin/env python3
"""Time and peak memory of the `keyed` workload as its keys grow, checking the answer.

    scale.py --barca .venv/bin/barca 20000 200000 1000000

Each key takes four inodes and 16 kB of disk.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import engine_processes as engine
from compare import call
from workloads import WORKLOADS


def watched(barca, root, *args):
    """The command's seconds, and the most memory that any of its processes was seen to have used."""
    pid, peak = engine.describe(barca)["pid"], 0
    time.sleep(2)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call, barca, root, *args, "--json")
        while not running.done():
            peak = max(peak, engine.peak_memory(pid))
            time.sleep(0.02)
    return running.result()[0], peak


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--barca", required=True, type=os.path.abspath)
    parser.add_argument("sizes", nargs="*", type=int, default=[20_000, 200_000])
    args = parser.parse_args()
    # Nothing is deleted until the end, since freeing inodes slows the creation of new ones.
    with tempfile.TemporaryDirectory() as tmp, engine.own_engine(args.barca):
        WORKLOADS["hello"](Path(tmp, "scratch"))
        call(args.barca, Path(tmp, "scratch"), "get", "total")
        for size in args.sizes:
            root = Path(tmp, str(size))
            load = WORKLOADS["keyed"](root, size)
            phases = {"first": watched(args.barca, root, "get", load.target)}
            load.change(1)
            phases["edit"] = watched(args.barca, root, "get", load.target)
            phases["status"] = watched(args.barca, root, "status")
            out = call(args.barca, root, "get", load.target, "--json", "-o", "value", *load.select)[1]
            if json.loads(out)["final_output"] != load.expected(1):
                raise SystemExit(f"{size} keys: wrong answer {out}")
            figures = "  ".join(f"{phase} {seconds:7.3f} s" for phase, (seconds, _) in phases.items())
            print(
                f"{size:9,} keys  {figures}  peak {max(peak for _, peak in phases.values()) / 1e6:5.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
