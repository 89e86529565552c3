"""Parameters and `--set`, from the command line, the Python API and a server."""

import json
import subprocess
import sys

PIPELINE = """
@asset(inputs={"train": param("train"), "_seed": param("seed", default=0)},
       partitions={"k": partitions([1, 2])}, batch="all")
def scored(k, train, _seed):
    train["layers"].append("mine")
    assert (_seed, train["layers"]) == (None, [8, "mine"])
    return {each: each * train["rate"] for each in k}

@asset(inputs={"parts": collect(scored)})
@sink("out/v.json")
@sink("out/{train.rate}/v.json")
def v(parts): return sum(parts)
"""


def test_an_override_lasts_for_one_run_and_publishes_only_under_its_own_name(project):
    def published():
        files = (project.root / "out").rglob("v.json")
        return {file.parent.name: json.loads(file.read_text()) for file in files}

    def get(*flags):
        report = project.json("get", "v", "-o", "value", "--json", *flags)
        return report["final_output"], report["steps_executed"]

    project.write("barca.toml", "[params.train]\nrate = 1\nlayers = [8]")
    project.pipeline(PIPELINE)
    assert get() == (3, 3)
    (step, _) = project.json("get", "v", "--set", "train.rate=0.5", "--dry-run")["steps"]
    assert (step["changed"], step["params"]["train"]["rate"]) == (["param train"], 0.5)
    assert get("--set", "train.rate=0.5") == (1.5, 3)
    assert published() == {"out": 3, "1": 3, "0.5": 1.5}
    assert project.json("history")["runs"][0]["params"] == {"train.rate": 0.5}
    assert project.status()["v"]["cache"]["state"] == "cached"

    # The last result is the override's, which must not be kept as the configured value's.
    project.edit('"mine"', '"my own"')
    assert "another value of param train" in project.json("accept")["reasons"]["pipeline.py:scored"]
    project.edit('"my own"', '"mine"')
    assert get() == (3, 0)

    server = project.serve()
    assert get("--set", "train.rate=0.5", "--server", server.url) == (1.5, 0)
    refused = server.json("POST", "/runs", {"command": "get", "params": {"train.rat": 2}}, 400)
    assert "train.rate" in refused["remediation"]
    calls = [f"barca.get('v', params={{'train.rate': 2}}, server={each!r})" for each in (server.url, None)]
    script = [sys.executable, "-c", f"import barca; print({', '.join(calls)})"]
    assert subprocess.check_output(script, cwd=project.root, env=project.env, text=True) == "6 6\n"
    assert published() == {"out": 3, "1": 3, "0.5": 1.5, "2": 6}
