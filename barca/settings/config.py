"""Settings: a flag beats a variable, which beats `barca.toml`, which beats the default."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct, structs

from barca.errors import UsageError, suggest
from barca.settings.cluster import FROM_CLUSTER, Cluster, load_cluster
from barca.settings.remote import Access, Remote, load_options, load_remote
from barca.settings.server import ServerAddress, Serving, server_address
from barca.settings.sizes import DEFAULT_LIMIT, Limit, parse_limit
from barca.settings.telemetry import Datadog, load_telemetry
from barca.system.limits import cores as cores

_WHOLE = "a whole number of at least 1"
_PATTERNS = "a list of glob patterns"
_PACKAGES = 'a list of package names, such as ["tqdm"]'
_SECONDS = "a number of seconds"
_FLAG = "true or false"
_TEXT = "a string"
_TABLES = "a table per protocol, such as [remote.storage_options.s3]"
_SIZE = 'a size such as "20GB" or "10%", a number of bytes, or "off"'
_KEYS: dict[str, Any] = {
    "default_env": _TEXT,
    "require_env": _FLAG,
    "discovery": {"include": _PATTERNS, "exclude": _PATTERNS},
    "remote": {
        "uri": _TEXT,
        "artifacts_uri": _TEXT,
        "transfer_concurrency": _WHOLE,
        "transfer_timeout": _WHOLE,
        "storage_options": _TABLES,
    },
    "cache": {"max_size": _SIZE, "ignore_packages": _PACKAGES},
    "execution": {"capacity": _WHOLE, "pool_size": _WHOLE, "ray_address": _TEXT},
    "cluster": {"exclude": _PATTERNS, "max_project_size": _TEXT, "node_wait": _SECONDS},
    "server": {
        "url": _TEXT,
        "drain_timeout": _SECONDS,
        "max_runs": _WHOLE,
        "capacity": _WHOLE,
        "run_timeout_seconds": _SECONDS,
    },
    "history": {"keep_runs": _WHOLE, "keep_days": _WHOLE, "keep_log_mb": _WHOLE},
}
_CHECKS: dict[str, Callable[[Any], bool]] = {
    _WHOLE: lambda value: type(value) is int and value >= 1,
    _PATTERNS: lambda value: isinstance(value, list) and all(isinstance(item, str) for item in value),
    _PACKAGES: lambda value: (
        isinstance(value, list)
        and all(isinstance(item, str) and re.fullmatch(r"\w[\w.-]*", item) for item in value)
    ),
    _TABLES: lambda value: isinstance(value, dict) and all(isinstance(v, dict) for v in value.values()),
    _SIZE: lambda value: type(value) in (str, int),
    _SECONDS: lambda value: type(value) in (int, float) and 0 <= value < 10**9,
    _FLAG: lambda value: isinstance(value, bool),
    _TEXT: lambda value: isinstance(value, str),
}
_UNSUPPORTED = ("BARCA_STATE", "BARCA_STATE_URI", "BARCA_PUSH_RETRIES", "BARCA_SLACK_WEBHOOK_URL")
"""Refused rather than ignored: whoever sets one counts on it, for a backup or an alert."""
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
DEFAULT_ENV = "default"
FROM_TOML = "default_env in barca.toml"
BUILT_IN = "built-in default"
ENV_VARIABLES = ("BARCA_ENV", "BARCA_ENV_UNNAMED")
"""What a step is given: the run's environment, and the same again if it is only the project's default.

