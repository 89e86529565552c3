"""What Ray runs in place of its worker command on Linux: it asks the engine to fork the worker.

A fork of a process that has imported Ray starts in a tenth of the time, and the engine, as the worker's
ancestor, learns how it ended. This script stays for as long as the worker does, so that Ray and the engine
each notice when the other is gone. It runs as a file, and starts without importing Barca.
"""

import _socket
import marshal
import os
import sys

FORK_SOCKET_VARIABLE = "RAY_BARCA_FORK_SOCKET"


def main() -> None:
    script = next(argument for argument in sys.argv[1:] if argument.endswith(".py"))
    arguments = sys.argv[sys.argv.index(script) + 1 :]
    if any(
        argument.startswith(("--serialized-runtime-env-context", "--worker-type")) for argument in arguments
    ):
        rays_own = os.path.join(os.path.dirname(script), "setup_worker.py")
        os.execv(sys.executable, [sys.executable, rays_own, *sys.argv[1:]])
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(os.environ[FORK_SOCKET_VARIABLE])
    request = marshal.dumps((arguments, dict(os.environ)))
    connection.sendall(len(request).to_bytes(4) + request)
    pid = int.from_bytes(connection.recv(8))
    try:
        engine_saw_it_end = connection.recv(1)
    except OSError:
        engine_saw_it_end = b""
    if pid and not engine_saw_it_end:
        from barca.system.process_tree import kill_tree

        kill_tree(pid)
    os._exit(0)  # a normal exit takes 2 ms


if __name__ == "__main__":
    main()
