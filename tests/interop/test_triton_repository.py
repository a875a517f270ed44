"""Model folders as Triton lays them out."""

import queue
import shutil

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close
from tritonclient.utils import InferenceServerException

from tests.support.daemon import until
from tests.support.exporting import compile_package
from tests.support.modules import Gated, Mlp, save_model
from tests.support.triton import MLP_CONFIG, save_triton, save_version

ALL = "version_policy { all {} }"


class Three(nn.Module):
    def forward(self, a: Tensor, b: Tensor):
        return a + b, a - b, a * b


class Keyed(nn.Module):
    def forward(self, features: dict[str, Tensor]):
        return features["left"] - features["right"]


class Listed(nn.Module):
    def forward(self, xs: list[Tensor]):
        return [xs[0] + xs[1], xs[0] - xs[1]]


class Words(nn.Module):
    def forward(self, texts: list[str], ids: Tensor):
        assert ids.dim() == 1
        return [text.upper() for text in texts], ids * 2


class Renamed(Mlp):
    def forward(self, pixels: Tensor):
        return self.second(torch.tanh(self.first(pixels))), pixels


def tensors(kind, *names):
    return "".join(
        f'{kind} {{ name: "{name}" data_type: TYPE_FP32 dims: [-1, 4] }}\n' for name in names
    )


def answering(triton, model="m"):
    return [int(version) for version in triton.json("get_model_metadata", model)["versions"]]


def check(triton, x, seed, version, asked=""):
    result = triton.ask("m", {"INPUT__0": x}, model_version=asked)
    assert triton.version_of(result) == str(version)
    assert_close(result.as_numpy("OUTPUT__0"), Mlp(seed)(x).numpy())


def test_the_version_policy_says_which_folders_answer(serve, models, connect, x):
    policies = {
        "default": ("", [10]),
        "latest": ("version_policy: { latest: { num_versions: 2 }}", [2, 10]),
        "all": (ALL, [1, 2, 10]),
        "specific": ("version_policy: { specific: { versions: [1, 2, 7] }}", [1, 2]),
    }
    for name, (policy, _) in policies.items():
        folder = save_triton(models / name, MLP_CONFIG + policy, {n: Mlp(n) for n in (1, 2, 10)})
        save_version(folder, "011", Mlp())
        save_version(folder, "old", Mlp())
    for _restart in range(2):
        daemon = serve()
        triton = connect(daemon)
        for name, (_, numbers) in policies.items():
            assert answering(triton, name) == numbers == list(daemon.versions(name))
            for asked in ["", *map(str, numbers)]:
                result = triton.ask(name, {"INPUT__0": x}, model_version=asked)
                assert_close(
                    result.as_numpy("OUTPUT__0"), Mlp(int(asked or numbers[-1]))(x).numpy()
                )
        assert not triton.is_model_ready("default", "2")
        assert "version_policy names 7, which has no folder" in daemon.log()
        daemon.stop()


def test_names_bind_by_argument_by_position_by_order_or_by_key(serve, models, connect, x):
    a, b = x, x * 3 + 1
    cases = {
        "argument": (Three, {"b": b, "a": a}, {"P__2": a * b, "S__0": a + b}),
        "position": (Three, {"second__1": b, "first__0": a}, {"OUTPUT__1": a - b}),
        "order": (Three, {"b": a, "z__0": b}, {"sum": a + b, "difference__0": a - b}),
        "list": (Listed, {"IN__1": b, "IN__0": a}, {"OUT__1": a - b}),
        "key": (Keyed, {"right": b, "left": a}, {"OUTPUT__0": a - b}),
    }
    for name, (cls, inputs, outputs) in cases.items():
        config = 'backend: "pytorch"\n' + tensors("input", *inputs) + tensors("output", *outputs)
        save_triton(models / name, config, {1: cls()})
    daemon = serve()
    triton = connect(daemon, "http")
    for name, (_, inputs, outputs) in cases.items():
        result = triton.ask(name, inputs)
        assert [output["name"] for output in result.get_response()["outputs"]] == list(outputs)
        assert_close({key: torch.tensor(result.as_numpy(key)) for key in outputs}, outputs)
        assert_close(daemon.predict(name, **inputs), outputs)
        assert triton.tensors("inputs", name) == dict.fromkeys(inputs, ("FP32", [-1, 4]))


