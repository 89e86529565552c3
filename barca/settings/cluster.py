"""Which Ray cluster runs the steps, and what of the project travels to its nodes."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from barca.errors import UsageError
from barca.settings.sizes import parse_size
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


def load_cluster(toml: dict[str, Any], environ: Mapping[str, str]) -> Cluster | None:
    """None if the steps run on this machine."""
    choices = (
        (environ.get("BARCA_RAY_ADDRESS"), "--ray or BARCA_RAY_ADDRESS"),
        (toml.get("execution", {}).get("ray_address"), "[execution] ray_address"),
        (environ.get("RAY_ADDRESS"), "RAY_ADDRESS"),
    )
    address, source = next(((a, source) for a, source in choices if a), ("local", ""))
    if address == "local":
        return None
    table = toml.get("cluster", {})
    if not (max_bytes := parse_size(table.get("max_project_size", "100MB"))):
        raise UsageError(
            f"invalid [cluster] max_project_size in barca.toml: {table['max_project_size']!r}",
            'Make it a size such as "500MB".',
        )
    return Cluster(address, source, table.get("exclude", []), max_bytes, table.get("node_wait"))


def check_address(cluster: Cluster) -> None:
    """Only when a step has to run, since Ray's own variable may be set for other programs."""
    found = re.fullmatch(_ADDRESS, cluster.address, re.ASCII)
    if not found or int(found[1] or 0) > 65535:
        raise UsageError(
            f"invalid Ray address {redact(cluster.address)!r} ({cluster.source})",
            "Run Barca on the cluster's head, with the HOST:PORT of its GCS (such as 127.0.0.1:6379) or "
            "`auto`: ray:// and http:// addresses do not work. `--ray local` runs on this machine.",
        )
