"""Where the parts of the store meet: pins, sinks, eviction, uploads, restores and environments."""

import pytest

PINNED = """
    @asset(freshness=Manual)
    def pin(): return os.urandom(4).hex()

    @asset(inputs={"pin": pin})
    @sink("out/label.json")
    def label(pin): return "a" + pin
"""


@pytest.fixture
def store(project):
    project.env["BARCA_REMOTE_URI"] = str(project.outside / "store")
    return project.outside / "store"


def evict_all(project, **env):
    return [each["node"] for each in project.json("gc", "--max-size", "1", **env)["evicted"]]


def test_a_run_with_a_pin_fetches_what_its_steps_read(project, store):
    project.pipeline(PINNED)
    project.json("get")
    pin = project.value("pin")
    assert len(evict_all(project)) == 2
    project.edit('"a"', '"b"')
    assert project.value("label") == "b" + pin
    assert (project.root / "out/label.json").read_text().strip() == f'"b{pin}"'
