import contextlib
import itertools
import os

import pytest
import torch

from tests.support.daemon import Daemon, until
from tests.support.modules import Gate, Gated, Mlp, save_model
from tests.support.paths import ROOT
from tests.support.sanitizers import SANITIZED
from tests.support.sharing import SharedDaemon
from tests.support.wire import protoc

ONLY_WITH_ALL = {"gigabytes", "kubernetes", "soak"}
NUMBERS = itertools.count(1)


def pytest_addoption(parser):
    marks = ", ".join(sorted(ONLY_WITH_ALL))
    parser.addoption("--all", action="store_true", help=f"also run the tests marked {marks}")
    parser.addoption("--device", help="run only the tests that take a device, on this one")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if config.getoption("--device") and "device" not in item.fixturenames:
            return True
        return not config.getoption("--all") and any(map(item.get_closest_marker, ONLY_WITH_ALL))

    left_out = list(filter(is_left_out, items))
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    if (config.getoption("--device") or "").startswith("cuda") and not torch.cuda.is_available():
        raise pytest.UsageError(f"--device: PyTorch {torch.__version__} sees no GPU")
    # The cores are shared, so no OpenMP thread may spin while it waits, here or in a daemon.
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if not hasattr(config, "workerinput"):  # once, before any worker starts
        write_schema()


def write_schema():
    """What the Python package's build makes. test_client_install.py covers that build."""
    target = ROOT / "client/python/src/torchd/_schema.binpb"
    protoc("--include_imports", f"--descriptor_set_out={target}")


@pytest.fixture(autouse=True)
def _no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True, scope="session")
def reports(tmp_path_factory):
    """Where sanitizers write, so that a program whose exit no test looks at is heard too."""
    folder = tmp_path_factory.mktemp("reports")
    if SANITIZED:
        os.environ["ASAN_OPTIONS"] = f"{os.environ.get('ASAN_OPTIONS', '')}:log_path={folder}/pid"
    yield folder
    assert_no_report(folder)


def assert_no_report(folder):
    text = ""
    for file in folder.iterdir():
        text += file.read_text(errors="replace")
        file.unlink()
    assert "SUMMARY: " not in text, text


@pytest.fixture(autouse=True)
def _no_report(reports):
    yield
    assert_no_report(reports)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.support.s3 import S3  # here, so that the other tests run without botocore

    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def device(pytestconfig):
    """What a model's config gives as its `device`."""
    return pytestconfig.getoption("--device") or "cpu"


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
def m():
    """A model name that no other test has."""
    return f"m{next(NUMBERS):04}"


@pytest.fixture(scope="module")
def shared_daemons():
    """By their flags. They must stop cleanly after the file's last test."""
    daemons = {}
    yield daemons
    with contextlib.ExitStack() as stack:
        for daemon in daemons.values():
            stack.callback(daemon.stop)


@pytest.fixture
def share(shared_daemons, models, m, tmp_path_factory):
    """Like `serve`, but serves only `models / m`, on a daemon that the file's tests use in turn.

    It is for tests that look at nothing but their own model.
    """
    taken = {}

    def take(*flags, poll="20ms", ready=True):
        key = poll, *flags
        daemon = taken[key] = shared_daemons.pop(key, None) or SharedDaemon(
            tmp_path_factory.mktemp("shared"), *key
        )
        daemon.take(models / m, ready)
        return daemon

    yield take
    for key, daemon in taken.items():
        try:
            daemon.clear()
        except Exception as error:
            daemon.kill()
            raise AssertionError(f"the shared daemon is broken:\n{daemon.log()}") from error
        shared_daemons[key] = daemon


@pytest.fixture
def shared(share, models, m):
    """A shared daemon that serves Mlp(seed=0) as `m`."""
    save_model(models / m, Mlp())
    return share()


@pytest.fixture
def gate(tmp_path, serve):
    """Depends on `serve` so that it opens before the daemons are stopped."""
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def x():
    return torch.randn(2, 4, generator=torch.Generator().manual_seed(99))


@pytest.fixture
def serve_busy(serve, models, gate, x):
    """Serves `module` as "m" on one worker, which is busy until the gate opens.

    With None, the folder has its module already.
    """

    def start(module, config, *flags):
        save_model(models / "gated", Gated())
        if module is not None:
            save_model(models / "m", module)
        (models / "m/torchd.yaml").write_text(config)
        daemon = serve("--workers", "1", *flags)
        daemon.blocker = daemon.call("gated", {"x": x, "gate": gate.path})
        until(gate.entered)
        return daemon

    return start
