"""One request to the Agent's trace intake, with a deadline. No proxy is used and no redirect followed."""

import socket
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from threading import Thread

from msgspec import msgpack

from barca import __version__
from barca.telemetry.datadog.spans import Span

DEADLINE = 0.5
"""Seconds: the most that an Agent can add to a run."""
_HEADERS = {
    "Content-Type": "application/msgpack",
    "Datadog-Meta-Lang": "python",
    "Datadog-Meta-Tracer-Version": f"barca-{__version__}",
    "X-Datadog-Trace-Count": "1",
}


def post(agent: tuple[str, int] | str, spans: list[Span]) -> str | None:
    """What went wrong, if anything did."""
    body, problems = msgpack.encode([spans]), []
    # In a thread, since looking up a host name takes no timeout.
    request = Thread(target=lambda: problems.append(_request(agent, body)), daemon=True)
    request.start()
    request.join(DEADLINE)
    problem = problems[0] if problems else f"did not answer within {DEADLINE}s"
    place = agent if isinstance(agent, str) else f"{agent[0]}:{agent[1]}"
    return problem and f"the Datadog Agent at {place} {problem}"


def _request(agent: tuple[str, int] | str, body: bytes) -> str | None:
    host, port = ("localhost", None) if isinstance(agent, str) else agent
    try:
        with closing(HTTPConnection(host, port, timeout=2 * DEADLINE)) as connection:
            if isinstance(agent, str):
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(connection.timeout)
                connection.sock.connect(agent)
            connection.request("PUT", "/v0.4/traces", body, _HEADERS)
            with connection.getresponse() as response:
                response.read(2**16)
                return None if response.status == 200 else f"answered HTTP {response.status}"
    except OSError as error:
        return f"cannot be reached: {error.strerror or error}"
    except HTTPException:
        return "did not answer in HTTP"
