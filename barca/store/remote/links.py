"""Signed links: a result that anyone can download until the link expires."""

import re

from barca.errors import UsageError
from barca.planner.records import Artifact
from barca.settings.config import Settings
from barca.settings.durations import parse_duration
from barca.store.remote import connections
from barca.store.remote.downloads import object_url
from barca.store.remote.uploads import send
from barca.text.redaction import redact

_LONGEST = 7 * 86400
_DISPOSITION = {
    "s3": "ResponseContentDisposition",
    "gcs": "response_disposition",
    "abfs": "content_disposition",
}


def lifetime(settings: Settings, expires: str | None) -> int:
    """In seconds. Refuses a request for links that cannot be met, before anything runs."""
    seconds = _seconds(expires)
    if not settings.remote or connections.protocol_of(settings.remote.artifacts) == "file":
        raise UsageError(
            "-o url needs a cloud store, and "
            + ("this one is a directory" if settings.remote else "none is in use"),
            "Set [remote] uri or BARCA_REMOTE_URI to a bucket, or use -o path.",
        )
    return seconds


def link(settings: Settings, artifact: Artifact, name: str, seconds: int) -> str:
    """It downloads as `name`. An artifact that is in a pack, or that the store has lost, is uploaded."""
    url = object_url(settings, artifact)
    if connections.readable_size(url, settings) != artifact.size and not send(settings, [artifact]):
        raise connections.StoreError(f"{artifact.path} is missing or damaged", "Run the command again.")
    filename = re.sub(r"[^A-Za-z0-9_.=-]+", "_", name) + "." + artifact.path.rpartition(".")[2]
    header = {_DISPOSITION[connections.protocol_of(url)]: f'attachment; filename="{filename}"'}
    return connections.sign(url, settings, seconds, **header)


def link_to_object(settings: Settings, url: str, expires: str | None) -> str:
    """To any object that the user's credentials can read."""
    seconds = _seconds(expires)
    if connections.protocol_of(url) not in _DISPOSITION:
        raise UsageError(f"{redact(url)} cannot be signed", "Give the URL of an object in S3, GCS or Azure.")
    if connections.readable_size(url, settings) is None:
        raise UsageError(f"there is no object at {redact(url)}, or it is archived", "Check the URL.")
    return connections.sign(url, settings, seconds)


def _seconds(expires: str | None) -> int:
    seconds = parse_duration("1h" if expires is None else expires, default_unit="s")
    if not seconds or seconds > _LONGEST:
        raise UsageError(
            f"invalid --expires {expires!r}",
            "Give seconds, or a time such as 30m, 12h or 7d. The most is 7d.",
        )
    return seconds
