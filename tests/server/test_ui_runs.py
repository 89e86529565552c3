"""Runs, schedules and the connection to the server, as a browser shows them from behind a path prefix."""

import re
import signal
from datetime import date, timedelta

import pytest
from playwright.sync_api import expect
from support.browser import press, visit
from support.harness import TOKEN, until

PHONE = {"width": 375, "height": 700}
EVERY_SECOND = 'Schedule("* * * * * *")'
YEARLY = 'Schedule("0 0 1 1 *")'
TASK_THEN_ASSET = """
@task()
def announce(): trace("announced")

@asset()
def slow():
    print("working", flush=True)
    gate()

@task(inputs={"a": announce, "s": slow})
def publish(a, s): trace("published")
"""


@pytest.fixture
def show(blank, proxy):
    """Opens a page of a server."""

    def open_page(server, page):
        proxy.upstream = server.port
        blank.goto(f"{proxy.url}#token={TOKEN}")
        expect(blank.get_by_role("navigation")).to_be_visible()
        blank.goto(f"{proxy.url}#/{page}")
        return blank

    return open_page


def test_a_steps_progress_bar_is_shown_while_it_runs(project, show):
    project.pipeline(r"""
        @task
        def train():
            print("\r<b>epoch 1", end="\r<b>epoch 2")
            gate()
            print("\rtrained")
    """)
    server = project.serve()
    page = show(server, f"runs?run={server.submit('run', 'train')}")
    expect(page.locator(".progress-bars")).to_have_text("train <b>epoch 2")
    (project.outside / "go").touch()
    expect(page.locator(".log .text")).to_have_text(["trained"])
    expect(page.locator(".progress-bars")).to_have_count(0)


def status(page):
    return page.locator("h2 + .badge")


def fact(page, name):
    return page.locator(f".facts dt:text-is('{name}') + dd")


def repeat(page, label, steps):
    """Press a button of a run's page, confirm, and go to the new run."""
    press(page, label)
    expect(page.get_by_role("dialog")).to_contain_text(f"{steps} will run.")
    press(page, "Run")
    visit(page, "View the run")


def killed_after_a_task(project, paused=False):
    """A run whose server is killed when its first task has finished and the ledger knows that `slow` runs."""
    project.pipeline(TASK_THEN_ASSET)
    server = project.serve()
    run_id = server.submit("run", "publish")
    until(lambda: (project.outside / "waiting").exists() and project.lines("announced"))
    until(lambda: server.json("GET", f"/runs/{run_id}")["steps"])
    if paused:
        server.json("POST", "/queue/pause")
    return server, run_id


def kill(project, server):
    server.stop(signal.SIGKILL)
    until(lambda: project.json("history")["runs"][0]["status"] == "interrupted")


def test_a_run_shows_its_request_and_is_repeated_whole_or_only_where_it_failed(project, show, s3):
    project.env |= s3
    project.pipeline("""
        DAYS = {"day": partitions(range(10))}

        @asset(partitions=DAYS, inputs={"rate": param("rate", 1)})
        def sales(day, rate):
            trace("sales", f"{day}x{rate}")
            assert not (OUT / f"broken{day}").exists()

        @task(partitions=DAYS, inputs={"sales": sales})
        def send(day, sales): trace("sent", day)
    """)
    project.json("run", "send", "--set", "rate=2")
    for name in ("sales", "sent"):
        (project.outside / name).unlink()
    (project.outside / "broken2").touch()
    project.error("run", "send", "--partition", "day=1..3", "--refresh", "sales", "--set", "rate=2")
    run_id = project.json("history")["runs"][0]["run_id"]
    text = project.cli("history", run_id, "--pretty").stdout
    assert "With --partition day=1..3 --refresh sales --set rate=2" in text
    page = show(project.serve(), f"runs?run={run_id}")
    expect(page.locator(".request dd")).to_have_text(["send", "day=1..3", "sales", "rate=2"])
    note = "The assets that had finished are cached. Running it again repeats the finished task send."
    expect(page.locator(".rerun-note")).to_have_text(note)
    assert note in text

    repeat(page, "Retry what failed", "2 steps")
    expect(fact(page, "Retry of")).to_have_text(run_id)
    expect(status(page)).to_have_text("Failed")
    (project.outside / "broken2").unlink()
    repeat(page, "Retry what failed", "2 steps")
    expect(status(page)).to_have_text("Succeeded")
    assert sorted(project.lines("sales")) == ["1x2", "2x2", "2x2", "2x2", "3x2"]
    assert sorted(project.lines("sent")) == ["1", "2", "3"]

    expect(page.get_by_role("button", name="Retry what failed")).to_have_count(0)
    repeat(page, "Run again", "6 steps")
    expect(fact(page, "Steps run")).to_have_text("6")
    assert sorted(project.lines("sent")) == ["1", "1", "2", "2", "3", "3"]


