"""The test cluster's own network: what its nodes can reach, and that it does not outlive the tests."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.harness import alive, until


@pytest.fixture(autouse=True)
def _needs_namespaces(ray_cluster):
    if not ray_cluster.head.name:
        pytest.skip("network namespaces take Linux, root and iproute2")


def holders(namespace):
    """The processes that are in it or hold it open."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for link in (process / "ns/net", *(process / "fd").iterdir()):
                with suppress(OSError):
                    found |= {int(process.name)} if os.readlink(link) == namespace else set()
    return found


def test_each_node_has_a_network_of_its_own_with_no_route_out(cluster_project, ray_cluster):
    cluster_project.pipeline("""
        def look():
            trace("network", os.readlink("/proc/self/ns/net"))
            for route in Path("/proc/net/route").read_text().splitlines()[1:]:
                trace("routes", route.split()[1:3])
        @task(gpus=1)
        def one(): look()
        @task(resources={"licence": 1})
        def two(): look()
    """)
    cluster_project.json("run", "one,two")
    assert len({*cluster_project.lines("network"), ray_cluster.head.name}) == 3
    assert cluster_project.lines("routes") == ["['000200C0', '00000000']"] * 2  # 192.0.2.0, and no gateway


def test_no_namespace_outlives_tests_that_are_killed():
    script = """if True:
        import subprocess, sys
        from support.ray_cluster import running_cluster
        with running_cluster() as cluster, cluster.head.entered():
            subprocess.Popen(["sleep", "600"], start_new_session=True)  # as an engine would stay
            print(cluster.head.name, cluster.folder, cluster.engines, flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2], **pipes) as tests:
        name, *folders = tests.stdout.readline().split()
        assert len(pids := holders(name)) > 3
        tests.kill()
    until(lambda: not any(map(alive, pids)))
    for folder in folders:
        shutil.rmtree(folder)
