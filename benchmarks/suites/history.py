"""What history costs as it grows: commands after 10 and 100,000 runs, the export, and retention.

The runs are made up and the commands run in this process, so no engine starts. Times are CPU time.
"""

import io
import os
import statistics
import time
from contextlib import closing, redirect_stdout
from pathlib import Path

from harness.scratch import folder
from harness.tables import print_head, print_row

from barca.cli.main import main as barca
from barca.planner.hashing import digest
from barca.planner.records import Artifact, Outcome, Record
from barca.settings.config import Retention
from barca.store.ledger.export import export
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.retention import prune
from barca.store.ledger.runs import Run

PIPELINE = "from barca import asset\n@asset()\ndef total(): return 1\n"


def record_runs(ledger, runs, keys=("",)):
    with ledger.writing() as transaction:
        for _ in range(runs):
            now, name = time.time(), os.urandom(6).hex()
            ledger.begin(Run(run_id=name, command="get", target=None, job="all", files=[], started=now))
            ledger.current_run.status, ledger.current_run.finished = "success", now
            ledger.commit(transaction)
            for key in keys:
                run_hash = digest(name, key)
                path = f".barca/artifacts/pipeline.py--feed_{key}/{run_hash}{run_hash[:16]}.json"
                outcome = Outcome(Artifact(path, "json", 9, run_hash * 2, 0, None), elapsed=0.1, memory=10**8)
                ledger.add(
                    Record(0, "p.py:feed", key, "code", run_hash, (run_hash * 2,), run_hash, outcome, now), {}
                )
            ledger.commit(transaction)
            ledger.locks.release(ledger.current_run.number)


def seconds(action, *arguments):
    started = time.process_time()
    action(*arguments)
    return time.process_time() - started


def median_ms(samples):
    return f"{statistics.median(samples) * 1000:.2f} ms"


def measure(root, runs):
    Path(root, "pipeline.py").write_text(PIPELINE)
    with closing(Ledger(root, ".barca")) as ledger:
        record_runs(ledger, runs)
        found = {"Rebuilding the export": median_ms([seconds(export, ledger)])}
    for command in ("history -l 20", "status"):
        with redirect_stdout(io.StringIO()):
            samples = [seconds(barca, command.split(), root, {}, None) for _ in range(21)]
        found[f"`{command}`"] = median_ms(samples)
    with closing(Ledger(root, ".barca")) as ledger:
        small = [record_runs(ledger, 1) or seconds(export, ledger) for _ in range(21)]
        found["Exporting a small run"] = median_ms(small)
        batches = ([f"k={batch}-{n}" for n in range(1000)] for batch in range(11))
        large = [record_runs(ledger, 1, keys) or seconds(export, ledger) for keys in batches]
        found["Exporting 1,000 steps"] = median_ms(large)
        keep = Retention(10_000, None, 10**8)
        found["A turn of retention"] = median_ms([seconds(prune, ledger, keep, 1) for _ in range(5)])
    for name, path in {"The ledger": "ledger/data.mdb", "The export": "metadata.db"}.items():
        found[name] = f"{os.path.getsize(f'{root}/.barca/{path}') / 1e6:.0f} MB"
    return found


def history(bench):
    columns = {}
    for runs in bench.sizes(10, 100_000):
        with folder() as root:
            columns[f"After {runs:,} runs"] = measure(str(root), runs)
    print_head("A long history", "CPU time, without a process's start.", "", *columns)
    for name in next(iter(columns.values())):
        print_row(name, *(found[name] for found in columns.values()))
