"""A precision below F32 is judged on real inputs, against a bound, and recorded."""

import os
import re
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

from tests.support import real_models
from tests.support.adapters import save_adapter, with_adapter
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.modules import save_model
from tests.support.sanitizers import measures_memory
from tests.support.triton import save_triton
from tests.support.wire import outputs_of

FLAGS = Path("/proc/cpuinfo").read_text()
INT8 = "int8" if re.search(r"avx(512)?_vnni", FLAGS) else "int7"
WIDER = "bf16" if "avx512_bf16" in FLAGS else "fp32"
AVX2 = {"env": os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}}


def optimization(daemon, model="m"):
    return daemon.ctl("describe", model)["optimization"]


def mlp(*widths):
    layers = map(nn.Linear, widths, widths[1:])
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.GELU())))[:-1]


def save(folder, module, x, config, samples=True):
    save_model(folder, torch.jit.trace(module, x), config + samples * "\nsamples: [{input: x.npy}]")
    numpy.save(folder / "x.npy", x.numpy())


def worst_cosine(daemon, module, x, model="m"):
    got = daemon.predict(model, input=x)["output"]
    return float(F.cosine_similarity(got.double(), module(x).double()).min())


def tabular(*widths):
    """Its first feature is in the hundreds, and the others are about 1."""
    module = mlp(*widths)
    module[0].weight[:, 0] /= 300

    def rows(count):
        x = torch.randn(count, widths[0])
        x[:, 0] = 300 + 30 * x[:, 0]
        return x

    return module, rows


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.04), ("BFloat16", 0.01)])
@pytest.mark.parametrize("options", [{}, AVX2], ids=["any", "AVX2"])
def test_a_lower_precision_is_near(serve, models, precision, bound, options):
    module = mlp(256, 300, 64)
    x = torch.randn(130, 256) * torch.logspace(-3, 3, 130)[:, None]
    save(models / "m", module, x, f"precision: {precision}")
    daemon = serve(**options)
    got, expected = daemon.predict("m", input=x)["output"], module(x)
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
    if precision != "int8" and (options or "avx512_bf16" not in FLAGS):
        daemon.wait_for_log("WARNING.*runs in fp32, not optimized in bf16, because this CPU has no")
        assert errors.max() < 1e-5
    else:
        assert 1e-4 < errors.max() < bound
        assert_close(daemon.predict("m", input=x[7:8])["output"], got[7:8], rtol=1e-2, atol=1e-3)


def test_describe_gives_the_cosine_and_the_top_classes_that_python_finds(share, models, m):
    module, x = mlp(64, 256, 100), torch.randn(500, 64)
    save(models / m, module, x, "precision: int8")
    daemon = share()
    pattern = (
        rf"2 layers in {INT8}; on 500 rows .* to F32 is ([\d.]+), and (\d+) of 500 top classes"
    )
    cosine, kept = re.match(pattern, optimization(daemon, m)).groups()
    got = daemon.predict(m, input=x)["output"]
    assert int(kept) == (got.argmax(1) == module(x).argmax(1)).sum() < 500
    assert float(cosine) == pytest.approx(worst_cosine(daemon, module, x, m), abs=5e-5)


def test_a_layer_that_costs_too_much_stays_wide_through_pushes_and_restarts(serve, models):
    module, rows = tabular(64, 128, 128, 32)
    save(models / "m", module, rows(200), "precision: int8")
    daemon, unseen = serve(), rows(200)
    for _ in range(2):
        assert optimization(daemon).startswith(f"2 layers in {INT8} and 1 in {WIDER}")
        assert 0.999 < worst_cosine(daemon, module, unseen) < 0.999999
        module[2].weight.mul_(1.5)
        daemon.push("m", module.state_dict())
    before = optimization(daemon), daemon.predict("m", input=unseen)
    daemon.stop()
    daemon = serve()
    assert optimization(daemon) == before[0]
    assert_close(daemon.predict("m", input=unseen), before[1], rtol=0, atol=0)


def test_layers_are_ranked_on_the_inputs_that_go_worst(share, models, m):
    """On the first sample, the first layer saves the most time for its loss."""
    module, rows = tabular(1024, 64, 64, 64, 32)
    for layer in module[::2]:
        layer.bias.zero_()
    config = "precision: int8\nsamples: [{input: x.npy}, {input: hard.npy}]"
    save(models / m, module, torch.randn(20, 1024), config, samples=False)
    numpy.save(models / m / "hard.npy", rows(20).numpy())
    assert optimization(share(), m).startswith(f"3 layers in {INT8} and 1 in {WIDER}")


