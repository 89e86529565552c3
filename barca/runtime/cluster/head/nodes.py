"""Joining a cluster, and tracking what its nodes have.

Ray retries a wrong address for minutes and aborts without a token, so both are checked before joining.

Ray places the tasks. A run submits about twice what fits, so that no worker waits for the head, and so that
the autoscaler sees demand even when there is no worker yet. It does not tell a driver what nodes it
can add, so a weight may exceed them all. If it adds none, a placeholder task asks for a node with one CPU.
"""

import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from barca.errors import InfraError
from barca.planner.declarations.options import needs_text
from barca.planner.nodes import Needs
from barca.runtime import ray_compat
from barca.runtime.dispatch.events import Limits
from barca.runtime.dispatch.pool import resource_options
from barca.settings.cluster import Cluster, check_address
from barca.settings.config import Settings
from barca.tracking.kernel.monitor import WORKER_VARIABLES

_CONNECT_SECONDS = 5
_SEED = "PYTHONHASHSEED"
_ADDRESS_FIX = "Give the HOST:PORT of the head's GCS, usually port 6379. `--ray local` runs on this machine."
_TOKEN_FIX = (
    "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's token. "
    "For a cluster that has none, set RAY_AUTH_MODE=disabled."
)
_TLS_FIX = "If the cluster uses TLS, set RAY_USE_TLS and the RAY_TLS_ variables as they are for Ray."
_MIN_BACKLOG = 64
_MIN_TASKS = 8
_AUTOSCALER_WAIT, _DEFAULT_WAIT = 900, 20
_PLACEHOLDER_WAIT, _PLACEHOLDER_WAIT_WHILE_ADDING = 15, 300
"""The autoscaler looks at the demand every 5 seconds, and shows a node that it adds at its next look."""
_CPU_RESOURCE_AMOUNT = 0.001
"""So little that one unit on a node never limits its tasks."""


def join(cluster: Cluster, environ: Mapping[str, str]) -> tuple[Any, str]:
    """Attach to the cluster as a job. Returns a client of its GCS, and this node's IP address."""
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
    """Return the address that `ray start` left. Unlike Ray's `auto`, this never finds an engine's cluster."""
    folder = ray_compat.temp_folder(environ)
    if not (address := ray_compat.started_address(folder)):
        raise InfraError(f"the Ray address is `auto`, and `ray start` left none in {folder}", _ADDRESS_FIX)
    return address


def _client(address: str, name: str) -> Any:
    from ray.exceptions import AuthenticationError

    if not ray_compat.has_token():
        raise InfraError(f"there is no token for {name}", _TOKEN_FIX)
    answer: Future[Any] = Future()
    threading.Thread(target=_connect, args=(address, answer), daemon=True).start()
    try:
        return answer.result(_CONNECT_SECONDS)
    except AuthenticationError:
        raise InfraError(f"{name} refused the token", _TOKEN_FIX) from None
    except Exception as error:
        if refused := getattr(error, "strerror", None):
            raise InfraError(f"cannot reach {name}: {refused}", _ADDRESS_FIX) from None
        raise InfraError(
            f"cannot reach {name}: no GCS answered within {_CONNECT_SECONDS} s", f"{_ADDRESS_FIX} {_TLS_FIX}"
        ) from None


def _connect(address: str, answer: "Future[Any]") -> None:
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
    """Return whether the node is this machine. Its socket's path is the same on all, so its address counts
    too.
    """
    if not os.path.exists(node.raylet_socket):
        return False
    try:
        _listen(node.host, 0).close()
    except OSError:
        return False
    return True


def listen_for_workers(host: str, ports: range) -> socket.socket:
    """Listen on the first of the ports that is free."""
    for port in ports:
        try:
            return _listen(host, port)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
    raise InfraError(
        f"the run cannot listen for its workers at {host}, on a port from {ports[0]} to {ports[-1]}: {cause}",
        "Each run in progress takes one port. Give more in [cluster] ports or BARCA_CLUSTER_PORTS.",
    )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=4096)


