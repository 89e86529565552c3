"""The Python API in a real Jupyter kernel."""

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
            shown.append(
                content.get("text") or content.get("data", {}).get("text/plain") or content.get("evalue", "")
            )
            on_output("".join(shown))

        reply = self.client.execute_interactive(code, timeout=90, output_hook=hear, stop_on_error=False)
        return "".join(shown), reply["content"].get("ename")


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

    shown, error = notebook.cell("@barca.asset()\ndef here(): return 1\nbarca.get(here)")
    assert error == "UsageError" and "%%writefile" in shown

    interrupted = []

    def interrupt_once_the_bar_shows(text):
        if "0/1 steps" in text and not interrupted:
            until((project.outside / "waiting").exists)
            interrupted.append(notebook.manager.interrupt_kernel())

    assert notebook.cell("barca.get(pipeline.stuck)", interrupt_once_the_bar_shows)[1] == "KeyboardInterrupt"
    assert notebook.cell("barca.history(1)[0]['status']") == ("'cancelled'", None)
