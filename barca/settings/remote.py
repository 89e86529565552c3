"""Where the remote store is, and how it and any other URL are reached."""

import os
from typing import Any

from msgspec import DecodeError, Struct, json

from barca.errors import UsageError
from barca.text.redaction import redact

PROTOCOLS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "abfs": "abfs",
    "abfss": "abfs",
    "az": "abfs",
}
"""By URL scheme, the name under which its storage options are given."""


class Access(Struct, frozen=True):
    """All that a transfer needs besides its URL. It holds credentials, so it is never stored."""

    environ: dict[str, str]
    options: dict[str, dict[str, Any]]  # by protocol, without those of the `FSSPEC_*` variables
    concurrency: int
    timeout: int


class Remote(Struct, frozen=True):
    """Each place is a URL or an absolute path, with no slash at its end."""

    artifacts: str
    state: str | None  # `{uri}/{env}/state`; None when only the artifacts have a place


def load_remote(table: dict[str, Any], variables: dict[str, str], root: str, env: str) -> Remote | None:
    """`table` is `[remote]`. A variable beats it, and a place for artifacts beats the root beside it."""

    def place(text: str | None, source: str) -> str | None:
        return _checked(text, source, root) if text else None

    if artifacts := place(variables.get("BARCA_ARTIFACT_URI"), "BARCA_ARTIFACT_URI"):
        return Remote(artifacts, None)
    uri = place(variables.get("BARCA_REMOTE_URI"), "BARCA_REMOTE_URI")
    uri = uri or place(table.get("uri"), "[remote] uri")
    artifacts = place(table.get("artifacts_uri"), "[remote] artifacts_uri")
    if uri:
        return Remote(artifacts or f"{uri}/{env}/artifacts", f"{uri}/{env}/state")
    return Remote(artifacts, None) if artifacts else None


def load_options(table: dict[str, Any], variables: dict[str, str]) -> dict[str, dict[str, Any]]:
    try:
        given = json.decode(variables.get("BARCA_STORAGE_OPTIONS", "{}"), type=dict[str, dict[str, Any]])
    except (DecodeError, UnicodeError):  # the value is not shown, since it may hold a key
        raise UsageError(
            "invalid BARCA_STORAGE_OPTIONS",
            'Make it JSON keyed by protocol, such as {"s3": {"endpoint_url": "https://..."}}, or unset it.',
        ) from None
    merged: dict[str, dict[str, Any]] = {}
    for protocol, options in (*table.get("storage_options", {}).items(), *given.items()):
        merged.setdefault(PROTOCOLS.get(protocol, protocol), {}).update(options)
    return merged


def _checked(text: str, source: str, root: str) -> str:
    scheme, is_url, rest = text.partition("://")
    if not is_url or scheme == "file":
        folder = os.path.normpath(os.path.join(root, os.path.expanduser(rest if is_url else text)))
        if f"{folder}/".startswith(f"{root}/.barca/"):
            raise UsageError(f"invalid {source}: {folder} is inside .barca/", "Choose a folder outside it.")
        return folder
    if scheme not in PROTOCOLS or not rest.partition("/")[0]:
        fix = "Make it s3://bucket/prefix, gs://bucket/prefix, abfs://container/prefix or a directory."
    elif redact(text) != text:
        fix = "Leave the password and the query out of it: credentials come from the environment."
    else:
        return text.rstrip("/")
    raise UsageError(f"invalid {source}: {redact(text)}", fix)
