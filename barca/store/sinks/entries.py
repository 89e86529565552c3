"""What a sink holds, as the ledger's `sinks` database has it: a header, and an entry per key.

These are stored by position: add fields at the end, with a default.
"""

from collections.abc import Iterable

from msgspec import Struct, msgpack

from barca.planner.hashing import digest
from barca.planner.nodes import Node, Sink
from barca.store.ledger.ledger import Ledger, name_key
from barca.store.sinks.places import Written

_HEADER, _ENTRY, _AFTER_ENTRIES = b"h", b"k", b"l"


class Entry(Struct, array_like=True, gc=False):
    stem: str  # the key's file, or its folder in a dataset
    record: int
    source: str  # the digest of the artifact
    recipe: str
    files: list[Written]
    as_of: float = 0  # the start of the latest run that wrote it or found it current
    definition: str = ""  # of the record
    refreshed: float = 0  # when the result was computed, if a refresh asked for it


class Header(Struct, array_like=True):
    marker: Written | None = None
    asset: str = ""  # that the marker names
    behind: bool = False  # the marker lacks some entries
    env: str = ""  # that the marker names
    as_of: float = 0  # the start of the latest run that found the whole sink current
    version: int = 0  # rises with every save, which tells other runs to read the entries again


_decode_entry = msgpack.Decoder(Entry).decode
_decode_header = msgpack.Decoder(Header).decode


def sink_id(node: Node, sink: Sink) -> bytes:
    """How a sink's keys in the ledger start. The node's name is no part of it, so it may change."""
    return digest(sink.path, "" if sink.is_dataset else min(node.dimensions, default="")).encode()


def load_header(ledger: Ledger, sink: bytes) -> Header:
    data = ledger.get("sinks", sink + _HEADER)
    return _decode_header(data) if data else Header()


def load_entries(ledger: Ledger, sink: bytes) -> dict[str, Entry]:
    rows = ledger.between("sinks", sink + _ENTRY, sink + _AFTER_ENTRIES) if ledger.exists else ()
    return {(entry := _decode_entry(data)).stem: entry for _, data in rows}


def save(
    ledger: Ledger, sink: bytes, header: Header, entries: dict[str, Entry], changed: Iterable[str]
) -> None:
    """Write the header and the changed entries. A changed stem that has no entry is deleted."""
    with ledger.writing() as transaction:
        ledger.put(transaction, "sinks", sink + _HEADER, header)
        for stem in changed:
            key = sink + _ENTRY + name_key(stem)
            if stem in entries:
                ledger.put(transaction, "sinks", key, entries[stem])
            else:
                transaction.delete(key, db=ledger.database("sinks"))
