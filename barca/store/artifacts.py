"""Artifact files: where they go, and writing them so that no reader sees a part of one.

A file is named by its run hash and the start of its content's digest, so a name always means the
same bytes and a refresh never overwrites what someone is reading. Files are not synced to disk:
their digest is checked on reading, and one that a power cut damaged is computed again.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from barca.planner.hashing import bytes_digest, digest, file_digest
from barca.planner.keys import text_of
from barca.planner.records import Artifact
from barca.store.values import EXTENSIONS, Packed

if TYPE_CHECKING:  # it brings in the planner, which a caller that only reads a result does without
    from barca.planner.nodes import Node

_SMALL = 4096
"""A smaller file is always read to be checked. If it is JSON, it is described only when `status` asks."""
_PLAIN_NODE = re.compile(r"[a-z0-9_]+(?:[.-][a-z0-9_]+)*")
_PLAIN_KEY = re.compile(r"[a-z0-9.+-]+(?<!\.)")
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]+")
_MAX_PLAIN = 100


class Damaged(Exception):
    """An artifact is missing, or is not the file that was recorded."""

    def __init__(self, artifact: Artifact) -> None:
        self.path = artifact.path


def node_folder(state_folder: str, node_id: str, nodes: Mapping[str, "Node"]) -> str:
    """`pipeline.py:sales` is `pipeline.py--sales`. A name that would not survive gets a digest."""
    pieces = node_id.replace("/", ":").split(":")
    name = "--".join(pieces)
    plain = node_id.count(":") == (len(pieces) > 1) and all(map(_PLAIN_NODE.fullmatch, pieces))
    if not plain or len(name) > _MAX_PLAIN or _looks_like_a_key(nodes[node_id], nodes):
        name = _marked(name, node_id)
    return f"{state_folder}/artifacts/{name}"


def _looks_like_a_key(node: "Node", nodes: Mapping[str, "Node"]) -> bool:
    """Whether its folder could be that of another node's key, as `sales_k_a` is for `sales` by `k`."""

    def start(each: "Node") -> str:
        return f"{each.id}_{min(each.dimensions).lower()}_" if each.dimensions else each.id

    shorter = (nodes.get(node.id[:end]) for end, letter in enumerate(node.id) if letter == "_")
    return any(
        start(node).startswith(start(other)) or (node.dimensions and start(other).startswith(start(node)))
        for other in shorter
        if other and other.dimensions
    )


def key_suffix(dimensions: tuple[str, ...], parts: tuple[object, ...]) -> str:
    """What a key adds to its node's folder: `_region_emea`.

    Only lower-case ASCII without `_` is left as it is. Anything else could meet another key on a
    filesystem that folds case or Unicode forms, so it gets a digest.
    """
    texts = [part if type(part) is str else text_of(part) for part in parts]
    suffix = "".join([f"_{dimension}_{text}" for dimension, text in zip(dimensions, texts, strict=True)])
    if len(suffix) <= _MAX_PLAIN and all(map(_PLAIN_KEY.fullmatch, texts)) and suffix.isascii():
        return suffix
    return _marked(suffix, repr(texts))


def _marked(name: str, *identity: str) -> str:
    return f"{_UNSAFE.sub('-', name)[:60].lstrip('.')}~{digest(*identity)[:16]}"


def write(root: str, folder: str, run_hash: str, packed: Packed) -> Artifact:
    directory, data = f"{root}/{folder}", packed.data
    content = "" if data is None else bytes_digest(data)

    def name() -> str:
        return f"{run_hash}{content[:16]}{EXTENSIONS[packed.format]}"

    # In a folder that did not exist, no file is being read, so the rename (a fifth of the cost) is saved.
    in_place = _make_folder(directory) and data is not None
    staged = f"{directory}/{name()}" if in_place else f"{directory}/{run_hash}.{os.getpid()}.partial"
    try:
        if data is None:
            packed.write(staged)
            content = file_digest(staged)
        else:
            write_bytes(staged, data)
        path = f"{folder}/{name()}"
        if not in_place:
            _replace(staged, f"{root}/{path}")
    except BaseException:
        with suppress(OSError):
            os.unlink(staged)
        raise
    if packed.format == "json" and packed.nbytes < _SMALL:
        return Artifact(path, "json", packed.nbytes, content, 0, None)
    status = os.stat(f"{root}/{path}")
    return Artifact(path, packed.format, status.st_size, content, status.st_ctime_ns, packed.shape())


def _make_folder(directory: str) -> bool:
    """Whether it is new."""
    try:
        os.mkdir(directory)
    except FileExistsError:
        return False
    except FileNotFoundError:
        os.makedirs(directory, exist_ok=True)
        return False
    return True


def write_bytes(path: str, data: bytes) -> None:
    """Three system calls, where `open` makes six."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        written = os.write(descriptor, data)
        while written < len(data):
            written += os.write(descriptor, memoryview(data)[written:])
    finally:
        os.close(descriptor)


def _replace(staged: str, path: str) -> None:
    try:
        os.replace(staged, path)
    except IsADirectoryError:
        clear_the_way(path)
        os.replace(staged, path)


def clear_the_way(path: str) -> None:
    """A directory in an artifact's place is not Barca's, so it is moved and never deleted."""
    if os.path.isdir(path):
        os.replace(path, f"{path}.moved-aside.{os.getpid()}")


def restore(path: str, data: bytes) -> None:
    _make_folder(os.path.dirname(path))
    write_bytes(staged := f"{path}.{os.getpid()}.partial", data)
    _replace(staged, path)


def read_bytes(root: str, artifact: Artifact) -> bytes:
    try:
        with open(f"{root}/{artifact.path}", "rb", buffering=0) as file:
            data = file.read()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise Damaged(artifact) from None
    if bytes_digest(data) != artifact.digest:
        raise Damaged(artifact)
    return data


def intact(root: str, artifact: Artifact, thorough: bool = False) -> bool:
    """A file's change time cannot be set back, so while it stands a large file is not read."""
    path = f"{root}/{artifact.path}"
    try:
        status = os.stat(path)
        if status.st_size != artifact.size:
            return False
        trusted = status.st_ctime_ns == artifact.stamp and not thorough and artifact.size >= _SMALL
        return trusted or file_digest(path) == artifact.digest
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False
