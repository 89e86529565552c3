"""Naming, writing and verifying artifacts, the files that hold results.

A file is named by its run hash and the start of its content's digest, so a name always means the same bytes
and a refresh never overwrites what someone is reading. Files are not synced to disk: their digest is
checked on reading, and one that a power cut damaged is computed again.

A small result of a node with many keys is in a pack instead, and has no file until `write_out` is called.
So read an artifact through `read_bytes` or `source`, and never by its path.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from mmap import mmap
from typing import TYPE_CHECKING

from msgspec import structs

from barca.planner.hashing import bytes_digest, digest, file_digest
from barca.planner.keys import text_of
from barca.planner.records import Artifact
from barca.store import packs
from barca.store.safe_pickle import loads_outline
from barca.store.values import EXTENSIONS, Packed, decode, large_arrays
from barca.system.files import StagedFile, write_bytes

if TYPE_CHECKING:  # it brings in the planner, which a caller that only reads a result does without
    from barca.planner.nodes import Node

_SMALL = 4096
"""A smaller result is always read to be checked, and may be packed. If it is JSON, it is described only when
`status` asks."""
_PLAIN_NODE = re.compile(r"[a-z0-9_]+(?:[.-][a-z0-9_]+)*")
_PLAIN_KEY = re.compile(r"[a-z0-9.+-]+(?<!\.)")
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]+")
_MAX_PLAIN = 100


class Damaged(Exception):
    """An artifact is missing, or is not the file that was recorded."""

    def __init__(self, artifact: Artifact) -> None:
        self.path = artifact.path


def node_folder(state_folder: str, node_id: str, nodes: Mapping[str, "Node"]) -> str:
    """Return a node's folder: `pipeline.py--sales` for `pipeline.py:sales`. An unsafe name gets a digest."""
    pieces = node_id.replace("/", ":").split(":")
    name = "--".join(pieces)
    plain = node_id.count(":") == (len(pieces) > 1) and all(map(_PLAIN_NODE.fullmatch, pieces))
    if not plain or len(name) > _MAX_PLAIN or _looks_like_a_key(nodes[node_id], nodes):
        name = _with_digest(name, node_id)
    return f"{state_folder}/artifacts/{name}"


def _looks_like_a_key(node: "Node", nodes: Mapping[str, "Node"]) -> bool:
    """Return whether a node's folder could be that of another's key, as `sales_k_a` is for `sales`."""

    def start(each: "Node") -> str:
        return f"{each.id}_{min(each.dimensions).lower()}_" if each.dimensions else each.id

    shorter = (nodes.get(node.id[:end]) for end, letter in enumerate(node.id) if letter == "_")
    return any(
        start(node).startswith(start(other)) or (node.dimensions and start(other).startswith(start(node)))
        for other in shorter
        if other and other.dimensions
    )


def key_suffix(dimensions: tuple[str, ...], parts: tuple[object, ...]) -> str:
    """Return what a partition key adds to its node's folder name, such as `_region_emea`.

    Only lower-case ASCII without `_` is left as it is. Anything else could collide with another key on a
    filesystem that folds case or Unicode forms, so it gets a digest.
    """
    suffix, is_plain = "", True
    for position, part in enumerate(parts):
        suffix += f"_{dimensions[position]}_{(text := part if type(part) is str else text_of(part))}"
        is_plain = is_plain and _PLAIN_KEY.fullmatch(text) is not None
    if is_plain and len(suffix) <= _MAX_PLAIN and suffix.isascii():
        return suffix
    return _with_digest(suffix, repr([part if type(part) is str else text_of(part) for part in parts]))


def _with_digest(name: str, *identity: str) -> str:
    return f"{_UNSAFE.sub('-', name)[:60].lstrip('.')}~{digest(*identity)[:16]}"


def write(
    root: str, folder: str, run_hash: str, packed: Packed, writer: packs.Writer | None = None
) -> Artifact:
    """Write a value as an artifact in `folder`, which is relative to `root`.

    With a `writer`, small JSON or a small pickle goes into a pack.
    """
    data, extension = packed.data, EXTENSIONS[packed.format]
    if writer and data and len(data) < _SMALL and packed.format in packs.FORMATS:
        content, shape = bytes_digest(data), None if packed.format == "json" else packed.shape()
        path = f"{folder}/{run_hash}{content[:16]}{extension}"
        artifact = Artifact(path, packed.format, len(data), content, 0, shape, writer.pack_for(len(data)))
        writer.append(root, artifact, data)
        return artifact
    is_new_folder = _make_folder(f"{root}/{folder}")
    if data is None:
        with StagedFile(f"{root}/{folder}/{run_hash}") as staged:
            content = packed.write(staged.path)
            path = f"{folder}/{run_hash}{content[:16]}{extension}"
            commit(staged, f"{root}/{path}")
    else:
        content = bytes_digest(data)
        path = f"{folder}/{run_hash}{content[:16]}{extension}"
        (_write_unstaged if is_new_folder else _write_staged)(f"{root}/{path}", data)
    if packed.format == "json" and packed.nbytes < _SMALL:
        return Artifact(path, "json", packed.nbytes, content, 0, None)
    link_to_equal(root, path, content)
    status = os.stat(f"{root}/{path}")
    return Artifact(path, packed.format, status.st_size, content, status.st_ctime_ns, packed.shape())


