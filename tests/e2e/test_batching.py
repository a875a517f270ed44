"""Which requests share a run, and that sharing changes no answer."""

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.modules import Mlp, save_model
from tests.support.queues import assert_each_answered_as, enqueue, runs
from tests.support.wire import outputs_of

BATCHING = "batching: {max_size: 8}\nsamples:\n  - x: [[0.5, 1, 2, 3]]"


@pytest.mark.parametrize(
    ("config", "expected_runs"),
    [(BATCHING + "\n  - x: [[[0.5, 1, 2, 3]]]", 4), ("", 7)],
    ids=["on", "off"],
)
def test_waiting_requests_of_one_shape_share_a_run(serve_busy, gate, config, expected_runs):
    daemon = serve_busy(Mlp(), config)
    shapes = [(1, 4), (3, 4), (2, 5, 4), (4, 4), (1, 5, 4), (2, 4), (20, 4)]
    inputs = [torch.randn(shape) for shape in shapes]
    calls = enqueue(daemon, inputs)
    gate.open()
    assert_each_answered_as(Mlp(), inputs, calls)
    assert runs(daemon) == expected_runs


def test_max_wait_holds_a_batch_until_it_is_full(serve, models):
    save_model(models / "m", Mlp(), BATCHING.replace("8}", "3, max_wait: 10s}"))
    daemon = serve()
    inputs = torch.randn(3, 1, 4)
    calls = [*enqueue(daemon, inputs[:2]), daemon.call("m", {"x": inputs[2]})]
    assert_each_answered_as(Mlp(), inputs, calls)
    assert runs(daemon) == 1


class Picky(nn.Module):
    def forward(self, x: Tensor):
        assert bool(x.min() > -100), "too small"
        return x.mul_(2)


def test_one_bad_request_does_not_fail_its_batch_mates(serve_busy, gate):
    daemon = serve_busy(Picky(), BATCHING)
    good = torch.randn(2, 1, 4)
    first, bad, last = enqueue(daemon, [good[0], torch.full((1, 4), -200.0), good[1]])
    gate.open()
    assert_each_answered_as(lambda x: x * 2, good, [first, last])
    with refused("INVALID_ARGUMENT", "too small"):
        bad.result()
    assert runs(daemon) == 1 + 3


class Summed(nn.Module):
    """Four requests of one row make a batch as long as this output."""

    def forward(self, x: Tensor):
        return x.sum(0)


class Centred(nn.Module):
    def forward(self, x: Tensor):
        return x - x.mean(0)


class Pairwise(nn.Module):
    def forward(self, x: Tensor):
        return x @ x.t()


class SummedWhenLarge(nn.Module):
    def forward(self, x: Tensor):
        return x.sum() if bool(x.max() > 100) else x


class CountsWhenLarge(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x: Tensor):
        self.count += int((x > 100).sum())
        return x + self.count


@pytest.mark.parametrize("kind", [Summed, Centred, Pairwise, SummedWhenLarge, CountsWhenLarge])
@pytest.mark.parametrize("config", [BATCHING, "batching:"], ids=["sample", "no_sample"])
def test_a_model_whose_rows_are_not_independent_runs_one_by_one(serve_busy, gate, kind, config):
    daemon = serve_busy(kind(), config)
    inputs = torch.randn(4, 1, 4) + 200
    calls = enqueue(daemon, inputs)
    gate.open()
    assert_each_answered_as(lambda x: kind()(x), inputs, calls)
    daemon.wait_for_log("'m' version 1 runs .* one by one")
    assert daemon.ctl("describe", "m")["max_batch_size"] == 0


def test_each_rank_of_input_is_judged_apart(serve_busy, gate):
    class Softmax(nn.Module):
        def forward(self, x: Tensor):
            return x.softmax(-1)

    daemon = serve_busy(Softmax(), BATCHING)
    inputs = [*torch.randn(3, 4), *torch.randn(3, 1, 4)]
    calls = enqueue(daemon, inputs)
    gate.open()
    assert_each_answered_as(Softmax(), inputs, calls)
    assert runs(daemon) == 3 + 1


def test_integer_inputs_are_varied_too(share, models, m):
    class Normalised(nn.Module):
        def forward(self, x: Tensor):
            return x.float() / x.max()

    save_model(models / m, Normalised(), "batching:\nsamples: [{x: [[1, 2, 4]]}]")
    assert share().ctl("describe", m)["max_batch_size"] == 0


