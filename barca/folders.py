"""The folders that Barca gives a step: one for the files of its result, and one to resume from."""

from __future__ import annotations

from pathlib import Path

from barca import current_worker


def output_dir() -> Path:
    """Return a folder that is empty when the step starts. The paths in it that the step returns are stored.

    Outside a run, as in a unit test, each call gives a new temporary folder.
    """
    folders = current_worker.step_folders()
    return Path(folders.output() if folders else temporary_folder())


def scratch_dir() -> Path:
    """Return a folder that outlasts a failure or a kill of this step, so that its next attempt can resume.

    It starts empty if the code, an input or anything that the step has read has changed meanwhile.
    Outside a run, each call gives a new temporary folder.
    """
    folders = current_worker.step_folders()
    return Path(folders.scratch() if folders else temporary_folder())


def temporary_folder() -> str:
    """Make a folder that is removed when this process exits."""
    import atexit
    import shutil
    import tempfile

    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="barca-"), ignore_errors=True)
    return folder
