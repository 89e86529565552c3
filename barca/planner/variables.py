"""Which environment variables count towards a result, and which may be shown."""

import io
import os
import re
from collections.abc import Mapping
from functools import cache

from barca.errors import UsageError
from barca.planner.hashing import digest
from barca.text.redaction import REDACTED

_CREDENTIAL = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS|APIKEY|(^|_)(PASS|PWD|PAT)"
    r"|(API|ACCESS|SECRET|PRIVATE|ACCOUNT|AUTH|LICENSE|SAS)_KEY(_ID)?)$",
    re.IGNORECASE,
)
"""Kept narrow, since mistaking a variable for a credential causes stale results: SORT_KEY is not one."""
_MAYBE_SECRET = re.compile(
    r"TOKEN|SECRET|PASS|PWD|CREDENTIAL|AUTH|COOKIE|WEBHOOK|DSN|BEARER|PRIVATE|SIG(NATURE)?=|KEY(\b|_)|_PAT$|@",
    re.IGNORECASE,
)
"""Kept broad, and tried on both name and value, since hiding too much costs nothing."""
_PLAIN_WORD = r"[A-Z]?[a-z]{1,19}|[A-Z]{1,20}|[0-9]{1,8}|[A-Za-z0-9]{0,6}"
_WEB_PATH = r"(?i)(http|ws)s?://[^/]*/."
_MACHINE_FACT = re.compile(
    r"HOME|PATH|USER|USERNAME|LOGNAME|SHELL|SHLVL|OLDPWD|TMPDIR|TMP|HOSTNAME|TERM|COLORTERM|LS_COLORS|WINDOWID"
    r"|DISPLAY|_|VIRTUAL_ENV|PYTHONPATH|TMUX(_PANE)?|TERM_(PROGRAM|SESSION)\w*"
    r"|SSH_(AUTH_SOCK|AGENT_PID|CLIENT|CONNECTION|TTY)|(XDG|DBUS|VSCODE|CONDA|RAY)_\w+|BARCA_(?!ENV$)\w+"
)
_PASSWORD_INSIDE = re.compile(
    r"(?<=://)([^/:@\s]*):[^/?#\s]*@"
    r"|\b(password|passwd|pwd|\w*secret|(?:access_|auth_|api_)?token|api_?key|accountkey|sig|signature)=[^&;,\s]*",
    re.IGNORECASE,
)
"""Kept narrow, since everything in a value that is not a password must affect its fingerprint."""
_SETTINGS_LIBRARY = re.compile(
    r"(\w*settings|\w*decouple|environs?|envyaml|dynaconf|omegaconf|confuse|jinja2|mako|string|configparser"
    r"|collections|starlette\.config)(\.|$)"
)
_PLACEHOLDER = re.compile(r"[$%{][({ ]*(?:env\.)?([A-Z][A-Z0-9_]+)\b")
_IN_A_PROGRAM = (
    r"""\$[({]?([A-Za-z_]\w*)|(?i:(?:getenv|env_var|environ(?:\.get)?|printenv|\benv))[ ({\[."':]{1,4}(\w+)"""
)
_MAX_WORD, _MAX_TEMPLATE = 60, 256 * 1024
UNSET = "unset"


@cache
def is_tracked(name: str) -> bool:
    """Return whether reading this variable, without declaring it, makes a result depend on it."""
    return not is_credential(name) and not is_machine_specific(name)


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name))


def is_secret(name: str, value: str) -> bool:
    """Return whether a setting is a credential by its name, or has a password inside its value."""
    return is_credential(name) or bool(_PASSWORD_INSIDE.search(value))


def is_machine_specific(name: str) -> bool:
    return bool(_MACHINE_FACT.fullmatch(name))


def quoted_words(source: bytes) -> set[str]:
    """Return the string literals in a source file that could be a variable's name."""
    return {word.decode() for word in re.findall(rb"""["'](\w+)(?=["'])""", source)}


def is_settings_library(module: str) -> bool:
    """Return whether this module reads only the variables that its caller asks for."""
    return bool(_SETTINGS_LIBRARY.match(module))


def fingerprint(name: str, value: str | None) -> str:
    """Hash a variable without any password inside its value, so that rotating one reruns nothing."""
    return UNSET if value is None else digest("variable/1", name, _PASSWORD_INSIDE.sub(r"\1\2", value))[:16]


