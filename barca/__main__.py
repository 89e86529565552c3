"""The `barca` command. It hands its work to the resident engine or, with none up, does it here."""

import _signal  # type: ignore[import-not-found]
import os
import sys

from barca.daemon import thin_client


def main() -> None:
    _signal.signal(_signal.SIGTERM, _signal.default_int_handler)
    if not (sys.stdin and sys.stdout and sys.stderr):
        _reopen_closed_streams()
    argv, code = sys.argv[1:], None
    if argv[:1] in (["-v"], ["--verbose"]):
        argv, os.environ["BARCA_LOG_LEVEL"] = argv[1:], "debug"
    here = _stays_here(argv)
    here = here or thin_client.COMPLETING in os.environ
    while code is None or code < 0:
        try:
            if code is None and not here and os.environ.get("BARCA_ENGINE", "") in ("", "on"):
                code = (
                    _follow(argv)
                    if _runs_on_a_server(argv)
                    else thin_client.send(thin_client.engine_socket(), argv)
                )
            if code is None or code < 0:
                from barca.cli.standalone import run

                code = run(argv, code)
        except KeyboardInterrupt:
            code = thin_client.CANCELLED
    os._exit(code)


def _stays_here(argv: list[str]) -> bool:
    command = argv[0] if argv else ""
    return (
        command in ("engine", "doctor", "serve")  # they must work when the engine does not
        or command in ("sql", "debug")  # they use this process's stdin or directory
        or argv[:2] == ["state", "reset"]
        # A server's restart may take this machine's engine with it, and whoever follows a run must last.
        or (command == "logs" and ("-f" in argv or "--follow" in argv) and _names_a_server(argv))
    )


def _runs_on_a_server(argv: list[str]) -> bool:
    return argv[:1] in (["get"], ["run"]) and _names_a_server(argv)


def _names_a_server(argv: list[str]) -> bool:
    return any(word.partition("=")[0] == "--server" for word in argv)


def _follow(argv: list[str]) -> int | None:
    """A runner follows the server's run. If it is lost, this process goes on from its bookmark."""
    bookmark = f"{thin_client.engines_folder()}/{os.getpid()}.{os.urandom(16).hex()}.bookmark"
    os.environ[thin_client.BOOKMARK] = bookmark
    try:
        code = thin_client.send(thin_client.engine_socket(), argv)
        if code == thin_client.LOST:
            from barca.cli.standalone import run

            code = run(argv, None)
        return code
    finally:
        del os.environ[thin_client.BOOKMARK]
        if os.path.exists(bookmark):
            os.unlink(bookmark)


def _reopen_closed_streams() -> None:
    """Or the next file to be opened would get a closed stream's number, and be printed to."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


if __name__ == "__main__":
    main()
