"""The remote store: a copy of the artifacts in a bucket or a directory.

    connections   requests to any URL, with the caller's credentials, retries and a timeout
    catalog       what the store has confirmed, kept in the ledger
    uploads       finding what is pending, and sending it
    packs         many small artifacts in one object
    downloads     bringing artifacts back
    read_through  which to bring back for a plan
    blocks        digests of the parts of a large table
    ranges        reading such parts, through a cache
    links         signed URLs

Importing this package does not import fsspec: the first request does.
"""

from barca.store.remote.catalog import holds
from barca.store.remote.connections import StoreError, call, check, disconnect, filesystem, get, put
from barca.store.remote.downloads import fetch
from barca.text.redaction import redact

__all__ = [
    "StoreError",
    "call",
    "check",
    "disconnect",
    "fetch",
    "filesystem",
    "get",
    "holds",
    "put",
    "redact",
]
