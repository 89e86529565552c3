"""`barca debug` through a terminal, and what a breakpoint does to a normal run."""

import json
import shutil
import subprocess

import pexpect
import pytest
from support.harness import BARCA

SHOP = """
import functools, json

def logged(function):
    @functools.wraps(function)
    def wrapper(**given): return function(**given)
    return wrapper

@asset()
def rows(): return [3, -3]

@asset(inputs={"rows": rows})
@logged
def share(rows):
    total = sum(rows)
    return json.loads("{" * (total == 0) + "7")

@asset(partitions={"k": partitions(["a", "b c", "d"])})
def part(k): return k.upper()

@asset(inputs={"part": part}, partitions={"k": partitions_from(part)})
def picky(k, part):
    assert k != "b c"
    return part * 2

@asset(inputs={"part": part}, partitions={"k": partitions_from(part)}, batch="all")
def together(k, part): return part

@asset(inputs={"parts": collect(part)})
async def joined(parts): return "".join(parts)

@task()
def send():
    try:
        trace("sent", "first")
    except Exception:
        pass
    finally:
        trace("cleaned")
    trace("sent", "second")
"""


class Terminal:
    def __init__(self, project, *arguments):
        self.child = pexpect.spawn(
            BARCA, ["debug", *arguments], cwd=project.root, env=project.env, encoding="utf-8", timeout=60
        )
        self.opening = self._until_prompt()

    def type(self, line):
        self.child.sendline(line)
        return self._until_prompt().partition("\n")[2].strip()

    def end(self, line):
        self.child.sendline(line)
        said = self.child.read()
        self.child.close()
        return self.child.exitstatus, said

    def _until_prompt(self):
        self.child.expect_exact("(Pdb) ")
        return self.child.before


def piped(project, commands, *arguments):
    options = {"cwd": project.root, "env": project.env, "capture_output": True, "text": True, "timeout": 60}
    return subprocess.run([BARCA, "debug", *arguments], input=commands, **options)


def error_of(done):
    assert done.returncode, done.stderr
    return json.loads(done.stderr.splitlines()[-1])


def test_it_stops_at_the_first_line_and_at_the_exception_and_records_nothing(project):
    project.pipeline(SHOP)
    assert project.error("get", "share")["kind"] == "step_failed"
    before = project.json("history"), sorted((project.root / ".barca/artifacts").rglob("*"))

    terminal = Terminal(project, "share")
    assert "-> total = sum(rows)" in terminal.opening
    assert terminal.type("p rows") == "[3, -3]"
    assert "barca/runtime" not in terminal.type("where")
    assert project.value("rows") == [3, -3]  # an open prompt holds no other command up
    at_exception = terminal.type("c")
    assert "JSONDecodeError" in at_exception and at_exception.splitlines()[-1].startswith("-> return json")
    assert terminal.type("p total") == "0"
    assert "json/__init__.py" in terminal.type("down")
    assert terminal.end("q")[0] == 1

    terminal = Terminal(project, "share")
    terminal.type("rows.append(1)")
    code, said = terminal.end("c")
    assert (code, "it returned 7" in said) == (0, True)
    assert project.json("history")["runs"][1:] == before[0]["runs"]
    assert sorted((project.root / ".barca/artifacts").rglob("*")) == before[1]


def test_quitting_ends_a_task_even_where_it_catches_exceptions(project):
    project.pipeline(SHOP)
    terminal = Terminal(project, "send")
    terminal.type("n")
    assert terminal.end("q")[0] == 0
    assert (project.lines("sent"), project.lines("cleaned")) == ([], ["x"])
    assert not (project.root / ".barca").exists()


def test_the_key_is_the_one_named_or_the_one_that_failed(project):
    project.pipeline(SHOP)
    error = error_of(piped(project, "", "picky"))
    assert "3 keys" in error["error"] and "`barca debug picky --partition k=a`" in error["remediation"]
    error = error_of(piped(project, "", "picky", "--partition", "k=a"))
    assert "part[k=a] has no result yet" in error["error"] and "`barca get part`" in error["remediation"]
    assert "does not exist" in piped(project, "", "picky", "--partition", "k=z").stderr
    assert "not a partition dimension" in piped(project, "", "rows", "--partition", "k=a").stderr

    project.error("get", "picky")
    assert "('b c', 'B C')" in piped(project, "p k, part", "picky").stdout
    assert "it returned 'DD'" in piped(project, "c", "picky", "--partition", "k=d").stderr
    batch = piped(project, "c", "together", "--partition", "k=a,d")
    assert "it returned {'a': 'A', 'd': 'D'}" in batch.stderr

    project.edit("k.upper()", "k.title()")
    stale = piped(project, "p parts\nc", "joined")
    assert "['A', 'B C', 'D']" in stale.stdout and "part[k=a] is out of date" in stale.stderr


def test_inputs_come_from_the_store_with_their_annotated_readers(project):
    project.env["BARCA_REMOTE_URI"] = str(project.outside / "store")
    project.pipeline("""
        import numpy as np, polars as pl
        class Rate:
            percent = 19

        @asset()
        def wide(): return pl.DataFrame({"n": np.random.default_rng(0).integers(0, 2**40, 700_000)})

        @asset()
        def rate(): return Rate()

        @asset(inputs={"wide": wide, "rate": rate})
        def taxed(wide: pl.LazyFrame, rate):
            return wide.select(pl.col("absent") * rate.percent)
    """)
    project.json("get", "wide,rate")
    shutil.rmtree(project.root / ".barca/artifacts")
    done = piped(project, "p wide.select(pl.col('n').count()).collect().item(), rate.percent\nc", "taxed")
    assert "(700000, 19)" in done.stdout
    assert "ColumnNotFoundError" in error_of(done)["error"]  # a lazy result is executed

    shutil.rmtree(project.root / ".barca/artifacts")
    del project.env["BARCA_REMOTE_URI"]
    assert "missing or damaged" in error_of(piped(project, "", "taxed"))["error"]


@pytest.mark.parametrize(
    "stop", ["breakpoint()", "import pdb; pdb.set_trace()", "parallel(lambda: breakpoint())"]
)
def test_a_breakpoint_fails_a_run_at_once_and_stops_the_debugger(project, stop):
    project.pipeline(f"""
        @asset(partitions={{"k": partitions(["a b"])}}, retries=3)
        def curious(k):
            trace("tries")
            try:
                {stop}
            except Exception:
                pass
            return 1
    """)
    error = project.error("get", "curious")
    assert "reached a breakpoint" in error["error"] and stop in error["traceback"]
    assert "`barca debug curious --partition 'k=a b'`" in error["remediation"]
    assert project.lines("tries") == ["x"]

    done = piped(project, "c\np 6 * 7\nc", "curious")
    assert "(Pdb) 42" in done.stdout and "it returned 1" in done.stderr
    if stop == "breakpoint()":
        assert project.value("curious", PYTHONBREAKPOINT="0") == {"k=a b": 1}


def test_a_step_has_its_garbage_collected_as_in_a_run(project):
    project.pipeline("import gc\n@asset()\ndef a(): trace('thresholds', gc.get_threshold())")
    project.executed("a")
    subprocess.run([BARCA, "debug", "a"], input=b"c\n", cwd=project.root, env=project.env, timeout=60)
    in_a_run, here = project.lines("thresholds")
    assert here == in_a_run
