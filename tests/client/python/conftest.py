import pytest

import torchd
from tests.support.paths import ROOT
from tests.support.wire import protoc


@pytest.fixture(scope="session", autouse=True)
def _schema():
    """What the package's build makes. test_install.py covers that build."""
    target = ROOT / "client/python/src/torchd/_schema.binpb"
    protoc("--include_imports", f"--descriptor_set_out={target}")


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
