"""Stands in for `python SCRIPT ARGUMENTS`: asks the fork server to run the script, and exits when the fork does.

It is run as a file, with no site packages, so that it starts in milliseconds.
"""

import marshal
import os
import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(sys.argv[1])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(marshal.dumps((sys.argv[2:], dict(os.environ), os.getcwd())))  # noqa: PTH109
        server.shutdown(socket.SHUT_WR)
        os.dup2(server.fileno(), 0)
        os.execv("/bin/sh", ["sh", "-c", "read nothing; exit 0"])  # some twenty of these wait, and a shell is smaller
