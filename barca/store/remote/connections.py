"""Requests to a bucket or a directory.

The storage library retries each HTTP request, so one throttled part does not restart a multipart
upload. An operation that still fails in a way that looks transient is tried up to four times, but
never again once the timeout has passed, and an attempt that takes that long is abandoned. A listing
is whole or an error. A missing object is a `FileNotFoundError`, and any other failure a `StoreError`.
"""

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from barca.errors import InfraError, UsageError
from barca.settings.config import Settings
from barca.settings.remote import PROTOCOLS, Access
from barca.store.redactor import secrets_in
from barca.text.redaction import redact

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

T = TypeVar("T")
R = TypeVar("R")
_BACKOFF = (0.5, 1, 2)
_S3_RETRIES = {"mode": "standard", "total_max_attempts": 5}
_EXTRAS = {"gcs": "gcs", "abfs": "azure"}
_LIBRARIES = {"gcs": "gcsfs", "azure": "adlfs"}
"""Named in place of the extra, since `barca` on PyPI is another project."""
_TRANSIENT_NAME = "Connect|Timeout|Payload|IncompleteRead|HTTPClient|ResponseParser|ServiceRe|Disconnected"
_FIX = (
    "Check the URI, that the bucket exists (Barca never creates it), the endpoint and the credentials. "
    "BARCA_REMOTE=off runs one command without the store."
)
_connecting = threading.Lock()
_connections: dict[str, "_Connection"] = {}
unobserved: Callable[[], AbstractContextManager[Any]] = nullcontext
"""Every thread that works for a request does so within this. A worker sets it."""


class StoreError(InfraError):
    """A store could not be reached, or refused. The message holds no credentials."""

    def __init__(self, message: str, remediation: str = _FIX, unreachable: bool = False) -> None:
        super().__init__(message, remediation)
        self.unreachable = unreachable  # it did not answer, or only with a fault of its own


def filesystem(url: str, given: Settings | Access) -> tuple[Any, str]:
    """An fsspec filesystem that lasts until `disconnect`, and the path in it.

    Its own methods have no deadline, which `call` adds.
    """
    fs = _connection(url, given).fs
    return fs, fs._strip_protocol(url)


def call(url: str, given: Settings | Access, method: str, *arguments: Any, **options: Any) -> Any:
    """A filesystem method on this URL, as in `call(url, settings, "ls", detail=False)`."""
    connection = _connection(url, given)
    return connection.request(url, method, connection.fs._strip_protocol(url), *arguments, **options)


def put(source: str | bytes, url: str, given: Settings | Access) -> None:
    """Uploads a file, or bytes. The object appears whole or not at all."""
    connection = _connection(url, given)
    path = connection.fs._strip_protocol(url)
    upload = ("pipe_file", path, source) if isinstance(source, bytes) else ("put_file", source, path)
    if protocol_of(url) != "file":
        connection.request(url, *upload)
        return
    with _staged(path, lambda *names: connection.request(url, os.replace, *names)) as staged:
        connection.request(url, _write_durably, source, staged)


def get(url: str, path: str, given: Settings | Access, accept: Callable[[str], None] | None = None) -> None:
    """Downloads a file, which appears whole or not at all. `accept` sees it first, and may raise."""
    connection = _connection(url, given)
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with _staged(path, os.replace) as staged:
        connection.request(url, "get_file", connection.fs._strip_protocol(url), staged)
        if not os.path.isfile(staged):
            raise StoreError(f"{redact(url)} is a directory", "Remove or rename it.")
        if accept:
            accept(staged)


