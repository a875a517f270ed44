"""Unmodified clients of other servers, pointed at torchd on loopback."""

import base64
import json
import re

import cohere
import numpy as np
import openai
import pytest
import requests
import transformers
from huggingface_hub import InferenceClient
from jsonschema import Draft202012Validator
from langchain_cohere import CohereRerank
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from openapi_spec_validator import validate

from tests.support import text_models as tm
from tests.support.adapters import save_adapter, with_adapter
from tests.support.credentials import token_of, write_access
from tests.support.daemon import Daemon
from tests.support.text_models import TEXTS, assert_near, encoded, opened, photo

QUERY = "Was the film any good?"


@pytest.fixture(autouse=True)
def _stay_on_loopback(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    tm.save_embedder(folder / "embedder", normalize=False, prompts={"query": "find: "})
    tm.save_reranker(folder / "reranker")
    tm.save_classifier(folder / "classifier")
    tm.save_tagger(folder / "tagger")
    tm.save_vit(folder / "vit")
    return folder


@pytest.fixture(scope="module")
def server(zoo, tmp_path_factory):
    daemon = Daemon(zoo, "--state-dir", tmp_path_factory.mktemp("state"))
    daemon.url = f"http://{daemon.http_address}"
    yield daemon
    daemon.stop()


@pytest.fixture(scope="module")
def vectors(zoo):
    return tm.sentence_transformer(zoo / "embedder").encode(TEXTS)


@pytest.fixture(scope="module")
def scores(zoo):
    return tm.cross_encoder(zoo / "reranker").predict([(QUERY, text) for text in TEXTS])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def openai_client(daemon, key="none"):
    return openai.OpenAI(base_url=f"http://{daemon.http_address}/v1", api_key=key, max_retries=0)


def test_openai(server, vectors):
    client = openai_client(server)
    for options in ({}, {"encoding_format": "float"}):
        reply = client.embeddings.create(model="embedder", input=TEXTS, **options)
        assert_near([each.embedding for each in reply.data], vectors)
    assert reply.model == "embedder:1"
    assert (
        reply.usage.total_tokens
        == server.predict("embedder", **{f"text.{i}": x for i, x in enumerate(TEXTS)})[
            "tokens"
        ].sum()
    )
    assert [getattr(each, "truncated", False) for each in reply.data] == [False] * 4 + [True]
    short = client.embeddings.create(model="embedder:1", input=TEXTS[0], dimensions=8)
    assert_near([short.data[0].embedding], unit(vectors[:1, :8]))
    assert "embedder" in [model.id for model in client.models.list()]
    assert client.models.retrieve("embedder").id == "embedder"
    with pytest.raises(openai.NotFoundError, match="did you mean 'embedder'"):
        client.embeddings.create(model="embeder", input="a")
    with pytest.raises(openai.BadRequestError, match="no method 'embed'"):
        client.embeddings.create(model="reranker", input="a")
    with pytest.raises(openai.BadRequestError, match="more than the limit of 2048"):
        client.embeddings.create(model="embedder", input=["a"] * 2049)
    for ids in ([1, 2], [[15339] * 500] * 1000):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(model="embedder", input=ids)


def test_langchain(server, vectors, scores):
    embeddings = OpenAIEmbeddings(
        model="embedder",
        base_url=f"{server.url}/v1",
        api_key="none",
        check_embedding_ctx_length=False,
    )
    assert_near(embeddings.embed_documents(TEXTS), vectors)
    assert (
        InMemoryVectorStore.from_texts(TEXTS, embeddings)
        .similarity_search(TEXTS[1], 1)[0]
        .page_content
        == TEXTS[1]
    )
    reranker = CohereRerank(model="reranker", base_url=server.url, cohere_api_key="none", top_n=2)
    best = reranker.compress_documents([Document(text) for text in TEXTS], QUERY)
    assert [each.page_content for each in best] == [TEXTS[i] for i in np.argsort(-scores)[:2]]


def test_cohere(server, scores):
    order = np.argsort(-scores).tolist()
    request = {"model": "reranker", "query": QUERY, "documents": TEXTS}
    new = cohere.ClientV2("none", base_url=server.url)
    results = new.rerank(**request, top_n=3).results
    assert [each.index for each in results] == order[:3]
    assert_near([each.relevance_score for each in results], scores[order[:3]])
    old = cohere.Client("none", base_url=server.url)
    objects = [{"text": text} for text in TEXTS]
    results = old.rerank(**request | {"documents": objects}, return_documents=True).results
    assert [each.document.text for each in results] == [TEXTS[i] for i in order]
    same_start = ["the film was good", "the film was bad"]
    first, second = new.rerank(**request | {"documents": same_start}, max_tokens_per_doc=3).results
    assert first.relevance_score == pytest.approx(second.relevance_score)
    with pytest.raises(cohere.NotFoundError, match="there is no model"):
        new.rerank(**request | {"model": "absent"})


def as_dicts(elements, *keys):
    return [{key: each[key] for key in keys} for each in elements]


def check_labels(got, expected):
    assert [each["label"] for each in got] == [each["label"] for each in expected]
    assert_near([each["score"] for each in got], [each["score"] for each in expected])


def test_hugging_faces_inference_client(server, zoo, vectors):
    def client(name):
        return InferenceClient(f"{server.url}/models/{name}", token="none")

    assert_near(client("embedder").feature_extraction(TEXTS), unit(vectors))
    got = client("embedder").feature_extraction(TEXTS[0], normalize=False, prompt_name="query")
    assert_near(got, tm.sentence_transformer(zoo / "embedder").encode_query(TEXTS[:1]))
    endpoint = InferenceClient(
        f"{server.url}/models/embedder", provider="hf-inference", token="none"
    )
    assert endpoint.get_endpoint_info()["max_input_length"] == 32
    assert endpoint.health_check()

    pipeline = transformers.pipeline("text-classification", str(zoo / "classifier"), top_k=None)
    check_labels(client("classifier").text_classification(TEXTS[0]), pipeline(TEXTS[:1])[0])
    pipeline, file = (
        transformers.pipeline("image-classification", str(zoo / "vit")),
        encoded(photo()),
    )
    for options in ({}, {"top_k": 2, "function_to_apply": "sigmoid"}):
        got = client("vit").image_classification(file, **options)
        check_labels(got, pipeline(opened(file), **options))
    pipeline = transformers.pipeline("token-classification", str(zoo / "tagger"))
    keys = "entity_group", "start", "end"
    got = client("tagger").token_classification(TEXTS[0], aggregation_strategy="first")
    assert got
    assert as_dicts(got, *keys) == as_dicts(pipeline(TEXTS[0], aggregation_strategy="first"), *keys)


def test_the_routes_of_text_embeddings_inference(server, zoo, vectors, scores):
    status, reply, headers = server.post("/embed", {"inputs": TEXTS}, {"X-Request-Id": "abc"})
    assert_near(reply, unit(vectors))
    assert [headers[x] for x in ("Torchd-Version", "Torchd-Truncated", "X-Request-Id")] == [
        "1",
        "1",
        "abc",
    ]
    ranked = server.post("/rerank", {"query": QUERY, "texts": TEXTS, "return_text": True})[1]
    assert [each["text"] for each in ranked] == [TEXTS[i] for i in np.argsort(-scores)]
    assert_near([each["score"] for each in ranked], -np.sort(-scores))

    pipeline = transformers.pipeline("text-classification", str(zoo / "classifier"), top_k=None)
    path, pair = "/models/classifier/predict", {"text": "a", "text_pair": "b"}
    check_labels(server.post(path, {"inputs": "a"})[1], pipeline(["a"])[0])
    check_labels(server.post(path, {"inputs": ["a", "b"]})[1], pipeline([pair])[0])
    check_labels(server.post(path, {"inputs": [["a"], ["b"]]})[1][1], pipeline(["b"])[0])

    (tokens,) = server.post("/models/embedder/tokenize", {"inputs": "Café au"})[1]
    assert [tuple(each.values())[1:] for each in tokens] == [
        ("[CLS]", True, None, None),
        ("cafe", False, 0, 5),
        ("au", False, 6, 8),
        ("[SEP]", True, None, None),
    ]
    for path, body, cause in [
        ("/embed", {"inputs": TEXTS[-1], "truncate": False}, "the model takes 32"),
        ("/embed", {"inputs": []}, "'inputs' is missing or empty"),
        ("/embed", {"inputs": "a", "dimension": 3}, "did you mean 'dimensions'"),
        ("/embed", {"inputs": "a", "normalize": "yes"}, "normalize: type must be boolean"),
        ("/embed", b'{"inputs": "caf\xe9"}', "UTF-8"),
        ("/embed", b'{"inputs": "\\ud83d"}', "surrogate"),
        ("/embed", b"", "not valid JSON"),
        ("/predict", {"inputs": "a"}, "several models can answer: 'classifier', 'reranker', 'vit'"),
        ("/models/classifier/predict", {"inputs": ["a", "b", "c"]}, "a list of lists"),
    ]:
        status, reply, _ = server.post(path, body)
        assert (status, reply["error_type"]) == (422, "Validation")
        assert cause in reply["error"]


def test_torchserves_routes(server, zoo):
    def as_labels(reply):
        return [{"label": label, "score": score} for label, score in reply.items()]

    file = encoded(photo())
    expected = transformers.pipeline("image-classification", str(zoo / "vit"))(opened(file))
    check_labels(as_labels(server.post("/predictions/vit", file, method="PUT")[1]), expected)
    form = requests.post(f"{server.url}/predictions/vit/1.0", files={"data": file}, timeout=60)
    check_labels(as_labels(form.json()), expected)
    assert form.headers["Torchd-Version"] == "1"
    pipeline = transformers.pipeline("text-classification", str(zoo / "classifier"), top_k=None)
    reply = server.post("/predictions/classifier", TEXTS[3].encode())[1]
    check_labels(as_labels(reply), pipeline(TEXTS[3:4])[0])
    form = requests.post(f"{server.url}/predictions/classifier", {"data": TEXTS[3]}, timeout=60)
    assert form.json() == reply
    assert "not valid UTF-8" in server.post("/predictions/classifier", b"\xff")[1]["message"]
    assert server.post("/predictions/absent", file)[1]["code"] == 404
    assert server.get("/ping") == (200, '{"status":"Healthy"}')


def test_the_openapi_description_is_valid_and_true(server):
    description = json.loads(server.get("/openapi.json")[1])
    validate(description)
    image = base64.b64encode(encoded(photo())).decode()
    examples = [
        ("/v1/embeddings", "", {"model": "embedder", "input": TEXTS}),
        ("/v2/rerank", "", {"query": "a", "documents": TEXTS, "return_documents": True}),
        ("/models/{name}", "tagger", {"inputs": TEXTS}),
        ("/models/{name}", "vit", {"inputs": image}),
        ("/models/{name}/embed", "embedder", {"inputs": "a"}),
        ("/models/{name}/rerank", "reranker", {"query": "a", "texts": TEXTS}),
        ("/models/{name}/predict", "classifier", {"inputs": ["a", "b"]}),
        ("/models/{name}/tokenize", "tagger", {"inputs": TEXTS}),
    ]
    for path, name, body in examples:
        operation = description["paths"][path]["post"]
        status, reply, _ = server.post(path.format(name=name), body)
        assert status == 200
        for part, value in (
            (operation["requestBody"], body),
            (operation["responses"]["200"], reply),
        ):
            schema = part["content"]["application/json"]["schema"]
            Draft202012Validator(schema | {"components": description["components"]}).validate(value)
    for path, operations in description["paths"].items():
        if path.endswith("unload"):
            continue
        url = re.sub("{version}", "1", path).format(name="embedder")
        status = server.get(url)[0] if "get" in operations else server.post(url, {})[0]
        assert status not in (404, 405), path


def test_a_label_reaches_a_customers_adapter_and_a_canary_takes_its_share(serve, models, tmp_path):
    folder = tm.save_bert(models / "m")
    base = transformers.AutoModel.from_pretrained(folder)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=["query", "value"])
    daemon = serve()
    daemon.ctl("push", "m", adapter, "--stage", "--label", "acme")
    client = openai_client(daemon)
    reply = client.embeddings.create(model="m:acme", input="a b c")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("a b c", return_tensors="pt")
    assert_near([reply.data[0].embedding], with_adapter(base, adapter)(**inputs)[0].mean(1))
    assert reply.model == "m:2"
    assert [model.id for model in client.models.list()] == ["m", "m:acme"]
    daemon.ctl("canary", "m", 2, 50)

    def answered_by(**options):
        return [client.embeddings.create(model="m", input="a", **options).model for _ in range(10)]

    assert answered_by().count("m:2") == 5
    assert len(set(answered_by(user="someone"))) == 1
    assert daemon.metric("torchd_requests_total", model="m") == 21


def test_the_routes_need_the_predict_role_for_their_model(serve, models, tmp_path):
    tm.save_embedder(models / "mine")
    tm.save_embedder(models / "theirs")
    access = write_access(tmp_path / "access.yaml", app={"roles": ["predict"], "models": ["mine"]})
    daemon = serve("--access-file", access)
    client = openai_client(daemon, token_of("app"))
    assert client.embeddings.create(model="mine", input="a").data
    assert [model.id for model in client.models.list()] == ["mine"]
    for name in ("theirs", "theirs:1", "absent"):
        with pytest.raises(openai.PermissionDeniedError):
            client.embeddings.create(model=name, input="a")
    with pytest.raises(openai.AuthenticationError, match="not in the access file"):
        openai_client(daemon).embeddings.create(model="mine", input="a")
    header = {"Authorization": f"Bearer {token_of('app')}"}
    assert daemon.post("/embed", {"inputs": "a"}, header)[0] == 200
    assert daemon.post("/models/theirs/embed", {"inputs": "a"}, header)[0] == 403
    assert daemon.post("/predictions/mine", b"a")[0] == daemon.get("/models/mine/info")[0] == 401
    assert daemon.get("/ping")[0] == 200
    assert not daemon.metric("torchd_requests_total", model="theirs")
