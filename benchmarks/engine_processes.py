"""An engine of the benchmark's own, and what its processes use. Linux only."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from compare import ENV


@contextmanager
def own_engine(barca):
    with tempfile.TemporaryDirectory(prefix="barca-", dir="/tmp") as folder:
        ENV["BARCA_ENGINE_DIR"] = folder
        try:
            yield
        finally:
            stop(barca)


def stop(barca):
    subprocess.run([barca, "engine", "stop"], env=ENV, capture_output=True, check=True)


def describe(barca):
    done = subprocess.run([barca, "engine", "status", "--json"], env=ENV, capture_output=True, check=True)
    return json.loads(done.stdout)["engines"][0]


def cpu_seconds(pids):
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def peak_memory(engine_pid):
    """The highest resident memory so far of any live child of the engine, in bytes."""
    peaks = [0]
    for pid in Path(f"/proc/{engine_pid}/task/{engine_pid}/children").read_text().split():
        with suppress(OSError, IndexError):
            peaks.append(int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024)
    return max(peaks)
