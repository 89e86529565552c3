"""The one request of `get` and `run` that the CLI, the Python API and HTTP share."""

import ast
import inspect

import msgspec
import pytest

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


def test_arguments_that_do_not_go_together_are_refused():
    with pytest.raises(UsageError, match="needs the name of a task"):
        RunRequest(command="run").to_command()
    with pytest.raises(UsageError, match="only goes with -o url"):
        RunRequest(command="get").to_command(expires="1h")