@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_strings_reshapes_and_labels(serve, models, connect, kind, x):
    one = "dims: [1] reshape: { shape: [ ] }"
    config = f"""max_batch_size: 4
        input [ {{ name: "TEXT__0" data_type: TYPE_STRING {one} }},
                {{ name: "ID__1" data_type: TYPE_INT64 {one} }} ]
        output [ {{ name: "LOUD__0" data_type: TYPE_STRING {one} }},
                 {{ name: "TWICE__1" data_type: TYPE_INT64 {one} }} ]"""
    save_triton(models / "words", config, {1: Words()})
    config = MLP_CONFIG.replace("[ 3 ]", '[ 3 ] label_filename: "labels.txt"')
    folder = save_triton(
        models / "m", config.replace("[ 4 ]", "[ 4 ] format: FORMAT_NCHW"), {1: Mlp()}
    )
    labels = ["cat", "dog: good", "émeu"]
    (folder / "labels.txt").write_bytes("".join(f"{label}\r\n" for label in labels).encode())
    triton = connect(serve(), kind)

    texts = np.array([[b"a"], [b"bc"]], dtype=object)
    result = triton.ask("words", {"TEXT__0": texts, "ID__1": np.int64([[3], [4]])})
    assert result.as_numpy("LOUD__0").tolist() == [[b"A"], [b"BC"]]
    assert result.as_numpy("TWICE__1").tolist() == [[6], [8]]
    assert triton.tensors("inputs", "words") == {
        "TEXT__0": ("BYTES", [-1, 1]),
        "ID__1": ("INT64", [-1, 1]),
    }

    with pytest.raises(InferenceServerException, match=r"shape \[1,2\]; expected \[-1,1\]"):
        triton.ask("words", {"TEXT__0": texts.T, "ID__1": np.int64([[3]])})

    result = triton.ask("m", {"INPUT__0": x}, outputs=triton.outputs("OUTPUT__0", class_count=5))
    names = [
        [entry.decode().split(":", 2)[2] for entry in row] for row in result.as_numpy("OUTPUT__0")
    ]
    assert names == [[labels[i] for i in row] for row in Mlp()(x).argsort(descending=True)]
    config = triton.json("get_model_config", "m")
    assert (config["max_batch_size"], config["input"][0]["format"]) == (8, "FORMAT_NCHW")


def test_the_declared_types_are_enforced(serve, models, connect, x):
    save_triton(models / "m", MLP_CONFIG, {1: Mlp()})
    save_triton(models / "dims", MLP_CONFIG.replace("[ 3 ]", "[ 1000 ]"), {1: Mlp()})
    save_triton(models / "width", MLP_CONFIG.replace("[ 4 ]", "[ 5 ]"), {1: Mlp()})
    daemon = serve()
    triton = connect(daemon)
    with pytest.raises(InferenceServerException, match=r"is F32\[4\]; expected F32\[-1,4\]"):
        triton.ask("m", {"INPUT__0": x[0]})
    assert daemon.ctl("describe", "m")["warnings"] == []
    assert (
        "F32[-1,1000], but it is such as F32[1,3]" in daemon.ctl("describe", "dims")["warnings"][0]
    )
    assert "fails on zeros" in daemon.ctl("describe", "width")["warnings"][0]
    assert (
        "known to work"
        not in daemon.call("width", {"INPUT__0": torch.ones(2, 5)}).exception().details()
    )


def test_a_requests_timeout_counts_only_if_the_config_allows_it(serve, models, connect, gate, x):
    allowed = "dynamic_batching { default_queue_policy { allow_timeout_override: true } }"
    save_triton(models / "m", MLP_CONFIG, {1: Mlp()})
    save_triton(models / "strict", MLP_CONFIG + allowed, {1: Mlp()})
    save_model(models / "gated", Gated())
    daemon = serve("--workers", 1)
    blocker = daemon.call("gated", {"x": x, "gate": gate.path})
    until(gate.entered)
    triton, replies = connect(daemon), {"m": queue.SimpleQueue(), "strict": queue.SimpleQueue()}
    for name, box in replies.items():
        triton.async_infer(
            name,
            triton.inputs({"INPUT__0": x}),
            lambda result, error, box=box: box.put(error or result),
            timeout=1,
        )
    until(lambda: daemon.metric("torchd_queue_depth") + daemon.metric("torchd_requests_total") == 2)
    gate.open()
    blocker.result()
    assert_close(replies["m"].get(timeout=60).as_numpy("OUTPUT__0"), Mlp()(x).numpy())
    assert "'timeout' is 1 microseconds" in replies["strict"].get(timeout=60).message()


