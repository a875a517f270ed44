"""Routing, lifecycle, reports and events."""

import dataclasses
import datetime
import json
import typing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import torchd
from tests.support.daemon import until
from tests.support.modules import Mlp, save_model
from tests.support.wire import admin_pb, inference_pb
from torchd import replies


def test_reports_describe_the_model(client, daemon, x):
    changed = {**Mlp().state_dict(), "second.bias": Mlp().second.bias + 0.5}
    daemon.push("mlp", changed, {"step": "7"}, labels=["new"])
    assert client.models() == [
        replies.ModelInfo("mlp", "serving", 2, False, "", {"new": 2}, None, None)
    ]

    described = client.describe("mlp", "new")
    [method] = described.methods
    assert [(i.name, i.type, i.dtype) for i in method.inputs] == [("x", "tensor", None)]
    assert described.weight_bytes == sum(tensor.nbytes for tensor in changed.values())
    created = daemon.versions("mlp")[2].created.ToDatetime(datetime.UTC)
    assert (described.version.created, described.version.metadata) == (created, {"step": "7"})

    listed = client.versions("mlp")
    assert [(each.version, each.state) for each in listed.versions] == [(1, "warm"), (2, "current")]
    assert (listed.rollback_version, listed.shadow) == (1, None)

    diff = client.diff("mlp", 1, "new")
    assert diff == client.diff("mlp", 1)
    [tensor] = diff.tensors
    assert (tensor.name, tensor.after) == ("second.bias", replies.TensorType("F32", (3,)))
    assert tensor.largest_change == pytest.approx(0.5)
    assert diff.metadata == (replies.TextDiff("step", None, "7"),)

    shapes = {each.name: each.type.shape for each in client.inspect("mlp").tensors}
    assert shapes == {name: tuple(tensor.shape) for name, tensor in changed.items()}
    with pytest.raises(torchd.NotFoundError, match=r"no label 'old'; it has \['new'\]"):
        client.inspect("mlp", "old")


def test_memory_says_what_holds_each_version(client, daemon):
    daemon.push("mlp", Mlp(1).state_dict())
    size = sum(tensor.nbytes for tensor in Mlp().state_dict().values())
    memory = client.memory()
    found = {
        each.version: (each.model, each.weight_bytes, each.held_by) for each in memory.versions
    }
    assert found == {1: ("mlp", size, ("warm",)), 2: ("mlp", size, ("current",))}
    assert memory.resident_bytes > memory.weight_bytes == 2 * size


def test_a_rollout(client, daemon, x):
    client.label("mlp", "stable", 1)
    client.push("mlp", Mlp(1), stage=True, labels=["next"])
    client.shadow("mlp", "next")
    until(lambda: client.predict("mlp", x=x) and client.versions("mlp").shadow.compared)
    assert client.versions("mlp").shadow.latency > datetime.timedelta(0)
    client.shadow("mlp", None)

    client.canary("mlp", 2, 50)
    assert (client.models()[0].canary, client.models()[0].shadow) == (replies.Share(2, 50), None)
    keys = [str(user) for user in range(20)]
    sides = [client.predict("mlp", x=x, routing_key=key).version for key in keys]
    assert set(sides) == {1, 2}
    assert sides == [daemon.call("mlp", {"x": x}, routing_key=k).result().version for k in keys]
    client.canary("mlp", None)
    assert not daemon.info("mlp").HasField("canary")
    with pytest.raises(torchd.InvalidArgumentError, match="needs a percent"):
        client.canary("mlp", 2)

    assert client.activate("mlp", "next", if_current=1).previous_version == 1
    assert not client.rollback("mlp", request_id="once").replayed
    assert client.rollback("mlp", request_id="once").replayed
    assert client.push("mlp", Mlp(2), automatic=True).staged
    assert client.resume("mlp").version == 3
    client.label("mlp", "next", None)
    assert dict(daemon.info("mlp").labels) == {"stable": 1}


def test_unloading_loading_and_deleting(client, daemon, x):
    client.unload("mlp")
    with pytest.raises(torchd.FailedPreconditionError, match="unloaded"):
        client.predict("mlp", x=x)
    Mlp().load_state_dict(client.pull("mlp"))
    client.load("mlp")
    assert client.predict("mlp", x=x).version == 1
    client.delete("mlp", message="done")
    assert (client.models(), daemon.events("mlp")[-1].message) == ([], "done")


