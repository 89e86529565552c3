"""What Barca 0.1.0 left on disk still serves. Never make the archive again with a later version.

It holds a project, its store and its sink, after `barca get rate --refresh rate`, an edit of the file that
`rate` reads, and `barca run announce` on each of Python 3.11, 3.12 and 3.13.

    edition (sensor) -> sales (3 keys) -> total (with a sink) -> announce (task)
                         rate (Manual) ---^
"""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

RUNS = ["2b2bde41f6b5", "83bec14b3f88", "fe9d373a7d06", "2ba4e50a9cb8"]
ASSETS_TO_RUN = 4
"""Its results were watched less closely, so all but the pin are computed once more."""


@pytest.mark.parametrize("restored", [None, [], ["--from", "../export.db"]], ids=["kept", "backup", "export"])
def test_its_pin_is_served_and_new_runs_join_its_history(project, restored):
    base, state = project.root.parent, project.root / ".barca"
    with tarfile.open(Path(__file__).with_name("made_by_0.1.0.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(base)
    if restored is not None:
        shutil.copy(state / "metadata.db", base / "export.db")
        shutil.rmtree(state)
        project.json("state", "restore", *restored)

    (base / "total.json").unlink()
    done = project.json("get", "total", "-o", "value")
    assert (done["final_output"], done["steps_executed"]) == (360, 1 + ASSETS_TO_RUN)
    assert json.loads((base / "total.json").read_text()) == 360
    assert project.states()["rate"] == "stale"

    runs = [done["run_id"], *RUNS]
    assert [run["run_id"] for run in project.json("history")["runs"]] == runs
    assert [line["line"] for line in project.json("logs", RUNS[0])] == ["the total is 360"]
    with closing(sqlite3.connect(state / "metadata.db")) as export:
        assert export.execute("select run_id from runs order by id desc").fetchall() == list(zip(runs))
        assert export.execute("select count(*) from materializations").fetchone() == (20 + ASSETS_TO_RUN,)
        assert export.execute("select line from log_lines").fetchall() == [("the total is 360",)] * 3

    project.write("price.txt", "4")
    assert project.status()["sales"]["cache"]["detail"] == "changed: file price.txt"
