"""Removing secrets from what steps print and raise, before it is shown, stored or served.

The secrets are the values of credential variables, whether from the shell, a `.env` file or the storage
options, and the passwords and signatures in any URL or connection string.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from barca.planner import variables
from barca.planner.records import Failure
from barca.planner.snapshot import Snapshot
from barca.text.redaction import REDACTED, URL_USER

_URL_USER = re.compile(URL_USER)
_IN_QUERY = "token access_token auth_token key api_key apikey sig signature".split()
_ANYWHERE = "password passwd ;pwd secret accountkey sharedaccesskey -signature -credential -token".split()
_BEHIND = [*_ANYWHERE, *(f"[?&]{name}" for name in _IN_QUERY)]
# It starts at the `=` and looks back, which is many times faster than trying each name at each character.
_ASSIGNED = re.compile(
    rf"=(?<=[dDtTyYeElLnNgG]=)(?i:{'|'.join(f'(?<={name}=)' for name in _BEHIND)})([^\s&;\"']+)"
)
_QUOTED = re.compile(
    r"""(?i)((?:password|passwd|secret|secret_(?:access_)?key|api_?key|(?:access|auth|refresh)_token)"""
    r"""["']? ?[=:] ?(["']))(?:(?!\2)[^\\\n]|\\.)+(?=\2)"""
)
"""A quoted secret, as in `password='x'`, or in a dict that is printed."""
_QUOTED_WORDS = ("passw", "secret", "key", "_token")
_SECRET_IN_NAME = re.compile(
    r"(?i)(^|_)(TOKEN|SECRETS?|PASS(WORD)?|PWD?|CREDENTIALS?|AUTH|AUTHORIZATION|COOKIE|WEBHOOK|DSN|BEARER|KEY)"
    r"(_|$)"
)
_PASSWORD_IN_NAME = re.compile(
    r"(?i)(^|_)(PASSWORD|PASSWD|SECRET_KEY|API_KEY|PW)(_(?!.*(NAME|FILE|FIELD|COLUMN|HEADER)$)|$)"
)
"""A name such as DB_PASSWORD_PROD, whose value need not look random."""
_TOKEN_IN_PATH = re.compile(r"[\w-]{20,}")
_NOT_SECRET = frozenset(("true", "false", "none", "null"))
_QUOTED_DOTENV = re.compile(rb"""["']([\w./-]{0,200}\.env[\w.]*)["']""")
_SHORTEST, _SHORTEST_GUESS, _LONGEST_WORD = 4, 8, 12


class Redactor:
    """Replaces the secrets in a text. It looks for them only when it is first given one."""

    def __init__(self, project: Snapshot, *settings: Mapping[str, Any]) -> None:
        """Take secrets from `settings` (variables or storage options) and the project's `.env` files."""
        self._project, self._settings = project, settings

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            if secret not in text:
                continue
            if len(secret) <= _LONGEST_WORD and (secret.isalpha() or secret.isdigit()):
                # The password `postgres` is not given away by `postgresql://`.
                text = re.sub(rf"{secret}(?<![^\W_]{secret})(?![^\W_])", REDACTED, text)
            else:
                text = text.replace(secret, REDACTED)
        if "@" in text:
            text = _URL_USER.sub(f"://{REDACTED}@", text)
        if ("'" in text or '"' in text) and any(map(text.lower().__contains__, _QUOTED_WORDS)):
            text = _QUOTED.sub(rf"\1{REDACTED}", text)
        return _ASSIGNED.sub(f"={REDACTED}", text) if "=" in text else text

    def unfinished(self, text: str) -> str:
        """Redact a line that is still being written, and so may end in the first part of a secret."""
        for ending in "@\"'":  # which would mark what precedes it as a password
            text = self(text + ending).removesuffix(ending)
        for secret in self._secrets:
            start = text.find(secret[:_SHORTEST])
            while start >= 0 and not secret.startswith(text[start:]):
                start = text.find(secret[:_SHORTEST], start + 1)
            if start >= 0:
                text = text[:start] + REDACTED
        return text

    def add(self, secrets: Iterable[str]) -> None:
        self._secrets[:] = sorted({*self._secrets, *secrets}, key=len, reverse=True)

    def failure(self, failure: Failure) -> Failure:
        traceback = failure.traceback and self(failure.traceback)
        return Failure(self(failure.error), traceback, failure.worker_exit, failure.machine)

    @cached_property
    def _secrets(self) -> list[str]:
        """All the secrets, longest first, since one may contain another."""
        found = {secret for each in self._settings for secret in secrets_in(each)}
        for path in _dotenv_files(self._project):
            with suppress(OSError):  # nor can a step read it
                found.update(secrets_in(variables.read_dotenv(path)))
        return sorted(found, key=len, reverse=True)


def secrets_in(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the secrets among variables or nested options, in each form in which programs print them."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from secrets_in(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST:
            for secret in _secrets_of(name, value.strip()):
                if len(secret) >= _SHORTEST and secret.lower() not in _NOT_SECRET:
                    yield from _printed_forms(secret)


def _secrets_of(name: str, value: str) -> Iterator[str]:
    """Yield the secrets in one value.

    If the name only hints at one, as SORT_KEY does, it must look random.
    """
    is_secret = (
        variables.is_credential(name)
        or (_PASSWORD_IN_NAME.search(name) and len(value) >= _SHORTEST_GUESS)
        or (_SECRET_IN_NAME.search(name) and _looks_random(value))
    )
    if is_secret and not (os.path.isabs(value) and os.path.exists(value)):
        yield value
        yield from (line.strip() for line in value.splitlines() if len(line.strip()) >= _SHORTEST_GUESS)
        yield from filter(_looks_random, value.split()[1:2])  # as in `Bearer abc123`
    yield from _ASSIGNED.findall(value)
    for user in _URL_USER.findall(value):
        yield (password := user[len("://") : -len("@")].split(":", 1)[-1])
        yield unquote(password)
    if value.startswith(("https://", "http://")):  # a webhook's token is part of its path
        yield from filter(_looks_random, _TOKEN_IN_PATH.findall("".join(value.split("/", 3)[3:])))
    if value.startswith("{"):
        with suppress(ValueError):
            yield from secrets_in(json.loads(value))


def _looks_random(value: str) -> bool:
    return len(value) >= _SHORTEST_GUESS and any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def _printed_forms(secret: str) -> set[str]:
    data = os.fsencode(secret)
    return {
        secret,
        repr(secret)[1:-1],
        repr(data)[2:-1],
        json.dumps(secret)[1:-1],
        quote(data, ""),
        quote(data),
        quote_plus(data),
    }


def _dotenv_files(project: Snapshot) -> set[str]:
    """Find the `.env` files at the root, those that a module names, and those above a module."""
    root, found, folders = project.root, set[str](), set[str]()
    with suppress(OSError):
        found |= {os.path.join(root, name) for name in os.listdir(root) if variables.is_dotenv(name)}
    for path, file in project.files.items():
        folder = os.path.dirname(path)
        for name in _QUOTED_DOTENV.findall(file.data) if b".env" in file.data else ():
            found |= {os.path.join(start, name.decode()) for start in (root, folder)}
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    return set(filter(os.path.isfile, found | {os.path.join(folder, ".env") for folder in folders}))