def test_a_set_of_keys_is_shown_and_repeated_without_the_keys_between_them(project, show):
    project.pipeline("""
        @task(partitions={"a": partitions([1, 2]), "b": partitions([1, 2])})
        def cell(a, b): trace("cells", f"{a}{b}")
    """)
    keys = '[{"a": ["1"], "b": ["1"]}, {"a": ["2"], "b": ["2"]}]'
    run_id = project.json("run", "cell", "--partition", keys)["run_id"]
    assert f"With --partition '{keys}'" in project.cli("history", run_id, "--pretty").stdout
    page = show(project.serve(), f"runs?run={run_id}")
    expect(fact(page, "Partitions")).to_have_text("a=1 b=1; a=2 b=2")
    repeat(page, "Run again", "2 steps")
    expect(fact(page, "Started by")).to_have_text("Web UI or API")
    expect(status(page)).to_have_text("Succeeded")
    assert sorted(project.lines("cells")) == ["11", "11", "22", "22"]


def test_a_run_with_a_credential_is_not_repeated_and_runs_are_searched_by_name_and_date(project, show):
    project.pipeline("""
        @asset(inputs={"password": param("db_password", "")})
        def orders(password): return 1
        @asset()
        def refunds(): return 2
    """)
    secret = "hunter2-9f8e7d6c"
    run_id = project.json("get", "orders", "--set", f"db_password={secret}")["run_id"]
    project.json("get", "refunds")
    assert secret.encode() not in (project.root / ".barca/ledger/data.mdb").read_bytes()
    server = project.serve()
    assert "credential" in server.json("POST", f"/runs/{run_id}/rerun", {}, 409)["error"]
    page = show(server, "runs")
    names = page.locator("tbody .name")
    expect(names).to_have_text(["get refunds", "get orders"])
    expect(page.locator("tbody time").first).to_have_text(re.compile(r"\d{4}.* \d+:\d\d:\d\d.* [A-Z]{3}"))
    page.get_by_label("Search runs").fill("ORD")
    expect(names).to_have_text(["get orders"])
    assert [run["run_id"] for run in project.json("history", "--search", "ORD")["runs"]] == [run_id]
    day = date.fromtimestamp(page.evaluate("t => Date.parse(t) / 1000", started_at(project, run_id)))
    for label, outside in (("From", day + timedelta(1)), ("To", day - timedelta(1))):
        page.get_by_label(label, exact=True).fill(str(outside))
        expect(page.get_by_text("No such run")).to_be_visible()
        page.get_by_label(label, exact=True).fill(str(day))
        expect(names).to_have_text(["get orders"])
    assert project.json("history", "--until", "1h")["runs"] == []
    page.get_by_label("From", exact=True).fill("")
    page.get_by_label("From", exact=True).press_sequentially("01022003", delay=50)
    expect(page).to_have_url(re.compile("from=2003-01-02"))
    page.reload()
    expect(names).to_have_text(["get orders"])
    visit(page, "get orders")
    expect(page.get_by_text("It cannot be repeated: an override holds a credential")).to_be_visible()


def started_at(project, run_id):
    return project.json("history", run_id)["run"]["run_attempts"][0]["started_at"]


def test_a_tick_that_a_manual_asset_blocks_is_skipped_and_says_why(project, show):
    project.pipeline(f"""
        @asset(freshness=Manual)
        def approved(): return 1

        @task(inputs={{"approved": approved}}, freshness={EVERY_SECOND})
        def publish(approved): trace("published")
    """)
    server = project.serve()
    page = show(server, "schedules")
    why = "'approved' has yet to be computed"
    expect(page.locator("tbody .badge").first).to_have_text("Last tick skipped")
    expect(page.locator("tbody")).to_contain_text(why)
    server.json("POST", "/schedule/publish/pause")
    visit(page, "Skipped")
    expect(status(page)).to_have_text("Skipped")
    expect(page.locator("main .notice")).to_contain_text(f"publish was skipped. {why}")
    expect(page.get_by_text("Everything was cached")).to_have_count(0)
    assert why in project.cli("history", "--status", "skipped", "--pretty").stdout
    assert server.json("GET", "/schedule")[0]["failures"] == 0

    project.json("get", "approved", "--refresh", "approved")
    repeat(page, "Run again", "1 step")
    expect(status(page)).to_have_text("Succeeded")
    assert project.lines("published") == ["x"]