def test_an_adapter_is_judged_with_its_terms(serve, models, tmp_path):
    """The harsh adapter cancels most of the last layer, which leaves little but its rounding."""
    base, x = mlp(64, 64, 32), torch.randn(100, 64)
    base[2].bias.zero_()
    save(models / "m", base, x, "precision: int8")
    mild = save_adapter(base, tmp_path / "mild", size=0.02, target_modules=["2"])
    harsh = save_adapter(base, tmp_path / "harsh", target_modules=["2"], r=32, lora_alpha=32)
    down, up = (f"base_model.model.2.lora_{side}.weight" for side in "AB")
    factors = {down: -0.95 * base[2].weight, up: torch.eye(32)}
    safetensors.torch.save_file(factors, harsh / "adapter_model.safetensors")
    daemon = serve()
    of_base = optimization(daemon)
    for folder in (mild, harsh, mild):
        layers = f"2 layers in {INT8};" if folder == mild else f"1 layer in {INT8} and 1 in fp32"
        daemon.ctl("push", "m", folder)
        judged = optimization(daemon)
        assert judged.startswith(layers)
        assert judged != of_base
        cosine = worst_cosine(daemon, with_adapter(base, folder), x)
        assert cosine > 0.999
        assert float(re.search(r"is ([\d.]+)", judged)[1]) == pytest.approx(cosine, abs=5e-5)
        daemon.stop()
        daemon = serve()
        assert optimization(daemon) == judged
        assert worst_cosine(daemon, with_adapter(base, folder), x) == cosine


def test_an_adapter_runs_in_fp32_until_there_is_traffic_to_judge_it_on(serve, models, tmp_path):
    save(models / "m", base := mlp(64, 64, 32), torch.zeros(1, 64), "precision: int8")
    daemon = serve()
    for seed, layers in enumerate(("2 layers in fp32", f"2 layers in {INT8}")):
        folder = save_adapter(base, tmp_path / str(seed), seed, 0.02, target_modules=["2"])
        daemon.ctl("push", "m", folder)
        assert optimization(daemon).startswith(layers)
        adapted = with_adapter(base, folder)
        for _ in range(300):
            assert worst_cosine(daemon, adapted, torch.randn(2, 64)) > 0.999


def test_a_version_that_cannot_meet_its_bound_is_refused(serve, models):
    good, (bad, rows) = mlp(64, 32), tabular(64, 32)
    x = rows(50)
    x[:, 1] = x[:, 0] + 1
    bad[0].weight[:, 0], bad[0].weight[:, 1] = -10, 10  # even BF16 loses their difference
    save(models / "m", good, x, "precision: int8")
    daemon = serve()
    with refused("FAILED_PRECONDITION", "no layer can run in int8", "worst cosine to F32 is 0."):
        daemon.push("m", bad.state_dict())
    assert worst_cosine(daemon, good, x) > 0.999


@pytest.mark.parametrize(
    ("accuracy", "serves"),
    [("{}", True), ("{min_cosine: 0.999999}", False), ("{min_top_classes: 100%}", False)],
)
def test_the_config_states_the_bound(serve, models, accuracy, serves):
    save(
        models / "m", mlp(64, 500), torch.randn(1000, 64), f"precision: int8\naccuracy: {accuracy}"
    )
    checked = serve(ready=False)
    until(lambda: (info := checked.info("m")) and (info.current_version or info.problem))
    assert ("as accurately as the config asks" not in checked.info("m").problem) == serves


class WithSigns(nn.Sequential):
    def forward(self, input):
        return super().forward(input), input[:, :4].sign(), input[:, 4:8].sign()


def test_a_classifier_that_names_its_classes_keeps_them_by_default(serve, models):
    module, x, unseen = mlp(64, 256, 256, 100), torch.randn(2000, 64), torch.randn(5000, 64)
    module[-1].bias.zero_()
    declared = """
        backend: "pytorch"
        input {name: "input" data_type: TYPE_FP32 dims: [-1, 64]}
        output {name: "scores__0" data_type: TYPE_FP32 dims: [-1, 100] %s}
        output {name: "exact__1" data_type: TYPE_FP32 dims: [-1, 4]}
        output {name: "exact__2" data_type: TYPE_FP32 dims: [-1, 4]}
    """
    for name, labels in {"named": 'label_filename: "labels.txt"', "nameless": ""}.items():
        traced = torch.jit.trace(WithSigns(*module), x)
        folder = save_triton(models / name, declared % labels, {1: traced})
        (folder / "labels.txt").write_text("\n".join(map(str, range(100))))
        (folder / "torchd.yaml").write_text("precision: int8\nsamples: [{input: x.npy}]")
        numpy.save(folder / "x.npy", x.numpy())
    daemon = serve()

    def kept(name):
        got = daemon.predict(name, input=unseen)["scores__0"]
        return (got.argmax(1) == module(unseen).argmax(1)).double().mean()

    assert kept("nameless") < 0.985 < kept("named") < 1


