"""The web UI's node pages in a browser, and that `barca status` gives the same account of each node."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect
from support.browser import card, choose, press, visit
from support.harness import TOKEN, Project, until


@pytest.fixture(scope="module")
def served(tmp_path_factory, engines):
    project = Project(tmp_path_factory.mktemp("ui"), engines)
    yield project, project.serve()
    project.close()


@pytest.fixture
def project(served):
    """The shared server's project. Each test writes its own pipeline, whose nodes have names of their own."""
    project, server = served
    yield project
    until(lambda: not server.json("GET", "/state")["live"])
    for path in project.root.glob("*.py"):
        path.unlink()


@pytest.fixture
def page(blank, proxy, served):
    proxy.upstream = served[1].port
    blank.goto(f"{proxy.url}#token={TOKEN}")
    return blank


def open_node(page, name):
    card(page, name).wait_for(state="attached")
    panel = choose(page, name)
    expect(panel.locator("h2")).to_have_text(name)
    return panel


def answer(page, label):
    page.get_by_role("dialog").get_by_role("button", name=label, exact=True).click()


def state_of(project, name):
    node = project.status()[name]
    return node["state"], node["detail"]


def test_a_range_of_keys_is_previewed_and_run_alone(page, project):
    project.pipeline("""
        @asset(partitions={"day": partitions(daily("2024-01-01", "2026-09-26"))})
        def visits(day): trace("visits", day)
    """)
    panel, dialog = open_node(page, "visits"), page.get_by_role("dialog")
    visit(page, "Partitions")
    page.get_by_label("Search keys").fill("2025-02")
    press(page, "Update")
    expect(dialog).to_contain_text("1,000 steps will run.")
    answer(page, "Go back")
    page.get_by_label("Search keys").fill("")
    for start, end, size in [
        ("2025-02", "2025-02-10", 10),
        ("2025-03", "2025-02", 59),
        ("2026-09", "2027-01", 26),
        ("2023", "2024-01", 31),
        ("2025-01-30", "2025-02", 30),
    ]:
        page.get_by_label("day from").fill(start)
        page.get_by_label("day to").fill(end)
        expect(page.get_by_role("option")).to_have_count(size)
    page.reload()
    expect(page.get_by_role("option")).to_have_count(30)
    press(page, "Run these keys")
    expect(dialog).to_contain_text("Run 30 keys of visits?")
    expect(dialog).to_contain_text(re.compile("30 steps will run.*day=2025-01-30; .*, and 27 more"))
    answer(page, "Run")
    expect(panel.locator(".chip")).to_have_text(["970 Never run", "30 Up to date"])
    days = sorted(project.lines("visits"))
    assert (len(days), days[0], days[-1]) == (30, "2025-01-30", "2025-02-28")
    visit(page, "Runs")
    visit(page, "get visits")
    page.get_by_text("18 more").click()
    expect(page.get_by_text("day=2025-02-28")).to_be_visible()


def test_more_missing_keys_than_a_request_could_list_are_sent_as_ranges(page, project):
    project.pipeline("""
        @asset(partitions={"id": partitions(range(10**12, 10**12 + 80_000))})
        def users(id): return id
    """)
    project.executed("users", "--partition", f"id={10**12 + 1},{10**12 + 500}")
    panel = open_node(page, "users")
    visit(page, "Partitions")
    panel.get_by_role("button", name="Never run").click()
    press(page, "Run these keys")
    expect(page.get_by_role("dialog").locator("strong")).to_have_text("79,998 steps will run.")


