"""The location of the remote store, and the options for connecting to it or to any other URL."""

import os
from typing import Any

from msgspec import DecodeError, Struct, json

from barca.errors import UsageError
from barca.settings.toml_file import RemoteTable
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
    """The options of a transfer. They include credentials, so they are never stored."""

    environ: dict[str, str]
    options: dict[str, dict[str, Any]]  # by protocol, without those of the `FSSPEC_*` variables
    concurrency: int
    timeout: int


class Remote(Struct, frozen=True):
    """The remote store's locations. Each is a URL or an absolute path, with no trailing slash."""

    artifacts: str
    state: str | None  # `{uri}/{env}/state`; None when only the artifacts have a location


def load_remote(table: RemoteTable, variables: dict[str, str], root: str, env: str) -> Remote | None:
    """Return the configured remote store, if any.

    A variable overrides `[remote]`, and a location for artifacts overrides the general URI from the same
    source.
    """

    def location(text: str | None, source: str) -> str | None:
        return _checked(text, source, root) if text else None

    if artifacts := location(variables.get("BARCA_ARTIFACT_URI"), "BARCA_ARTIFACT_URI"):
        return Remote(artifacts, None)
    uri = location(variables.get("BARCA_REMOTE_URI"), "BARCA_REMOTE_URI")
    uri = uri or location(table.uri, "[remote] uri")
    artifacts = location(table.artifacts_uri, "[remote] artifacts_uri")
    if uri:
        return Remote(artifacts or f"{uri}/{env}/artifacts", f"{uri}/{env}/state")
    return Remote(artifacts, None) if artifacts else None


def load_options(table: RemoteTable, variables: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Merge the storage options of `barca.toml` and `BARCA_STORAGE_OPTIONS`, by protocol."""
    try:
        given = json.decode(variables.get("BARCA_STORAGE_OPTIONS", "{}"), type=dict[str, dict[str, Any]])
    except (DecodeError, UnicodeError):  # the value is not shown, since it may hold a credential
        raise UsageError(
            "invalid BARCA_STORAGE_OPTIONS",
            'Make it JSON keyed by protocol, such as {"s3": {"endpoint_url": "https://..."}}, or unset it.',
        ) from None
    merged: dict[str, dict[str, Any]] = {}
    for protocol, options in (*table.storage_options.items(), *given.items()):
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
