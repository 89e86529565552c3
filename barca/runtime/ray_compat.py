"""Starting and joining Ray, and every use of Ray's private API.

By default Ray listens on the LAN, and starts a dashboard process that queries cloud metadata
addresses even with usage statistics off. Here it listens on loopback only and starts no such
process. That takes private parts of Ray, so its version is bounded, no other module may name
them, and `import_ray` checks that each one in `PRIVATE_NAMES` still exists.
"""

import functools
import json
import logging
import os
import pkgutil
import re
import secrets
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from barca.errors import InfraError
from barca.tracking.kernel import monitor

PRIVATE_NAMES = (
    "ray._private.accelerators:get_all_accelerator_resource_names",
    "ray._private.authentication.authentication_token_setup:ensure_token_if_auth_enabled",
    "ray._private.node:Node.dead_processes",
    "ray._private.node:Node.get_gcs_client",
    "ray._private.node:Node.get_logs_dir_path",
    "ray._private.node:Node.get_temp_dir_path",
    "ray._private.node:Node.start_log_monitor",
    "ray._private.node:Node.start_monitor",
    "ray._private.node:Node.start_ray_processes",
    "ray._private.ray_constants:WORKER_PROCESS_SETUP_HOOK_ENV_VAR",
    "ray._private.serialization:SerializationContext.serialize",
    "ray._private.services:get_node_to_connect_for_driver",
    "ray._private.services:start_api_server",
    "ray._private.services:start_ray_process",
    "ray._private.utils:compute_version_info",
    "ray._private.utils:get_dashboard_dependency_error",
    "ray._private.utils:get_runtime_env_info",
    "ray._private.utils:read_ray_address",
    "ray._private.worker:_global_node",
    "ray._private.worker:listen_error_messages",
    "ray._private.workers.default_worker:parser",
    "ray._raylet:AuthenticationTokenLoader.reset_cache",
    "ray._raylet:Config.initialize",
    "ray._raylet:GcsClient",
    "ray._raylet:InnerGcsClient.get_all_node_info",
    "ray._raylet:InnerGcsClient.get_cluster_status",
    "ray._raylet:InnerGcsClient.internal_kv_get",
    "ray.actor:ActorClass._remote",
    "ray.core.generated.autoscaler_pb2:GetClusterStatusReply",
    "ray.remote_function:RemoteFunction._remote",
    "ray.util.serialization_addons:apply",
)
"""What this module calls or replaces. Replacing a name that Ray has dropped would silently do nothing."""
JOB_ID_VARIABLE = "RAY_JOB_ID"
"""Ray sets this environment variable for each worker that it starts."""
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
_LOCAL_TIMEOUT, _CLUSTER_TIMEOUT = 60, 10  # seconds to wait for the GCS
_POLL_MILLISECONDS = 2
_SYSTEM_CONFIG = {
    # Start a worker only for a task, and keep it for as long as its job lives.
    "prestart_worker_first_driver": False,
    "num_workers_soft_limit": 0,
    "idle_worker_killing_time_threshold_ms": 3_600_000,
    "worker_niceness": 0,
    "process_group_cleanup_enabled": True,  # ends what a step started; off by default in older versions
    "enable_pipe_based_agent_to_parent_health_check": True,  # an agent's stdin ends with the raylet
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
    _import_for_workers()


def _import_for_workers() -> None:
    import ray._common.usage.usage_lib
    import ray.util.serialization_addons

    check_private_names()
    # These import pyarrow and pydantic into every worker: slow, and before the run's environment is set.
    ray.util.serialization_addons.apply = lambda context: None
    # Each worker would compile these for its first task. A fork finds them in `re`'s cache.
    for name in ray._private.accelerators.get_all_accelerator_resource_names():
        re.compile(f"^{name}_group_[0-9A-Za-z]+$")


def check_private_names() -> None:
    """Raise `InfraError` if the installed Ray lacks one of `PRIVATE_NAMES`."""
    import ray

    for name in PRIVATE_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise InfraError(
                f"Ray {ray.__version__} has no `{name.replace(':', '.')}`, which Barca needs",
                "Install a version of Ray that Barca supports: `pip install barca` picks one.",
            ) from None


class Shims(NamedTuple):
    """Scripts for Ray to run in place of its own."""

    worker: str
    agent: str


def start(folder: str, shims: Shims | None = None, on_ready: Callable[[str], None] = lambda _: None) -> None:
    """Start a local cluster. `on_ready` gets its address as soon as another process can attach to it."""
    import ray
    from ray._private import node, services, utils

    assert all(os.environ.get(name) == value for name, value in SAFE_ENVIRONMENT.items()), (
        "import_ray comes first"
    )
    private: Any = services
    nodes: Any = node
    start_process, start_node = private.start_ray_process, nodes.Node.start_ray_processes

    def start_process_adjusted(command: list[str], kind: str, *arguments: Any, **keywords: Any) -> Any:
        command = _raylet_command(command, shims) if kind == "raylet" else command
        return start_process(command, kind, *arguments, **keywords)

    def start_node_and_report(self: Any) -> None:
        """Ray itself looks for the node only once a second."""
        start_node(self)
        deadline = time.monotonic() + _LOCAL_TIMEOUT
        while not self.get_gcs_client().get_all_node_info(timeout=_LOCAL_TIMEOUT):
            if self.dead_processes() or time.monotonic() > deadline:
                errors = Path(self.get_logs_dir_path(), "raylet.err").read_text(errors="replace")
                raise RuntimeError(f"the raylet did not start: {errors[:2000]}")
            time.sleep(_POLL_MILLISECONDS / 1000)
        on_ready(self.gcs_address)

    def skip(*_: Any) -> None:
        """There is no autoscaler to monitor, and steps' output does not pass through Ray's logs."""

    private.start_api_server = lambda *arguments, **keywords: ("", None)
    private.start_ray_process = start_process_adjusted
    utils.get_dashboard_dependency_error = ImportError  # it would import aiohttp
    nodes.Node.start_ray_processes = start_node_and_report
    nodes.Node.start_monitor = nodes.Node.start_log_monitor = skip
    if wait_for_port := getattr(node, "wait_for_persisted_port", None):  # from 2.54
        nodes.wait_for_persisted_port = functools.partial(wait_for_port, poll_interval_ms=_POLL_MILLISECONDS)
    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=LOGICAL_CPUS,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=folder,
        _system_config=_SYSTEM_CONFIG,
    )


