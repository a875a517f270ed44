"""A user's program, which test_client_install.py runs and type-checks where there is no torch.

mypy must object to each line that has `type: ignore`, or it reports the comment as unused.
"""

import asyncio
import importlib.util
import sys
from datetime import datetime
from typing import assert_type

import numpy as np

import torchd
from torchd import replies


async def with_asyncio(address: str) -> int:
    async with torchd.AsyncClient(address) as client:
        weights = assert_type(await client.pull("mlp", 2), torchd.StateDict)
        change = assert_type(await client.push("mlp", weights, stage=True), replies.Change)
        assert_type(await client.activate("mlp", change.version, message="ok"), replies.Change)
        async for event in client.watch(history=1, follow=False):
            assert_type(event.time, datetime)
        async with client.stream("mlp") as stream:
            return (await stream.predict(x=np.ones((1, 4), np.float32))).version


async def mistakes(client: torchd.Client, other: torchd.AsyncClient) -> None:
    client.push("mlp", {}, dryrun=True)  # type: ignore[call-arg]
    client.push("mlp", 3)  # type: ignore[arg-type]
    client.pull("mlp", framework="jax")  # type: ignore[arg-type]
    print(client.describe("mlp").version.digest)  # type: ignore[union-attr]
    await other.rollback("mlp", if_current="1")  # type: ignore[arg-type]
    other.models()  # type: ignore[unused-coroutine]


def main(address: str, folder: str) -> None:
    assert importlib.util.find_spec("torch") is None
    results = {}
    with torchd.Client(address) as client:
        client.push("mlp", dict(np.load(f"{folder}/weights.npz")), metadata={"step": 1})
        answer = assert_type(client.predict("mlp", x=np.load(f"{folder}/x.npy")), torchd.Prediction)
        results["output"] = answer["output"]
        assert asyncio.run(with_asyncio(address)) == 3
        assert client.models()[0].state == "serving"
        assert client.load("mlp", {"batching": {"max_wait": "1ms"}}).version == 4

        table = client.pull("large")
        table["table"][0] = 1
        assert client.push("large", table).received_bytes < table["table"].nbytes / 4

        try:
            half = client.pull("half")
            client.push("half", {"values": -half["values"]})
            results["half"] = half["values"].astype(np.float32)
        except torchd.UnimplementedError as error:
            print(error)
    try:
        torchd.export(None, (), folder)
    except torchd.ExportError as error:
        print(error)
    np.savez(f"{folder}/results.npz", **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