def display_value(name: str, value: str | None) -> str | None:
    """Return the value for display, or redact it unless it is plain words and nothing suggests a secret."""
    if not value:
        return value
    is_suspect = _MAYBE_SECRET.search(name) or _MAYBE_SECRET.search(value) or re.search(_WEB_PATH, value)
    is_plain = all(re.fullmatch(_PLAIN_WORD, word) for word in re.split(r"[-_./:, ]", value))
    return value if is_plain and not is_suspect else REDACTED


@cache
def vocabulary(words: frozenset[str]) -> str:
    """Encode the words in a step's code in the form that `named_by` takes."""
    return ",".join(sorted({word.lower() for word in words if 1 < len(word) <= _MAX_WORD}))


def named_in(path: str, is_program: bool) -> list[str]:
    """Return the variables that a template file could take from the environment, as in `{REGION}`.

    With `is_program`, for a file that a child process read, also find forms such as `env_var('REGION')`.
    """
    if not os.path.isfile(path) or os.path.getsize(path) > _MAX_TEMPLATE or not os.access(path, os.R_OK):
        return []
    with open(path, encoding="utf-8", errors="replace") as file:
        text = file.read()
    if "\0" in text:
        return []
    found = _PLACEHOLDER.findall(text)
    if is_program:
        found += map("".join, re.findall(_IN_A_PROGRAM, text))
        found += re.findall(r"""["']([A-Z][A-Z0-9_]+)["']""", text) if re.search("(?i)env", text) else ()
    return list(filter(is_tracked, found))


def time_zone(environ: Mapping[str, str]) -> str:
    """Return the name of the local time zone: `TZ`, or else the system's."""
    system = os.path.realpath("/etc/localtime").partition("/zoneinfo/")[2]
    return environ.get("TZ", system).removeprefix(":").removeprefix("Etc/") or "UTC"


def named_by(words: str, environ: Mapping[str, str]) -> list[str]:
    """Return the variables that code containing these words could pick from a copy of the environment.

    For example, a settings class reads `APP_REGION` or `DB__HOST` for its field `region` or `db`.
    """
    wanted = set(words.split(","))
    names = []
    for name in filter(is_tracked, sorted(environ)):
        pieces = re.split(r"(_)", name.lower())
        spans = (
            "".join(pieces[a:b]) for a in range(0, len(pieces), 2) for b in range(a + 1, len(pieces) + 1)
        )
        if not wanted.isdisjoint(spans):
            names.append(name)
    return names


def is_dotenv(path: str) -> bool:
    return path.endswith(".env") or path.rpartition("/")[2].startswith(".env.")


def dotenv_fingerprint(text: str, environ: Mapping[str, str]) -> str:
    """Hash a `.env` file and the variables that it expands, without its credentials and comments."""
    from dotenv.parser import parse_stream

    parts = []
    for name, value, (written, _), is_unparsed in parse_stream(io.StringIO(text)):
        if name and is_credential(name):
            parts.append(name)
        elif name or is_unparsed:
            # A shell may parse what dotenv cannot, and quotes decide what it expands.
            value = written.strip() if is_unparsed or "$" in (value or "") else value
            expanded = filter(is_tracked, re.findall(r"\$\{?(\w+)", value or ""))
            parts += [name or "", fingerprint(name or "", value)]
            parts += (fingerprint(each, environ.get(each)) for each in expanded)
    return digest("dotenv/2", *parts)


def read_dotenv(path: str) -> dict[str, str | None]:
    """Read the variables of a `.env` file without expanding them, even if it is not all UTF-8."""
    from dotenv.parser import parse_stream

    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        return {binding.key: binding.value for binding in parse_stream(file) if binding.key}


def declared_values(names: list[str], root: str, environ: Mapping[str, str]) -> dict[str, str | None]:
    """Return the values of `env=` variables: from the environment, or else from the project's `.env`."""
    values = {name: environ.get(name) for name in sorted(names)}
    if None in values.values() and os.path.isfile(path := os.path.join(root, ".env")):
        try:
            saved = read_dotenv(path)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}", "Make it readable.") from None
        values = {name: saved.get(name) if value is None else value for name, value in values.items()}
    return values
