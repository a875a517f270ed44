import pytest
import torch

from tests.support.daemon import Daemon
from tests.support.modules import Gate, Mlp, save_model


@pytest.fixture(autouse=True)
def _no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def serve(models, state):
    """Starts daemons on `models`. One that is still in use at the end must stop cleanly."""
    daemons = []

    def start(*flags, path=models, poll="20ms", **options):
        daemons.append(
            Daemon(path, "--state-dir", state, "--poll-interval", poll, *flags, **options)
        )
        return daemons[-1]

    yield start
    for daemon in daemons:
        if daemon.process.returncode is None:
            daemon.stop()


@pytest.fixture
def daemon(serve, models):
    """Serves Mlp(seed=0) as "mlp"."""
    save_model(models / "mlp", Mlp())
    return serve()


@pytest.fixture
def gate(tmp_path, serve):
    """Depends on `serve` so that it opens before the daemons are stopped."""
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def x():
    return torch.randn(2, 4, generator=torch.Generator().manual_seed(99))
