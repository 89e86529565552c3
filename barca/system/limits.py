"""The cores, memory and GPUs that this process may use: the machine's, or less inside a container.

A container's limits are those of its control group (cgroup, version 1 or 2) and of the groups above it.
Only Linux has them.
"""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import takewhile

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


def visible_cores() -> int:
    """Return how many cores this process may run on, which is more than a quota lets it keep busy."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores(proc: str = "/proc/self") -> int:
    """Return how many cores this process may keep busy. A quota of 1.5 cores counts as two."""
    found = visible_cores()
    for folder in _cgroup_folders("cpu", proc):
        words = _read(f"{folder}/cpu.max") or _read(
            f"{folder}/cpu.cfs_quota_us", f"{folder}/cpu.cfs_period_us"
        )
        if len(words) == 2 and words[0].isdecimal():  # no limit is "max", or -1
            found = min(found, math.ceil(int(words[0]) / int(words[1])))
    return found


def memory(proc: str = "/proc/self") -> int:
    """Return how many bytes of memory this process and its children may use."""
    found = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroup_folders("memory", proc):
        for word in _read(f"{folder}/memory.max", f"{folder}/memory.limit_in_bytes"):
            if word.isdecimal():
                found = min(found, int(word))
    return found


def gpus(environ: Mapping[str, str]) -> list[str]:
    """Return the names of the GPUs that a process with this environment may use, as CUDA takes them."""
    if VISIBLE_GPUS in environ:  # CUDA stops at the first entry that names no GPU, such as -1
        names = dict.fromkeys(map(str.strip, environ[VISIBLE_GPUS].split(",")))
        return list(takewhile(lambda name: name.isdecimal() or name.startswith(("GPU-", "MIG-")), names))
    devices = [name for name in os.listdir("/dev") if name.startswith("nvidia") and name[6:].isdecimal()]
    return list(map(str, range(sum(os.access(f"/dev/{name}", os.R_OK) for name in devices))))


@cache
def _cgroup_folders(controller: str, proc: str) -> list[str]:
    """Return the folders of this process's cgroups for the controller, with their visible ancestors."""
    folders = []
    groups = [line.split(":", 2) for line in _lines(f"{proc}/cgroup")]
    for name, root, mount_point in _cgroup_mounts(controller, proc):
        for _, names, path in groups:
            if name in names.split(","):
                # In a container the mount may show only its own group, whatever path the host has for it.
                relative = os.path.relpath(path, root)
                parts = [] if relative == "." or ".." in relative.split("/") else relative.split("/")
                folders += [os.path.join(mount_point, *parts[:depth]) for depth in range(len(parts) + 1)]
    return folders


def _cgroup_mounts(controller: str, proc: str) -> Iterator[tuple[str, str, str]]:
    """Yield each mount's controller as `/proc/self/cgroup` names it, the group at its top, and its path."""
    for line in _lines(f"{proc}/mountinfo"):
        mount, is_cgroup, filesystem = line.partition(" - cgroup")
        if is_cgroup:
            root, mount_point = mount.split()[3:5]
            if filesystem.startswith("2 "):
                yield "", root, mount_point
            elif controller in filesystem.split()[-1].split(","):
                yield controller, root, mount_point


def _read(*paths: str) -> list[str]:
    """Return the words of those files that exist."""
    return [word for path in paths for line in _lines(path) for word in line.split()]


def _lines(path: str) -> list[str]:
    with suppress(OSError), open(path, "rb", 0) as file:
        return os.fsdecode(file.read()).splitlines()
    return []
