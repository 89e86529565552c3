"""Saving and restoring the module-level objects that one node's steps may change.

Contents are compared by identity, all containers in one pass, which runs no user code and takes about 25 ns
an item. Values that a shared memo fills in are left alone.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, MutableMapping, MutableSequence, MutableSet
from contextlib import ExitStack
from functools import partial
from itertools import chain
from operator import is_
from types import ModuleType, SimpleNamespace
from typing import Any

from barca.isolation import generators, paths, restorers
from barca.isolation.accesses import FIT, METHOD, READ, Access, Found
from barca.isolation.memos import Memo
from barca.isolation.paths import ANY, ATTRIBUTE, MISSING, RESULT, Root, Step, resolve
from barca.isolation.settings import CannotRestore, SearchPath, Setting

_SMALL = 64
"""An object that the code only seems to read is compared too, up to this many items in all."""
_CONTAINERS = (dict, list, set, deque, bytearray)
_PLAIN = {*_CONTAINERS, defaultdict, OrderedDict, Counter, tuple, frozenset}
_SCALARS = (str, int, float, bool, type(None))
_END = (object(),)
_PYDANTIC_FIELDS = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
_STREAMS = ("stdin", "stdout", "stderr")
Filled = set[tuple[Root, Any, Memo]]
"""An object, a key or attribute of it, and a memo that fills that in."""


class Snapshot:
    def __init__(self, found: Found, unshared: set[Memo], seeded: set[Setting], filled: Filled) -> None:
        """`unshared` memos count as ordinary code. `seeded` are the generators that an import seeded.

        `filled` has what the memos of earlier nodes fill in, and gains this node's.
        """
        self._seeded = seeded
        self._unshared = unshared
        unshared |= found.unkeyed
        self._kept: dict[int, dict[Any, frozenset[Memo]]] = {}  # by owner and key: the memos that fill it in
        self._owners: dict[int, Any] = {}
        self._in_memos: list[Access] = []  # accesses to a value that a memo may yet fill in
        self._suspects: dict[int, set[Memo]] = {}  # by a container that only seems to be read: memos that do
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._slots: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._restorers: dict[int, restorers.Restorer] = {}  # called after every step
        self._targets = {access: self._targets_of(access) for access in found.accesses}
        while self._find_conflicts():
            pass
        self.memos = found.memos - unshared
        self.foreign = _filled_by_others(found, filled) if filled else set()
        """The memos of other nodes whose work this one would see."""
        for identity, keys in self._kept.items():
            filled.update((Root(self._owners[identity]), key, memo) for key in keys for memo in keys[key])
        ordinary = [access for access in found.accesses if access.memos <= unshared]
        for access in ordinary:
            self._note_memo_values(access)
            if access.kind == ATTRIBUTE and self._targets[access]:
                self._save_pydantic_fields(access)
            for owner, key in self._targets[access] if access.kind != READ else ():
                self._save(access.kind, owner, key)
        self._save_what_is_read(found)
        del self._targets
        self._views = [view for each, _ in self._containers.values() for view in (*_views(each), _END)]
        self._items = list(chain(*self._views, _END))
        self._views.append(_END)

    @property
    def is_empty(self) -> bool:
        return not (self._containers or self._slots or self._restorers or self._in_memos)

    def needs_restore(self) -> bool:
        """Whether `restore` has anything to do."""
        return bool(self._restorers or self._in_memos) or not self.is_unchanged()

    def is_unchanged(self) -> bool:
        for owner, name, saved in self._slots.values():
            if _stored(owner, name) is not saved:
                return False
        return not self._containers or all(map(is_, chain.from_iterable(self._views), self._items))

    def restore(self) -> None:
        """Undo the step's changes, or raise `CannotRestore` and stop sharing the memos that prevented it."""
        suspects = set() if self.is_unchanged() else self._restore_contents()
        if self._restorers:
            with ExitStack() as stack:  # each is called, even if another raises
                for restorer in self._restorers.values():
                    stack.callback(restorer)
        if suspects:
            self._unshared |= suspects
            raise CannotRestore
        if self._in_memos:
            self._check_memo_values()

    def _restore_contents(self) -> set[Memo]:
        """Restore the saved contents, and return the memos that may have made one of the changes."""
        for owner, name, saved in self._slots.values():
            if _stored(owner, name) is not saved:
                _store(owner, name, saved)
        suspects: set[Memo] = set()
        for identity, (container, saved) in self._containers.items():
            for key in self._kept.get(identity, ()):
                if (filled := dict.get(container, key, MISSING)) is not MISSING:
                    saved[key] = filled
            if not _is_same(container, saved):
                suspects.update(self._suspects.get(identity, ()))
                _refill(container, saved)
        self._items = list(chain.from_iterable(self._views))
        return suspects

    def _targets_of(self, access: Access) -> list[tuple[Any, Any]]:
        """Return the objects that the access may change, each with the key."""
        if access.kind == READ:
            return [(each, ANY) for each in resolve(access.path, 1) if self._is_seeded(each)]
        found = (each for each in resolve(access.path) if _can_change(access, each))
        return [_place(access.kind, each, access.key) for each in found]

    def _is_seeded(self, value: Any) -> bool:
        if type(value) is ModuleType:
            return generators.BY_MODULE.get(value.__name__) in self._seeded
        return generators.restorer(value) is not None

    def _find_conflicts(self) -> bool:
        """Stop sharing memos that change something which other code changes too. Return whether any did."""
        self._kept.clear()
        for access, targets in self._targets.items():
            for owner, key in targets if (memos := access.memos - self._unshared) else ():
                keys = self._kept.setdefault(id(owner), {})
                keys[key] = keys.get(key, frozenset()) | memos
                self._owners[id(owner)] = owner
        conflicting = {
            memo
            for access, targets in self._targets.items()
            if self._kept and access.memos <= self._unshared
            for owner, key in targets
            for memo in self._fillers(owner, key)
        }
        self._unshared |= conflicting
        return bool(conflicting)

    def _fillers(self, owner: Any, key: Any) -> set[Memo]:
        kept = self._kept.get(id(owner), {})
        return {m for each, memos in kept.items() if key is ANY or each is ANY or each == key for m in memos}

    def _memos_on_path(self, access: Access) -> set[Memo]:
        """Return the memos that fill in some object along the access's path."""
        memos: set[Memo] = set()

        def passing(owner: Any, step: Step) -> None:
            memos.update(self._fillers(*_place(step[0], owner, step[1])))

        if self._kept:
            resolve(access.path, _SMALL, passing)
        return memos

    def _note_memo_values(self, access: Access) -> None:
        if self._memos_on_path(access):
            self._in_memos.append(access)
            self._targets[access] = []

    def _check_memo_values(self) -> None:
        """Raise `CannotRestore` if the step changed a memoised value or drew random numbers from it."""
        for access in self._in_memos[:]:
            values = resolve(access.path, _SMALL)
            if any(map(self._is_seeded if access.kind == READ else partial(_can_change, access), values)):
                self._unshared |= self._memos_on_path(access)
                raise CannotRestore
            if self._is_filled(access):
                self._in_memos.remove(access)

    def _is_filled(self, access: Access) -> bool:
        """Return whether every memo along the access's path has run."""
        root, steps, _ = access.path
        prefixes = [Access(READ, paths.Path(root, steps[: end + 1])) for end in range(len(steps))]
        memos = self._memos_on_path(access)
        last = next(each for each in prefixes if self._memos_on_path(each) == memos)
        return any(each is not None for each in resolve(last.path, _SMALL))

    def _save(self, kind: str, owner: Any, key: Any) -> None:
        if kind == RESULT:
            self._restorers[id(owner)] = owner.cache_clear
        elif kind == FIT:
            self._restorers[id(owner)] = restorers.of_estimator(owner)
        elif library := paths.library_kind(owner):
            self._restorers.setdefault(id(owner), restorers.of_data(library, owner))
        elif kind != ATTRIBUTE and _is_opaque(owner):
            self._restorers[id(owner)] = restorers.cannot_restore
        elif issubclass(type(owner), dict) and key is not ANY and len(owner) > _SMALL:
            self._slots[id(owner), key] = owner, key, _stored(owner, key)
        elif issubclass(type(owner), _CONTAINERS):
            self._save_container(owner)
        else:
            for name in [key] if key is not ANY else [*vars(owner)]:
                self._slots[id(owner), name] = owner, name, _stored(owner, name)
            if key is ANY:
                self._restorers[id(owner)] = partial(_remove_new_attributes, owner, set(vars(owner)))

    def _save_pydantic_fields(self, access: Access) -> None:
        """Save what a pydantic model keeps outside its dict: assigned, extra and private fields."""
        for owner in resolve(access.path):
            for name in _PYDANTIC_FIELDS if hasattr(type(owner), _PYDANTIC_FIELDS[0]) else ():
                if type(fields := paths.attribute(owner, name)) in (set, dict):
                    self._save_container(fields)

    def _save_container(self, container: Any) -> None:
        if id(container) not in self._containers and ANY not in self._kept.get(id(container), ()):
            contents = (
                dict(zip(*_views(container), strict=True)) if isinstance(container, dict) else [*container]
            )
            self._containers[id(container)] = container, contents

    def _save_what_is_read(self, found: Found) -> None:
        expected, readers, values = set(self._containers), defaultdict[int, set[Memo]](set), {}
        for access in found.accesses:
            for value in resolve(access.path, 1) if access.kind == READ else ():
                readers[id(value)] |= access.memos - self._unshared
                if access.memos <= self._unshared and not (
                    self._memos_on_path(access) or _reads_library_state(access)
                ):
                    values[id(value)] = value
        for identity, value in values.items():
            for each in set(map(id, self._save_small(value))) - expected:
                self._suspects.setdefault(each, set()).update(readers[identity])

    def _save_small(self, root: Any) -> list[Any]:
        """Save a small object and everything in it, and return the objects that were visited."""
        waiting, room = [root], _SMALL
        for value in waiting:
            kind = type(value)
            if kind in _SCALARS or id(value) in self._restorers:
                continue
            if restorer := generators.restorer(value) or restorers.of_used(value):
                self._restorers[id(value)] = restorer
            elif kind in _PLAIN or (issubclass(kind, (*_CONTAINERS, tuple)) and paths.is_project_class(kind)):
                kept = self._kept.get(id(value), ())
                if len(value) <= room and ANY not in kept:
                    room -= len(value)
                    if issubclass(kind, _CONTAINERS):
                        self._save_container(value)
                    items = dict.items(value) if isinstance(value, dict) else enumerate(value)
                    waiting += [item for key, item in items if key not in kept]
                elif kind is defaultdict and not kept and id(value) not in self._containers:
                    self._restorers[id(value)] = restorers.of_defaults(value)
            elif kind is SimpleNamespace or _has_no_library_base(kind):
                waiting.append(_attributes(value))
        return waiting


