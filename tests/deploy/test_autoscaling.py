"""Which pods Ray's autoscaler would start for a real run's demand, given the manifests.

The run waits on a test cluster with no worker. The schedulers of both autoscalers are called as a library.
"""

import signal
from collections import Counter
from types import SimpleNamespace

import pytest
from support.harness import until
from support.manifests import CLUSTER, JOB, manifest
from support.ray_cluster import running_cluster

pytestmark = pytest.mark.ray
SETTINGS = {n: v for n, v in manifest("ConfigMap")["data"].items() if n.startswith("BARCA_CLUSTER_")}


def config_of(spec):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    return _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": spec})


def launched_by_v1(config, demand):
    from ray.autoscaler._private.node_provider_availability_tracker import NodeAvailabilitySummary
    from ray.autoscaler._private.resource_demand_scheduler import ResourceDemandScheduler
    from ray.autoscaler.tags import NODE_KIND_HEAD, TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE

    head = config["head_node_type"]
    tags = {TAG_RAY_NODE_KIND: NODE_KIND_HEAD, TAG_RAY_USER_NODE_TYPE: head}
    provider = SimpleNamespace(node_tags=lambda _: tags, internal_ip=lambda _: "head")
    scheduler = ResourceDemandScheduler(
        provider, config["available_node_types"], config["max_workers"], head, config["upscaling_speed"]
    )
    return scheduler.get_nodes_to_launch(["head"], {}, demand, {}, [], {}, [], NodeAvailabilitySummary({}))[0]


def launched_by_v2(config, demand):
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil

    types = {
        name: NodeTypeConfig(name, each["min_workers"], each["max_workers"], resources=each["resources"])
        for name, each in config["available_node_types"].items()
    }
    requests = ResourceRequestUtil.group_by_count(list(map(ResourceRequestUtil.make, demand)))
    reply = ResourceDemandScheduler().schedule(SchedulingRequest(True, types, resource_requests=requests))
    return {each.instance_type: each.count for each in reply.to_launch}


def launched(demand, spec=CLUSTER):
    """By worker group, the pods that either autoscaler starts when there is only the head."""
    first, second = (each(config_of(spec), demand) for each in (launched_by_v1, launched_by_v2))
    assert first == second
    return first


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as made:
        yield made


@pytest.fixture
def waiting(cluster, tmp_path):
    """A project with the manifests' settings, whose steps each get a Ray task."""
    until(lambda: not cluster.demand())
    with cluster.project(tmp_path) as project:
        project.env |= SETTINGS | {"BARCA_COMM_COST_SECONDS": "0"}
        yield project


def demand_of(project, cluster, tasks):
    run = project.start("get")
    until(lambda: len(cluster.demand()) == tasks, 120)
    demand = cluster.demand()
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    return demand


@pytest.mark.parametrize(("options", "tasks"), [("", 64), ("weight=3", 21), ('memory="16GB"', 8)])
def test_steps_without_gpus_start_no_gpu_pod_however_many_there_are(waiting, cluster, options, tasks):
    waiting.pipeline(
        f'@asset(partitions={{"k": partitions(list(range(99)))}}, {options})\ndef v(k): return k'
    )
    demand = demand_of(waiting, cluster, tasks)
    assert launched(demand) == launched(demand, JOB["rayClusterSpec"]) == {"cpu": min(tasks, 10)}


def test_one_gpu_step_among_many_others_starts_one_gpu_pod(waiting, cluster):
    waiting.pipeline("""
        @asset(gpus=1)
        def model(): return 1
        @asset(partitions={"k": partitions(list(range(60)))})
        def v(k): return k
    """)
    assert launched(demand_of(waiting, cluster, 61)) == {"cpu": 10, "gpu": 1}


def test_steps_heavier_than_any_pod_start_one_and_then_take_it_in_turns(empty_cluster, tmp_path):
    cluster = empty_cluster
    with cluster.project(tmp_path) as project:
        project.write("barca.toml", "[cluster]\nnode_wait = 600")  # as with an autoscaler
        project.pipeline("""
            import ray
            def work():
                trace("cpus", ray.get_runtime_context().get_assigned_resources()["CPU"])
                gate()
            @task(weight=8)
            def one(): work()
            @task(weight=8)
            def two(): work()
            @task(weight=8, gpus=1)
            def model(): work()
        """)
        run = project.start("run", "one,two,model", **SETTINGS)
        until(lambda: Counter(each["CPU"] for each in cluster.demand()) == {8: 3, 1: 2}, 120)
        assert launched(cluster.demand()) == {"cpu": 1, "gpu": 1}

        for group in ("cpu", "gpu"):
            has = dict(config_of(CLUSTER)["available_node_types"][group]["resources"])
            del has["memory"]
            cluster.add_node(has.pop("CPU"), has.pop("GPU", 0), has)
        until(lambda: len(project.lines("cpus")) == 2, 120)
        until(lambda: [each["CPU"] for each in cluster.demand()] == [4])
        (project.outside / "go").touch()
        assert (run.wait(120), project.lines("cpus")) == (0, ["4.0"] * 3)
