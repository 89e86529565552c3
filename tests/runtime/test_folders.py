"""Files as results, with `output_dir()`, and resuming from `scratch_dir()`."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import barca
from barca.store.values import ValueFault, folders

MODEL = """
import barca

@asset
@sink("published/model/")
def model():
    trace("trained")
    out = barca.output_dir()
    assert not list(out.iterdir()) and out == barca.output_dir()
    (out / "layers/empty").mkdir(parents=True)
    (out / "layers/weights.txt").write_text("5")
    (out / "run.sh").write_text("#!/bin/sh\\necho ran")
    (out / "run.sh").chmod(0o700)
    return out

@asset(inputs={"folder": model})
def vandal(folder):
    (folder / "layers/weights.txt").write_text("0")
    (folder / "run.sh").unlink()

@asset(inputs={"folder": model, "_after": vandal})
def score(folder, _after):
    assert (folder / "layers/empty").is_dir() and os.access(folder / "run.sh", os.X_OK)
    return int((folder / "layers/weights.txt").read_text()) + 0

@asset(inputs={"folder": model})
@sink("published/weights.txt")
def weights(folder): return folder / "layers/weights.txt"

@asset(partitions={"n": partitions([1, 2])}, batch="all", cutoff=True)
def plots(n):
    for each in n:
        (barca.output_dir() / f"{each}.svg").write_text(f"<{each}>")
    return {each: {"n": each, "plots": [str(barca.output_dir() / f"{each}.svg")]} for each in n}

@asset(inputs={"parts": collect(plots)})
def gallery(parts):
    paths = [path for each in parts for path in each["plots"]]
    return [(os.listdir(os.path.dirname(path)), open(path).read()) for path in paths]
