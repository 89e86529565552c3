"""The pages that a reader types in, from top to bottom, with the results that they state."""

import shutil
import subprocess
import sys

import pytest
from support.harness import until
from support.manual import HOME, PAGES, UPSTREAM, blocks, follow


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if page.is_relative_to(HOME / "docs") and blocks("console", pages=[page])
        if not (HOME / "examples" / page.stem).exists()  # which has a test of its own
    ],
    ids=lambda page: page.stem,
)
def test_a_page_gives_the_output_that_it_shows(project, page):
    follow(page, project)


def test_the_orders_example_by_hand_and_then_on_its_schedule(project):
    made = shutil.ignore_patterns(".barca", "out")
    shutil.copytree(HOME / "examples/orders", project.root, dirs_exist_ok=True, ignore=made)
    follow("examples/orders/README.md", project)

    project.edit('"* * * * *"', '"* * * * * *"')
    project.write("drop/elm.csv", "order_id,day,product,quantity,unit_cents\n401,2026-05-01,anvil,9,4500\n")
    server = project.serve()
    until(lambda: server.log.read_text().count("(get pipeline.py:drop): success") >= 2)
    assert server.stop() == 0
    assert server.log.read_text().count("2 customers, 565.00 in all") == 1
    assert (project.root / "out/ranking.csv").read_text() == "customer,cents\nelm,40500\nacme,16000\n"


@pytest.mark.parametrize("block", [b for b in blocks("python") if b.is_script], ids=lambda block: block.place)
def test_a_script_in_the_manual_runs(project, block):
    assert "://" not in block.text, "a script that names an address cannot be run"
    project.write("pipeline.py", UPSTREAM)
    script = f"import barca\nfrom pipeline import *\n{block.text}"
    if "@barca.asset" in script:  # a notebook's cell
        project.env["IPYTHONDIR"] = str(project.outside)
        cell = f"IPython.InteractiveShell.instance().run_cell({script!r}, store_history=True)"
        script = f"import IPython; {cell}.raise_error()"
    subprocess.run([sys.executable, "-c", script], cwd=project.root, env=project.env, check=True)
