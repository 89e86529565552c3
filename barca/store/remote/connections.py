"""Requests to a bucket or a directory, through fsspec, with the caller's credentials.

The storage library retries each HTTP request, so one throttled part does not restart a multipart
upload. An operation that still fails in a way that looks transient is tried up to four times, but
never again once the timeout has passed, and an attempt that takes that long is abandoned. A listing
is complete or an error. A missing or archived object is a `FileNotFoundError`, and any other failure
a `StoreError`.

The libraries read `os.environ` whenever they like: to refresh credentials, or to find a proxy or an
emulator. So from its first connection until `disconnect`, a command's process has the caller's variables.
"""

import errno
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import structs

from barca.errors import InfraError, UsageError
from barca.settings.config import Settings
from barca.settings.remote import PROTOCOLS, Access
from barca.store.redactor import secrets_in
from barca.system.files import StagedFile, write_bytes
from barca.text.redaction import redact

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

T = TypeVar("T")
R = TypeVar("R")
Untracked = Callable[[], AbstractContextManager[Any]]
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
_HTTP_CLIENTS = ("_s3", "_session", "service_client", "credential")
"""Where s3fs, gcsfs and adlfs keep their open sockets."""
_ARCHIVED_CODES = ("InvalidObjectState", "BlobArchived")
_connecting = threading.Lock()
_connections: dict[tuple[str, bool], "_Connection"] = {}
_applied_variables = ExitStack()


class StoreError(InfraError):
    """A store could not be reached, or refused. The message holds no credentials."""

    def __init__(self, message: str, remediation: str = _FIX, unreachable: bool = False) -> None:
        super().__init__(message, remediation)
        self.unreachable = unreachable  # it did not answer, or only with a fault of its own


class Archived(FileNotFoundError):
    """An object is in a storage class that cannot be read until someone restores it."""


class WorkerAccess(Access, frozen=True):
    """Access from a worker, whose requests must not count as reads of the step that is running."""

    untracked: Untracked


def filesystem(url: str, given: Settings | Access) -> tuple[Any, str]:
    """Return an fsspec filesystem that lasts until `disconnect`, and the URL's path in it.

    Its own methods have no deadline, which `call` adds.
    """
    fs = _connection(url, given).fs
    return fs, fs._strip_protocol(url)


def call(url: str, given: Settings | Access, method: str, *arguments: Any, **options: Any) -> Any:
    """Call a filesystem method on a URL, as in `call(url, settings, "ls", detail=False)`."""
    connection = _connection(url, given)
    return connection.request(url, method, connection.fs._strip_protocol(url), *arguments, **options)


def put(source: str | bytes, url: str, given: Settings | Access) -> None:
    """Upload a file, or bytes. The object appears complete or not at all."""
    connection = _connection(url, given)
    path = connection.fs._strip_protocol(url)
    if protocol_of(url) == "file":
        connection.request(url, _write_durably, source, path)
        return
    upload = ("pipe_file", path, source) if isinstance(source, bytes) else ("put_file", source, path)
    try:
        connection.request(url, *upload)
    except Archived:  # Azure refuses to overwrite an archived blob
        connection.request(url, "rm_file", path)
        connection.request(url, *upload)


@contextmanager
def downloaded(url: str, path: str, given: Settings | Access) -> Iterator[StagedFile]:
    """Download an object to a staged file beside `path`, for the caller to check and commit."""
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with StagedFile(path) as staged:
        call(url, given, "get_file", staged.path)
        if not os.path.isfile(staged.path):
            raise StoreError(f"{redact(url)} is a directory", "Remove or rename it.")
        yield staged


def get(url: str, path: str, given: Settings | Access) -> None:
    """Download an object to a file, which appears complete or not at all."""
    with downloaded(url, path, given) as staged:
        staged.commit()


def readable_size(url: str, given: Settings | Access) -> int | None:
    """Return an object's size, or None if it is missing, archived or a folder."""
    try:
        info = call(url, given, "info")
        if info["type"] != "file":
            return None
        if info["size"]:  # each store marks an archived object differently, but all refuse to read it
            call(url, given, "cat_file", start=0, end=1)
    except FileNotFoundError:
        return None
    return int(info["size"])


