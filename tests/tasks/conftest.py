import pytest

import torchd


@pytest.fixture
def connect(serve):
    """Makes Python clients, which are closed before their daemons stop."""
    clients = []

    def make(daemon):
        clients.append(torchd.Client(daemon.address))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def ask(share, connect, m):
    """Serves `models / m` at the first call, and calls one of its methods."""
    clients = []

    def call(method=None, **inputs):
        if not clients:
            clients.append(connect(share()))
        return clients[0].predict(m, method=method, **inputs)

    return call
