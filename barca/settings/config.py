"""Resolve the settings of one command.

A flag overrides an environment variable, which overrides `barca.toml`, which overrides the default. The
file's keys and defaults are in `toml_file`.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from barca.errors import UsageError
from barca.settings.cluster import FROM_CLUSTER, Cluster, load_cluster
from barca.settings.remote import Access, Remote, load_options, load_remote
from barca.settings.server import ServerAddress, server_address
from barca.settings.sizes import DEFAULT_LIMIT, Limit, parse_limit
from barca.settings.telemetry import Datadog, load_telemetry
from barca.settings.toml_file import (
    COUNT,
    SECONDS,
    CacheTable,
    HistoryTable,
    RemoteTable,
    ServerTable,
    TomlFile,
    read_toml,
)
from barca.system.limits import cores

_UNSUPPORTED = ("BARCA_STATE", "BARCA_STATE_URI", "BARCA_PUSH_RETRIES")
"""These are refused rather than ignored, since whoever sets one relies on a backup."""
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
DEFAULT_ENV = "default"
FROM_TOML = "default_env in barca.toml"
BUILT_IN = "built-in default"
ENV_VARIABLES = ("BARCA_ENV", "BARCA_ENV_UNNAMED")
"""The variables that tell a step its run's environment. The second is set only if no one named it.

A `barca` command inside a step then uses the environment that the user named, or else its own default.
"""


class Retention(Struct, frozen=True):
    """How much run history the ledger keeps."""

    runs: int
    days: int | None
    log_bytes: int


class Settings(Struct, frozen=True):
    """Everything that a command takes from its caller and its project, apart from the source."""

    cwd: str
    root: str
    environ: dict[str, str]
    env: str
    env_source: str
    require_env: bool
    include: list[str] | None
    exclude: list[str]
    pool_size: int
    pool_source: str
    capacity: int
    capacity_source: str
    max_size: Limit
    ignored_packages: frozenset[str]
    timeout_seconds: float  # of a step that sets none, or 0 for no limit
    progress_seconds: float
    dispatch_seconds: float
    retention: Retention
    remote: Remote | None
    access: Access
    telemetry: Datadog | None
    server: ServerAddress | None
    serving: ServerTable
    is_client: bool  # a server is configured, whether or not this command uses it
    cluster: Cluster | None
    params: dict[str, Any]  # `[params]`, overlaid by this environment's
    reuse: str | None  # the environment whose results this one takes
    served: bool = False  # the command runs on behalf of `barca serve`

    @property
    def env_is_named(self) -> bool:
        return self.env_source not in (FROM_TOML, BUILT_IN)

    @property
    def follows_cluster(self) -> bool:
        """Whether the capacity and the pool size are known only once a run has joined its cluster."""
        return self.pool_source == FROM_CLUSTER

    @property
    def state_folder(self) -> str:
        """Where this environment's ledger and artifacts are, relative to the root."""
        return _state_folder(self.env)

    @property
    def state_path(self) -> str:
        return f"{self.root}/{self.state_folder}"

    def environments(self) -> list[str]:
        """The environments that have been used in this project."""
        named = os.path.join(self.root, ".barca", "envs")
        names = {DEFAULT_ENV, *(os.listdir(named) if os.path.isdir(named) else ())}
        return sorted(n for n in names if os.path.isdir(os.path.join(self.root, _state_folder(n), "ledger")))


def load_settings(
    cwd: str,
    environ: Mapping[str, str],
    env_flag: str | None = None,
    server_flag: str | None = None,
    local: bool = False,
    served: bool = False,
) -> Settings:
    """Load the settings of the project that contains `cwd`. `server_flag` is "" for a bare `--server`."""
    root = find_root(cwd)
    toml = read_toml(os.path.join(root, "barca.toml"))
    settings = settings_from(toml, root, cwd, environ, env_flag, server_flag, local or served)
    return structs.replace(settings, served=True, is_client=False) if served else settings