def sign(url: str, given: Settings | Access, seconds: int, **headers: str) -> str:
    """Return a URL from which anyone can download an object for this many seconds.

    S3 redirects a request that was signed for the wrong region, but a signed link just fails. So the
    bucket is asked for its region, except at another provider for which the user has named one.
    """
    connection = _connection(url, given)
    if protocol_of(url) == "s3":
        is_aws = ".amazonaws.com" in connection.fs.s3.meta.endpoint_url
        if is_aws or not connection.fs.session.get_config_variable("region"):
            connection = _connection(url, given, find_region=True)
    return str(connection.request(url, "sign", connection.fs._strip_protocol(url), seconds, **headers))


def for_worker(settings: Settings, untracked: Untracked) -> Settings:
    """Return settings under which every thread that works on a request does so within `untracked()`."""
    return structs.replace(
        settings, access=WorkerAccess(**structs.asdict(settings.access), untracked=untracked)
    )


def untracked(access: Access) -> AbstractContextManager[Any]:
    """Return the context that a thread enters before it works on a request."""
    return access.untracked() if isinstance(access, WorkerAccess) else nullcontext()


def check(url: str, given: Settings | Access) -> None:
    """Raise unless the bucket can be listed, or the directory could be created. It creates nothing."""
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
    """Import a URL's storage library in advance, which takes half a second. It connects to nothing."""
    import fsspec

    with suppress(ImportError):
        fsspec.get_filesystem_class(protocol_of(url))


def map_concurrently(function: Callable[[T], R], items: Iterable[T], access: Access) -> list[R]:
    """Map a function over items, with as many calls at once as transfers are allowed.

    The first error ends it.
    """
    from concurrent.futures import ThreadPoolExecutor, wait

    def work(item: T) -> R:
        with untracked(access):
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
    """Make every request in progress fail at once."""
    for connection in list(_connections.values()):
        connection.abandon()


def disconnect() -> None:
    """Drop all connections, credentials and variables, since the next command may come from another shell."""
    with _connecting:
        while _connections:
            _connections.popitem()[1].close()
        _applied_variables.close()


