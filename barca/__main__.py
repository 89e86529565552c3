"""The `barca` command. It hands its work to the resident engine or, with none up, does it here."""

import _signal  # type: ignore[import-not-found]
import os
import sys

from barca.daemon import thin_client


def main() -> None:
    if sys.argv[1:2] == [thin_client.AS_ENGINE]:
        from barca.cli.resident import serve

        return serve(sys.argv[2:])
    _signal.signal(_signal.SIGTERM, _signal.default_int_handler)
    if not (sys.stdin and sys.stdout and sys.stderr):
        _reopen_closed_streams()
    argv, code = sys.argv[1:], None
    if argv[:1] in (["-v"], ["--verbose"]):
        argv, os.environ["BARCA_LOG_LEVEL"] = argv[1:], "debug"
    here = _stays_here(argv)
    while code is None or code < 0:
        try:
            if code is None and not here and os.environ.get("BARCA_ENGINE", "") in ("", "on"):
                code = _send(argv)
            if code is None or code < 0:
                from barca.cli.standalone import run

                code = run(argv, code)
        except KeyboardInterrupt:
            code = thin_client.CANCELLED
    os._exit(code)


def _stays_here(argv: list[str]) -> bool:
    """Return whether this process executes the command even if an engine is up."""
    command = argv[0] if argv else ""
    follows_logs = command == "logs" and ("-f" in argv or "--follow" in argv)
    return (
        command in ("engine", "doctor", "serve")  # they must work when the engine does not
        or command in ("sql", "debug")  # they use this process's stdin or directory
        or argv[:2] == ["state", "reset"]
        # A server's restart may end this machine's engine, and whoever follows a run must outlast that.
        or (follows_logs and _names_a_server(argv))
        or thin_client.COMPLETING in os.environ
    )


def _send(argv: list[str]) -> int | None:
    """Send the command to the engine. If a runner that follows a server's run is lost, take over from it."""
    follows = argv[:1] in (["get"], ["run"]) and _names_a_server(argv)
    if follows:
        os.environ[thin_client.IDEMPOTENCY_KEY] = os.urandom(16).hex()
    code = thin_client.send(thin_client.engine_socket(), argv)
    if follows and code == thin_client.LOST:
        os.environ[thin_client.RETRY] = "1"
        return None
    return code


def _names_a_server(argv: list[str]) -> bool:
    return any(word.partition("=")[0] == "--server" for word in argv)


def _reopen_closed_streams() -> None:
    """Reopen closed streams, or the next file to be opened would get one's number and be printed to."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


if __name__ == "__main__":
    main()
