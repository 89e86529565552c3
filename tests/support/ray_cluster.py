"""A real Ray cluster on loopback: a head with no CPUs, and worker nodes that are added and killed.

Each node is this file run as a script. A worker node has a mount namespace in which the cluster's
`hidden` folder, where projects go, is empty, and its temporary folder is its own. No node starts
Ray's dashboard, which would query cloud metadata addresses.
"""

import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from barca.runtime.ray_compat import SAFE_ENVIRONMENT
from barca.system import process_tree

_HIDE = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$TMPDIR" && shift && exec "$@"'
_SYSTEM_CONFIG = {
    # A dead node is noticed in seconds, where Ray's defaults take up to half a minute.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_failure_threshold": 4,
    "enable_metrics_collection": False,
    "prestart_worker_first_driver": False,
}


@cache
def _unshare():
    """The command that gives a mount namespace. Without the right to mount, it takes a user namespace."""
    for command in (["unshare", "--mount"], ["unshare", "--mount", "--map-root-user"]):
        trial = shlex.join([*command, "mount", "-t", "tmpfs", "none", "/tmp"])
        status, said = subprocess.getstatusoutput(trial)
        if not status:
            return command
    raise RuntimeError(
        f"the cluster tests hide the project from nodes in a mount namespace, but `{trial}` said: {said}\n"
        "Run them on Linux with user namespaces allowed, or as root (in a container, with CAP_SYS_ADMIN)."
    )


class Cluster:
    def __init__(self, folder):
        self.folder, self.nodes = Path(folder), []
        self.hidden, self.token = self.folder / "projects", self.folder / "token"
        self.hidden.mkdir()
        (self.folder / "tmp").mkdir()
        self.token.write_text(secrets.token_hex(32))
        self.address = None

    @property
    def env(self):
        """The variables that point Barca at it: `project.env |= cluster.env`."""
        return {"BARCA_RAY_ADDRESS": self.address, "RAY_AUTH_TOKEN_PATH": str(self.token)}

    @property
    def logs(self):
        return self.folder / "session_latest" / "logs"

    def start_head(self):
        self.address = self._start([], {"num_cpus": 0, "_system_config": _SYSTEM_CONFIG}, {})[1]

    def add_node(self, cpus, gpus=0, resources=None, environ=None):
        """Returns its process, once the node has joined."""
        hide = [*_unshare(), "sh", "-c", _HIDE, "sh", str(self.hidden)]
        options = {"num_cpus": cpus, "num_gpus": gpus, "resources": resources, "gcs_address": self.address}
        return self._start(hide, options, environ or {})[0]

    def barcas_folder(self, node):
        """On a worker node, whose user is root."""
        return Path(f"/proc/{node.pid}/root{self.folder}/tmp/barca-node-0")

    def demand(self):
        """The waiting requests, as the autoscaler is told of them."""
        head = self.nodes[0]
        print(file=head.stdin, flush=True)
        return json.loads(head.stdout.readline())

    def kill(self, node):
        """As a power cut would: every process of the node stops before any hears of another's end."""
        pids = [node.pid, *process_tree.descendants(node.pid)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        node.communicate()
        self.nodes.remove(node)

    def _start(self, prefix, options, environ):
        environ = {name: os.environ[name] for name in ("PATH", "HOME")} | SAFE_ENVIRONMENT | environ
        environ |= {"RAY_AUTH_TOKEN_PATH": str(self.token), "TMPDIR": str(self.folder / "tmp")}
        node = subprocess.Popen(
            [*prefix, sys.executable, "-P", __file__, json.dumps(options | {"temp_dir": str(self.folder)})],
            env=environ | {"AWS_EC2_METADATA_DISABLED": "true"},
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.nodes.append(node)
        address = node.stdout.readline().strip()
        assert address, "the node did not start"
        return node, address


@contextmanager
def running_cluster():
    """A head alone."""
    _unshare()
    cluster = Cluster(tempfile.mkdtemp(prefix="barca-ray-", dir="/tmp"))
    try:
        cluster.start_head()
        yield cluster
    finally:
        for node in cluster.nodes[::-1]:
            cluster.kill(node)
        shutil.rmtree(cluster.folder, ignore_errors=True)


def _be_a_node(options):
    import time

    from ray._private import node, parameter, services
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    process_tree.adopt_orphans()
    services.start_api_server = lambda *arguments, **keywords: ("", None)
    node.Node.start_monitor = lambda self: None
    parameters = parameter.RayParams(
        include_dashboard=False,
        include_log_monitor=False,
        object_store_memory=300 << 20,
        memory=4 * 10**9,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        **options,
    )
    head = "gcs_address" not in options
    started = node.Node(parameters, head=head, shutdown_at_exit=False, spawn_reaper=False)
    while started.node_id not in {each.hex() for each in started.get_gcs_client().get_all_node_info()}:
        time.sleep(0.05)
    print(started.gcs_address, flush=True)
    for _ in sys.stdin:  # until the tests' process has ended
        waiting = get_cluster_resource_state(started.get_gcs_client()).pending_resource_requests
        bundles = [dict(each.request.resources_bundle) for each in waiting for _ in range(each.count)]
        print(json.dumps(bundles), flush=True)
    for pid in process_tree.descendants(os.getpid()):
        process_tree.kill(pid)


if __name__ == "__main__":
    _be_a_node(json.loads(sys.argv[1]))