def test_a_near_tie_does_not_keep_its_class_by_luck(serve, models):
    """The lead is less than the rounding error, which favours one of the two classes."""
    module, x = mlp(64, 32), torch.randn(1, 64)
    for name, leader in {"first": 0, "second": 1}.items():
        module[0].bias[:2] += 5 - module(x)[0, :2]
        module[0].bias[leader] += 1e-5
        save(models / name, module, x, "precision: int8\naccuracy: {min_top_classes: 100%}")
    daemon = serve(ready=False)
    problems = [
        until(lambda name=name: (info := daemon.info(name)) and info.problem)
        for name in ("first", "second")
    ]
    lucky = "1 of 1 top classes are kept (0 if each error had the other sign)"
    assert sorted(lucky in problem for problem in problems) == [False, True]


def test_a_score_is_judged_against_its_spread_and_not_its_size(share, models, m):
    module, rows = tabular(64, 128, 128, 1)
    module[-1].bias += 1000
    save(models / m, module, x := rows(200), "precision: int8")
    error = share().predict(m, input=x)["output"] - module(x)
    assert 0 < error.abs().max() < 0.05 * module(x).std()


def test_layers_stay_wide_until_the_gates_pass(share, models, m):
    module, rows = tabular(64, 128, 128, 32)
    gate = "gates: [{inputs: {input: x.npy}, outputs: {output: y.npy}, tolerance: 0.005}]"
    config = f"precision: int8\naccuracy: {{min_cosine: 0}}\n{gate}"
    save(models / m, module, x := rows(50), config, samples=False)
    numpy.save(models / m / "y.npy", module(x).numpy())
    assert re.match(rf"\d layers? in {INT8} and \d in {WIDER}", optimization(share(), m))


def test_without_samples_a_version_is_judged_on_recent_requests(serve, models):
    module, rows = tabular(64, 128, 128, 32)
    save(models / "m", module, torch.zeros(1, 64), "precision: int8", samples=False)
    daemon = serve()
    for requests in (1, 40):
        assert re.match("3 layers in fp32.*no real inputs", optimization(daemon))
        for _ in range(requests):
            assert worst_cosine(daemon, module, rows(2)) > 0.9999999
        daemon.push("m", module.state_dict())
    for _ in ("pushed", "restarted"):
        assert optimization(daemon).startswith(f"2 layers in {INT8} and 1 in {WIDER}; on 64 rows")
        assert 0.999 < worst_cosine(daemon, module, rows(100)) < 0.999999
        daemon.stop()
        daemon = serve()


def test_inputs_that_say_nothing_of_real_use_are_not_judged_on(serve, models):
    module, rows = tabular(64, 32)
    save(models / "m", module, torch.zeros(2, 64), "precision: int8")
    daemon, health_check = serve(), torch.randn(1, 64)
    for x in (torch.zeros(0, 64), rows(1) * torch.nan, health_check):
        for _ in range(20):
            daemon.predict("m", input=x)
    daemon.push("m", module.state_dict())
    assert "no real inputs" in optimization(daemon)


