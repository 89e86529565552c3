"""Putting bytes into the object store for the nodes to fetch."""

from collections.abc import Iterable, Iterator
from functools import partial

from barca.runtime.cluster.protocol import Blob

_PIECE = 32 << 20


def pieces_of(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, _PIECE), b"")


def post(pieces: Iterable[bytes]) -> Blob:
    from hashlib import sha256

    import ray

    content, references = sha256(), []
    for piece in pieces:
        content.update(piece)
        references.append(ray.put(piece))
    return Blob(content.hexdigest(), references)
