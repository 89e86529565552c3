"""A command's dealings with the remote store: the first check, uploads, links, and what it says of them.

The work is done when the steps are. An upload that fails is a warning, and is taken up again by
the next run.
"""

import time
from collections.abc import Callable

from barca.errors import join_truncated
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.settings.sizes import human
from barca.store.ledger.runs import Run
from barca.store.remote import catalog, connections
from barca.store.remote.uploads import Backlog, Upload, Uploader
from barca.system import timing
from barca.text.formats import count

_REPORT_SECONDS = 10
_BACKLOG_SECONDS, _BACKLOG_BYTES_PER_SECOND = 5, 20 << 20


class Sync:
    def __init__(self, project: Project, observer: Observer, meanwhile: Callable[[], None] | None) -> None:
        settings, ledger = project.settings, project.cache.ledger
        self._project, self._observer = project, observer
        backlog = Backlog(settings, ledger)
        self._store = backlog.account.store
        if backlog.is_new_store:  # a mistake in the settings shows now, and not as a warning at the end
            observer.note(f"checking artifact store {self._store} (timeout {settings.access.timeout}s)")
            connections.check(self._store, settings)
            catalog.save(ledger, self._store, {})
        if backlog.uploads:
            results = count(len(backlog.uploads), "pending result")
            observer.note(f"uploading {results} to {self._store} from an earlier run")
        self._uploader = Uploader(settings, ledger, backlog)
        self._meanwhile = meanwhile

    def advance(self) -> None:
        self._take_new_results()
        self._uploader.advance()
        if self._meanwhile:
            self._meanwhile()

    def _take_new_results(self) -> None:
        assert self._project.cache.remote
        while queued := self._project.cache.remote.to_upload:
            self._uploader.add(Upload.of(queued.popleft()))

    def abandon(self) -> None:
        self._take_new_results()
        self._uploader.close(None)

    def finish(self, run: Run) -> None:
        self._take_new_results()
        uploader, note, started = self._uploader, self._observer.note, time.monotonic()
        self._project.cache.ledger.locks.release_claims()  # no other run should wait for the store
        try:
            due, sent, last_sent = started + _REPORT_SECONDS, uploader.count, started
            while run.status != "cancelled" and uploader.advance() and uploader.advance(0.1):
                if uploader.count > sent:
                    sent, last_sent = uploader.count, time.monotonic()
                if self._has_waited_enough(run, time.monotonic() - last_sent):
                    uploader.error = connections.StoreError(
                        "the store did not take them in time, and `barca get` with no target waits longer"
                    )
                    break
                if time.monotonic() >= due:
                    note(f"still waiting for artifact uploads to {self._store} ({due - started:.0f}s)")
                    due += _REPORT_SECONDS
                self._observer.tick([])
        finally:
            uploader.close(run.number)
        timing.mark("uploads")
        if (store := self._project.cache.remote) and store.fetched:
            fetched, size = len(store.fetched), sum(artifact.size for artifact in store.fetched)
            self._observer.transferred("download", fetched, size)
            note(f"fetched {count(fetched, 'cached artifact')} ({human(size)}) in {store.seconds:.1f}s")
        if uploader.count:
            self._observer.transferred("upload", uploader.count, uploader.size)
            note(
                f"uploaded {count(uploader.count, 'artifact')} ({human(uploader.size)}); "
                f"waited {time.monotonic() - started:.1f}s at end of run"
            )
        if uploader.pending:
            steps = sorted({upload.step for upload in uploader.pending.values()})
            why = f": {uploader.error.message}" if uploader.error else ""
            note(
                f"warning: {count(len(uploader.pending), 'result')} not uploaded to {self._store} "
                f"({join_truncated(steps, 5)}){why}. "
                "They are kept on this machine, and the next run uploads them"
            )

    def _has_waited_enough(self, run: Run, seconds: float) -> bool:
        """Whether to leave the pending uploads for later, after so long with none finishing.

        A run waits in full for its own results and its targets', but not for what others left pending.
        """
        if seconds < _BACKLOG_SECONDS or run.job == "all":
            return False
        uploads = self._uploader.pending.values()
        if any(each.run == run.number or f",{each.node}," in f",{run.job}," for each in uploads):
            return False
        largest = max((each.artifact.size for each in uploads), default=0)
        return seconds > _BACKLOG_SECONDS + largest / _BACKLOG_BYTES_PER_SECOND
