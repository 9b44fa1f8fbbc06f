"""Ports of loopback for servers that start later, and that must be told their port.

A port that is probed and let go can be taken meanwhile by a job that runs beside. So these stay bound, without
listening, until this process ends. Linux then gives them to no bind of port 0 and to no outgoing connection, while a
server that names one and sets SO_REUSEADDR can listen there, as torch's, Python's and Rust's do.
"""

import contextlib
import socket

_held: list[socket.socket] = []


def _hold(port: int) -> int:
    holder = socket.socket()
    _held.append(holder)
    holder.bind(("127.0.0.1", port))
    # Only after the bind, which so fails on a port that is held already.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder.getsockname()[1]


def reserve_port(count: int = 1) -> int:
    """The first of `count` ports in a row."""
    while True:
        first = _hold(0)
        with contextlib.suppress(OSError):
            for port in range(first + 1, first + count):
                _hold(port)
            return first
