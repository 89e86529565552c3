"""The check of the engine for `barca doctor`."""

import os

from barca.commands.doctor.examining import Check, Exam
from barca.daemon import control, thin_client
from barca.errors import InfraError
from barca.settings.sizes import human

_RESTART = "Run `barca engine stop`: the next run starts a new one. That loses no result."
_SECONDS = 10


def _check() -> Check:
    """Ask an engine that is up for its version, to see that it answers. This starts no engine."""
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
        return Check.failed("engine", InfraError("it is up, but a command sent to it failed", _RESTART), data)
    detail = ", ".join(f"pid {each['pid']} holds {human(each['memory_bytes'])}" for each in engines)
    return Check("engine", True, f"up: {detail}", data)


ENGINE_EXAM = Exam("engine", _check, _SECONDS, _RESTART)
