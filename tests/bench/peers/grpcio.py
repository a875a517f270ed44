"""The server that one would write in an afternoon with Python's grpcio."""

from tests.bench.peers.install import INSIDE, Environment
from tests.bench.peers.peer import Peer
from tests.bench.peers.server import free_ports


class Grpcio(Peer):
    method = "/Peer/Predict"

    def start(self):
        environment = Environment("grpcio")
        port, metrics_port = free_ports(2)
        file = self.place(self.model.file, self.folder)
        arguments = [file, port, metrics_port, self.workers, self.batch]
        self.launch(
            environment, [environment.python, INSIDE / "grpcio_server.py", *arguments], port
        )
        self.version = environment.version("grpcio")
        self.settings = f"asyncio on uvloop, tensors as bytes, {self.sizes()}"

    def reload(self, file):
        self.place(file, self.folder)
        self.call("/Peer/Reload", b"")
