"""Access paths such as `CONFIG.options["depth"]`, and the objects that they lead to now.

Following a path runs none of the user's code.
"""

import functools
import gc
import inspect
import sys
import threading
from collections import deque, namedtuple
from collections.abc import Callable, Iterable
from itertools import islice
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from barca.tracking.importing import is_users

MISSING: Any = object()
ANY: Any = ...
"""As a key: one that is computed."""
ATTRIBUTE, ITEM, RESULT = ".", "[]", "()"
Step = tuple[str, Any]
Cache = type(functools.cache(len))
FIELDS = (MemberDescriptorType, GetSetDescriptorType, type(vars(namedtuple("Pair", "a b"))["a"]))
_LONGEST = 6
_MOST_WRAPS = 2
_INDEXERS = ("loc", "iloc", "at", "iat", "flat", "T")
_AXES = ("index", "columns")


class Root:
    """The object at which an access path starts. It compares by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Root) and other.value is self.value


class Path(NamedTuple):
    root: Root
    steps: tuple[Step, ...] = ()
    wraps: int = 0  # how many new containers are around it, as in `[x]`


Paths = frozenset[Path]
"""What an expression may be. Objects that the step made itself have no path."""
NOWHERE: Paths = frozenset()


class Instance(NamedTuple):
    """Stands for a new object of a class, whose attributes may be the class's."""

    cls: type


def to(value: Any, *steps: Step) -> Paths:
    return frozenset([Path(Root(value), steps)])


def inside(paths: Paths, kind: str = ITEM, key: Any = ANY) -> Paths:
    """Return the paths to an item or attribute of any of these."""
    return frozenset(
        Path(root, steps, wraps - 1) if wraps else Path(root, (*steps, (kind, key)))
        for root, steps, wraps in paths
        if (kind == ITEM if wraps else len(steps) < _LONGEST)
    )


def wrapped(paths: Paths) -> Paths:
    """Return the paths for a new container that holds these."""
    return frozenset(Path(root, steps, wraps + 1) for root, steps, wraps in paths if wraps < _MOST_WRAPS)


def resolve(
    path: Path, limit: int | None = None, passing: Callable[[Any, Step], object] | None = None
) -> list[Any]:
    """Return the objects that a path leads to, at most `limit` per level. `passing` sees each object on the
    way.
    """
    found = [] if path.wraps else [path.root.value]
    for step in path.steps:
        for each in found if passing else ():
            assert passing
            passing(each, step)
        found = list(islice((child for each in found for child in _children(each, *step)), limit))
    return found


def attribute(owner: Any, name: str) -> Any:
    """Return an attribute as it is stored, without binding a method or calling a property."""
    kind = type(owner)
    if kind is Instance:
        return owner.cls if name == "__class__" else attribute(owner.cls, name)
    if issubclass(kind, ModuleType) and name != "__dict__":
        return vars(owner).get(name, MISSING)
    if kind is threading.local:
        return vars(owner) if name == "__dict__" else vars(owner).get(name, MISSING)
    found = inspect.getattr_static(owner, name, MISSING)
    if isinstance(found, FIELDS) and not issubclass(kind, type):
        try:
            return found.__get__(owner)
        except (AttributeError, ValueError):  # an empty slot or cell
            return MISSING
    return found


def library_kind(value: Any) -> str:
    """Return `array`, `pandas` or `polars` for those libraries' data, and otherwise an empty string."""
    for kind, module, names in (
        ("array", "numpy", ("ndarray",)),
        ("pandas", "pandas", ("DataFrame", "Series")),
        ("polars", "polars", ("DataFrame", "Series")),
    ):
        known = vars(sys.modules[module]) if module in sys.modules else {}
        if any(issubclass(type(value), known.get(name, ())) for name in names):
            return kind
    return ""


def is_project_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType) and is_users(vars(value).get("__file__") or "")


def is_project_class(cls: type) -> bool:
    return is_project_module(sys.modules.get(cls.__module__))


def _children(owner: Any, kind: str, key: Any) -> Iterable[Any]:
    cls = type(owner)
    if cls in (str, int, float, bool, type(None)):
        return ()
    if kind == RESULT:
        return _cached_values(owner) if cls is Cache else [Instance(owner)] if issubclass(cls, type) else ()
    if kind == ATTRIBUTE:
        if (key in _INDEXERS and library_kind(owner)) or (key in _AXES and library_kind(owner) == "pandas"):
            return [owner]
        found = MISSING if key is ANY else attribute(owner, key)
    elif issubclass(cls, dict):
        if key is ANY:
            return list(dict.values(owner)) if len(owner) < 64 else dict.values(owner)
        found = dict.get(owner, key, MISSING)
    elif issubclass(cls, list | tuple | set | frozenset | deque) and cls is not Instance:
        return owner  # type: ignore[no-any-return]
    else:
        found = owner if library_kind(owner) == "array" else MISSING  # a part of an array is a view of it
    return () if found is MISSING else [found]


def _cached_values(cache: Any) -> list[Any]:
    """Return the values in a `functools` cache, which a bounded and an unbounded one store differently."""
    held = [each for each in gc.get_referents(cache) if not callable(each) and each is not vars(cache)]
    *linked, entries = [each for each in held if type(each) is not object]
    return list(entries.values()) if cache.cache_parameters()["maxsize"] is None else linked
