"""Giving nodes another id throughout the ledger, in one transaction.

Records keep their own ids and their files, so pins, sinks and the remote store need no change. A run keeps
the target and the files that it was started with.
"""

from collections import defaultdict
from collections.abc import Mapping

import lmdb
from msgspec import json, msgpack

from barca.planner.node_state import split_step_id
from barca.planner.renames import Identity
from barca.store.ledger.ledger import INDEX_PREFIXES, Ledger, decode_record, decode_run, name_key
from barca.store.ledger.logs import decode_chunk
from barca.store.ledger.partition_indexes import move_index
from barca.store.ledger.usage import Usage
from barca.store.team import outbox


def rename(ledger: Ledger, renames: Mapping[str, str]) -> None:
    """Rename nodes. `renames` maps each new id to the old one."""
    with ledger.writing() as transaction:
        # Another command may have done it meanwhile.
        names = {
            old: new
            for new, old in renames.items()
            if ledger.get("identities", name_key(old)) and not ledger.get("nodes", name_key(new))
        }
        if names:
            _Renaming(ledger, transaction, names).apply()


class _Renaming:
    """One rename, which reads the ledger as it was before the transaction. `names` maps old ids to new."""

    def __init__(self, ledger: Ledger, transaction: lmdb.Transaction, names: dict[str, str]) -> None:
        self._ledger, self._transaction, self._names = ledger, transaction, names

    def apply(self) -> None:
        ledger, transaction, usage = self._ledger, self._transaction, Usage(self._ledger)
        keys = self._records()
        self._identities()
        for old, new in self._names.items():
            self._move("nodes", old, new)
            for key in keys[old]:
                for prefix in INDEX_PREFIXES:
                    self._move("index", f"{prefix}{old}\0{key}", f"{prefix}{new}\0{key}")
            move_index(ledger, transaction, old, new)
            usage.note_renamed(old, new, keys[old])
        usage.commit(transaction)
        self._runs()
        self._logs()
        for run, pending in outbox.pending_runs(ledger).items():
            pending.private, pending.pins = (
                list(map(self._id, pending.private)),
                list(map(self._id, pending.pins)),
            )
            outbox.update(ledger, transaction, run, pending)

    def _records(self) -> dict[str, set[str]]:
        """Rename the records, and return the partition keys of each node by its old id."""
        keys = defaultdict(set)
        for name, data in self._ledger.scan("records"):
            if (record := decode_record(data)).node in self._names:
                keys[record.node].add(record.key)
                record.node = self._names[record.node]
                self._ledger.put(self._transaction, "records", name, record)
        return keys

    def _identities(self) -> None:
        for name, data in self._ledger.scan("identities"):
            identity, node = msgpack.decode(data, type=Identity), name.decode()
            if node in self._names:
                self._transaction.delete(name, db=self._ledger.database("identities"))
            if node in self._names or not self._names.keys().isdisjoint(identity.inputs):
                renamed = identity.with_inputs_renamed(self._names)
                self._ledger.put(self._transaction, "identities", name_key(self._id(node)), renamed)

    def _runs(self) -> None:
        for name, data in self._ledger.scan("runs"):
            run = decode_run(data)
            run.job = ",".join(sorted(map(self._id, run.job.split(","))))
            run.failed_node = run.failed_node and self._step(run.failed_node)
            run.tasks_begun = {self._id(node): steps for node, steps in run.tasks_begun.items()}
            run.skipped = {self._id(node): why for node, why in run.skipped.items()}
            for attempt in run.run_attempts:
                attempt.steps = {self._step(step): since for step, since in attempt.steps.items()}
            if run != decode_run(data):
                self._ledger.put(self._transaction, "runs", name, run)

    def _logs(self) -> None:
        for name, data in self._ledger.scan("logs"):
            chunk = decode_chunk(data)
            renamed = [each._replace(step=self._step(each.step)) if each.step else each for each in chunk]
            if renamed != chunk:
                self._transaction.put(name, json.encode(renamed), db=self._ledger.database("logs"))

    def _move(self, database: str, old: str, new: str) -> None:
        handle = self._ledger.database(database)
        if data := self._transaction.get(name_key(old), db=handle):
            self._transaction.put(name_key(new), data, db=handle)
            self._transaction.delete(name_key(old), db=handle)

    def _id(self, node: str) -> str:
        return self._names.get(node, node)

    def _step(self, step: str) -> str:
        node, key = split_step_id(step)
        return self._names.get(step) or self._id(node) + key
