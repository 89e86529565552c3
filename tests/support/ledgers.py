"""Ledgers with made-up histories, for testing the store without running a step."""

import os
import sqlite3
import time
from contextlib import closing

from barca.planner.hashing import digest
from barca.planner.records import Artifact, Failure, Outcome, Reads, Record
from barca.store.ledger.ledger import EXPORTED, Ledger
from barca.store.ledger.runs import Run


def opened(root):
    return closing(Ledger(str(root), ".barca"))


def commit(ledger):
    with ledger.writing() as transaction:
        ledger.commit(transaction)


def begin(ledger, started=None):
    run = Run(
        run_id="", command="get", target=None, job="all", files=["p.py"], started=started or time.time()
    )
    ledger.begin(run)
    commit(ledger)
    run.run_id = f"run{run.number:09}"
    return run


def add(ledger, node, key="", version="", fails=False, value=""):
    """Each version has a definition, reads and an artifact of its own."""
    name = digest(node, key, version)
    ledger.new_reads[f"base{name}"] = Reads((("env", "A", version),))
    ledger.new_reads[name] = Reads((("file", "in.csv", version),), f"base{name}")
    home = os.path.relpath(os.path.dirname(ledger.folder), ledger.root)
    artifact = Artifact(f"{home}/artifacts/{name}.json", "json", 1, name, 2**63, {"rows": 2**64 - 1})
    outcome = (
        Outcome(None, Failure("KeyError: 'x'")) if fails else Outcome(artifact, reads=(name,), value=value)
    )
    record = Record(0, node, key, name, name, (), name, outcome, time.time())
    ledger.add(record, {"code": name})
    return record


def end(ledger, run):
    run.status, run.finished = "success", time.time()
    commit(ledger)


def contents(ledger):
    return {name: list(ledger.scan(name)) for name in EXPORTED}


def query(path, sql):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(sql).fetchall()
