"""Parse and format sizes such as `20GB`."""

import os
import re

from msgspec import Struct

from barca.errors import UsageError

_SIZE = r"(?a)(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}) *(%|b?|([kmgt])(i?)b?)"
_FORMS = (
    'Use a size such as "20GB", "500MB" or "20GiB", a number of bytes, "10%" of the filesystem, or "off".'
)


class Limit(Struct, frozen=True):
    """How much disk `.barca/` may use. With neither `size` nor `percent` it is off."""

    text: str
    source: str
    size: int = 0
    percent: float = 0

    def bytes_at(self, path: str) -> int | None:
        if not self.percent:
            return self.size or None
        filesystem = os.statvfs(path)
        # A filesystem that reports no size gives nothing to take a share of.
        return int(filesystem.f_blocks * filesystem.f_frsize * self.percent / 100) or None


DEFAULT_LIMIT = Limit("10%", "default", percent=10)


def parse_limit(given: object, source: str) -> Limit:
    text = str(given).strip()
    if text.lower() == "off":
        return Limit("off", source)
    if size := parse_size(text):
        return Limit(text, source, size)
    if (found := re.fullmatch(_SIZE, text)) and found[2] == "%" and 0 < float(found[1]) <= 100:
        return Limit(text, source, percent=float(found[1]))
    raise UsageError(f"invalid cache size {given!r} ({source})", _FORMS)


def parse_size(given: object) -> int:
    """Return a size in bytes, or 0 if the value is not a size."""
    found = re.fullmatch(_SIZE, str(given).strip().lower())
    if not found or found[2] == "%":
        return 0
    number, _, prefix, binary = found.groups()
    whole, _, fraction = number.partition(".")
    scale = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return int(int(whole + fraction) * scale // 10 ** len(fraction))


def format_size(size: float) -> str:
    """Format a size with at most three digits: `512 B`, `21.4 GB`."""
    for unit in ("B", "KB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{round(size, 2):g} TB"
