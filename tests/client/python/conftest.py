import pytest

import torchd


@pytest.fixture
def connect():
    """Makes clients of a daemon or a relay."""
    clients = []

    def make(server, **options):
        clients.append(torchd.Client(server.address, **options))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def client(daemon, connect):
    return connect(daemon)
