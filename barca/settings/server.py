"""The `[server]` settings: which server a command talks to, and the limits of `barca serve` itself."""

import re
from typing import Any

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


class Serving(Struct, frozen=True):
    drain_timeout: float = 30
    max_runs: int | None = None
    capacity: int | None = None
    run_timeout_seconds: float = 0


def server_address(
    table: dict[str, Any], variables: dict[str, str], flag: str | None, local: bool, reconnect_seconds: float
) -> ServerAddress | None:
    if local and flag is not None:
        raise UsageError("--local cannot go with --server", "Leave one of them out.")
    choices = (
        (flag, FLAG),
        (variables.get("BARCA_SERVER"), "BARCA_SERVER"),
        (table.get("url"), "[server] url in barca.toml"),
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
