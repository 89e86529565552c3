"""The invitation that a run leaves in the object store for its workers."""

import os
from base64 import b64encode
from typing import Any

from msgspec import structs

from barca.runtime.cluster.head.blobs import post
from barca.runtime.cluster.head.tree import ProjectFiles
from barca.runtime.cluster.head.variables import travelling
from barca.runtime.cluster.protocol import WorkerBootstrap, build_id
from barca.runtime.messages import Setup
from barca.runtime.project import Project
from barca.settings.config import Settings


class Invitations:
    def __init__(self, project: Project) -> None:
        """A project that is too large is refused here, before the cluster is asked for anything."""
        self._project, self._nodes = project, list(project.graph.nodes.values())
        self._survey = ProjectFiles(project.settings, project.snapshot, self._nodes)

    def issue(self, setup: Setup, listening: tuple[Any, ...]) -> tuple[WorkerBootstrap, str]:
        """Also returns what a task is given to find it. That is no secret, and may be in Ray's logs."""
        import ray

        settings = self._project.settings
        environ = travelling(settings, setup.snapshot, self._nodes)
        store = setup.store and _for_the_store(settings, environ)
        invitation = WorkerBootstrap(
            host=listening[0],
            port=listening[1],
            password=os.urandom(32),
            countersign=os.urandom(32),
            run=os.urandom(8).hex(),
            setup=Setup(setup.snapshot, environ, setup.umask, {}, store),
            unset=[name for node in self._nodes for name in node.env if name not in environ],
            withheld=frozenset(settings.environ.keys() - environ.keys()),
            packages=self._project.graph.modules.packages.everything,
            tree=self._survey.packed(post),
        )
        return invitation, f"{build_id()} {b64encode(portable(ray.put(invitation))).decode()}"


def portable(reference: Any) -> bytes:
    """A reference that can travel outside Ray. Its object then stays until the run ends."""
    from ray import cloudpickle

    return bytes(cloudpickle.dumps(reference))


def _for_the_store(settings: Settings, environ: dict[str, str]) -> Settings:
    access = structs.replace(settings.access, environ=environ)
    return structs.replace(settings, environ=environ, access=access, server=None, telemetry=None)
