"""torchd.export, judged by what the daemon then answers."""

import copy
from typing import NamedTuple

import pytest
import torch
import transformers
from torch import Tensor, nn

import torchd
from tests.support.checks import contents_of
from tests.support.exporting import inductor_settings
from tests.support.modules import Accumulator, Mlp
from tests.support.real_models import SENTIMENT, resnet

FORMATS = ["program", "torchscript", "aotinductor"]


def export(module, inputs, folder, format, **options):
    if format == "aotinductor":
        options["inductor_configs"] = inductor_settings()
    return torchd.export(module, inputs, folder, format=format, **options)


def need_related_sizes(format):
    if format == "aotinductor" and torch.__version__ < "2.14":
        pytest.skip("this PyTorch's packages do not say how their inputs' sizes are related")


@pytest.mark.parametrize("format", FORMATS)
def test_distilbert(share, models, m, connect, format):
    need_related_sizes(format)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SENTIMENT)

    def tokens(*texts):
        return tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")

    exported = export(model, tokens("One short example."), models / m, format)
    print(f"{len(exported.checked)} comparisons, largest error {exported.largest_error:.1e}")
    assert (exported.inputs["input_ids"], exported.outputs) == ((-1, -1), ("logits",))
    assert len({shapes["input_ids"] for shapes in exported.checked}) >= 5

    client = connect(share())
    assert client.describe(m).warnings == ()
    reviews = tokens("A warm, funny and clever film that I would gladly see again.", "Dull.")
    for inputs in (reviews, tokens("Good"), tokens("very " * 600, "bad", "so so")):
        logits = client.predict(m, **inputs)["logits"]
        torch.testing.assert_close(logits, model(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert client.predict(m, reviews)["logits"].argmax(1).tolist() == [1, 0]

    model.load_state_dict(client.pull(m))
    model.classifier.weight.neg_()
    model.pre_classifier.weight.mul_(1.5)
    change = client.push(m, model.state_dict())
    print(f"{change.received_bytes} bytes were sent, and {change.reused_bytes} reused")
    assert change.received_bytes < 0.02 * change.reused_bytes
    logits = client.predict(m, reviews)["logits"]
    torch.testing.assert_close(logits, model(**reviews).logits, atol=1e-4, rtol=1e-4)
    assert logits.argmax(1).tolist() == [0, 1]
    torch.testing.assert_close(dict(client.pull(m)), dict(model.state_dict()), rtol=0, atol=0)


class Scores(NamedTuple):
    words: Tensor
    extra: list[Tensor]
    absent: None


class Awkward(nn.Module):
    """Has what a traced or compiled file holds differently from a state dict."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(12, 4)
        self.head = nn.Linear(4, 12, bias=False)
        self.head.weight = self.embedding.weight
        self.unused = nn.Linear(3, 3)
        self.norm = nn.BatchNorm1d(4)
        self.dropout = nn.Dropout(0.5)
        self.gain = nn.Parameter(torch.rand(()))
        self.register_buffer("offset", torch.arange(4.0), persistent=False)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, ids, scale, features):
        self.calls.add_(1)
        summary = self.norm(features["age"] + features["pair"][0]) + self.offset + self.calls
        words = self.head(self.dropout(self.embedding(ids)) + summary[:, None]) * self.gain
        return Scores(words * scale, [summary, ids.sum(1)], None)


@pytest.mark.parametrize("format", FORMATS)
def test_the_folder_takes_and_gives_the_modules_own_state_dict(share, models, m, connect, format):
    need_related_sizes(format)

    def arguments(rows, length):
        features = {"age": torch.randn(rows, 4), "pair": (torch.randn(rows, 4),)}
        return torch.randint(12, (rows, length)), 2.0, features

    model = Awkward(0)
    model.unused.eval()
    before = copy.deepcopy(model.state_dict())
    config = {"inputs": {"features.age": {"kind": "years"}}, "kinds": {"years": None}}
    if format != "aotinductor":  # for all the daemon can tell, `offset` derives from these
        config["checkpoint"] = {"optional": ["unused.weight", "unused.bias"]}
    exported = export(
        model, arguments(1, 5), models / m, format, config=config, check_inputs=[arguments(9, 30)]
    )
    assert exported.inputs == {"ids": (-1, -1), "features.age": (-1, 4), "features.pair.0": (-1, 4)}
    assert (9, 30) in [shapes["ids"] for shapes in exported.checked]
    assert (model.training, model.norm.training, model.unused.training) == (True, True, False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    client = connect(share())
    for seed, rows in enumerate((1, 7)):
        if seed:
            client.push(m, Awkward(seed).state_dict())
        ids, scale, features = arguments(rows, 3)
        answer = client.predict(m, ids=ids, features=features, kinds={"features.age": "years"})
        words, extra, _ = Awkward(seed).eval()(ids, scale, features)
        expected = {"words": words, "extra.0": extra[0], "extra.1": extra[1]}
        torch.testing.assert_close(dict(answer), expected)
        model.load_state_dict(client.pull(m))
        torch.testing.assert_close(model.state_dict(), Awkward(seed).state_dict())


def test_a_transformers_weight_that_only_training_reads_may_change(share, models, m, connect):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10]}
    config = transformers.Wav2Vec2Config(**sizes, **convolutions, intermediate_size=8)
    first, second = (transformers.Wav2Vec2ForCTC(config).eval() for _ in range(2))
    sound = torch.randn(1, 200)
    torchd.export(first, {"input_values": sound}, models / m)
    client = connect(share())
    client.push(m, second)
    logits = client.predict(m, input_values=sound)["logits"]
    torch.testing.assert_close(logits, second(sound).logits, atol=1e-4, rtol=1e-4)


def test_a_compiled_sequential_can_swap_its_weights(share, models, m, connect, x):
    def sequential(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), Mlp(seed))
        model[2].weight = model[0].weight
        model[1].register_buffer("running_mean", torch.arange(4.0), persistent=False)
        model[3].unused = nn.Parameter(torch.ones(20))
        return model.eval()

    export(sequential(0), x, models / m, "aotinductor")
    client = connect(share())
    torch.testing.assert_close(dict(client.pull(m)), dict(sequential(0).state_dict()))
    client.push(m, sequential(1))
    torch.testing.assert_close(client.predict(m, input=x)["output"], sequential(1)(x))


def test_a_resnet_takes_other_image_sizes(share, models, m, connect):
    model = resnet()
    exported = torchd.export(model, torch.randn(1, 3, 64, 64), models / m)
    assert exported.inputs == {"x": (-1, 3, -1, -1)}
    images = torch.randn(2, 3, 96, 48)
    answer = connect(share()).predict(m, x=images)
    torch.testing.assert_close(answer["output"], model(images), atol=1e-4, rtol=1e-4)


def test_a_recurrent_layer_takes_any_length(models):
    class Sequence(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 3, batch_first=True)

        def forward(self, x):
            return self.gru(x)[0]

    assert torchd.export(Sequence(), torch.randn(2, 5, 4), models / "m").inputs == {
        "x": (-1, -1, 4)
    }


def test_half_precision_compiled_and_stateful_modules(serve, models, connect, x):
    torchd.export(Mlp().bfloat16(), x.bfloat16(), models / "half")
    torchd.export(torch.compile(Mlp()), x, models / "compiled", config={"batching": {}})
    torchd.export(Accumulator(), {"x": x}, models / "stateful")
    client = connect(serve())
    output = client.predict("half", x=x.bfloat16())["output"]
    torch.testing.assert_close(output, Mlp().bfloat16()(x.bfloat16()))
    Mlp().load_state_dict(client.pull("compiled"))
    assert client.describe("compiled").max_batch_size == 8
    reference = Accumulator()
    with client.stream("stateful") as stream:
        for _ in range(2):
            torch.testing.assert_close(stream.predict(x=x)["output"], reference(x))


class BranchesOnSize(Mlp):
    def forward(self, x):
        return super().forward(x if x.shape[0] < 4 else -x)


class BranchesOnValues(Mlp):
    def forward(self, x: Tensor, scale: float = 1.0):
        return self.first(x) * scale if bool(x.sum() > 0) else self.first(x * 2)


class LoopsOverRows(Mlp):
    def forward(self, x):
        return torch.stack([self.first(row) for row in x])


class SkipsAFullMask(Mlp):
    def forward(self, x, mask):
        return self.first(x if mask.all() else x * mask)


class Noisy(Mlp):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def test_a_trace_that_answers_differently_is_not_written(models, x):
    for module, phrase in [
        (BranchesOnSize(), r"\{'x': \(4, 4\)\}.*differs from the module in 'output'"),
        (BranchesOnValues(), "differs from the module"),
        (LoopsOverRows(), r"\{'x': \(3, 4\)\}"),
        (Noisy(), "the same inputs differently"),
    ]:
        with pytest.raises(torchd.ExportError, match=phrase):
            export(module, x, models / "m", "torchscript")
    with pytest.raises(torchd.ExportError, match="differs from the module"):
        export(SkipsAFullMask(), (x, torch.ones(2, 4).bool()), models / "m", "torchscript")
    assert list(models.iterdir()) == []


@pytest.mark.parametrize("format", ["program", "aotinductor"])
def test_what_torch_export_cannot_capture_is_not_written(models, x, format):
    with pytest.raises(torchd.ExportError, match="torch.export cannot capture"):
        export(BranchesOnValues(), x, models / "m", format)
    with pytest.raises(torchd.ExportError, match="fixes or constrains"):
        export(LoopsOverRows(), x, models / "m", format, dynamic={"x": {0: "rows"}})
    assert list(models.iterdir()) == []


def test_a_program_takes_only_the_sizes_of_its_example_s_branch(share, models, m, connect, x):
    assert torchd.export(BranchesOnSize(), x, models / m).limits == ("x.size(0) <= 3",)
    client = connect(share())
    torch.testing.assert_close(client.predict(m, x=x[:1])["output"], Mlp()(x[:1]))
    with pytest.raises(torchd.InvalidArgumentError, match="at most 3"):
        client.predict(m, x=x.repeat(2, 1))


def test_the_remedies_that_the_error_names_work(serve, models, connect, x):
    assert torchd.export(BranchesOnSize(), x, models / "fixed", dynamic={}).inputs == {"x": (2, 4)}
    torchd.export(torch.jit.script(BranchesOnValues()), (x, 3.0), models / "scripted")
    client = connect(serve())
    torch.testing.assert_close(client.predict("fixed", x=x)["output"], Mlp()(x))
    with pytest.raises(torchd.InvalidArgumentError, match=r"expected F32\[2,4\]"):
        client.predict("fixed", x=x.repeat(3, 1))
    for rows in (x, -x):
        output = client.predict("scripted", x=rows, scale=5.0)["output"]
        torch.testing.assert_close(output, BranchesOnValues()(rows, 5.0))


class Gain(Mlp):
    """`read` gives its gain. The gain starts at 0, as a residual branch's often does."""

    def __init__(self, read):
        super().__init__()
        self.gain, self.read = nn.Parameter(torch.zeros(())), read

    def forward(self, x):
        return super().forward(x) * (1 + self.read(self.gain))


def test_a_capture_that_a_push_would_not_reach_is_not_written(models, x):
    for read in (Tensor.item, float, lambda gain: gain.data, lambda gain: float(gain.numpy())):
        model = Gain(read)
        with pytest.raises(torchd.ExportError, match="with other weights.*differs"):
            export(model, x, models / "m", "torchscript")
        torch.testing.assert_close(model.state_dict(), Gain(read).state_dict(), rtol=0, atol=0)
    assert list(models.iterdir()) == []


def test_a_push_reaches_a_weight_that_a_program_reads_as_a_number(share, models, m, connect, x):
    torchd.export(model := Gain(Tensor.item), x, models / m)
    client = connect(share())
    model.gain.fill_(2)
    client.push(m, model)
    torch.testing.assert_close(client.predict(m, x=x)["output"], model(x))


class Caching(Mlp):
    def __init__(self, seed):
        super().__init__(seed)
        self.merged, self.offset = None, torch.arange(3.0)
        self.first.weight.data = self.first.weight.data.T.contiguous().T
        self.register_buffer("spread", torch.ones(1).expand(3))

    def forward(self, x):
        if self.merged is None:
            self.merged = self.second.weight @ self.first.weight
        if self.offset is None:  # a default, and no cache
            self.offset = torch.zeros(3)
        return x @ self.merged.T * self.spread + self.offset


@pytest.mark.parametrize("format", FORMATS)
def test_a_push_reaches_what_the_module_caches(share, models, m, connect, x, format):
    model = Caching(0)
    model(x)
    export(model, x, models / m, format, config={"checkpoint": {"optional": ["*.bias"]}})
    client = connect(share())
    client.push(m, Caching(1))
    torch.testing.assert_close(client.predict(m, x=x)["output"], Caching(1)(x))


def test_a_masked_logit_hides_no_difference(models, x):
    class Masked(BranchesOnSize):
        def forward(self, x):
            return super().forward(x) + torch.tensor([0, 0, -1e9])

    with pytest.raises(torchd.ExportError, match="differs from the module"):
        export(Masked(), x, models / "m", "torchscript")


def test_a_size_that_the_trace_fixes_stays_as_in_the_example(share, models, m, connect):
    class LoopsOverSteps(Mlp):
        def forward(self, x):
            return sum(self.first(x[:, step]) for step in range(x.shape[1]))

    model, example = LoopsOverSteps(), torch.randn(2, 5, 4)
    for options in ({"dynamic": {"x": {1: "steps"}}}, {"check_inputs": [torch.randn(2, 6, 4)]}):
        with pytest.raises(torchd.ExportError, match=r"\(2, 6, 4\).*differs from the module"):
            export(model, example, models / m, "torchscript", **options)
    for format in ("torchscript", "program"):
        assert export(model, example, models / m, format, overwrite=True).inputs == {
            "x": (-1, 5, 4)
        }
    client, rows = connect(share()), torch.randn(7, 5, 4)
    torch.testing.assert_close(client.predict(m, x=rows)["output"], model(rows))
    with pytest.raises(torchd.InvalidArgumentError, match="expected F32"):
        client.predict(m, x=torch.randn(2, 6, 4))


def test_wrapped_and_partly_compiled_modules(serve, models, connect, x):
    def partly_compiled(seed):
        model = Mlp(seed)
        model.first = torch.compile(model.first)
        model.second.compile()
        return model

    def parallel(seed):
        return torch.compile(nn.DataParallel(Mlp(seed)))

    for make in (partly_compiled, parallel):
        model = make(0)
        before = [dict(vars(part)) for part in model.modules()]
        torchd.export(model, x, models / make.__name__)
        assert [vars(part) for part in model.modules()] == before
    client = connect(serve())
    for make in (partly_compiled, parallel):
        client.push(make.__name__, make(1))
        torch.testing.assert_close(client.predict(make.__name__, x=x)["output"], Mlp(1)(x))


def test_a_module_that_acts_on_its_mode_is_put_back(models, x):
    class Merging(Mlp):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = Merging().train()
    torchd.export(model, x, models / "m")
    assert (model.training, model.is_merged) == (True, False)


def test_a_folder_is_replaced_only_on_request_and_on_success(share, models, m, connect, x):
    folder = torchd.export(Mlp(), x, models / m).folder
    (folder / "notes.txt").write_text("mine")
    before = contents_of(folder)
    with pytest.raises(torchd.InvalidArgumentError, match="overwrite=True"):
        torchd.export(Mlp(1), x, folder)
    with pytest.raises(torchd.ExportError):
        torchd.export(Noisy(), x, folder, overwrite=True)
    assert contents_of(folder) == before
    (folder / "model.pt").write_text("from an export in the other format")
    torchd.export(Mlp(1), x, folder, overwrite=True)
    assert contents_of(folder).keys() == before.keys()
    torch.testing.assert_close(connect(share()).predict(m, x=x)["output"], Mlp(1)(x))


def test_wrong_arguments_are_named(models, x):
    for inputs, options, phrase in [
        (x.numpy(), {}, "from_numpy"),
        ((x, x), {}, "do not fit forward"),
        ([x, x], {}, "a list goes in a tuple"),
        (x.double(), {}, "fails on example_inputs"),
        (x, {"format": "onnx"}, "'onnx'"),
        (x, {"dynamic": {"y": {0: "rows"}}}, "dynamic has 'y'"),
        (x, {"dynamic": {"x": {2: "rows"}}}, "no dimension 2"),
        (x, {"dynamic": {"x": {1: "width"}}}, "other size of 'width'"),
        (x, {"check_inputs": [{"y": x}]}, "check_inputs"),
        (x, {"config": {"bathcing": {}}}, "bathcing"),
    ]:
        with pytest.raises(torchd.InvalidArgumentError, match=phrase):
            torchd.export(Mlp(), inputs, models / "m", **options)
    assert list(models.iterdir()) == []