def check(url: str, given: Settings | Access) -> None:
    """Raises unless the bucket can be listed, or the directory could be made. It creates nothing."""
    connection = _connection(url, given)
    path = connection.fs._strip_protocol(url)
    bucket, _, prefix = path.partition("/")
    try:
        if protocol_of(url) == "file":
            connection.request(url, _check_folder, path)
        elif protocol_of(url) == "s3":
            connection.request(url, "call_s3", "list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
        else:
            connection.request(url, "ls", bucket)
    except FileNotFoundError:
        raise StoreError(f"cannot use {redact(url)}: the bucket `{bucket}` does not exist") from None


def raise_listing_errors(fs: Any, missing_ok: bool) -> None:
    """Make `find` and `glob` of this filesystem raise where fsspec takes an error for an empty folder."""

    def on_error(error: OSError) -> None:
        if not (missing_ok and isinstance(error, FileNotFoundError)):
            raise error

    walk = "_walk" if fs.async_impl else "walk"
    setattr(fs, walk, partial(getattr(fs, walk), on_error=on_error))


def import_library(url: str) -> None:
    """Ahead of need, since it takes half a second. It makes no connection and reads no credentials."""
    import fsspec

    with suppress(ImportError):
        fsspec.get_filesystem_class(protocol_of(url))


def each(function: Callable[[T], R], items: Iterable[T], access: Access) -> list[R]:
    """`map`, with as many calls at once as transfers may be in flight. The first error ends it."""
    from concurrent.futures import ThreadPoolExecutor, wait

    def work(item: T) -> R:
        with unobserved():
            return function(item)

    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(access.concurrency) as pool:
        futures: list[Future[R]] = []
        try:
            futures += (pool.submit(work, item) for item in items)
            return [future.result() for future in futures]
        except BaseException:
            started = [future for future in futures if not future.cancel()]
            while wait(started, 0.05).not_done:
                abandon()
            raise


def abandon() -> None:
    """Makes every request that is under way fail at once."""
    for connection in list(_connections.values()):
        connection.abandon()


def disconnect() -> None:
    """Leaves no connection or credential behind: the next command may be another shell's."""
    with _connecting:
        while _connections:
            _connections.popitem()[1].close()


class _Connection:
    def __init__(self, url: str, access: Access) -> None:
        self._timeout = access.timeout
        self._abandoned = threading.Event()
        self._under_way: set[Future[Any]] = set()
        options = _options(url, access)
        self._secrets = [*secrets_in(options), *secrets_in(access.environ)]
        self._loop = None if protocol_of(url) == "file" else _start_loop()
        try:
            self.fs = _open(url, options | ({"loop": self._loop} if self._loop else {}), access)
        except BaseException as error:
            self._stop_loop()
            if isinstance(error, UsageError | KeyboardInterrupt):
                raise
            raise self._failure(url, error, 1) from None

    def request(self, url: str, method: str | Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        abandoned, deadline, attempts = self._abandoned, time.monotonic() + self._timeout, 0
        while True:
            attempts += 1
            try:
                return self._attempt(method, arguments, options)
            except FileNotFoundError:
                raise FileNotFoundError(errno.ENOENT, "No such object", redact(url)) from None
            except Exception as error:
                pause = _BACKOFF[attempts - 1] if attempts <= len(_BACKOFF) else self._timeout
                if not _transient(error) or time.monotonic() + pause >= deadline or abandoned.wait(pause):
                    raise self._failure(url, error, attempts) from None

    def abandon(self) -> None:
        abandoned, self._abandoned = self._abandoned, threading.Event()
        abandoned.set()
        for future in list(self._under_way):
            future.cancel()

    def close(self) -> None:
        self.abandon()
        if client := getattr(self.fs, "_s3", None):
            with suppress(Exception):
                self._start(client.close, (), {}).result(1)
        self._stop_loop()

    def _stop_loop(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _attempt(self, method: str | Callable[..., Any], arguments: Any, options: Any) -> Any:
        if isinstance(method, str):
            coroutine = self.fs.async_impl and getattr(self.fs, f"_{method}", None)
            method = coroutine or getattr(self.fs, method)
        future = self._start(method, arguments, options)
        self._under_way.add(future)
        try:
            return future.result(self._timeout)
        except TimeoutError:
            if future.done():
                raise
            raise TimeoutError(f"not done within transfer_timeout ({self._timeout} s)") from None
        finally:
            future.cancel()
            self._under_way.discard(future)

    def _start(self, method: Callable[..., Any], arguments: Any, options: Any) -> "Future[Any]":
        """A coroutine can be cancelled. Anything else gets a thread, to be left behind if a mount hangs."""
        from inspect import iscoroutinefunction

        if self._loop and iscoroutinefunction(method):
            import asyncio

            return asyncio.run_coroutine_threadsafe(method(*arguments, **options), self._loop)
        from concurrent.futures import Future, InvalidStateError

        future: Future[Any] = Future()

        def run() -> None:
            with unobserved(), suppress(InvalidStateError):
                try:
                    result = method(*arguments, **options)
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)

        threading.Thread(target=run, daemon=True).start()
        return future

    def _failure(self, url: str, error: BaseException, attempts: int) -> StoreError:
        tries = f" ({attempts} attempts)" if attempts > 1 else ""
        message = redact(f"cannot use {url}{tries}: {type(error).__name__}: {error}", self._secrets)
        if isinstance(error, IsADirectoryError):
            return StoreError(message, "Remove or rename the directory that is in the object's place.")
        return StoreError(message, unreachable=_transient(error))


def protocol_of(url: str) -> str:
    scheme, is_url, _ = url.partition("://")
    return PROTOCOLS.get(scheme, scheme) if is_url else "file"


def _connection(url: str, given: Settings | Access) -> _Connection:
    access = given if isinstance(given, Access) else given.access
    # An Azure URL may name the account, so each host has a connection of its own.
    name = "file" if protocol_of(url) == "file" else "/".join(url.split("/")[:3])
    with _connecting:
        if name not in _connections:
            _connections[name] = _Connection(url, access)
        return _connections[name]


def _start_loop() -> "AbstractEventLoop":
    """Not fsspec's own, which never ends and also carries the requests of the user's code."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(initializer=lambda: unobserved().__enter__()))
    loop.set_exception_handler(lambda *_: None)  # what an abandoned request has to say is of no use

    def run() -> None:
        with unobserved():
            loop.run_forever()
            for task in (tasks := asyncio.all_tasks(loop)):
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks, timeout=1))
            loop.close()

    threading.Thread(target=run, daemon=True).start()
    return loop


def _options(url: str, access: Access) -> dict[str, Any]:
    from fsspec.config import set_conf_env

    protocol = protocol_of(url)
    options: dict[str, Any] = {}
    variables: dict[str, dict[str, Any]] = {}
    set_conf_env(variables, {k: v for k, v in access.environ.items() if v and k.startswith("FSSPEC_")})
    for name, given in variables.items():
        if PROTOCOLS.get(name, name) == protocol:
            options |= given
    return options | access.options.get(protocol, {})


def _open(url: str, options: dict[str, Any], access: Access) -> Any:
    import fsspec

    protocol = protocol_of(url)
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(protocol)
        raise UsageError(
            f"cannot use {redact(url)}: "
            + (f"Barca's `{extra}` extra is not installed" if extra else str(error)),
            f"Run `pip install {_LIBRARIES[extra]}`." if extra else "Use s3://, gs://, abfs:// or a path.",
        ) from None
    # A remembered listing would hide what another machine wrote.
    options = kind._get_kwargs_from_urls(url) | options | {"use_listings_cache": False}
    if protocol == "s3":
        config = {"retries": _S3_RETRIES.copy(), "max_pool_connections": max(10, access.concurrency)}
        config["signature_version"] = "s3v4"
        options.setdefault("max_concurrency", 4)  # parts of one file, each held in memory
        options["config_kwargs"] = config | options.get("config_kwargs", {})
    with _environment(access.environ):
        fs = kind(skip_instance_cache=True, **options)
        if protocol == "s3":
            fs.retries = 1  # s3fs would repeat each of botocore's series of attempts
            # Signing something makes it fetch its credentials now, also those of a role or a login.
            fs.url(f"{url}/-", timeout=access.timeout)
    raise_listing_errors(fs, missing_ok=True)
    return fs


@contextmanager
def _environment(environ: dict[str, str]) -> Iterator[None]:
    """The libraries take credentials from `os.environ`, which in a runner is not the caller's."""
    before = {name: os.environ.get(name) for name in environ if not name.startswith("RAY_")}
    before = {name: value for name, value in before.items() if value != environ[name]}
    os.environ.update({name: environ[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _transient(error: BaseException) -> bool:
    cause = error.__cause__ or error
    if any(re.search(_TRANSIENT_NAME, kind.__name__) for one in (error, cause) for kind in type(one).__mro__):
        return True
    response = getattr(cause, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        status = 408 if response.get("Error", {}).get("Code") == "RequestTimeout" else status
    else:
        status = getattr(cause, "status_code", None) or getattr(cause, "code", None)
    return isinstance(status, int) and (status >= 500 or status in (408, 429))


@contextmanager
def _staged(path: str, rename: Callable[[str, str], object]) -> Iterator[str]:
    staged = f"{os.path.dirname(path) or '.'}/{os.urandom(8).hex()}.{os.getpid()}.partial"
    try:
        yield staged
        rename(staged, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(staged)
        raise


def _write_durably(source: str | bytes, path: str) -> None:
    """Synced, since the local copy may be evicted once the store has confirmed this one."""
    import shutil

    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        if isinstance(source, bytes):
            file.write(source)
        else:
            with open(source, "rb") as original:
                shutil.copyfileobj(original, file, 1 << 20)
        file.flush()
        os.fsync(file.fileno())


def _check_folder(path: str) -> None:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    os.scandir(path).close()
