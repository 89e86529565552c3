"""Grouping the keys that have to run into calls of a `batch=` function, in key order."""

from collections.abc import Callable
from typing import Any

from barca import markers
from barca.errors import UsageError
from barca.planner.keys import text_of
from barca.planner.node_state import NodeState
from barca.planner.nodes import Expression
from barca.runtime.probe import Unanswered

Ask = Callable[..., Any]
_FIX = (
    "Give batches() groups that hold each key once, or batches_by() a function from a "
    "key to a string or integer."
)


def group(
    state: NodeState, indexes: list[int], batch: int | str | markers.batches | Expression, ask: Ask
) -> list[list[int]]:
    node, keys = state.node, state.keys
    if isinstance(batch, int | str):
        return _cut(indexes, batch if isinstance(batch, int) else None)
    owner = f"{node.place}: batch= of {node.name}"
    if isinstance(batch, markers.batches):
        return _named_groups(state, indexes, list(batch.groups), batch.strict, owner)
    several = len(keys.dimensions) > 1
    given = [
        dict(zip(keys.dimensions, keys.values[i], strict=True)) if several else keys.values[i]
        for i in indexes
    ]
    try:
        kind, answer, option = ask("batches", node.module, batch.text, given)
    except Unanswered as error:
        raise UsageError(f"{owner} failed: {error}", _FIX) from None
    if kind == "groups":
        return _named_groups(state, indexes, answer, option, owner)
    if option is not None and (type(option) is not int or option < 1):
        raise UsageError(f"{owner} has max_size={option!r}", "Make it a whole number of at least 1.")
    by_label: dict[Any, list[int]] = {}
    for index, label in zip(indexes, answer, strict=True):
        if type(label) not in (str, int):
            raise UsageError(f"{owner} gave the label {label!r} for {keys.label(index)}", _FIX)
        by_label.setdefault(label, []).append(index)
    return [call for members in by_label.values() for call in _cut(members, option)]


def _cut(indexes: list[int], size: int | None) -> list[list[int]]:
    size = size or len(indexes) or 1
    return [indexes[start : start + size] for start in range(0, len(indexes), size)]


def _named_groups(
    state: NodeState, indexes: list[int], groups: list[Any], strict: bool, owner: str
) -> list[list[int]]:
    group_of: dict[tuple[str, ...], int] = {}
    for number, members in enumerate(groups):
        if not isinstance(members, list | tuple | set | frozenset | range):
            raise UsageError(f"{owner} has {members!r} for a group, which is no list of keys", _FIX)
        if not members:
            raise UsageError(f"{owner} has an empty group", _FIX)
        for key in members:
            parts = (
                [key[name] for name in sorted(key)]
                if isinstance(key, dict)
                else key
                if isinstance(key, tuple | list)
                else [key]
            )
            if group_of.setdefault(tuple(map(text_of, parts)), number) != number:
                raise UsageError(f"{owner} has the key {key!r} in two groups", _FIX)
    calls: dict[int, list[int]] = {}
    for index in indexes:
        found = group_of.get(tuple(map(text_of, state.keys.parts(index))))
        if found is None and strict:
            raise UsageError(
                f"{owner} is strict, and {state.keys.label(index)} is in no group", "Add it to one."
            )
        calls.setdefault(-1 - index if found is None else found, []).append(index)
    return list(calls.values())
