"""What settings do to commands. Those of one feature are tested with it."""

import pytest
from support.harness import until

from barca.cli.main import main

PIPELINE = "@asset\ndef quick(): return 1\n@task\ndef slow(): gate()"


@pytest.fixture
def barca(project, capsys):
    """The exit code and stderr of a command that runs no step, in this process."""
    project.pipeline(PIPELINE)

    def command(line, cwd=project.root, **variables):
        return main(line.split(), str(cwd), project.env | variables, None), capsys.readouterr().err

    return command


def test_require_env_stops_every_command_that_uses_an_environment(project, barca):
    project.write("barca.toml", 'require_env = true\ndefault_env = "dev"')
    users = "get,run slow,accept quick,debug quick,status,graph,history,logs,stats quick,sql 1,gc"
    for line in [*users.split(","), "state backups", "state restore", "state reset -y", "serve --port 0"]:
        code, said = barca(line)
        assert code == 2 and "--env" in said, line
    for line in ("plan", "list", "docs", "status --env dev"):
        assert barca(line)[0] == 0, line
    assert barca("status", BARCA_ENV="dev")[0] == barca("status", BARCA_REQUIRE_ENV="0")[0] == 0


def test_a_command_says_which_root_and_environment_it_picked(project, barca):
    project.write("barca.toml", 'default_env = "staging"')
    project.write("deep/notes.txt", "")
    assert f"barca: project root: {project.root}\n" in barca("list", cwd=project.root / "deep")[1]
    said = project.cli("get", "quick").stderr
    assert "env staging (default_env in barca.toml); artifact store local (.barca/envs/staging/" in said
    assert "no --env given" not in barca("status")[1]
    assert project.executed("quick", "--env", "prod") == 1
    assert (
        "uses env staging (default_env in barca.toml); this project has 2 environments" in barca("status")[1]
    )
    assert "no --env given" not in barca("status", BARCA_ENV="prod")[1]


def test_the_variables_that_shape_what_is_printed(barca):
    assert barca("list") == (0, "")
    assert barca("list", BARCA_TRACE_TIMING="1")[1].startswith("[barca] timing: ")
    code, said = barca("list", BARCA_OUTPUT="yaml")
    assert code == 2 and "BARCA_OUTPUT='yaml'" in said


def test_a_client_with_no_time_to_reconnect_gives_up_with_its_server(project):
    project.pipeline(PIPELINE)
    project.write("barca.toml", "[server]\nmax_runs = 7\ncapacity = 5\ndrain_timeout = 0")
    server = project.serve(BARCA_PROGRESS_SECS="0.05")
    queue = server.json("GET", "/queue")
    assert (queue["max_runs"], queue["capacity"]["total"]) == (7, 5)

    client = project.start("run", "slow", "--server", server.url, BARCA_SERVER_RECONNECT="0")
    until(lambda: "still running" in (project.outside / "log1").read_text())
    assert server.stop() == 0
    assert "for up to 0s" in server.log.read_text() and "with 1 run queued" in server.log.read_text()
    assert client.wait(40) == 3


def test_the_projects_time_limit_is_named_and_none_lifts_it(project):
    project.write("barca.toml", "[execution]\ntimeout_seconds = 0.6")
    project.pipeline("""
        @asset()
        def slow(): time.sleep(30)
        @asset(timeout_seconds=None)
        def unlimited(): time.sleep(1)
    """)
    assert project.executed("unlimited") == 1
    said = project.cli("get", "slow", BARCA_PROGRESS_SECS="0.2").stderr
    assert "slow, until the default limit of 0.6s" in said and "ran past the default limit of 0.6s" in said
    assert "[execution] timeout_seconds" in said