class Nodes:
    """The cluster's live nodes, and the limits of a run that follow from them."""

    def __init__(self, gcs: Any, settings: Settings) -> None:
        assert settings.cluster
        self._gcs, self._settings, self._node_wait = gcs, settings, settings.cluster.node_wait
        self._cpu_resource = settings.cluster.cpu_resource
        self._placeholders: dict[Needs, Any] = {}
        self.alive: dict[str, dict[str, float]] = {}  # by id, its resources
        self._once_had: set[Needs] = set()
        self._lacking_since: dict[Needs, float] = {}
        self.refresh()

    def refresh(self) -> None:
        try:
            found = ray_compat.live_nodes(self._gcs)
        except Exception as error:
            raise InfraError(
                f"the Ray cluster no longer answers: {error}",
                "Run the command again when its head is back: finished assets are cached.",
            ) from None
        self.alive = {node.id: node.resources for node in found}
        totals: Counter[str] = Counter()
        for resources in self.alive.values():
            totals.update(resources)
        settings, cpus = self._settings, int(totals["CPU"])
        size = cpus + max(cpus, _MIN_BACKLOG) if settings.follows_cluster else 0
        self.limits = Limits(
            size or settings.pool_size,
            size or settings.capacity,
            {name: 2 * amount for name, amount in totals.items()},
            min_tasks=_MIN_TASKS,
            max_servers=0,  # an idle worker would hold its node's resources
            loses_objects=True,
        )

    def with_cpu_resource(self, needs: Needs) -> Needs:
        """Add `[cluster] cpu_resource`, unless a GPU or a custom resource already says where the step runs.

        Ray's autoscaler only prefers nodes without GPUs, and adds GPU nodes once it may add no others.
        """
        if not self._cpu_resource or any(name != "memory" for name, _ in needs):
            return needs
        return (*needs, (self._cpu_resource, _CPU_RESOURCE_AMOUNT))

    def cpus_for(self, weight: int, needs: Needs) -> int:
        """Return the CPUs to ask for: the weight, capped at the largest node with these needs, or 0 if
        none.
        """
        fitting = (
            int(node.get("CPU", 0))
            for node in self.alive.values()
            if all(node.get(name, 0) >= amount for name, amount in needs)
        )
        if most := max(fitting, default=0):
            self._once_had.add(needs)
            self._lacking_since.pop(needs, None)
        return min(weight, most)

    def ask_for_smaller(self, unmet: set[Needs]) -> None:
        """Keep a placeholder task waiting for each of these needs that the autoscaler adds no node for.

        The steps' own tasks keep their CPUs, or many would start at once on the first node to arrive.
        """
        import ray

        for needs in self._placeholders.keys() - unmet:
            ray.cancel(self._placeholders.pop(needs))
        for needs in filter(self._is_passed_over, unmet - self._placeholders.keys()):
            self._placeholders[needs] = ray.remote(**resource_options(1, needs))(lambda: None).remote()

    def _is_passed_over(self, needs: Needs) -> bool:
        """Return whether the wait is too long. A node that is being added may be for other work."""
        waited = self._waited(needs)
        return waited > _PLACEHOLDER_WAIT and (
            waited > _PLACEHOLDER_WAIT_WHILE_ADDING or not ray_compat.autoscaler_state(self._gcs).is_adding
        )

    def _waited(self, needs: Needs) -> float:
        return time.monotonic() - self._lacking_since.setdefault(needs, time.monotonic())

    def refusal(self, step: str, needs: Needs) -> InfraError | None:
        """Return the error for a step that fits no node, or None while such a node may still appear."""
        waited, limit = self._waited(needs), self._node_wait
        if limit is None:
            limit = _DEFAULT_WAIT if waited > _DEFAULT_WAIT and self._cannot_appear(needs) else None
        if waited < (_AUTOSCALER_WAIT if limit is None else limit):
            return None
        return InfraError(
            f"'{step}' needs {self.describe(needs)}, and in {waited:.0f} s the cluster had none",
            "Add such a node or a worker group, or ask for less. [cluster] node_wait sets how long to wait.",
        )

    def _cannot_appear(self, needs: Needs) -> bool:
        """Return whether no node has ever had these resources, and no autoscaler can add one."""
        if needs == self.with_cpu_resource(()) or needs in self._once_had:
            return False
        autoscaler = ray_compat.autoscaler_state(self._gcs)
        ruled_out = [each.keys() - {"CPU"} for each in autoscaler.infeasible if each.get("CPU") == 1]
        # That list also has the requests beyond its limit of nodes, while it adds those that it may.
        return not autoscaler.exists or (dict(needs).keys() in ruled_out and not autoscaler.is_adding)

    def describe(self, needs: Needs) -> str:
        own = tuple(each for each in needs if each != (self._cpu_resource, _CPU_RESOURCE_AMOUNT))
        text = f"a node with {needs_text(own) or 'a CPU'}"
        return text if own == needs else f"{text} and the resource {self._cpu_resource}"
