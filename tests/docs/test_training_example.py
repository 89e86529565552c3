import shutil

from support.manual import HOME, follow


def test_the_guide_gives_what_it_shows_and_a_resumed_training_gives_the_same_network(project):
    made = shutil.ignore_patterns(".barca", "out")
    shutil.copytree(HOME / "examples/training", project.root, dirs_exist_ok=True, ignore=made)
    follow(HOME / "docs/guide/training.md", project)
    assert (project.root / "out/confusion.png").read_bytes().startswith(b"\x89PNG")

    fails_once = "        assert epoch != 4 or done\n"
    project.edit("        network.partial_fit", fails_once + "        network.partial_fit")
    assert project.cli("get", "metrics").returncode == 1, "the sweep has no retries"
    assert project.value("metrics") == project.value("metrics", "--at", "baseline")
