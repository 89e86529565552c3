"""The server's life: taking its lock and its port, serving, and draining when it is told to stop."""

import asyncio
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import uvicorn

from barca.commands.history import History
from barca.daemon import control
from barca.errors import InfraError, StepFailed
from barca.server.app import make_app
from barca.server.auth import Tokens
from barca.server.queue import Listener, Stop
from barca.server.service import Options, Service
from barca.server.state_dir import StateDir
from barca.settings.config import Settings
from barca.store.ledger.database import translate_errors
from barca.text.formats import count

_CONNECTIONS_SECONDS = 2
_BACKUP_SECONDS = 20


class _Http(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Requests are answered all through a drain, so the signals are not uvicorn's."""
        yield


def serve(settings: Settings, options: Options, say: Callable[[str], None], show: Listener) -> int:
    """Returns the exit code."""
    with ExitStack() as stack:
        home = stack.enter_context(StateDir(settings))
        with translate_errors(f"{settings.root}/.barca"):
            if not options.read_only:
                home.take()
            elif not settings.environ.get("BARCA_TOKEN", "").strip():
                home.make()
            tokens = Tokens(settings)
        listening = stack.enter_context(_listen(options.host, options.port))
        if control.is_private_mode():
            stack.enter_context(_engine_of_its_own())
        service = Service(settings, options, say)
        stack.enter_context(closing(service.book))
        service.queue.listeners.append(show)
        return asyncio.run(_serve(service, home, tokens, listening))


async def _serve(service: Service, home: StateDir, tokens: Tokens, listening: socket.socket) -> int:
    settings, queue, say = service.settings, service.queue, service.say
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    store = settings.remote.artifacts if settings.remote else f"local ({settings.state_folder}/artifacts)"
    say(f"env {settings.env} ({settings.env_source}); artifact store {store}")
    config = uvicorn.Config(
        make_app(service, tokens),
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        headers=[("X-Content-Type-Options", "nosniff")],
        timeout_graceful_shutdown=_CONNECTIONS_SECONDS,
    )
    await service.execute(History(limit=0))  # a ledger that cannot be used ends it here
    await service.start()
    if not service.options.read_only:
        service.in_background(
            home.keep((service.book.restore, service.scheduler.restore, tokens.restore), say)
        )
    if waiting := len(queue.pending) + len(queue.running):
        say(f"resuming {count(waiting, 'queued run')}")
    if queue.paused_at:
        say("the run queue is paused: `barca queue resume --server` starts it")
    http = _Http(config)
    answering = asyncio.create_task(http.serve([listening]))
    say(f"serving on {_url(listening)}/#token={tokens.for_link}")
    code = await _drain(service, (await signals.get()).name, signals)
    queue.end_feeds()
    http.should_exit = True
    await answering
    if settings.remote and not service.options.read_only:
        with suppress(TimeoutError):
            await asyncio.wait_for(service.upkeep(last=True), _BACKUP_SECONDS)
    return code


async def _drain(service: Service, cause: str, signals: asyncio.Queue[signal.Signals]) -> int:
    """Runs that are going get the drain timeout, and then go back in the queue.

    A second signal cancels them.
    """
    queue, say, seconds = service.queue, service.say, service.options.drain_timeout
    service.start_draining()
    if service.options.read_only:
        return 0
    going = count(len(queue.running), "run")
    say(f"{cause}: draining, for up to {seconds:g}s, with {going} going. New runs wait for the next start")
    settled, again = asyncio.create_task(queue.settle()), asyncio.create_task(signals.get())
    await asyncio.wait((settled, again), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    cut = list(queue.running.values())
    for entry in cut:
        if again.done():
            queue.cancel(entry)
        elif not entry.stop:
            queue.stop(entry, Stop.DRAIN)
    forced = again.done() and bool(cut)
    if cut:
        say(
            f"stopping {count(len(cut), 'run')}, " + ("as cancelled" if forced else "to go back in the queue")
        )
    await queue.settle()
    again.cancel()
    say(f"stopped, with {count(len(queue.pending), 'run')} queued")
    return StepFailed.code if forced else 0


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server(
            (host, port), family=family, backlog=1024, dualstack_ipv6=host == "::"
        )
    except (OSError, TypeError) as error:
        raise InfraError(
            f"cannot listen on {host}:{port}: {error}", "Choose another with --port, or --host."
        ) from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits for an ACK
    return listening


def _url(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    host = "127.0.0.1" if host in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _engine_of_its_own() -> Iterator[None]:
    """With BARCA_ENGINE=off the server is the command, so one engine lasts as long as it does."""
    with tempfile.TemporaryDirectory(prefix="barca-", dir="/tmp") as folder:
        os.environ.update(BARCA_ENGINE="on", BARCA_ENGINE_DIR=folder)
        try:
            yield
        finally:
            control.stop()