def test_failed_missing_and_marked_keys_are_run_alone_and_a_key_has_an_address(page, project, served):
    project.pipeline("""
        @asset(partitions={"shop": partitions(["a,b", "c"]), "week": partitions(range(4))})
        def orders(shop, week):
            trace("orders", f"{shop} {week}")
            assert (shop, week) not in [("a,b", 0), ("c", 1)] or (OUT / "mended").exists(), "no rate"
            return week

        @asset()
        def broken(): raise ValueError("no")
    """)

    def ran_by(label):
        (project.outside / "orders").unlink()
        press(page, label)
        answer(page, label.split()[0])
        run = page.get_by_role("link", name="View the run")
        served[1].outcome(run.get_attribute("href").rpartition("=")[2])
        press(page, "Dismiss")
        return sorted(project.lines("orders"))

    project.cli("get", "orders", "--partition", "week=0..2")
    for _ in range(21):
        project.cli("get", "broken")
    assert project.status()["orders"]["failures"]["keys"] == ["shop=a,b,week=0", "shop=c,week=1"]
    panel = open_node(page, "orders")
    expect(card(page, "orders")).to_contain_text("Failed · 2 keys")
    visit(page, "Show the keys")
    expect(panel.locator(".chip")).to_have_text(["2 Failed", "2 Never run", "4 Up to date"])
    page.get_by_role("option", name="shop=c,week=1").click()
    page.wait_for_url(re.compile("key=shop%3Dc"))
    page.reload()
    expect(panel.locator(".chosen-key h3").first).to_have_text("shop=c,week=1")
    expect(panel.locator(".message")).to_have_text("AssertionError: no rate")

    assert ran_by("Run these keys") == ["a,b 0", "c 1"]
    (project.outside / "mended").touch()
    panel.get_by_role("button", name="Never run").click()
    assert ran_by("Run these keys") == ["a,b 0", "a,b 3", "c 1", "c 3"]
    for state in ("Failed", "Never run"):
        panel.get_by_role("button", name=state).click()
    cells = page.get_by_role("option")
    expect(cells).to_have_count(8)
    cells.nth(2).click()
    cells.nth(4).click(modifiers=["Shift"])
    cells.nth(7).click(modifiers=["Control"])
    assert ran_by("Refresh these keys") == ["a,b 2", "a,b 3", "c 0", "c 3"]
    open_node(page, "broken")
    assert "key=" not in page.url


def test_a_key_that_is_not_ready_does_not_look_like_its_last_poll(page, project):
    project.pipeline("""
        @sensor(partitions={"region": partitions(["eu", "us"])})
        def landed(region): return NotReady if (OUT / region).exists() else 1
    """)
    project.executed("landed")
    (project.outside / "us").touch()
    project.executed("landed")
    panel = open_node(page, "landed")
    visit(page, "Partitions")
    expect(panel.locator(".chip")).to_have_text(["1 Not ready", "1 Ran"])


def test_a_failed_refresh_and_a_failed_sensor_are_failures(page, project):
    project.pipeline("""
        @asset()
        def rates(): return (OUT / "rates").read_text()

        @asset(inputs={"rates": rates})
        def prices(rates): return rates

        @sensor()
        def feed(): return (OUT / "rates").read_text()
    """)
    (project.outside / "rates").write_text("old")
    project.executed("rates,feed")
    (project.outside / "rates").unlink()
    panel = open_node(page, "rates")
    press(page, "Refresh")
    answer(page, "Refresh")
    expect(panel).to_contain_text(
        re.compile("Failed.*FileNotFoundError.*The older result is still served", re.S)
    )
    expect(card(page, "prices")).to_contain_text("Never run")
    expect(panel.locator(".notice time")).to_have_text(re.compile(r"\d+:\d\d:\d\d.* [A-Z]{3}"))
    press(page, "Update")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("No step is due.*use Refresh"))
    answer(page, "Go back")
    visit(page, "Data")
    expect(panel).to_contain_text(re.compile('FileNotFoundError.*from before the failure.*"old"', re.S))
    assert re.search(r"rates +asset +failed +FileNotFoundError", project.cli("status", "--pretty").stdout)
    assert project.states("--state", "failed") == {"rates": "cached"}

    open_node(page, "feed")
    visit(page, "Overview")
    press(page, "Poll")
    expect(card(page, "feed")).to_contain_text("Failed")
    expect(panel.locator(".code")).to_contain_text("in feed")
    expect(panel).not_to_contain_text("Manual")
    assert "in feed" in project.status()["feed"]["failures"]["first"]["traceback"]
    (project.outside / "rates").write_text("new")
    project.executed("rates,feed", "--refresh", "rates")
    expect(card(page, "feed")).to_contain_text("Always runs")
    expect(card(page, "rates")).to_contain_text("Up to date")


def test_a_long_run_does_not_hide_what_happens_to_a_node_that_it_has_finished(page, project):
    project.pipeline("""
        @asset()
        def early(): return (OUT / "early").read_text()

        @asset(inputs={"early": early})
        def long(early): gate()
    """)
    (project.outside / "early").touch()
    shell = project.start("get", "long")
    expect(card(page, "long")).to_contain_text("Running")
    expect(card(page, "early")).to_contain_text("Up to date")
    (project.outside / "early").unlink()
    project.error("get", "early", "--refresh", "early")
    expect(card(page, "early")).to_contain_text("Failed")
    project.edit(".read_text()\n\n@asset", ".read_bytes()\n\n@asset")
    expect(card(page, "early")).to_contain_text("Stale")
    expect(card(page, "long")).to_contain_text("Running")
    (project.outside / "go").touch()
    shell.wait()


