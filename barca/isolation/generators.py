"""Restoring random generators: a seeded one starts each step in the same state, an unseeded one does not."""

import os
import random
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, proxy

from barca.isolation import settings
from barca.isolation.settings import Setting, changing
from barca.tracking.hooks.patching import Hook

_DAY = 86_400
_seeded: WeakSet[random.Random] = WeakSet()
_entropy: set[int] = set()
"""What `secrets.randbits` gave to the project's imports. numpy asks it for want of a seed."""


def _is_fixed(seed: object) -> bool:
    """Return whether another process would use the same seed, unlike the time of day or system entropy."""
    if not isinstance(seed, int | float):
        return seed is not None
    now = time.time()
    is_time = any((now - _DAY) * unit < seed < (now + 1) * unit for unit in (1, 10**3, 10**6, 10**9))
    return not (is_time or seed in _entropy)


class _SharedGenerator(Setting):
    """A global generator. Its value is its state, or None while it has no fixed seed."""

    def __init__(self) -> None:
        self._is_seeded, self._was_seeded = False, True

    def read(self) -> Any:
        return self._state() if self._is_seeded else None

    def write(self, value: Any) -> None:
        self._is_seeded = value is not None
        self._set_state(value)

    def advances(self, value: Any) -> bool:
        return value is not None

    def seeding(self, *arguments: object, **keywords: object) -> None:
        changing(self)
        self._is_seeded = _is_fixed(next(iter((*arguments, *keywords.values())), None))

    def saving(self, *_: object, **__: object) -> None:
        self._was_seeded = self._is_seeded

    def loading(self, *_: object, **__: object) -> None:
        """Code that saves the state, seeds and puts the state back leaves the generator as it was."""
        changing(self)
        self._is_seeded = self._was_seeded

    def _state(self) -> Any:
        raise NotImplementedError

    def _set_state(self, state: Any) -> None:
        raise NotImplementedError


class _Python(_SharedGenerator):
    def __init__(self, generator: Any) -> None:
        super().__init__()
        self._generator = generator

    def _state(self) -> Any:
        with suppress(ReferenceError):  # it was a function's own, and is gone
            return self._generator.getstate()

    def _set_state(self, state: Any) -> None:
        with suppress(ReferenceError):
            if state is None:
                self._generator.seed(int.from_bytes(os.urandom(16)))
            else:
                self._generator.setstate(state)


class _Numpy(_SharedGenerator):
    def _state(self) -> Any:
        name, key, *rest = sys.modules["numpy.random"].get_state()
        return name, tuple(key.tolist()), *rest

    def _set_state(self, state: Any) -> None:
        if state is None:
            sys.modules["numpy.random"].seed(memoryview(os.urandom(16)).cast("I").tolist())
        else:
            sys.modules["numpy.random"].set_state(state)


class _Torch(_SharedGenerator):
    """PyTorch's generator. Restoring it also gives the GPUs their seed again, as `manual_seed` does."""

    def _state(self) -> Any:
        torch = sys.modules["torch"]
        return torch.initial_seed(), bytes(torch.get_rng_state().tolist())

    def _set_state(self, state: Any) -> None:
        torch = sys.modules["torch"]
        torch.manual_seed(state[0] if state else int.from_bytes(os.urandom(7)))
        if state:
            torch.set_rng_state(torch.frombuffer(bytearray(state[1]), dtype=torch.uint8))


_PYTHON, _NUMPY, _TORCH = _Python(vars(random)["_inst"]), _Numpy(), _Torch()
BY_MODULE: dict[str, Setting] = {"random": _PYTHON, "numpy.random": _NUMPY, "torch": _TORCH}
_reseeded: WeakKeyDictionary[random.Random, _Python] = WeakKeyDictionary()


def _seed_instance(generator: random.Random, a: object = None, *_: object, **__: object) -> None:
    """Track the seeding of a `random.Random`, also one that a library such as Faker keeps to itself."""
    if sys._getframe(2).f_code.co_name != "__init__" and generator not in _seeded:
        _reseeded.setdefault(generator, _Python(proxy(generator))).seeding(a)
    elif _is_fixed(a):
        _seeded.add(generator)


def restorer(value: Any) -> Callable[[], object] | None:
    """Return a function that restores a seeded generator to its present state, or None for other values."""
    kind = type(value)
    if issubclass(kind, random.Random):
        return partial(value.setstate, value.getstate()) if value in _seeded else None
    if kind.__name__ == "Generator" and kind.__module__.startswith("torch"):
        return partial(value.set_state, value.get_state())
    if kind.__name__ not in ("Generator", "RandomState") or not kind.__module__.startswith("numpy.random"):
        return None
    seeds = value._bit_generator.seed_seq  # None after a seed of the old kind
    if seeds is not None and not _is_fixed(seeds.entropy):
        return None
    if kind.__name__ == "RandomState":
        return partial(value.set_state, value.get_state(legacy=False))
    return partial(setattr, value.bit_generator, "state", value.bit_generator.state)


def note_entropy() -> None:
    """Record the seeds that numpy takes from the system, so that they do not count as fixed."""
    import secrets

    randbits = secrets.randbits

    def noting(k: int) -> int:
        bits = randbits(k)
        if settings.listener.is_importing and k >= 32:
            _entropy.add(bits)
        return bits

    noting.__module__, noting.__qualname__ = "secrets", "randbits"
    for module in filter(None, map(sys.modules.get, ("secrets", "numpy.random.bit_generator"))):
        vars(module)["randbits"] = noting


HOOKS = [
    Hook("random", "seed", _PYTHON.seeding),
    Hook("random", "getstate", _PYTHON.saving),
    Hook("random", "setstate", _PYTHON.loading),
    Hook("random", "Random.seed", _seed_instance),
    Hook("numpy.random", "seed", _NUMPY.seeding),
    Hook("numpy.random", "get_state", _NUMPY.saving),
    Hook("numpy.random", "set_state", _NUMPY.loading),
    Hook("torch.random", "manual_seed seed", _TORCH.seeding),
    Hook("torch.random", "get_rng_state", _TORCH.saving),
    Hook("torch.random", "set_rng_state", _TORCH.loading),
]
