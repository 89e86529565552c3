"""Block digests, which let a part of an object be checked without the rest.

A large parquet artifact has a companion, `<artifacts>/.blocks/<name>`: the artifact's digest,
followed by a short digest of each block.
"""

from hashlib import sha256

from barca.planner.records import Artifact

FOLDER = ".blocks"
SIZE = 16 << 10
_WORTHWHILE = 512 << 10
"""A smaller file is quicker to download than to read in parts."""
_HEADER, _DIGEST = 64, 16


def is_read_in_ranges(artifact: Artifact) -> bool:
    return artifact.format == "parquet" and artifact.size >= _WORTHWHILE


def digests_of(path: str) -> bytes:
    """Compute the content of a file's companion object."""
    whole, parts = sha256(), []
    with open(path, "rb") as file:
        while block := file.read(SIZE):
            whole.update(block)
            parts.append(sha256(block).digest()[:_DIGEST])
    return whole.hexdigest().encode() + b"".join(parts)


def describe(digests: bytes, artifact: Artifact) -> bool:
    """Return whether these block digests are complete, and are those of this artifact."""
    count = -(-artifact.size // SIZE)
    return digests[:_HEADER] == artifact.digest.encode() and len(digests) == _HEADER + count * _DIGEST


def matches(digests: bytes, number: int, block: bytes) -> bool:
    """Return whether a block has the digest that is listed for its number."""
    return digests.startswith(sha256(block).digest()[:_DIGEST], _HEADER + number * _DIGEST)