"""


@pytest.mark.parametrize("kind", ["project", "cluster_project"])
def test_a_folder_is_a_result_like_any_other(request, kind):
    project = request.getfixturevalue(kind)
    published = project.root / "published"
    project.pipeline(MODEL)
    assert project.executed() == 7
    assert (project.value("score"), project.executed()) == (5, 0)
    assert project.value("gallery") == [[["1.svg"], "<1>"], [["2.svg"], "<2>"]]
    assert (Path(project.value("model")) / "layers/weights.txt").read_text() == "5"
    assert project.status()["model"]["shape"]["names"] == ["layers/weights.txt", "run.sh"]
    assert not list(project.root.glob(".barca/staging/*/*"))

    project.edit('write_text("5")', 'write_text("9")')
    project.edit('"run.sh").write_text', '"extra").touch(); (out / "run.sh").write_text')
    assert project.value("score") == 9 and (published / "model/extra").exists()
    project.edit('write_text("9")', 'write_text("5")')
    project.edit('"extra").touch(); (out / "run.sh").write_text', '"run.sh").write_text')
    project.edit("+ 0", "+ 1")
    assert (project.value("score"), len(project.lines("trained"))) == (6, 2)
    assert not (published / "model/extra").exists()
    (published / "model/layers/weights.txt").unlink()
    assert project.executed() == 0
    assert (published / "model/layers/weights.txt").read_text() == "5"
    assert (published / "weights.txt").read_text() == "5"

    with open(project.root / project.cli("get", "model", "-o", "path").stdout.strip(), "r+b") as artifact:
        artifact.write(b"damage")
    project.edit("+ 1", "+ 2")
    assert (project.value("score"), len(project.lines("trained"))) == (7, 3)


def test_files_come_back_from_the_store_and_reach_python(project, s3):
    project.env |= s3
    project.pipeline(MODEL)
    project.executed("score")
    shutil.rmtree(project.root / ".barca")
    project.json("state", "restore")
    script = "import barca; p = barca.get('model') / 'layers/weights.txt'; print(p.read_text(), p)"
    said = subprocess.check_output(
        [sys.executable, "-c", script], cwd=project.root, env=project.env, text=True
    )
    text, path = said.split()
    assert (text, len(project.lines("trained")), os.path.exists(path)) == ("5", 1, False)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("return out / 'missing.pt'", "`missing.pt` in the step's folder, which does not exist"),
        ("return f'saved to {out}/x'", "inside a table or a longer text"),
        ("import polars as pl; return pl.DataFrame({'path': [str(out)]})", "inside a table"),
        ("import numpy as np; return {'paths': np.array([str(out)])}", "inside a table"),
        ("(out / 'loop').symlink_to(out); return out", "a link to its own parent"),
        ("return out", "End the sink's path with `/`"),
    ],
)
def test_a_result_that_would_lose_its_files_is_refused(project, body, said):
    project.pipeline(
        f"import barca\n@asset\n@sink('v.bin')\ndef v():\n    out = barca.output_dir()\n    {body}"
    )
    assert said in project.error("get", "v")["error"]


def test_the_tar_is_the_same_for_the_same_files_and_other_tools_read_it(tmp_path):
    digests = set()
    for name in ("one", "two"):
        (root := tmp_path / name / ".barca/out").mkdir(parents=True)
        for file, size in {"é" * 90: 1, "empty": 0, "large": 9_000_001, os.fsdecode(b"\xff"): 512}.items():
            (root / file).write_bytes(b"x" * size)
        (root / "link").symlink_to("large")
        value = {"all": root, root / "empty": (f"{root}/",)}
        digests.add(folders.PackedFiles(value, {str(root)}).write(str(tmp_path / "a.tar")))
    assert digests == {subprocess.check_output(["sha256sum", tmp_path / "a.tar"], text=True).split()[0]}
    subprocess.run(["tar", "xf", "a.tar"], cwd=tmp_path, check=True)
    folders.unpack(str(tmp_path / "a.tar"), str(tmp_path / "copy"))
    copy = tmp_path / "copy/files"
    for folder in (tmp_path / "files", copy):
        assert {p.name: p.read_bytes() for p in folder.iterdir()} == {
            p.name: p.read_bytes() for p in root.iterdir()
        }
    assert folders.value_of(str(tmp_path / "a.tar"), str(copy.parent)) == {
        "all": copy,
        copy / "empty": (f"{copy}/",),
    }

    with tarfile.open(tmp_path / "a.tar", "a") as tar:
        tar.addfile(tarfile.TarInfo("files/../../escaped"))
    with pytest.raises(ValueFault, match="would not write"):
        folders.unpack(str(tmp_path / "a.tar"), str(tmp_path / "other"))


def test_writing_removes_no_file_that_a_link_leads_to(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "precious").write_text("x")
    (root := tmp_path / ".barca/out").mkdir(parents=True)
    (root / "link").symlink_to(data)
    for value in (root, root / "link/precious"):
        folders.PackedFiles(value, {str(root)}, str(root)).write(str(tmp_path / "a.tar"))
        assert (data / "precious").exists()


def test_outside_a_run_the_folders_are_temporary():
    assert not [*barca.output_dir().iterdir(), *barca.scratch_dir().iterdir()]


TRAINING = """
import barca, subprocess, numpy as np

@asset
def data(): return np.full(1_000_000, int(Path("size.txt").read_text()))

@asset(inputs={"data": data})
def trained(data):
    checkpoint = barca.scratch_dir() / "checkpoint"
    if not checkpoint.exists():
        checkpoint.write_text(f"{data[0]} {READ}")
    if Path(OUT, "kill").exists():
        os.kill(os.getpid(), 9)
    trace("epochs", checkpoint.stat().st_mtime_ns)
    return checkpoint.read_text()
