import subprocess
import sys
from pathlib import Path

SUITE = Path(__file__).parents[1] / "benchmarks"


def peer(folder, behaviour):
    """An environment whose Python knows its version, and does this in place of any script."""
    python = folder / "bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nif [ "$1" = -c ]; then echo 1.0; else {behaviour}; fi\n')
    python.chmod(0o755)
    return folder


def test_a_peer_that_fails_or_is_wrong_gets_no_figure(tmp_path):
    broken = peer(tmp_path / "broken", "echo no such asset >&2; exit 1")
    mistaken = peer(tmp_path / "mistaken", "echo 41")
    options = "--suites pipelines --workloads hello --contenders dagster,hamilton --repeats 1 --pause 0"
    command = [
        sys.executable,
        SUITE,
        *options.split(),
        "--limit=300",
        "--dagster",
        broken,
        "--hamilton",
        mistaken,
    ]

    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    rows = [line.strip("| ").split(" | ") for line in out.splitlines() if line.startswith("| `hello")]
    assert [(phase, *peers) for _, phase, _, *peers in rows] == [
        ("first", "failed", "wrong"),
        ("edit", "–", "–"),
        ("noop", "–", "–"),
        ("status", "–", "–"),
    ]
    assert all(float(ours) > 0 for _, _, ours, *_ in rows)
    assert "exit 1: no such asset" in out
    assert "got 41, not 3" in out
