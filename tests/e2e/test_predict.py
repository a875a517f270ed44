"""Predict: names, dtypes, and bad requests."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import Daemon
from tests.support.modules import Mlp, save_model
from tests.support.wire import WIRE_DTYPES, bytes_of, encode, inference_pb, outputs_of, value_pb


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


class Shapes(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, list[Tensor], dict[str, Tensor]]:
        return a + b, [a.t(), b[:, ::2]], {"product": a * b}

    @torch.jit.export
    def identity(self, x: Tensor) -> Tensor:
        return x

    @torch.jit.export
    def bounds(self, x: Tensor) -> Pair:
        return Pair(x.min(), x.max())

    @torch.jit.export
    def scalars(
        self,
        n: int,
        scale: float = 2.0,
        loud: bool = False,
        word: str = "a",
        bias: Tensor | None = None,
    ):
        return n * scale, word.upper() if loud else word, n > 0, bias

    @torch.jit.export
    def containers(self, parts: list[Tensor], named: dict[str, Tensor], pair: Pair) -> Tensor:
        return torch.cat(parts) * named["a.b"] + pair.high - pair.low

    @torch.jit.export
    def lengths(self, dims: list[int] = (0,), rows: list[list[tuple[int, int]]] | None = None):
        return len(dims), -1 if rows is None else len(rows)

    @torch.jit.export
    def picky(self, x: Tensor) -> Tensor:
        if bool(x.sum() < 0):
            raise ValueError("x must not be negative")
        return x

    @torch.jit.export
    def quantized(self, x: Tensor) -> Tensor:
        return torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)

    @torch.jit.export
    def huge(self, x: Tensor) -> Tensor:
        return x.repeat(1 << 50)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("predict")
    save_model(root / "models/shapes", Shapes())
    save_model(root / "models/plain", Mlp())
    save_model(root / "models/traced", torch.jit.trace(Mlp(), torch.zeros(1, 4)))
    save_model(root / "models/dropout", nn.Sequential(nn.Dropout(0.9), nn.BatchNorm1d(4)).train())
    config = """
        inputs: {x: {rename: features, dtype: float32, shape: [-1, 4]}}
        outputs: {output: {rename: logits}}
    """
    save_model(root / "models/declared", Mlp(), config)
    daemon = Daemon(root / "models", "--state-dir", root / "state", "--max-message-size", "32MiB")
    yield daemon
    daemon.stop()


def call(daemon, method, **inputs):
    return outputs_of(daemon.call("shapes", inputs, method=method).result())


@pytest.mark.parametrize("name", WIRE_DTYPES)
def test_every_dtype_goes_there_and_back(daemon, name):
    raw = torch.randint(2 if name == "BOOL" else 256, (3, 16), dtype=torch.uint8)
    sent = raw.view(WIRE_DTYPES[name])
    received = call(daemon, "identity", x=sent)["output"]
    assert (received.dtype, received.shape, bytes_of(received)) == (
        sent.dtype,
        sent.shape,
        bytes_of(raw),
    )


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (3, 640, 640)])
def test_scalar_empty_and_large_tensors(daemon, shape):
    x = torch.randn(shape)
    assert_close(call(daemon, "identity", x=x), {"output": x}, rtol=0, atol=0)


def test_bool_bytes_above_one_are_true(daemon):
    sent = value_pb.Tensor(dtype="DTYPE_BOOL", shape=[3], data=bytes([0, 1, 7]))
    assert bytes_of(call(daemon, "identity", x=sent)["output"]) == bytes([0, 1, 1])


def test_outputs_are_named_by_position_and_key(daemon):
    a, b = torch.randn(2, 4), torch.randn(2, 4)
    expected = {
        "output.0": a + b,
        "output.1.0": a.t(),
        "output.1.1": b[:, ::2],
        "output.2.product": a * b,
    }
    assert_close(daemon.predict("shapes", b=b, a=a), expected)
    assert_close(call(daemon, "bounds", x=a), {"low": a.min(), "high": a.max()})


def test_values_that_are_no_tensors(daemon):
    assert list(call(daemon, "scalars", n=3).values()) == [6.0, "a", True, None]
    outputs = call(daemon, "scalars", n=-1, scale=5, loud=True, word="hi", bias=torch.ones(1))
    assert list(outputs.values()) == [-5.0, "HI", False, torch.ones(1)]


def test_containers_are_sent_as_dotted_members(daemon):
    a, b, c = torch.randn(3, 2)
    inputs = {"parts.1": b, "parts.0": a, "named.a.b": c[0], "pair.low": c[0], "pair.high": c[1]}
    expected = Shapes().containers([a, b], {"a.b": c[0]}, Pair(c[0], c[1]))
    assert_close(call(daemon, "containers", **inputs)["output"], expected)
    del inputs["parts.0"]
    with refused("INVALID_ARGUMENT", "'parts.1'", "without gaps"):
        call(daemon, "containers", **inputs)


def test_an_empty_list_is_neither_the_default_nor_none(daemon):
    assert list(call(daemon, "lengths").values()) == [1, -1]
    assert list(call(daemon, "lengths", **{"dims.*": None, "rows.*": None}).values()) == [0, 0]
    outputs = daemon.ctl(
        "predict", "shapes", "--method", "lengths", "dims=[]", "rows=[[], [[1, 2]]]"
    )["outputs"]
    assert [output["value"] for output in outputs.values()] == [0, 2]


def test_a_module_saved_in_train_mode_runs_in_eval_mode(daemon, x):
    assert_close(daemon.predict("dropout", input=x)["output"], nn.BatchNorm1d(4).eval()(x))


def test_config_renames_inputs_and_outputs(daemon, x):
    assert_close(daemon.predict("declared", features=x), {"logits": Mlp()(x)})


def raw(dtype="DTYPE_F32", shape=(1, 4), size=16):
    return value_pb.Tensor(dtype=dtype, shape=shape, data=bytes(size))


@pytest.mark.parametrize(
    ("inputs", "phrases"),
    [
        ({"feature": raw()}, ["no input 'feature'", "did you mean 'features'"]),
        ({"x": raw()}, ["no input 'x'", "'features'"]),
        ({}, ["'features' is missing", "F32[-1,4]"]),
        (
            {"features": torch.zeros(1, 4).double()},
            ["'features' is F64[1,4]", "expected F32[-1,4]"],
        ),
        ({"features": torch.zeros(1, 5)}, ["'features' is F32[1,5]", "expected F32[-1,4]"]),
        ({"features": torch.zeros(4)}, ["'features' is F32[4]", "expected F32[-1,4]"]),
        ({"features": 3}, ["'features' is an int", "expected F32[-1,4]"]),
        ({"features": None}, ["'features' is None"]),
        ({"features": raw(size=15)}, ["'features'", "15 bytes", "expected 16"]),
        ({"features": raw(shape=[-1, 4])}, ["'features'", "negative"]),
        ({"features": raw(shape=[2**40, 2**40])}, ["'features'", "too large"]),
        ({"features": raw(shape=[0, 2**40, 2**40], size=0)}, ["'features'", "too large"]),
        ({"features": raw(shape=[1] * 65, size=4)}, ["'features'", "65 dimensions"]),
        ({"features": raw(dtype=0)}, ["'features'", "no dtype"]),
        ({"features": raw(dtype=99)}, ["'features'", "99"]),
        ({"features": raw(dtype="DTYPE_F6_E2M3", size=3)}, ["'features'", "F6_E2M3"]),
    ],
)
def test_a_bad_input_is_named(daemon, x, inputs, phrases):
    with refused("INVALID_ARGUMENT", "model 'declared'", *phrases):
        daemon.predict("declared", **inputs)
    assert_close(daemon.predict("declared", features=x)["logits"], Mlp()(x))


def test_a_repeated_input_is_refused(daemon, x):
    request = inference_pb.PredictRequest(model="plain", inputs=[encode("x", x), encode("x", x)])
    with refused("INVALID_ARGUMENT", "two inputs are named 'x'"):
        daemon.inference.Predict(request)


def test_with_no_config_a_bad_input_is_compared_with_one_that_works(daemon, x):
    with refused("INVALID_ARGUMENT", "'x' is F64[2,4], where F32[1,4] is known to work", "dtype"):
        daemon.predict("traced", x=x.double())
    daemon.predict("plain", x=x)
    with refused("INVALID_ARGUMENT", "'x' is F32[2,5], where F32[2,4] is known to work"):
        daemon.predict("plain", x=torch.zeros(2, 5))


def test_unknown_names_list_the_known_ones(daemon, x):
    with refused("NOT_FOUND", "no model 'plian'", "did you mean 'plain'"):
        daemon.predict("plian", x=x)
    with refused("NOT_FOUND", "no version 7", "the only one is 1"):
        daemon.call("plain", {"x": x}, version=7).result()
    with refused("NOT_FOUND", "label 'stable'"):
        daemon.call("plain", {"x": x}, label="stable").result()
    with refused("INVALID_ARGUMENT", "no method 'bound'", "'bounds'"):
        call(daemon, "bound", x=x)


def test_a_long_name_still_gets_its_answer(daemon, x):
    with refused("NOT_FOUND", "no model 'éé"):
        daemon.predict("é" * 100_000, x=x)


def test_a_models_own_error_arrives_without_a_traceback(daemon):
    with refused("INVALID_ARGUMENT", "version 1: ValueError: x must not be negative;"):
        call(daemon, "picky", x=-torch.ones(1))


def test_an_output_that_the_wire_cannot_carry_is_named(daemon, x):
    with refused("UNIMPLEMENTED", "output 'output'", "QInt8"):
        call(daemon, "quantized", x=x)


def test_running_out_of_memory_fails_only_that_request(daemon, x):
    with refused("RESOURCE_EXHAUSTED", "out of memory"):
        call(daemon, "huge", x=torch.ones(1))
    assert_close(call(daemon, "identity", x=x)["output"], x)


def test_a_message_past_the_limit_is_refused(daemon):
    with refused("RESOURCE_EXHAUSTED", str(32 * 2**20)):
        call(daemon, "identity", x=torch.zeros(9 * 2**20))
