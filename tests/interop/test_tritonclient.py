"""The Open Inference Protocol, as NVIDIA's four Python clients speak it."""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.grpc.aio
from torch import Tensor, nn
from torch.testing import assert_close
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.support.daemon import Daemon, until
from tests.support.modules import Accumulator, Gated, Mlp, save_model
from tests.support.sanitizers import SANITIZED
from tests.support.triton import LIBRARIES, Triton

DTYPES = [np.bool_, np.uint8, np.uint16, np.uint32, np.uint64, np.int8, np.int16, np.int32]
DTYPES += [np.int64, np.float16, np.float32, np.float64]


class Echo(nn.Module):
    def forward(self, x: Tensor):
        return x

    @torch.jit.export
    def spectrum(self, x: Tensor):
        return torch.fft.fft(x)


class Pair(nn.Module):
    def forward(self, a: Tensor, b: Tensor):
        return a + b, a - b


class Plain(nn.Module):
    def forward(
        self, words: list[str], times: int, scale: float = 1.0, sizes: list[int] | None = None
    ):
        total = 0 if sizes is None else sum(sizes)
        return ["".join([word] * times) for word in words], scale * total, "done"


class Odd(nn.Module):
    def forward(self, xs: list[Tensor]):
        holes: list[int | None] = [1, None, 3]
        return xs[0] - xs[1], {"a": 0.5}, holes


class Blows(nn.Module):
    def forward(self, x: Tensor):
        return x.repeat(262_144)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """For tests that change nothing."""
    root = tmp_path_factory.mktemp("shared")
    save_model(root / "models/mlp", torch.jit.trace(Mlp(), torch.ones(2, 4)))
    save_model(root / "models/a model ü", Mlp())
    save_model(root / "models/echo", Echo())
    save_model(root / "models/pair", Pair())
    save_model(root / "models/plain", Plain())
    save_model(root / "models/odd", Odd())
    daemon = Daemon(root / "models", "--state-dir", root / "state")
    yield daemon
    daemon.stop()


@pytest.fixture(params=LIBRARIES)
def kind(request):
    return request.param


@pytest.fixture
def triton(shared, kind, connect):
    return connect(shared, kind)


def test_health_and_server_metadata(triton):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.is_model_ready("mlp")
    assert triton.is_model_ready("mlp", "1")
    assert not triton.is_model_ready("mlp", "2")
    assert not triton.is_model_ready("absent")
    server = triton.json("get_server_metadata")
    assert server["name"] == "torchd"
    assert {"binary_tensor_data", "statistics", "model_repository"} <= set(server["extensions"])


@pytest.mark.parametrize("model", ["mlp", "a model ü"])
def test_an_answer_is_torchs_and_names_its_version_and_request(triton, model, x):
    result = triton.ask(model, {"x": x}, request_id='id "7"')
    assert_close(result.as_numpy("output"), Mlp()(x).numpy())
    assert triton.version_of(result) == "1"
    reply = result.get_response()
    assert (reply.id if triton.is_grpc else reply["id"]) == 'id "7"'


def test_every_datatype_crosses_unchanged(triton):
    for dtype in [*DTYPES, ml_dtypes.bfloat16]:
        for shape in [(2, 3), (0, 3)]:
            array = (np.arange(np.prod(shape)).reshape(shape) * 25).astype(dtype)
            answer = triton.ask("echo", {"x": array}).as_numpy("output")
            assert (answer.dtype, answer.shape) == (array.dtype, array.shape)
            assert answer.tobytes() == array.tobytes()


def test_an_image_larger_than_grpcs_default_limit(triton):
    image = torch.randn(3, 640, 640).numpy()
    assert np.array_equal(triton.ask("echo", {"x": image}).as_numpy("output"), image)


def test_outputs_come_as_asked_for_and_positions_work_without_a_config(triton, x):
    y = x * 3
    result = triton.ask("pair", {"b": y, "a": x}, outputs=triton.outputs("output.1"))
    assert result.as_numpy("output.0") is None
    assert_close(result.as_numpy("output.1"), (x - y).numpy())
    outputs = triton.outputs("OUTPUT__1", "OUTPUT__0")
    result = triton.ask("pair", {"INPUT__1": y, "INPUT__0": x}, outputs=outputs)
    assert_close(result.as_numpy("OUTPUT__0"), (x + y).numpy())
    assert_close(result.as_numpy("OUTPUT__1"), (x - y).numpy())