def _raylet_command(command: list[str], shims: Shims | None) -> list[str]:
    """Return the raylet's command with no dashboard agent, and with the shims."""
    flags = {name: value for name, _, value in (word.partition("=") for word in command[1:])}
    # A worker whose run ends while it is starting holds one of Ray's start-up slots for a minute.
    changed = {"--maximum_startup_concurrency": str(LOGICAL_CPUS)}
    changed["--dashboard_agent_command"] = '/bin/sh -c "read line"'  # it must last as long as the raylet
    # The raylet waits for an agent to choose each port that is 0. An agent that serves none reports -1.
    changed |= dict.fromkeys(("--metrics-agent-port", "--metrics_export_port"), "-1")
    changed |= {"--dashboard_agent_listen_port": "-1", "--undefok": "dashboard_agent_listen_port"}
    if shims:
        python, _, *worker = shlex.split(flags["--python_worker_command"])
        _, *agent = shlex.split(flags["--runtime_env_agent_command"])
        # Bound, so that no other socket is given the port, but not listening, so that the shim can.
        reserved = socket.socket()
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((flags["--node_ip_address"], 0))
        host, port = map(str, reserved.getsockname())
        reserved.detach()
        agent = [re.sub(r"(?<=^--runtime-env-agent-port=).*", port, word) for word in agent]
        changed |= {
            "--python_worker_command": subprocess.list2cmdline([python, shims.worker, *worker]),
            "--runtime_env_agent_command": subprocess.list2cmdline(
                [python, "-P", shims.agent, host, port, *(word for word in agent if word != "-u")]
            ),
            "--runtime_env_agent_port": port,
        }
    kept = [word for word in command if word.partition("=")[0] not in changed]
    return [*kept, *(f"{name}={value}" for name, value in changed.items())]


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
    with connecting_to(lambda gcs: next(iter(gcs.get_all_node_info(timeout=_LOCAL_TIMEOUT).values()))):
        return attach(address)