"""


@pytest.mark.parametrize(
    "read", ["Path('rate.txt').read_text()", "subprocess.getoutput('cat rate.txt')"], ids=["python", "child"]
)
def test_a_killed_step_resumes_only_while_all_that_it_read_is_unchanged(project, read):
    def killed():
        (project.outside / "kill").touch()
        assert project.cli("get", "trained", "--refresh", "trained").returncode == 1
        (project.outside / "kill").unlink()
        (checkpoint,) = project.root.glob(".barca/scratch/*/*/checkpoint")
        return str(checkpoint.stat().st_mtime_ns)

    project.pipeline(TRAINING.replace("READ", read))
    project.write("size.txt", "1")
    project.write("rate.txt", "a")
    written = killed()
    project.json("gc")
    assert (project.value("trained"), project.lines("epochs")) == ("1 a", [written])
    assert not list(project.root.glob(".barca/scratch/*"))
    project.write("rate.txt", "b")
    assert project.value("trained") == "1 b", "the resumed attempt depends on what the first one read"

    for name, text, expected in [("rate.txt", "c", "1 c"), ("size.txt", "2", "2 c")]:
        killed()
        project.write(name, text)
        assert project.value("trained", "--refresh", "trained") == expected


def test_retries_resume_on_a_cluster(cluster_project):
    cluster_project.pipeline("""
        import barca
        @asset(retries=3, resources={"licence": 1})
        def v():
            with open(log := barca.scratch_dir() / "log", "a") as file:
                file.write("a")
            assert len(log.read_text()) == 3
            return log
    """)
    assert Path(cluster_project.value("v")).read_text() == "aaa"


def test_large_arrays_are_printed_as_their_type_and_shape(project):
    project.pipeline("""
        import numpy as np
        @asset
        def v(): return {"small": np.arange(3), "image": b"x" * 20_000, "layers": [np.ones((90, 100))] * 2}
    """)
    value = json.loads(project.cli("get", "v", "-o", "value").stdout)
    assert (value["small"], value["image"]) == ([0, 1, 2], {"type": "bytes", "bytes": 20_000})
    assert value["layers"] == [
        [[1] * 100] * 90,
        {"type": "numpy.ndarray", "shape": [90, 100], "dtype": "float64"},
    ]


def test_each_printed_result_has_its_own_files(project):
    project.pipeline("""
import barca
@asset(partitions={"k": partitions(["a", "b"])})
def v(k):
    (out := barca.output_dir() / "w").write_text(k + "1")
    return out
""")
    first = json.loads(project.cli("get", "v", "-o", "value").stdout)
    project.edit('"1"', '"2"')
    second = json.loads(project.cli("get", "v", "-o", "value").stdout)
    texts = [Path(each).read_text() for each in (*first.values(), *second.values())]
    assert texts == ["a1", "b1", "a2", "b2"]


@pytest.mark.parametrize("read", ["Path('u.txt').read_text()", "subprocess.getoutput('cat u.txt')"])
def test_a_file_that_an_attempt_read_and_then_wrote_must_be_as_it_was_left(project, read):
    project.pipeline(f"""
        import barca, subprocess
        @asset
        def v():
            if not (checkpoint := barca.scratch_dir() / "checkpoint").exists():
                checkpoint.write_text({read})
                with open("u.txt", "a") as file:
                    file.write("!")
            assert Path(OUT, "go").exists()
            return checkpoint.read_text()
    """)
    for edit, expected in [(None, "a"), ("b", "b")]:
        project.write("u.txt", "a")
        (project.outside / "go").unlink(missing_ok=True)
        assert project.cli("get", "v", "--refresh", "v").returncode == 1
        (project.outside / "go").touch()
        edit and project.write("u.txt", edit)
        assert project.value("v", "--refresh", "v") == expected


def test_metrics_beside_files_and_arrays_are_queried_and_the_files_keep_their_names(project):
    project.pipeline("""
        import barca, numpy as np, pandas as pd
        @asset
        @sink("out/")
        def v():
            (path := barca.output_dir() / "train/a").parent.mkdir()
            path.touch()
            return {"auc": np.float32(0.5), "model": path, "others": [np.eye(2), pd.Series([1]), np.mean]}
    """)
    project.executed()
    assert project.json("sql", "select auc, model, others from history.v")["rows"] == [
        {"auc": 0.5, "model": "train/a", "others": ["<numpy>", "<pandas>", "<numpy>"]}
    ]
    assert (project.root / "out/train/a").exists()
