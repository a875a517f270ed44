import contextlib
import os
import sys

import pytest

from tests.manual.reader import Reader
from tests.support.paths import BIN, ROOT


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """Starts in the checkout, with the programs on its PATH. Its daemons must stop cleanly."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("TORCHD_POLL_INTERVAL", "50ms")
    monkeypatch.chdir(ROOT)
    reader = Reader(monkeypatch)
    yield reader
    sys.modules.pop("train", None)  # the example's script, from this test's copy
    with contextlib.ExitStack() as stack:
        for daemon in reader.daemons:
            stack.callback(daemon.stop)