def link_to_equal(root: str, path: str, content: str) -> None:
    """Replace a new, large pickle by a hard link to an equal one of its environment, if there is one.

    That outdates the other's stamp, so tables are left alone: a reader of a pickle digests it in any case.
    """
    own = f"{root}/{path}"
    if not path.endswith(EXTENSIONS["pickle"]) or os.path.getsize(own) < large_arrays.MAPPED:
        return
    note = f"{os.path.dirname(os.path.dirname(own))}/.equal/{content}"  # holds the latest such path
    with suppress(OSError, ValueError), open(note) as file, StagedFile(own) as staged:
        if (other := file.read()) != path:
            os.link(f"{root}/{other}", staged.path)
            if file_digest(staged.path) == content:
                os.utime(staged.path)  # or eviction would not wait for its record
                staged.commit()
    with suppress(OSError):
        restore(note, path.encode())


def _make_folder(directory: str) -> bool:
    """Create a folder if need be, and return True only if it is certainly new."""
    try:
        os.mkdir(directory)
    except FileExistsError:
        return False
    except FileNotFoundError:
        os.makedirs(directory, exist_ok=True)
        return False
    return True


def _write_unstaged(path: str, data: bytes) -> None:
    """Write straight into a new folder, where there is no reader. A rename would add a fifth to the cost."""
    try:
        write_bytes(path, data)
    except BaseException:
        with suppress(OSError):
            os.unlink(path)
        raise


def _write_staged(path: str, data: bytes) -> None:
    with StagedFile(path) as staged:
        write_bytes(staged.path, data)
        commit(staged, path)


def commit(staged: StagedFile, path: str) -> None:
    """Make a staged file the artifact at `path`. A directory there is not Barca's, and is moved aside."""
    try:
        staged.commit(path)
    except IsADirectoryError:
        os.replace(path, f"{path}.moved-aside.{os.getpid()}")
        staged.commit(path)


def restore(path: str, data: bytes) -> None:
    """Put back a file whose bytes came from another machine or from the remote store."""
    _make_folder(os.path.dirname(path))
    _write_staged(path, data)


def put(root: str, artifact: Artifact, data: bytes) -> None:
    """Put an artifact's bytes where its record says that they are: in its pack, or else in its file."""
    if artifact.pack:
        packs.append(root, artifact, data)
    else:
        restore(f"{root}/{artifact.path}", data)


def write_out(root: str, artifact: Artifact) -> bool:
    """Give a packed artifact its file, for someone who is told its path. Return whether one was written."""
    if not (data := _from_pack(root, artifact)):
        return False
    path = f"{root}/{artifact.path}"
    if _make_folder(os.path.dirname(path)):
        _write_unstaged(path, data)
    elif _has_file(root, artifact, True):
        return False
    else:
        _write_staged(path, data)
    return True


def _from_pack(root: str, artifact: Artifact) -> bytes | None:
    return packs.find(packs.read(f"{root}/{packs.path_of(artifact)}"), artifact) if artifact.pack else None


def exists(root: str, artifact: Artifact) -> bool:
    """Return whether an artifact is on this disk, without reading a file of its own."""
    return bool(_from_pack(root, artifact)) or os.path.isfile(f"{root}/{artifact.path}")


def source(root: str, artifact: Artifact, thorough: bool = False) -> str | bytes:
    """Return what `values.load` takes: a packed artifact's bytes, or else its path. Raises `Damaged`."""
    if data := _from_pack(root, artifact):
        return data
    if not _has_file(root, artifact, thorough):
        raise Damaged(artifact)
    return f"{root}/{artifact.path}"


def read_bytes(root: str, artifact: Artifact) -> bytes:
    """Return an artifact's content, or raise `Damaged` if it does not have the recorded digest."""
    if data := _from_pack(root, artifact):
        return data
    try:
        with open(f"{root}/{artifact.path}", "rb", buffering=0) as file:
            data = file.read()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise Damaged(artifact) from None
    if bytes_digest(data) != artifact.digest:
        raise Damaged(artifact)
    return data


def may_be_mapped(artifact: Artifact) -> bool:
    return artifact.format == "pickle" and artifact.size >= large_arrays.MAPPED


def map_arrays(root: str, artifact: Artifact) -> tuple[mmap | None, Artifact]:
    """Return a verified map of a pickle, if it has large arrays, and the artifact with its present stamp."""
    try:
        with open(f"{root}/{artifact.path}", "rb", buffering=0) as file:
            stamp, mapped = os.fstat(file.fileno()).st_ctime_ns, large_arrays.map_file(file)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise Damaged(artifact) from None
    if mapped and sha256(mapped).hexdigest() != artifact.digest:
        raise Damaged(artifact)
    return mapped, structs.replace(artifact, stamp=stamp)


def read_outline(root: str, artifact: Artifact) -> object:
    """Return a value that is no table as plain data, running no code. Raises `Damaged` or `NotPlain`."""
    if artifact.format == "json":
        return decode(read_bytes(root, artifact), "json", None)
    if artifact.format != "files":
        return loads_outline(read_bytes(root, artifact))
    from barca.store.values.folders import pickle_in

    if not intact(root, artifact):
        raise Damaged(artifact)
    return loads_outline(pickle_in(f"{root}/{artifact.path}"))


def intact(root: str, artifact: Artifact, thorough: bool = False) -> bool:
    """Return whether an artifact is on this disk with the recorded content.

    A file's change time cannot be set back, so a large file with the recorded time is read only if
    `thorough`.
    """
    return bool(_from_pack(root, artifact)) or _has_file(root, artifact, thorough)


def _has_file(root: str, artifact: Artifact, thorough: bool) -> bool:
    path = f"{root}/{artifact.path}"
    try:
        status = os.stat(path)
        if status.st_size != artifact.size:
            return False
        trusted = status.st_ctime_ns == artifact.stamp and not thorough and artifact.size >= _SMALL
        return trusted or file_digest(path) == artifact.digest
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False
