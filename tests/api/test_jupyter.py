"""The Python API in a real Jupyter kernel."""

from textwrap import dedent

import pytest
from jupyter_client import KernelManager
from support.harness import until


class Notebook:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def cell(self, code, on_output=lambda text: None):
        """What the cell showed, and the name of its error."""
        shown = []

        def hear(message):
            content = message["content"]
            data = content.get("data", {})
            shown.append(
                content.get("text")
                or data.get("text/html")
                or data.get("text/plain")
                or content.get("evalue", "")
            )
            on_output("".join(shown))

        reply = self.client.execute_interactive(code, timeout=90, output_hook=hear, stop_on_error=False)
        return "".join(shown), reply["content"].get("ename")

    def run(self, *cells):
        """What the last cell showed. None may fail."""
        for code in cells:
            shown, error = self.cell(dedent(code))
            assert error is None, shown
        return shown

    def get(self, target):
        return self.run(f"barca.get({target}, quiet=True)")

    def refusal(self, target):
        shown, error = self.cell(f"barca.get({target}, quiet=True)")
        assert error == "UsageError", shown
        return shown


@pytest.fixture
def notebook(project):
    manager = KernelManager(transport="ipc", ip=f"{project.env['BARCA_ENGINE_DIR']}/kernel")
    manager.start_kernel(cwd=project.root, env=project.env | {"IPYTHONDIR": str(project.outside)})
    try:
        made = Notebook(manager)
        yield made
        made.client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


def test_a_notebook_gets_values_sees_progress_and_interrupts(project, notebook):
    project.pipeline("""
        @asset()
        def total():
            print("adding up")
            return 3

        @asset()
        def stuck(): gate()
    """)
    shown, error = notebook.cell("import barca, pipeline; barca.get(pipeline.total) * 14")
    assert error is None and "[pipeline.py:total] adding up" in shown and "42" in shown

    project.edit("return 3", "return 3 / 0")
    shown, error = notebook.cell("barca.get(pipeline.total)")
    assert error == "StepFailed" and "ZeroDivisionError" in shown

    interrupted = []

    def interrupt_once_the_bar_shows(text):
        if "0/1 steps" in text and not interrupted:
            until((project.outside / "waiting").exists)
            interrupted.append(notebook.manager.interrupt_kernel())

    assert notebook.cell("barca.get(pipeline.stuck)", interrupt_once_the_bar_shows)[1] == "KeyboardInterrupt"
    assert notebook.cell("barca.history(1)[0]['status']") == ("'cancelled'", None)


def test_a_step_in_a_cell_follows_the_kernels_present_code_and_values(project, notebook):
    project.pipeline("@asset()\ndef base(): return 100")
    step = """
        @asset(inputs={"base": base})
        def total(base):
            return base + scale(int(frame.x.sum())) + Config.extra + len(seen)
    """
    notebook.run(
        "import barca, math, pandas as pd\nfrom barca import asset\nfrom pipeline import base",
        "RATE, seen = 2, []\nframe = pd.DataFrame({'x': [1, 2]})\nclass Config:\n    extra = 0",
        "def scale(x): return math.floor(x * RATE)",
        step,
        "@asset(inputs={'total': total})\ndef twice(total): return 2 * total",
    )
    assert notebook.get("twice") == "212"
    notebook.run("other = {1}\n@asset\ndef unrelated(): return len(other)", step)
    assert notebook.run("barca.get('twice', output='json', quiet=True)['steps_executed']") == "0"
    for change, value in [
        ("RATE += 1", 218),
        ("frame.loc[0, 'x'] = 2", 224),
        ("seen.append(1)", 226),
        ("Config.extra = 2", 230),
        ("def scale(x): return 0", 206),
        ("@asset\ndef total(): return 1", 2),
    ]:
        notebook.run(change)
        assert notebook.get("twice") == str(value), change
    assert notebook.cell("1 / 0\n@asset\ndef total(): return 9")[1] == "ZeroDivisionError"
    assert notebook.get("[total, base], refresh=[total]") == "{'total': 1, 'base': 100}"
    assert project.states() == {"base": "cached"} and project.executed() == 0

    notebook.run("@barca.check(total)\ndef is_large(total): return total > 5")
    assert "is_large" in notebook.cell("barca.get(twice, refresh=twice, quiet=True)")[0]


def test_classes_of_cells_come_back_and_what_cannot_be_carried_is_refused(notebook):
    model = "@dataclass\nclass Model:\n    size: int = 1\n    def area(self): return self.size * {}"
    notebook.run(
        "import barca, threading\nfrom dataclasses import dataclass",
        model.format(2),
        "start = Model(3)",
        "@barca.asset\ndef model(): return Model(start.size + 1)",
        "lock = threading.Lock()\n@barca.asset\ndef locked(): return lock.locked()",
    )
    assert notebook.run("m = barca.get(model, quiet=True); m == Model(4), m.area()") == "(True, 8)"
    assert "`lock`" in notebook.refusal("locked")
    notebook.run(model.format(3))
    assert "`Model` has been replaced" in notebook.refusal("model")
    assert notebook.run("start = Model(3)", "barca.get(model, quiet=True).area()") == "12"

    notebook.run("N = 1\ndef f(x=N): return x\n@barca.asset\ndef early(): return f()", "N = 2")
    assert "an earlier `N`" in notebook.refusal("early")
    notebook.run("@barca.asset\ndef hidden(): return globals().get('N')")
    assert "globals()" in notebook.refusal("hidden")

    notebook.run("KEYS = ['a']\n@barca.asset(partitions={'k': barca.partitions(KEYS)})\ndef by(k): return k")
    notebook.run("KEYS = ['a', 'b']")
    assert notebook.get("by") == "{'k=a': 'a', 'k=b': 'b'}"