def test_a_sink_that_cannot_be_written_fails_its_keys_until_they_are_written(page, project):
    project.pipeline("""
        @asset(partitions={"k": partitions(["a", "b", "c"])})
        @sink("copies/v.json")
        def copied(k): return k

        @asset(inputs={"copied": collect(copied)})
        def after(copied): return 1
    """)
    obstacles = [project.root / f"copies/v_k_{key}.json" for key in "ab"]
    for folder in obstacles:
        (folder / "inside").mkdir(parents=True)
    for _ in range(2):  # the second runs no step
        project.error("get", "after")
        run_id = project.json("history")["runs"][0]["run_id"]
        assert project.status()["copied"]["failures"]["first"]["run_id"] == run_id
    expect(card(page, "copied")).to_contain_text("Failed · 2 keys")
    expect(card(page, "after")).to_contain_text("Blocked")
    panel = open_node(page, "copied")
    visit(page, "Show the keys")
    expect(panel.locator(".chosen-key")).to_contain_text(re.compile('SinkError: sink copies/v.json.*"[ab]"'))
    expect(panel).not_to_contain_text("older result")

    project.edit("return k", "return 2 * k")
    assert state_of(project, "copied")[0] == "stale"
    project.error("get", "copied")
    visit(page, "Runs")
    visit(page, "get copied")
    expect(page.locator(".lane.bad > a")).to_contain_text("copied")
    for folder in obstacles:
        shutil.rmtree(folder)
    project.executed("copied", "--partition", "k=a")
    assert project.status()["copied"]["failures"]["keys"] == ["k=b"]
    assert project.executed("copied") == 0
    assert state_of(project, "copied")[0] == "cached"


def test_a_failure_under_an_override_does_not_claim_that_the_code_has_changed(project):
    project.pipeline("@asset(inputs={'n': param('n', 1)})\ndef inverse(n): return 1 / n")
    project.error("get", "inverse", "--set", "n=0")
    assert state_of(project, "inverse")[1].endswith("it failed with other code or parameters than it has now")


def test_on_a_phone_a_long_name_leaves_its_state_in_the_list(page, project):
    project.pipeline(f"@asset()\ndef {'regional_revenue_' * 6}(): return 1")
    page.set_viewport_size({"width": 375, "height": 700})
    press(page, "List")
    expect(page.locator(".listing tr", has_text="regional").locator(".badge")).to_be_in_viewport(ratio=1)


def test_a_check_fails_on_its_own_keys_only(page, project):
    project.pipeline("""
        @asset(partitions={"n": partitions(range(100))})
        def rows(n): return n

        @check(rows)
        def not_seven(rows): assert rows != 7, "seven"

        @check(rows, blocking=False)
        def small(rows): return rows < 75

        @asset(inputs={"rows": collect(rows)})
        def summed(rows): return 1
    """)
    project.cli("get", "summed")
    expect(card(page, "rows")).to_contain_text("Check failed · 1 key")
    expect(card(page, "summed")).to_contain_text("Blocked")
    panel = open_node(page, "rows")
    expect(panel.locator(".check .code")).to_contain_text("in not_seven")
    expect(panel.locator(".check").last).to_contain_text("n=94, and 5 more")
    visit(page, "Partitions")
    expect(panel.locator(".chip")).to_have_text(["1 Check failed", "99 Up to date"])
    panel.locator(".cell.bad").click()
    expect(panel.locator(".chosen-key")).to_contain_text("The check not_seven failedAssertionError: seven")
    state, detail = state_of(project, "rows")
    assert (state, detail.split(";")[0]) == (
        "check_failed",
        "1 key, first n=7: not_seven: AssertionError: seven",
    )
    assert state_of(project, "summed")[0] == "blocked"


def test_an_undone_edit_takes_its_error_with_it(page, project):
    project.pipeline("""
        @asset()
        def text(): return Path("factor.txt").read_text()

        @asset(inputs={"text": text})
        def scaled(text): return int(text) * int(Path("size.txt").read_text())
    """)
    project.write("factor.txt", "2")
    project.write("size.txt", "3")
    project.executed("scaled")
    panel = open_node(page, "scaled")
    edits = [("int(text)", "int(typo)", "pipeline.py"), ("2", "x", "factor.txt"), ("3", "x", "size.txt")]
    for old, new, file in edits:
        project.edit(old, new, file)
        project.cli("get", "scaled")
        expect(card(page, "scaled")).to_contain_text("Failed")
        project.edit(new, old, file)
        expect(card(page, "scaled")).to_contain_text("Up to date")
        project.write("size.txt", "4")
        expect(panel.locator("li")).to_have_text("file size.txt")
        assert state_of(project, "scaled") == ("stale", "changed: file size.txt")
        project.write("size.txt", "3")


