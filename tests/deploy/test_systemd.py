import os
import socket
import subprocess
import uuid

import pytest

from tests.support.daemon import until
from tests.support.modules import Mlp, save_model
from tests.support.paths import BIN, ROOT
from tests.support.programs import need


@pytest.mark.parametrize("is_abstract", [False, True])
def test_systemd_hears_of_readiness_and_of_the_stop(serve, models, tmp_path, is_abstract):
    name = f"@torchd-{uuid.uuid4()}" if is_abstract else str(tmp_path / "notify")
    (models / "mlp").mkdir()
    (models / "mlp/model.pt").write_bytes(b"no module")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(name.replace("@", "\0"))
        daemon = serve(ready=False, env=os.environ | {"NOTIFY_SOCKET": name})
        until(lambda: daemon.info("mlp").problem)
        with pytest.raises(BlockingIOError):
            manager.recv(100, socket.MSG_DONTWAIT)
        save_model(models / "mlp", Mlp())
        manager.settimeout(60)
        assert manager.recv(100) == b"READY=1"
        assert daemon.get("/v2/health/ready")[0] == 200
        daemon.stop()
        assert manager.recv(100) == b"STOPPING=1"


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    unit = tmp_path / "torchd.service"
    text = (ROOT / "deploy/systemd/torchd.service").read_text()
    unit.write_text(text.replace("/opt/torchd/bin", str(BIN)))
    analyze = need("systemd-analyze")
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True, check=True)
    assert "torchd.service" not in verified.stderr
    # An exposure of at most 1.5, out of 10.
    subprocess.run([analyze, "security", "--offline=true", "--threshold=15", unit], check=True)
