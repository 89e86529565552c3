"""Lazy inputs that are only in the remote store, and are read there in ranges."""

from collections.abc import Iterator
from contextlib import contextmanager

from barca.planner.nodes import LAZY_READERS
from barca.planner.records import Artifact
from barca.runtime.worker.failures import Unreadable
from barca.settings.config import Settings
from barca.store import artifacts
from barca.store.remote import blocks, connections
from barca.store.remote.ranges import Ranges
from barca.store.values import remote_parquet
from barca.tracking import hooks


class LazyInputs:
    def __init__(self, settings: Settings) -> None:
        self._settings = connections.for_worker(settings, hooks.paused)

    def can_read(self, artifact: Artifact, reader: str | None) -> bool:
        return reader in LAZY_READERS and blocks.is_read_in_ranges(artifact)

    @contextmanager
    def opened(self, artifact: Artifact, is_task: bool) -> Iterator[None]:
        """Keep the artifact open for range reads. A failed read fails the step, even if it caught the
        error.
        """
        path = f"{self._settings.root}/{artifact.path}"
        if path in remote_parquet.files:  # another parameter has it open
            yield
            return
        try:
            with hooks.paused():
                ranges = remote_parquet.files[path] = Ranges(self._settings, artifact)
            try:
                yield
            finally:
                del remote_parquet.files[path]
                if is_task and isinstance(ranges.failure, artifacts.Damaged):  # a new plan would repeat it
                    raise Unreadable(
                        f"the store's copy of {artifact.path} is missing or damaged",
                        "Compute it again with --refresh.",
                    )
                if ranges.failure:
                    raise ranges.failure from None
        except connections.StoreError as error:
            raise Unreadable(error.message, error.remediation) from None