def _filled_by_others(found: Found, filled: Filled) -> set[Memo]:
    places = {(owner, key): memo for owner, key, memo in filled if memo not in found.memos}
    whole = {owner: memo for (owner, _), memo in places.items()}
    seen: set[Memo | None] = set()

    def passing(owner: Any, step: Step) -> None:
        owner, key = _place(step[0], owner, step[1])
        seen.add(places.get((Root(owner), key)))

    read = (access.path for access in found.accesses if access.kind == READ)
    for path in chain(read, found.functions) if places else ():
        seen.update(whole.get(Root(each)) for each in resolve(path, 1, passing) if type(each) in _PLAIN)
    return set(filter(None, seen))


def _has_no_library_base(cls: type) -> bool:
    """Return whether all bases are the project's. A library's attributes may mirror outside state."""
    bases = [each for each in cls.__mro__[:-1] if each.__module__ not in ("abc", "typing")]
    return bool(bases) and all(map(paths.is_project_class, bases))


def _reads_library_state(access: Access) -> bool:
    """Whether it reads an attribute of a library's module or object, which changes for its own reasons."""
    owners = []

    def passing(owner: Any, step: Step) -> None:
        if step[0] == ATTRIBUTE and step[1] != "cell_contents":
            owners.append(owner.cls if type(owner) is paths.Instance else owner)

    resolve(access.path, 1, passing)
    return not all(map(_belongs_to_project, owners[-1:]))


