"""The liberties that a config or a push can allow."""

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from tests.support import real_models
from tests.support.checks import contents_of, refused
from tests.support.files import exactly, metadata_of, saved, write_shards
from tests.support.load import under_load
from tests.support.modules import Mlp, Tied, save_holder, save_model


def test_an_extra_tensor_is_ignored_only_when_declared(shared, m, x):
    state = Mlp(1).state_dict() | {"loss.weight": torch.ones(3)}
    with refused("INVALID_ARGUMENT", "'loss.weight' is not in the module", "--ignore"):
        shared.push(m, state, ignore=["ema.*"])
    assert list(shared.push(m, state, ignore=["loss.*"]).notes) == ["ignored: 'loss.weight'"]
    shared.push(m, {f"module.{k}": v for k, v in Mlp(2).state_dict().items()}, ignore=["*"])
    assert_close(shared.predict(m, x=x)["output"], Mlp(2)(x))
    with refused("INVALID_ARGUMENT", "none of the module's tensors"):
        shared.push(m, {"other": torch.ones(1)}, ignore=["*"], partial=True)


def test_rename_rules_apply_only_where_they_complete_the_match(share, models, m, x):
    rules = "{fc1.*: first.*, 'f*.*': 's*.*', fc2.*: second.*, first.*: nothing.*}"
    save_model(models / m, Mlp(), f"checkpoint: {{rename: {rules}}}")
    daemon = share()
    assert list(daemon.push(m, Mlp(1).state_dict()).notes) == []
    old = {
        "module." + name.replace("first", "fc1").replace("second", "fc2"): tensor
        for name, tensor in Mlp(2).state_dict().items()
    }
    assert "renamed by the config's rules: 'fc1.bias'" in daemon.push(m, old).notes[1]
    assert_close(daemon.predict(m, x=x)["output"], Mlp(2)(x))


def test_rename_rules_that_exchange_the_module_s_names_are_refused(share, models, m):
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    save_model(models / m, module, "checkpoint: {rename: {'0.*': '1.*', '1.*': '0.*'}}")
    daemon, own = share(), module.state_dict()
    wrapped = {f"module.{name}": tensor for name, tensor in own.items()}
    for checkpoint in (own, wrapped, own | {"position_ids": torch.arange(3)}):
        with refused("INVALID_ARGUMENT", "both with and without checkpoint.rename"):
            daemon.push(m, checkpoint)


def test_narrowing_needs_asking_for_and_must_not_overflow(serve, models, state, x):
    save_model(models / "half", Mlp().half())
    save_model(models / "always", Mlp().bfloat16(), "checkpoint: {allow_narrowing: true}")
    daemon = serve()
    before = contents_of(state)
    with refused("INVALID_ARGUMENT", "is F32[8]; expected F16[8]", "--allow-narrowing"):
        daemon.push("half", Mlp(1).state_dict())
    large = Mlp(1).state_dict() | {"first.bias": torch.full((8,), 7e4)}
    with refused("INVALID_ARGUMENT", "'first.bias'", "70000 overflows F16"):
        daemon.push("half", large, allow_narrowing=True, allow_non_finite=True)
    assert contents_of(state) == before
    notes = daemon.push("half", Mlp(1).state_dict(), allow_narrowing=True).notes
    assert notes[0].startswith("narrowed from F32 to F16")
    daemon.push("always", large)
    daemon.stop()
    daemon = serve()
    assert_close(daemon.predict("half", x=x.half())["output"], Mlp(1).half()(x.half()))
    fitted = safetensors.torch.load(daemon.pull("always", fitted=True))
    assert exactly(fitted) == exactly({name: tensor.bfloat16() for name, tensor in large.items()})


def test_a_float_is_not_taken_for_an_integer_that_may_be_read(serve, models):
    save_holder(models / "m", {"offset": torch.tensor(3)})
    with refused("INVALID_ARGUMENT", "is F32[]; expected I64[]"):
        serve().push("m", {"offset": torch.zeros(())}, allow_narrowing=True)


def test_one_push_can_allow_nan(shared, m):
    state = Mlp(1).state_dict() | {"first.bias": torch.full((8,), torch.nan)}
    notes = shared.push(m, state, allow_non_finite=True).notes
    assert list(notes) == ["allowed NaN or infinities in: 'first.bias'"]
    with refused("INVALID_ARGUMENT", "NaN in 'first.bias'", "--allow-non-finite"):
        shared.push(m, state)


def with_rows(rows):
    module = Tied(rows)
    module.embedding = nn.Embedding(rows, 4)
    module.head.weight = module.embedding.weight
    return module


