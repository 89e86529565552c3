"""The schema of `barca.toml`, and reading the file.

To add a setting, add a field to its table. The `description` of the field's type completes the sentence
"Make it ..." in the error for a wrong value.
"""

import os
import re
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

from barca.errors import UsageError, suggest

COUNT, SECONDS = "a whole number of at least 1", "a number of seconds"
PORTS = 'a port, or a range such as "8300-8331"'

Text = Annotated[str, Meta(description="a string")]
Flag = Annotated[bool, Meta(description="true or false")]
Count = Annotated[int, Meta(ge=1, description=COUNT)]
Seconds = Annotated[float, Meta(ge=0, lt=10**9, description=SECONDS)]
Patterns = Annotated[list[str], Meta(description="a list of glob patterns")]
Size = Annotated[str | int, Meta(description='a size such as "20GB" or "10%", a number of bytes, or "off"')]
Ports = Annotated[str | int, Meta(description=PORTS)]
PackageNames = Annotated[
    list[Annotated[str, Meta(pattern=r"\A\w[\w.-]*\Z")]],
    Meta(description='a list of package names, such as ["tqdm"]'),
]
Params = Annotated[dict[str, Any], Meta(description="a table of parameters, written [params]")]
StorageOptions = Annotated[
    dict[str, dict[str, Any]], Meta(description="a table per protocol, such as [remote.storage_options.s3]")
]


class _Table(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class DiscoveryTable(_Table, frozen=True):
    include: Patterns | None = None
    exclude: Patterns = []


class RemoteTable(_Table, frozen=True):
    uri: Text = ""
    artifacts_uri: Text = ""
    transfer_concurrency: Count = 4
    transfer_timeout: Count = 600
    storage_options: StorageOptions = {}


class CacheTable(_Table, frozen=True):
    max_size: Size | None = None
    ignore_packages: PackageNames = []


class ExecutionTable(_Table, frozen=True):
    capacity: Count | None = None
    pool_size: Count | None = None
    ray_address: Text = ""
    timeout_seconds: Seconds = 300


class ClusterTable(_Table, frozen=True):
    exclude: Patterns = []
    max_project_size: Text = "100MB"
    node_wait: Seconds | None = None
    ports: Ports = 0
    cpu_resource: Text = ""


class ServerTable(_Table, frozen=True):
    url: Text = ""
    drain_timeout: Seconds = 30
    max_runs: Count | None = None
    capacity: Count | None = None
    run_timeout_seconds: Seconds = 0


class HistoryTable(_Table, frozen=True):
    keep_runs: Count = 10_000
    keep_days: Count | None = None
    keep_log_mb: Count = 100


class EnvTable(_Table, frozen=True):
    params: Params = {}
    reuse: Text | None = None


class TomlFile(_Table, frozen=True):
    default_env: Text | None = None
    require_env: Flag = False
    discovery: DiscoveryTable = DiscoveryTable()
    remote: RemoteTable = RemoteTable()
    cache: CacheTable = CacheTable()
    execution: ExecutionTable = ExecutionTable()
    cluster: ClusterTable = ClusterTable()
    server: ServerTable = ServerTable()
    history: HistoryTable = HistoryTable()
    params: Params = {}
    env: Annotated[
        dict[str, EnvTable],
        Meta(description='tables such as [env.prod.params], or [env.dev] with reuse = "prod"'),
    ] = {}


def read_toml(path: str) -> TomlFile:
    """Read and validate the file. A missing or empty one gives the defaults."""
    if not (os.path.isfile(path) and os.path.getsize(path)):
        return TomlFile()
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            data = tomllib.loads(file.read())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"invalid {path}: {error}", "Correct the file, and save it as UTF-8.") from None
    try:
        return convert(data, TomlFile)
    except ValidationError as error:
        cause, fix = _explain(str(error), data)
        raise UsageError(f"invalid {path}: {cause}", fix) from None


def _explain(message: str, value: Any) -> tuple[str, str]:
    """Turn msgspec's message, which ends in a path such as `$.server.url`, into a cause and a fix."""
    from msgspec import inspect

    found = re.search(r" - at `\$\.([\w.]+)[^`]*`\Z", message)
    keys = found[1].split(".") if found else []
    expected: Any = inspect.type_info(TomlFile)
    for key in keys:
        expected, value = next(each.type for each in expected.fields if each.name == key), value[key]
    if not isinstance(expected, inspect.StructType):
        described: Any = expected.types[0] if isinstance(expected, inspect.UnionType) else expected
        wanted = described.extra_json_schema["description"]
    elif isinstance(value, dict):
        known = [each.name for each in expected.fields]
        unknown = next(key for key in value if key not in known)
        listed = ", ".join(f"`{key}`" for key in known)
        cause = f"unknown key `{'.'.join([*keys, unknown])}`, expected one of {listed}"
        return cause, f"Remove or rename it.{suggest(unknown, known)}"
    else:
        wanted = f"a table, written [{keys[-1]}]"
    shown = "not valid" if keys[0] in ("remote", "env") else repr(value)  # which may hold a credential
    return f"`{'.'.join(keys)}` is {shown}", f"Make it {wanted}."
