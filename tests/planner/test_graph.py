"""Finding a project's files, and wiring nodes across them."""

import pytest
from support.sources import graph_of, read, write

from barca.errors import UsageError

NODE = "from barca import asset\n@asset()\ndef raw(): ...\n"


def reader(imports, upstream):
    return f"from barca import *\n{imports}\n@asset(inputs={{'x': {upstream}}})\ndef v(x): ...\n"


def found(root, toml, *files):
    names = ["a.py", "jobs/b.py", "jobs/deep/c.py", "tests/d.py", "test_e.py", ".hidden/f.py"]
    names += ["env/g.py", "conda/h.py"]
    extras = f"--- env/pyvenv.cfg\n--- conda/conda-meta/history\n--- barca.toml\n[discovery]\n{toml}"
    graph = graph_of(root, "".join(f"--- {name}\n{NODE}" for name in names) + extras, *files)
    return "".join(node.file[-4] for node in graph.nodes.values())


@pytest.mark.parametrize(
    ("toml", "files", "expected"),
    [
        ("", [], "abc"),
        ("", ["jobs/"], "bc"),
        ("", ["tests/d.py"], "d"),
        ("exclude = ['jobs/deep/**']", [], "ab"),
        ("exclude = ['jobs/']", [], "a"),
        ("include = ['jobs/*.py', 'tests/**']", [], "bd"),
        ("include = ['jobs']", [], "bc"),
        ("include = ['**/c.py']", [], "c"),
    ],
)
def test_which_files_are_read(tmp_path, toml, files, expected):
    assert found(tmp_path, toml, *files) == expected


def test_links_that_loop_or_dangle_are_skipped(tmp_path):
    write(tmp_path, "--- a.py\n" + NODE)
    for name, target in {"self": "self", "up": ".", "gone.py": "nowhere", "loop.py": "loop.py"}.items():
        (tmp_path / name).symlink_to(target)
    assert read(tmp_path).own == ["a.py:raw"]


def test_another_librarys_tasks_are_not_ours(tmp_path):
    other = "--- jobs.py\nfrom celery import task\nimport broken\n@task(bind=True)\ndef t(): ...\n"
    assert graph_of(tmp_path, f"--- a.py\n{NODE}{other}--- broken.py\nprint 1").own == ["a.py:raw"]


def test_the_decorator_may_come_through_a_module_of_the_project(tmp_path):
    text = "--- p/__init__.py\n--- p/kit.py\nfrom barca import asset\n--- p/a.py\n" + NODE.replace(
        "barca", ".kit"
    )
    assert graph_of(tmp_path, text).own == ["p/a.py:raw"]


@pytest.mark.parametrize(
    ("imports", "upstream"),
    [
        ("from pkg.sources import raw", "raw"),
        ("from .sources import raw as other", "other"),
        ("from .sources import *", "raw"),
        ("from . import sources", "sources.raw"),
        ("import pkg.sources", "pkg.sources.raw"),
        ("import pkg.sources as s", "s.raw"),
        ("from pkg import raw", "raw"),
        ("", "asset_ref('pkg/sources.py:raw')"),
        ("", "asset_ref('sources.py:raw')"),
    ],
)
def test_a_named_file_brings_its_inputs_along(tmp_path, imports, upstream):
    text = f"--- pkg/__init__.py\nfrom .sources import raw\n--- pkg/sources.py\n{NODE}--- pkg/report.py\n"
    graph = graph_of(tmp_path, text + reader(imports, upstream), "pkg/report.py")
    assert (graph.own, graph.inputs("pkg/report.py:v")) == (["pkg/report.py:v"], ["pkg/sources.py:raw"])


def test_a_src_layout_is_imported_under_one_name(tmp_path):
    text = f"--- src/shop/__init__.py\n--- src/shop/a.py\n{NODE}--- src/shop/b.py\n"
    graph = graph_of(tmp_path, text + reader("from shop.a import raw", "raw"), PYTHONPATH="src")
    assert {node.id: node.module for node in graph.nodes.values()} == {
        "src/shop/a.py:raw": "shop.a",
        "src/shop/b.py:v": "shop.b",
    }


def test_a_pipeline_named_like_a_standard_module_does_not_replace_it(tmp_path):
    assert graph_of(tmp_path, "--- calendar.py\n" + NODE).find("raw").module != "calendar"


def test_one_import_name_cannot_mean_two_files(tmp_path):
    text = "".join(
        f"--- {side}/helpers.py\n--- {side}/a.py\nimport helpers\n{NODE}" for side in ("east", "west")
    )
    with pytest.raises(UsageError, match="east/helpers.py in one file and west/helpers.py in another"):
        graph_of(tmp_path, text)


def test_a_target_is_an_id_a_name_or_a_function(tmp_path):
    graph = graph_of(tmp_path, f"--- a.py\n{NODE}--- b.py\n" + NODE.replace("()\n", "(name='orders')\n"))
    assert [graph.find(name).id for name in ("./a.py:raw", "orders", "b.py:raw")] == [
        "a.py:raw",
        "orders",
        "orders",
    ]
    with pytest.raises(UsageError, match="could be a.py:raw, orders"):
        graph.find("raw")
    with pytest.raises(UsageError, match="Did you mean `orders`"):
        graph.find("ordres")


def test_a_file_with_a_broken_import_line_is_not_skipped(tmp_path):
    with pytest.raises(UsageError, match="b.py:1: SyntaxError: invalid non-printable character"):
        graph_of(tmp_path, f"--- a.py\n{NODE}--- b.py\n" + NODE.replace(" ", "\N{NO-BREAK SPACE}"))


@pytest.mark.parametrize(
    ("imports", "upstream", "file"),
    [
        ("", "asset_ref('raw')", "lib.py"),
        ("from lib import raw", "raw", "lib.py"),
        ("from build.lib import raw", "raw", "build/lib.py"),
        ("", "asset_ref('build/lib.py:raw')", "build/lib.py"),
    ],
)
def test_links_are_kept_only_while_the_files_that_they_lead_to_are_the_same(
    tmp_path, imports, upstream, file
):
    write(tmp_path, f"--- v.py\n{reader(imports, upstream)}--- {file}\n{NODE}")
    for kind in ("asset", "asset", "sensor", "sensor"):
        (tmp_path / file).write_text(NODE.replace("asset", kind))
        graph = read(tmp_path)
        assert (graph.find("raw").kind, graph.inputs("v.py:v")) == (kind, [f"{file}:raw"])


def test_a_reference_finds_a_file_that_has_appeared_outside_discovery(tmp_path):
    nearby = f"--- jobs/lib.py\n{NODE}--- jobs/v.py\n" + reader("", "asset_ref('lib.py:raw')")
    write(tmp_path, nearby + "--- barca.toml\n[discovery]\nexclude = ['lib.py']")
    assert read(tmp_path).inputs("jobs/v.py:v") == ["jobs/lib.py:raw"]
    (tmp_path / "lib.py").write_text(NODE)
    assert read(tmp_path).inputs("jobs/v.py:v") == ["lib.py:raw"]
