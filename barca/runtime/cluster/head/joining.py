"""Joining a cluster. Ray retries a wrong address for minutes and aborts without a token, so we look first."""

import os
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from barca.errors import InfraError
from barca.runtime import ray_compat
from barca.settings.cluster import Cluster, check_address
from barca.tracking.monitor import WORKER_VARIABLES

_ANSWER_SECONDS = 5
_SEED = "PYTHONHASHSEED"
_ADDRESS_FIX = "Give the HOST:PORT of the head's GCS, usually port 6379. `--ray local` runs on this machine."
_TOKEN_FIX = (
    "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's token. "
    "For a cluster that has none, set RAY_AUTH_MODE=disabled."
)


def join(cluster: Cluster, environ: Mapping[str, str]) -> tuple[Any, str]:
    """Become a job of the cluster. Returns a client of its GCS, and this node's IP address."""
    check_address(cluster)
    ray_compat.take_settings(environ)
    address = _started_here(environ) if cluster.address == "auto" else cluster.address
    name = f"the Ray cluster at {address} ({cluster.source})"
    gcs = _client(address, name)
    try:
        _check_versions(gcs, name)
        nodes = [node for node in ray_compat.live_nodes(gcs) if _is_here(node)]
        if not nodes:
            raise InfraError(
                f"this machine is not a node of {name}",
                "Run Barca on the head. In a container beside Ray's, share Ray's temporary folder with it.",
            )
        node = max(nodes, key=lambda each: each.is_head)
        # A process reads its seed as it starts. In a RayJob, the job's own settings may have it already.
        seed = None if ray_compat.job_sets_variable(_SEED, environ) else environ.get(_SEED)
        # Ray's own way looks for the raylet's process, which another container of the pod cannot see.
        with ray_compat.connecting_to(lambda _: node.record):
            ray_compat.attach(address, WORKER_VARIABLES | ({_SEED: seed} if seed else {}))
    except InfraError:
        raise
    except Exception as error:
        raise InfraError(f"cannot join {name}: {error}", "Check that the cluster is healthy.") from None
    return gcs, node.host


def _started_here(environ: Mapping[str, str]) -> str:
    """Unlike Ray's `auto`, never a cluster that merely runs here, such as an engine's."""
    folder = ray_compat.temp_folder(environ)
    if not (address := ray_compat.started_address(folder)):
        raise InfraError(f"the Ray address is `auto`, and `ray start` left none in {folder}", _ADDRESS_FIX)
    return address


def _client(address: str, name: str) -> Any:
    from ray.exceptions import AuthenticationError

    if not ray_compat.has_token():
        raise InfraError(f"there is no token for {name}", _TOKEN_FIX)
    answer: Future[Any] = Future()
    threading.Thread(target=_call, args=(address, answer), daemon=True).start()
    try:
        return answer.result(_ANSWER_SECONDS)
    except AuthenticationError:
        raise InfraError(f"{name} refused the token", _TOKEN_FIX) from None
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"no GCS answered within {_ANSWER_SECONDS} s"
        raise InfraError(f"cannot reach {name}: {cause}", _ADDRESS_FIX) from None


def _call(address: str, answer: "Future[Any]") -> None:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port))).close()
        answer.set_result(ray_compat.connect_to_gcs(address))
    except Exception as error:
        answer.set_exception(error)


def _check_versions(gcs: Any, name: str) -> None:
    if mismatch := ray_compat.version_mismatch(gcs):
        theirs, ours = mismatch
        raise InfraError(
            f"{name} has Ray {theirs[0]} and Python {theirs[1]}, and Barca runs on Ray {ours[0]} "
            f"and Python {ours[1]}",
            "Use one image, or one set of versions, for Barca and for every node.",
        )


def _is_here(node: ray_compat.NodeInfo) -> bool:
    """Every node has its raylet's socket at the same path, so its address has to be ours as well."""
    if not os.path.exists(node.raylet_socket):
        return False
    try:
        listen_on(node.host).close()
    except OSError:
        return False
    return True


def listen_on(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=4096)
