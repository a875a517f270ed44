"""A TCP relay on loopback, to see what really crosses the wire."""

import contextlib
import select
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    """Counts bytes. It breaks its first connection at a reply that holds `cut_at_reply`."""

    def __init__(self, target, cut_at_reply=None):
        super().__init__(("127.0.0.1", 0), None)
        self.target = ("127.0.0.1", int(target.rsplit(":", 1)[1]))
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.cut_at_reply = cut_at_reply
        self.sent = self.received = self.connections = 0
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, _address):
        self.connections += 1
        cut = self.cut_at_reply if self.connections == 1 else None
        with socket.create_connection(self.target) as server, contextlib.suppress(ConnectionError):
            while True:
                source = select.select([client, server], [], [])[0][-1]
                data = source.recv(2**20)
                if not data or (cut and source is server and cut in data):
                    return
                if source is client:
                    self.sent += len(data)
                else:
                    self.received += len(data)
                (server if source is client else client).sendall(data)
