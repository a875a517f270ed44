"""Predictions and streams: what can be sent, and what comes back."""

import pickle
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import torchd
from tests.support.daemon import until
from tests.support.modules import Accumulator, Gated, Mlp, save_model
from tests.support.wire import WIRE_DTYPES, bytes_of, inference_pb, outputs_of
from torchd._framing import LARGE, Response


class Point(NamedTuple):
    left: Tensor
    right: float


class Forms(nn.Module):
    def forward(self, x: Tensor):
        return x

    @torch.jit.export
    def values(self, x: Tensor):
        return x.double() + 0

    @torch.jit.export
    def type_of(self, x: Tensor):
        return x.dtype, x.size()

    @torch.jit.export
    def half_precision(self, x: Tensor):
        return x.to(torch.bfloat16)

    @torch.jit.export
    def awkward(self, model: Tensor, inputs: int, version: Tensor, timeout: float):
        return model * inputs + version * timeout

    @torch.jit.export
    def nested(self, xs: list[Tensor], named: dict[str, list[int]], point: Point):
        return {"count": len(xs), "sum": sum(named["a"])}, point.left * point.right, xs

    @torch.jit.export
    def in_order(self, named: dict[str, Tensor]):
        return list(named.values())

    @torch.jit.export
    def scalars(self, a: int, b: float, c: bool, d: str, e: Tensor | None = None):
        return a + 1, b * 2, not c, d + "!", e


@pytest.fixture
def forms(serve, models, connect):
    save_model(models / "m", Forms())
    return connect(serve())


def test_the_answer_has_the_inputs_type_and_names_its_version(shared, m, connect, x):
    client = connect(shared)
    answer = client.predict(m, x=x.clone().requires_grad_())
    assert (answer.model, answer.version, list(answer)) == (m, 1, ["output"])
    torch.testing.assert_close(answer["output"], Mlp()(x))

    shared.push(m, Mlp(1).state_dict(), labels=["new"])
    for version, seed, number in [(None, 1, 2), (1, 0, 1), ("1", 0, 1), ("new", 1, 2)]:
        answer = client.predict(m, x=x.numpy(), version=version)
        assert type(answer["output"]) is np.ndarray
        assert answer["output"].flags.writeable
        assert answer.version == number
        np.testing.assert_allclose(answer["output"], Mlp(seed)(x), atol=1e-6)
    assert type(client.predict(m, x=x, framework="numpy")["output"]) is np.ndarray
    assert type(client.predict(m, x=x.numpy(), framework="torch")["output"]) is Tensor
    assert pickle.loads(pickle.dumps(answer)).version == 2
    with pytest.raises(KeyError, match=r"the outputs are \['output'\]"):
        answer["logits"]


