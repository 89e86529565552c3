"""A flag overrides a variable, which overrides `barca.toml`. An error names the wrong setting."""

import pytest

from barca.errors import UsageError
from barca.settings.config import load_settings
from barca.system.limits import cores


def settings(root, toml="", flag=None, **environ):
    (root / "barca.toml").write_text(toml)
    return load_settings(str(root), environ, flag)


def test_the_root_is_the_nearest_folder_with_a_barca_toml(tmp_path):
    deep = tmp_path / "a" / "b"
    deep.mkdir(parents=True)
    assert load_settings(str(deep), {}).root == str(deep)
    (tmp_path / "barca.toml").touch()
    assert load_settings(str(deep), {}).root == str(tmp_path)


def test_which_environment_wins(tmp_path):
    toml = 'default_env = "toml"'
    assert settings(tmp_path).state_folder == ".barca"
    assert settings(tmp_path, toml, BARCA_ENV="").state_folder == ".barca/envs/toml"
    assert settings(tmp_path, toml, BARCA_ENV="variable").env == "variable"
    assert settings(tmp_path, toml, "flag", BARCA_ENV="variable").env == "flag"
    assert not settings(tmp_path, "require_env = true", BARCA_REQUIRE_ENV="No").require_env


@pytest.mark.parametrize(
    ("toml", "environ", "pool_size", "capacity"),
    [
        ("", {}, cores(), cores()),
        ("capacity = 1", {}, 1, 1),
        ("capacity = 1", {"BARCA_CAPACITY": "999"}, cores(), 999),
        ("pool_size = 3", {}, 3, 3),
        ("pool_size = 3\ncapacity = 2", {"BARCA_POOL_SIZE": "16"}, 16, 2),
    ],
)
def test_pool_size_and_capacity_follow_each_other(tmp_path, toml, environ, pool_size, capacity):
    found = settings(tmp_path, "[execution]\n" + toml, **environ)
    assert (found.pool_size, found.capacity) == (pool_size, capacity)


def test_which_server_wins(tmp_path):
    assert settings(tmp_path, '[server]\nurl = "http://toml/"').server.url == "http://toml"
    variables = {"BARCA_SERVER": "http://variable"}
    assert load_settings(str(tmp_path), variables, server_flag="").server.url == "http://variable"
    assert load_settings(str(tmp_path), variables, server_flag="http://flag").server.url == "http://flag"
    assert load_settings(str(tmp_path), variables, local=True).server is None


def test_a_file_saved_on_windows_is_read(tmp_path):
    assert settings(tmp_path, '\ufeffdefault_env = "dev"\r\n').env == "dev"


@pytest.mark.parametrize(
    ("toml", "environ", "message"),
    [
        ('defualt_env = "a"', {}, "Did you mean `default_env`"),
        ("[execution]\ncapacty = 1", {}, "unknown key `execution.capacty`"),
        ("[execution]\ncapacity = true", {}, "a whole number"),
        ("[execution]\ncapacity = 2.0", {}, "`execution.capacity` is 2.0"),
        ('[cache]\nignore_packages = ["a b"]', {}, "a list of package names"),
        ("[cache]\nmax_size = 1.5", {}, 'a size such as "20GB"'),
        ("[discovery]\ninclude = [1]", {}, "`discovery.include` is [1]"),
        ('[remote.storage_options]\ns3 = "hunter2"', {}, "`remote.storage_options` is not valid"),
        ("[cluster]\nnode_wait = nan", {}, "a number of seconds"),
        ("default_env = 2026-01-01", {}, "a string"),
        ("execution = 1", {}, "a table"),
        ('[discovery]\nexclude = "a"', {}, "a list of glob patterns"),
        ("default_env = dev", {}, "line 1"),
        ("", {"BARCA_ENV": ".."}, "invalid environment name"),
        ("", {"BARCA_ENV": "a/b"}, "invalid environment name"),
        ("", {"BARCA_POOL_SIZE": "0"}, "BARCA_POOL_SIZE='0'"),
        ("", {"BARCA_PROGRESS_SECS": "nan"}, "a number of seconds"),
        ("", {"BARCA_REQUIRE_ENV": "maybe"}, "1 or 0"),
        ("", {"BARCA_STATE": "optimistic"}, "does not support"),
        ("", {"BARCA_STATE_URI": "/backups"}, "Unset BARCA_STATE_URI"),
        ("", {"BARCA_TELEMETRY": "slack"}, "BARCA_SLACK_WEBHOOK_URL alone"),
        ("", {"BARCA_PUSH_RETRIES": "3"}, "Unset BARCA_PUSH_RETRIES"),
        ('[remote]\nstate = "off"', {"BARCA_REMOTE": "off"}, "`remote.state`"),
        ('[remote]\nstate_uri = "/backups"', {}, "`remote.state_uri`"),
        ("[remote]\npush_retries = 3", {}, "`remote.push_retries`"),
        ("", {"BARCA_CAPACITY": "1.5"}, "BARCA_CAPACITY='1.5'"),
        ("", {"BARCA_SERVER_RECONNECT": "soon"}, "BARCA_SERVER_RECONNECT='soon'"),
        ("[server]\nmax_runs = 0", {}, "at least 1"),
        ("[server]\ndrain_timeout = -1", {}, "a number of seconds"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, toml, environ, message):
    with pytest.raises(UsageError) as refusal:
        settings(tmp_path, toml, **environ)
    assert message in str(refusal.value)