def test_the_data_tab_says_what_it_leaves_out(page, project):
    project.pipeline("""
        @asset()
        def entries(): return {f"k{n}": n for n in range(50)}

        @asset()
        def wide(): return __import__("polars").DataFrame({f"c{n}": range(30) for n in range(250)})
    """)
    project.executed()
    panel = open_node(page, "entries")
    visit(page, "Data")
    expect(panel.locator(".omissions")).to_have_text("Showing the first 20 of 50 items.")
    open_node(page, "wide")
    expect(panel.locator(".omissions")).to_have_text(
        "Showing the first 20 of 30 rows. Showing the first 200 of 250 columns."
    )


def test_a_search_finds_groups_and_checks_and_shows_the_lineage_of_a_match(page, project):
    project.pipeline("""
        @asset()
        def clicks(): return 1

        @check(clicks)
        def is_positive(clicks): return clicks > 0

        @asset(inputs={"clicks": clicks})
        def report(clicks): return 1

        @asset()
        def apart(): return 1

        section = group("Marketing", members=[clicks, report], output=report)
    """)
    project.pipeline("@asset()\ndef apart(): return 2", "other.py")
    open_node(page, "report")
    expect(page.locator(".card.dim")).to_have_text([re.compile("^apart")] * 2)
    press(page, "List")
    for words, found in [("market", ["clicks", "report"]), ("positive", ["clicks"])]:
        page.get_by_label("Search nodes").fill(words)
        expect(page.locator(".listing a.name")).to_have_text(found)
    page.get_by_label("Search nodes").fill("apart")
    names = ["apart other.py:apart", "apart pipeline.py:apart"]
    expect(page.locator(".listing td:first-child")).to_have_text(names)
    assert "\nother.py:apart " in project.cli("status", "--pretty").stdout


def test_a_second_action_is_sent_while_the_first_is_on_its_way(page, project):
    project.pipeline("""
        @asset()
        def one(): trace("both", "one")

        @asset()
        def two(): trace("both", "two")
    """)
    held = []
    page.route("**/runs", lambda route: route.continue_() if held else held.append(route))
    open_node(page, "one")
    page.get_by_role("button", name="Update", exact=True).dblclick()
    open_node(page, "two")
    press(page, "Update")
    expect(card(page, "two")).to_contain_text("Up to date")
    held[0].continue_()
    expect(card(page, "one")).to_contain_text("Up to date")
    assert project.lines("both") == ["two", "one"]


def test_a_sink_is_taken_over_and_pruned_only_when_the_user_says_so(page, project):
    project.pipeline("""
        @asset()
        def listed(): return ["a"]

        @asset(partitions={"k": partitions_from(listed)})
        @sink("out/v.json")
        def published(k): return k
    """)
    project.executed("--env", "other")
    open_node(page, "published")
    press(page, "Update")
    press(page, "Take over")
    expect(page.get_by_role("dialog")).to_contain_text("belongs to env other")
    answer(page, "Take over and run")
    expect(card(page, "published")).to_contain_text("Up to date")
    project.edit('["a"]', '["b"]')
    project.executed("listed")
    press(page, "Update")
    expect(page.get_by_role("dialog")).to_contain_text("would lose 1 key: v_k_a.json")
    page.get_by_label("Remove them").check()
    answer(page, "Run")
    until(lambda: [path.name for path in (project.root / "out").iterdir()] == ["v_k_b.json"])


def test_results_that_are_only_in_the_remote_store(blank, proxy, tmp_path, engines, s3, request):
    project = Project(tmp_path, engines)
    request.addfinalizer(project.close)
    project.env |= s3
    project.pipeline("""
        @asset()
        def model(): return {"auc": 0.5}

        @asset(partitions={"k": partitions(["a", "b"])}, inputs={"model": model})
        def scored(model, k): return [model, k]
    """)
    project.executed("scored", "--partition", "k=a")
    shutil.rmtree(project.root / ".barca/artifacts")
    proxy.upstream = project.serve().port
    blank.goto(f"{proxy.url}#token={TOKEN}")
    panel = open_node(blank, "model")
    expect(panel.locator(".notice")).to_have_text("UnsyncedStore only: it is fetched when it is read.")
    visit(blank, "Data")
    expect(panel).to_contain_text("Its file is only in the remote store.")
    visit(blank, "Results")
    with blank.expect_download() as saved:
        press(blank, "Download")
    assert json.loads(saved.value.path().read_text()) == {"auc": 0.5}
    expect(card(blank, "model")).to_contain_text("Up to date")
    open_node(blank, "scored")
    visit(blank, "Partitions")
    blank.get_by_role("option", name="k=b: Never run").click()
    press(blank, "Run key")
    expect(panel.locator(".chosen-key .code")).to_contain_text('"auc": 0.5')