def test_load_takes_a_config_as_torchd_yaml_has_it(shared, m, connect, x):
    client = connect(shared)
    config = {
        "inputs": {"x": {"rename": "rows", "dtype": torch.float32, "shape": (-1, 4)}},
        "batching": {"max_size": 16, "max_wait": "2ms"},
        "retention": {"max_age": datetime.timedelta(days=30)},
        "auto_rollback": {"max_failure_rate": "10%"},
        "kinds": {"mel": "signal"},
        "samples": [{"rows": x}],
        "gates": [{"name": "same", "inputs": {"rows": x}, "outputs": {"output": Mlp()(x)}}],
    }
    assert client.load(m, config).version == 2
    described = client.describe(m)
    assert (described.max_batch_size, set(described.kinds)) == (16, {"mel", "signal"})
    [rows] = described.methods[0].inputs
    assert (rows.name, rows.dtype, rows.shape) == ("rows", "F32", (-1, 4))
    with pytest.raises(torchd.FailedPreconditionError, match="same"):
        client.push(m, Mlp(1))
    for wrong, phrase in [({"batch": {}}, "'batch'"), ({"batching": {"max_wait": 2}}, "max_wait")]:
        with pytest.raises(torchd.InvalidArgumentError, match=phrase):
            client.load(m, wrong)


def test_a_config_takes_the_units_and_dtypes_that_the_daemon_reads(serve, models, connect):
    def config(size, time, dtype):
        inputs = {"x": {"dtype": dtype}}
        return {"max_request_size": size, "retention": {"max_age": time}, "inputs": inputs}

    cases = [
        ("64MiB", "1h30m", "f32"),
        ("1.5 kb", "30 Days", "Float32"),
        ("4096", "0", "F32"),
        (4096, "2.5 mins 5ms", "float32"),
    ]
    for index, case in enumerate(cases):
        save_model(models / f"m{index}", Mlp(), json.dumps(config(*case)))
    client = connect(serve())
    for index, case in enumerate(cases):
        client.load(f"m{index}", config(*case) | {"max_queue": 7})
        assert [each.key for each in client.diff(f"m{index}", 1).config] == ["max_queue"]
    for dtype in (np.float32, np.dtype("f4")):
        client.load("m3", config(4096, "150005ms", dtype) | {"max_queue": 8})
        assert [each.key for each in client.diff("m3", 1).config] == ["max_queue"]
    for case, phrase in [
        (("64 megs", "1s", "F32"), "'max_request_size' must be a size"),
        ((1, "1 week", "F32"), "'retention.max_age' must be a time"),
        ((1, "1s", "F33"), "inputs.x.dtype: 'F33'"),
    ]:
        with pytest.raises(torchd.InvalidArgumentError, match=phrase):
            client.load("m0", config(*case))


def test_a_config_takes_the_short_forms_that_the_daemon_reads(share, models, m, connect):
    config = {"inputs": {"x": {"pad": None}}, "outputs": {"output": {"trim": 1}}, "batching": None}
    config |= {"precision": "int8", "max_workers": 1}
    save_model(models / m, Mlp(), json.dumps(config))
    client = connect(share())
    client.load(m, config | {"max_queue": 7})
    assert [each.key for each in client.diff(m, 1).config] == ["max_queue"]


def test_watching(client, daemon):
    with client.watch("mlp", history=1) as events, ThreadPoolExecutor(1) as pool:
        assert next(events).version == 1
        daemon.push("mlp", Mlp(1).state_dict(), message="better")
        event = next(events)
        assert (event.action, event.version, event.message) == ("push", 2, "better")
        rest = pool.submit(list, events)
        events.close()
        assert rest.result(60) == []
    assert [each.version for each in client.watch(history=10, follow=False)] == [1, 2]
    with pytest.raises(torchd.DeadlineExceededError):
        next(client.watch(timeout=0.05))
    with pytest.raises(torchd.NotFoundError):
        next(client.watch("nope"))


def test_the_replies_have_every_field_of_the_protos():
    def compare(cls, descriptor):
        hints = typing.get_type_hints(cls)
        assert set(hints) == set(descriptor.fields_by_name), cls
        assert cls.__name__ in replies.__all__
        for name, hint in hints.items():
            for inner in filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))):
                compare(inner, descriptor.fields_by_name[name].message_type)

    for cls, message in [
        (replies.Change, admin_pb.Change),
        (replies.Description, inference_pb.GetModelResponse),
        (replies.Event, admin_pb.Event),
        (replies.Inspection, admin_pb.InspectModuleResponse),
        (replies.Memory, admin_pb.GetMemoryResponse),
        (replies.Replica, admin_pb.Replica),
        (replies.Versions, admin_pb.ListVersionsResponse),
    ]:
        compare(cls, message.DESCRIPTOR)
