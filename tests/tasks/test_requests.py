"""Requests to tasks: their limits, their batches, and each front end."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
import transformers
import tritonclient.grpc as triton

import torchd
from tests.support import real_models
from tests.support import text_models as tm
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.text_models import TEXTS, assert_near, encoded, photo
from tests.support.wire import outputs_of


def members(texts, name="text"):
    return {f"{name}.{i}": text for i, text in enumerate(texts)}


def test_bad_input_is_refused_by_its_cause(models, m, ask):
    tm.save_embedder(models / m)
    for inputs, cause in [
        ({"text": []}, "input 'text' is empty"),
        ({}, "input 'text' is missing"),
        ({"text": ["a"] * 2049}, "more than the limit of 2048"),
        ({"text": ["a", "b" * (2**20 + 1)]}, "'text.1' has 1048577 bytes; the limit .* 1.0 MiB"),
        ({"text": ["a", 3]}, "'text.1' is an int; expected a string"),
        ({"text": {1: "a"}}, "'text.0' is missing"),
        ({"text": "a", "truncat": False}, "did you mean 'truncate'"),
        ({"text": "a", "prompt_name": "x"}, "no prompt 'x'; the prompts are: 'document', 'query'"),
        ({"text": "a", "truncation_direction": "up"}, "expected one of 'right', 'left'"),
        ({"text": "a", "dimensions": 0}, "expected at least 1"),
        ({"text": TEXTS, "truncate": False}, "'text.4': it has 442 tokens, and the model takes 32"),
        ({"image": b"x"}, "no input 'image'"),
        ({"text": "a", "outputs": "embeding"}, "did you mean 'embedding'"),
    ]:
        with pytest.raises(torchd.InvalidArgumentError, match=cause):
            ask("embed", **inputs)
    with pytest.raises(torchd.InvalidArgumentError, match="outputs are for another task"):
        ask("rerank", query="a", text="b")


def test_a_model_without_a_tokenizer_says_what_it_lacks(models, m, ask):
    tm.save_bert(models / m)
    for file in (models / m).glob("tokenizer*"):
        file.unlink()
    for method in ("embed", None):
        with pytest.raises(torchd.InvalidArgumentError, match="because it has no tokenizer.json"):
            ask(method, text="a")


def test_a_text_without_spans_has_empty_lists(models, m, ask):
    tm.save_tagger(models / m)
    assert ask(text="")["label"] == ask(text="", outputs=["word", "score"])["word"] == []
    assert len(ask("tokenize", text="a", outputs="token.1")) == 1


def test_a_chat_template_that_python_would_apply_rules_out_reranking(models, m, ask):
    (tm.save_reranker(models / m) / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(torchd.InvalidArgumentError, match="chat template"):
        ask("rerank", query="a", text="b")
    assert ask("classify", text="a")["scores"].shape == (1, 1)


def test_a_bert_without_token_types_takes_no_pairs(models, m, ask):
    folder = tm.save_reranker(models / m)
    module = real_models.Encoder(
        transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    )
    real_models.trace(module.eval(), real_models.tokenize("a b")).save(folder / "model.pt")
    (folder / "model.safetensors").unlink()
    for method, inputs in (("rerank", {"query": "a"}), ("classify", {"text_pair": "a"})):
        with pytest.raises(torchd.InvalidArgumentError, match="no input 'token_type_ids'"):
            ask(method, text="b", **inputs)


def test_requests_of_any_size_get_their_own_answers_and_bad_ones_fail_alone(serve, models, connect):
    model = tm.sentence_transformer(tm.save_embedder(models / "m"))
    texts = [f"text {i} " + "word " * (i % 40) for i in range(2048)]
    expected, client = model.encode(texts), connect(serve("--workers", "2"))

    def check(count):
        if count % 5 == 0:
            with pytest.raises(torchd.InvalidArgumentError, match="tokens, and the model takes"):
                client.predict("m", text=[*texts[:count], TEXTS[-1]], truncate=False)
        assert_near(client.predict("m", text=texts[-count:])["embedding"], expected[-count:])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, [2048, *range(1, 60), 700]))


def test_a_request_is_batched_by_tokens_and_counted_once(serve, models, connect):
    tm.save_embedder(models / "m")
    (models / "m/torchd.yaml").write_text("batching: {max_size: 64, max_tokens: 100}")
    daemon = serve("--workers", "1")
    assert connect(daemon).predict("m", text=["word " * 23] * 8)["tokens"].tolist() == [25] * 8
    assert daemon.metric("torchd_requests_total", model="m") == 1
    assert daemon.versions("m")[1].requests == 1
    assert daemon.metric("torchd_batch_size_sum", model="m") == 8
    assert 2 <= daemon.metric("torchd_batch_size_count", model="m") < 8


def test_max_queue_counts_requests_and_not_their_texts(serve_busy, models, gate):
    tm.save_embedder(models / "m")
    daemon = serve_busy(None, "max_queue: 2")
    calls = []
    for _ in range(3):  # one more, for the worker
        calls.append(daemon.call("m", members(["a"] * 20)))
        until(lambda: daemon.metric("torchd_queue_depth", model="m") == 20 * len(calls))
    with refused("RESOURCE_EXHAUSTED", "max_queue is 2"):
        daemon.call("m", {"text": "a"}).result()
    urgent = daemon.call("m", {"text": "a"}, priority=1)
    with refused("RESOURCE_EXHAUSTED", "gave way"):
        calls.pop().result()
    calls.pop().cancel()
    until(lambda: daemon.metric("torchd_queue_depth", model="m") == 21)
    gate.open()
    assert [len(outputs_of(c.result())["embedding"]) for c in (urgent, *calls)] == [1, 20]


def test_a_deadline_ends_a_request_that_waits(serve_busy, models, gate):
    tm.save_embedder(models / "m")
    daemon = serve_busy(None, "")
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        daemon.call("m", members(["a"] * 2000), timeout=0.3).result()
    until(lambda: daemon.metric("torchd_requests_total", model="m") == 1)
    assert daemon.metric("torchd_queue_depth", model="m") == 0


def test_a_request_names_the_outputs_that_it_wants(models, m, ask):
    tm.save_embedder(models / m)
    ids = torch.randint(1000, 2000, (3, 20))
    inputs = {"input_ids": ids, "attention_mask": torch.arange(20) < torch.tensor([[20], [5], [9]])}
    whole = ask(**inputs)
    assert list(whole) == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    for name in whole:
        alone = ask(**inputs, outputs=name)
        assert list(alone) == [name]
        assert_near(alone[name], whole[name])
    assert list(ask(text="a", outputs=["tokens"])) == ["tokens"]


def test_the_open_inference_protocol_takes_texts_and_images(serve, models, connect):
    tm.save_classifier(models / "text")
    tm.save_vit(models / "image")
    daemon = serve()
    client, file = connect(daemon), encoded(photo())

    def infer(model, name, elements, **options):
        given = triton.InferInput(name, list(np.shape(elements)), "BYTES")
        given.set_data_from_numpy(np.array(elements, dtype=object))
        with triton.InferenceServerClient(daemon.address) as stock:
            return stock.infer(model, [given], **options)

    for model, elements in (("text", TEXTS), ("image", [file, file])):
        expected = client.predict(model, {model: elements})
        reply = infer(model, model, elements)
        assert_near(reply.as_numpy("scores"), expected["scores"])
        assert [label.decode() for label in reply.as_numpy("label")] == expected["label"]
    assert infer("text", "text", ["a"], parameters={"method": "tokenize"}).as_numpy("ids")[0] == 101
    with pytest.raises(triton.InferenceServerException, match="'text.1' is not valid UTF-8"):
        infer("text", "text", [b"fine", b"caf\xe9"])
    assert len(infer("text", "text", [["a"], ["b"]]).as_numpy("label")) == 2
    for pairs in ([["a", "b"]], [["a", "b"], ["c", "d"]]):
        with pytest.raises(triton.InferenceServerException, match=r"\[.,2\]; expected \[N\] or"):
            infer("text", "text", pairs)
    data = [base64.b64encode(file).decode()]
    request = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": data}]}
    request |= {"parameters": {"top_k": 2}, "outputs": [{"name": "label"}]}
    (labels,) = daemon.post("/v2/models/image/infer", request)[1]["outputs"]
    assert labels["data"] == client.predict("image", image=file, top_k=2)["label"]


def test_torchctl_takes_texts_as_they_are_and_images_by_name(serve, models, connect, tmp_path):
    tm.save_embedder(models / "text")
    tm.save_vit(models / "image")
    daemon = serve()
    client = connect(daemon)

    def outputs(*arguments):
        return daemon.ctl("predict", *arguments)["outputs"]

    texts = ["a=b", "2024", '"quoted"', "[draft] notes.json", "null"]
    expected = client.predict("text", text=texts)["embedding"].flatten()
    got = outputs(
        "text", "--method", "embed", *(f"text={x}" for x in texts), "--output", "embedding"
    )
    assert list(got) == ["embedding"]
    assert_near(got["embedding"]["data"], expected)
    assert_near(outputs("text", 'text=["a=b", "2024"]')["embedding"]["data"], expected[:64])
    (tmp_path / "cat.jpg").write_bytes(encoded(photo()))
    got = outputs("image", "--method", "classify", f"image={tmp_path / 'cat.jpg'}")
    assert [got["label.0"]["value"]] == client.predict("image", image=tmp_path / "cat.jpg")["label"]
    assert "not valid UTF-8" in daemon.refusal("predict", "text", "text=caf\udce9")
    assert "no method 'tag'" in daemon.refusal("predict", "text", "--method", "tag", "text=a")
    assert client.describe("image").methods[1].labels[6] == "class 6"


def test_a_stream_and_the_asyncio_client_take_texts(serve, models, connect):
    expected = tm.sentence_transformer(tm.save_embedder(models / "m")).encode(TEXTS)
    daemon = serve()
    with connect(daemon).stream("m") as stream:
        for _ in range(2):
            assert_near(stream.predict(text=TEXTS)["embedding"], expected)

    async def embed():
        async with torchd.AsyncClient(daemon.address) as client:
            return await client.predict("m", text=TEXTS, outputs="embedding")

    assert_near(asyncio.run(embed())["embedding"], expected)


def test_a_daemon_that_is_stopped_answers_what_it_has_accepted(serve, models):
    tm.save_embedder(models / "m")
    daemon = serve()
    calls = [daemon.call("m", members([TEXTS[0]] * 2048)) for _ in range(8)]
    until(lambda: daemon.metric("torchd_batch_size_count", model="m"))
    daemon.process.terminate()
    done = [call for call in calls if call.exception() is None]
    assert done
    assert all(call.code().name == "UNAVAILABLE" for call in calls if call not in done)
    assert all(len(outputs_of(call.result())["embedding"]) == 2048 for call in done)
    assert daemon.process.wait(60) == 0
