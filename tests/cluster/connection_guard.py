"""Copied into place as `sitecustomize`, so that every Python process of a test runs it.

It records each address that the process looks up, connects or sends to, and stops the attempt
before the system call unless the address is 127.0.0.1.
"""

import os
import sys

RECORD = os.environ["CONNECTION_RECORD"]
OWN = ("127.0.0.1", "localhost", None)


def note(verdict, detail):
    descriptor = os.open(RECORD, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{verdict} {os.getpid()} {detail}\n".encode())
    os.close(descriptor)


def audit(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        if not isinstance(arguments[1], tuple):
            return  # A Unix socket.
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in OWN:
        note("stopped", f"{event} {host} in {sys.orig_argv[:4]}")
        raise PermissionError(f"the test lets nothing reach {host}")
    note("allowed", f"{event} {host}")


sys.addaudithook(audit)
note("watching", "")
os.register_at_fork(after_in_child=lambda: note("watching", ""))
