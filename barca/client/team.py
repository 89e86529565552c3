"""Running here against a server's ledger: looking up the team's results first, and posting the run after.

With no answer to the lookup, nothing runs. The work is done once the steps are, so a post that fails
only warns. A long run also posts what it has every half minute, so that a machine which is killed and
never comes back loses little. `barca.store.team` handles the records themselves.
"""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from threading import Thread
from typing import Annotated

from msgspec import Meta, Struct, structs

from barca.client.http import Server, Unreachable
from barca.errors import BarcaError, Conflict, UsageError, join_truncated
from barca.planner.graph import Graph
from barca.planner.node_state import NodeState
from barca.planner.patterns import select_nodes
from barca.planner.scope import Request
from barca.planner.variables import declared_values
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.settings.config import Settings
from barca.settings.remote import PROTOCOLS
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run
from barca.store.team import outbox
from barca.store.team.bundles import check, ledger_name
from barca.store.team.outbox import PendingRun, RunToPost
from barca.store.team.replica import Replica
from barca.store.team.server import Declared, missing_from_store
from barca.store.team.wire import ANY, Listing, Name, Post, Receipt, Want
from barca.system import timing
from barca.text.formats import count

PROGRESS_SECONDS = 30
_MOST_FAILURES = 3
"""Earlier runs are tried until this many have failed, so that a long outage does not slow every command."""


class Place(Struct, frozen=True):
    """Where one side keeps its results. They are of use to the other side only if it has the same place."""

    env: Name
    store: Name | None

    @classmethod
    def of(cls, settings: Settings) -> "Place":
        return cls(settings.env, settings.remote.artifacts if settings.remote else None)


class LookupRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of `POST /ledger/lookup`."""

    place: Place
    ledger: Name = ""  # the server's, as the client last knew it
    wants: Annotated[list[Want], Meta(max_length=100_000)]
    nodes: Declared = {}


class RecordRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of `POST /ledger/runs`."""

    place: Place
    post: Post
    nodes: Declared = {}


def check_environment(server: Place, client: Place) -> None:
    if server.env != client.env:
        raise UsageError(
            f"the server's environment is {server.env}, and this command's is {client.env}",
            f"Pass --env {server.env}, or --local to work without the server.",
        )


def shared_store(server: Place, client: Place) -> str:
    """Check that both sides use one environment and store, and return the server's spelling of the store."""
    check_environment(server, client)
    if not server.store:
        raise UsageError(
            f"the server has no store, and this project's is {client.store or 'none'}",
            "Give the server and its clients the same [remote] uri, or pass --local to work without it.",
        )
    if not client.store or _normalised(server.store) != _normalised(client.store):
        raise UsageError(
            f"the server's store is {server.store}, and this project's is {client.store or 'none'}",
            "Set [remote] uri or BARCA_REMOTE_URI to the server's, or pass --local to work without it.",
        )
    return server.store


def _normalised(store: str) -> tuple[str, str]:
    scheme, _, rest = store.partition("://")
    return PROTOCOLS.get(scheme, scheme), rest


@contextmanager
def sharing(project: Project, request: Request, observer: Observer) -> Iterator["Poster | None"]:
    """Use the team's cache within the context, and post the run that is made in it, even one that fails."""
    settings = project.settings
    server = Server(settings)
    server.announce(observer.note)
    if not settings.remote:
        raise UsageError(
            f"the server {server.url} is configured, and this project has no [remote] store",
            "Set [remote] uri or BARCA_REMOTE_URI to the server's store, or pass --local to work without it.",
        )
    replica = _replica(project, request, project.cache.ledger, settings.remote.artifacts)
    if _serves_reused_env(project, request) or not _look_up(project, settings, server, replica):
        yield None
        return
    project.cache.join(replica)
    poster = Poster(project, server, replica, observer)
    if not request.dry_run:
        poster.post_earlier()
    timing.mark("look up")
    try:
        yield poster
    except BarcaError:
        poster.post_all()
        raise
    poster.post_all()
    timing.mark("post")


def _serves_reused_env(project: Project, request: Request) -> bool:
    """If the server has the environment that is reused, copy its records, and post nothing to it."""
    if not ((reuse := project.cache.reuse) and reuse.other.remote):
        return False
    server = Server(structs.replace(reuse.other, server=project.settings.server))
    with closing(Ledger(project.settings.root, reuse.server_folder)) as ledger:
        try:
            _look_up(
                project, reuse.other, server, _replica(project, request, ledger, reuse.other.remote.artifacts)
            )
        except UsageError:  # it has another environment, which must then be this command's
            return False
    reuse.use_server()
    return True


def _replica(project: Project, request: Request, ledger: Ledger, store: str) -> Replica:
    graph = project.graph
    roots = [node.id for node in select_nodes(graph, request.targets, request.command).values()] or graph.own
    nodes = [graph.nodes[each] for each in graph.with_upstream(roots)]
    definitions = {
        node.id: ANY if node.is_irreplaceable else _definition(graph, node.id)
        for node in nodes
        if node.is_cached
    }
    private = [node.id for node in nodes if not node.is_cached]
    pins = [node for node, definition in definitions.items() if definition == ANY]
    return Replica(ledger, store, definitions, PendingRun(private, pins))


def _definition(graph: Graph, node: str) -> str:
    declared = declared_values(graph.nodes[node].env, graph.modules.root, graph.modules.environ)
    return NodeState(graph.wirings[node], 0, declared).definition


