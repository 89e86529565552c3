"""Which Ray cluster runs the steps, and which project files are uploaded to its nodes."""

import re
from collections.abc import Mapping

from msgspec import Struct

from barca.errors import UsageError
from barca.settings.sizes import parse_size
from barca.settings.toml_file import TomlFile
from barca.text.redaction import redact

FROM_CLUSTER = "the cluster's CPUs"
"""The source of a capacity that follows the cluster as it grows and shrinks."""
_ADDRESS = r"auto|(?:[\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})"


class Cluster(Struct, frozen=True):
    address: str
    source: str
    exclude: list[str]
    max_bytes: int
    node_wait: float | None


def load_cluster(toml: TomlFile, environ: Mapping[str, str]) -> Cluster | None:
    """Return the configured cluster, or None if steps run on this machine."""
    choices = (
        (environ.get("BARCA_RAY_ADDRESS"), "--ray or BARCA_RAY_ADDRESS"),
        (toml.execution.ray_address, "[execution] ray_address"),
        (environ.get("RAY_ADDRESS"), "RAY_ADDRESS"),
    )
    address, source = next(((a, source) for a, source in choices if a), ("local", ""))
    if address == "local":
        return None
    table = toml.cluster
    if not (max_bytes := parse_size(table.max_project_size)):
        raise UsageError(
            f"invalid [cluster] max_project_size in barca.toml: {table.max_project_size!r}",
            'Make it a size such as "500MB".',
        )
    return Cluster(address, source, table.exclude, max_bytes, table.node_wait)


def check_address(cluster: Cluster) -> None:
    """Reject an address that is not a GCS address.

    Call this only when a step has to run, since `RAY_ADDRESS` may be set for other programs.
    """
    found = re.fullmatch(_ADDRESS, cluster.address, re.ASCII)
    if not found or int(found[1] or 0) > 65535:
        raise UsageError(
            f"invalid Ray address {redact(cluster.address)!r} ({cluster.source})",
            "Run Barca on the cluster's head, with the HOST:PORT of its GCS (such as 127.0.0.1:6379) or "
            "`auto`: ray:// and http:// addresses do not work. `--ray local` runs on this machine.",
        )
