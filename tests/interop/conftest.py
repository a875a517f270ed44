import pytest

from tests.support.triton import Triton


@pytest.fixture
def connect(serve):
    """Makes stock clients, which are closed before their daemons stop."""
    clients = []

    def make(daemon, kind="grpc"):
        clients.append(Triton(daemon, kind))
        return clients[-1]

    yield make
    for client in clients:
        client.close()
        client.loop.close()