def test_a_schedule_that_does_not_fire_as_written_says_why_also_on_a_read_only_server(project, show):
    project.pipeline(f"""
        @task(freshness={EVERY_SECOND})
        def busy(): gate()
        @task(freshness=Schedule("0 0 2 1 *"))
        def changed(): ...
        @task(freshness={YEARLY})
        def plain(): ...
        @task(freshness=Schedule("0 0 3 1 *"))
        def removed(): ...
        @task(tags={{}})
        def added(): ...
    """)
    real, read_only = project.serve("--timezone", "Asia/Tokyo"), project.serve("--read-only")
    project.edit("0 0 2 1 *", "0 0 4 1 *")
    project.edit('freshness=Schedule("0 0 3 1 *")', "")
    project.edit("tags={}", f"freshness={YEARLY}")
    expected = {
        "busy": r"Last tick skippedRun \w+ of the same node was still queued or running",
        "changed": r"ChangedIt still fires at 0 0 2 1 \*",
        "plain": "Active",
        "removed": "RemovedIts node is broken, or no longer scheduled",
        "added": "OffIt is new, which takes a restart",
    }
    for server in (real, read_only):
        page = show(server, "schedules")
        for name, text in expected.items():
            expect(page.locator(f"tr:has(.name:text-is('{name}'))")).to_contain_text(re.compile(text))

    def states(server):
        jobs = server.json("GET", "/schedule")
        return {job["name"]: (job["state"], job["reason"]) for job in jobs if job["name"] != "removed"}

    in_shell = {name: node["schedule"] for name, node in project.status().items() if "schedule" in node}
    assert states(real) == states(read_only) == {n: (s["state"], s["reason"]) for n, s in in_shell.items()}
    assert "off: it is new" in project.cli("status", "--pretty").stdout
    real.stop(signal.SIGKILL)
    expect(page.locator("tr:has(.name:text-is('plain'))")).to_contain_text("No server is running it")


def test_a_double_click_on_pause_pauses(project, show):
    project.pipeline(f"@task(freshness={YEARLY})\ndef yearly(): ...")
    server = project.serve()
    page = show(server, "schedules")
    page.get_by_role("button", name="pause yearly").hover()
    page.mouse.down()
    page.mouse.up()
    page.get_by_role("button", name="resume yearly").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    visit(page, "Runs")
    press(page, "Pause the queue")
    expect(page.get_by_text("The queue is paused.")).to_be_visible()
    assert server.json("GET", "/schedule")[0]["paused"]


def test_a_killed_run_is_cut_off_until_it_continues_and_its_downtime_is_not_counted(project, show, proxy):
    server, run_id = killed_after_a_task(project, paused=True)
    read_only = project.serve("--read-only")
    page = show(read_only, f"runs?run={run_id}")
    expect(status(page)).to_have_text("Running")
    kill(project, server)
    expect(status(page)).to_have_text("Interrupted")
    assert "Running it again repeats the finished task announce." in project.json("history", run_id)["note"]

    server = project.serve()
    for each in (read_only, server):
        page = show(each, "runs")
        expect(page.get_by_text("0 of", exact=False).first).to_contain_text("1 waiting")
        expect(page.locator("tbody .badge")).to_have_text(["Interrupted"])
        visit(page, "run publish")
        expect(status(page)).to_have_text("Interrupted")
        expect(page.get_by_text("It is queued to continue, which repeats no finished task.")).to_be_visible()
        expect(page.locator(".log .text")).to_have_text(["working"])
        expect(page.locator(".lane.warn > a")).to_have_text("slow")
        assert each.json("GET", f"/runs/{run_id}")["status"] == "pending"
    assert project.json("history", "--server", server.url)["runs"][0]["status"] == "interrupted"

    (project.outside / "go").touch()
    server.json("POST", "/queue/resume")
    expect(status(page)).to_have_text("Succeeded")
    expect(page.locator("tbody .badge")).to_have_text(["Interrupted", "Succeeded"])
    assert (project.lines("announced"), project.lines("published")) == (["x"], ["x"])
    run = project.json("history", run_id)["run"]
    first, second = run["run_attempts"]
    assert first["stopped"] == ["pipeline.py:slow"]
    assert run["elapsed_seconds"] == pytest.approx(first["elapsed_seconds"] + second["elapsed_seconds"])
    lanes = server.json("GET", f"/runs/{run_id}/timeline")["lanes"]
    assert max(bar["end"] for lane in lanes for bar in lane["bars"]) <= run["elapsed_seconds"]


