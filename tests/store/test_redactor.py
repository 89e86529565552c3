"""Secrets are taken out of a text, and nothing else is."""

import json
from urllib.parse import quote

import pytest

from barca.planner.snapshot import Snapshot, SourceFile
from barca.store.redactor import Redactor

KEY = "-----BEGIN KEY-----\nMIIEvQIBADANBg\nkqhkiG9w0BAQEF\n-----END KEY-----"
HOOK = "https://hooks.example/services/T0/B0/a1B2c3D4e5F6g7H8i9J0k1L2"


def redactor(root, sources=(), **environ):
    files = {path: SourceFile(data, b"", [], False, frozenset()) for path, data in dict(sources).items()}
    return Redactor(Snapshot(str(root), [], [], {}, files), environ)


@pytest.mark.parametrize(
    ("name", "value", "printed", "secret"),
    [
        ("SHOP_TOKEN", "tok-93f1", "using tok-93f1.", "tok-93f1"),
        ("DB_PASSWORD", "swordfish", "as swordfish", "swordfish"),
        ("DB_PASSWORD", "p@ss w/rd", f"GET /{quote('p@ss w/rd', '')}", "ss%20w"),
        ("DB_PASSWORD", 'a"b\\cdé', json.dumps('a"b\\cdé'), "cd"),
        ("STRIPE_KEY_LIVE", "sk_live_51abc", "{'key': 'sk_live_51abc'}", "51abc"),
        ("AUTH_HEADER", "Bearer abcd1234", "token abcd1234", "abcd1234"),
        ("SSH_PRIVATE_KEY", KEY, KEY.splitlines()[2], "kqhki"),
        ("DATABASE_URL", "pg://me:p%40ssw0rd@db/a", "login with p@ssw0rd failed", "ssw0rd"),
        ("AZURE", "AccountName=a;AccountKey=abcdef==", "key abcdef==", "abcdef"),
        ("SLACK_URL", HOOK, f"Max retries exceeded with url: {HOOK[21:]}", "a1B2c3"),
        ("ACCOUNT", json.dumps({"private_key": KEY}), KEY, "MIIE"),
        ("BARCA_STORAGE_OPTIONS", '{"s3": {"secret": "minio-pass"}}', "minio-pass", "minio"),
        ("REGION", "eu", "postgresql://etl:hunter2@db/shop", "hunter2"),
        ("DB_PASSWORD_PROD", "horsestaple", "as horsestaple", "horse"),
        ("DB_PW", "horsestaple", "as horsestaple", "horse"),
        ("DB_PASSWORD", "pässword", repr("pässword".encode()), "ssword"),
        ("REGION", "eu", "mysql://me@corp.example:hunter2@db/shop", "hunter2"),
        ("REGION", "eu", "host=db password='a hunter2' user=me", "hunter2"),
        ("REGION", "eu", repr({"user": "me", "password": "it's hunter2"}), "hunter2"),
        ("REGION", "eu", json.dumps({"access_token": 'a"hunter2'}), "hunter2"),
        ("REGION", "eu", "redis://:hunter2@db", "hunter2"),
        ("REGION", "eu", "https://ghp_0123456789abcdef@git.example/a", "ghp_"),
        ("REGION", "eu", "host=db Password=hunter2 user=me", "hunter2"),
        ("REGION", "eu", "https://api.example/v1?page=2&api_key=hunter2", "hunter2"),
        ("REGION", "eu", "https://b.example/k?X-Amz-Signature=hunter2", "hunter2"),
    ],
)
def test_a_secret_is_taken_out(tmp_path, name, value, printed, secret):
    redact = redactor(tmp_path, **{name: value})
    assert secret in printed and secret not in redact(printed) and "<redacted>" in redact(printed)
    assert redact(redact(printed)) == redact(printed)


def test_everything_else_stays(tmp_path):
    environ = {
        "PWD": str(tmp_path),
        "GOOGLE_APPLICATION_CREDENTIALS": __file__,
        "SORT_KEY": "customer_id",
        "GIT_AUTHOR_EMAIL": "me1@example.org",
        "PASSWORD_COLUMN": "customer_id",
        "USE_TOKEN": "true",
        "DB_PASSWORD": "postgres",
    }
    text = (
        f"{tmp_path} {__file__} customer_id me1@example.org true postgresql://db:5432/a token=the key=a "
        "https://api.example/v1?page=2 abfss://data@account.example/x http://host:80/me@home loss=0.1 "
        "http://host:80?to=me@home {'password': '', 'sort_key': 'id', 'pad_token': 'end'}"
    )
    assert redactor(tmp_path, **environ)(text) == text


def test_the_credentials_of_dotenv_files_are_secrets(tmp_path):
    root = tmp_path / "project"
    places = ["../.env", ".env", ".env.local", "jobs/.env", "config/prod.env"]
    for number, place in enumerate(places):
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        (root / place).write_bytes(b"CITY=Z\xfcrich\nAPI_TOKEN='tok-%d' # old\nREGION=europe" % number)
    redact = redactor(root, {f"{root}/jobs/a.py": b"load_dotenv('config/prod.env')"})
    assert redact("tok-0 tok-1 tok-2 tok-3 tok-4 europe") == "<redacted> " * 5 + "europe"


@pytest.mark.parametrize("line", ["as tunafish 3", "at pg://me:tunapass@db 3", "with password='tuna pass' 3"])
def test_a_line_that_is_still_being_written_shows_no_part_of_a_secret(tmp_path, line):
    redact = redactor(tmp_path, DB_PASSWORD="tunafish")
    assert not any("tuna" in redact.unfinished(line[:end]) for end in range(len(line) + 1))
    assert redact.unfinished(line) == redact(line)
    assert redact.unfinished("3/10 tunas [00:01, 2it/s]") == "3/10 tunas [00:01, 2it/s]"
