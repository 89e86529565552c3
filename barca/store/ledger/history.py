"""Queries of the ledger's history: a run, its records and its log, and the executions of a node."""

from collections.abc import Iterator

from msgspec import msgpack

from barca.errors import NotFound, UsageError
from barca.planner.records import RUN_SHIFT, Record
from barca.store.ledger.ledger import Ledger, decode_record, decode_run
from barca.store.ledger.logs import Burst, chunk_key, decode_chunk
from barca.store.ledger.runs import Run


def find_run(ledger: Ledger, run_id: str) -> Run:
    """Find a run by its id, or by a prefix that no other run shares."""
    wanted, found = run_id.encode(errors="replace"), []
    for _, data in ledger.scan("runs", backwards=True) if run_id else ():
        if wanted in data and (run := decode_run(data)).run_id.startswith(run_id):
            found.append(run)
            if run.run_id == run_id:
                break
    if len(found) > 1:
        raise UsageError(f"the ids of {len(found)} runs start with '{run_id}'", "Give more of the id.")
    if not found:
        raise NotFound(
            f"run '{run_id}' not found",
            "See `barca history`, with the same --env as the run. Retention drops the oldest runs.",
        )
    return ledger.run(found[0].number) or found[0]


def records_of_run(ledger: Ledger, number: int) -> Iterator[Record]:
    """Iterate over a run's records in the order in which they were made."""
    first, end = ((each << RUN_SHIFT).to_bytes(8) for each in (number, number + 1))
    return (decode_record(data) for _, data in ledger.between("records", first, end))


def records_of_node(ledger: Ledger, node: str) -> list[Record]:
    """Return a node's records, oldest first. Only those whose bytes mention the node are decoded."""
    mention = msgpack.encode(node)
    records = (decode_record(data) for _, data in ledger.scan("records") if mention in data)
    return [record for record in records if record.node == node]


def log_chunks(ledger: Ledger, number: int, first: int = 0) -> Iterator[list[Burst]]:
    chunks = ledger.between("logs", chunk_key(number, first), chunk_key(number + 1, 0))
    return (decode_chunk(data) for _, data in chunks)
