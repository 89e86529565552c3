"""The worker that is running a step in this process, for the functions that a step calls.

`parallel`, `file_versions` and `output_dir` take no context argument, and may be called from any thread.
They find the worker here. Outside a run, as in a unit test, there is none, and they work on their own.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, Protocol

    class Worker(Protocol):
        def run_branches(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
            """Run the calls of one `parallel`, and return their results in order."""

        def file_versions(self, pattern: str) -> dict[str, str]:
            """List file versions, reusing the digests of earlier runs."""

    class Folders(Protocol):
        def output(self) -> str: ...

        def scratch(self) -> str: ...


_worker: Worker | None = None
step_folders: Callable[[], Folders | None] = type(None)
"""Returns the folders of the step that is running. A worker and `barca debug` set it."""


def get() -> Worker | None:
    return _worker


def register(worker: Worker) -> None:
    """Make this the process's worker. A worker process calls it once, as it starts."""
    global _worker
    _worker = worker
