"""Checks of the Python environment and of the engine."""

import os
import platform
import sys
from importlib import metadata

from barca import __version__
from barca.commands.doctor.examining import Check
from barca.daemon import control, thin_client
from barca.errors import InfraError
from barca.settings.sizes import human

REINSTALL = f"Install Barca again into {sys.prefix}, with its dependencies."
RESTART = "Run `barca engine stop`: the next run starts a new one. That loses no result."


def python() -> Check:
    """Ray is not imported: its version is read from what the installer recorded."""
    from packaging.requirements import Requirement

    version, problems = platform.python_version(), []
    data = {"executable": sys.executable, "version": version, "barca_version": __version__}
    for needed in map(Requirement, metadata.requires("barca") or ()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            installed = next((each.version for each in metadata.distributions(name=needed.name)), None)
            if not (installed and needed.specifier.contains(installed, prereleases=True)):
                problems.append(f"Barca needs {needed}, and {installed or 'none'} is installed")
    if problems:
        return Check.failed("python", InfraError("; ".join(problems), REINSTALL), data)
    detail = f"{sys.executable}: Python {version}, Barca {__version__}, Ray {metadata.version('ray')}"
    return Check("python", True, detail, data)


def engine() -> Check:
    """It starts none. One that is up is asked for its version, to see that it answers."""
    private, folder = control.is_private_mode(), control.checked_folder(create=False)
    engines = control.describe()
    data = {"running": bool(engines), "folder": folder, "pids": [each["pid"] for each in engines]}
    if private:
        return Check("engine", True, "off: each run starts a Ray of its own", data)
    if not engines:
        return Check("engine", True, "not up; the next run that has a step to execute starts it", data)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    if thin_client.send(thin_client.engine_socket(), ["version"]):
        return Check.failed("engine", InfraError("it is up, but a command sent to it failed", RESTART), data)
    detail = ", ".join(f"pid {each['pid']} holds {human(each['memory_bytes'])}" for each in engines)
    return Check("engine", True, f"up: {detail}", data)
