"""What Ray runs in place of its runtime environment agent: it starts that agent for the first request.

The agent takes half a second to start and 60 MB, and only a step's own Ray tasks need it. This script runs
as a file. Its arguments are the address to listen on, and then the agent's own script and arguments.
"""

import os
import runpy
import select
import socket
import sys
from typing import Any


def main() -> None:
    _, host, port, *sys.argv = sys.argv
    listener = socket.create_server((host, int(port)), backlog=1024)
    if listener not in select.select([listener, sys.stdin], [], [])[0]:
        return  # the raylet has ended
    bind = socket.socket.bind

    def take_over_listener(self: socket.socket, address: Any) -> None:
        """Give the agent the open socket, with its waiting request. The port is never free for others."""
        if address[:2] == listener.getsockname():
            os.dup2(listener.fileno(), self.fileno(), inheritable=False)
        else:
            bind(self, address)

    socket.socket.bind = take_over_listener  # type: ignore[method-assign,assignment]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
