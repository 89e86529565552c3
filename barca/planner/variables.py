"""Which environment variables count towards a result, and which may be shown."""

import os
import re
from collections.abc import Mapping

from barca.planner.hashing import digest

_CREDENTIAL = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS|APIKEY|(^|_)(PASS|PWD|PAT)"
    r"|(API|ACCESS|SECRET|PRIVATE|ACCOUNT|AUTH|LICENSE|SAS)_KEY(_ID)?)$",
    re.IGNORECASE,
)
"""Narrow, since a variable wrongly taken for a credential is a stale result: SORT_KEY is not one."""
_MAYBE_SECRET = re.compile(
    r"TOKEN|SECRET|PASS|PWD|CREDENTIAL|AUTH|COOKIE|WEBHOOK|DSN|KEY$|KEY_ID|_PAT$", re.IGNORECASE
)
_MACHINE_FACT = re.compile(
    r"HOME|PATH|USER|USERNAME|LOGNAME|SHELL|SHLVL|OLDPWD|TMPDIR|TEMP|TMP|HOSTNAME|TERM|COLORTERM|COLUMNS|LINES"
    r"|DISPLAY|_|VIRTUAL_ENV|PYTHONPATH|(XDG|SSH|CONDA|RAY|BARCA)_\w+"
)
_PASSWORD_INSIDE = re.compile(
    r"(?<=://)([^/:@\s]*):\S*@|\b(password|passwd|pwd|\w*secret|\w*token|api_?key|accountkey|sig|signature)=[^&;\s]*",
    re.IGNORECASE,
)
UNSET = "unset"


def counts(name: str) -> bool:
    """Whether reading this variable makes a result depend on it, when it is not declared."""
    return not _CREDENTIAL.search(name) and not _MACHINE_FACT.fullmatch(name)


def fingerprint(name: str, value: str | None) -> str:
    """Leaves out a password inside the value, so that rotating one reruns nothing."""
    return UNSET if value is None else digest("variable/1", name, _PASSWORD_INSIDE.sub(r"\1\2", value))[:16]


def shown(name: str, value: str | None) -> str | None:
    secret = value is not None and (
        _MAYBE_SECRET.search(name) or _PASSWORD_INSIDE.search(value) or re.search(r"://[^/]*@", value)
    )
    return "<redacted>" if secret else value


def named_by(words: str, environ: Mapping[str, str]) -> list[str]:
    """The variables that code holding these words could pick out of a copy of the environment.

    A settings class reads `APP_REGION` or `DB__HOST` for its field `region` or `db`.
    """
    wanted = set(words.split(","))
    names = []
    for name in filter(counts, sorted(environ)):
        pieces = re.split(r"(_)", name.lower())
        spans = (
            "".join(pieces[a:b]) for a in range(0, len(pieces), 2) for b in range(a + 1, len(pieces) + 1)
        )
        if not wanted.isdisjoint(spans):
            names.append(name)
    return names


def dotenv_fingerprint(text: str) -> str:
    """Of a `.env` file, less its credentials, comments and blank lines."""
    lines = []
    for line in text.splitlines():
        name, _, value = line.strip().removeprefix("export ").partition("=")
        if name and not name.startswith("#"):
            lines.append(name if _CREDENTIAL.search(name.strip()) else name + fingerprint(name, value))
    return digest("dotenv/1", *lines)


def declared_values(names: list[str], root: str, environ: Mapping[str, str]) -> dict[str, str | None]:
    """The values of `env=` variables: from the environment, or else from the project's `.env`."""
    values = {name: environ.get(name) for name in sorted(names)}
    if None in values.values() and os.path.isfile(path := os.path.join(root, ".env")):
        from dotenv import dotenv_values

        saved = dotenv_values(path, interpolate=False, encoding="utf-8-sig")
        values = {name: saved.get(name) if value is None else value for name, value in values.items()}
    return values