def settings_from(
    toml: TomlFile,
    root: str,
    cwd: str,
    environ: Mapping[str, str],
    env_flag: str | None,
    server_flag: str | None = None,
    local: bool = False,
) -> Settings:
    """Combine a parsed `barca.toml` with environment variables and flags."""
    variables = {name: value for name, value in environ.items() if name.startswith("BARCA_") and value}
    for name in _UNSUPPORTED:
        if name in variables:
            raise UsageError(
                f"{name} is set, and this version of Barca does not support it", f"Unset {name}."
            )

    named, unnamed = map(variables.get, ENV_VARIABLES)
    env, env_source = _first(
        (env_flag, "--env"),
        (None if named == unnamed else named, "BARCA_ENV"),
        (toml.default_env, FROM_TOML),
        (DEFAULT_ENV, BUILT_IN),
    )
    _check_env_name(env, env_source)
    environ = {name: value for name, value in environ.items() if name not in ENV_VARIABLES}
    environ |= dict.fromkeys(ENV_VARIABLES if env_source in (FROM_TOML, BUILT_IN) else ["BARCA_ENV"], env)

    capacity, capacity_source = _first(
        (_count(variables, "BARCA_CAPACITY"), "BARCA_CAPACITY"),
        (toml.execution.capacity, "[execution] capacity"),
        (0, "pool size"),
    )
    available, cluster = cores(), load_cluster(toml, environ)
    pool_size, pool_source = _first(
        (_count(variables, "BARCA_POOL_SIZE"), "BARCA_POOL_SIZE"),
        (toml.execution.pool_size, "[execution] pool_size"),
        (capacity if capacity and (cluster or capacity < available) else None, capacity_source),
        (available, FROM_CLUSTER if cluster else "cores"),
    )
    remote, access = _remote(toml.remote, variables, environ, root, env)
    return Settings(
        cwd=cwd,
        root=root,
        environ=access.environ,
        env=env,
        env_source=env_source,
        require_env=_boolean(variables, "BARCA_REQUIRE_ENV", toml.require_env),
        include=toml.discovery.include,
        exclude=toml.discovery.exclude,
        pool_size=pool_size,
        pool_source=pool_source,
        capacity=capacity or pool_size,
        capacity_source=capacity_source,
        max_size=_max_size(variables, toml.cache),
        ignored_packages=frozenset(map(normal_package_name, toml.cache.ignore_packages)),
        timeout_seconds=toml.execution.timeout_seconds,
        progress_seconds=_seconds(variables, "BARCA_PROGRESS_SECS", 15),
        dispatch_seconds=_seconds(variables, "BARCA_COMM_COST_SECONDS", 0.002),
        retention=_retention(variables, toml.history),
        remote=remote,
        access=access,
        telemetry=load_telemetry(environ),
        cluster=cluster,
        server=server_address(
            toml.server.url, variables, server_flag, local, _seconds(variables, "BARCA_SERVER_RECONNECT", 60)
        ),
        is_client=bool(variables.get("BARCA_SERVER") or toml.server.url),
        serving=toml.server,
        params=_overlaid(toml.params, toml.env[env].params) if env in toml.env else toml.params,
        reuse=toml.env[env].reuse if env in toml.env else None,
    )


def reused_settings(settings: Settings, flag: str | None) -> Settings | None:
    """Return the settings of the environment to reuse, if any. Naming this one means none."""
    env, source = _first(
        (flag, "--reuse"),
        (settings.reuse, f"reuse under [env.{settings.env}] in barca.toml"),
        (settings.env, ""),
    )
    if env == settings.env:
        return None
    _check_env_name(env, source)
    return load_settings(settings.cwd, settings.environ, env, local=True)


def _check_env_name(env: str, source: str) -> None:
    if not is_env_name(env):
        raise UsageError(
            f"invalid environment name {env!r} ({source})", "Use letters, digits, `.`, `_` and `-`."
        )