def test_batching_settings_are_used_and_tuning_is_reported(serve, models):
    config = """
        # Every row waits for the others.
        dynamic_batching { preferred_batch_size: [ 4 ] max_queue_delay_microseconds: 10000000 }
        instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] } ]
        parameters: { key: "INFERENCE_MODE" value: { string_value: "true" } }
        optimization { cuda { graphs: true } }
        response_cache { enable: True }
        model_warmup [ { batch_size: 1 inputs { key: "INPUT__0" value: { zero_data: true } } } ]
        default_model_filename: "traced.pth"
    """
    folder = save_triton(models / "m", "", {})
    (folder / "config.pbtxt").write_text("\ufeff" + MLP_CONFIG + config, newline="\r\n")
    (folder / "torchd.yaml").write_text("samples: [{INPUT__0: [[1, 2, 3, 4]]}]")
    save_version(folder, 1, Mlp(), "traced.pth")
    daemon = serve(path=folder)
    rows = torch.randn(8, 1, 4)
    for call in [daemon.call("m", {"INPUT__0": x}) for x in rows]:
        call.result()
    assert daemon.metric("torchd_batch_size_count") == 1
    warnings = "\n".join(daemon.ctl("describe", "m")["warnings"])
    for setting in [
        "preferred_batch_size",
        "instance_group",
        "'INFERENCE_MODE'",
        "optimization",
        "response_cache",
        "model_warmup",
    ]:
        assert f"{setting} is ignored" in warnings
        assert daemon.log().count(f"{setting} is ignored") == 1
    assert "runs on the CPU" in warnings


def test_a_setting_that_changes_results_refuses_only_its_model(serve, models, x):
    step = 'step [ { model_name: "m" model_version: -1 input_map { key: "a" value: "b" } } ]'
    control = 'control_input [ { name: "S__1" control [ { fp32_false_true: [0, 1] } ] } ]'
    refused = {
        "ensemble": (f'platform: "ensemble" ensemble_scheduling {{ {step} }}', "no ensembles"),
        "sequence": (f"{MLP_CONFIG} sequence_batching {{ {control} }}", "sequence_batching"),
        "onnx": ('platform: "onnxruntime_onnx"', "platform 'onnxruntime_onnx'"),
        "python": ('backend: "python"', "backend 'python'"),
        "runtime": ('backend: "pytorch" runtime: "model.py"', "runs no Python"),
        "decoupled": ("model_transaction_policy { decoupled: true }", "decoupled"),
        "ragged": (
            MLP_CONFIG.replace("[ 4 ]", "[ 4 ] allow_ragged_batch: true"),
            "allow_ragged_batch",
        ),
        "typo": (
            MLP_CONFIG + "dynamic_bathing {}",
            "line 6: unknown key 'dynamic_bathing' (did you mean 'dynamic_batching'?)",
        ),
        "position": (
            MLP_CONFIG.replace("INPUT__0", "INPUT__1"),
            "input 'INPUT__1' has no counterpart",
        ),
        "escape": ('default_model_filename: "../../m/1/model.pt"', "default_model_filename"),
        "no file": ('default_model_filename: "other.pt"', "there is no '1/other.pt'"),
        "dtype": (
            MLP_CONFIG.replace("FP32 dims: [ 3", "INT64 dims: [ 3"),
            "output 'OUTPUT__0' is F32[1,3], not I64",
        ),
        "no choice": ("version_policy { specific { versions: 2 } }", "chooses none"),
    }
    for name, (config, _) in refused.items():
        save_triton(models / name, config, {1: Mlp()})
    save_triton(models / "m", MLP_CONFIG, {1: Mlp()})
    daemon = serve("--ready-when", "any")
    for name, (_, reason) in refused.items():
        assert reason in until(lambda name=name: daemon.info(name).problem)
        assert f"model '{name}'" in daemon.call(name, {"INPUT__0": x}).exception().details()
    assert_close(daemon.predict("m", INPUT__0=x)["OUTPUT__0"], Mlp()(x))


def test_adding_and_removing_a_folder_deploys_and_goes_back(serve, models, connect, x):
    folder = save_triton(models / "m", MLP_CONFIG, {1: Mlp(1), 2: Mlp(2)})
    daemon = serve()
    triton = connect(daemon)
    check(triton, x, 2, 2)
    save_version(folder, 20261225, Renamed(3))
    until(lambda: answering(triton) == [20261225])
    check(triton, x, 3, 20261225)

    (folder / "20261225").rename(folder / "withdrawn")
    until(lambda: answering(triton) == [2])
    (folder / "2").rename(folder / "older")
    until(lambda: answering(triton) == [1])
    check(triton, x, 1, 1)

    (folder / "config.pbtxt").write_text(MLP_CONFIG + ALL + "instance_group { count: 3 }")
    (folder / "older").rename(folder / "2")
    until(lambda: answering(triton) == [1, 2] and daemon.info("m").current_version == 2)
    assert list(daemon.versions("m")) == [1, 2, 20261225]
    assert daemon.info("m").problem == ""


