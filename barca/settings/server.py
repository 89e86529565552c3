"""Which server a command talks to, and the constants that clients and the server share."""

import re

from msgspec import Struct

from barca.errors import UsageError

API_VERSION = 1
TOKEN_FILE = ".barca/token"
ENV_HEADER = "Barca-Env"
KEY_HEADER = "Idempotency-Key"
FLAG = "--server"
_URL = r"https?://(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?(/[\w.~%/+=,:-]*)?"


class ServerAddress(Struct, frozen=True):
    url: str
    source: str
    reconnect_seconds: float


def server_address(
    toml_url: str, variables: dict[str, str], flag: str | None, local: bool, reconnect_seconds: float
) -> ServerAddress | None:
    """Return the server that this command uses, or None if it runs locally."""
    if local and flag is not None:
        raise UsageError("--local cannot go with --server", "Leave one of them out.")
    choices = (
        (flag, FLAG),
        (variables.get("BARCA_SERVER"), "BARCA_SERVER"),
        (toml_url, "[server] url in barca.toml"),
    )
    url, source = next((choice for choice in choices if choice[0]), ("", ""))
    if flag is not None and not url:
        raise UsageError(
            "--server has no URL, and no server is configured",
            "Write --server http://HOST:PORT, or set BARCA_SERVER or [server] url in barca.toml.",
        )
    if local or not url:
        return None
    if not re.fullmatch(_URL, url := url.strip(), re.ASCII):
        raise UsageError(  # the URL is not repeated, since it may hold a password
            f"the server's URL ({source}) is not valid",
            "Write http://HOST:PORT or https://HOST/PREFIX, with no user or query. A "
            "token goes in BARCA_TOKEN.",
        )
    return ServerAddress(url.rstrip("/"), source, reconnect_seconds)
