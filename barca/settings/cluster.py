"""Which Ray cluster runs the steps, how its nodes are used, and which project files they are sent."""

import re
from collections.abc import Mapping

from msgspec import Struct

from barca.errors import UsageError
from barca.settings.sizes import parse_size
from barca.settings.toml_file import PORTS, TomlFile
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
    ports: range  # where a run may listen for its workers. Port 0 is any free one
    cpu_resource: str  # the custom resource of the nodes for steps that ask for no GPU or other resource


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
    if given := environ.get("BARCA_CLUSTER_PORTS"):
        ports = _ports(given, "BARCA_CLUSTER_PORTS")
    else:
        ports = _ports(str(table.ports), "[cluster] ports in barca.toml")
    cpu_resource = environ.get("BARCA_CLUSTER_CPU_RESOURCE") or table.cpu_resource
    if cpu_resource in ("CPU", "GPU", "memory", "object_store_memory"):
        raise UsageError(
            f"invalid [cluster] cpu_resource or BARCA_CLUSTER_CPU_RESOURCE: {cpu_resource!r} is Ray's own",
            'Name a custom resource that only the nodes without GPUs have, such as "cpu_node".',
        )
    return Cluster(address, source, table.exclude, max_bytes, table.node_wait, ports, cpu_resource)


def _ports(text: str, source: str) -> range:
    found = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", text, re.ASCII)
    ports = found and range(int(found[1]), int(found[2] or found[1]) + 1)
    if not ports or ports[-1] > 65535 or (ports[0] == 0 and len(ports) > 1):
        raise UsageError(f"invalid {source}: {text!r}", f"Make it {PORTS}.")
    return ports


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
