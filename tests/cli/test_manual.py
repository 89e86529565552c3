"""`barca docs`, and shell completion."""

import os
import subprocess
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from support.harness import BARCA

from barca.cli.manual import _named

HOME = Path(__file__).parents[2]
PAGES = {path.stem: path.read_text() for path in sorted((HOME / "docs").glob("*.md"), key=lambda p: p.stem)}
ORIGINAL_TOPICS = (
    "overview discovery assets tasks partitions cache types big-inputs sinks status logs sql doctor groups "
    "scheduling server-mode remote telemetry examples examples/duckdb examples/partitions "
    "examples/deploy-task agents skill contract"
)


def test_the_manual_is_the_docs_folder(project):
    assert project.cli("docs", "cache").stdout == PAGES["caching"]
    assert project.json("docs", "checks.md#partitions") == {
        "name": "checks",
        "summary": "Data checks; When a check fails; When a check runs; Partitions",
        "content": PAGES["checks"],
    }
    assert {page["name"]: page["content"] for page in project.json("docs", "--all")["topics"]} == PAGES
    assert project.json("docs", "--fields", "name") == {"topics": [{"name": name} for name in PAGES]}
    assert project.error("docs", "../README")["code"] == 2
    assert "Did you mean `sinks`?" in project.error("docs", "sink")["remediation"]
    assert set(map(_named, ORIGINAL_TOPICS.split())) <= PAGES.keys()


def test_the_wheel_carries_every_page(tmp_path):
    (built,) = WheelBuilder(str(HOME)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(built) as wheel:
        assert {name: wheel.read(f"barca/docs/{name}.md").decode() for name in PAGES} == PAGES
        assert {"barca/cli/manual.py", "barca/server/ui/graph/layout.js"} <= set(wheel.namelist())


def test_bash_completes_targets_without_importing_them(project):
    project.pipeline(
        """
        trace("imported")
        @asset
        def orders(): pass
        @asset(name="o$(touch x)")
        def odd(): pass
        @sensor
        def outside(): pass
        @task
        def offload(): pass
        """
    )
    project.write("half_written.py", "import barca\ndef (")
    expected = {
        "get o": "orders outside",
        "run o": "offload",
        "graph orders,o": "orders,offload orders,outside",
        "run offload --refresh o": "orders",
        "docs chec": "checks",
        "gra": "graph",
    }
    script = """
        eval "$(barca completion bash)"
        for line in "$@"; do
            COMP_WORDS=(barca $line) COMPREPLY=()
            COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _barca_completion barca
            echo "${COMPREPLY[*]}"
        done
    """
    env = project.env | {"PATH": os.path.dirname(BARCA) + os.pathsep + os.environ["PATH"]}
    said = subprocess.check_output(
        ["bash", "-c", script, "-", *expected], cwd=project.root, env=env, text=True
    )
    assert said.splitlines() == list(expected.values())
    assert project.lines("imported") == [] and not (project.root / ".barca").exists()
