"""AOTInductor packages: names, and the checks that their runtime lacks."""

import io
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torchd
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.exporting import compile_package, inductor_settings, save_as, save_folder
from tests.support.modules import Accumulator, Mlp
from tests.support.sanitizers import measures_memory
from tests.support.wire import outputs_of

VOUCHED = "allow_unchecked_inputs: true\n"
IS_RECENT = torch.__version__ >= "2.14"
NO_LAYOUTS = "this PyTorch's packages do not say how their inputs' sizes are related"


class Tricky(nn.Module):
    """Has a tie, an unused layer, a tensor small enough to be built in, and unusual strides."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(500, 256)
        self.head = nn.Linear(256, 500, bias=False)
        self.head.weight = self.embedding.weight
        self.norm = nn.LayerNorm(256)
        self.conv = nn.Conv2d(3, 16, 3).to(memory_format=torch.channels_last)
        self.unused = nn.Linear(2, 2)
        self.small = nn.Parameter(torch.tensor([1.0, 2, 3]))

    def forward(self, ids, pair, scale, *, mask, image):
        hidden = self.norm(self.embedding(ids) * scale + pair[0] + pair[1][::2]) * mask[:, :, None]
        features = self.conv(image * self.small[:, None, None])
        return {"logits": self.head(hidden), "more": (features, None, ids.shape[0])}


def tricky_inputs(rows=3, length=40):
    return {
        "input.0": torch.randint(500, (rows, length)),
        "input.1.0": torch.randn(rows, 1, 256),
        "input.1.1": torch.randn(2 * rows, 1, 256),
        "mask": torch.rand(length, rows).t(),
        "image": torch.randn(1, 3, 8, 8).to(memory_format=torch.channels_last),
    }


def call_of(inputs):
    ids, first, second, mask, image = inputs.values()
    return (ids, [first, second], 2), {"mask": mask, "image": image}


def assert_answers_as(daemon, module, inputs):
    arguments, keywords = call_of(inputs)
    result = module(*arguments, **keywords)
    expected = {
        "logits": result["logits"],
        "more.0": result["more"][0],
        "more.1": None,
        "more.2": torch.tensor(result["more"][2]),
    }
    assert_close(daemon.predict("m", **inputs), expected, rtol=1e-3, atol=1e-3)


@pytest.fixture(scope="module")
def package():
    if not IS_RECENT:
        pytest.skip(NO_LAYOUTS)
    rows, length = Dim("rows", max=64), Dim("length", min=4, max=4096)
    both = {0: rows, 1: length}
    shapes = {
        "ids": both,
        "pair": [{0: rows}, {0: 2 * rows}],
        "scale": None,
        "mask": both,
        "image": None,
    }
    # Unlike the other packages, this one has its wrapper optimised as a user's would be.
    settings = {"cpp.threads": 2, "aot_inductor.compile_wrapper_opt_level": "O1"}
    return compile_package(Tricky(), *call_of(tricky_inputs(8, 128)), shapes, **settings)


@pytest.fixture
def daemon(serve, models, package):
    save_folder(models / "m", {"model.pt2": package, "torchd.yaml": VOUCHED})
    return serve()


def test_names_come_from_the_call_spec_and_any_allowed_size_works(daemon):
    [method] = daemon.ctl("describe", "m")["methods"]
    shapes = {value["name"]: value["shape"] for value in method["inputs"]}
    assert shapes == {
        "input.0": [-1, -1],
        "input.1.0": [-1, 1, 256],
        "input.1.1": [-1, 1, 256],
        "mask": [-1, -1],
        "image": [1, 3, 8, 8],
    }
    for size in [(3, 40), (1, 4), (64, 5)]:
        assert_answers_as(daemon, Tricky(), tricky_inputs(*size))


def test_inputs_that_would_give_garbage_are_refused(daemon):
    good = tricky_inputs()
    for inputs, phrase in [
        ({**good, "mask": good["mask"].double()}, "'mask' is F64[3,40]; expected F32[-1,-1]"),
        ({**good, "image": torch.ones(1, 3, 8, 7)}, "expected F32[1,3,8,8]"),
        ({**good, "mask": torch.ones(3, 39)}, "'mask' is F32[3,39]; expected 40 in dimension 1"),
        ({**good, "input.1.1": torch.ones(3, 1, 256)}, "expected 6 in dimension 0"),
        (tricky_inputs(65), "expected at most 64 in dimension 0"),
        (tricky_inputs(3, 3), "expected at least 4 in dimension 1"),
        (tricky_inputs(0), "'input.0' is I64[0,40]"),
    ]:
        with refused("INVALID_ARGUMENT", phrase):
            daemon.predict("m", **inputs)
    assert_answers_as(daemon, Tricky(), good)


def test_an_index_out_of_range_in_a_parallel_kernel_fails_only_its_request(daemon, package):
    with zipfile.ZipFile(io.BytesIO(package)) as files:
        [kernels] = [files.read(name) for name in files.namelist() if name.endswith("kernel.cpp")]
    assert kernels.index(b"#pragma omp parallel") < kernels.index(b"index out of bounds")
    for places in [(0, 0), (-1, -1), ...] * 10:
        inputs = tricky_inputs()
        assert_answers_as(daemon, Tricky(), inputs)
        inputs["input.0"][places] = 500
        with refused("INVALID_ARGUMENT", "index out of bounds", "500"):
            daemon.predict("m", **inputs)


class Masked(nn.Embedding):
    def forward(self, ids, mask=None):
        return super().forward(ids).sin() * (1 if mask is None else mask.unsqueeze(2))


@pytest.mark.skipif(IS_RECENT, reason="the tests above cover this PyTorch")
def test_an_older_package_is_guarded_and_refused_if_its_layout_is_unclear(serve, models):
    module, ids, rows = Masked(500, 256), torch.randint(500, (8, 128)), {0: Dim("rows")}
    for name, inputs in {"m": {"ids": ids}, "shared": {"ids": ids, "mask": ids % 2}}.items():
        package = compile_package(module, (), inputs, dict.fromkeys(inputs, rows))
        save_folder(models / name, {"model.pt2": package})
    swapped = {"ids": torch.randint(500, (3, 2, 16)).transpose(0, 1)}
    package = compile_package(module, (), swapped, {"ids": {2: Dim("length")}})
    save_folder(models / "swapped", {"model.pt2": package})
    daemon = serve("--ready-when", "any")
    for name in ("shared", "swapped"):
        assert "cannot tell which inputs" in until(lambda name=name: daemon.info(name).problem)
    with refused("INVALID_ARGUMENT", "index out of bounds"):
        daemon.predict("m", ids=ids + 100)
    assert_close(daemon.predict("m", ids=ids)["output"], module(ids))


class Viewing(nn.Module):
    def forward(self, x):
        return x[:, 0]


def test_a_package_that_only_views_its_input_is_refused_unless_it_is_stored(serve, models):
    package = compile_package(Viewing(), (torch.ones(2, 3, 4),), None, {"x": {2: Dim("n")}})
    save_folder(models / "m", {"model.pt2": package})
    daemon = serve(ready=False)
    assert "does not state an input's layout" in until(lambda: daemon.info("m").problem)
    (models / "m/torchd.yaml").write_text(VOUCHED)
    until(lambda: daemon.info("m").current_version)
    # Releases that did not refuse the package stored it with no such key.
    (models / "m/torchd.yaml").write_text("allow_unchecked_inputs: false")
    until(lambda: daemon.info("m").current_version == 2)
    daemon.stop()
    x = torch.randn(2, 3, 7)
    assert_close(serve().predict("m", input=x)["output"], x[:, 0])


def test_weights_swap_once_the_config_says_what_the_package_dropped(daemon, models):
    weights = Tricky(1).state_dict()
    small = {"small": weights.pop("small")}
    with refused("INVALID_ARGUMENT", "'unused.weight' is not in the module", "checkpoint.optional"):
        daemon.push("m", weights)
    config = """
        checkpoint:
          optional: [sm*, unused.w*, unused.bias]
          tied: {embedding.weight: head.weight}
    """
    (models / "m/torchd.yaml").write_text(config)
    until(lambda: daemon.info("m").current_version == 2)
    with refused(
        "INVALID_ARGUMENT", "'small' is not in the module", "always_keep_tensor_constants"
    ):
        daemon.push("m", {**weights, **small})
    for left_out in ("", "head.weight", "embedding.weight"):
        daemon.push("m", {name: tensor for name, tensor in weights.items() if name != left_out})
        assert_answers_as(daemon, Tricky(1), tricky_inputs())
    with refused("INVALID_ARGUMENT", "ties 'embedding.weight' to 'head.weight'"):
        daemon.push("m", {**weights, "head.weight": weights["head.weight"] + 1})


def test_reloading_maps_no_more_code_and_leaves_no_files(serve, models, tmp_path, x):
    folder = save_as("aotinductor", models / "m", Accumulator)
    (temporary := tmp_path / "tmp").mkdir()
    daemon = serve(
        path=(folder / "model.pt2").rename(models / "lone.pt2"),
        env={**os.environ, "TMPDIR": str(temporary)},
    )

    def mappings():
        return Path(f"/proc/{daemon.process.pid}/maps").read_text().count("wrapper.so")

    before = mappings()
    for _ in range(3):
        daemon.ctl("unload", "lone")
        until(lambda: not any(temporary.iterdir()))
        daemon.ctl("load", "lone")
        assert_close(daemon.predict("lone", x=x)["output"], Accumulator()(x))
    assert mappings() == before > 0
    assert "constant_folding" not in daemon.log()

    daemon.stop()
    assert not any(temporary.iterdir())


@measures_memory
def test_replacing_a_replica_for_every_request_leaks_nothing(serve, models, x):
    save_as("aotinductor", models / "m", Accumulator)
    daemon = serve("--workers", "1")

    def memory_after(requests):
        for _ in range(requests // 100):
            assert all(call.result() for call in [daemon.call("m", {"x": x}) for _ in range(100)])
        return daemon.metric("torchd_process_resident_memory_bytes")

    before = memory_after(2000)
    # Left to the runtime, each request would lose five tensors' handles.
    assert memory_after(10_000) - before < 10_000 * 500


class Hazards(nn.Module):
    def forward(self, n, d, t, second, viewed):
        return n // d, torch.div(n, t, rounding_mode="trunc"), second[1] + 1, viewed[1:]


def test_zero_divisors_and_an_unsafe_size_of_one_fail_only_their_request(serve, models):
    numbers = torch.arange(1, 50_001)
    good = {
        "n": numbers * 7,
        "d": numbers.flip(0),
        "t": numbers + 1,
        "second": torch.randn(5, 64),
        "viewed": torch.randn(4, 3),
    }
    shapes = {**dict.fromkeys(good), "second": {0: Dim("a", min=2)}, "viewed": {0: Dim("b", min=3)}}
    save_folder(
        models / "m",
        {"model.pt2": compile_package(Hazards(), (), good, shapes), "torchd.yaml": VOUCHED},
    )
    daemon = serve("--workers", "2")
    expected = {f"output.{i}": tensor for i, tensor in enumerate(Hazards()(**good))}
    turns = [good, {**good, "d": numbers % 9}, good, {**good, "t": numbers % 9}] * 100
    for inputs, call in [(inputs, daemon.call("m", inputs)) for inputs in turns]:
        if inputs is good:
            assert_close(outputs_of(call.result()), expected)
        else:
            with refused("INVALID_ARGUMENT", "ZeroDivisionError"):
                call.result()
    with refused("INVALID_ARGUMENT", "'second' is F32[1,64]; expected at least 2"):
        daemon.predict("m", **{**good, "second": torch.ones(1, 64)})
    assert "'second' needs at least 2 rows" in daemon.ctl("describe", "m")["warnings"][0]


class Sampler(nn.Module):
    def forward(self, x, index):
        return x[index] + torch.randn_like(x) * 100


@pytest.mark.skipif(not IS_RECENT, reason=NO_LAYOUTS)
def test_a_random_package_that_indexes_its_batch_takes_one_row(serve, models, x):
    inputs, rows = {"x": x, "index": torch.tensor([1, 0])}, {0: Dim("rows")}
    package = compile_package(Sampler(), (), inputs, dict.fromkeys(inputs, rows))
    save_folder(models / "m", {"model.pt2": package})
    assert serve().predict("m", x=x[:1], index=torch.tensor([0]))["output"].shape == (1, 4)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(16, 16))
        self.mix = nn.Parameter(torch.randn(16, 16))

    def forward(self, a, b):
        both = torch.cat([a, b])
        return (both + self.table[: both.shape[0]]) @ (self.mix * 2)


def test_deferred_asserts_hold_and_folded_constants_follow_a_swap(serve, models):
    inputs = {"a": torch.randn(3, 16), "b": torch.randn(5, 16)}
    shapes = {name: {0: Dim.AUTO} for name in inputs}
    folding = {"aot_inductor.use_runtime_constant_folding": True}
    save_folder(
        models / "m",
        {
            "model.pt2": compile_package(Positions(), (), inputs, shapes, True, **folding),
            "torchd.yaml": VOUCHED,
        },
    )
    daemon, other = serve(), Positions()
    daemon.push("m", other.state_dict())
    with refused("INVALID_ARGUMENT", "<= 16" if IS_RECENT else "API call failed"):
        daemon.predict("m", a=torch.ones(14, 16), b=torch.ones(14, 16))
    assert_close(daemon.predict("m", **inputs)["output"], other(**inputs), rtol=1e-4, atol=1e-4)


class Flagged(nn.Linear):
    def forward(self, x, negate):
        return -super().forward(x) if negate else super().forward(x)


def test_a_frozen_package_with_a_fixed_argument_serves_but_refuses_a_swap(serve, models, x):
    module = Flagged(4, 32)
    save_folder(models / "m", {"model.pt2": compile_package(module, (x, True), freezing=True)})
    daemon = serve()
    assert_close(daemon.predict("m", **{"input.0": x})["output"], module(x, True))
    assert "taken to be the last: 'input.1'" in daemon.ctl("describe", "m")["warnings"][0]
    with refused("FAILED_PRECONDITION", "freezing"):
        daemon.push("m", module.state_dict())


def rewritten(package, change):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(package)) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            if (content := change(name, source.read(name))) is not None:
                target.writestr(name, content)
    return result.getvalue()


def test_a_package_that_cannot_be_served_says_why(serve, models, package):
    def replaced(suffix, old, new):
        return rewritten(
            package, lambda name, data: data.replace(old, new) if name.endswith(suffix) else data
        )

    script = io.BytesIO()
    torch.jit.save(torch.jit.script(Mlp()), script)
    cases = [
        (script.getvalue(), "a TorchScript module", "must end in .pt"),
        (package[:-100], "truncated"),
        (replaced(".json", b'"cpu"', b'"cuda"'), "compiled for 'cuda'", "is cpu"),
        (replaced(".json", b'_ISA": "', b'_ISA": "AVX9000 '), "'AVX9000'", "processor lacks"),
        (replaced(".cpp", b"assert_size_stride", b"skipped"), "cannot tell which inputs are safe"),
        (replaced(".so", b"libtorch_cpu.so", b"libtorch_xxx.so"), "libtorch_xxx.so"),
        (rewritten(package, lambda name, data: None if name.endswith(".cpp") else data), "source"),
    ]
    for i, (content, *_) in enumerate(cases):
        save_folder(models / f"m{i}", {"model.pt2": content})
    daemon = serve(ready=False)
    for i, (_, *phrases) in enumerate(cases):
        problem = until(lambda: daemon.info(f"m{i}").problem)  # noqa: B023
        assert all(phrase in problem for phrase in phrases), problem


class Related(nn.Module):
    """Its code holds only while two sizes add up to at most 16."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(16, 4))
        self.bag = nn.EmbeddingBag(10, 4)

    def forward(self, a, b, offsets):
        x = torch.cat([a, b])
        return {"sum": x + self.table[: x.size(0)], "bags": self.bag(torch.arange(3), offsets)}