class Masked(nn.Module):
    def forward(self, x: Tensor, mask: Tensor):
        mean = (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        return {"mean": mean, "centred": x - mean, "pairs": x[:, :, None] * x[:, None, :]}


PADDED = """
batching: {max_size: 8}
inputs: {x: {pad: {dim: 1, value: 7}}, mask: {pad: {value: 0}}}
outputs: {centred: {trim: 1}, pairs: {trim: [1, 2]}}
samples: [{x: [[1.5, 2, 3, 5]], mask: [[1, 1, 1, 1]]}]
"""


def sequences(*lengths):
    return [{"x": torch.randn(1, n), "mask": torch.ones(1, n, dtype=torch.long)} for n in lengths]


def test_near_lengths_are_padded_together_and_trimmed(serve_busy, gate):
    daemon = serve_busy(Masked(), PADDED)
    requests = sequences(3, 200, 1, 5, 204, 4)
    calls = enqueue(daemon, requests)
    gate.open()
    for request, call in zip(requests, calls, strict=True):
        assert_close(outputs_of(call.result()), Masked()(**request))
    assert runs(daemon) == 2


@pytest.mark.parametrize(
    "mistake", [("pad: {value: 0}", "pad: {value: 1}"), ("centred: {trim: 1}, ", "")]
)
def test_padding_that_would_change_an_answer_is_not_used(serve_busy, gate, mistake):
    daemon = serve_busy(Masked(), PADDED.replace(*mistake))
    requests = sequences(3, 4, 5)
    calls = enqueue(daemon, requests)
    gate.open()
    for request, call in zip(requests, calls, strict=True):
        assert_close(outputs_of(call.result()), Masked()(**request))
    daemon.wait_for_log("one by one, because its answers in a padded batch differ")


class Mixing(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x: Tensor):
        if self.how == "select on a rare value":
            return torch.where(x.max() > 1e20, x * 2, x)
        if self.how == "small column":
            return torch.cat([x * 1e6, 1e-3 * x.mean(0, keepdim=True).expand_as(x)], 1)
        if self.how == "small column, of finite values":
            mean = x.nan_to_num().tanh().mean(0, keepdim=True).expand_as(x)
            return torch.cat([x * 1e6, 1e-3 * mean], 1)
        return (x + 1e-3 * x.sum(0)).argmax(1)


class RareValue(nn.Module):
    def forward(self, x: Tensor):
        return x * 2 if bool(x.max() > 1e20) else x


class ManyRows(nn.Module):
    def forward(self, x: Tensor):
        return x * 2 if x.size(0) > 5 else x


@pytest.mark.parametrize(
    "module",
    [
        RareValue(),
        ManyRows(),
        *map(
            Mixing,
            [
                "select on a rare value",
                "small column",
                "small column, of finite values",
                "before an argmax",
            ],
        ),
    ],
)
def test_rows_that_mix_faintly_or_rarely_are_found(share, models, m, module):
    if isinstance(module, Mixing):  # so that only the one way of mixing is in the code
        module = torch.jit.trace(module, torch.ones(1, 4))
    save_model(models / m, module, BATCHING)
    assert share().ctl("describe", m)["max_batch_size"] == 0


class TrimsPadding(nn.Module):
    def forward(self, x: Tensor):
        return x[:, (x != 0).any(0)].float().mean(1)


class SortsByLength(nn.Module):
    def forward(self, x: Tensor):
        longest = (x != 0).sum(1).sort().values[-1]
        return x.sum(1) / longest


class GuessesItsScale(nn.Module):
    def forward(self, x: Tensor):
        return x / torch.where(x.amax((0, 1)) > 200, 255.0, 1.0)


class CountsFromTheEnd(nn.Module):
    def forward(self, x: Tensor):
        return x / torch.where(x.amax((-2, -1)) > 200, 255.0, 1.0)


class Flattens(nn.Module):
    def forward(self, x: Tensor):
        return x / torch.where(x.flatten().max(0).values > 20_000, 65535.0, 1.0)


@pytest.mark.parametrize(
    "kind", [TrimsPadding, SortsByLength, GuessesItsScale, CountsFromTheEnd, Flattens]
)
def test_rows_of_integers_that_mix_are_found_from_an_unpadded_sample(share, models, m, kind):
    save_model(models / m, kind(), "batching:\nsamples: [{x: [[5, 9, 14, 30]]}]")
    assert share().ctl("describe", m)["max_batch_size"] == 0


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, x: Tensor):
        mask = x.new_full((x.size(1), x.size(1)), -torch.inf).triu(1)
        return self.encoder(x, mask, src_key_padding_mask=x[:, :, 0] * 0)


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 4)

    def forward(self, x: Tensor):
        lengths = (x[:, :, 0] != 0).sum(1)
        return self.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][0]


@pytest.mark.parametrize("kind", [Attending, Packing])
def test_pytorchs_own_sequence_layers_are_batched(share, models, m, kind):
    config = "batching: {max_size: 8}\nsamples: [{x: [[[1.5, 2, 3, 4], [0.5, 1, 2, 7]]]}]"
    save_model(models / m, kind().eval(), config)
    daemon = share()
    assert daemon.ctl("describe", m)["max_batch_size"] == 8, daemon.log()


def test_a_model_that_only_checks_its_inputs_values_is_batched(share, models, m):
    class Checking(Mlp):
        def forward(self, x: Tensor):
            if bool(x.isnan().any()) or float(x.abs().max()) > 100:
                raise ValueError("out of range")
            return self.first(x)

    save_model(models / m, Checking(), BATCHING)
    assert share().ctl("describe", m)["max_batch_size"] == 8


def test_a_threshold_that_the_sample_is_already_past_is_found(share, models, m):
    class Rescaling(nn.Module):
        def forward(self, x: Tensor):
            return torch.where(x.amax(dim=(0, 1)) <= 1, x * 255, x)

    save_model(models / m, Rescaling(), "batching:\nsamples: [{x: [[12.0, 200, 37, 90]]}]")
    assert share().ctl("describe", m)["max_batch_size"] == 0