@pytest.mark.parametrize("form", ["script", "trace"])
def test_a_table_grows_where_the_config_says_it_may(serve, models, tmp_path, x, form):
    module = Tied(0) if form == "script" else torch.jit.trace(Tied(0), x)
    save_model(models / "fixed", module)
    save_model(models / "m", module, "checkpoint: {resizable: [embedding.weight]}")
    daemon = serve()
    modules = {1: Tied(0), 2: with_rows(13), 3: with_rows(11)}
    with refused("INVALID_ARGUMENT", "F32[13,4]; expected F32[10,4]", "checkpoint.resizable"):
        daemon.push("fixed", modules[2].state_dict())
    with refused("INVALID_ARGUMENT", "F32[9,4]; expected F32[10,4]"):
        daemon.push("m", with_rows(9).state_dict())
    with under_load(daemon, "m", modules) as load:
        assert "grew from 10 to 13 rows" in daemon.push("m", modules[2].state_dict()).notes[0]
        assert set(load.wait()) == {2}
        daemon.push("m", {"head.weight": modules[3].head.weight})
        assert set(load.wait()) == {3}
    assert daemon.metric("torchd_weight_bytes", model="m", version="3") == 11 * 4 * 4
    daemon.ctl("export", "m", "-o", tmp_path / "grown.pt")
    assert_close(torch.jit.load(tmp_path / "grown.pt")(x), modules[3](x))


def test_the_built_in_bert_takes_a_grown_vocabulary(serve, models, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, intermediate_size=8, **sizes)
    bert = transformers.BertModel(config).eval()
    bert.save_pretrained(models / "bert")
    (models / "bert/torchd.yaml").write_text("checkpoint: {resizable: '*.word_embeddings.weight'}")
    daemon = serve()
    bert.resize_token_embeddings(24)
    torch.save(bert.state_dict(), grown := tmp_path / "grown.pt")
    assert "grew from 20 to 24 rows" in daemon.ctl("push", "bert", grown)["notes"][-1]
    ids = torch.tensor([[1, 23, 5]])
    answer = daemon.predict("bert", input_ids=ids)["last_hidden_state"]
    assert_close(answer, bert(ids).last_hidden_state, rtol=1e-4, atol=1e-4)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(input_ids=x, use_cache=False).logits[:, -1]


def test_distilgpt2s_tied_weights_arrive_in_every_form(serve, models, tmp_path):
    gpt = transformers.AutoModelForCausalLM.from_pretrained(real_models.GPT2).eval()
    ids = torch.tensor([[464, 3139, 286, 4881, 318]])
    save_model(models / "gpt", real_models.trace(Logits(gpt), {"x": ids}), "keep_warm: 0")
    daemon = serve()
    table = gpt.transformer.wte.weight

    def check():
        assert_close(daemon.predict("gpt", x=ids)["output"], Logits(gpt)(ids), rtol=1e-4, atol=1e-3)

    # It has only the embedding's name, and the attention masks that transformers once saved.
    published = real_models.published_checkpoint(real_models.GPT2)
    change = daemon.ctl("push", "gpt", published, "--ignore", "*.attn.bias")
    assert "filled from a tied tensor: 'model.lm_head.weight'" in change["notes"]
    check()

    table[:100] *= 1.5
    (tmp_path / "step.pt").write_bytes(saved({"step": 7, "model": gpt.state_dict()}))
    change = daemon.ctl("push", "gpt", tmp_path / "step.pt")
    assert change["received_bytes"] < 0.03 * change["reused_bytes"]
    check()

    table[100:200] *= 1.5
    daemon.ctl("push", "gpt", write_shards(tmp_path / "shards", gpt.state_dict(), size="100MB"))
    check()

    table[:500] *= 0.5
    daemon.push("gpt", {"lm_head.weight": table}, {"tuned": "head"}, partial=True)
    check()
    changed = [tensor["name"] for tensor in daemon.ctl("diff", "gpt", 4, 5)["tensors"]]
    assert changed == ["model.lm_head.weight", "model.transformer.wte.weight"]
    fitted = daemon.pull("gpt", fitted=True)
    assert metadata_of(fitted)["tuned"] == "head"
    assert exactly(safetensors.torch.load(fitted)) == exactly(Logits(gpt).state_dict())

    with refused("INVALID_ARGUMENT", "ties the values"):
        daemon.push(
            "gpt", {"lm_head.weight": table, "transformer.wte.weight": -table}, partial=True
        )
