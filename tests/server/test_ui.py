"""The web UI in a browser. Every test reaches it through a proxy that adds a path prefix."""

import re
from pathlib import Path

import polars as pl
import pytest
from playwright.sync_api import expect
from support.browser import card, choose, press, visit
from support.harness import TOKEN, Project, until

HOSTILE = "<img src=x onerror=alert(1)>\"'</script>&amp;"
PIPELINE = f"""
HOSTILE = {HOSTILE!r}

@asset()
def raw(): return [{{"id": 2**53 + 1, "note": None}}]

@check(raw, blocking=False)
def has_notes(raw): assert raw[0]["note"], "no note"

@asset(inputs={{"raw": raw}})
def total(raw): return int(Path("rate.txt").read_text())

@task(inputs={{"total": total}}, freshness=Schedule("0 0 29 2 *"))
def publish(total): trace("published")

@asset()
def slow():
    print("first line", flush=True)
    gate()
    print("last line")

@asset(inputs={{"slow": slow}})
def after_slow(slow): return 1

@asset(partitions={{"region": partitions(["eu", "us"]), "day": partitions(range(200))}})
def sales(region, day):
    assert (region, day) != ("us", 150) or (OUT / "mended").exists(), "no rate"
    return f"{{region}} sold {{day}}"

@asset(
    name="<b onmouseover=alert(1)>x</b>",
    description=HOSTILE,
    tags={{HOSTILE: HOSTILE}},
    partitions={{"k": partitions([HOSTILE, "bad"])}},
)
def hostile(k):
    print(HOSTILE)
    assert k != "bad", HOSTILE
    return [{{HOSTILE: HOSTILE}}]

inner = group({HOSTILE!r}, members=[slow, after_slow], output=after_slow)
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, engines):
    project = Project(tmp_path_factory.mktemp("ui"), engines)
    project.pipeline(PIPELINE)
    project.write("rate.txt", "1")
    yield project, project.serve()
    project.close()


@pytest.fixture
def project(served):
    for name in ("go", "waiting"):
        (served[0].outside / name).unlink(missing_ok=True)
    yield served[0]
    (served[0].outside / "go").touch()
    until(lambda: not served[1].json("GET", "/state")["live"])


@pytest.fixture
def proxy(proxy, served):
    proxy.upstream = served[1].port
    return proxy


@pytest.fixture
def page(blank, proxy):
    blank.goto(f"{proxy.url}#token={TOKEN}")
    expect(card(blank, "raw")).to_be_visible()
    return blank


def test_signing_in_and_out(blank, proxy, served):
    blank.goto(proxy.url)
    blank.get_by_label("Token").fill("wrong")
    press(blank, "Sign in")
    expect(blank.get_by_role("alert")).to_contain_text("The bearer token is missing or wrong")
    blank.goto(proxy.url + served[1].link.rpartition("/")[2])
    expect(card(blank, "raw")).to_be_visible()
    assert blank.url == proxy.url and blank.context.cookies() == []
    press(blank, "Use the dark theme")
    blank.reload()
    expect(card(blank, "raw")).to_have_css("color", "rgb(228, 232, 239)")
    press(blank, "Sign out")
    blank.reload()
    blank.get_by_label("Token").fill(TOKEN)
    blank.keyboard.press("Enter")
    expect(card(blank, "raw")).to_be_visible()


def test_a_node_is_updated_goes_stale_and_says_why(page, project):
    panel = choose(page, "total")
    press(page, "Update")
    expect(card(page, "total")).to_contain_text("Up to date")
    project.write("rate.txt", "22")
    expect(card(page, "total")).to_contain_text("Stale")
    expect(panel.locator("li")).to_have_text("file rate.txt")
    visit(page, "raw")
    expect(panel.locator(".check")).to_contain_text(["AssertionError: no note"])
    visit(page, "Data")
    expect(panel.locator("td")).to_have_text(["9007199254740993", "null"])
    press(page, "Refresh")
    page.get_by_role("dialog").get_by_role("button", name="Refresh").click()
    visit(page, "History")
    expect(panel.locator("tbody .badge")).to_have_text(["Succeeded", "Succeeded"])


def test_a_parameter_is_overridden_for_one_run(page, project):
    project.edit('{"raw": raw})\ndef total(raw)', '{"raw": raw, "n": param("tax.n", 1)})\ndef total(raw, n)')
    project.edit("read_text())\n\n@task", "read_text()) * n\n\n@task")
    panel = choose(page, "total")
    panel.get_by_label("tax.n").fill("2.5")
    press(page, "Run with these values")
    visit(page, "View the run")
    expect(page.locator("h2 + .badge")).to_have_text("Succeeded")
    expect(page.get_by_text("tax.n=2.5")).to_be_visible()


def test_a_run_from_a_shell_is_followed_live(page, project):
    project.start("get", "after_slow")
    expect(card(page, "slow")).to_contain_text("Running")
    expect(card(page, "after_slow")).to_contain_text("Waiting")
    visit(page, "get after_slow")
    expect(page.locator(".log .text")).to_have_text(["first line"])
    expect(page.locator(".bar.busy")).to_be_visible()
    expect(page.get_by_text("It can only be stopped where it was started.")).to_be_visible()
    (project.outside / "go").touch()
    expect(page.locator("h2 + .badge")).to_have_text("Succeeded")
    expect(page.locator(".log .text")).to_have_text(["first line", "last line"])
    expect(page.locator(".lane > a")).to_have_text(["slow", "after_slow"])


def test_pausing_the_queue_and_a_schedule_and_cancelling(page, project, served):
    visit(page, "Schedules")
    press(page, "pause publish")
    expect(page.locator("tbody .badge")).to_have_text("Paused")
    press(page, "resume publish")
    expect(page.locator("tbody .badge")).to_have_text("Active")
    visit(page, "Runs")
    press(page, "Pause the queue")
    expect(page.get_by_text("The queue is paused.")).to_be_visible()
    run_id = served[1].submit("get", "slow", refresh=["slow"])
    visit(page, "get slow")
    expect(page.locator("h2 + .badge")).to_have_text("Queued")
    page.go_back()
    press(page, "Resume the queue")
    until((project.outside / "waiting").exists)
    page.go_forward()
    press(page, "Cancel")
    press(page, "Cancel the run")
    expect(page.locator("h2 + .badge")).to_have_text("Cancelled")
    assert served[1].outcome(run_id)["status"] == "cancelled"


def test_a_failed_key_is_found_and_run_again(page, project):
    project.cli("get", "sales")
    expect(card(page, "sales")).to_contain_text("Failed · 1 key")
    panel = choose(page, "sales")
    visit(page, "Partitions")
    expect(panel.locator(".chip")).to_have_text(["1 Failed", "399 Up to date"])
    page.get_by_role("listbox").press("End")
    expect(panel.locator(".chosen-key .code")).to_have_text('"us sold 199"')
    page.get_by_label("Search keys").fill("region=us 15")
    expect(page.get_by_role("option")).to_have_count(12)
    page.get_by_role("option", name="day=150,region=us: Failed").click()
    expect(panel.locator(".message")).to_have_text("AssertionError: no rate")
    (project.outside / "mended").touch()
    press(page, "Run key")
    expect(panel.locator(".chosen-key .code")).to_have_text('"us sold 150"')
    expect(card(page, "sales")).to_contain_text("Up to date · 400 keys")


def test_names_keys_data_errors_and_logs_stay_text(page):
    def shown_as_text(locator):
        expect(locator.first).to_contain_text(HOSTILE)
        assert page.locator("main img, main script, [onmouseover]").count() == 0

    shown_as_text(page.locator(".frame"))
    panel = choose(page, "onmouseover")
    expect(panel.locator("h2")).to_have_text("<b onmouseover=alert(1)>x</b>")
    press(page, "Update")
    for part in (".message", ".description", ".facts"):
        shown_as_text(panel.locator(part))
    visit(page, "Partitions")
    page.get_by_role("option").first.click()
    for part in (".cell", "h3.name", "th", "td", ".schema"):
        shown_as_text(panel.locator(part))
    visit(page, "History")
    panel.locator("tbody a").first.click()
    for part in (".log", ".failure"):
        shown_as_text(page.locator(part))


def test_the_keyboard_alone_finds_and_runs_a_task(page, project):
    keys = page.keyboard
    keys.press("/")
    keys.type("raw")
    keys.press("Enter")
    expect(page.locator(".panel h2")).to_have_text("raw")
    keys.press("Tab")
    keys.press("Escape")
    expect(card(page, "raw")).to_be_focused()
    along = (
        "ArrowRight"
        if card(page, "total").bounding_box()["x"] > card(page, "raw").bounding_box()["x"]
        else "ArrowDown"
    )
    keys.press(along)
    keys.press(along)
    expect(card(page, "publish")).to_be_focused()
    keys.press("Enter")
    for _ in range(10):
        if page.locator(":focus").inner_text() != "Run":
            keys.press("Tab")
    keys.press("Enter")
    expect(page.get_by_role("button", name="Go back")).to_be_focused()
    assert project.lines("published") == []
    keys.press("Tab")
    keys.press("Enter")
    until(lambda: project.lines("published") == ["x"])


def test_a_group_closes_and_the_graph_pans_and_zooms(page):
    page.locator(".frame button").click()
    expect(page.locator(".stack")).to_contain_text("2 nodes")
    expect(card(page, "slow")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(card(page, "slow")).to_be_visible()
    card(page, "raw").hover()
    before = card(page, "raw").bounding_box()
    page.mouse.down()
    page.mouse.move(before["x"] + before["width"] / 2 + 50, before["y"] + before["height"] / 2 + 30, steps=3)
    page.mouse.up()
    after = card(page, "raw").bounding_box()
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((50, 30), abs=2)
    expect(page.locator(".panel")).to_have_count(0)
    press(page, "Zoom in (+)")
    assert card(page, "raw").bounding_box()["width"] == pytest.approx(1.3 * before["width"], abs=1)


def test_the_page_follows_a_renamed_group_and_keys_that_went_while_another_tab_was_open(page, project):
    project.edit("inner = group", "renamed = group")
    expect(page.locator("[data-id='group:pipeline.py:renamed']")).to_be_visible()
    panel = choose(page, "sales")
    visit(page, "Partitions")
    page.get_by_role("listbox").press("End")
    expect(panel.locator(".chosen-key")).to_contain_text("day=199,region=us")
    visit(page, "History")
    project.edit("range(200)", "range(3)")
    expect(card(page, "sales")).to_contain_text(re.compile(r"\b6( keys)?$"))
    visit(page, "Partitions")
    expect(page.get_by_role("option")).to_have_count(6)
    expect(panel.locator(".chosen-key")).to_have_count(0)
    project.edit("range(3)", "range(200)")


def test_a_broken_file_and_a_lost_connection_are_shown_until_they_pass(page, project, proxy):
    banners = page.locator(".banners")
    project.write("broken.py", "from barca import asset\ndef (")
    expect(banners).to_contain_text("broken.py:2")
    expect(card(page, "raw")).to_be_visible()
    (project.root / "broken.py").unlink()
    port, proxy.upstream = proxy.upstream, None
    expect(banners).to_contain_text("The connection to the server is lost.")
    expect(page.get_by_role("button", name="Update all")).to_be_disabled()
    proxy.upstream = port
    expect(banners).to_be_empty()


def test_a_read_only_server_offers_no_action(blank, project, proxy):
    proxy.upstream = project.serve("--read-only").port
    blank.goto(f"{proxy.url}#token={TOKEN}")
    expect(blank.get_by_text("Read-only")).to_be_visible()
    expect(choose(blank, "total").locator("h2")).to_have_text("total")
    expect(blank.locator(".button")).to_have_text(["Lineage"])


def test_no_two_boxes_of_any_layout_overlap(page):
    assert page.evaluate(Path(__file__).with_name("layouts.js").read_text()) == []


def test_past_results_are_charted_compared_and_downloaded_and_images_shown(page, project):
    project.pipeline(
        """
        import barca, numpy as np
        @asset
        def scores(): return {"auc": np.float64(Path("auc.txt").read_text()), "note": "<b>"}
        @asset
        def plots():
            svg = '<svg xmlns="http://www.w3.org/2000/svg" width="30" height="9" onload="alert(1)"/>'
            (barca.output_dir() / "roc.svg").write_text(svg)
            return barca.output_dir()
        @asset
        def table(): return __import__("polars").DataFrame({"auc": [Path("auc.txt").read_text()]})
        """,
        "training.py",
    )
    for auc in ("0.5", "0.75"):
        project.write("auc.txt", auc)
        project.executed("scores,plots,table")
    project.json("tag", "scores", "best")
    expect(page.locator("[data-id='training.py:scores']")).to_be_attached()
    panel = choose(page, "scores")
    visit(page, "Results")
    expect(panel.get_by_role("img", name="auc: 0.5, 0.75")).to_be_visible()
    expect(panel.locator("tbody tr").first).to_contain_text("best")

    choose(page, "table")
    expect(panel.locator("h2")).to_have_text("table")
    visit(page, "Results")
    for row in range(2):
        panel.get_by_role("checkbox").nth(row).check()
    expect(panel.locator("pre")).to_have_text('- {"auc":"0.5"}\n+ {"auc":"0.75"}')
    expect(panel).to_contain_text("file auc.txt")
    with page.expect_download() as saved:
        panel.get_by_role("button", name="Download").last.click()
    assert saved.value.suggested_filename == "table.parquet"
    assert pl.read_parquet(saved.value.path()).item() == "0.5"

    choose(page, "plots")
    visit(page, "Data")
    expect(panel.get_by_alt_text("roc.svg")).to_have_js_property("naturalWidth", 30)
    (project.root / "training.py").unlink()