def test_strings_scalars_and_lists_travel_as_tensors(triton):
    words = np.array(["ü".encode(), b"", b"a\0b"], dtype=object)
    inputs = {"words": words, "times": np.int32([2]), "scale": np.float32([0.5])}
    result = triton.ask("plain", inputs | {"sizes": np.int8([3, -10])})
    assert result.as_numpy("output.0").tolist() == [word * 2 for word in words]
    assert result.as_numpy("output.1").tolist() == [-3.5]
    assert result.as_numpy("output.2").tolist() == [b"done"]
    assert triton.ask("plain", inputs | {"words": words[:0]}).as_numpy("output.0").shape == (0,)
    assert triton.tensors("inputs", "plain") == {
        "words": ("BYTES", [-1]),
        "times": ("INT64", [1]),
        "scale": ("FP64", [1]),
        "sizes": ("INT64", [-1]),
    }


def test_what_is_no_plain_list_comes_member_by_member(shared, connect, x):
    triton = connect(shared, "http")
    result = triton.ask("odd", {"INPUT__1": x, "INPUT__0": x * 3})
    names = [output["name"] for output in result.get_response()["outputs"]]
    assert names == ["output.0", "output.1.a", "output.2.0", "output.2.2"]
    assert_close(result.as_numpy("output.0"), (x * 2).numpy())
    assert "output.1" not in triton.tensors("outputs", "odd")

    with pytest.raises(
        InferenceServerException, match="model 'odd' version 1: .* outputs are: 'output.0'"
    ):
        triton.ask(
            "odd", {"xs.0": x, "xs.1": x}, outputs=triton.outputs("output.1.b"), request_id="r"
        )
    assert shared.metric("torchd_requests_total", model="odd", code="INVALID_ARGUMENT") == 1
    shared.wait_for_log("no output 'output.1.b'.*request 'r'")


def test_a_missing_extension_is_named(triton):
    for call in (triton.unregister_system_shared_memory, triton.get_log_settings):
        with pytest.raises(InferenceServerException, match="lacks Triton's extensions"):
            call()


def test_the_top_classes_of_each_row(triton, x):
    result = triton.ask("mlp", {"x": x}, outputs=triton.outputs("output", class_count=2))
    top = Mlp()(x).topk(2)
    found = [[entry.decode().split(":") for entry in row] for row in result.as_numpy("output")]
    assert [[int(index) for _, index in row] for row in found] == top.indices.tolist()
    assert_close(torch.tensor([[float(score) for score, _ in row] for row in found]), top.values)


