"""`gpus=`, `memory=` and `resources=`, which say where a step can run and are no part of its hash."""

import math
from collections.abc import Callable
from typing import Any

from barca.planner.nodes import Needs
from barca.settings.sizes import human, parse_size

_FINEST = 0.0001
_RAYS_OWN = ("CPU", "GPU", "memory", "object_store_memory", "bundle")


def _is_amount(value: Any) -> bool:
    """Ray hands out whole units, or a part of one."""
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        return False
    return bool(value == int(value) or _FINEST <= value < 1)


def _is_resources(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(name, str) and name and name not in _RAYS_OWN and _is_amount(amount)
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


def needs_from(gpus: float | None, memory: str | int | None, resources: dict[str, float] | None) -> Needs:
    asked = {"GPU": gpus, "memory": memory and parse_size(memory), **(resources or {})}
    return tuple(sorted((name, float(amount)) for name, amount in asked.items() if amount))


def needs_text(needs: Needs) -> str:
    """As a decorator would ask for them."""
    asked = dict(needs)
    words = [f"gpus={asked.pop('GPU'):g}"] if "GPU" in asked else []
    words += [f'memory="{human(asked.pop("memory"))}"'] if "memory" in asked else []
    own = ", ".join(f'"{name}": {amount:g}' for name, amount in asked.items())
    return ", ".join([*words, f"resources={{{own}}}"] if own else words)