def _overlaid(table: dict[str, Any], overlay: dict[str, Any]) -> dict[str, Any]:
    """Merge two tables section by section."""
    merged = table | overlay
    for key in table.keys() & overlay.keys():
        if isinstance(table[key], dict) and isinstance(overlay[key], dict):
            merged[key] = _overlaid(table[key], overlay[key])
    return merged


def _remote(
    table: RemoteTable, variables: dict[str, str], environ: dict[str, str], root: str, env: str
) -> tuple[Remote | None, Access]:
    if "BARCA_REMOTE" in variables:
        if variables["BARCA_REMOTE"] != "off":
            raise _invalid(variables, "BARCA_REMOTE", "off")
        table, variables = RemoteTable(), {}
    return load_remote(table, variables, root, env), Access(
        environ,
        load_options(table, variables),
        _count(variables, "BARCA_TRANSFER_CONCURRENCY") or table.transfer_concurrency,
        _count(variables, "BARCA_TRANSFER_TIMEOUT") or table.transfer_timeout,
    )


def normal_package_name(name: str) -> str:
    return name.lower().replace("_", "-").replace(".", "-")


def _retention(variables: dict[str, str], table: HistoryTable) -> Retention:
    return Retention(
        runs=_count(variables, "BARCA_HISTORY_KEEP_RUNS") or table.keep_runs,
        days=_count(variables, "BARCA_HISTORY_KEEP_DAYS") or table.keep_days,
        log_bytes=(_count(variables, "BARCA_HISTORY_KEEP_LOG_MB") or table.keep_log_mb) * 10**6,
    )


def is_env_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9._-]{1,100}", name) and name.strip("."))


def _state_folder(env: str) -> str:
    return ".barca" if env == DEFAULT_ENV else f".barca/envs/{env}"


def env_of(state_folder: str) -> str:
    return state_folder.partition("/envs/")[2] or DEFAULT_ENV


def find_root(cwd: str) -> str:
    """Return the nearest folder at or above `cwd` that has a `barca.toml`, or else `cwd`."""
    folder = cwd
    while not os.path.isfile(os.path.join(folder, "barca.toml")):
        if folder == os.path.dirname(folder):
            return cwd
        folder = os.path.dirname(folder)
    return folder


def _first(*choices: tuple[Any, str]) -> tuple[Any, str]:
    """Return the first (value, source) pair whose value is set."""
    return next(choice for choice in choices if choice[0] is not None)


def _invalid(variables: dict[str, str], name: str, wanted: str) -> UsageError:
    return UsageError(f"invalid {name}={variables[name]!r}", f"Make it {wanted}, or unset it.")


def _count(variables: dict[str, str], name: str) -> int | None:
    if name not in variables:
        return None
    if not re.fullmatch(r"0*[1-9]\d{0,8}", variables[name].strip()):
        raise _invalid(variables, name, COUNT)
    return int(variables[name])


def _max_size(variables: dict[str, str], cache: CacheTable) -> Limit:
    limit = DEFAULT_LIMIT
    if cache.max_size is not None:  # checked even where the variable overrides it
        limit = parse_limit(cache.max_size, "[cache] max_size in barca.toml")
    if "BARCA_CACHE_MAX_SIZE" in variables:
        limit = parse_limit(variables["BARCA_CACHE_MAX_SIZE"], "BARCA_CACHE_MAX_SIZE")
    return limit


def _seconds(variables: dict[str, str], name: str, default: float) -> float:
    if name not in variables:
        return default
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE]-?\d)?", variables[name].strip()):
        raise _invalid(variables, name, SECONDS)
    return float(variables[name])


def _boolean(variables: dict[str, str], name: str, default: bool) -> bool:
    if name not in variables:
        return default
    if variables[name].lower() not in _BOOLEANS:
        raise _invalid(variables, name, "1 or 0")
    return _BOOLEANS[variables[name].lower()]
