"""Time the Python API, beside another installation's if one is given.

    python benchmarks/python_api.py [--peer /path/to/its/python] [--repeats 9] [CASE ...]

Each figure is a median in milliseconds. A `script` case is a whole new process. An API that has no
`status` or `sql`, as the original's has not, is timed on its command and `json.loads`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROJECTS = {
    "small": """from barca import asset
@asset()
def rows(): return [{"n": 1}, {"n": 2}]
@asset(inputs={"rows": rows})
def last(rows): return len(rows) + 0  # edit
""",
    "nodes": "from barca import asset\n@asset()\ndef n0(): return 0\n"
    + "".join(f"@asset(inputs={{'x': n{i // 2}}})\ndef n{i}(x): return x + 1\n" for i in range(1, 1000))
    + "@asset(inputs={'x': n999})\ndef last(x): return x + 0  # edit\n",
    "keys": """from barca import asset, partitions
@asset(partitions={"k": partitions(KEYS)})
def last(k): return int(k) + 0  # edit
""".replace("KEYS", str(list(map(str, range(1000))))),
    "pickle": "from barca import asset\n@asset()\ndef last(): return {1, 2 + 0}\n",
    "table": """import numpy as np, pandas as pd
from barca import asset
@asset()
def last():
    n = np.arange(2_000_000) + 0  # edit
    return pd.DataFrame({"n": n, "shop": n % 100, "cents": n * 0.5})
""",
}
QUERIES = {"small": "select sum(n) from rows", "table": "select shop, sum(cents) from last group by shop"}
CASES = [
    *(f"{project}:{action}" for project in ("small", "nodes", "keys", "table") for action in ("get", "edit")),
    *("small:script", "pickle:script", "table:script"),
    *("small:status", "nodes:status", "small:sql", "table:sql", "table:rows"),
]
_PAUSE_SECONDS = 1.5
"""After a run, as a person would take before the next."""


def measure(case: str, repeats: int) -> float:
    """In the interpreter under test, in the project's folder."""
    import barca

    project, action = case.split(":")

    def command(*arguments: str) -> object:
        return json.loads(
            subprocess.run(["barca", *arguments, "--json"], capture_output=True, check=True).stdout
        )

    def query(text: str) -> object:
        return barca.sql(text) if hasattr(barca, "sql") else command("sql", text, "--all")

    call = {
        "script": lambda: subprocess.run(
            [sys.executable, "-c", "import barca; barca.get('last')"], check=True
        ),
        "status": lambda: barca.status() if hasattr(barca, "status") else command("status"),
        "sql": lambda: query(QUERIES[project]),
        "rows": lambda: query("select * from last limit 200000"),
    }.get(action, lambda: barca.get("last"))
    command("get")
    call()
    times = []
    for number in range(repeats):
        if action == "edit":
            Path("pipeline.py").write_text(PROJECTS[project].replace("+ 0  # edit", f"+ {number + 1}"))
        time.sleep(_PAUSE_SECONDS if action == "edit" or not number else 0)
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


def timed(python: str, case: str, repeats: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "barca.toml").touch()
        Path(folder, "pipeline.py").write_text(PROJECTS[case.split(":")[0]])
        environ = os.environ | {"PATH": f"{os.path.dirname(python)}:{os.environ['PATH']}"}
        arguments = [python, "-P", os.path.abspath(__file__), "--measure", f"--repeats={repeats}", case]
        done = subprocess.run(arguments, cwd=folder, env=environ, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return float(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--peer")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        print(measure(given.cases[0], given.repeats))
        return
    for case in given.cases:
        ours = timed(sys.executable, case, given.repeats)
        theirs = timed(given.peer, case, given.repeats) if given.peer else None
        print(
            f"{case:14} {ours:8.1f}",
            *([f"{theirs:8.1f} {theirs / ours:6.1f}x"] if theirs else []),
            flush=True,
        )


if __name__ == "__main__":
    main()
