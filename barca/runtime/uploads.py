"""A command's dealings with the remote store: the first check, uploads, links, and what it says of them.

The work is done when the steps are. An upload that fails is a warning, and is taken up again by
the next run.
"""

import os
import time
from collections.abc import Callable

from barca.commands.reports.wording import Document
from barca.errors import join_truncated
from barca.planner.plan import Plan
from barca.planner.planning import is_listed
from barca.planner.progress import LISTED_KEYS
from barca.planner.records import Artifact, Record
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.settings.sizes import human
from barca.store.ledger.runs import Run
from barca.store.remote import catalog, connections
from barca.store.remote.uploads import Backlog, Upload, Uploader
from barca.system import timing
from barca.text.formats import count, zulu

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
        project.cache.on_add = self._recorded

    def advance(self) -> None:
        self._uploader.advance()
        if self._meanwhile:
            self._meanwhile()

    def _recorded(self, record: Record) -> None:
        """A sensor that saw nothing new sends nothing. Anything else that ran does, which mends the store."""
        if record.outcome.artifact and not (
            self._project.graph.nodes[record.node].kind == "sensor"
            and catalog.holds(self._project.cache.ledger, record.artifact)
        ):
            self._uploader.add(Upload.of(record))

    def abandon(self) -> None:
        self._uploader.close(None)

    def finish(self, run: Run) -> None:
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


def pending_report(project: Project) -> Document:
    """The `uploads` key of a result, if anything is pending."""
    backlog = Backlog(project.settings, project.cache.ledger)
    steps = sorted({upload.step for upload in backlog.uploads.values()})[:LISTED_KEYS]
    report = {"pending": len(backlog.uploads), "error": backlog.account.error, "nodes": steps}
    return {"uploads": report} if steps else {}


def mark_unsynced(project: Project, plan: Plan, nodes: list[Document]) -> None:
    """Of the entries of `status`, those that are cached but not in both places. No network is asked."""
    store, backlog = project.cache.remote, Backlog(project.settings, project.cache.ledger)
    assert store
    waiting = {upload.node for upload in backlog.uploads.values()}
    for node in nodes:
        state = plan.states[node["id"]]
        if node["cache"]["state"] != "cached":
            continue
        if state.node.dimensions:
            here, there = True, state.node.id not in waiting
        else:
            artifact = (record := plan.cache.record(state.index.ids[0])).artifact
            here, there = store.is_here(artifact), store.holds(artifact)
            if record.is_foreign and there:  # the store is where a teammate's result belongs
                continue
        if here and not there:
            why = f" ({backlog.account.error})" if backlog.account.error else ""
            reason, detail = "local_only", f"local only: the next run uploads it{why}"
        elif there and not here and os.path.lexists(f"{project.settings.root}/{artifact.path}"):
            reason, detail = "mismatch", "mismatch: the file here is damaged, and is fetched when it is read"
        elif there and not here:
            reason, detail = "store_only", "store only: it is fetched when it is read"
        else:
            continue
        node["cache"] |= {"state": "unsynced", "reason": reason, "detail": detail}


def add_links(project: Project, plan: Plan, pointers: list[Document], seconds: int) -> None:
    """Gives each `_barca_artifact` of the outputs its `url` and `url_expires_at`."""
    from barca.store.remote.links import link

    named: dict[str, tuple[Artifact, str]] = {}
    for node in plan.scope.outputs:
        state, tally = plan.states[node], plan.progress.tallies.get(node)
        listed = state.rows if state.opened and is_listed(state) else ()
        records = [plan.cache.record(state.index.ids[row]) for row in listed if row not in state.steps]
        for record in (*records, *(tally.records if tally else ())):
            named[record.artifact.path] = record.artifact, f"{state.node.name}_{record.key}".rstrip("_")

    def sign(pointer: Document) -> None:
        expiry = zulu(time.time() + seconds)
        pointer["url"] = link(project.settings, *named[pointer["path"]], seconds)
        pointer["url_expires_at"] = expiry

    connections.each(sign, pointers, project.settings.access)
