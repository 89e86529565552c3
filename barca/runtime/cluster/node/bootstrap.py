"""A worker joins its run: it takes the invitation, calls the head, and moves into the project's copy."""

import faulthandler
import hmac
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
from barca.runtime.cluster.node import folders
from barca.runtime.cluster.node.blob_cache import BlobCache, get
from barca.runtime.cluster.node.project_copy import ProjectCopy
from barca.runtime.cluster.protocol import WorkerBootstrap, build_id
from barca.runtime.messages import FanOut, Report, Setup
from barca.runtime.worker.channel import Channel
from barca.tracking import hooks

_CALL_SECONDS = 60
_WAIT_SECONDS = 0.05
_GIVEN_BY_RAY = "CUDA_VISIBLE_DEVICES"


class Arrival:
    def __init__(self, ticket: str) -> None:
        import ray

        theirs, reference = ticket.split()
        self.host = socket.gethostname()
        if theirs != build_id():
            raise InfraError(
                f"the node {self.host} has Barca {build_id()}, and the head has {theirs}",
                "Install the same Barca on every node, as by using one image for all.",
            )
        self.invitation: WorkerBootstrap = get(pickle.loads(b64decode(reference)))
        self._node = ray.get_runtime_context().get_node_id()
        self.node_folder = folders.node_folder()
        run_folder, self._lease = folders.lease(self.node_folder, self.invitation.run)
        folders.sweep(self.node_folder)  # after runs whose relays were killed
        self.scratch = f"{run_folder}/{os.urandom(6).hex()}"
        self.own_folders = (self.node_folder, ray_compat.node_temp_folder())
        self.parcels = BlobCache(self.node_folder)
        self.copy = ProjectCopy(run_folder, self.invitation.setup.snapshot.root)
        with suppress(OSError):
            os.setpgid(0, 0)
        ray_compat.silence_lost_object_statistics()
        try:
            self._unpack()
            self.channel = _NodeChannel(self._call)
        except BaseException:  # there is no relay to clear up
            os.close(self._lease)
            folders.sweep(self.node_folder)
            raise
        os.close(self._lease)
        faulthandler.enable(2, all_threads=False)  # Ray does not pass on the signal that ended a worker

    def move_in(self) -> Setup:
        """Put the run's variables on top of the node's own. Returns the setup as it is on this node."""
        setup, copy = self.invitation.setup, self.copy
        given = {name: value for name, value in setup.environ.items() if name != _GIVEN_BY_RAY}
        entries = filter(None, given.get("PYTHONPATH", "").split(os.pathsep))
        if moved := os.pathsep.join(map(copy.path, entries)):
            given["PYTHONPATH"] = moved
        for name in self.invitation.unset:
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
            self.copy.make(self.invitation.tree, self.parcels)
        except OSError as error:
            raise InfraError(
                f"the node {self.host} cannot copy the project to {self.node_folder}: {error.strerror}",
                "Give Ray's nodes a writable temporary folder (TMPDIR) with room for it.",
            ) from None

    def _call(self, readings: Sequence[int]) -> socket.socket:
        invitation = self.invitation
        try:
            run = socket.create_connection((invitation.host, invitation.port), _CALL_SECONDS)
            run.sendall(invitation.password + self._node.encode())
            run.settimeout(None)
            if not hmac.compare_digest(
                run.recv(len(invitation.countersign), socket.MSG_WAITALL), invitation.countersign
            ):
                raise ConnectionError("it is not the run that answered")
        except OSError as error:
            raise InfraError(
                f"the node {self.host} cannot reach the run at {invitation.host}:{invitation.port}: {error}",
                "Let the nodes connect to any port of the head, as they must to a driver of Ray's.",
            ) from None
        relay.keep_alive(run)
        ours, theirs = socket.socketpair()
        with run, theirs:
            descriptors = (run.fileno(), theirs.fileno(), *readings)
            numbers = map(str, (self._lease, os.getpid(), *descriptors))
            subprocess.run(
                [sys.executable, "-P", relay.__file__, self.node_folder, *numbers],
                stdin=subprocess.DEVNULL,
                pass_fds=(self._lease, *descriptors),
                start_new_session=True,
                cwd="/",
                check=True,
            )
        return ours


class _NodeChannel(Channel):
    def _answer_to(self, report: Report) -> Any:
        """`parallel` waits for its own task's end, which makes Ray lend its CPUs to the branches."""
        import ray

        if isinstance(report, FanOut):
            with hooks.paused():
                never = pickle.loads(self.received.get())
                while self.received.empty():
                    ray.wait([never], timeout=_WAIT_SECONDS)
        return self.received.get()
