"""Tensors as JSON: each number is read as Python reads it, and written so that it reads back."""

import json
import random

import numpy as np
import pytest
import torch

from tests.support.modules import save_model
from tests.support.wire import bytes_of

FLOATS = {"FP16": np.float16, "FP32": np.float32, "FP64": np.float64}
INTEGERS = {
    name: np.dtype(name.lower())
    for name in ("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64")
}


class Echo(torch.nn.Module):
    def forward(self, x):
        return x


@pytest.fixture
def echo(share, models, m):
    """Sends the text of a "data" list. Returns the output's list, or else the error."""
    save_model(models / m, Echo())
    daemon = share()

    def send(datatype, shape, text):
        tensor = {"name": "x", "data": "*", "datatype": datatype, "shape": shape}
        body = json.dumps({"inputs": [tensor]}).replace('"*"', text)
        status, reply, _ = daemon.post(f"/v2/models/{m}/infer", body.encode())
        assert status in (200, 400), reply
        return reply["outputs"][0]["data"] if status == 200 else reply["error"]

    return send


def assert_same_floats(answer, expected):
    """Tells -0 from 0. A whole number must still be written as a float."""
    assert {type(each) for each in answer} <= {float, str}, answer
    got = np.array([float(each) for each in answer]).astype(expected.dtype)
    assert got.tobytes() == np.where(np.isnan(expected), np.nan, expected).tobytes()


@pytest.mark.parametrize("datatype", FLOATS)
def test_floats_of_any_bits_come_back_exactly(echo, datatype):
    dtype = FLOATS[datatype]
    limits = np.finfo(dtype)
    edges = [0, limits.max, limits.tiny, limits.smallest_subnormal, np.inf, 1, 1000, 2048, 0.1]
    edges.append(7.038530691851209e-26)  # as an F32, its shortest text is rounded wrongly
    noise = np.frombuffer(np.random.default_rng(0).bytes(80_000), dtype)
    x = np.concatenate([np.array(edges, dtype), -np.array(edges, dtype), noise])
    assert_same_floats(echo(datatype, x.shape, json.dumps(x.tolist())), x)


@pytest.mark.parametrize("datatype", ["FP16", "FP32"])
def test_numbers_between_two_floats_round_as_in_numpy(echo, datatype):
    dtype = FLOATS[datatype]
    low = np.frombuffer(np.random.default_rng(1).bytes(20_000), dtype)
    low = low[np.abs(low) < np.finfo(dtype).max]
    middle = (low.astype(float) + np.nextafter(low, dtype(np.inf))) / 2
    x = np.concatenate([middle, np.nextafter(middle, np.inf), np.nextafter(middle, -np.inf)])
    assert_same_floats(echo(datatype, x.shape, json.dumps(x.tolist())), x.astype(dtype))


def test_bf16_rounds_as_in_torch(echo):
    x = torch.randn(5000) * 10.0 ** torch.randint(-42, 37, (5000,))
    answer = echo("BF16", x.shape, json.dumps(x.tolist()))
    assert bytes_of(torch.tensor(answer)) == bytes_of(x.bfloat16().float())


def test_integers_fill_their_range_and_no_more(echo):
    for datatype, dtype in INTEGERS.items():
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        x = [low, high, 0, *np.frombuffer(np.random.default_rng(2).bytes(8000), dtype).tolist()]
        assert echo(datatype, [len(x)], json.dumps(x)) == x
        assert echo(datatype, [5], "[1.0, 1e2, -0, -0.0, true]") == [1, 100, 0, 0, 1]
        for beyond in (low - 1, high + 1, 10**30, 0.5, float("nan"), float("inf")):
            assert "element 1 is" in echo(datatype, [2], json.dumps([0, beyond]))
    assert echo("BOOL", [4], "[true, false, 1, 0]") == [True, False, True, False]
    assert "which BOOL cannot hold" in echo("BOOL", [1], "[2]")


@pytest.mark.parametrize(
    "number",
    [
        *("1E5", "1e+05", "-1.5E-3", "0e0", "-0.0", "-0", "1e-400", "5e-324", "1e23"),
        *(str(2**63), str(2**64), str(-(2**63) - 1), "9" * 300, "0." + "0" * 300 + "1"),
        *("NaN", '"NaN"', "Infinity", '"Infinity"', "-Infinity", '"-Infinity"', '"\\u004eaN"'),
    ],
    ids=lambda number: number[:24],
)
def test_a_number_may_be_written_in_any_form(echo, number):
    text = f"[\t0.25 ,\r\n{number} ,3\n]"
    expected = np.array([float(each) for each in json.loads(text)])
    assert_same_floats(echo("FP64", [3], text), expected)


def test_a_wrong_element_is_named(echo):
    before = "[" + "0.5, " * 100
    for wrong in ("01", "-01", "1.", ".5", "+1", "1e", "1.e2", "-", "0x1", "1 2", "", "nan", "inf"):
        assert "not valid JSON" in echo("FP32", [101], f"{before}{wrong}]"), wrong
    for wrong in ("1e39", "-1e39", "true", "null", '"1"'):
        assert "element 100 is" in echo("FP32", [101], f"{before}{wrong}]"), wrong
    assert "number overflow" in echo("FP64", [101], f"{before}1e400]")
    assert "which F16 cannot hold" in echo("FP16", [101], f"{before}65520]")
    assert "nest too deeply" in echo("FP32", [1], "[" * 10_000 + "1" + "]" * 10_000)


def test_lists_may_be_nested_or_empty(echo):
    x = np.arange(600.0).reshape(2, 3, 100)
    for lists in (x, x.reshape(6, 100), x.reshape(2, 300)):
        assert echo("FP32", x.shape, json.dumps(lists.tolist(), indent=1)) == x.ravel().tolist()
    assert echo("FP32", [2, 0], "[[], [ ]]") == echo("FP32", [0], "[]") == []
    assert echo("FP32", [], "2.5") == echo("FP32", [], "[2.5]") == [2.5]


def test_a_damaged_list_is_accepted_only_if_python_reads_it(echo):
    generator = random.Random(0)
    for _ in range(400):
        letters = list("[[10.25, -3e2, 0], [4E-1,NaN , 70]]")
        for _ in range(generator.randint(1, 2)):
            at = generator.randrange(1, len(letters) - 1)
            letters[at : at + generator.randint(0, 1)] = generator.choice(["", *"01-+.eE, []"])
        text = "".join(letters)
        answer = echo("FP64", [2, 3], text)
        try:
            expected = np.array(json.loads(text), float).reshape(2, 3)
        except ValueError:
            expected = None
        if expected is None or np.isinf(expected).any():
            assert isinstance(answer, str), text
        else:
            assert_same_floats(answer, expected.ravel())
