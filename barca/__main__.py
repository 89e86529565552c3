"""The `barca` command. It hands its work to the resident engine or, with none up, does it here."""

import _signal  # type: ignore[import-not-found]
import os
import sys

from barca import client


def main() -> None:
    _signal.signal(_signal.SIGTERM, _signal.default_int_handler)
    if not (sys.stdin and sys.stdout and sys.stderr):
        _reopen_closed_streams()
    argv, code = sys.argv[1:], None
    # The first two must work when the engine does not, and the others use this process's stdin or directory.
    here = argv[:1] in (["engine"], ["doctor"], ["sql"], ["debug"]) or argv[:2] == ["state", "reset"]
    # A server may outlive this machine's engine, and so must whoever waits for it.
    here = here or argv[:1] in (["serve"], ["queue"]) or any(word.startswith("--server") for word in argv)
    while code is None or code < 0:
        try:
            if code is None and not here and os.environ.get("BARCA_ENGINE", "") in ("", "on"):
                code = client.send(client.engine_socket(), argv)
            if code is None or code < 0:
                from barca.cli.standalone import run

                code = run(argv, code)
        except KeyboardInterrupt:
            code = client.CANCELLED
    os._exit(code)


def _reopen_closed_streams() -> None:
    """Or the next file to be opened would get a closed stream's number, and be printed to."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


if __name__ == "__main__":
    main()
