"""A script that is one node of a test cluster, until its standard input closes.

It starts no dashboard, which would query cloud metadata addresses.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from ray._private import node, parameter, services
from ray.autoscaler.v2.sdk import get_cluster_resource_state

from barca.system import process_tree


def serve(options):
    """Print the cluster's address once the node has joined, and then its demand for each line read."""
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


def kill_network(tests):
    """Kill the other processes of this network namespace, such as an engine, which would keep it alive."""
    own = os.readlink("/proc/self/ns/net")
    for link in Path("/proc").glob("[0-9]*/ns/net"):
        with suppress(OSError):
            if os.readlink(link) == own and (pid := int(link.parts[2])) not in (os.getpid(), tests):
                process_tree.kill(pid)


def main(options, network):
    """`network` names the namespace that the tests made for this node, if they made one."""
    tests = os.getppid()
    process_tree.adopt_orphans()
    try:
        serve(options)
    finally:
        for pid in process_tree.descendants(os.getpid()):
            process_tree.kill(pid)
        if network == os.readlink("/proc/self/ns/net"):
            kill_network(tests)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
