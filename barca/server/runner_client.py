"""Executing commands in the engine's runners (`barca.daemon.rpc`), without blocking the event loop."""

import asyncio
import pickle
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from barca.commands.base import Command, Report
from barca.commands.report import Document
from barca.daemon import rpc
from barca.settings.config import Settings

OnEvents = Callable[[list[Document]], None]
_COMMANDS_AT_ONCE = 4
"""The limit for one client. Each command takes a process."""


class RunnerClient:
    def __init__(self, settings: Settings) -> None:
        self._root = settings.root
        self.environ = {name: value for name, value in settings.environ.items() if name != "BARCA_TOKEN"}
        # Named in each call, so that an edit to `default_env` cannot move a live server to another ledger.
        self._env = settings.env
        self._slots = asyncio.Semaphore(_COMMANDS_AT_ONCE)

    async def execute(self, command: Command[Report], on_events: OnEvents = lambda _: None) -> Report:
        """Execute a command that runs no step, and return its report."""
        return command.parse_report(await self.execute_json(command, on_events))

    async def execute_json(self, command: Command[Any], on_events: OnEvents = lambda _: None) -> Document:
        """Like `execute`, for a report that is only passed on, and so is left as JSON data."""
        async with self._slots:
            with await self.start(command) as call:
                return await follow(call, on_events)

    async def start(self, command: Command[Any], agent: bool = False, steps: bool = False) -> rpc.Call:
        """Hand the command to a runner. `agent` and `steps` ask for a line, and an event, for each step."""
        arguments = pickle.dumps(command), self._env, agent, steps
        return await asyncio.to_thread(self._send, arguments)

    def _send(self, arguments: object) -> rpc.Call:
        call = rpc.Call(rpc.COMMAND, arguments, self._root, self.environ)
        try:
            call.send_to_engine()
        except BaseException:
            call.close()
            raise
        return call


async def follow(call: rpc.Call, on_events: OnEvents) -> Document:
    """Pass on the call's events as they come, and return its report."""
    loop = asyncio.get_running_loop()
    call.socket.setblocking(False)
    with suppress(ConnectionResetError):
        while data := await loop.sock_recv(cast(socket.socket, call.socket), rpc.READ_BYTES):
            on_events(call.parse(data))
            await asyncio.sleep(0)  # or a run that never pauses would keep HTTP requests waiting
    return call.result()
