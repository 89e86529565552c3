"""Where results are kept. A result that one side records is of use to the other only in the same place."""

from msgspec import Struct

from barca.errors import UsageError
from barca.settings.config import Settings
from barca.settings.remote import PROTOCOLS
from barca.store.team.wire import Name


class Place(Struct, frozen=True):
    env: Name
    store: Name | None

    @classmethod
    def of(cls, settings: Settings) -> "Place":
        return cls(settings.env, settings.remote.artifacts if settings.remote else None)


def check_environment(server: Place, client: Place) -> None:
    if server.env != client.env:
        raise UsageError(
            f"the server's environment is {server.env}, and this command's is {client.env}",
            f"Pass --env {server.env}, or --local to work without the server.",
        )


def shared_store(server: Place, client: Place) -> str:
    """As the server spells it."""
    check_environment(server, client)
    if not server.store:
        raise UsageError(
            f"the server has no store, and this project's is {client.store or 'none'}",
            "Give the server and its clients the same [remote] uri, or pass --local to work without it.",
        )
    if not client.store or _spelled(server.store) != _spelled(client.store):
        raise UsageError(
            f"the server's store is {server.store}, and this project's is {client.store or 'none'}",
            "Set [remote] uri or BARCA_REMOTE_URI to the server's, or pass --local to work without it.",
        )
    return server.store


def _spelled(store: str) -> tuple[str, str]:
    scheme, _, rest = store.partition("://")
    return PROTOCOLS.get(scheme, scheme), rest
