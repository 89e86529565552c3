"""Uploading results to the store while the run continues.

A result is sent as soon as a transfer slot is free. Its name fixes its bytes, so it costs one request and
no check beforehand. When small results come faster than they can be sent, those that wait are sent
together, in packs. After the store has failed to answer, uploads pause for a while: what is left stays
pending, and the next command finds it in the ledger.

Only the transfers run in other threads. The ledger is used from the caller's.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, Protocol

from barca.errors import join_truncated
from barca.planner.node_state import step_id
from barca.planner.records import RUN_SHIFT, Artifact, Record
from barca.settings.config import Settings
from barca.settings.sizes import format_size
from barca.store import artifacts
from barca.store.ledger.ledger import Ledger, decode_record
from barca.store.ledger.runs import Run
from barca.store.remote import blocks, catalog, connections, packs
from barca.store.remote.catalog import RemoteCopy, UploadState
from barca.store.remote.connections import StoreError
from barca.store.remote.downloads import object_name, object_url
from barca.store.remote.read_through import ReadThrough
from barca.system import timing
from barca.text.formats import count

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

_PACK_FROM = 32
"""Fewer small results than this go one by one."""
_PAUSE_SECONDS = 60
_SAVE_SECONDS = 1
_REPORT_SECONDS = 10
_BACKLOG_SECONDS, _BACKLOG_BYTES_PER_SECOND = 5, 20 << 20


class Upload(NamedTuple):
    artifact: Artifact
    node: str
    key: str
    run: int

    @property
    def step(self) -> str:
        return step_id(self.node, self.key)

    @classmethod
    def of(cls, record: Record) -> "Upload":
        return cls(record.artifact, record.node, record.key, record.id >> RUN_SHIFT)


class Backlog:
    """The results of finished runs that are on this disk and not confirmed by the store. It only reads."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        assert settings.remote
        state = catalog.upload_state(ledger)
        self.is_new_store = state.store != settings.remote.artifacts
        self.state = state = UploadState(settings.remote.artifacts) if self.is_new_store else state
        self.uploads: dict[str, Upload] = {}
        self.live: set[int] = set()  # other commands' runs, which send their own results
        self.last_run = next((int.from_bytes(key) for key, _ in ledger.scan("runs", backwards=True)), 0)
        self.is_settled = not state.open_runs  # the upload state needs no update
        if not ledger.exists:
            return
        running = ledger.running()
        unseen = (max(1, state.next_run), self.last_run + 1)  # run 0 has the copies of a team's records
        for first, end in [*((n, n + 1) for n in state.open_runs), unseen]:
            self.live.update(n for n in running if first <= n < end and ledger.locks.is_held(n))
            keys = ((number << RUN_SHIFT).to_bytes(8) for number in (first, end))
            self._take(ledger, (decode_record(data) for _, data in ledger.between("records", *keys)))

    def _take(self, ledger: Ledger, records: Iterable[Record]) -> None:
        run = 0
        for record in records:
            if run != (run := record.id >> RUN_SHIFT) and ledger.locks.is_held(run):
                self.live.add(run)
            self.is_settled, artifact = False, record.outcome.artifact
            if (
                artifact
                and run not in self.live
                and (self.is_new_store or not catalog.holds(ledger, artifact))
                and artifacts.exists(ledger.root, artifact)
            ):
                self.uploads[artifact.path] = Upload.of(record)


