"""Which library calls may change the state of the process, whatever happens to their result.

Python's own modules and the common data libraries change little, and that is listed here. A call into any
other library may change what the same library does later.
"""

import re
import sys

from barca.planner.analysis.source import Ref

_KNOWN = sys.stdlib_module_names | set(
    "barca dotenv duckdb numpy pandas polars pyarrow pydantic pydantic_settings yaml".split()
)
_SETTER = re.compile(
    r"(set|use|seed|manual_seed|register|configure|enable|disable|load_dotenv)(_|err|locale|context|$)"
    r"|(__enter__|enter_context)$"
)
_RETURNS_A_TABLE = re.compile(
    r"set_(index|axis|names|levels|codes|categories|flags|sorted|column|crs|geometry|coords)$"
)
"""Methods of tables that only sound like setters. They return a changed copy."""
_PATCHER = re.compile(
    r"(monkey_?|un)?patch_|monkey_?patch|(install|activate|instrument)(_|$)|threadpool_limits"
)
_KNOWN_SETTING = re.compile(
    r"polars\.(Config|StringCache)|pandas\.reset_option|duckdb\.(install|load)_extension|yaml\.add_"
    r"|os\.(f?chdir|putenv|unsetenv|umask)|(sys|socket|calendar|resource)\.set|time\.tzset"
    r"|warnings\.(simplefilter|filterwarnings|resetwarnings)|csv\.field_size_limit|mimetypes\.(add_type|init)"
    r"|urllib\.request\.install_opener|unittest\.mock\.patch|copyreg\.|site\.add|runpy\."
    r"|importlib\.(import_module|reload)|builtins\.(__import__|exec)$"
)
_STATEFUL = (
    *(("random",), ("numpy", "random"), ("decimal", "getcontext")),
    *(
        ("duckdb", name)
        for name in ("sql", "execute", "executemany", "query", "create_function", "default_connection")
    ),
)
_OWN_STATE = ("default_rng", "RandomState", "Generator", "Random")


def is_setter(name: str) -> bool:
    """Guess from its name alone whether a function or a method changes a setting."""
    return name != "set" and bool(_SETTER.match(name)) and not _RETURNS_A_TABLE.match(name)


def is_setting(name: Ref) -> bool:
    """Return whether the call could affect even a step that never names the library."""
    return bool(_KNOWN_SETTING.match(".".join(name)) or (is_unknown(name) and _PATCHER.match(name[-1])))


def has_hidden_state(name: Ref) -> bool:
    return any(name[: len(start)] == start for start in _STATEFUL) and name[-1] not in _OWN_STATE


def is_unknown(name: Ref) -> bool:
    return name[0] not in _KNOWN