def _belongs_to_project(owner: Any) -> bool:
    kind = type(owner)
    if issubclass(kind, ModuleType):
        return paths.is_project_module(owner)
    return kind.__name__ in ("function", "SimpleNamespace") or paths.is_project_class(
        owner if issubclass(kind, type) else kind
    )


def _attributes(value: Any) -> dict[str, Any] | None:
    found = paths.attribute(value, "__dict__")
    return found if type(found) is dict else None


def _can_change(access: Access, owner: Any) -> bool:
    kind = type(owner)
    if kind in _SCALARS or kind in (paths.Instance, SearchPath) or owner is sys.modules:
        return False
    if access.kind == ATTRIBUTE:
        return not (owner is sys and access.key in _STREAMS)  # each step is given its own
    if access.kind == FIT:
        return _attributes(owner) is not None and not issubclass(kind, ModuleType)
    if access.kind == RESULT or issubclass(kind, _CONTAINERS):
        return True
    if access.kind == METHOD:
        return issubclass(kind, MutableMapping | MutableSequence | MutableSet) and _is_opaque(owner)
    return bool(paths.library_kind(owner)) or _is_opaque(owner)


def _is_opaque(owner: Any) -> bool:
    """Whether it is a container whose contents only its library knows how to put back."""
    kind = type(owner)
    if not issubclass(kind, _CONTAINERS):
        return restorers.holds_data(owner)
    # A sorted dict, for one, keeps its keys in an attribute as well.
    return kind not in _PLAIN and not paths.is_project_class(kind) and bool(_attributes(owner))