def test_a_class_that_was_imported_before_its_edit_is_refused(project, notebook):
    project.pipeline("""
        RATE = 2
        def scaled(x): return x * RATE
        class Model:
            size = 1
            def area(self): return scaled(self.size)

        @asset()
        def model(): return Model()
    """)
    notebook.run("import barca, importlib, pipeline")
    project.edit("RATE = 2", "\n\nRATE = 2")
    project.edit("return Model()", "return [Model()][0]")
    assert notebook.run("type(barca.get('model', quiet=True)) is pipeline.Model") == "True"
    for old, new, area in [
        ("RATE = 2", "RATE = 30", 30),
        ("x * R", "2 * x * R", 60),
        ("e = 1", "e = 10", 600),
        ("= 30", "= int('40')", 800),
    ]:
        project.edit(old, new)
        assert "would have the old code" in notebook.refusal("'model'")
        assert notebook.run("importlib.reload(pipeline)", "barca.get('model', quiet=True).area()") == str(
            area
        )


def test_the_graph_and_the_status_draw_themselves(project, notebook):
    project.pipeline("@asset()\ndef base(): return 1")
    notebook.run(
        "import barca, json, pipeline",
        "@barca.asset(name='<b>x', inputs={'base': pipeline.base})\ndef marked(base): return base",
    )
    for call, tag in [("graph", "<svg"), ("status", "<table")]:
        shown = notebook.run(f"barca.{call}()")
        assert tag in shown and "&lt;b&gt;x" in shown and "<b>" not in shown and "never run" in shown
        names = f"[node['name'] for node in json.loads(json.dumps(barca.{call}()))['nodes']]"
        assert notebook.run(names) == "['base', '<b>x']"


def test_a_notebook_in_a_folder_may_use_the_usual_kinds_of_code(project, notebook):
    project.write("books/config.py", "RATE = 1\nTABLE = {'a': 1}\ndef rate(): return RATE + TABLE['a']")
    notebook.run(
        "%cd books",
        """
        from __future__ import annotations
        import barca, config, enum, functools, os.path, re, xml.dom.minidom
        import numpy as np, polars as pl
        from datetime import date
        from pathlib import Path
        from typing import NamedTuple
        config.RATE = 10
        config.TABLE['a'] = 20
        """,
        """
        class Colour(enum.Enum):
            RED = 1
        class Point(NamedTuple):
            x: int = 2
        class Base:
            pattern = re.compile("a+")
            @property
            def one(self): return 1
            @classmethod
            def make(cls): return cls()
        class Child(Base):
            @staticmethod
            def two(): return 2
        def bare(function):
            def wrapper(): return function() + 1
            return wrapper
        @bare
        def three(): return 2
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        square = lambda x: x * x
        TOKEN, day, array, calls = "hunter2", date(2024, 1, 5), np.arange(3), {"f": fib, "c": Colour.RED}
        """,
        """
        @barca.asset
        def frame() -> pl.DataFrame: return pl.DataFrame({"x": [len(TOKEN)]})
        @barca.asset(inputs={"frame": frame})
        async def mixed(frame: pl.DataFrame):
            return [
                config.rate(), Point().x, Child.make().one, Child.two(), Child.pattern.pattern, three(),
                calls["f"](6), calls["c"] is Colour.RED, square(3), day.day, int(np.sum(array)),
                xml.dom.minidom.__name__[-3:], Path("a/b").name, frame["x"].sum(),
            ]
        """,
    )
    assert notebook.get("mixed") == "[30, 2, 1, 2, 'a+', 3, 8, True, 9, 5, 3, 'dom', 'b', 7]"
    assert notebook.run("set(n['cache']['state'] for n in barca.status()['nodes'])") == "{'cached'}"
    assert notebook.run("int(barca.sql('select x from frame').x[0])") == "7"
    stored = (path for path in project.root.rglob("*") if path.is_file())
    assert not any(b"hunter2" in path.read_bytes() for path in stored)


def test_a_step_that_moves_from_a_cell_to_a_file_keeps_its_result(project, notebook):
    step = "from barca import asset\n@asset\ndef one(): return 1"
    notebook.run("import barca", step)
    assert notebook.get("one") == "1"
    project.write("pipeline.py", step)
    assert project.executed("one") == 0
    assert notebook.run("%run pipeline.py", "barca.get(one, quiet=True)") == "1"
