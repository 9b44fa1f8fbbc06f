"""The ports that the tests' jobs meet at."""

import socket

import pytest

from jobs.ports import reserve_port


def test_a_reserved_port_stays_taken_and_a_server_can_listen_there_again_and_again():
    first = reserve_port(2)
    for port in [first, first + 1] * 2:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)) as client:
            assert client.getpeername()[1] == port
