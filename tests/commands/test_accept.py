"""`barca accept`: keeping results across an edit that the user knows to be harmless."""

PIPELINE = """
@sensor()
def versions(): return {k: (OUT / k).read_text() for k in "ab"}

@asset(partitions={"k": partitions_from(versions)})
def part(k):
    trace("ran", k)
    return (OUT / k).read_text() + Path("suffix.txt").read_text().strip()

@asset(inputs={"parts": collect(part)})
def report(parts):
    trace("ran", "report")
    return os.getenv("GLUE", " ").join(parts)
"""


def computed(project):
    """versions -> part[a], part[b] -> report"""
    for key in "ab":
        (project.outside / key).write_text(key)
    project.write("suffix.txt", "!")
    project.pipeline(PIPELINE)
    assert project.value("report") == "a! b!"
    (project.outside / "ran").unlink()


def accepted(project, target, **env):
    report = project.json("accept", target, **env)
    return {each["id"].partition(":")[2]: each["steps"] for each in report["accepted"]}


def test_edits_to_code_files_and_variables_are_adopted_and_later_ones_still_count(project):
    computed(project)
    project.edit(".strip()", ".rstrip()")
    project.write("suffix.txt", "!\n")
    assert accepted(project, "report", GLUE=" ") == {"part": 2, "report": 1}
    assert project.json("history")["runs"][0]["command"] == "accept"
    assert project.status(GLUE=" ")["report"]["last_materialization"]["accepted"] is True
    assert project.value("report", GLUE=" ") == "a! b!"
    assert accepted(project, "report", GLUE=" ") == {}
    assert project.lines("ran") == []
    project.write("suffix.txt", "?")
    assert project.value("report", GLUE="-") == "a?-b?"


def test_a_new_sensor_value_is_not_an_edit(project):
    computed(project)
    project.edit(".strip()", ".rstrip()")
    (project.outside / "b").write_text("B")
    project.executed("versions")
    assert accepted(project, "report") == {"part": 1}
    assert project.value("report") == "a! B!"
    assert project.lines("ran") == ["b", "report"]


def test_after_a_revert_it_is_the_result_last_served_that_is_adopted(project):
    computed(project)
    project.edit(".strip()", ".strip() * 2")
    assert project.value("report") == "a!! b!!"
    project.edit(".strip() * 2", ".strip()")
    assert project.value("report") == "a! b!"
    project.edit(".strip()", ".rstrip()")
    assert accepted(project, "report") == {"part": 2, "report": 1}
    assert project.value("report") == "a! b!"


def test_a_file_that_is_changed_back_finds_the_result_that_was_last_served(project):
    computed(project)
    project.write("suffix.txt", "?")
    assert project.value("report") == "a? b?"
    project.write("suffix.txt", "!")
    assert project.value("report") == "a! b!"
    project.write("suffix.txt", "!\n")
    accepted(project, "report")
    assert project.value("report") == "a! b!"


def test_only_the_target_and_what_is_above_it_is_adopted(project):
    computed(project)
    project.edit(".strip()", ".rstrip()")
    project.edit('" ")', '"+")')
    assert accepted(project, "part") == {"part": 2}
    assert project.value("report") == "a!+b!"
    assert project.lines("ran") == ["report"]


def test_there_is_nothing_to_adopt_without_a_result(project):
    project.pipeline("@asset()\ndef v(): return 1")
    assert project.json("accept", "v")["stale"] == ["pipeline.py:v"]
    project.executed("v")
    next((project.root / ".barca/artifacts/pipeline.py--v").iterdir()).unlink()
    project.edit("return 1", "return 2")
    assert accepted(project, "v") == {}
    assert project.value("v") == 2


def test_results_downstream_are_kept_unless_they_have_changes_of_their_own(project):
    computed(project)
    project.edit(".strip()", ".rstrip()")
    assert accepted(project, "part") == {"part": 2, "report": 1}
    assert project.value("report") == "a! b!"
    project.edit(".rstrip()", ".strip().strip()")
    reasons = project.json("accept", "part", GLUE="-")["reasons"]
    assert reasons == {
        "pipeline.py:report": "it has changes of its own (env GLUE), which `barca accept report` accepts"
    }
    assert project.lines("ran") == []


def test_with_no_target_it_keeps_all_it_can_and_says_why_not_the_rest(project):
    computed(project)
    project.edit(".strip()", ".rstrip()")
    project.edit("@sensor()", "@asset()\ndef new(): return 1\n@sensor()")
    (project.outside / "b").write_text("B")
    project.executed("versions")
    assert project.cli("accept", "--pretty").stdout.splitlines() == [
        "accepted pipeline.py:part (1 result)",
        "still to run: pipeline.py:new: it has no result to keep",
        "still to run: pipeline.py:part: the sensor 'versions' has a new value (key k=b)",
        "still to run: pipeline.py:report: its input 'part' has to run first",
    ]


def test_a_pin_is_accepted_only_by_name_or_with_everything(project):
    project.pipeline("""
        @asset()
        def raw(): return 1
        @asset(freshness=Manual, inputs={"n": raw})
        def pin(n): return time.time()
        @asset(inputs={"t": pin})
        def v(t): return t
    """)
    project.executed()
    pinned = project.value("v")
    project.edit("time.time()", "time.time() + 0")
    assert accepted(project, "v") == {}
    assert accepted(project, "pin") == {"pin": 1, "v": 1}
    assert set(project.states().values()) == {"cached"}
    project.edit("return 1", "return 2")
    project.executed("raw")
    assert project.json("accept")["stale_pins"] == {"pipeline.py:pin": "its input 'raw' has a new result"}
    assert (project.executed("v"), project.value("v")) == (0, pinned)


def test_a_missing_result_in_between_does_not_cost_those_made_from_it(project):
    computed(project)
    next((project.root / ".barca/artifacts/pipeline.py--part_k_a").iterdir()).unlink()
    project.edit(".strip()", ".rstrip()")
    assert project.json("accept")["stale"] == []
    assert project.value("report") == "a! b!"
    assert project.lines("ran") == []


def test_an_ignored_package_reruns_nothing_however_it_is_imported(project):
    project.write("barca.toml", "[cache]\nignore_packages = ['Bar']")
    for name in ("bar", "shop"):
        project.write(f"site-packages/{name}.py", "")
        project.write(f"site-packages/{name}-1.0.dist-info/METADATA", "")
    project.env["PYTHONPATH"] = "site-packages"
    project.pipeline("""
        import importlib
        @asset()
        def named():
            import bar
        @asset()
        def computed(): return [importlib.import_module(name).__name__ for name in ("bar", "shop")]
    """)
    project.executed()
    folder = project.root / "site-packages"
    (folder / "bar-1.0.dist-info").rename(folder / "bar-2.0.dist-info")
    assert project.executed() == 0
    (folder / "shop-1.0.dist-info").rename(folder / "shop-2.0.dist-info")
    assert project.status()["computed"]["cache"]["changed"] == ["package shop 1.0 -> 2.0"]
