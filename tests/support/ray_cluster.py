"""A real Ray cluster: a head with no CPUs, and worker nodes that are added and killed.

A worker node has a mount namespace in which the cluster's `hidden` folder, where projects go, is empty,
and the temporary folder and Ray's are its own. Where the tests may make network namespaces, each node has
one, and Barca runs in the head's. Elsewhere the nodes share loopback.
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
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest import SkipTest

from support.harness import Project, engine_folder
from support.networks import new_network

from barca.runtime.ray_compat import SAFE_ENVIRONMENT
from barca.system import process_tree

_HIDE = """
mount -t tmpfs none "$1" && mount -t tmpfs none "$TMPDIR" && mount --bind "$2" "$3" && shift 3 && exec "$@"
"""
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
    raise SkipTest(
        f"the cluster tests hide the project from nodes in a mount namespace, but `{trial}` said: {said}\n"
        "Run them on Linux with user namespaces allowed, or as root (in a container, with CAP_SYS_ADMIN)."
    )


class Cluster:
    def __init__(self, folder, network, engines, environ):
        self.folder, self.network, self.engines, self.nodes = Path(folder), network, engines, []
        self.head, self._environ = network.add_host(), environ
        self.hidden, self.token = self.folder / "projects", self.folder / "token"
        self.hidden.mkdir()
        (self.folder / "tmp").mkdir()
        self.token.write_text(secrets.token_hex(32))
        self.address = None

    @property
    def env(self):
        """The variables that point Barca at it."""
        return {"BARCA_RAY_ADDRESS": self.address, "RAY_AUTH_TOKEN_PATH": str(self.token)} | self._environ

    @property
    def logs(self):
        """Ray's log files, of every node."""
        return [path for path in self.folder.glob("ray*/session_*_*/logs/**/*") if path.is_file()]

    @contextmanager
    def project(self, base):
        """A project whose steps run here. Meanwhile this thread, and what it starts, is on the head."""
        made = Project(base, self.engines, root=self.hidden / base.name)
        made.env |= self.env
        del made.env["BARCA_POOL_SIZE"]
        with self.head.entered(), closing(made):
            yield made

    def start_head(self):
        self.address = self._start(self.head, [], {"num_cpus": 0, "_system_config": _SYSTEM_CONFIG}, {})[1]

    def add_node(self, cpus, gpus=0, resources=None, environ=None):
        """Returns its process, once the node has joined."""
        own = tempfile.mkdtemp(prefix="ray-", dir=self.folder)
        hide = [*_unshare(), "sh", "-c", _HIDE, "sh", self.hidden, own, self.folder / "ray"]
        options = {"num_cpus": cpus, "num_gpus": gpus, "resources": resources, "gcs_address": self.address}
        return self._start(self.network.add_host(), hide, options, environ or {})[0]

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

    def _start(self, host, prefix, options, environ):
        environ = {name: os.environ[name] for name in ("PATH", "HOME")} | SAFE_ENVIRONMENT | environ
        environ |= {"RAY_AUTH_TOKEN_PATH": str(self.token), "TMPDIR": str(self.folder / "tmp")}
        options |= {"temp_dir": str(self.folder / "ray"), "node_ip_address": host.address}
        script = Path(__file__).with_name("ray_node.py")
        with host.entered():
            node = subprocess.Popen(
                [*prefix, sys.executable, "-P", script, json.dumps(options), host.name],
                env=self._environ | environ | {"AWS_EC2_METADATA_DISABLED": "true"},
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
def running_cluster(environ=None, loopback=False):
    """A head alone. Barca and every node get the variables `environ`.

    It has an engine of its own, since a run has the network of its engine.
    """
    _unshare()
    with closing(new_network(loopback)) as network, engine_folder() as engines:
        cluster = Cluster(tempfile.mkdtemp(prefix="barca-ray-", dir="/tmp"), network, engines, environ or {})
        try:
            cluster.start_head()
            yield cluster
        finally:
            for node in cluster.nodes[::-1]:
                cluster.kill(node)
            shutil.rmtree(cluster.folder, ignore_errors=True)