def test_a_killed_run_that_cannot_continue_says_which_task_a_rerun_repeats(project, show):
    project.pipeline(
        TASK_THEN_ASSET.replace("@asset()", "@task(inputs={'a': announce})").replace("slow()", "slow(a)")
    )
    server = project.serve()
    run_id = server.submit("run", "publish")
    until((project.outside / "waiting").exists)
    kill(project, server)
    (project.outside / "go").touch()
    page = show(project.serve(), f"runs?run={run_id}")
    expect(page.locator(".rerun-note")).to_have_text("Running it again repeats the finished task announce.")
    expect(status(page)).to_have_text("Interrupted")
    repeat(page, "Retry what failed", "2 steps")
    expect(status(page)).to_have_text("Succeeded")
    assert (project.lines("announced"), project.lines("published")) == (["x"], ["x"])


def test_a_hung_or_restarted_server_gets_a_banner_and_stops_the_timers(project, show, proxy):
    project.pipeline(TASK_THEN_ASSET)
    server = project.serve()
    page = show(server, f"runs?run={server.submit('get', 'slow')}")
    expect(page.locator(".bar.busy")).to_be_visible()
    banners, clock = page.locator(".banners"), "import('./ui/project.js').then(({ now }) => now())"
    server.process.send_signal(signal.SIGSTOP)
    expect(banners).to_contain_text("The connection to the server is lost.", timeout=5000)
    stopped_at = page.evaluate(clock)
    expect(page.get_by_role("button", name="Cancel")).to_be_disabled()
    assert page.evaluate(clock) == stopped_at
    server.process.send_signal(signal.SIGCONT)
    expect(banners).to_be_empty()
    assert page.evaluate(clock) > stopped_at

    (project.outside / "go").touch()
    assert server.stop() == 0
    proxy.upstream = project.serve().port
    expect(banners).to_contain_text("The server has restarted.")
    press(page, "Dismiss")
    expect(banners).to_be_empty()


def test_on_a_phone_a_run_with_a_long_name_is_cancelled_and_its_step_stays_in_the_timeline(project, show):
    name = "rebuild_" + "the_regional_revenue_" * 5
    project.pipeline(f"@asset()\ndef {name}(): gate()")
    server = project.serve("--max-runs", "1")
    running, _ = server.submit("get", name), server.submit("get", name)
    until((project.outside / "waiting").exists)
    page = show(server, "runs")
    page.set_viewport_size(PHONE)
    cancel = page.get_by_role("button", name="Cancel", exact=True)
    expect(cancel).to_be_in_viewport(ratio=1)
    show(server, f"runs?run={running}")
    expect(page.locator(".bar.busy")).to_be_visible()
    expect(cancel).to_be_in_viewport(ratio=1)
    cancel.click()
    expect(page.get_by_role("button", name="Cancel the run")).to_be_in_viewport(ratio=1)
    press(page, "Cancel the run")
    expect(status(page)).to_have_text("Cancelled")
    expect(page.locator(".bar")).to_have_attribute("title", re.compile(f"{name}: Cancelled"))
    assert f"while running pipeline.py:{name}" in project.cli("history", running, "--pretty").stdout


def test_an_old_link_signs_nobody_out_and_one_that_a_restart_ended_says_so(project, blank, proxy):
    project.pipeline("@asset()\ndef a(): ...")
    server = project.serve()
    proxy.upstream, old_link = server.port, proxy.url + server.link.rpartition("/")[2]
    node = "[data-id='pipeline.py:a']"
    blank.goto(old_link)
    expect(blank.locator(node)).to_be_visible()
    assert server.stop() == 0
    proxy.upstream = project.serve().port
    expect(blank.get_by_role("alert")).to_contain_text("A link works until its server restarts")
    blank.get_by_label("Token").fill(TOKEN)
    press(blank, "Sign in")
    expect(blank.locator(node)).to_be_visible()

    other = blank.context.new_page()
    other.goto(old_link)
    expect(other.locator(node)).to_be_visible()
    blank.reload()
    expect(blank.locator(node)).to_be_visible()
