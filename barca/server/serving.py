"""Starting and stopping the server: its lock and its port, serving, and draining on a signal."""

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
from barca.server.options import Options
from barca.server.queue import Listener, Stop
from barca.server.service import Service
from barca.server.state_dir import StateDir
from barca.settings.config import Settings
from barca.store.ledger.database import translate_errors
from barca.text.formats import count

_CONNECTIONS_SECONDS = 2
_BACKUP_SECONDS = 20


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the signals to `_serve`, so that requests are answered all through a drain."""
        yield


def serve(settings: Settings, options: Options, log: Callable[[str], None], listener: Listener) -> int:
    """Serve until a signal comes, and return the exit code. `listener` gets the events of every run."""
    with ExitStack() as stack:
        state_dir = stack.enter_context(StateDir(settings))
        with translate_errors(f"{settings.root}/.barca"):
            if not options.read_only:
                state_dir.lock()
            elif not settings.environ.get("BARCA_TOKEN", "").strip():
                state_dir.make()
            tokens = Tokens(settings)
        listening = stack.enter_context(_listen(options.host, options.port))
        if control.is_private_mode():
            stack.enter_context(_private_engine())
        service = Service(settings, options, log)
        stack.enter_context(closing(service.queue_store))
        service.queue.subscribe(listener)
        return asyncio.run(_serve(service, state_dir, tokens, listening))


async def _serve(service: Service, state_dir: StateDir, tokens: Tokens, listening: socket.socket) -> int:
    settings, queue, log = service.settings, service.queue, service.log
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    store = settings.remote.artifacts if settings.remote else f"local ({settings.state_folder}/artifacts)"
    log(f"env {settings.env} ({settings.env_source}); artifact store {store}")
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
    await service.runners.execute(History(limit=0))  # a ledger that cannot be used ends it here
    await service.start()
    if not service.options.read_only:
        service.in_background(
            state_dir.restore_when_deleted(
                (service.queue_store.restore, service.scheduler.restore, tokens.restore), log
            )
        )
    if waiting := len(queue.pending) + len(queue.running):
        log(f"resuming {count(waiting, 'queued run')}")
    if queue.paused_at:
        log("the run queue is paused: `barca queue resume --server` starts it")
    http = _HttpServer(config)
    serving = asyncio.create_task(http.serve([listening]))
    log(f"serving on {_url(listening)}/#token={tokens.for_link}")
    code = await _drain(service, (await signals.get()).name, signals)
    queue.end_streams()
    http.should_exit = True
    await serving
    if settings.remote and not service.options.read_only:
        with suppress(TimeoutError):
            await asyncio.wait_for(service.maintain(last=True), _BACKUP_SECONDS)
    return code


async def _drain(service: Service, cause: str, signals: asyncio.Queue[signal.Signals]) -> int:
    """Give running runs the drain timeout, and then requeue them. A second signal cancels them instead."""
    queue, log, seconds = service.queue, service.log, service.options.drain_timeout
    service.start_draining()
    if service.options.read_only:
        return 0
    running = count(len(queue.running), "run")
    log(f"{cause}: draining, for up to {seconds:g}s, with {running} active. New runs wait for the next start")
    idle, second_signal = asyncio.create_task(queue.wait_until_idle()), asyncio.create_task(signals.get())
    await asyncio.wait((idle, second_signal), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    unfinished = list(queue.running.values())
    for entry in unfinished:
        if second_signal.done():
            queue.cancel(entry)
        elif not entry.stop:
            queue.stop(entry, Stop.DRAIN)
    forced = second_signal.done() and bool(unfinished)
    if unfinished:
        log(
            f"stopping {count(len(unfinished), 'run')}, "
            + ("as cancelled" if forced else "to go back in the queue")
        )
    await queue.wait_until_idle()
    second_signal.cancel()
    log(f"stopped, with {count(len(queue.pending), 'run')} queued")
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
def _private_engine() -> Iterator[None]:
    """Keep one engine for the server's lifetime. With BARCA_ENGINE=off, each call would start its own."""
    with tempfile.TemporaryDirectory(prefix="barca-", dir="/tmp") as folder:
        os.environ.update(BARCA_ENGINE="on", BARCA_ENGINE_DIR=folder)
        try:
            yield
        finally:
            control.stop()
