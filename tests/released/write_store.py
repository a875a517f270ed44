"""Writes a store that uses every part of the format: python -m tests.released.write_store NAME"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from tests.support.daemon import Daemon
from tests.support.paths import EXAMPLE

CONFIG = """
batching: {max_size: 4, max_wait: 1ms}
max_run_memory: 64MiB
keep_warm: 2
samples: [{x: sample.json}]
auto_rollback: {}
"""
PBTXT = """
backend: "pytorch"
max_batch_size: 4
input {name: "x" data_type: TYPE_FP32 dims: 64}
output {name: "digit" data_type: TYPE_INT64 dims: 1 reshape {}}
version_policy {all {}}
"""


def write_models(models):
    shutil.copytree(EXAMPLE / "digits", models / "digits")
    (models / "digits/torchd.yaml").write_text(CONFIG)
    for name in ("unloaded", "deleted"):
        (models / name).mkdir()
        shutil.copy(EXAMPLE / "digits/model.pt", models / name)
    for number in ("2", "5"):
        (models / "numbered" / number).mkdir(parents=True)
        shutil.copy(EXAMPLE / "digits/model.pt", models / "numbered" / number)
    (models / "numbered/config.pbtxt").write_text(PBTXT)


def change(daemon, scratch):
    final = safetensors.torch.load_file(EXAMPLE / "final.safetensors")
    daemon.push(
        "digits", final, {"step": "1200", "note": "é"}, request_id="first-push", labels=["stable"]
    )
    torch.save({"step": 3, "model": {name: t * 0.5 for name, t in final.items()}}, scratch / "a.pt")
    daemon.ctl("push", "digits", scratch / "a.pt", "-m", "halved")
    shards = {name: f"{i % 2}.safetensors" for i, name in enumerate(final)}
    for shard in set(shards.values()):
        part = {name: final[name] * 2 for name in final if shards[name] == shard}
        safetensors.torch.save_file(part, scratch / shard)
    (scratch / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    daemon.ctl("push", "digits", scratch, "--stage")
    for command in (
        ["rollback", "digits"],
        ["canary", "digits", 4, 12.5],
        ["shadow", "digits", 3, 50],
        ["unload", "unloaded"],
        ["delete", "deleted"],
    ):
        daemon.ctl(*command)


def main(name):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_models(scratch / "models")
        daemon = Daemon(scratch / "models", "--state-dir", scratch / "state")
        try:
            change(daemon, scratch)
        finally:
            daemon.stop()
        shutil.copytree(scratch / "state/store", Path(__file__).parent / "stores" / name / "store")


if __name__ == "__main__":
    main(*sys.argv[1:])
