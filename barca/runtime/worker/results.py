"""Turning what a function returned into a value per key, for batches, sensors and checks."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from barca.errors import NotReady
from barca.markers import OUTPUT, Failed
from barca.planner.hashing import digest
from barca.planner.keys import text_of
from barca.planner.records import Outcome
from barca.runtime.messages import NodeSpec
from barca.runtime.worker.failures import failure_of
from barca.store import values
from barca.tracking import hooks


def why_not_ready(spec: NodeSpec, returned: Any) -> str:
    """Return the reason if a sensor has raised or returned `NotReady`, and otherwise an empty string."""
    if returned is not NotReady and not issubclass(type(returned), NotReady):
        return ""
    error = returned() if returned is NotReady else returned
    if spec.kind != "sensor":
        raise values.ValueFault(
            "only a @sensor can say NotReady. Move the test to a sensor upstream."
        ) from error
    return failure_of(error).error.partition(": ")[2].strip() or "it gave no reason"


def per_key(spec: NodeSpec, keys: list[Any], returned: Any) -> list[Any]:
    """Return the value of each key of a call, or a `Failed`."""
    if spec.outputs:
        return _per_output(spec, keys, returned)
    if not spec.batched:
        return [returned]
    single, returned = len(spec.dimensions) == 1, values.drained(returned)
    if values.library_of(returned):
        return values.split(returned, list(spec.dimensions), [(key,) for key in keys] if single else keys)
    if not isinstance(returned, dict):
        raise values.ValueFault(
            f"a batch returned a {type(returned).__name__}. Return a dict of key to value, "
            f"or a table with a column for {' and '.join(spec.dimensions)}."
        )

    def text(key: Any) -> tuple[str, ...]:
        return tuple(map(text_of, key if isinstance(key, tuple) else (key,)))

    by_text, wanted = {text(key): value for key, value in returned.items()}, list(map(text, keys))
    if extra := by_text.keys() - set(wanted):
        raise values.ValueFault(
            f"a batch returned the key {','.join(min(extra))}, which it was not given. Leave it out."
        )
    return [by_text.get(key, Failed("the batch returned no result for this key")) for key in wanted]


def _per_output(spec: NodeSpec, keys: list[Any], returned: Any) -> list[Any]:
    if not isinstance(returned, dict) or returned.keys() != set(spec.outputs):
        found = (
            f"the keys {list(returned)[:20]}"
            if isinstance(returned, dict)
            else f"a {type(returned).__name__}"
        )
        raise values.ValueFault(f"it returned {found}. Return a dict with the keys {list(spec.outputs)}.")
    position = spec.dimensions.index(OUTPUT)
    return [values.drained(returned[key if len(spec.dimensions) == 1 else key[position]]) for key in keys]


def stored_value(spec: NodeSpec, value: Any, outcome: Outcome) -> Any:
    """Return the value to store. A sensor's `changed` flag goes into `outcome`."""
    if spec.kind not in ("sensor", "check"):
        return value
    flags = (bool, getattr(sys.modules.get("numpy"), "bool_", bool))  # comparing in pandas gives the second
    if spec.kind == "check":
        if value is not None and not isinstance(value, flags):
            raise values.ValueFault(
                f"it returned a value of type {type(value).__name__}. Return True or False, or use assert."
            )
        if value is not None and not value:
            raise values.ValueFault("it returned False")
        return True
    if isinstance(value, flags):
        value = (value, None)
    if type(value) is tuple and len(value) == 2 and isinstance(value[0], flags):
        changed, value = value
        outcome.unchanged = not changed
        outcome.value = os.urandom(16).hex() if changed else ""
    return value


@contextmanager
def staging_file(root: str) -> Iterator[str]:
    """Give a path for a result to be streamed to. Eviction removes what a killed worker leaves there."""
    folder = f"{root}/.barca/staging/{os.getpid()}"
    path = f"{folder}/{os.urandom(8).hex()}"
    with hooks.paused():
        os.makedirs(folder, exist_ok=True)
    try:
        yield path
    finally:
        with hooks.paused():
            with suppress(OSError):
                os.unlink(path)
            with suppress(OSError):
                os.rmdir(folder)


def value_digest(spec: NodeSpec, value: Any) -> str:
    meaning, has_own_classes = values.canonical(value)
    # The methods of the user's class come with its instances, and readers may call them.
    code = [f"{part}={each}" for part, each in sorted(spec.code.parts.items()) if part != "code"]
    return digest("value/1", meaning.hex(), *(code if has_own_classes else ()))
