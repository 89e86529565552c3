"""Taking credentials out of text that is shown or kept."""

import re
from collections.abc import Iterable

_SECRETS = (
    # A user name alone is left: in `abfss://container@account...` it is the container.
    (r"(?i)\b([a-z][a-z0-9+.-]*://)[^\s/:@]*:(?!\d+/)[^\s\"']*@", r"\1<redacted>@"),
    (r"(?i)\b([a-z][a-z0-9+.-]*://[^\s?\"']*)\?[^\s\"']+", r"\1?<redacted>"),
    (r"(?i)\b(AccountKey|SharedAccessSignature|sig|Signature|Credential)=[^\s;&,\"']+", r"\1=<redacted>"),
)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Removes the passwords and queries of URLs, signatures, and the given `secrets`."""
    for secret in secrets:
        text = text.replace(secret, "<redacted>")
    for pattern, replacement in _SECRETS:
        text = re.sub(pattern, replacement, text)
    return text
