"""Removing credentials from text that is shown or stored."""

import re
from collections.abc import Iterable

REDACTED = "<redacted>"
URL_USER = r"://(?:[^\s/:?]*:(?!\d+[/?])[^\s\"']{0,4096}|(?:(?<=https://)|(?<=http://))[\w-]{16,})@"
"""A user with a password, or a token in a user's place. In `abfss://container@account` there is neither."""
_SECRETS = (
    (URL_USER, "://<redacted>@"),
    (r"(?i)\b([a-z][a-z0-9+.-]*://[^\s?\"']*)\?[^\s\"']+", r"\1?<redacted>"),
    (r"(?i)\b(AccountKey|SharedAccessSignature|sig|Signature|Credential)=[^\s;&,\"']+", r"\1=<redacted>"),
)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Replace URLs' passwords and queries, signatures, and the given `secrets`."""
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    for pattern, replacement in _SECRETS:
        text = re.sub(pattern, replacement, text)
    return text
