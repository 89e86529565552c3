"""`barca docs`, and shell completion."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from support.harness import BARCA

from barca.cli.manual import find

HOME = Path(__file__).parents[2]
PATHS = list(HOME.glob("docs/**/*.md"))
PAGES = {path.stem: path.read_text() for path in PATHS}
HEADINGS = {
    "# Overview of the manual": "overview",
    "# How the cache works": "cache caching",
    "# Partitions": "partitions examples/partitions guide/partitions.md#batches",
    "# Scheduling": "scheduling schedules",
    "# Sharing a cache with a team": "team server-mode",
    "# Monitoring and telemetry": "monitoring telemetry",
    "## Concepts": "concepts",
    "## Larger examples": "examples",
    "## Assets and tasks": "assets tasks examples/deploy-task",
    "### Table types and big inputs": "types big-inputs examples/duckdb",
    "## Data checks": "checks checks.md#partitions",
    "## Status": "status",
    "## The graph": "graph",
    "### Groups": "groups",
    "## History and logs": "history logs",
    "## Querying with SQL": "sql SQL",
    "## Debugging a step": "debugging",
    "## Checking the set-up with doctor": "doctor",
    "## Limiting disk space": "disk",
    "## A remote store": "remote",
    "## Backups": "backups",
    "## The web UI": "ui",
    "## Kubernetes": "kubernetes",
    "## Discovery and imports": "discovery",
    "## Values": "values",
    "## Output for scripts and agents": "agents skill",
    "### The JSON contract": "contract",
    "## Running the benchmarks": "benchmarks",
}
"""Topics that users know, including the original Barca's, by the heading that each must lead to."""
PAGE_TOPICS = (
    "architecture cluster commands configuration engine from-original getting-started performance "
    "pipelines python serve sinks"
)


def test_the_manual_is_the_docs_folder(project):
    assert len(PAGES) == len(PATHS), "two pages have one name"
    assert project.cli("docs", "cache").stdout == PAGES["caching"]
    assert project.json("docs", "../guide/sinks.md#datasets") == {
        "name": "sinks",
        "summary": "Sinks; Files; Datasets; Environments",
        "content": PAGES["sinks"],
    }
    assert {page["name"]: page["content"] for page in project.json("docs", "--all")["topics"]} == PAGES
    listed = project.json("docs", "--fields", "name")["topics"]
    assert listed[:2] == [{"name": "index"}, {"name": "getting-started"}] and len(listed) == len(PAGES)
    assert project.error("docs", "../README")["code"] == project.error("docs", "..")["code"] == 2
    assert "Did you mean `sinks`?" in project.error("docs", "sinsk")["remediation"]


def test_a_section_has_its_subsections_and_ends_before_the_next(project):
    storage = PAGES["storage"]
    assert project.json("docs", "remote") == {
        "name": "remote",
        "summary": "A remote store; Uploads and downloads; Sharing a link",
        "content": storage[storage.index("## A remote store") : storage.index("## Backups")],
    }
    assert project.error("docs", "barca.toml clients")["code"] == 2, "a comment in an example is no heading"


@pytest.mark.parametrize("heading", HEADINGS)
def test_a_known_topic_leads_to_its_section(heading):
    assert {find(topic)[1].partition("\n")[0] for topic in HEADINGS[heading].split()} == {heading}


def test_a_known_page_keeps_its_name():
    assert set(PAGE_TOPICS.split()) <= PAGES.keys()


def test_the_wheel_carries_every_page(tmp_path):
    (built,) = WheelBuilder(str(HOME)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(built) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/barca/server/ui/graph/layout.js").exists()
    done = subprocess.check_output(
        [sys.executable, "-m", "barca", "docs", "--all", "--json"],
        cwd=tmp_path / "site",
        env=os.environ | {"BARCA_ENGINE": "off"},
    )
    assert {page["name"]: page["content"] for page in json.loads(done)["topics"]} == PAGES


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
        "docs cach": "caching",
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
