#!/usr/bin/env python3
"""Time `barca sql` over a partitioned view, from process start to exit, checking the answers.

    sql_view.py --barca .venv/bin/barca --peer PEER_VENV/bin/barca [--keys 10000]

There are two views, of a JSON row per key and of a ten-row parquet table per key, and two queries:
  all   aggregates every row of every key
  one   aggregates one key
Each view is in a project of its own. The executables take turns, and every call follows a pause.
Figures are medians. Barca keeps nothing from one query for the next, so the first costs the same as
the last. `speedup` is the peer's time over Barca's.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from compare import call

PIPELINE = """import polars as pl
from barca import asset, partitions

@asset(partitions={{"k": partitions([str(i) for i in range({keys})])}})
def sales(k):
    return {result}
"""
VIEWS = {
    "json": ('{"n": int(k), "shop": "s" + k, "price": 0.5}', 1),
    "parquet": ('pl.DataFrame({"n": [int(k)] * 10, "shop": "s" + k, "price": 0.5})', 10),
}
QUERY = "select count(*) as lines, count(distinct partition) as keys, sum(n) as n from sales"


def measure(view: str, keys: int, exes: list[str], repeats: int, pause: float) -> dict[str, list[float]]:
    """Seconds per query, one figure per executable."""
    result, rows = VIEWS[view]
    last = keys - 1
    queries = {
        "all": (QUERY, {"lines": rows * keys, "keys": keys, "n": rows * keys * last // 2}),
        "one": (f"{QUERY} where partition = 'k={last}'", {"lines": rows, "keys": 1, "n": rows * last}),
    }
    times: dict[str, list[list[float]]] = {name: [[] for _ in exes] for name in queries}
    with tempfile.TemporaryDirectory() as tmp:
        roots = [Path(tmp, str(i)) for i in range(len(exes))]
        for exe, root in zip(exes, roots, strict=True):
            root.mkdir()
            (root / "barca.toml").touch()
            (root / "pipeline.py").write_text(PIPELINE.format(keys=keys, result=result))
            call(exe, root, "get", "sales")
        for _ in range(repeats):
            for name, (query, right) in queries.items():
                for exe, root, taken in zip(exes, roots, times[name], strict=True):
                    time.sleep(pause)
                    seconds, out = call(exe, root, "sql", query, "--json")
                    if (answer := json.loads(out)["rows"]) != [right]:
                        raise SystemExit(f"{exe} {view} {name}: got {answer!r}, not {right!r}")
                    taken.append(seconds)
    return {name: list(map(statistics.median, per_exe)) for name, per_exe in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--barca", required=True, type=os.path.abspath)
    parser.add_argument("--peer", type=os.path.abspath)
    parser.add_argument("--keys", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--pause", type=float, default=1.0, help="seconds before each call")
    args = parser.parse_args()
    exes = [args.barca] + ([args.peer] if args.peer else [])
    for view in VIEWS:
        for query, (ours, *peer) in measure(view, args.keys, exes, args.repeats, args.pause).items():
            beside = f"  peer {peer[0]:8.3f} s  speedup {peer[0] / ours:6.2f}" if peer else ""
            print(f"{view}:{args.keys:<8} {query:4} {ours:8.3f} s{beside}", flush=True)


if __name__ == "__main__":
    main()