def test_sizes_that_are_related_need_the_guards_that_export_records(serve, models):
    module, offsets = Related().eval(), torch.tensor([0, 2])
    example = {"a": torch.ones(4, 4), "b": torch.ones(5, 4), "offsets": offsets}
    options = {
        "dynamic": {"a": {0: "a"}, "b": {0: "b"}},
        "inductor_configs": inductor_settings(),
    }
    torchd.export(module, example, models / "guarded", format="aotinductor", **options)
    shutil.copytree(models / "guarded", models / "bare")
    with (
        zipfile.ZipFile(models / "guarded/model.pt2") as package,
        zipfile.ZipFile(models / "bare/model.pt2", "w") as bare,
    ):
        for name in package.namelist():
            bare.writestr(name, package.read(name).replace(b"torchd.guards", b"someone.else"))
    daemon = serve("--ready-when", "any")
    assert "allow_unchecked_inputs" in until(lambda: daemon.info("bare").problem)
    until(lambda: daemon.info("guarded").current_version)

    inputs = {"a": torch.randn(9, 4), "b": torch.randn(7, 4), "offsets": offsets}
    assert_close(daemon.predict("guarded", **inputs), module(**inputs))
    with refused("INVALID_ARGUMENT", "compiled for sizes where", "a.size(0) + b.size(0)"):
        daemon.predict("guarded", **inputs | {"b": torch.randn(8, 4)})
    with refused("INVALID_ARGUMENT", "offsets"):
        daemon.predict("guarded", **inputs | {"offsets": torch.tensor([0, -(10**9)])})

    with (models / "bare/torchd.yaml").open("a") as config:
        config.write(VOUCHED)
    until(lambda: daemon.info("bare").current_version)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(1e-9)

    def forward(self, pair, *, scale, offset):
        return {"scaled": self.dropout(pair[0] * scale + offset), "negated": -pair[1]}


