import pytest

from barca.planner import variables


@pytest.mark.parametrize(
    "name", "API_TOKEN DB_PASSWORD AWS_ACCESS_KEY_ID PGPASSWORD HOME PATH SSH_AUTH_SOCK".split()
)
def test_credentials_and_machine_facts_do_not_count(name):
    assert not variables.is_tracked(name)


@pytest.mark.parametrize(
    "name", "REGION SORT_KEY MAX_TOKENS BYPASS DATA_PATH SSH_HOST COLUMNS TEMP TZ".split()
)
def test_settings_that_only_look_like_them_count(name):
    assert variables.is_tracked(name)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("pg://me:old@db/a", "pg://me:new@db/a", True),
        ("pg://me:old@x@db/a", "pg://me:new@y@db/a", True),
        ("host=db password=old", "host=db password=new", True),
        ("https://api/x?token=old&n=1", "https://api/x?token=new&n=1", True),
        ("pg://me:old@db/a", "pg://you:old@db/a", False),
        ("https://host:80/a/@latest", "https://host:80/b/@latest", False),
        ("amqp://me:p@one,amqp://me:p@two", "amqp://me:p@six,amqp://me:p@two", False),
        ("https://api/x?page_token=1", "https://api/x?page_token=2", False),
        ("password=p,db=a", "password=p,db=b", False),
        ("", None, False),
    ],
)
def test_all_of_a_value_counts_but_its_password(one, other, same):
    assert (variables.fingerprint("URL", one) == variables.fingerprint("URL", other)) is same


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("API_KEY", "abc"),
        ("STRIPE_KEY_LIVE", "abc"),
        ("URL", "pg://me:a/b@db"),
        ("URL", "me:abc@tcp(db)/a"),
        ("URL", "https://host/blob?sig=abc"),
        ("HEADER", "Bearer abc"),
        ("ALERTS", "https://chat.example/my-topic"),
        ("STRIPE", "sk_live_51Habc9XyZ"),
        ("LOGIN", "hunter2"),
        ("ACCOUNT", "1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed"),
        ("ACCOUNT", '{"private_key": "abc"}'),
    ],
)
def test_what_could_be_a_secret_is_not_shown(name, value):
    assert variables.display_value(name, value) == "<redacted>"


@pytest.mark.parametrize(
    "value",
    [None, "", "eu-west-1", "0.25", "2026-01-02T10:00", "s3://lake/raw", "https://api.example/", "New York"],
)
def test_a_plain_value_is_shown(value):
    assert variables.display_value("SETTING", value) == value


def test_a_settings_field_names_its_prefixed_and_nested_variables():
    environ = dict.fromkeys(["APP_REGION", "DB__HOST", "REGIONAL", "REGION_TOKEN", "OTHER"], "x")
    words = variables.vocabulary(frozenset(["Region", "db"]))
    assert variables.named_by(words, environ) == ["APP_REGION", "DB__HOST"]


def test_a_dotenv_file_counts_by_its_settings_and_what_they_expand():
    def of(text, **environ):
        return variables.dotenv_fingerprint(text, environ)

    assert of("A=1\nAPI_KEY=old") == of("# note\n\nexport A=1\nAPI_KEY=new")
    assert of("A=1") == of("A='1' # note") != of("A=2")
    assert of('A="x\n# one\ny"') != of('A="x\n# two\ny"')
    assert of('A="x\nDB_PASS=1\n\n"') != of('A="x\nDB_PASS=2\n\n"') != of('A="x\nDB_PASS=2\n"')
    assert of('PRIVATE_KEY="x\nold"') == of('PRIVATE_KEY="x\nnew"')
    assert of("A='$B'") != of('A="$B"')
    assert of("declare -x A=1") != of("declare -x A=2")
    assert of("A=${B}", B="1") != of("A=${B}", B="2")


def test_a_declared_variable_comes_from_the_shell_before_the_dotenv_file(tmp_path):
    (tmp_path / ".env").write_bytes(b"A=file\nCITY=Z\xfcrich\nB=file")
    values = variables.declared_values(["A", "B", "C"], str(tmp_path), {"A": "shell"})
    assert values == {"A": "shell", "B": "file", "C": None}
