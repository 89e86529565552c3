"""Partition indexes in the ledger."""

from contextlib import closing

from barca.planner.keys import Keys
from barca.planner.partition_index import PAGE, PartitionIndex
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.partition_indexes import load_index, read_index, save_index


def test_an_index_that_was_read_ahead_is_used_only_until_another_is_saved(tmp_path):
    keys, index = Keys({"k": ["a"]}), PartitionIndex(1)
    with closing(Ledger(str(tmp_path), ".barca")) as ledger:

        def save(token):
            index.put(0, "input", token, 1, "")
            with ledger.writing() as transaction:
                save_index(ledger, transaction, "node", "shared", keys, index, 0)

        save("first")
        ahead = read_index(ledger, "node")
        assert load_index(ledger, "node", "shared", keys, ahead) is ahead
        assert load_index(ledger, "node", "edited", keys, ahead) is None
        save("second")
        assert load_index(ledger, "node", "shared", keys, ahead).tokens == ["second"]


def test_changed_rows_are_found_on_every_page():
    size, changed = 2 * PAGE + 3, [0, PAGE - 1, PAGE, 2 * PAGE + 2]
    index = PartitionIndex(size)
    for row in range(size):
        index.put(row, "same", "token", row + 1, "")
    now = ["other" if row in changed else "same" for row in range(size)]
    assert index.stale(now, lambda _: True, set()) == changed
