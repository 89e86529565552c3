import os
from pathlib import Path

import pytest
from support.harness import Project, engine_folder
from support.object_store import moto_server, new_bucket
from support.ray_cluster import running_cluster

_RAY_FIXTURES = {"engines", "lone_project", "ray_cluster", "empty_cluster"}

# `make test` puts the programs that this machine lacks here.
os.environ["PATH"] += os.pathsep + str(Path(__file__).parents[1] / ".tools" / "bin")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test that can start Ray, which `make test-fast` leaves out."""
    for item in items:
        # A parameter may name a fixture, for `request.getfixturevalue`.
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        named = {each for each in parameters if isinstance(each, str)}
        if _RAY_FIXTURES & set(item.fixturenames) or named & {"project", "cluster_project"}:
            item.add_marker(pytest.mark.ray)


@pytest.fixture(scope="session")
def engines():
    with engine_folder() as folder:
        yield folder


@pytest.fixture
def project(tmp_path, engines):
    """A project on the engine that all tests share."""
    made = Project(tmp_path, engines)
    yield made
    made.close()


@pytest.fixture
def lone_project(tmp_path):
    """A project with no engine up yet, for tests that start, stop or kill one."""
    with engine_folder() as folder:
        made = Project(tmp_path, folder)
        yield made
        made.close()


@pytest.fixture(scope="session")
def moto():
    with moto_server() as port:
        yield port


@pytest.fixture
def s3(moto):
    """The variables that point Barca at a new bucket on loopback: `project.env |= s3`."""
    return new_bucket(moto)


@pytest.fixture(scope="session")
def ray_cluster():
    """A head with no CPUs and two nodes of two CPUs. One has two logical GPUs, and the other a `licence`."""
    with running_cluster() as cluster:
        cluster.add_node(2, gpus=2, environ={"NODE_NAME": "one"})
        cluster.add_node(2, resources={"licence": 1}, environ={"NODE_NAME": "two"})
        yield cluster


@pytest.fixture
def empty_cluster():
    """A head alone, for a test that adds and kills nodes."""
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster_project(request, tmp_path, ray_cluster):
    """A project that runs on the cluster, whose worker nodes can see `outside` but not the project."""
    if "moto" in request.fixturenames:
        ray_cluster.network.forward(request.getfixturevalue("moto"))
    with ray_cluster.project(tmp_path) as made:
        yield made