@contextmanager
def connecting_to(choose_node: Callable[[Any], Any]) -> Iterator[None]:
    """Make `attach` connect to the node that `choose_node` returns when given a client of the GCS."""
    from ray._private import services

    def find(gcs: Any, *_: Any, **__: Any) -> Any:
        if not isinstance(gcs, str):
            return choose_node(gcs)
        # Before 2.54, Ray passes an address and expects a dict.
        node = choose_node(connect_to_gcs(gcs))
        fields = ("object_store_socket_name", "raylet_socket_name", "node_manager_port")
        return {name: getattr(node, name) for name in fields} | {"node_id": node.node_id.hex()}

    private: Any = services
    search, private.get_node_to_connect_for_driver = private.get_node_to_connect_for_driver, find
    try:
        yield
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
    if environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        os.environ.setdefault("RAY_AUTH_MODE", "token")  # which is Ray's default only from 2.61
    # By default a worker is given back after half a second, and asking for it again leaves it idle.
    os.environ.setdefault("RAY_worker_lease_timeout_milliseconds", "5000")
    private: Any = _raylet
    private.Config.initialize("")
    private.AuthenticationTokenLoader.instance().reset_cache()


def can_fork_workers() -> bool:
    """Before 2.61, Ray reads a worker's job id only while it is imported, so a fork cannot use it."""
    from ray._private.workers import default_worker

    return hasattr(default_worker, "initialize_default_worker")


def become_worker(argv: list[str]) -> None:
    """Turn this fork of the engine into the worker that Ray asked for. Does not return."""
    from ray._private.workers import default_worker

    private: Any = default_worker
    argv = [each for each in argv if not each.startswith("--language")]
    if not can_fork_workers():
        code = f"from {__name__} import _run_worker_script; _run_worker_script()"
        os.execv(sys.executable, [sys.executable, "-P", "-c", code, *argv])
    monitor.split(reaps=False)
    _, worker = private.initialize_default_worker(argv)
    worker.main_loop()


def _run_worker_script() -> None:
    """Run Ray's worker in a new interpreter, set up like a fork of the engine."""
    _import_for_workers()
    from ray._private.workers import default_worker

    monitor.split(reaps=False)
    private: Any = default_worker
    exec(private.__loader__.get_code(private.__name__), {"__name__": "__main__"})


# Looking at a cluster before and after joining it. `gcs` is what `connect_to_gcs` returned.


class NodeInfo(NamedTuple):
    id: str
    host: str
    raylet_socket: str
    is_head: bool
    resources: dict[str, float]
    record: Any  # Ray's own, for `connecting_to`


def temp_folder(environ: Mapping[str, str]) -> str:
    """Return the folder that `ray start` uses by default under these environment variables."""
    parent = environ.get("RAY_TMPDIR") or (sys.platform == "linux" and environ.get("TMPDIR")) or "/tmp"
    return os.path.join(parent, "ray")


def started_address(folder: str) -> str | None:
    """Return the address that `ray start` left in its temporary folder, if any."""
    from ray._private.utils import read_ray_address

    return read_ray_address(folder)


def has_token() -> bool:
    """Return whether there is an authentication token, or none is needed."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    try:
        ensure_token_if_auth_enabled(create_token_if_missing=False)
    except Exception:
        return False
    return True


def connect_to_gcs(address: str) -> Any:
    """Return a client of the cluster's control store. With a wrong address this retries for minutes."""
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    return GcsClient(address=address)


def live_nodes(gcs: Any) -> list[NodeInfo]:
    return [
        NodeInfo(
            id.hex(),
            node.node_manager_address,
            node.raylet_socket_name,
            bool(node.is_head_node),
            dict(node.resources_total),
            node,
        )
        for id, node in gcs.get_all_node_info(timeout=_CLUSTER_TIMEOUT, state_filter=0).items()
    ]


def version_mismatch(gcs: Any) -> tuple[tuple[str, str], tuple[str, str]] | None:
    """If Ray would refuse this process, return the cluster's versions of Ray and Python, and ours."""
    from ray._private.utils import compute_version_info

    metadata = json.loads(gcs.internal_kv_get(b"CLUSTER_METADATA", b"cluster", timeout=_CLUSTER_TIMEOUT))
    theirs, ours = (metadata["ray_version"], metadata["python_version"]), compute_version_info()
    digits = 2 if os.environ.get("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL") == "minor" else 3
    same = theirs[0] == ours[0] and theirs[1].split(".")[:digits] == ours[1].split(".")[:digits]
    return None if same else (theirs, ours)


def job_sets_variable(name: str, environ: Mapping[str, str]) -> bool:
    """Return whether this process runs in a RayJob whose runtime environment sets the variable."""
    return name in environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "")


