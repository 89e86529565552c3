"""Packs: many small artifacts in one object, since a request costs more than they do.

A pack is an ordinary ZIP file, `<artifacts>/.packs/<digest>.zip`, whose members have the names that
they would have as objects. No node's folder starts with a dot.
"""

import io
from collections.abc import Iterable

from barca.planner.hashing import bytes_digest

FOLDER = ".packs"
SMALL = 64 << 10
"""A larger artifact is always an object of its own."""
MAX_MEMBERS = 500
MAX_BYTES = 4 << 20
TAIL = 256 << 10
"""The list of members lies within this many bytes of a pack's end."""


def build(members: dict[str, bytes]) -> tuple[str, bytes]:
    """Return the name and the bytes of a pack with these members."""
    from zipfile import ZipFile, ZipInfo

    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as pack:
        for name, data in members.items():
            pack.writestr(ZipInfo(name), data)
    return f"{bytes_digest(buffer.getvalue())[:32]}.zip", buffer.getvalue()


def names(tail: bytes) -> list[str]:
    """List a pack's members from its last bytes. A damaged pack has none."""
    from zipfile import ZipFile

    try:
        return ZipFile(io.BytesIO(tail)).namelist()
    except Exception:  # damage shows as any of half a dozen errors
        return []


def read(data: bytes, wanted: Iterable[str]) -> dict[str, bytes]:
    """Return the wanted members of a pack, leaving out any that cannot be read."""
    from contextlib import suppress
    from zipfile import ZipFile

    members = {}
    with suppress(Exception), ZipFile(io.BytesIO(data)) as pack:
        for name in wanted:
            with suppress(Exception):
                members[name] = pack.read(name)
    return members