def test_a_broken_folder_costs_only_its_own_version(serve, models, connect, x):
    folder = save_triton(models / "m", MLP_CONFIG + ALL, {1: Mlp(1), 2: Mlp(2), 3: Mlp(3)})
    (folder / "3/model.pt").write_text("half")
    daemon = serve()
    triton = connect(daemon)
    assert answering(triton) == [1, 2]
    check(triton, x, 2, 2)
    assert "3/model.pt" in daemon.info("m").problem
    with pytest.raises(InferenceServerException, match="3/model.pt"):
        triton.load_model("m")
    torch.jit.script(Mlp(3)).save(folder / "3/model.pt")
    until(lambda: daemon.info("m").current_version == 3 and not daemon.info("m").problem)
    check(triton, x, 3, 3)


def test_a_number_is_never_given_to_other_weights(serve, models, connect, x):
    folder = save_triton(
        models / "m",
        MLP_CONFIG + "version_policy { specific { versions: [1, 3, 4] } }",
        {1: Mlp(1), 2: Mlp(2)},
    )
    daemon = serve(poll="0")
    triton = connect(daemon)
    assert daemon.push("m", Mlp(7).state_dict()).version == 3
    check(triton, x, 7, 3)
    check(triton, x, 1, 1, asked="1")

    save_version(folder, 3, Mlp(3))
    assert "rename the folder to the next free number, 4" in daemon.refusal("load", "m")
    check(triton, x, 7, 3)
    (folder / "3").rename(folder / "4")
    triton.load_model("m")
    check(triton, x, 3, 4)

    torch.jit.script(Mlp(5)).save(folder / "4/model.pt")
    daemon.stop()
    daemon = serve(poll="0")
    assert "made from another module" in daemon.info("m").problem
    check(connect(daemon), x, 3, 4)


def test_pushes_rollbacks_and_holds_outlast_a_restart(serve, models, connect, x):
    folder = save_triton(models / "m", MLP_CONFIG, {1: Mlp(1)})
    daemon = serve()
    save_version(folder, 2, Mlp(2))
    until(lambda: daemon.info("m").current_version == 2)
    daemon.ctl("rollback", "m")
    daemon.stop()
    save_version(folder, 3, Mlp(3))
    daemon = serve()
    triton = connect(daemon)
    check(triton, x, 1, 1)
    check(triton, x, 3, 3, asked="3")
    daemon.ctl("resume", "m")
    check(triton, x, 3, 3)
    daemon.push("m", Mlp(4).state_dict())
    daemon.stop()
    check(connect(serve()), x, 4, 4)


def test_a_config_edit_reaches_the_folders_versions_and_takes_no_number(serve, models, connect, x):
    folder = save_triton(
        models / "m", MLP_CONFIG.replace("[ 4 ]", "[ 5 ]") + ALL, {1: Mlp(1), 2: Mlp(2)}
    )
    serve().stop()
    (folder / "config.pbtxt").write_text(MLP_CONFIG + ALL)
    for _restart in range(2):
        daemon = serve(poll="0")
        triton = connect(daemon)
        check(triton, x, 1, 1, asked="1")
        check(triton, x, 2, 2)
        daemon.stop()
    shutil.move(folder, models.parent)
    daemon = serve(poll="0")
    triton = connect(daemon)
    check(triton, x, 1, 1, asked="1")

    shutil.move(models.parent / "m", models)
    save_version(folder, 3, Mlp(3))
    triton.load_model("m")
    check(triton, x, 3, 3)
    daemon.push("m", Mlp(4).state_dict())
    (folder / "config.pbtxt").write_text(MLP_CONFIG + ALL + "dynamic_batching {}")
    triton.load_model("m")
    check(triton, x, 4, 4)
    assert [
        daemon.ctl("describe", "m", "--version", n)["max_batch_size"] for n in daemon.versions("m")
    ] == [8] * 4
    assert daemon.events("m")[-1].detail == "version 4 took the changed config"