class TwoMethods(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.usual, self.second = nn.Linear(64, 32), other

    def forward(self, input: torch.Tensor):
        return self.usual(input)

    @torch.jit.export
    def other(self, input: torch.Tensor):
        return self.second(input)


def test_a_layer_that_no_real_input_reaches_stays_wide(serve, models):
    other, rows = tabular(64, 32)
    config = f"precision: int8\nsamples: [{{input: {torch.randn(4, 64).tolist()}}}]"
    save_model(models / "m", TwoMethods(other), config)
    for _ in ("new", "restarted"):
        daemon = serve()
        assert optimization(daemon).startswith(f"1 layer in {INT8} and 1 in fp32")
        answer = outputs_of(daemon.call("m", {"input": (x := rows(9))}, method="other").result())
        assert_close(answer["output"], other(x), rtol=1e-4, atol=1e-4)
        daemon.stop()


def test_auto_takes_what_is_accurate_enough(serve, models):
    module, x = mlp(1024, 1024, 1024), torch.randn(256, 1024)
    for name, least in {"loose": 0.99, "strict": 1}.items():
        save(models / name, module, x, f"precision: auto\naccuracy: {{min_cosine: {least}}}")
    daemon = serve()
    assert worst_cosine(daemon, module, x, "loose") >= 0.99
    assert re.match("2 layers in fp32.*no lower precision", optimization(daemon, "strict"))
    assert "WARNING" not in daemon.log()


def test_minilm_in_int8_keeps_the_embeddings_of_other_texts(serve, models):
    folder = real_models.published_folder(real_models.MINILM)
    (models / "m").mkdir()
    for name in ("config.json", "model.safetensors"):
        (models / "m" / name).symlink_to(folder / name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_models.MINILM)
    ids = tokenizer("The ferry leaves at noon, unless the wind turns.")["input_ids"]
    (models / "m/torchd.yaml").write_text(f"precision: int8\nsamples: [{{input_ids: [{ids}]}}]")
    daemon, model = serve(), transformers.AutoModel.from_pretrained(real_models.MINILM)
    assert f"in {INT8}" in optimization(daemon)
    for text in ("Prices rose by 4% in March.", "hello", "Wie spät ist es in Zürich?"):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        got = daemon.predict("m", input_ids=ids)["last_hidden_state"].mean(1)
        assert F.cosine_similarity(got, model(ids)[0].mean(1)) > 0.998


@pytest.mark.skipif(INT8 != "int8", reason="needs VNNI")
def test_a_version_does_not_load_with_fewer_bits_than_it_was_judged_with(serve, models):
    save(models / "m", mlp(64, 64), torch.randn(8, 64), "precision: int8")
    serve().stop()
    daemon = serve(ready=False, **AVX2)
    assert "in int8, and cannot run in that here" in until(lambda: daemon.info("m").problem)


class Sensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.first, self.last = nn.Conv1d(4, 64, 5), mlp(64, 64), mlp(64, 64)

    def forward(self, input):
        x = self.first(self.conv(input).mT)[:, None]
        return self.last(F.scaled_dot_product_attention(x, x, x))


NO_BF16 = {"env": os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"}}


@pytest.mark.skipif(WIDER != "bf16", reason="needs BF16")
@pytest.mark.parametrize("options", [NO_BF16, AVX2], ids=["VNNI", "AVX2"])
def test_a_version_that_was_judged_without_bf16_never_uses_it(serve, models, options):
    save(models / "m", Sensor(), x := torch.randn(20, 4, 30), "precision: int8")
    daemon = serve(**options)
    before = optimization(daemon), daemon.predict("m", input=x)["output"]
    assert re.match("2 layers in int. and 1 in fp32", before[0])
    daemon.stop()
    daemon = serve()
    assert optimization(daemon) == before[0]
    # Another instruction set may round a rare value the other way.
    assert (daemon.predict("m", input=x)["output"] - before[1]).abs().median() < 1e-6


@pytest.mark.skipif(WIDER != "bf16", reason="needs BF16")
def test_the_bf16_layers_of_an_int8_version_widen_on_a_cpu_without_it(serve, models):
    module, rows = tabular(64, 128, 128, 8)
    save(models / "m", module, x := rows(200), "precision: int8\naccuracy: {min_cosine: 0.99}")
    daemon = serve()
    assert optimization(daemon).startswith("1 layer in int8, 1 in bf16 and 1 in fp32; on 200 rows")
    daemon.stop()
    daemon = serve(**NO_BF16)
    assert optimization(daemon).startswith("1 layer in int8 and 2 in fp32; with BF16, which this")
    assert worst_cosine(daemon, module, x) > 0.999


@measures_memory
def test_a_version_runs_in_the_precision_that_it_passed_its_checks_in(serve, models):
    module, x = nn.Linear(7000, 7000), torch.randn(1, 7000)  # fits in 450 MiB, but not twice
    save(models / "m", module, x, "precision: int8\nkeep_warm: 0")
    daemon = serve("--max-memory", "450MiB")
    assert "memory" in optimization(daemon)
    daemon.stop()
    daemon = serve()
    assert "passed its checks in fp32" in optimization(daemon)
    assert_close(daemon.predict("m", input=x)["output"], module(x), rtol=1e-4, atol=1e-4)
    daemon.push("m", module.state_dict())
    assert f"in {INT8}" in optimization(daemon)
    daemon.stop()
    daemon = serve("--max-memory", "450MiB", ready=False)
    assert f"passed its checks in {INT8}, and cannot" in until(lambda: daemon.info("m").problem)