A `barca` command inside a step then uses the environment that the user named, or else its own default.
"""


class Retention(Struct, frozen=True):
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
    progress_seconds: float
    dispatch_seconds: float
    retention: Retention
    remote: Remote | None
    access: Access
    telemetry: Datadog | None
    server: ServerAddress | None
    serving: Serving
    is_client: bool  # a server is configured, whether or not this command uses it
    cluster: Cluster | None
    served: bool = False  # `barca serve` is asking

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
    """`server_flag` is "" for a bare `--server`."""
    root = find_root(cwd)
    toml = _read_toml(os.path.join(root, "barca.toml"))
    settings = settings_from(toml, root, cwd, environ, env_flag, server_flag, local or served)
    return structs.replace(settings, served=True, is_client=False) if served else settings


def settings_from(
    toml: dict[str, Any],
    root: str,
    cwd: str,
    environ: Mapping[str, str],
    env_flag: str | None,
    server_flag: str | None = None,
    local: bool = False,
) -> Settings:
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
        (toml.get("default_env"), FROM_TOML),
        (DEFAULT_ENV, BUILT_IN),
    )
    if not is_env_name(env):
        raise UsageError(
            f"invalid environment name {env!r} ({env_source})", "Use letters, digits, `.`, `_` and `-`."
        )
    environ = {name: value for name, value in environ.items() if name not in ENV_VARIABLES}
    environ |= dict.fromkeys(ENV_VARIABLES if env_source in (FROM_TOML, BUILT_IN) else ["BARCA_ENV"], env)

    execution, discovery = toml.get("execution", {}), toml.get("discovery", {})
    capacity, capacity_source = _first(
        (_whole(variables, "BARCA_CAPACITY"), "BARCA_CAPACITY"),
        (execution.get("capacity"), "[execution] capacity"),
        (0, "pool size"),
    )
    available, cluster = cores(), load_cluster(toml, environ)
    pool_size, pool_source = _first(
        (_whole(variables, "BARCA_POOL_SIZE"), "BARCA_POOL_SIZE"),
        (execution.get("pool_size"), "[execution] pool_size"),
        (capacity if capacity and (cluster or capacity < available) else None, capacity_source),
        (available, FROM_CLUSTER if cluster else "cores"),
    )
    remote, access = _remote(toml.get("remote", {}), variables, environ, root, env)
    return Settings(
        cwd=cwd,
        root=root,
        environ=access.environ,
        env=env,
        env_source=env_source,
        require_env=_boolean(variables, "BARCA_REQUIRE_ENV", toml.get("require_env", False)),
        include=discovery.get("include"),
        exclude=discovery.get("exclude", []),
        pool_size=pool_size,
        pool_source=pool_source,
        capacity=capacity or pool_size,
        capacity_source=capacity_source,
        max_size=_max_size(variables, toml.get("cache", {})),
        ignored_packages=frozenset(
            map(normal_package_name, toml.get("cache", {}).get("ignore_packages", ()))
        ),
        progress_seconds=_seconds(variables, "BARCA_PROGRESS_SECS", 15),
        dispatch_seconds=_seconds(variables, "BARCA_COMM_COST_SECONDS", 0.002),
        retention=_retention(variables, toml.get("history", {})),
        remote=remote,
        access=access,
        telemetry=load_telemetry(environ),
        cluster=cluster,
        server=server_address(
            toml.get("server", {}),
            variables,
            server_flag,
            local,
            _seconds(variables, "BARCA_SERVER_RECONNECT", 60),
        ),
        is_client=bool(variables.get("BARCA_SERVER") or toml.get("server", {}).get("url")),
        serving=Serving(**{key: value for key, value in toml.get("server", {}).items() if key != "url"}),
    )


def _remote(
    table: dict[str, Any], variables: dict[str, str], environ: dict[str, str], root: str, env: str
) -> tuple[Remote | None, Access]:
    if "BARCA_REMOTE" in variables:
        if variables["BARCA_REMOTE"] != "off":
            raise _invalid(variables, "BARCA_REMOTE", "off")
        table, variables = {}, {}
    return load_remote(table, variables, root, env), Access(
        environ,
        load_options(table, variables),
        _whole(variables, "BARCA_TRANSFER_CONCURRENCY") or table.get("transfer_concurrency", 4),
        _whole(variables, "BARCA_TRANSFER_TIMEOUT") or table.get("transfer_timeout", 600),
    )


def normal_package_name(name: str) -> str:
    return name.lower().replace("_", "-").replace(".", "-")


def _retention(variables: dict[str, str], table: dict[str, int]) -> Retention:
    runs, days, log_mb = (
        _whole(variables, f"BARCA_HISTORY_{key.upper()}") or table.get(key)
        for key in ("keep_runs", "keep_days", "keep_log_mb")
    )
    return Retention(runs or 10_000, days, (log_mb or 100) * 10**6)


def is_env_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9._-]{1,100}", name) and name.strip("."))


def _state_folder(env: str) -> str:
    return ".barca" if env == DEFAULT_ENV else f".barca/envs/{env}"


def env_of(state_folder: str) -> str:
    return state_folder.partition("/envs/")[2] or DEFAULT_ENV


def find_root(cwd: str) -> str:
    folder = cwd
    while not os.path.isfile(os.path.join(folder, "barca.toml")):
        if folder == os.path.dirname(folder):
            return cwd
        folder = os.path.dirname(folder)
    return folder


def _read_toml(path: str) -> dict[str, Any]:
    if not (os.path.isfile(path) and os.path.getsize(path)):
        return {}
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            toml = tomllib.loads(file.read())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"invalid {path}: {error}", "Correct the file, and save it as UTF-8.") from None
    _check_table(path, toml, _KEYS, "")
    return toml


def _check_table(path: str, table: dict[str, Any], keys: dict[str, Any], prefix: str) -> None:
    for name, value in table.items():
        expected = keys.get(name)
        if expected is None:
            raise UsageError(
                f"invalid {path}: unknown key `{prefix}{name}`, expected one of "
                + ", ".join(f"`{key}`" for key in keys),
                f"Remove or rename it.{suggest(name, list(keys))}",
            )
        if isinstance(expected, dict) and isinstance(value, dict):
            _check_table(path, value, expected, f"{name}.")
        elif isinstance(expected, dict) or not _CHECKS[expected](value):
            wanted = f"a table, written [{name}]" if isinstance(expected, dict) else expected
            shown = "not valid" if prefix == "remote." else repr(value)  # it may hold a key
            raise UsageError(f"invalid {path}: `{prefix}{name}` is {shown}", f"Make it {wanted}.")


def _first(*choices: tuple[Any, str]) -> tuple[Any, str]:
    return next(choice for choice in choices if choice[0] is not None)


def _invalid(variables: dict[str, str], name: str, wanted: str) -> UsageError:
    return UsageError(f"invalid {name}={variables[name]!r}", f"Make it {wanted}, or unset it.")


def _whole(variables: dict[str, str], name: str) -> int | None:
    if name not in variables:
        return None
    if not re.fullmatch(r"0*[1-9]\d{0,8}", variables[name].strip()):
        raise _invalid(variables, name, _WHOLE)
    return int(variables[name])


def _max_size(variables: dict[str, str], cache: dict[str, Any]) -> Limit:
    limit = DEFAULT_LIMIT
    if "max_size" in cache:  # checked even where the variable overrides it
        limit = parse_limit(cache["max_size"], "[cache] max_size in barca.toml")
    if "BARCA_CACHE_MAX_SIZE" in variables:
        limit = parse_limit(variables["BARCA_CACHE_MAX_SIZE"], "BARCA_CACHE_MAX_SIZE")
    return limit


def _seconds(variables: dict[str, str], name: str, default: float) -> float:
    if name not in variables:
        return default
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE]-?\d)?", variables[name].strip()):
        raise _invalid(variables, name, "a number of seconds")
    return float(variables[name])


def _boolean(variables: dict[str, str], name: str, default: bool) -> bool:
    if name not in variables:
        return default
    if variables[name].lower() not in _BOOLEANS:
        raise _invalid(variables, name, "1 or 0")
    return _BOOLEANS[variables[name].lower()]
