"""`parallel` and `parallel_map`, which run calls on other workers from inside a step."""

from __future__ import annotations

from barca import current_worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any, TypeVar

    T = TypeVar("T")


class ParallelError:
    """Replaces the result of a branch that raised, timed out or crashed."""

    def __init__(self, error: str) -> None:
        self.error = error

    def __repr__(self) -> str:
        return f"ParallelError({self.error!r})"


def call_in_turn(calls: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run the calls one after another in this process, as `parallel` does outside a run."""
    import traceback

    results = []
    for call in calls:
        try:
            results.append(call())
        except Exception as error:
            results.append(ParallelError(f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))
    return results


in_barcas_process = False
"""Whether it is Barca that imports the project in this process, and calls its steps."""


def parallel(*calls: Callable[[], T]) -> list[T | ParallelError]:
    """Run each call, usually a `functools.partial` of a task, on a worker. Results keep their order."""
    for call in calls:
        if not callable(call):
            raise TypeError(
                f"parallel() got a {type(call).__name__}, which cannot be called. "
                "Write parallel(partial(f, 1), partial(f, 2)), or parallel_map(f, [1, 2])."
            )
    worker = current_worker.get()
    return worker.run_branches(calls) if worker and calls else call_in_turn(calls)


def parallel_map(
    function: Callable[..., T], items: Iterable[object], /, **keywords: object
) -> list[T | ParallelError]:
    """Run `function(item, **keywords)` for each item, as `parallel` does."""
    from functools import partial

    return parallel(*(partial(function, item, **keywords) for item in items))