@pytest.mark.parametrize("rows", [3, LARGE // 32])
def test_every_dtype_crosses_bit_for_bit(share, models, m, connect, rows):
    save_model(models / m, Forms())
    daemon = share()
    client = connect(daemon)
    for dtype in WIRE_DTYPES.values():
        raw = torch.randint(2 if dtype == torch.bool else 256, (rows, 32), dtype=torch.uint8)
        output = client.predict(m, x=raw.view(dtype))["output"]
        assert (output.dtype, bytes_of(output)) == (dtype, bytes_of(raw))
        # An echo cannot show that both directions name a dtype wrongly; this does.
        request = {"x": raw.view(dtype)}
        expected = outputs_of(daemon.call(m, request, method="type_of").result())
        assert dict(client.predict(m, request, method="type_of")) == expected


@pytest.mark.parametrize("width", [4, LARGE])
def test_values_arrive_whatever_their_layout(forms, width):
    grid = np.arange(6 * width, dtype=np.float32).reshape(2, 3, width)
    arrays = [
        grid[1],
        grid.astype(">f4"),
        np.asfortranarray(grid.astype(">i8")),
        np.asfortranarray(grid),
        grid[::-1, :, ::2],
        np.broadcast_to(grid[0, 0], (5, width)),
        np.array(2.5, ">f2"),
        np.zeros((0, 3), np.uint8),
    ]
    for array in arrays:
        output = forms.predict("m", x=array, method="values")["output"]
        np.testing.assert_array_equal(output, array.astype(np.float64), strict=True)
    tensor = torch.from_numpy(grid)
    complex_ = torch.complex(tensor, tensor + 1)
    views = [tensor.mT, tensor.bfloat16()[:, 1], tensor[0, 0].expand(5, -1), tensor[1, 1, 1]]
    for view in [*views, tensor[1], tensor[:0], complex_.conj(), complex_.conj().imag]:
        torch.testing.assert_close(forms.predict("m", x=view)["output"], view, rtol=0, atol=0)
    assert not forms.predict("m", x=torch._efficientzerotensor(width))["output"].any()


def test_messages_can_pass_four_mebibytes(forms):
    big = np.random.default_rng(0).random(3_000_000)
    np.testing.assert_array_equal(forms.predict("m", x=big)["output"], big)


def test_large_and_small_values_keep_their_order_and_are_writable(forms):
    generator = np.random.default_rng(0)
    edges = [0, 1, LARGE - 30, LARGE - 1, LARGE, 2**21 - 20, 2**21]  # of framing, and of a varint
    mixes = [generator.choice(edges, 5) for _ in range(8)] + [[1] * 200 + [LARGE]]
    for sizes in mixes:
        xs = [generator.integers(256, size=size, dtype=np.uint8) for size in sizes]
        named = {f"{generator.random()}"[2:]: array for array in xs}
        with forms.stream("m") as stream:
            for answer in (
                forms.predict("m", named=named, method="in_order"),
                stream.predict(named=named, method="in_order"),
            ):
                for output, array in zip(answer["output"], xs, strict=True):
                    np.testing.assert_array_equal(output, array, strict=True)
                    assert output.flags.writeable


def test_sending_a_large_tensor_leaves_it_resizable(forms):
    tensor = torch.ones(LARGE)
    forms.predict("m", x=tensor)
    assert len(tensor.resize_(2 * LARGE)) == 2 * LARGE


def test_a_large_reply_may_have_fields_that_only_a_newer_daemon_knows():
    unknown = b"\xa0\x06\xff\x01" + b"\x79" + bytes(8) + b"\x7d" + bytes(4) + b"\x7a\x01a"
    reply = inference_pb.PredictResponse.FromString(unknown)
    value = reply.outputs.add()
    value.MergeFromString(unknown)
    value.tensor.MergeFromString(unknown)
    value.tensor.data = data = np.random.default_rng(0).bytes(LARGE)
    wire = unknown + reply.SerializeToString()
    response = Response(wire)
    assert response.data == {0: data}
    response.message.outputs[0].tensor.data = data
    assert response.message.SerializeToString() == reply.FromString(wire).SerializeToString()


def test_inputs_can_have_the_names_of_options(forms, x):
    awkward = {"version": x + 1, "timeout": 0.5}
    answer = forms.predict("m", awkward, model=x, inputs=3, method="awkward", version=1, timeout=60)
    torch.testing.assert_close(answer["output"], x * 3 + (x + 1) * 0.5)
    for option in ("version", "timeout", "method", "routing_key"):
        with pytest.raises(torchd.InvalidArgumentError, match=f"{option} .*in a dict"):
            forms.predict("m", **{option: x})


def test_containers_and_scalars(forms, x):
    answer = forms.predict("m", xs=[x, -x], named={"a": (1, 2)}, point=Point(x, 2), method="nested")
    expected = {"output.0.count": 2, "output.0.sum": 3, "output.1": x * 2}
    torch.testing.assert_close(dict(answer), expected | {"output.2.0": x, "output.2.1": -x})

    dotted = {"named.a": [], "point.left": x, "point.right": 3.0}
    answer = forms.predict("m", dotted, xs=[], method="nested")
    expected = {"output.0.count": 0, "output.0.sum": 0, "output.1": x * 3}
    torch.testing.assert_close(dict(answer), expected)

    answer = forms.predict("m", a=np.int8(1), b=np.float32(2), c=np.True_, d="é", method="scalars")
    assert list(answer.values()) == [2, 4.0, False, "é!", None]


def test_what_cannot_be_sent_is_refused_by_name(forms, x, monkeypatch):
    huge = np.broadcast_to(np.float32(0), (2**29,))
    for value, phrase in [
        (np.array(["a"]), "'x' has the dtype <U1"),
        (np.zeros(2, np.longdouble), "'x' has the dtype float128"),
        (np.ma.masked_equal([1, 2], 1), "masked"),
        (x.to_sparse(), "to_dense"),
        (x.to("meta"), "meta device"),
        (b"bytes", "'x' is a bytes"),
        (2**63, "'x' cannot be sent"),
        ({1.5: x}, "'x' has the key 1.5"),
        (huge, "2 GiB"),
        (x.tolist(), r"numpy.asarray\(x, dtype\)"),
        ([0.0] * 5000, r"numpy.asarray\(x, dtype\)"),
    ]:
        with pytest.raises(torchd.InvalidArgumentError, match=phrase):
            forms.predict("m", x=value)
    with pytest.raises(ValueError, match="given twice"):
        forms.predict("m", {"x": x}, x=x)
    with pytest.raises(ValueError, match="inputs go by name"):
        forms.predict("m", x)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)  # another package may have brought it
    with pytest.raises(torchd.UnimplementedError, match="'output' is BF16.*framework="):
        forms.predict("m", x=x.numpy(), method="half_precision")


def test_kinds_go_both_ways(share, models, m, connect, x):
    save_model(models / m, Forms(), "kinds: {mel: signal}\ninputs: {x: {kind: signal}}")
    client = connect(share())
    for tensor in (x, torch.ones(LARGE)):
        assert client.predict(m, x=tensor, kinds={"x": "mel"}).kinds == {"output": "mel"}
    with pytest.raises(torchd.InvalidArgumentError, match="has no kind"):
        client.predict(m, x=x)
    with pytest.raises(torchd.InvalidArgumentError, match=r"kinds names \['y'\]"):
        client.predict(m, x=x, kinds={"y": "mel"})


def test_refusals_are_typed(client, x):
    with pytest.raises(torchd.NotFoundError, match="nope") as caught:
        client.predict("nope", x=x)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.code, str(copy)) == (
        torchd.NotFoundError,
        "NOT_FOUND",
        str(caught.value),
    )
    with pytest.raises(torchd.InvalidArgumentError, match="F64"):
        client.predict("mlp", x=x.double())
    client.close()
    with pytest.raises(torchd.FailedPreconditionError, match="closed"):
        client.predict("mlp", x=x)


