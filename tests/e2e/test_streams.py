"""PredictStream's bounds and endings. test_module_kinds.py covers its state."""

import grpc
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.modules import Gated, Mlp, save_model
from tests.support.wire import outputs_of, value_pb


class Detector(nn.Module):
    """Keeps a recurrent state between chunks, as a voice detector does, and returns it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell = nn.GRUCell(4, 8)
        self.state = torch.zeros(0)

    def forward(self, x: Tensor) -> Tensor:
        self.state = self.cell(x, self.state if self.state.numel() > 0 else None)
        return self.state

    @torch.jit.export
    def reset(self) -> None:
        self.state = torch.zeros(0)


def test_requests_sent_ahead_are_answered_in_order_and_may_call_any_method(serve, models):
    save_model(models / "m", Detector())
    stream, twin = serve().stream("m"), Detector()
    chunks = torch.randn(20, 1, 4)
    for i, x in enumerate(chunks):
        stream.send({"x": x}, model="" if i else "m")
    for x in chunks:
        response = next(stream.call)
        assert response.model == "m"
        assert_close(outputs_of(response)["output"], twin(x))
    stream.ask({}, method="reset")
    assert_close(stream.predict(x=chunks[0])["output"], Detector()(chunks[0]))
    stream.close()


def test_open_streams_are_bounded_and_any_ending_frees_a_place(serve, models, x):
    save_model(models / "m", Mlp(), "max_streams: 3")
    daemon = serve()
    streams = [daemon.stream("m") for _ in range(3)]
    for stream in streams:
        stream.predict(x=x)
    assert daemon.metric("torchd_open_streams", model="m") == 3
    with refused("RESOURCE_EXHAUSTED", "max_streams is 3"):
        daemon.stream("m").predict(x=x)
    daemon.predict("m", x=x)

    streams[0].close()
    streams[1].call.cancel()
    with refused("INVALID_ARGUMENT", "input 'x' is F64[2,4]"):
        streams[2].predict(x=x.double())
    until(lambda: daemon.metric("torchd_open_streams", model="m") == 0)
    daemon.stream("m").close()


def test_a_stream_stays_on_its_model_and_version(daemon, x):
    daemon.push("mlp", Mlp(1).state_dict())
    for fields in ({"model": "other"}, {"version": 2}):
        stream = daemon.stream("mlp")
        assert stream.ask({"x": x}, version=1).version == 1
        assert stream.ask({"x": x}).version == 1
        with refused("INVALID_ARGUMENT", "'mlp'", "version 1"):
            stream.ask({"x": x}, **fields)
    stream = daemon.stream("mlp")
    stream.predict(x=x)
    with refused("INVALID_ARGUMENT", "'mlp'", "has 0 bytes"):
        stream.ask({"x": value_pb.Tensor(dtype="DTYPE_F32")}, model="")
    with refused("NOT_FOUND", "no model 'nope'"):
        daemon.stream("nope").predict(x=x)


def test_a_full_queue_costs_no_stream_its_state_and_cancelling_frees_it(serve, models, gate, x):
    save_model(models / "m", Gated(), "max_queue: 1")
    daemon = serve("--workers", "1")
    running, *waiting = [daemon.stream("m") for _ in range(4)]
    running.send({"x": x, "gate": gate.path})
    until(gate.entered)
    for stream in waiting:
        stream.send({"x": x})
    until(lambda: daemon.metric("torchd_queue_depth") == 3)
    waiting.pop().call.cancel()
    until(lambda: daemon.metric("torchd_open_streams") == 3)
    running.call.cancel()
    until(lambda: daemon.metric("torchd_open_streams") == 2)
    for stream in waiting:
        assert_close(outputs_of(next(stream.call))["output"], Gated()(x))
        stream.close()
    until(lambda: daemon.metric("torchd_open_streams") == 0)


def test_an_idle_stream_is_ended_by_the_drain_timeout(serve, models, x):
    save_model(models / "m", Mlp())
    daemon = serve("--drain-timeout", "200ms")
    stream = daemon.stream("m")
    stream.predict(x=x)
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0
    assert stream.call.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
