"""What to delete when `.barca/` is over its limit. No I/O.

Files are evicted in the order of what it costs to need them again, until 80% of the limit is reached:

1. leftovers, which nothing names: free;
2. superseded results, oldest first: a recompute, if code and inputs ever return to that state;
3. local copies of what the remote store holds, least recently read first: a download;
4. current results, least recently read first: a recompute.

Never deleted: a file that is `kept`, as a tagged one is, or a result of a Manual or `keep=True` asset that
the store does not hold. While another command is using `.barca/`, only superseded results go, and leftovers
that no run could be writing.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from enum import IntEnum

from msgspec import Struct

from barca.planner.records import Artifact

TIERS = ("leftovers", "superseded", "store_held", "current")


class Kind(IntEnum):
    """What a file is, in the order of eviction."""

    STAGING = 0
    MOVED_ASIDE = 1
    UNRECORDED = 2
    SQL_COPY = 3
    RANGES = 4
    SUPERSEDED = 5
    STORE_HELD = 6
    CURRENT = 7

    @property
    def tier(self) -> str:
        return TIERS[max(0, self - Kind.RANGES)]

    @property
    def needs_exclusive_lock(self) -> bool:
        """Whether another command could be reading such a file, or be about to record it."""
        return self in (Kind.STAGING, Kind.UNRECORDED, Kind.STORE_HELD, Kind.CURRENT)


class Folder(Struct, gc=False):
    """A node's or a key's folder, which is deleted with its last file."""

    path: str
    size: int
    entries: int


class Pack(Folder, gc=False):
    """A pack, whose members are evicted like the files of a folder. `size` is the rest of its last block."""

    stamp: int
    items: "list[Item]"


class Item(Struct, gc=False):
    """A file, a member of a pack, or a folder that is deleted as a whole."""

    path: str  # relative to the project root
    kind: Kind
    size: int
    used: float  # when it was last written or, if it is a current result, read
    stamp: int = 0  # its modification time when it was found, which removing a link to it does not change
    kept: bool = False
    folder: Folder | None = None
    links: Folder | None = None  # of a file with several names: its space, which goes with the last of them
    home: str = ""  # the state folder of its environment
    node: str = ""
    key: str = ""
    records: list[int] = []
    artifact: Artifact | None = None


def target_of(limit: int | None) -> int | None:
    """Return the size down to which files are evicted."""
    return None if limit is None else limit * 4 // 5


def choose(
    items: Iterable[Item], size: int, limit: int | None, alone: bool, is_pin: Callable[[Item], bool]
) -> list[tuple[Item, int]]:
    """Return the items to evict, each with the bytes that it frees.

    With no limit, all but current results.
    """
    target, chosen, taken = target_of(limit), [], Counter[str]()
    for item in sorted(items, key=lambda item: (item.kind, item.used, item.records, item.path)):
        if item.kind > Kind.SUPERSEDED if target is None else size <= target:
            break
        if item.kept or (item.kind.needs_exclusive_lock and not alone):
            continue
        if item.kind >= Kind.STORE_HELD and is_pin(item):
            continue
        freed = item.size
        for shared in (item.folder if alone else None, item.links):
            if shared:
                taken[shared.path] += 1
                freed += shared.size if taken[shared.path] == shared.entries else 0
        chosen.append((item, freed))
        size -= freed
    return chosen
