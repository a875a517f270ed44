"""Writes a store that uses every part of the format.

python -m tests.released.write_store {stores,buckets} NAME
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from tests.support.daemon import Daemon
from tests.support.fleet import Fleet
from tests.support.paths import EXAMPLE
from tests.support.s3 import S3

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


def write_state(scratch, target):
    daemon = Daemon(scratch / "models", "--state-dir", scratch / "state")
    try:
        change(daemon, scratch)
    finally:
        daemon.stop()
    shutil.copytree(scratch / "state/store", target / "store")


def write_bucket(scratch, target):
    with S3(scratch / "s3") as s3:
        with Fleet(s3) as fleet:
            change(fleet.add(scratch / "models"), scratch)
        for key in s3.keys(fleet.prefix):
            file = target / Path(key).relative_to(fleet.prefix)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(s3.get(key))


def main(kind, name):
    target = Path(__file__).parent / kind / name
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder) / "models")
        {"stores": write_state, "buckets": write_bucket}[kind](Path(folder), target)


if __name__ == "__main__":
    main(*sys.argv[1:])
