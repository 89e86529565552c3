"""A run here against the server's ledger. With no answer from the server, nothing runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from barca.client.http import Server
from barca.client.team.place import Place
from barca.client.team.posting import Poster
from barca.commands.team import LookUp
from barca.errors import BarcaError, UsageError
from barca.planner.graph import Graph
from barca.planner.node_state import NodeState
from barca.planner.scope import Request
from barca.planner.variables import declared_values
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store.team.bundling import ledger_name
from barca.store.team.checking import check
from barca.store.team.outbox import PendingUpload
from barca.store.team.replica import Replica
from barca.store.team.wire import ANY, Listing
from barca.system import timing


@contextmanager
def sharing(project: Project, request: Request, observer: Observer) -> Iterator[Poster | None]:
    """Within it the cache is the team's, and a run made within it is posted, even one that fails."""
    settings = project.settings
    server = Server(settings)
    if announcement := server.announcement():
        observer.note(announcement)
    if not settings.remote:
        raise UsageError(
            f"the server {server.url} is configured, and this project has no [remote] store",
            "Set [remote] uri or BARCA_REMOTE_URI to the server's store, or pass --local to work without it.",
        )
    replica = _replica(project, request, settings.remote.artifacts)
    if not _look_up(project, server, replica):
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


def _replica(project: Project, request: Request, store: str) -> Replica:
    graph = project.graph
    roots = [graph.find(name).id for name in request.targets] or graph.own
    nodes = [graph.nodes[each] for each in graph.cone(roots)]
    definitions = {
        node.id: ANY if node.freshness == "manual" else _definition(graph, node.id)
        for node in nodes
        if node.is_cached
    }
    private = [node.id for node in nodes if not node.is_cached]
    pins = [node for node, definition in definitions.items() if definition == ANY]
    return Replica(project.cache.ledger, store, definitions, PendingUpload(private, pins))


def _definition(graph: Graph, node: str) -> str:
    declared = declared_values(graph.nodes[node].env, graph.modules.root, graph.modules.environ)
    return NodeState(graph.wirings[node], 0, declared).definition


def _look_up(project: Project, server: Server, replica: Replica) -> bool:
    """False in the server's own folder, where the ledger is the team's already."""
    settings, wants = project.settings, replica.wants()
    while True:
        asked = LookUp(
            place=Place.of(settings), ledger=replica.state.ledger, wants=wants, nodes=project.renames.declared
        )
        listing = server.exchange("/ledger/lookup", asked, Listing)
        if listing.ledger and listing.ledger == ledger_name(project.cache.ledger):
            return False
        check(listing.bundle, settings.state_folder)
        replica.take(listing)
        if not (wants := listing.more):
            return True
