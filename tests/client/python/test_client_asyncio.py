"""AsyncClient: what differs from the blocking client, whose code it runs."""

import asyncio
import inspect
import threading

import pytest
import safetensors.torch
import torch

import torchd
from tests.support.daemon import until
from tests.support.modules import Accumulator, Gated, Mlp, save_model


def run(daemon, scenario):
    async def main():
        async with asyncio.timeout(120), torchd.AsyncClient(daemon.address) as client:
            await scenario(client)

    asyncio.run(main())


def test_it_has_the_blocking_clients_calls():
    def calls(cls):
        public = {name: call for name, call in vars(cls).items() if not name.startswith("_")}
        return {name: inspect.signature(call).parameters for name, call in public.items()}

    blocking = calls(torchd.Client)
    del blocking["push_in_background"]
    assert calls(torchd.AsyncClient) == blocking
    assert calls(torchd.AsyncStream) == calls(torchd.Stream)


def test_predictions_go_on_through_pushes(shared, m, x):
    async def scenario(client):
        async def push():
            for seed in (1, 2, 3):
                await client.push(m, Mlp(seed), metadata={"seed": seed})

        pushing = asyncio.create_task(push())
        answers = []
        while not answers or answers[-1].version < 4:
            answers += await asyncio.gather(*(client.predict(m, x=x) for _ in range(50)))
        await pushing
        expected = {seed + 1: Mlp(seed)(x) for seed in range(4)}
        for answer in answers:
            torch.testing.assert_close(answer["output"], expected[answer.version])
        assert (await client.pull(m)).metadata == {"seed": "3"}
        assert (await client.rollback(model=m)).version == 3
        with pytest.raises(torchd.NotFoundError):
            await client.predict("nope", x=x)
        with pytest.raises(torchd.NotFoundError):
            await client.push("nope", {"big": torch.zeros(2**22)})

    run(shared, scenario)


def test_one_client_serves_several_loops(daemon, x):
    client = torchd.AsyncClient(daemon.address)
    assert asyncio.run(client.predict("mlp", x=x)).version == 1
    assert asyncio.run(client.models())[0].name == "mlp"
    asyncio.run(client.close())


def test_a_push_has_the_tensors_as_they_were_at_the_call(shared, m):
    async def scenario(client):
        model = Mlp(1)
        push = asyncio.create_task(client.push(m, model.state_dict()))
        model.load_state_dict(Mlp(2).state_dict())
        await push

    run(shared, scenario)
    assert shared.pull(m) == safetensors.torch.save(Mlp(1).state_dict())


def test_the_loop_runs_during_a_transfer_and_can_cancel_it(shared, m, tmp_path, x):
    async def cancel_midway(client, start):
        midway, go_on = threading.Event(), threading.Event()
        task = asyncio.create_task(start(lambda *_: (midway.set(), go_on.wait(60))))
        assert await asyncio.to_thread(midway.wait, 60)
        assert (await client.predict(m, x=x)).version == 1
        assert not task.done()
        task.cancel()
        asyncio.get_running_loop().call_soon(go_on.set)
        with pytest.raises(asyncio.CancelledError):
            await task

    async def scenario(client):
        out = tmp_path / "out"
        await cancel_midway(client, lambda wait: client.push(m, Mlp(1), progress=wait))
        await cancel_midway(client, lambda wait: client.download(m, out / "a", progress=wait))
        assert list(out.iterdir()) == []
        assert (await client.push(m, Mlp(2))).version == 2

    run(shared, scenario)


def test_a_prediction_can_time_out_or_be_cancelled(serve, models, gate, x):
    save_model(models / "m", Gated())

    async def scenario(client):
        async with client.stream("m") as stream:
            stuck = asyncio.create_task(stream.predict(x=x, gate=gate.path))
            await asyncio.to_thread(until, gate.entered)
            with pytest.raises(torchd.DeadlineExceededError):
                await client.predict("m", x=x, gate=gate.path, timeout=0.1)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.predict("m", x=x, gate=gate.path), 0.1)
            stuck.cancel()
            with pytest.raises(asyncio.CancelledError):
                await stuck
            with pytest.raises(torchd.FailedPreconditionError, match="earlier request"):
                await stream.predict(x=x)

    run(serve(), scenario)


def test_a_stream_answers_in_order(share, models, m, x):
    save_model(models / m, Accumulator())

    async def scenario(client):
        async with client.stream(m) as stream:
            answers = await asyncio.gather(*(stream.predict(x=x / n) for n in range(1, 9)))
        reference = Accumulator()
        expected = [reference(x / n) for n in range(1, 9)]
        torch.testing.assert_close([answer["output"] for answer in answers], expected)

    run(share(), scenario)


def test_many_watches_wait_together_and_outlive_a_cancelled_wait(daemon):
    async def scenario(client):
        watches = [client.watch("mlp", history=1) for _ in range(40)]
        assert {(await anext(watch)).version for watch in watches} == {1}
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(watches[0]), 0.05)
        waits = asyncio.gather(*map(anext, watches))
        await client.push("mlp", Mlp(1))
        assert {event.version for event in await waits} == {2}
        for watch in watches:
            await watch.close()
        assert [event async for event in watches[0]] == []
        async with client.watch(history=5, follow=False) as events:
            assert [event.version async for event in events] == [1, 2]

    run(daemon, scenario)
