"""The `barca` command. It hands its work to the resident engine or, with none up, does it here."""

import os
import sys

from barca import client


def main() -> None:
    argv, code = sys.argv[1:], None
    # The first two must work when the engine does not, and a runner has no stdin for the third to ask on.
    here = argv[:1] in (["engine"], ["doctor"]) or argv[:2] == ["state", "reset"]
    if not here and os.environ.get("BARCA_ENGINE", "") in ("", "on"):
        code = client.send(client.engine_socket(), argv)
    if code is None or code < 0:
        from barca.cli.standalone import run

        code = run(argv, code)
    os._exit(code)


if __name__ == "__main__":
    main()
