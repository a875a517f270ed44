"""Puts an HTTP server under load. It is lean, as it shares the server's cores."""

import itertools
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor


class HttpTarget:
    """A path, and bodies to post there in rotation: JSON values, or the bytes of JPEG files."""

    def __init__(self, address, path, bodies):
        host, port = address.rsplit(":", 1)
        self._address, self._requests = (host, int(port)), []
        for body in bodies:
            is_image = isinstance(body, bytes)
            data = body if is_image else json.dumps(body).encode()
            head = (
                f"POST {path} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {len(data)}\r\n"
                f"Content-Type: {'image/jpeg' if is_image else 'application/json'}\r\n\r\n"
            )
            self._requests.append(head.encode() + data)

    def answers(self):
        with self._connect() as connection:
            return [json.loads(post(connection, request)) for request in self._requests]

    def rate(self, seconds, in_flight):
        """Requests per second, until the last that was sent in time has been answered."""
        rotation, start = itertools.cycle(self._requests), time.perf_counter()

        def send(_):
            answered = 0
            with self._connect() as connection:
                while time.perf_counter() - start < seconds:
                    post(connection, next(rotation))
                    answered += 1
            return answered

        with ThreadPoolExecutor(in_flight) as pool:
            return sum(pool.map(send, range(in_flight))) / (time.perf_counter() - start)

    def _connect(self):
        connection = socket.create_connection(self._address)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection


def post(connection, request):
    def receive():
        if not (data := connection.recv(1 << 20)):
            raise ConnectionError("the server closed the connection")
        return data

    connection.sendall(request)
    reply = receive()
    while b"\r\n\r\n" not in reply:
        reply += receive()
    head, body = reply.split(b"\r\n\r\n", 1)
    size = int(re.search(rb"(?i)content-length: *(\d+)", head)[1])
    while len(body) < size:
        body += receive()
    if not head.startswith(b"HTTP/1.1 200"):
        raise ConnectionError(f"{head.splitlines()[0].decode()}: {body.decode()}")
    return body