def _look_up(project: Project, settings: Settings, server: Server, replica: Replica) -> bool:
    """Copy the team's new records. Returns False in the server's own folder, whose ledger is the team's."""
    wants = replica.wants()
    while True:
        body = LookupRequest(
            place=Place.of(settings), ledger=replica.state.ledger, wants=wants, nodes=project.renames.declared
        )
        listing = server.post_typed("/ledger/lookup", body, Listing)
        if listing.ledger and listing.ledger == ledger_name(project.cache.ledger):
            return False
        check(listing.bundle, settings.state_folder)
        replica.take(listing)
        if not (wants := listing.more):
            return True


class Poster:
    """Sends this run to the server, and any earlier run that is still in the outbox."""

    def __init__(self, project: Project, server: Server, replica: Replica, observer: Observer) -> None:
        self._project, self._server, self._replica, self._observer = project, server, replica, observer
        self._settings, self._ledger = project.settings, project.cache.ledger
        self.differing: set[str] = set()  # nodes of this run that a teammate has other bytes of
        self._unreachable: Unreachable | None = None  # once it is, the server is not waited for again
        self._sent: set[int] = set()  # records of this run
        self._progress: RunToPost | None = None
        self._in_flight: tuple[Post, Future[Receipt]] | None = None
        self._due = time.monotonic() + PROGRESS_SECONDS

    def post_earlier(self) -> None:
        """Send earlier runs. Before this run starts it warns of nothing, since `post_all` tries again."""
        ledger, failures = self._ledger, 0
        for number, pending in outbox.pending_runs(ledger).items():
            if not (run := ledger.run(number)):  # retention has dropped it
                with ledger.writing() as transaction:
                    outbox.remove(ledger, transaction, number, has_records=True)
            elif run.status != "running" and not self._is_mine(run.run_id):
                failures += not self._post(run, pending)
            if failures == _MOST_FAILURES:
                return

    def post_progress(self) -> None:
        """Send the run so far, in a thread.

        Call it between steps. Failures are left to `post_all`.
        """
        if self._in_flight and self._in_flight[1].done():
            self._collect()
        run = self._ledger.current_run
        if self._in_flight or not run:
            return
        if not (self._progress and self._progress.ready) and time.monotonic() >= self._due:
            self._progress = self._to_post(run, outbox.pending_runs(self._ledger)[run.number])
            self._due = time.monotonic() + PROGRESS_SECONDS
        if (to_post := self._progress) and to_post.ready:
            post, receipt = self._in_flight = to_post.next_post(), Future()

            def send() -> None:
                try:
                    receipt.set_result(self._exchange(post))
                except Exception as error:
                    receipt.set_exception(error)

            Thread(target=send, daemon=True).start()

    def post_all(self) -> None:
        """Send all that is left. Call it after the run and its uploads, which may be of earlier runs too."""
        if run := self._ledger.current_run:
            self._collect()
            self._unreachable = None
            self.post_earlier()
            if pending := outbox.pending_runs(self._ledger).get(run.number):
                self._post(run, pending)

    def _collect(self) -> None:
        if self._in_flight and self._progress:
            (post, receipt), self._in_flight = self._in_flight, None
            try:
                self._recorded(self._progress, post, receipt.result())
            except BarcaError:
                self._progress = None

    def _post(self, run: Run, pending: PendingRun) -> bool:
        """Send what the server lacks of a run, and return whether it now has all of it."""
        ledger, to_post, note = self._ledger, self._to_post(run, pending), self._observer.note
        pending.error = None
        if to_post.waiting:
            to_post.upload_again([])
            pending.error = f"the store does not have {count(len(to_post.waiting), 'result')} of it yet"
        try:
            receipt = self._send(to_post) if to_post.ready or not to_post.waiting else None
        except BarcaError as error:
            receipt, pending.error = None, error.message
        pending.left = [record.id for record in (*(each for each, _ in to_post.ready), *to_post.waiting)]
        is_kept = pending.error and (run.steps_executed or to_post.has_records)
        with ledger.writing() as transaction:
            if is_kept:
                outbox.update(ledger, transaction, run.number, pending)
            else:
                outbox.remove(ledger, transaction, run.number, to_post.has_records)
        is_mine = self._is_mine(run.run_id)
        if pending.error and ledger.current_run:
            note(
                f"warning: run {run.run_id} is {'' if is_mine else 'still '}not recorded on the server "
                f"{self._server.url}: {pending.error}"
                + ("; it is kept on this machine, and the next `get` or `run` sends it" if is_kept else "")
            )
        elif receipt and not (pending.error or is_mine):
            note(f"recorded run {run.run_id} on the server (run {receipt.run_id})")
        return not pending.error

    def _send(self, to_post: RunToPost) -> Receipt:
        while not self._unreachable:
            post = to_post.next_post()
            try:
                receipt = self._exchange(post)
            except Unreachable as error:
                self._unreachable = error
                break
            except Conflict:
                to_post.upload_again(missing_from_store(self._settings, post.bundle))
                raise
            self._recorded(to_post, post, receipt)
            if not to_post.ready:
                return receipt
        raise self._unreachable

    def _is_mine(self, run_id: str) -> bool:
        return (run := self._ledger.current_run) is not None and run.run_id == run_id

    def _to_post(self, run: Run, pending: PendingRun) -> RunToPost:
        assert self._settings.remote
        return RunToPost(self._ledger, self._settings.remote.artifacts, run, pending, self._sent)

    def _exchange(self, post: Post) -> Receipt:
        nodes = self._project.renames.declared if post.bundle.records else {}
        body = RecordRequest(place=Place.of(self._settings), post=post, nodes=nodes)
        return self._server.post_typed("/ledger/runs", body, Receipt)

    def _recorded(self, to_post: RunToPost, post: Post, receipt: Receipt) -> None:
        del to_post.ready[: len(post.bundle.records)]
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