def test_each_mistake_is_named(triton, x):
    words = np.array([b"a"], dtype=object)
    for model, inputs, options, message in [
        ("mpl", {"x": x}, {}, "no model 'mpl'"),
        ("mlp", {"x": x}, {"model_version": "7"}, "no version 7"),
        ("mlp", {"x": x}, {"model_version": "stable"}, "no version has the label 'stable'"),
        ("mlp", {"y": x}, {}, "no input 'y'"),
        ("mlp", {"x": x.double()}, {}, r"input 'x' is F64\[2,4\]"),
        ("mlp", {"x": words}, {}, "input 'x' is a string"),
        ("mlp", {"x": x}, {"outputs": triton.outputs("outptu")}, "did you mean 'output'"),
        ("mlp", {"x": x}, {"sequence_id": 5}, "no sequences"),
        ("pair", {"a": x}, {}, "input 'b' is missing"),
        ("pair", {"a": x, "b": x, "INPUT__1": x}, {}, "two inputs are named 'b'"),
        ("plain", {"words": words, "times": np.int64([1, 2])}, {}, "tensor of one element"),
        ("plain", {"words": words, "times": np.float32([1.5])}, {}, "is a float; expected an int"),
        (
            "echo",
            {"x": x},
            {"parameters": {"method": "spectrum"}},
            "C64, which this protocol lacks",
        ),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            triton.ask(model, inputs, **options)
    inputs = triton.inputs({"x": x})
    inputs[0].set_shared_memory("region", 32)
    with pytest.raises(InferenceServerException, match="no shared memory"):
        triton.infer("mlp", inputs)


def test_requests_may_be_compressed(triton, x):
    for algorithm in ("gzip", "deflate"):
        keys = ["request_compression_algorithm", "response_compression_algorithm"]
        options = dict.fromkeys(["compression_algorithm"] if triton.is_grpc else keys, algorithm)
        assert_close(triton.ask("mlp", {"x": x}, **options).as_numpy("output"), Mlp()(x).numpy())


def test_http_tensors_may_be_json(shared, connect):
    triton = connect(shared, "http")
    outputs = triton.outputs("output", binary_data=False)
    arrays = [np.array([[0, 1]], dtype) for dtype in DTYPES if dtype != np.float16]
    arrays += [np.float32([0.1, 1e-45, np.nan, -np.inf]), np.uint64([2**64 - 1]), np.float64([0.1])]
    for array in arrays:
        result = triton.infer(
            "echo", triton.inputs({"x": array}, binary_data=False), outputs=outputs
        )
        np.testing.assert_array_equal(result.as_numpy("output"), array, strict=True)


@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_many_calls_at_once_each_get_their_own_answer(shared, connect, kind):
    triton, rows = connect(shared, kind), torch.randn(40, 1, 4)
    if kind == "http":
        calls = [triton.async_infer("mlp", triton.inputs({"x": x})) for x in rows]
        results = [call.get_result() for call in calls]
    else:
        boxes = [queue.SimpleQueue() for _ in rows]
        for x, box in zip(rows, boxes, strict=True):
            triton.async_infer(
                "mlp", triton.inputs({"x": x}), lambda result, error, box=box: box.put(result)
            )
        results = [box.get(timeout=60) for box in boxes]
    assert_close(np.stack([result.as_numpy("output") for result in results]), Mlp()(rows).numpy())


def test_metadata_comes_from_the_trace_the_config_or_the_samples(serve, models, connect, kind):
    save_model(models / "traced", torch.jit.trace(Mlp(), torch.ones(3, 4)))
    save_model(models / "typed", Mlp(), "inputs: {x: {dtype: F32, shape: [-1, 4]}}\nbatching: {}")
    save_model(
        models / "sampled", Echo(), "samples: [{x: [[[1, 2, 3]]]}, {x: [[[1, 2, 3], [4, 5, 6]]]}]"
    )
    save_model(models / "unknown", Mlp())
    daemon = serve()
    triton = connect(daemon, kind)
    triton.ask("traced", {"x": torch.ones(5, 4)})
    daemon.push("traced", Mlp(1).state_dict())

    for model in ("traced", "typed"):
        assert triton.tensors("inputs", model) == {"x": ("FP32", [-1, 4])}
        assert triton.tensors("outputs", model) == {"output": ("FP32", [-1, 3])}
    assert triton.tensors("inputs", "sampled") == {"x": ("INT64", [-1, -1, 3])}
    assert triton.tensors("outputs", "sampled") == {"output": ("INT64", [-1, -1, 3])}
    assert triton.tensors("inputs", "unknown") == {"x": ("", [-1])}
    assert triton.json("get_model_metadata", "traced")["versions"] == ["1", "2"]

    config = triton.json("get_model_config", "typed")
    assert (config["max_batch_size"], config["platform"]) == (8, "pytorch_libtorch")
    assert (config["input"][0]["data_type"], list(map(int, config["input"][0]["dims"]))) == (
        "TYPE_FP32",
        [4],
    )
    assert "dynamic_batching" in config
    assert not triton.json("get_model_config", "traced").get("max_batch_size")


def test_versions_labels_canaries_statistics_and_the_repository(daemon, models, connect, kind, x):
    triton = connect(daemon, kind)
    daemon.push("mlp", Mlp(1).state_dict(), stage=True, labels=["next"])
    for version, seed in [("", 0), ("1", 0), ("2", 1), ("next", 1)]:
        result = triton.ask("mlp", {"x": x}, model_version=version)
        assert_close(result.as_numpy("output"), Mlp(seed)(x).numpy())
        assert triton.version_of(result) == str(seed + 1)
    with pytest.raises(InferenceServerException):
        triton.ask("mlp", {"x": x[:, :1]})

    first, second = triton.json("get_inference_statistics")["model_stats"]
    assert triton.json("get_inference_statistics", "mlp", "next")["model_stats"] == [second]
    counts = {key: int(value.get("count", 0)) for key, value in first["inference_stats"].items()}
    assert (counts["success"], counts["queue"], counts["fail"], counts["cache_hit"]) == (2, 2, 1, 0)
    assert (int(first["inference_count"]), int(first["execution_count"])) == (2, 3)
    assert int(first["inference_stats"]["compute_infer"]["ns"]) > 0
    assert daemon.metric("torchd_requests_total", model="mlp") == 5

    daemon.ctl("canary", "mlp", 2, 50)
    assert sorted(triton.version_of(triton.ask("mlp", {"x": x})) for _ in range(4)) == list("1122")
    keyed = [triton.ask("mlp", {"x": x}, parameters={"routing_key": "k"}) for _ in range(4)]
    assert len({triton.version_of(result) for result in keyed}) == 1

    def index():
        entries = triton.json("get_model_repository_index")
        return [(entry["name"], entry["version"], entry["state"]) for entry in entries]

    assert index() == [("mlp", "1", "READY"), ("mlp", "2", "READY")]
    triton.unload_model("mlp")
    assert index() == [("mlp", "1", "UNAVAILABLE")]
    assert not triton.is_model_ready("mlp")
    triton.load_model("mlp")
    assert triton.is_model_ready("mlp")
    with pytest.raises(InferenceServerException, match="'config' is not supported"):
        triton.load_model("mlp", config="{}")
    with pytest.raises(InferenceServerException, match="no model 'absent'"):
        triton.load_model("absent")


@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_beyond_loopback_only_the_calls_that_change_things_are_refused(
    serve, models, connect, kind, x
):
    save_model(models / "mlp", Mlp())
    daemon = serve(f"--{kind}", "0.0.0.0:0")
    daemon.http_address = daemon.http_address.replace("0.0.0.0", "127.0.0.1")
    triton = connect(daemon, kind)
    for change in (triton.unload_model, triton.load_model):
        with pytest.raises(InferenceServerException, match="--insecure-admin"):
            change("mlp")
    assert triton.json("get_model_repository_index")[0]["state"] == "READY"
    assert_close(triton.ask("mlp", {"x": x}).as_numpy("output"), Mlp()(x).numpy())


class Streaming:
    def __init__(self, triton):
        self.triton, self.replies = triton, queue.SimpleQueue()
        triton.start_stream(lambda result, error: self.replies.put(error or result))

    def send(self, model, inputs, **options):
        self.triton.async_stream_infer(model, self.triton.inputs(inputs), **options)

    def next(self):
        return self.replies.get(timeout=60)


def test_a_stream_answers_in_order_outlives_errors_and_keeps_no_state(serve, models, connect):
    save_model(models / "mlp", Mlp(), "batching: {}")
    save_model(models / "sum", Accumulator())
    stream = Streaming(connect(serve()))
    rows = torch.randn(900, 1, 4)
    for i, x in enumerate(rows):
        stream.send(["mlp", "sum", "absent"][i % 3], {"x": x}, request_id=str(i))
    for i, x in enumerate(rows):
        reply = stream.next()
        if i % 3 == 2:
            assert "no model 'absent'" in reply.message()
        else:
            assert reply.get_response().id == str(i)
            assert_close(reply.as_numpy("output"), Mlp()(x * (1 + i % 3)).numpy())
    stream.triton.stop_stream()


def test_an_asyncio_stream_ends_when_its_requests_do(shared):
    rows = torch.randn(5, 1, 4)

    async def requests():
        for x in rows:
            given = tritonclient.grpc.aio.InferInput("x", [1, 4], "FP32")
            yield {"model_name": "mlp", "inputs": [given.set_data_from_numpy(x.numpy())]}

    async def run():
        async with tritonclient.grpc.aio.InferenceServerClient(shared.address) as client:
            return [
                result.as_numpy("output") async for result, _ in client.stream_infer(requests())
            ]

    assert_close(np.stack(asyncio.run(run())), Mlp()(rows).numpy())


def test_a_streams_requests_share_a_batch_and_leave_the_queue_when_it_is_cancelled(
    serve, models, gate, x
):
    save_model(models / "gated", Gated())
    save_model(models / "mlp", Mlp(), "batching: {}\nsamples: [{x: [[1.0, 2, 3, 4]]}]")
    daemon = serve("--workers", 1)
    blocker = daemon.call("gated", {"x": x, "gate": gate.path})
    until(gate.entered)
    kept, dropped = Streaming(Triton(daemon)), Streaming(Triton(daemon))
    for stream in (kept, dropped):
        for _ in range(3):
            stream.send("mlp", {"x": x})
    kept.send("mlp", {"x": x}, timeout=1)
    until(lambda: daemon.metric("torchd_queue_depth", model="mlp") >= 6)
    dropped.triton.stop_stream(cancel_requests=True)
    until(lambda: daemon.metric("torchd_requests_total", model="mlp", code="CANCELLED") == 3)
    gate.open()
    blocker.result()
    for _ in range(3):
        assert_close(kept.next().as_numpy("output"), Mlp()(x).numpy())
    assert "deadline passed" in kept.next().message()
    (statistics,) = kept.triton.json("get_inference_statistics", "mlp")["model_stats"]
    assert (statistics["inference_count"], statistics["execution_count"]) == ("6", "1")
    for stream in (kept, dropped):
        stream.triton.close()
        stream.triton.loop.close()


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_priority_one_is_the_highest(serve, models, gate, transport):
    save_model(models / "gated", Gated())
    save_model(models / "mlp", Mlp(), "max_queue: 1")
    daemon, x = serve("--workers", 1), torch.randn(2000, 4)  # large enough to be used in place
    blocker = daemon.call("gated", {"x": x, "gate": gate.path})
    until(gate.entered)

    def ask(priority):
        triton = Triton(daemon, transport)
        try:
            return triton.ask("mlp", {"x": x}, priority=priority).as_numpy("output")
        finally:
            triton.close()
            triton.loop.close()

    with ThreadPoolExecutor() as pool:
        try:
            second = pool.submit(ask, 2)
            until(lambda: daemon.metric("torchd_queue_depth", model="mlp") == 1)
            first = pool.submit(ask, 1)
            assert "gave way" in str(second.exception(60))
        finally:
            gate.open()
    assert_close(first.result(), Mlp()(x).numpy())
    blocker.result()


def test_a_stream_that_is_not_read_holds_few_answers(serve, models):
    save_model(models / "m", Blows())
    daemon = serve()
    before = daemon.metric("torchd_process_resident_memory_bytes")
    request = service_pb2.ModelInferRequest(
        model_name="m",
        inputs=[{"name": "x", "datatype": "FP32", "shape": [4]}],
        raw_input_contents=[bytes(16)],
    )
    # The client would otherwise widen its window, and take in answers that it has not read.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
    stub = service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(daemon.address, options))
    replies = stub.ModelStreamInfer(iter([request] * 100))
    for taken in range(1, 101):
        assert len(next(replies).infer_response.raw_output_contents[0]) == 2**22
        # Beside the 64 MiB in the daemon, some are on their way in gRPC's buffers.
        assert daemon.metric("torchd_requests_total") <= taken + 24
    assert list(replies) == []
    if not SANITIZED:
        until(lambda: daemon.metric("torchd_process_resident_memory_bytes") < before + 2**27)


def test_an_idle_stream_does_not_hold_up_a_drain(serve, models, connect, x):
    save_model(models / "mlp", Mlp())
    daemon = serve("--drain-timeout", "1h")
    stream = Streaming(connect(daemon))
    stream.send("mlp", {"x": x})
    stream.next()
    daemon.stop()
    assert "torchd is stopping" in stream.next().message()