def _place(kind: str, owner: Any, key: Any) -> tuple[Any, Any]:
    """Return the container and key that a store writes. An attribute is an item of its object's dict."""
    if paths.library_kind(owner):
        return owner, ANY
    if kind == ATTRIBUTE and (names := _attributes(owner)) is not None:
        is_field = key is not ANY and isinstance(paths.attribute(type(owner), key), paths.FIELDS)
        return owner if is_field else names, key
    return owner, key if kind == ATTRIBUTE or isinstance(owner, dict) else ANY


def _stored(owner: Any, name: str) -> Any:
    if isinstance(owner, dict):
        return dict.get(owner, name, MISSING)
    return vars(owner).get(name, MISSING) if isinstance(owner, type) else paths.attribute(owner, name)


def _store(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        dict.__delitem__(owner, name) if value is MISSING else dict.__setitem__(owner, name, value)
        return
    base: Any = type if isinstance(owner, type) else object
    base.__delattr__(owner, name) if value is MISSING else base.__setattr__(owner, name, value)


def _remove_new_attributes(owner: type, names: set[str]) -> None:
    for name in vars(owner).keys() - names:
        _store(owner, name, MISSING)


def _views(container: Any) -> tuple[Iterable[Any], ...]:
    """Return live views of a container's contents."""
    if not isinstance(container, dict):
        return (container,)
    base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
    return base.keys(container), base.values(container)


def _is_same(container: Any, saved: Any) -> bool:
    return len(container) == len(saved) and all(map(is_, chain(*_views(container)), chain(*_views(saved))))


def _refill(container: Any, saved: Any) -> None:
    base: Any = next(each for each in (OrderedDict, *_CONTAINERS) if isinstance(container, each))
    base.clear(container)
    (base.update if base in (OrderedDict, dict, set) else base.extend)(container, saved)
