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

from tests.support.daemon import Daemon, until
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
    for name in ("unloaded", "deleted", "shared"):
        (models / name).mkdir()
        shutil.copy(EXAMPLE / "digits/model.pt", models / name)
    (models / "shared/torchd.yaml").write_text("keep_warm: 0\nretention: {max_versions: 2}")
    for number in ("2", "5"):
        (models / "numbered" / number).mkdir(parents=True)
        shutil.copy(EXAMPLE / "digits/model.pt", models / "numbered" / number)
    (models / "numbered/config.pbtxt").write_text(PBTXT)


def share(daemon, scratch, final):
    """Leaves a version whose first blob was compacted, a partial push, and an adapter."""
    kept = {"kept": torch.arange(132_000, dtype=torch.int32) % 7}  # large enough to be shared
    daemon.push("shared", final | kept | {"dropped": torch.zeros(140_000)}, ignore=["*"])
    first_blob = daemon.versions("shared")[2].checkpoint[0].size
    daemon.push("shared", {name: t * 0.5 for name, t in final.items()} | kept, ignore=["*"])
    daemon.push("shared", {"classes.bias": final["classes.bias"]}, partial=True)
    daemon.versions("shared")  # works out the digest, which the next change stores
    (adapter := scratch / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 6}')
    factors = {"lora_A": torch.randn(2, 64) / 20, "lora_B": torch.randn(32, 2) / 20}
    safetensors.torch.save_file(
        {f"base_model.model.hidden.{name}.weight": t for name, t in factors.items()},
        adapter / "adapter_model.safetensors",
    )
    daemon.ctl("push", "shared", adapter, "--stage", "--label", "tuned")
    return first_blob


def change(daemon, scratch, largest_file):
    """`largest_file` gives the size of the store's largest file."""
    final = safetensors.torch.load_file(EXAMPLE / "final.safetensors")
    first_blob = share(daemon, scratch, final)
    until(lambda: largest_file() < first_blob)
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
        change(
            daemon,
            scratch,
            lambda: max(f.stat().st_size for f in scratch.glob("state/store/*/blobs/*")),
        )
    finally:
        daemon.stop()
    shutil.copytree(scratch / "state/store", target / "store")


def write_bucket(scratch, target):
    with S3(scratch / "s3") as s3:
        with Fleet(s3) as fleet:
            change(
                fleet.add(scratch / "models"), scratch, lambda: max(s3.sizes(fleet.prefix).values())
            )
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
