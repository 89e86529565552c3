"""Whether runs are sent to Datadog, and where: `BARCA_TELEMETRY` and Datadog's own variables."""

import re
from collections.abc import Mapping

from msgspec import Struct

from barca.errors import UsageError, suggest
from barca.text.redaction import redact

_HOST = r"\[[0-9A-Fa-f:.]+\]|(?:[A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?"
_PORT = "8126"


class Datadog(Struct, frozen=True):
    agent: tuple[str, int] | str  # a host and a port, or the path of a socket
    service: str
    tags: dict[str, str]


def load_telemetry(environ: Mapping[str, str]) -> Datadog | None:
    names = environ.get("BARCA_TELEMETRY", "").replace(",", " ").lower().split()
    for name in names:
        if name != "datadog":
            raise UsageError(
                f"invalid BARCA_TELEMETRY: there is no integration called {name!r}",
                "Remove it: BARCA_SLACK_WEBHOOK_URL alone turns Slack on."
                if name == "slack"
                else f"Make it `datadog`, or unset it.{suggest(name, ['datadog'])}",
            )
    if not names:
        return None
    given = {name: text for name, value in environ.items() if (text := value.strip())}
    if given.get("DD_TRACE_ENABLED", "1").lower() not in ("1", "true"):
        return None
    tags = _tags(given.get("DD_TAGS", ""))
    tags |= {
        tag: given[name] for tag, name in (("env", "DD_ENV"), ("version", "DD_VERSION")) if name in given
    }
    service = tags.pop("service", "barca")
    return Datadog(_agent(given), given.get("DD_SERVICE", service), tags)


def _tags(text: str) -> dict[str, str]:
    """Parse `DD_TAGS`. As in Datadog's libraries, spaces separate tags only if there is no comma."""
    pairs = (each.strip().partition(":") for each in text.split("," if "," in text else None))
    return {name: value for name, _, value in pairs if name}


def _agent(given: dict[str, str]) -> tuple[str, int] | str:
    if url := given.get("DD_TRACE_AGENT_URL"):
        if url.startswith("unix:///"):
            return url.removeprefix("unix://")
        found = re.fullmatch(rf"http://({_HOST})(?::(\d+))?/?", url)
        if not found or not _is_port(found[2] or _PORT):
            raise _invalid("DD_TRACE_AGENT_URL", url, "http://HOST:PORT or unix:///PATH")
        return found[1].strip("[]"), int(found[2] or _PORT)
    host, port = given.get("DD_AGENT_HOST", "localhost"), given.get("DD_TRACE_AGENT_PORT", _PORT)
    if not re.fullmatch(_HOST, f"[{host.strip('[]')}]" if host.count(":") > 1 else host):
        raise _invalid("DD_AGENT_HOST", host, "a host name or an address, with no scheme or port")
    if not _is_port(port):
        raise _invalid("DD_TRACE_AGENT_PORT", port, "a port from 1 to 65535")
    return host.strip("[]"), int(port)


def _is_port(text: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,5}", text)) and 0 < int(text) < 2**16


def _invalid(name: str, value: str, wanted: str) -> UsageError:
    return UsageError(f"invalid {name}={redact(value)!r}", f"Make it {wanted}, or unset BARCA_TELEMETRY.")
