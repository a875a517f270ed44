"""KServe's two inference clients."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

from tests.support.modules import Mlp, save_model


def test_both_clients_with_raw_and_with_typed_tensors(serve, models, x):
    save_model(models / "mlp", Mlp())
    save_model(models / "off", Mlp())
    daemon = serve()
    daemon.ctl("unload", "off")
    script = Path(__file__).with_name("kserve_user.py")
    arguments = [daemon.address, f"http://{daemon.http_address}", json.dumps(x.tolist())]
    printed = subprocess.check_output(
        [sys.executable, script, *arguments], env=os.environ | {"no_proxy": "*"}
    )
    got = json.loads(printed.splitlines()[-1])
    assert got["health"] == [True] * 6
    assert got["unloaded"] == [False] * 2
    assert [request_id for request_id, _ in got["answers"]] == ["7"] * 4
    for _, answer in got["answers"]:
        assert_close(torch.tensor(answer), Mlp()(x))
    assert ["no input 'y'" in refusal for refusal in got["refusals"]] == [True] * 2
