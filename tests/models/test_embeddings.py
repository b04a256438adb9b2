"""`Embedder` and /v1/embeddings, against OpenVINO's CPU plugin on one unpadded text at a time."""

import numpy as np
import openai
import openvino as ov
import openvino.opset13 as ops
import pytest
from fastapi.testclient import TestClient

import pagedcl
from pagedcl.cli import main
from pagedcl.server import Limits, create_app
from tests.exports import VOCABULARY, unpack
from tests.models.folders import write_json, write_tokenizer
from tests.oracle import on_cpu

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions

TEXTS = ["one", "a text of more than sixteen tokens", "and two"]
F32 = {"INFERENCE_PRECISION_HINT": "f32"}


def write_encoder(folder, pooled=False):
    """Each token's vector depends on all the tokens that the mask shows."""
    ids, mask = (ops.parameter([-1, -1], np.int64, name=name) for name in ("input_ids", "attention_mask"))
    states = ops.gather(np.random.default_rng(0).normal(size=(VOCABULARY, 8)).astype(np.float32), ids, 0)
    shown = ops.unsqueeze(ops.convert(mask, np.float32), 2)
    total = ops.reduce_sum(states * shown, 1, keep_dims=True)
    outputs = {"last_hidden_state": states + total}
    if pooled:
        outputs["sentence_embedding"] = ops.squeeze(total, 1)
    for name, node in outputs.items():
        node.output(0).set_names({name})
    ov.save_model(ov.Model(list(outputs.values()), [ids, mask]), folder / "openvino_model.xml", False)
    write_json(folder / "config.json", {"vocab_size": VOCABULARY, "max_position_embeddings": 40})
    (folder / "1_Pooling").mkdir()
    write_json(
        folder / "1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    )
    return write_tokenizer(folder)


def expected(embedder, folder, pool, output="last_hidden_state"):
    model, vectors = on_cpu(folder / "openvino_model.xml"), []
    for ids in (np.array([embedder.encode(text)]) for text in TEXTS):
        vectors.append(pool(model({"input_ids": ids, "attention_mask": 0 * ids + 1})[output][0]))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("pooling", "pool"), [(None, lambda x: x[0]), ("mean", lambda x: x.mean(0)), ("last", lambda x: x[-1])]
)
def test_pooling(tmp_path, pooling, pool):
    embedder = pagedcl.Embedder(write_encoder(tmp_path), config=F32, pooling=pooling)
    np.testing.assert_allclose(embedder.embed(TEXTS), expected(embedder, tmp_path, pool), atol=1e-5)


def test_a_graph_that_pools_by_itself(tmp_path):
    embedder = pagedcl.Embedder(write_encoder(tmp_path, pooled=True), config=F32)
    wanted = expected(embedder, tmp_path, lambda x: x, "sentence_embedding")
    np.testing.assert_allclose(embedder.embed(TEXTS), wanted, atol=1e-5)


def test_what_would_give_other_vectors_is_refused(tmp_path):
    write_json(write_encoder(tmp_path) / "1_Pooling/config.json", {"pooling_mode_max_tokens": True})
    with pytest.raises(pagedcl.ModelError, match="max_tokens"):
        pagedcl.Embedder(tmp_path)
    write_json(tmp_path / "modules.json", [{"type": "sentence_transformers.models.Dense"}])
    with pytest.raises(pagedcl.ModelError, match="Dense"):
        pagedcl.Embedder(tmp_path)
    with pytest.raises(pagedcl.ModelError, match="feature-extraction"):
        pagedcl.Embedder(unpack("llama"))
    with pytest.raises(pagedcl.ModelError, match="is an encoder"):
        pagedcl.LLM(tmp_path)


def test_the_route(tmp_path):
    embedder = pagedcl.Embedder(write_encoder(tmp_path), config=F32)
    with TestClient(create_app(embedder, "tiny", limits=Limits(max_queue=70))) as http:
        client = openai.OpenAI(base_url="http://testserver/v1", api_key="a", http_client=http, max_retries=0)

        def vectors(input, **fields):
            return [
                each.embedding for each in client.embeddings.create(model="tiny", input=input, **fields).data
            ]

        whole, short = (expected(embedder, tmp_path, lambda x, size=size: x[0, :size]) for size in (8, 3))
        np.testing.assert_allclose(vectors(TEXTS * 23), np.tile(whole, (23, 1)), atol=1e-5)  # as base64
        np.testing.assert_allclose(vectors(TEXTS, dimensions=3, encoding_format="float"), short, atol=1e-5)
        assert vectors(embedder.encode("one")) == vectors("one")
        assert client.embeddings.create(model="tiny", input="one").usage.total_tokens == 4
        for input, fields, cause in [
            (["a", "b" * 41], {}, "input 1: the text has 42 tokens"),
            (["a"] * 71, {}, "at most 70"),
            ([[VOCABULARY]], {}, "outside"),
            ([""], {"extra_body": {"truncate": True}}, "truncate is not supported"),
            ("a", {"dimensions": 9}, "the model has 8"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                vectors(input, **fields)
        with pytest.raises(openai.NotFoundError, match="is an encoder"):
            client.completions.create(model="tiny", prompt="a")
        assert http.get("/health").is_success and "pagedcl_request_seconds" in http.get("/metrics").text


def test_the_command_serves_an_encoder(tmp_path, monkeypatch):
    apps = []
    monkeypatch.setattr("pagedcl.server.connections.serve", lambda app, *_: apps.append(app))
    assert not main(["serve", str(write_encoder(tmp_path)), "--port=0", "--precision=f32"])
    with TestClient(apps[0], "http://localhost") as http:
        [entry] = http.post("/v1/embeddings", json={"input": "one"}).json()["data"]
    wanted = pagedcl.Embedder(tmp_path, config=F32).embed("one")
    np.testing.assert_allclose([entry["embedding"]], wanted, atol=1e-6)
