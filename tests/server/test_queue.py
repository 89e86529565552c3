"""The queue at awkward moments, with the test in the runners' place."""

import asyncio
import json
import socket

import pytest

from barca.commands.run import RunCommand
from barca.errors import Cancelled
from barca.planner.scope import Request
from barca.server import queue
from barca.server.queue_store import QueueStore

COMMAND = RunCommand(request=Request(command="run", targets=["publish"]))


class Runner:
    def __init__(self, attempt):
        self.attempt, self.cancelled = attempt, False
        self.socket, self.theirs = socket.socketpair()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        self.theirs.close()

    def cancel(self):
        self.cancelled = True
        self.theirs.close()

    hang_up = cancel
    parse = staticmethod(json.loads)

    def result(self):
        if self.cancelled:
            raise Cancelled
        return {"status": "success"}


class Server:
    def __init__(self, folder):
        self.queue_store, self.runners, self.said = (
            QueueStore(str(folder / "queue.db"), read_only=False),
            [],
            [],
        )
        self.environ = {}
        self.queue = queue.Queue(self.queue_store, self, str(folder), 1, None, self.said.append)
        self.queue.resume()

    async def start(self, command, *_):
        self.runners.append(Runner(command.attempt))
        return self.runners[-1]

    async def execute(self, close_run):
        return close_run.status

    async def runner(self, number=0):
        await until(lambda: len(self.runners) > number)
        return self.runners[number]

    async def drain(self):
        self.queue.draining = True
        for entry in self.queue.running.values():
            self.queue.stop(entry, queue.Stop.DRAIN)
        await self.queue.wait_until_idle()

    def fill_the_disk(self, full=True):
        self.queue_store._database.execute(f"PRAGMA query_only = {full}")


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.mark.parametrize("made_progress", [False, True])
def test_a_drain_does_not_excuse_a_task_that_an_earlier_kill_interrupted(tmp_path, made_progress):
    async def story():
        killed = Server(tmp_path)
        killed.queue.submit(COMMAND, [])
        await killed.runner()

        drained = Server(tmp_path)
        runner, (entry,) = await drained.runner(), drained.queue.running.values()
        if made_progress:
            runner.theirs.send(b'[{"type": "running"}]')
            await until(lambda: entry.progress)
        await drained.drain()
        await Server(tmp_path).drain()  # before it starts anything

        attempt = (await Server(tmp_path).runner()).attempt
        assert (attempt.number, attempt.drained) == (3, made_progress)

    asyncio.run(story())


def test_a_full_disk_holds_the_queue_up_and_a_run_can_still_be_cancelled(tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "_RETRY_SECONDS", 0.001)

    async def story():
        server = Server(tmp_path)
        first, second = (server.queue.submit(COMMAND, []) for _ in range(2))
        runner = await server.runner()
        server.fill_the_disk()
        server.queue.cancel(first)
        await until(lambda: any("the queue waits" in line for line in server.said))
        assert runner.cancelled and list(server.queue.pending) == [second.run_id]

        server.fill_the_disk(False)
        (await server.runner(1)).theirs.close()
        await server.queue.wait_until_idle()
        ends = [server.queue_store.outcome(each.run_id)["status"] for each in (first, second)]
        assert (ends, server.queue_store.runs()) == (["cancelled", "success"], [])

    asyncio.run(story())
