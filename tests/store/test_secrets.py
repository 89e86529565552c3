"""No secret that a step prints or raises is shown, stored or served."""

import json
import subprocess
import sys

import pytest

LEAKY = """
import dotenv
dotenv.load_dotenv()

@asset(env=["SLACK_URL", "REGION"], retries=2)
def leaky():
    token = os.environ["SHOP_TOKEN"]
    os.write(1, b"using " + token[:5].encode())
    time.sleep(0.05)
    os.write(1, token[5:].encode() + b"\\n")
    print(os.environ["DB_PASSWORD"], os.environ["SLACK_URL"])
    raise ConnectionError(f"{token}: no answer from postgresql://etl:" + "hunter" + "2hunter2@db/shop")
"""
VARIABLES = {
    "SHOP_TOKEN": "tok-93f1c07a55",
    "SLACK_URL": "https://hooks.example/services/T0/B0/a1B2c3D4e5F6g7H8i9J0k1L2",
    "REGION": "eu-west-1",
}
SECRETS = ["93f1c07a55", "a1B2c3D4e5F6", "from-dotenv", "hunter2hunter2"]


def leaked(project, *texts):
    files = [*(project.root / ".barca").rglob("*"), *project.outside.rglob("*")]
    everything = b"".join(file.read_bytes() for file in files if file.is_file()) + "".join(texts).encode()
    return [secret for secret in SECRETS if secret.encode() in everything]


def test_a_run_leaves_no_secret_in_its_output_the_ledger_the_export_or_a_backup(project):
    project.pipeline(LEAKY)
    project.write(".env", "DB_PASSWORD=from-dotenv")
    project.env |= VARIABLES | {"BARCA_REMOTE_URI": str(project.outside / "store")}
    done = project.cli("get", "--agent")
    logs = project.cli("logs", "--pretty").stdout
    assert leaked(project, done.stdout, done.stderr, logs, project.cli("status").stdout) == []
    assert list((project.outside / "store").rglob("*.db"))
    assert "using <redacted>" in logs and "postgresql://<redacted>@db/shop" in logs
    assert json.loads(done.stdout)["steps"][0]["env"] == {"REGION": "eu-west-1", "SLACK_URL": "<redacted>"}


@pytest.mark.parametrize("where", ["project", "cluster_project"])
def test_a_credential_that_the_project_sets_itself_is_redacted(where, request):
    project = request.getfixturevalue(where)
    project.pipeline("""
        os.environ["SHOP_TOKEN"] = "tok-93f1" + "c07a55"
        @asset()
        def leaky():
            os.environ["DB_PASSWORD"] = "hunter2" * 2
            print("using", os.environ["DB_PASSWORD"])
            raise ValueError(os.environ["SHOP_TOKEN"])
    """)
    done = project.cli("get")
    assert "using <redacted>" in done.stderr and "ValueError: <redacted>" in done.stderr
    assert leaked(project, done.stdout, done.stderr) == []


def test_an_uncaught_error_of_the_python_api_shows_no_secret(project):
    project.pipeline(LEAKY)
    project.write(".env", "DB_PASSWORD=from-dotenv")
    script = """import barca
try:
    barca.get("leaky")
except barca.BarcaError as error:
    print(isinstance(error.__cause__, ConnectionError))
    raise"""
    command, variables = [sys.executable, "-c", script], project.env | VARIABLES
    done = subprocess.run(command, cwd=project.root, env=variables, capture_output=True, text=True)
    assert done.stdout == "True\n" and "StepFailed" in done.stderr
    assert leaked(project, done.stderr) == []


def test_a_server_neither_stores_nor_serves_a_secret(project):
    project.pipeline(LEAKY)
    project.write(".env", "DB_PASSWORD=from-dotenv")
    server = project.serve(**VARIABLES)
    run = server.submit("get", "leaky")
    served = json.dumps([server.events(run), server.json("GET", f"/runs/{run}")])
    server.stop()
    assert "using <redacted>" in served and leaked(project, served) == []


def test_an_error_in_computing_keys_holds_no_secret(project):
    project.pipeline("""
        def keys(): raise PermissionError("refused " + os.environ["SHOP_TOKEN"])
        @asset(partitions={"k": partitions(keys())})
        def part(k): return k
    """)
    error = project.error("get", **VARIABLES)["error"]
    assert "refused <redacted>" in error and leaked(project, error) == []


def test_a_long_message_is_not_cut_inside_a_secret(project):
    project.pipeline(
        '@asset\ndef long(): raise OSError("x " * 9990 + os.environ["SHOP_TOKEN"] + " x" * 9995)'
    )
    error = json.dumps(project.error("get", **VARIABLES))
    assert "tok-93" not in error and "07a55" not in error


def test_what_a_step_prints_on_a_cluster_is_redacted(cluster_project):
    cluster_project.pipeline(LEAKY)
    cluster_project.write(".env", "DB_PASSWORD=from-dotenv")
    done = cluster_project.cli("get", **VARIABLES)
    assert "using <redacted>" in done.stderr and leaked(cluster_project, done.stdout, done.stderr) == []
