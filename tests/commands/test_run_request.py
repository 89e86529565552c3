"""The one request of `get` and `run` that the CLI, the Python API and HTTP share."""

import ast
import inspect
import json
from contextlib import closing
from random import Random

import msgspec
import pytest
from support.simulation import Run, World

import barca.api
from barca.api.handler import RUN_KEYWORDS
from barca.cli import run
from barca.commands.run import RunRequest
from barca.errors import UsageError
from barca.planner.scope import RunFlags


def test_every_flag_has_an_option_and_a_typed_keyword():
    flags = set(RunFlags.__struct_fields__) - {"command", "targets"}
    for command in run.get, run.run:
        assert flags <= {option.name for option in command.params}
    typed = ast.walk(ast.parse(inspect.getsource(barca.api)))
    assert {node.target.id for node in typed if isinstance(node, ast.AnnAssign)} == set(RUN_KEYWORDS)


@pytest.mark.parametrize(
    ("partition", "batch"),
    [(["k=1", "k=2"], ["4", "sales=all"]), ({"k": [1, 2]}, {"": 4, "sales": "all"})],
    ids=["as on a command line", "as in Python"],
)
def test_a_request_means_the_same_after_it_is_sent_to_a_server(partition, batch):
    request = RunRequest(command="get", targets=["a", "a"], partition=partition, batch=batch, prune=True)
    command = request.to_command()
    assert (command.request.targets, command.request.prune) == (["a"], True)
    assert (command.request.selection, command.request.batch) == (
        {"k": ["1", "2"]},
        {"": "4", "sales": "all"},
    )
    body = msgspec.json.encode(command.to_request(agent=False))
    assert msgspec.json.decode(body, type=RunRequest).to_command() == command


def test_a_set_of_keys_runs_only_those_keys_and_what_they_read(tmp_path, monkeypatch):
    keys = [{"day": 1, "region": "eu"}, {"day": "2..3", "region": ["us"]}]
    command = RunRequest(command="get", targets=["sales"], partition=keys).to_command()
    assert RunRequest(command="get", targets=["sales"], partition=[json.dumps(keys)]).to_command() == command
    assert command.to_request(agent=False).to_command() == command
    with closing(World(tmp_path, monkeypatch)) as world:
        world.write(
            '@asset(partitions={"day": partitions([1, 2, 3, 4])})\n'
            "def rate(day): ...\n"
            '@asset(inputs={"rate": rate}, '
            'partitions={"region": partitions(["eu", "us"]), "day": partitions_from(rate)})\n'
            "def sales(rate, region, day): ...\n"
        )
        functions = {"rate": lambda day: day, "sales": lambda rate, region, day: rate}
        run = Run(world, functions, command.request, None).finish(Random(0))
    assert {call.key for call in run.calls} == {1, 2, 3, (1, "eu"), (2, "us"), (3, "us")}


def test_arguments_that_do_not_go_together_are_refused():
    with pytest.raises(UsageError, match="different dimensions"):
        RunRequest(command="get", partition=[{"a": 1}, {"b": 1}]).to_command()
    for text in ("[]", "[1, 2]"):
        with pytest.raises(UsageError, match="not one of objects"):
            RunRequest(command="get", partition=text).to_command()
    with pytest.raises(UsageError, match="needs the name of a task"):
        RunRequest(command="run").to_command()
    with pytest.raises(UsageError, match="only goes with -o url"):
        RunRequest(command="get").to_command(expires="1h")
