"""How a worker on a node joins its run: it fetches the bootstrap, copies the project and connects."""

import faulthandler
import marshal
import os
import pickle
import socket
import subprocess
import sys
import time
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import structs

from barca.errors import InfraError
from barca.runtime import ray_compat
from barca.runtime.cluster import relay
from barca.runtime.cluster.blobs import BlobCache, get
from barca.runtime.cluster.node import folders
from barca.runtime.cluster.node.project_copy import ProjectCopy
from barca.runtime.cluster.protocol import WorkerBootstrap, build_id
from barca.runtime.messages import FanOut, Report, Setup
from barca.runtime.worker.channel import Channel
from barca.tracking import hooks

_WAIT_SECONDS = 0.05
_GIVEN_BY_RAY = "CUDA_VISIBLE_DEVICES"


class NodeSession:
    """A worker's place in a run: the bootstrap, the project's copy, a scratch folder and the channel."""

    def __init__(self, address: str) -> None:
        import ray

        theirs, reference = address.split()
        self.host = socket.gethostname()
        if theirs != build_id():
            raise InfraError(
                f"the node {self.host} has Barca {build_id()}, and the head has {theirs}",
                "Install the same Barca on every node, as by using one image for all.",
            )
        self.bootstrap: WorkerBootstrap = get(pickle.loads(b64decode(reference)))
        self._node = ray.get_runtime_context().get_node_id()
        self.node_folder = folders.node_folder()
        run_folder, self._folder_lock = folders.lock_run_folder(self.node_folder, self.bootstrap.run)
        folders.remove_unused(self.node_folder)  # after runs whose relays were killed
        self.scratch = f"{run_folder}/{os.urandom(6).hex()}"
        self.own_folders = (self.node_folder, ray_compat.node_temp_folder())
        self.blobs = BlobCache(self.node_folder)
        self.copy = ProjectCopy(run_folder, self.bootstrap.setup.snapshot.root)
        with suppress(OSError):
            os.setpgid(0, 0)
        ray_compat.silence_lost_object_statistics()
        try:
            self._unpack()
            self.channel = _NodeChannel(self._connect)
        except BaseException:  # there is no relay to clean up
            os.close(self._folder_lock)
            folders.remove_unused(self.node_folder)
            raise
        os.close(self._folder_lock)
        faulthandler.enable(2, all_threads=False)  # Ray does not pass on the signal that ended a worker

    def apply_setup(self) -> Setup:
        """Put the run's variables on top of the node's own, and return the setup with this node's paths."""
        setup, copy = self.bootstrap.setup, self.copy
        given = {name: value for name, value in setup.environ.items() if name != _GIVEN_BY_RAY}
        entries = filter(None, given.get("PYTHONPATH", "").split(os.pathsep))
        if moved := os.pathsep.join(map(copy.path, entries)):
            given["PYTHONPATH"] = moved
        for name in self.bootstrap.unset:
            os.environ.pop(name, None)
        os.environ.update(given)
        time.tzset()
        sys.dont_write_bytecode = True
        # An image may hold an older copy of the project. The environment that it holds is the node's own.
        sys.path[:] = [each if "-packages" in each else copy.path(each) for each in sys.path]
        # Which GPU a step was given says nothing of its result.
        environ = {name: value for name, value in os.environ.items() if name != _GIVEN_BY_RAY}
        environ |= {name: setup.environ[name] for name in {_GIVEN_BY_RAY} & setup.environ.keys()}
        store = setup.store and structs.replace(setup.store, root=self.scratch)
        return structs.replace(setup, snapshot=copy.snapshot(setup.snapshot), environ=environ, store=store)

    def _unpack(self) -> None:
        try:
            os.makedirs(f"{self.scratch}/.barca")
            self.copy.make(self.bootstrap.tree, self.blobs)
        except OSError as error:
            raise InfraError(
                f"the node {self.host} cannot copy the project to {self.node_folder}: {error.strerror}",
                "Give Ray's nodes a writable temporary folder (TMPDIR) with enough space.",
            ) from None

    def _connect(self, readings: Sequence[int]) -> socket.socket:
        """Start a relay, wait until it has connected to the run, and return the socket to the relay."""
        run = self.bootstrap
        request = (run.host, run.port, run.password + self._node.encode(), run.run_password, run.tls)
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = (theirs.fileno(), *readings)
            numbers = map(str, (self._folder_lock, os.getpid(), *descriptors))
            started = subprocess.run(
                [sys.executable, "-P", relay.__file__, self.node_folder, *numbers],
                input=marshal.dumps(request),
                stdout=subprocess.PIPE,
                pass_fds=(self._folder_lock, *descriptors),
                start_new_session=True,
            )
        if started.returncode:
            cause = started.stdout.decode().strip() or f"its relay exited with code {started.returncode}"
            raise InfraError(
                f"the node {self.host} cannot reach the run at {run.host}:{run.port}: {cause}",
                "Let the nodes connect to that port of the head. [cluster] ports sets which ones runs use."
                + (f" The head's certificate must name {run.host}." if run.tls else ""),
            )
        return ours


class _NodeChannel(Channel):
    def _answer_to(self, report: Report) -> Any:
        """Wait for the run's answer. In `parallel` this blocks in Ray, which then lends the CPUs to the
        branches.
        """
        import ray

        if isinstance(report, FanOut):
            with hooks.paused():
                never = pickle.loads(self.received.get())
                while self.received.empty():
                    ray.wait([never], timeout=_WAIT_SECONDS)
        return self.received.get()