class _Connection:
    """A filesystem with an event loop of its own, whose requests have retries and a deadline."""

    def __init__(self, url: str, access: Access, find_region: bool) -> None:
        self._access, self._timeout = access, access.timeout
        self._abandoned = threading.Event()
        self._in_progress: set[Future[Any]] = set()
        options = _options(url, access) | ({"cache_regions": True} if find_region else {})
        self._secrets = [*secrets_in(options), *secrets_in(access.environ)]
        self._loop = None if protocol_of(url) == "file" else _start_loop(access)
        if self._loop:
            options["loop"] = self._loop
        try:
            self.fs = _open(url, options, access)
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
                if _is_archived(error):
                    raise Archived(errno.ENOENT, "The object is archived", redact(url)) from None
                pause = _BACKOFF[attempts - 1] if attempts <= len(_BACKOFF) else self._timeout
                if not _transient(error) or time.monotonic() + pause >= deadline or abandoned.wait(pause):
                    raise self._failure(url, error, attempts) from None

    def abandon(self) -> None:
        abandoned, self._abandoned = self._abandoned, threading.Event()
        abandoned.set()
        for future in list(self._in_progress):
            future.cancel()

    def close(self) -> None:
        self.abandon()
        for client in filter(None, (getattr(self.fs, name, None) for name in _HTTP_CLIENTS)):
            with suppress(Exception):
                self._start(client.close, (), {}).result(1)
        for reference in weakref.getweakrefs(self.fs):
            # The library's finalizer would keep the credentials in memory, and use the stopped loop at exit.
            if isinstance(reference.__callback__, weakref.finalize):
                reference.__callback__.detach()
        self._stop_loop()

    def _stop_loop(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _attempt(self, method: str | Callable[..., Any], arguments: Any, options: Any) -> Any:
        if isinstance(method, str):
            coroutine = self.fs.async_impl and getattr(self.fs, f"_{method}", None)
            method = coroutine or getattr(self.fs, method)
        future = self._start(method, arguments, options)
        self._in_progress.add(future)
        try:
            return future.result(self._timeout)
        except TimeoutError:
            if future.done():
                raise
            raise TimeoutError(f"not done within transfer_timeout ({self._timeout} s)") from None
        finally:
            future.cancel()
            self._in_progress.discard(future)

    def _start(self, method: Callable[..., Any], arguments: Any, options: Any) -> "Future[Any]":
        """Start a coroutine on the loop, or a function in a thread that is left behind if it hangs."""
        from inspect import iscoroutinefunction

        if self._loop and iscoroutinefunction(method):
            import asyncio

            return asyncio.run_coroutine_threadsafe(method(*arguments, **options), self._loop)
        from concurrent.futures import Future, InvalidStateError

        future: Future[Any] = Future()

        def run() -> None:
            with untracked(self._access), suppress(InvalidStateError):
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


def _connection(url: str, given: Settings | Access, find_region: bool = False) -> _Connection:
    access = given if isinstance(given, Access) else given.access
    # An Azure URL may name the account, so each host has a connection of its own.
    name = "file" if protocol_of(url) == "file" else "/".join(url.split("/")[:3])
    with _connecting:
        if (name, find_region) not in _connections:
            _connections[name, find_region] = _Connection(url, access, find_region)
        return _connections[name, find_region]


def _start_loop(access: Access) -> "AbstractEventLoop":
    """Start an event loop in a thread. The one of fsspec never ends, and also carries the user's requests."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(initializer=lambda: untracked(access).__enter__()))
    loop.set_exception_handler(lambda *_: None)  # abandoned requests would log their errors

    def run() -> None:
        with untracked(access):
            loop.run_forever()
            for task in (tasks := asyncio.all_tasks(loop)):
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks, timeout=1))
            loop.close()

    threading.Thread(target=run, daemon=True).start()
    return loop


def _options(url: str, access: Access) -> dict[str, Any]:
    """Merge the storage options of the `FSSPEC_*` variables with Barca's own, which take precedence."""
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
    with ExitStack() as while_connecting:
        # A worker has the caller's variables already, and must keep what the project has made of them.
        if protocol != "file":
            scope = while_connecting if isinstance(access, WorkerAccess) else _applied_variables
            scope.enter_context(_variables(access))
        fs = kind(skip_instance_cache=True, **options)
        if protocol == "s3":
            fs.retries = 1  # s3fs would repeat each of botocore's series of attempts
            # Signing something makes it fetch its credentials now, also those of a role or a login.
            fs.url(f"{url}/-", timeout=access.timeout)
    raise_listing_errors(fs, missing_ok=True)
    return fs


@contextmanager
def _variables(access: Access) -> Iterator[None]:
    """Put the caller's variables into `os.environ`, and take them out again afterwards."""
    environ = access.environ
    if region := environ.get("AWS_REGION"):  # which botocore, unlike Amazon's other tools, does not read
        environ = environ | {"AWS_DEFAULT_REGION": region}
    before = {name: os.environ.get(name) for name in environ if not name.startswith("RAY_")}
    before = {name: value for name, value in before.items() if value != environ[name]}
    os.environ.update({name: environ[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _transient(error: BaseException) -> bool:
    """Return whether a failure is one of the network or the server, which another attempt may not meet."""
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


def _is_archived(error: BaseException | None) -> bool:
    """Look for the store's error code, also in the exception that s3fs or adlfs has translated."""
    while error:
        response = getattr(error, "response", None)
        s3_code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
        if (s3_code or getattr(error, "error_code", None)) in _ARCHIVED_CODES:
            return True
        error = error.__cause__ or error.__context__
    return False


def _write_durably(source: str | bytes, path: str) -> None:
    """Write to a directory store, with a sync, since the local copy may be evicted afterwards."""
    import shutil

    os.makedirs(os.path.dirname(path), exist_ok=True)
    with StagedFile(path) as staged:
        if isinstance(source, bytes):
            write_bytes(staged.path, source)
        else:
            shutil.copyfile(source, staged.path)
        staged.commit(sync=True)


def _check_folder(path: str) -> None:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    os.scandir(path).close()