class Uploader:
    """A queue of uploads, which starts with the backlog and records in the catalog what has arrived."""

    def __init__(self, settings: Settings, ledger: Ledger, backlog: Backlog) -> None:
        self._settings, self._ledger, self._backlog = settings, ledger, backlog
        self._store = backlog.state.store
        self.pending: dict[str, Upload] = {}
        self.error = catalog.unmounted(ledger, self._store)
        self.count = self.size = 0  # of what has been sent
        self._small: deque[Artifact] = deque()
        self._large: deque[Artifact] = deque()
        self._in_progress: dict[Future[dict[str, RemoteCopy]], list[Artifact]] = {}
        self._confirmed: dict[str, RemoteCopy | None] = {}
        self._pool: ThreadPoolExecutor | None = None
        self._paused_until, self._saved_at = float("inf") if self.error else 0.0, time.monotonic()
        for upload in backlog.uploads.values():
            self.add(upload)

    def add(self, upload: Upload) -> None:
        artifact = upload.artifact
        if artifact.path not in self.pending:
            (self._small if artifact.size <= packs.SMALL else self._large).append(artifact)
        self.pending[artifact.path] = upload

    def advance(self, wait: float = 0) -> bool:
        """Collect the transfers that have ended and start more. Return whether any is in progress."""
        if wait and self._in_progress:
            from concurrent import futures

            futures.wait(self._in_progress, wait, futures.FIRST_COMPLETED)
        self._collect()
        # More are handed over than can be in flight, so that no transfer waits for the next call.
        room = self._settings.access.concurrency + _PACK_FROM
        while time.monotonic() >= self._paused_until and len(self._in_progress) < room and self._start_some():
            pass
        if self._confirmed and time.monotonic() >= self._saved_at + _SAVE_SECONDS:
            self._save(None)
        return bool(self._in_progress)

    def close(self, run: int | None) -> None:
        """Abandon the transfers in progress and save the catalog.

        `run` is this command's, if it added all results.
        """
        self._paused_until = float("inf")
        while self._in_progress:
            connections.abandon()
            self.advance(0.05)
        if self._pool:
            self._pool.shutdown()
        backlog = self._backlog
        if backlog.is_settled and not (self._pool or self.pending or backlog.state.error):
            return
        last = run or backlog.last_run
        unseen = range(backlog.last_run + 1, last)
        still_open = {*backlog.live, *unseen, *(upload.run for upload in self.pending.values())}
        error = (self.error.message if self.error else "the run was stopped") if self.pending else None
        self._save(
            UploadState(self._store, last + 1, tuple(sorted(n for n in still_open if n <= last)), error)
        )

    def _start_some(self) -> bool:
        busy = len(self._in_progress) >= self._settings.access.concurrency
        if self._small and not busy and len(self._small) < _PACK_FROM:
            while self._small:
                self._start([self._small.popleft()])
        elif self._small and not busy:
            members, size = list[Artifact](), 0
            while self._small and len(members) < packs.MAX_MEMBERS and size < packs.MAX_BYTES:
                members.append(self._small.popleft())
                size += members[-1].size
            self._start(members)
        elif self._large:
            self._start([self._large.popleft()])
        else:
            return False
        return True

    def _start(self, members: list[Artifact]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self._pool = self._pool or ThreadPoolExecutor(self._settings.access.concurrency)
        self._in_progress[self._pool.submit(self._send, members)] = members

    def _send(self, members: list[Artifact]) -> dict[str, RemoteCopy]:
        if time.monotonic() < self._paused_until:
            raise _Paused
        try:
            return send(self._settings, members)
        except StoreError as error:
            if self._paused_until == float("inf"):
                raise _Paused from None
            if error.unreachable:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            raise

    def _collect(self) -> None:
        for future in [future for future in self._in_progress if future.done()]:
            members = self._in_progress.pop(future)
            try:
                copies = future.result()
            except _Paused:
                (self._small if members[0].size <= packs.SMALL else self._large).extend(members)
            except StoreError as error:
                self.error = error
            else:
                self._confirmed |= copies
                self.count += len(copies)
                self.size += sum(artifact.size for artifact in members if artifact.path in copies)
                for artifact in members:  # one that is gone or damaged leaves nothing to send
                    self.pending.pop(artifact.path, None)

    def _save(self, state: UploadState | None) -> None:
        catalog.save(self._ledger, self._store, self._confirmed, state)
        self._confirmed, self._saved_at = {}, time.monotonic()


class _Paused(Exception):
    """A transfer was postponed, because uploads are paused."""


def send(settings: Settings, members: list[Artifact]) -> dict[str, RemoteCopy]:
    """Upload one artifact as an object, or several as a pack. Any that is damaged or missing is left out."""
    assert settings.remote
    try:
        if len(members) == 1:
            return {members[0].path: RemoteCopy()} if _send_one(settings, members[0]) else {}
        contents = {}
        for artifact in members:
            with suppress(artifacts.Damaged):
                contents[artifact.path] = artifacts.read_bytes(settings.root, artifact)
        name, data = packs.build(
            {object_name(settings, a): contents[a.path] for a in members if a.path in contents}
        )
        connections.put(data, f"{settings.remote.artifacts}/{packs.FOLDER}/{name}", settings)
        return dict.fromkeys(contents, RemoteCopy(name))
    except OSError as error:
        if isinstance(error, FileNotFoundError):
            connections.check(settings.remote.artifacts, settings)
        raise StoreError(f"cannot upload {error.filename}: {error.strerror}") from None


def _send_one(settings: Settings, artifact: Artifact) -> bool:
    try:
        source = artifacts.source(settings.root, artifact)
    except artifacts.Damaged:
        return False
    if blocks.is_read_in_ranges(artifact) and isinstance(source, str):
        if not blocks.describe(digests := blocks.digests_of(source), artifact):
            return False
        connections.put(digests, object_url(settings, artifact, blocks.FOLDER), settings)
    connections.put(source, object_url(settings, artifact), settings)
    return True


class TransferObserver(Protocol):
    """The part of a run's observer that hears of transfers."""

    def note(self, text: str) -> None: ...

    def tick(self, running: list[str]) -> None: ...

    def transferred(self, direction: str, artifacts: int, size: int) -> None: ...


class RunUploads:
    """The uploads of one run, and what the user is told of its transfers.

    The run's work is done when its steps are. So an upload that fails is only a warning, and the next run
    tries again. `meanwhile` is called each time that the uploads advance.
    """

    def __init__(
        self, remote: ReadThrough, observer: TransferObserver, meanwhile: Callable[[], None] | None
    ) -> None:
        settings, ledger = remote.settings, remote.ledger
        self._remote, self._observer = remote, observer
        backlog = Backlog(settings, ledger)
        self._store = backlog.state.store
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
        """Start uploading the results recorded since the last call, without waiting."""
        self._take_new_results()
        self._uploader.advance()
        if self._meanwhile:
            self._meanwhile()

    def _take_new_results(self) -> None:
        while self._remote.to_upload:
            self._uploader.add(Upload.of(self._remote.to_upload.popleft()))

    def abandon(self) -> None:
        """Stop uploading, and leave what is pending for the next run."""
        self._take_new_results()
        self._uploader.close(None)

    def finish(self, run: Run) -> None:
        """Wait for the uploads after the last step, and report what was transferred and what is pending."""
        self._take_new_results()
        uploader, note, started = self._uploader, self._observer.note, time.monotonic()
        self._remote.ledger.locks.release_claims()  # no other run should wait for the store
        try:
            due, sent, last_sent = started + _REPORT_SECONDS, uploader.count, started
            while run.status != "cancelled" and uploader.advance() and uploader.advance(0.1):
                if uploader.count > sent:
                    sent, last_sent = uploader.count, time.monotonic()
                if self._has_waited_enough(run, time.monotonic() - last_sent):
                    uploader.error = StoreError(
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
        if (store := self._remote).fetched:
            fetched, size = len(store.fetched), sum(artifact.size for artifact in store.fetched)
            self._observer.transferred("download", fetched, size)
            note(f"fetched {count(fetched, 'cached artifact')} ({format_size(size)}) in {store.seconds:.1f}s")
        if uploader.count:
            self._observer.transferred("upload", uploader.count, uploader.size)
            note(
                f"uploaded {count(uploader.count, 'artifact')} ({format_size(uploader.size)}); "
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
        """Return whether to leave the pending uploads for later, after `seconds` with none finishing.

        A run waits in full for its own results and its targets', but not for what others left pending.
        """
        if seconds < _BACKLOG_SECONDS or run.job == "all":
            return False
        uploads = self._uploader.pending.values()
        if any(each.run == run.number or f",{each.node}," in f",{run.job}," for each in uploads):
            return False
        largest = max((each.artifact.size for each in uploads), default=0)
        return seconds > _BACKLOG_SECONDS + largest / _BACKLOG_BYTES_PER_SECOND
