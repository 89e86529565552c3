"""Validation of the decorator arguments that are plain values.

`gpus=`, `memory=` and `resources=` say where a step can run, and are not part of its hash.
"""

import math
from collections.abc import Callable
from typing import Any

from barca.planner.nodes import Needs
from barca.settings.sizes import format_size, parse_size

_SMALLEST_FRACTION = 0.0001
_BUILT_IN_RESOURCES = ("CPU", "GPU", "memory", "object_store_memory", "bundle")


def is_whole(value: object) -> bool:
    return type(value) is int and value >= 1


def is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def is_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) and item for item in value)


_FORMATS = ("json", "pickle", "parquet", "csv")


def _is_amount(value: Any) -> bool:
    """Return whether Ray accepts this amount of a resource: whole units, or a fraction of one."""
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        return False
    return bool(value == int(value) or _SMALLEST_FRACTION <= value < 1)


def _is_resources(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(name, str) and name and name not in _BUILT_IN_RESOURCES and _is_amount(amount)
        for name, amount in value.items()
    )


NEEDS_OPTIONS: dict[str, tuple[Callable[[Any], object], str]] = {
    "gpus": (_is_amount, "a whole number, or a fraction of one GPU"),
    "memory": (parse_size, 'a size such as "8GB", or a number of bytes'),
    "resources": (
        _is_resources,
        'a dict such as {"licence": 1}. For CPUs, GPUs and memory, use weight=, gpus= and memory=',
    ),
}


PLAIN_OPTIONS: dict[str, tuple[Callable[[Any], object], str]] = {
    "name": (
        lambda v: isinstance(v, str) and v.isprintable() and v and "," not in v,
        "a string with no comma",
    ),
    "serializer": (lambda v: v in _FORMATS, "one of " + ", ".join(map(repr, _FORMATS))),
    "timeout_seconds": (
        lambda v: is_seconds(v) and v > 0,
        "a number of seconds above 0, or None for no limit",
    ),
    "retries": (lambda v: type(v) is int and v >= 0, "a whole number of attempts"),
    "retry_backoff": (is_seconds, "a number of seconds"),
    "description": (lambda v: isinstance(v, str), "a string"),
    "tags": (lambda v: isinstance(v, dict) and is_names(list(v)), "a dict with names for keys"),
    "env": (is_names, "a list of variable names"),
    "outputs": (lambda v: is_names(v) and 0 < len(v) == len(set(v)), "a list of names, each given once"),
    "weight": (is_whole, "a whole number of at least 1"),
    **NEEDS_OPTIONS,
    "deterministic": (lambda v: isinstance(v, bool), "True or False"),
    "cutoff": (lambda v: isinstance(v, bool), "True or False"),
    "isolated": (lambda v: isinstance(v, bool), "True or False"),
    "covers": (is_names, "a list of paths or glob patterns"),
    "blocking": (lambda v: isinstance(v, bool), "True or False"),
}


def needs_from(gpus: float | None, memory: str | int | None, resources: dict[str, float] | None) -> Needs:
    asked = {"GPU": gpus, "memory": memory and parse_size(memory), **(resources or {})}
    return tuple(sorted((name, float(amount)) for name, amount in asked.items() if amount))


def needs_text(needs: Needs) -> str:
    """Format resources as the decorator arguments that request them."""
    asked = dict(needs)
    words = [f"gpus={asked.pop('GPU'):g}"] if "GPU" in asked else []
    words += [f'memory="{format_size(asked.pop("memory"))}"'] if "memory" in asked else []
    own = ", ".join(f'"{name}": {amount:g}' for name, amount in asked.items())
    return ", ".join([*words, f"resources={{{own}}}"] if own else words)