def test_a_package_in_train_mode_is_refused_and_tritons_names_bind_by_what_they_say(serve, models):
    first, second, scale, offset = (torch.randn(4) for _ in range(4))
    module = Keywords()
    module.eval = module.train
    package = compile_package(module, ((first, second),), {"scale": scale, "offset": offset})
    sent = {"KWARGS[offset]": offset, "ARGS[0][1]": second, "KWARGS[scale]": scale}
    sent["ARGS[0][0]"] = first
    expected = {"RESULT[negated]": -second, "RESULT[scaled]": first * scale + offset}
    config = "".join(
        f'{side} {{name: "{name}" data_type: TYPE_FP32 dims: [4]}}\n'
        for side, names in (("input", sent), ("output", expected))
        for name in names
    )
    meant = {"torchd.yaml": "allow_train_mode: true"}
    for name, files in {
        "m": {"config.pbtxt": config, **meant},
        "typo": {"config.pbtxt": config.replace("[negated]", "[minus]"), **meant},
        "training": {"config.pbtxt": config},
    }.items():
        save_folder(models / name / "1", {"model.pt2": package})
        save_folder(models / name, files)
    daemon = serve("--ready-when", "any")
    assert "among 'RESULT[scaled]', 'RESULT[negated]'" in until(lambda: daemon.info("typo").problem)
    assert "native_dropout in train mode" in until(lambda: daemon.info("training").problem)
    assert_close(daemon.predict("m", **sent), expected)
