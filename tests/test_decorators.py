"""Outside a run, a decorated function is the plain function, and importing Barca costs nothing."""

import os
import subprocess
import sys

import pytest

import barca

HOME = os.path.dirname(barca.__path__[0])


@pytest.mark.parametrize("decorator", [barca.asset, barca.task, barca.sensor])
def test_the_function_is_handed_back(decorator):
    assert decorator(len) is decorator(retries=2)(len) is len
    with pytest.raises(TypeError, match="'after'"):
        decorator(after=len)


def test_importing_barca_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import barca; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-Sc", code], cwd=HOME, text=True).split()
    assert {name.partition(".")[0] for name in loaded} <= {"barca", "__future__"}


def test_a_type_checker_sees_signatures_and_options(tmp_path):
    (tmp_path / "use.py").write_text(
        "from barca import Manual, asset, collect, daily, task\n"
        "@asset(partitions={'day': daily('2026-01-01')}, freshness=Manual)\n"
        "def rows(day: str) -> int: return 1\n"
        "@task\n"
        "def bare(n: int) -> str: return ''\n"
        "@task(inputs={'a': collect(rows), 'b': bare})\n"
        "def both(a: list[int], b: str) -> None: ...\n"
        "rows(1)\n"
        "bare(1) + 1\n"
        "asset(retries='2')\n"
    )
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--no-site-packages",
        "--follow-imports=silent",
        "use.py",
    ]
    said = subprocess.run(
        command, cwd=tmp_path, env={"MYPYPATH": HOME}, capture_output=True, text=True
    ).stdout
    assert [line.split(":")[1] for line in said.splitlines() if ": error:" in line] == ["8", "9", "10"], said


def test_every_name_is_there_after_a_bare_import():
    script = """import barca
assert barca.errors.BarcaError is barca.BarcaError
from barca import *
assert all(globals()[name].__name__ == name for name in ("asset", "group", "parallel", "file_versions"))
assert set(barca.__all__) <= globals().keys() & set(dir(barca))
assert "run" not in globals() and barca.run is barca.api.run
assert not hasattr(barca, "assets")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