def test_an_absent_daemon_is_named(monkeypatch, x):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        monkeypatch.setenv("TORCHD_SERVER", address)
        with torchd.Client() as client:
            for call in (
                lambda: client.predict("m", x=x),
                lambda: client.push("m", {"x": x}),
                lambda: client.stream("m").predict(x=x),
                lambda: next(client.watch()),
            ):
                with pytest.raises(torchd.UnavailableError, match=f"reach torchd at {address}"):
                    call()


def test_a_client_can_be_shared_by_threads_or_pickled(shared, m, connect, x):
    client = connect(shared)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: client.predict(m, x=x * n)["output"], range(64)))
    torch.testing.assert_close(answers, [Mlp()(x * n) for n in range(64)])
    with pickle.loads(pickle.dumps(client)) as copy:
        assert copy.predict(m, x=x).version == 1


def test_timeouts(serve, models, connect, gate, x):
    save_model(models / "m", Gated())
    daemon = serve()
    client = connect(daemon, timeout=0.2)
    with pytest.raises(torchd.DeadlineExceededError):
        client.predict("m", x=x, gate=gate.path)
    with client.stream("m") as stream:
        with pytest.raises(TimeoutError):
            stream.predict(x=x, gate=gate.path)
        with pytest.raises(torchd.FailedPreconditionError, match="earlier request"):
            stream.predict(x=x)
    gate.open()
    assert client.predict("m", x=x, timeout=float("inf")).version == 1


def test_a_stream_keeps_its_state_and_version(share, models, m, connect, x):
    save_model(models / m, Accumulator(), "max_streams: 1")
    daemon = share()
    client, reference = connect(daemon), Accumulator()
    with client.stream(m) as stream:
        for step in range(3):
            answer = stream.predict(x=x * step, timeout=60)
            torch.testing.assert_close(answer["output"], reference(x * step))
            assert answer.version == 1
            daemon.push(m, Accumulator(step + 1).state_dict())
            with pytest.raises(torchd.InvalidArgumentError, match="bytes"):
                stream.predict(x=b"never sent, so the stream goes on")
        with pytest.raises(torchd.ResourceExhaustedError):
            client.stream(m).predict(x=x)
    with pytest.raises(torchd.FailedPreconditionError, match="is closed"):
        stream.predict(x=x)

    with client.stream(m, version=3) as stream:
        torch.testing.assert_close(stream.predict(x=x)["output"], Accumulator(2)(x))
        with pytest.raises(torchd.InvalidArgumentError, match="no input 'y'"):
            stream.predict(y=x)
        with pytest.raises(torchd.FailedPreconditionError, match="no input 'y'"):
            stream.predict(x=x)


def test_a_dropped_stream_gives_up_its_place(share, models, m, connect, x):
    save_model(models / m, Accumulator(), "max_streams: 1")
    client = connect(share())
    client.stream(m).predict(x=x)

    def another():
        try:
            return client.stream(m).predict(x=x)
        except torchd.ResourceExhaustedError:
            return None

    torch.testing.assert_close(until(another)["output"], Accumulator()(x))


def test_a_higher_priority_takes_the_place_of_a_waiting_request(serve_busy, gate, connect, x):
    daemon = serve_busy(Mlp(), "max_queue: 1")
    client = connect(daemon)
    with ThreadPoolExecutor() as pool:
        usual = pool.submit(client.predict, "m", x=x)
        until(lambda: daemon.metric("torchd_queue_depth", model="m") == 1)
        urgent = pool.submit(client.predict, "m", x=x, priority=1)
        try:
            with pytest.raises(torchd.ResourceExhaustedError, match="gave way"):
                usual.result(timeout=60)
        finally:
            gate.open()
        torch.testing.assert_close(urgent.result()["output"], Mlp()(x))
