"""Grouping the keys that have to run into calls of a `batch=` function, in key order."""

from collections.abc import Callable
from typing import Any

from barca import markers
from barca.errors import UsageError
from barca.planner.keys import text_of
from barca.planner.node_state import NodeState, Step
from barca.planner.nodes import Expression
from barca.planner.outputs import group_by_call
from barca.planner.plan import Plan
from barca.runtime.probe import Unanswered

Ask = Callable[..., Any]
_FIX = (
    "Give batches() groups that hold each key once, or batches_by() a function from a "
    "key to a string or integer."
)


def group_steps(plan: Plan, steps: list[Step], ask: Ask) -> list[list[Step]]:
    """Divide the due steps of one `batch=` node into calls. `ask` evaluates the user's code."""
    state, by_row = steps[0].node_state, {step.row: step for step in steps}
    batch = plan.scope.batch.get(state.node.id) or state.node.batch or 1
    return [[by_row[row] for row in call] for call in group(state, sorted(by_row), batch, ask)]


def group(
    state: NodeState, rows: list[int], batch: int | str | markers.batches | Expression, ask: Ask
) -> list[list[int]]:
    node, keys = state.node, state.keys
    if node.outputs:
        return group_by_call(keys, rows)
    if isinstance(batch, int | str):
        return _cut(rows, batch if isinstance(batch, int) else None)
    owner = f"{node.place}: batch= of {node.name}"
    if isinstance(batch, markers.batches):
        return _named_groups(state, rows, list(batch.groups), batch.strict, owner)
    several = len(keys.dimensions) > 1
    given = [
        dict(zip(keys.dimensions, keys.values[i], strict=True)) if several else keys.values[i] for i in rows
    ]
    try:
        kind, answer, option = ask("batches", node.module, batch.text, given)
    except Unanswered as error:
        raise UsageError(f"{owner} failed: {error}", _FIX) from None
    if kind == "groups":
        return _named_groups(state, rows, answer, option, owner)
    if option is not None and (type(option) is not int or option < 1):
        raise UsageError(f"{owner} has max_size={option!r}", "Make it a whole number of at least 1.")
    by_label: dict[Any, list[int]] = {}
    for row, label in zip(rows, answer, strict=True):
        if type(label) not in (str, int):
            raise UsageError(f"{owner} gave the label {label!r} for {keys.label(row)}", _FIX)
        by_label.setdefault(label, []).append(row)
    return [call for members in by_label.values() for call in _cut(members, option)]


def _cut(rows: list[int], size: int | None) -> list[list[int]]:
    size = size or len(rows) or 1
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _named_groups(
    state: NodeState, rows: list[int], groups: list[Any], strict: bool, owner: str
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
    for row in rows:
        found = group_of.get(tuple(map(text_of, state.keys.parts(row))))
        if found is None and strict:
            raise UsageError(
                f"{owner} is strict, and {state.keys.label(row)} is in no group", "Add it to one."
            )
        calls.setdefault(-1 - row if found is None else found, []).append(row)
    return list(calls.values())
