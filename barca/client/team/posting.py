"""Sending runs to the server. The work is done when the steps are, so a post that fails only warns.

A long run also sends what it has every half minute, so that a machine which is killed and never
comes back loses little. Only that request is made in another thread.
"""

import time
from concurrent.futures import Future
from threading import Thread

from barca.client.http import Server, Unreachable
from barca.client.team.place import Place
from barca.commands.team import RecordRun
from barca.errors import BarcaError, Conflict, join_truncated
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store.ledger.runs import Run
from barca.store.team import outbox
from barca.store.team.outbox import PendingUpload, Sending
from barca.store.team.receiving import missing_from_store
from barca.store.team.replica import Replica
from barca.store.team.wire import Post, Receipt
from barca.text.formats import count

MEANWHILE_SECONDS = 30
_MOST_FAILURES = 3
"""Earlier runs are tried until this many have failed, so that a long outage does not slow every command."""


class Poster:
    def __init__(self, project: Project, server: Server, replica: Replica, observer: Observer) -> None:
        self._project, self._server, self._replica, self._observer = project, server, replica, observer
        self._settings, self._ledger = project.settings, project.cache.ledger
        self.differing: set[str] = set()  # nodes of this run that a teammate has other bytes of
        self._unreachable: Unreachable | None = None  # once it is, the server is not waited for again
        self._sent: set[int] = set()  # records of this run
        self._meanwhile: Sending | None = None
        self._under_way: tuple[Post, Future[Receipt]] | None = None
        self._due = time.monotonic() + MEANWHILE_SECONDS

    def post_earlier(self) -> None:
        """Before the run it warns of nothing, since `post_all` tries again."""
        ledger, failures = self._ledger, 0
        for number, debt in outbox.owed(ledger).items():
            if not (run := ledger.run(number)):  # retention has dropped it
                with ledger.writing() as transaction:
                    outbox.settle(ledger, transaction, number, has_records=True)
            elif run.status != "running" and not self._is_mine(run.run_id):
                failures += not self._post(run, debt)
            if failures == _MOST_FAILURES:
                return

    def post_meanwhile(self) -> None:
        """The run calls this between its steps. Whatever fails is left to `post_all`."""
        if self._under_way and self._under_way[1].done():
            self._collect()
        run = self._ledger.current_run
        if self._under_way or not run:
            return
        if not (self._meanwhile and self._meanwhile.ready) and time.monotonic() >= self._due:
            self._meanwhile = self._sending(run, outbox.owed(self._ledger)[run.number])
            self._due = time.monotonic() + MEANWHILE_SECONDS
        if (sending := self._meanwhile) and sending.ready:
            post, receipt = self._under_way = sending.next_post(), Future()

            def send() -> None:
                try:
                    receipt.set_result(self._exchange(post))
                except Exception as error:
                    receipt.set_exception(error)

            Thread(target=send, daemon=True).start()

    def post_all(self) -> None:
        """Once the run has ended, and its uploads, which may have included an earlier run's."""
        if run := self._ledger.current_run:
            self._collect()
            self._unreachable = None
            self.post_earlier()
            if debt := outbox.owed(self._ledger).get(run.number):
                self._post(run, debt)

    def _collect(self) -> None:
        if self._under_way and self._meanwhile:
            (post, receipt), self._under_way = self._under_way, None
            try:
                self._recorded(self._meanwhile, post, receipt.result())
            except BarcaError:
                self._meanwhile = None

    def _post(self, run: Run, debt: PendingUpload) -> bool:
        """Whether the server has all of it now."""
        ledger, sending, note = self._ledger, self._sending(run, debt), self._observer.note
        debt.error = None
        if sending.waiting:
            sending.upload_again([])
            debt.error = f"the store does not have {count(len(sending.waiting), 'result')} of it yet"
        try:
            receipt = self._send(sending) if sending.ready or not sending.waiting else None
        except BarcaError as error:
            receipt, debt.error = None, error.message
        debt.left = [record.id for record in (*(each for each, _ in sending.ready), *sending.waiting)]
        is_kept = debt.error and (run.steps_executed or sending.has_records)
        with ledger.writing() as transaction:
            if is_kept:
                outbox.keep(ledger, transaction, run.number, debt)
            else:
                outbox.settle(ledger, transaction, run.number, sending.has_records)
        is_mine = self._is_mine(run.run_id)
        if debt.error and ledger.current_run:
            note(
                f"warning: run {run.run_id} is {'' if is_mine else 'still '}not recorded on the server "
                f"{self._server.url}: {debt.error}"
                + ("; it is kept on this machine, and the next `get` or `run` sends it" if is_kept else "")
            )
        elif receipt and not (debt.error or is_mine):
            note(f"recorded run {run.run_id} on the server (run {receipt.run_id})")
        return not debt.error

    def _send(self, sending: Sending) -> Receipt:
        while not self._unreachable:
            post = sending.next_post()
            try:
                receipt = self._exchange(post)
            except Unreachable as error:
                self._unreachable = error
                break
            except Conflict:
                sending.upload_again(missing_from_store(self._settings, post.bundle))
                raise
            self._recorded(sending, post, receipt)
            if not sending.ready:
                return receipt
        raise self._unreachable

    def _is_mine(self, run_id: str) -> bool:
        return (run := self._ledger.current_run) is not None and run.run_id == run_id

    def _sending(self, run: Run, debt: PendingUpload) -> Sending:
        assert self._settings.remote
        return Sending(self._ledger, self._settings.remote.artifacts, run, debt, self._sent)

    def _exchange(self, post: Post) -> Receipt:
        nodes = self._project.renames.declared if post.bundle.records else {}
        asked = RecordRun(place=Place.of(self._settings), post=post, nodes=nodes)
        return self._server.exchange("/ledger/runs", asked, Receipt)

    def _recorded(self, sending: Sending, post: Post, receipt: Receipt) -> None:
        del sending.ready[: len(post.bundle.records)]
        self._sent.update(record.id for record in post.bundle.records)
        self._replica.note_receipt(receipt)
        if receipt.declined:
            self._observer.note(
                f"note: not shared with the team: "
                f"{join_truncated(receipt.declined, 5)}. A node that is Manual in the "
                "server's code and not in yours keeps its pin"
            )
        if self._is_mine(post.run.run_id):
            self.differing.update(receipt.differing)
