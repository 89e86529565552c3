"""Tags: names for results, which eviction and retention then leave alone.

An entry holds the ids of its records and not their node, so a tag follows a node that is renamed.
"""

from collections.abc import Iterator

from msgspec import Struct, msgpack

from barca.store.ledger.ledger import Ledger


class Tag(Struct, array_like=True):
    """It is stored by position: add fields at the end, with a default."""

    name: str
    created: float
    records: list[int]  # one for each key

    @property
    def key(self) -> bytes:
        return self.name.encode() + b"\0" + self.records[0].to_bytes(8)


def all_tags(ledger: Ledger) -> Iterator[Tag]:
    return (msgpack.decode(data, type=Tag) for _, data in ledger.scan("tags"))


def tags_of(ledger: Ledger, node: str) -> dict[str, Tag]:
    """Return a node's tags by name."""
    return {tag.name: tag for tag in list(all_tags(ledger)) if ledger.record(tag.records[0]).node == node}


def tagged_records(ledger: Ledger) -> set[int]:
    return {record for tag in all_tags(ledger) for record in tag.records}


def replace_tag(ledger: Ledger, old: Tag | None, new: Tag | None) -> None:
    """Remove one tag and add another, in one transaction."""
    with ledger.writing() as transaction:
        if old:
            transaction.delete(old.key, db=ledger.database("tags"))
        if new:
            ledger.put(transaction, "tags", new.key, new)
    ledger.needs_backup = True
