"""Calls to the engine's runners, from the event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from barca.commands.base import Command
from barca.commands.reports.wording import Document
from barca.daemon.calls import Call
from barca.daemon.rpc import READ_BYTES
from barca.settings.config import Settings

Hear = Callable[[list[Document]], None]
_QUESTIONS_AT_ONCE = 4
"""Each takes a process."""


class RunnerClient:
    def __init__(self, settings: Settings) -> None:
        self._root = settings.root
        self._environ = {name: value for name, value in settings.environ.items() if name != "BARCA_TOKEN"}
        # Named, so that an edit to `default_env` cannot move a live server to another ledger.
        self._flags: dict[str, object] = {"env_flag": settings.env, "served": True}
        self._turns = asyncio.Semaphore(_QUESTIONS_AT_ONCE)

    async def ask(self, question: Command[Any], hear: Hear = lambda _: None) -> Document:
        async with self._turns:
            with await self.call(question) as call:
                return await follow(call, hear)

    async def call(self, question: Command[Any], agent: bool = False, steps: bool = False) -> Call:
        return await asyncio.to_thread(Call, question, self._root, self._environ, self._flags, agent, steps)


async def follow(call: Call, hear: Hear) -> Document:
    loop = asyncio.get_running_loop()
    call.socket.setblocking(False)
    with suppress(ConnectionResetError):
        while data := await loop.sock_recv(call.socket, READ_BYTES):
            hear(call.parse(data))
            await asyncio.sleep(0)  # or a run that never pauses would keep requests waiting
    return call.result()
