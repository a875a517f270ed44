import pytest

from tests.support.fleet import Fleet
from tests.support.modules import Mlp, save_model
from tests.support.s3 import Proxy


@pytest.fixture
def fleet(s3, proxy):
    """Depends on `proxy` so that it stops first."""
    with Fleet(s3) as fleet:
        yield fleet


@pytest.fixture
def proxy(s3):
    with Proxy(s3) as proxy:
        yield proxy


@pytest.fixture
def seed(models):
    """A folder with Mlp(seed=0) as "mlp"."""
    save_model(models / "mlp", Mlp())
    return models
