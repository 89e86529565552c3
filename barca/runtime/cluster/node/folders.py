"""Barca's folder on a node: `blobs/`, which outlasts runs, and a folder for each live run.

A run's folder has the same path on every node. Each user holds a shared lock, and the last removes it.
"""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress

from barca.errors import InfraError
from barca.system.file_locks import locked_file
from barca.system.permissions import is_private_folder

_RUN = "run-"


def node_folder() -> str:
    folder = os.path.join(os.path.realpath(tempfile.gettempdir()), f"barca-node-{os.getuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    if not is_private_folder(folder):
        raise InfraError(f"on a node, {folder} is not a folder that only Ray's user can use", "Remove it.")
    os.makedirs(f"{folder}/blobs", exist_ok=True)
    return folder


def lock_run_folder(folder: str, run: str) -> tuple[str, int]:
    """Create the run's folder. Returns it, and a descriptor that keeps it for as long as that is open."""
    path = f"{folder}/{_RUN}{run}"
    with locked_file(f"{folder}/lock"):
        os.makedirs(path, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return path, descriptor


def remove_unused(folder: str) -> None:
    """Remove the folders of runs that have no worker here."""
    with locked_file(f"{folder}/lock"):
        for name in os.listdir(folder):
            if name.startswith(_RUN):
                descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(f"{folder}/{name}", ignore_errors=True)
                os.close(descriptor)
