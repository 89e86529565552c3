"""From an export back to a ledger."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing

from msgspec import DecodeError

from barca.store.ledger.database import FORMAT
from barca.store.ledger.export import files, tables
from barca.store.ledger.ledger import EXPORTED, Ledger, decode_record, decode_run
from barca.store.ledger.logs import decode_chunk

_DECODERS = {"runs": decode_run, "records": decode_record, "logs": decode_chunk}


class Unusable(Exception):
    """A file cannot be restored. The message continues a sentence that starts with the file's name."""


def load(path: str, ledger: Ledger) -> None:
    """Fill a new ledger. `path` must be a private copy, since SQLite may write to it."""
    found = files.format_of(path)
    if found is None:
        raise Unusable("is not a database that this Barca wrote")
    if found > FORMAT:
        raise Unusable(f"has format {found}, from a newer Barca, and this one reads up to format {FORMAT}")
    try:
        with closing(files.connect(path)) as connection:
            (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise Unusable(f"is damaged: {verdict.splitlines()[-1]}")
            ledger.fill({name: _checked(connection, name) for name in EXPORTED})
    except (sqlite3.DatabaseError, DecodeError, UnicodeError, TypeError) as error:
        raise Unusable(f"is damaged: {error}") from None


def _checked(connection: sqlite3.Connection, database: str) -> Iterator[tables.Entry]:
    decode = _DECODERS.get(database, len)
    for key, data in tables.select(connection, database):
        decode(data)
        yield key, data
