"""Sizes as people write and read them."""

import os
import re

from msgspec import Struct

from barca.errors import UsageError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}) *(%|b?|([kmgt])(i?)b?)", re.ASCII)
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
    if found := _SIZE.fullmatch(text.lower()):
        number, unit, prefix, binary = found.groups()
        if unit == "%":
            if 0 < float(number) <= 100:
                return Limit(text, source, percent=float(number))
        else:
            whole, _, fraction = number.partition(".")
            scale = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
            if size := int(whole + fraction) * scale // 10 ** len(fraction):
                return Limit(text, source, size)
    raise UsageError(f"invalid cache size {given!r} ({source})", _FORMS)


def human(size: float) -> str:
    """Three digits at most: `512 B`, `21.4 GB`."""
    for unit in ("B", "KB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{round(size, 2):g} TB"