class AutoscalerState(NamedTuple):
    exists: bool
    is_adding: bool  # whether a node that it asked for has yet to join
    infeasible: list[dict[str, float]]  # the requests that it will add no node for. Only v2 lists them


def autoscaler_state(gcs: Any) -> AutoscalerState:
    from ray.core.generated import autoscaler_pb2

    messages: Any = autoscaler_pb2
    reply = gcs.get_cluster_status(timeout_s=_CLUSTER_TIMEOUT)
    state = messages.GetClusterStatusReply.FromString(reply).autoscaling_state
    if state.autoscaler_state_version:
        infeasible = [dict(each.resources_bundle) for each in state.infeasible_resource_requests]
        return AutoscalerState(
            True, bool(state.pending_instances or state.pending_instance_requests), infeasible
        )
    status = gcs.internal_kv_get(b"__autoscaling_status", None, timeout=_CLUSTER_TIMEOUT)  # of autoscaler v1
    report = json.loads(status or "{}").get("autoscaler_report", {})
    return AutoscalerState(
        bool(status), bool(report.get("pending_nodes") or report.get("pending_launches")), []
    )


# In a worker.


def node_temp_folder() -> str:
    """Return Ray's temporary folder on the node that this worker runs on."""
    import ray

    private: Any = ray._private.worker
    return str(private._global_node.get_temp_dir_path())


def silence_lost_object_statistics() -> None:
    """Stop Ray from printing a page of statistics when an object is lost, which a run handles itself."""
    logging.getLogger("ray._raylet").addFilter(lambda record: "Plasma Store Usage" not in str(record.msg))


def set_up_nested_workers(hook: str, variables: Callable[[list[str]], dict[str, str]]) -> None:
    """Make the worker of each task or actor that this process starts call the function named `hook` first.

    `variables` is given the names of the environment variables that the caller set for the worker,
    and returns more to set. A worker with code or packages of its own is left alone, and so is a
    detached actor, which outlives the run.
    """
    from ray._private import ray_constants
    from ray._private.utils import get_runtime_env_info
    from ray.actor import ActorClass
    from ray.remote_function import RemoteFunction
    from ray.runtime_env import RuntimeEnv

    def runtime_env(options: dict[str, Any]) -> RuntimeEnv:
        given = dict(options.get("runtime_env") or {})
        if given.keys() <= {"env_vars", "config"}:
            theirs = given.get("env_vars", {})
            ours = {ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR: hook}
            given["env_vars"] = theirs | ours | variables(list(theirs))
        return RuntimeEnv(**given)

    tasks: Any = RemoteFunction
    actors: Any = ActorClass
    start_task, start_actor = tasks._remote, actors._remote

    @functools.wraps(start_task)
    def task(self: Any, *arguments: Any, **options: Any) -> Any:
        options["serialized_runtime_env_info"] = get_runtime_env_info(
            runtime_env(options), is_job_runtime_env=False, serialize=True
        )
        return start_task(self, *arguments, **options)

    @functools.wraps(start_actor)
    def actor(self: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("lifetime") != "detached":
            options["runtime_env"] = runtime_env(options)
        return start_actor(self, *arguments, **options)

    tasks._remote, actors._remote = task, actor
    # Ray Data prints its progress as JSON, for a part of Ray's driver that a run does not have.
    os.environ.setdefault("RAY_DATA_DISABLE_PROGRESS_BARS", "1")


def before_serializing(callback: Callable[[FrameType], None]) -> None:
    """Call `callback` with the calling frame whenever Ray is about to serialize a value in this process."""
    from ray._private.serialization import SerializationContext

    context: Any = SerializationContext
    serialize = context.serialize

    @functools.wraps(serialize)
    def call_and_serialize(*arguments: Any, **keywords: Any) -> Any:
        callback(sys._getframe(1))
        return serialize(*arguments, **keywords)

    context.serialize = call_and_serialize


def before_submitting(adjust: Callable[[dict[str, Any]], None]) -> None:
    """Let `adjust` change the options of each task that this process submits."""
    from ray.remote_function import RemoteFunction

    tasks: Any = RemoteFunction
    submit = tasks._remote

    @functools.wraps(submit)
    def adjust_and_submit(self: Any, *arguments: Any, **options: Any) -> Any:
        adjust(options)
        return submit(self, *arguments, **options)

    tasks._remote = adjust_and_submit
