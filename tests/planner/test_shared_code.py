"""Many steps that share a module which imports many helpers."""

import cProfile
import pstats
from contextlib import closing

import pytest
from support.sources import nothing_kept, read, write

from barca.planner.hashing import BLOCKS
from barca.planner.snapshot import snapshot_of
from barca.store.ledger import retention
from barca.store.ledger.ledger import Ledger

HELPER = "RATE = {n}\ndef f{n}(): return RATE\n"
SHAPES = {
    "each calls one helper": (HELPER, "from lib.h{n} import f{n}", "f{n}()", "common.f{n}()"),
    "each calls all": (HELPER, "from lib.h{n} import f{n}", "f{n}()", "common.every() + common.f{n}()"),
    "dotted imports": (HELPER, "import lib.h{n}", "lib.h{n}.f{n}()", "common.every()"),
    "a registry": (
        "from lib import ALL, register\n@register\ndef f{n}(): return {n}\n",
        "from lib.h{n} import ALL",
        "ALL[{n}]()",
        "common.every()",
    ),
}


def shop(helpers, assets, shape="each calls all"):
    helper, imports, call, body = SHAPES[shape]
    files = {f"lib/h{n}.py": helper.format(n=n) for n in range(helpers)}
    files["lib/__init__.py"] = "ALL = []\ndef register(f):\n    ALL.append(f)\n    return f\n"
    files["common.py"] = "\n".join(imports.format(n=n) for n in range(helpers))
    files["common.py"] += (
        f"\ndef every(): return sum([{', '.join(call.format(n=n) for n in range(helpers))}])"
    )
    for n in range(assets):
        files[f"a{n}.py"] = (
            f"from barca import asset\nimport common\n@asset()\ndef a{n}(): return {body.format(n=n)}"
        )
    return "".join(f"--- {name}\n{text}\n" for name, text in files.items())


@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_of_reading_it_grows_with_the_files(tmp_path, monkeypatch, shape):
    def calls(size):
        write(root := tmp_path / str(size), shop(size, size, shape))
        monkeypatch.setattr("barca.planner.analysis.facts._cache", {})
        with nothing_kept(), cProfile.Profile() as profile:
            snapshot_of(read(root))
        return pstats.Stats(profile).total_calls

    assert calls(240) < 2.1 * calls(120)


def test_an_edit_in_a_block_reruns_its_steps_and_is_named(project):
    write(project.root, shop(80, 2))
    assert project.value("a1") == 3161
    assert BLOCKS in read(project.root).find("a1").code.parts
    with closing(Ledger(str(project.root), ".barca")) as ledger, ledger.writing() as transaction:
        retention._collect_shared(ledger, transaction)

    project.edit("RATE = 7", "RATE = 8", "lib/h7.py")

    report = project.json("get", "a1", "-o", "value")
    assert (report["final_output"], report["steps"][0]["changed"]) == (3162, ["helper lib/h7.py:RATE"])
    project.edit("return RATE", "return RATE  # per unit", "lib/h7.py")
    (project.root / "a1.py").rename(project.root / "moved.py")
    assert project.json("get", "a1")["steps_executed"] == 0


def test_a_class_in_a_block_may_be_unpickled_without_depending_on_its_whole_file(project):
    write(project.root, shop(80, 0))
    project.write("models.py", "import common\nclass Model:\n    def predict(self): return common.every()")
    project.pipeline("""
        import pickle, models
        @asset()
        def v(): return pickle.loads(pickle.dumps(models.Model())).predict()
    """)
    project.edit("def every():", "def every():\n    import models; models.Model\n   ", "common.py")
    assert project.value("v") == 3160
    assert "helper models.py:Model" not in read(project.root).find("v").code.parts
    project.edit("class Model:", "class Model:  # a comment", "models.py")
    assert project.executed("v") == 0
    project.edit("common.every()", "common.every() + 1", "models.py")
    assert project.value("v") == 3161
