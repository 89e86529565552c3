"""`--watch`: noticing that a source file has been edited, added or removed.

It polls, since file events do not cross a container's or a network's mount.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from barca.errors import UsageError
from barca.planner.declarations.discovery import find_files
from barca.settings.config import Settings

POLL_SECONDS = 1


async def watch(settings: Settings, files: list[str], changed: Callable[[], None]) -> None:
    """Call `changed` after each change.

    The first poll counts as one, since an edit may have come at start-up.
    """
    before = None
    while True:
        if (now := await asyncio.to_thread(_stamps, settings, files)) != before:
            before = now
            changed()
        await asyncio.sleep(POLL_SECONDS)


def _stamps(settings: Settings, files: list[str]) -> dict[str, tuple[int, int, int]]:
    """Stat the whole project's source as well as `files`, which may import from it."""
    stamps = {}
    for place in ("", *files):
        with suppress(UsageError):
            for path in find_files(settings, [os.path.join(settings.root, place)]):
                with suppress(OSError):
                    status = os.stat(path)
                    stamps[path] = (status.st_ino, status.st_size, status.st_ctime_ns)
    return stamps