def test_a_slip_in_the_config_is_refused_but_a_new_folder_may_bring_new_names(
    serve, models, connect, x
):
    folder = save_triton(models / "m", MLP_CONFIG, {1: Mlp(1)})
    triton = connect(serve(poll="0"))
    check(triton, x, 1, 1)
    for slip, message in [
        (MLP_CONFIG.replace("[ 4 ]", "[ 5 ]"), "a recent request"),
        ("", "lists no inputs"),
    ]:
        (folder / "config.pbtxt").write_text(slip)
        with pytest.raises(InferenceServerException, match=message):
            triton.load_model("m")
        check(triton, x, 1, 1)

    (folder / "config.pbtxt").write_text(tensors("input", "a", "b") + tensors("output", "sum"))
    save_version(folder, 2, Three())
    triton.load_model("m")
    assert answering(triton) == [2]
    assert_close(triton.ask("m", {"a": x, "b": x}).as_numpy("sum"), (x + x).numpy())


@pytest.mark.parametrize(
    ("choice", "seed", "version"),
    [(("activate", "m", 1), 1, 1), (("rollback", "m"), 1, 1), (("push", "m", "weights.pt"), 7, 3)],
)
def test_removing_a_folder_brings_back_what_a_person_chose(
    serve, models, connect, x, monkeypatch, tmp_path, choice, seed, version
):
    monkeypatch.chdir(tmp_path)
    torch.save(Mlp(7).state_dict(), "weights.pt")
    folder = save_triton(models / "m", MLP_CONFIG, {1: Mlp(1)})
    daemon = serve(poll="0")
    save_version(folder, 2, Mlp(2))
    daemon.ctl("load", "m")
    daemon.ctl(*choice)
    save_version(folder, 10, Mlp(10))
    daemon.ctl("load", "m")
    shutil.rmtree(folder / "10")
    daemon.ctl("load", "m")
    daemon.ctl("resume", "m")
    check(connect(daemon), x, seed, version)


def test_an_overwritten_folder_is_never_reported_as_loaded(serve, models, connect, x):
    folder = save_triton(models / "m", MLP_CONFIG + ALL, {1: Mlp(1), 2: Mlp(2)})
    daemon = serve(poll="0")
    triton = connect(daemon)
    for number, advice in [(1, "restore or remove"), (2, "so rename")]:
        triton.unload_model("m")
        torch.jit.script(Mlp(9)).save(folder / f"{number}/model.pt")
        with pytest.raises(InferenceServerException, match=f"{advice}.*version 2 is serving"):
            triton.load_model("m")
        check(triton, x, number, number, asked=str(number))
    daemon.ctl("delete", "m")
    daemon.stop()
    torch.jit.script(Mlp(8)).save(folder / "2/model.pt")
    daemon = serve(ready=False)
    assert "next free number, 3" in until(lambda: (info := daemon.info("m")) and info.problem)


def test_unloading_and_deleting_keep_the_folders_numbers(serve, models, connect, x):
    folder = save_triton(models / "m", MLP_CONFIG + ALL, {1: Mlp(1), 2: Mlp(2)})
    daemon = serve(poll="0")
    triton = connect(daemon)
    triton.unload_model("m")
    save_version(folder, 3, Mlp(3))
    triton.load_model("m")
    assert answering(triton) == [1, 2, 3]
    daemon.ctl("delete", "m")
    daemon.stop()
    daemon = serve(poll="0")
    assert daemon.info("m") is None
    daemon.ctl("load", "m")
    assert list(daemon.versions("m")) == [1, 2, 3]
    check(connect(daemon), x, 3, 3)


def test_a_repository_may_mix_layouts_and_grow_while_it_serves(serve, models, connect, x, tmp_path):
    save_model(models / "own", Mlp())
    save_version(models / "bare", 5, Mlp(5))
    daemon = serve()
    assert daemon.call("bare", {"x": x}).result().version == 5

    def layers(seed):
        return nn.Sequential(Mlp(seed).first, nn.Tanh(), Mlp(seed).second)

    package = tmp_path / "m"
    (package / "1").mkdir(parents=True)
    compiled = compile_package(layers(1), (x,), always_keep_tensor_constants=True)
    (package / "1/model.pt2").write_bytes(compiled)
    (package / "config.pbtxt").write_text(MLP_CONFIG.replace("pytorch_libtorch", "torch_aoti"))
    shutil.move(package, models)
    triton = connect(daemon)
    until(lambda: triton.is_model_ready("m"))
    check(triton, x, 1, 1)
    daemon.push("m", layers(2).state_dict())
    check(triton, x, 2, 2)
