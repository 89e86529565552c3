"""An error names its real cause, once."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("raised", "said"),
    [
        ("ValueError(TEXT)", "ValueError: no rows\n"),
        ("Own(TEXT + '\\nValueError: x')", "Own: no rows\nValueError: x\n"),
        ("noted(OSError(TEXT))", "OSError: no rows\nin shop 3\n"),
    ],
)
def test_a_failed_steps_message_is_printed_once_after_its_traceback(project, raised, said):
    project.pipeline(f"""
        TEXT = "no rows"
        class Own(Exception): pass
        def noted(error): return error.add_note("in shop 3") or error
        @asset
        def bad(): raise {raised}
    """)
    frames, _, rest = project.cli("get", "--pretty").stderr.partition(
        "error: step 'pipeline.py:bad' failed: "
    )
    assert "in bad\n" in frames and rest.startswith(said)
    assert (frames + rest).count("no rows") == 1


def test_get_from_python_in_a_project_of_only_tasks_returns_nothing(project):
    project.pipeline("@task\ndef send(): trace('sent')")
    command = [sys.executable, "-c", "import barca; print(barca.get())"]
    done = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True)
    assert (done.stdout, project.lines("sent")) == ("None\n", []), done.stderr
    assert "barca run send" in done.stderr
