"""The one place where Ray is imported for the first time, started or joined.

Left to itself Ray listens on the LAN, and starts a dashboard process that queries cloud metadata
addresses even with usage statistics off. Here it listens on loopback only and starts no such
process. That takes private parts of Ray, which is why its version is bounded.
"""

import logging
import os
import re
import secrets
import sys
from collections.abc import Mapping
from typing import Any

from barca.tracking import monitor

LOGICAL_CPUS = 1024
"""Ample, so that one run never blocks another. Barca admits steps against each run's own capacity."""
SAFE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # in effect, "loopback only"
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # a step sees the GPUs that its shell sees
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # a run reports a dead worker itself
    "RAY_BACKEND_LOG_LEVEL": "warning",
}
_ANSWER_SECONDS = 60
_SYSTEM_CONFIG = {
    # Start a worker only for a task, and keep it for as long as its job lives.
    "prestart_worker_first_driver": False,
    "num_workers_soft_limit": 0,
    "idle_worker_killing_time_threshold_ms": 3_600_000,
    "worker_niceness": 0,
    # Nothing reads these without a dashboard.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "enable_timeline": False,
    "event_stats": False,
}


def import_ray(folder: str) -> None:
    """Import Ray for a cluster whose files, its token among them, are in this private folder."""
    token = os.path.join(folder, "token")
    with open(token, "w") as file:
        file.write(secrets.token_hex(32))
    os.environ.update(SAFE_ENVIRONMENT, RAY_AUTH_TOKEN_PATH=token)
    import ray._common.usage.usage_lib
    import ray._private.workers.default_worker
    import ray.util.serialization_addons

    # These import pyarrow and pydantic into every worker: slow, and before the run's environment is set.
    ray.util.serialization_addons.apply = lambda context: None
    # Each worker would compile these for its first task. A fork finds them in `re`'s cache.
    for name in ray._private.accelerators.get_all_accelerator_resource_names():
        re.compile(f"^{name}_group_[0-9A-Za-z]+$")


def start(folder: str, worker_script: str | None) -> str:
    """Start a local cluster and return its address. `worker_script` replaces Ray's worker command."""
    import ray
    from ray._private import node, services

    assert all(os.environ.get(name) == value for name, value in SAFE_ENVIRONMENT.items()), (
        "import_ray comes first"
    )
    private: Any = services
    start_raylet, start_process = private.start_raylet, private.start_ray_process

    def start_raylet_with_script(*arguments: Any, **keywords: Any) -> Any:
        replaced = [worker_script if str(a).endswith("setup_worker.py") else a for a in arguments]
        return start_raylet(*replaced, **keywords)

    def start_process_unthrottled(command: list[str], *arguments: Any, **keywords: Any) -> Any:
        """A worker whose run ends while it is starting holds one of Ray's start-up slots for a minute."""
        flag = "--maximum_startup_concurrency="
        command = [f"{flag}{LOGICAL_CPUS}" if word.startswith(flag) else word for word in command]
        return start_process(command, *arguments, **keywords)

    def skip(*_: Any) -> None:
        """There is no autoscaler to monitor, and steps' output does not pass through Ray's logs."""

    private.start_api_server = lambda *arguments, **keywords: ("", None)
    private.start_ray_process = start_process_unthrottled
    if worker_script:
        private.start_raylet = start_raylet_with_script
    for name in ("start_monitor", "start_log_monitor"):
        setattr(node.Node, name, skip)
    context: Any = ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=LOGICAL_CPUS,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=folder,
        _system_config=_SYSTEM_CONFIG,
    )
    return str(context.address_info["gcs_address"])


def attach(address: str, variables: dict[str, str] | None = None) -> str:
    """Join the cluster as a new job, and return the job's id. Its workers start with the `variables`."""
    import ray

    # `sys.stdout` and `sys.stderr` are the user's during a command. A run reports a dead worker itself.
    private: Any = ray._private.worker
    private.listen_error_messages = lambda *arguments: None
    logging.lastResort = logging.StreamHandler(sys.__stderr__)  # `ray.init` removes Ray's handlers
    logging.lastResort.setLevel(logging.WARNING)
    runtime_env = {"env_vars": variables} if variables else None
    ray.init(address=address, runtime_env=runtime_env, log_to_driver=False, configure_logging=False)
    return str(ray.get_runtime_context().get_job_id())


def attach_to_own(address: str) -> str:
    """Join a cluster that `start` made. Ray would search every process for its one node."""
    from ray._private import services

    private: Any = services
    search = private.get_node_to_connect_for_driver
    private.get_node_to_connect_for_driver = lambda gcs, **_: next(
        iter(gcs.get_all_node_info(timeout=_ANSWER_SECONDS).values())
    )
    try:
        return attach(address)
    finally:
        private.get_node_to_connect_for_driver = search


def detach() -> None:
    import ray

    ray.shutdown()


def take_settings(environ: Mapping[str, str]) -> None:
    """Replace the engine's settings of Ray, its token among them, with those of the caller."""
    from ray import _raylet

    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH"):
        del os.environ[name]
    # `attach` is given the address, and the caller's home may have the token.
    os.environ.update({n: v for n, v in environ.items() if n == "HOME" or n.startswith("RAY_")})
    os.environ.pop("RAY_ADDRESS", None)
    # By default a worker is given back after half a second, and asking for it again leaves it idle.
    os.environ.setdefault("RAY_worker_lease_timeout_milliseconds", "5000")
    private: Any = _raylet
    private.Config.initialize("")
    private.AuthenticationTokenLoader.instance().reset_cache()


def become_worker(argv: list[str]) -> None:
    """Turn this process into the worker that Ray asked for. Does not return."""
    from ray._private.workers import default_worker

    monitor.split(reaps=False)
    private: Any = default_worker
    _, worker = private.initialize_default_worker([a for a in argv if not a.startswith("--language")])
    worker.main_loop()
