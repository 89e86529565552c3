"""The check of the Python environment."""

import platform
import sys
from importlib import metadata

from barca import __version__
from barca.commands.doctor.examining import Check
from barca.errors import InfraError

REINSTALL = f"Install Barca again into {sys.prefix}, with its dependencies."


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
