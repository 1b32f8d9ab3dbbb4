"""Embedders and classifiers give what their own libraries give, through every route."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from brim import LLM, PoolingParams
from brim.errors import RequestError, SetupError
from tests.api.fuzz import fuzz_pooling
from tests.servers import server
from tests.tiny import PROSE, tiny_pooler

EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = ["Berlin is known for its museums.", "Berlin has 3.5 million inhabitants.", "Ünï 猫 😊", ""]
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def embedder():
    with server(EMBEDDER, "--threads", 1) as running:
        yield running


@pytest.fixture(scope="module")
def expected():
    return SentenceTransformer(EMBEDDER, device="cpu").encode([*TEXTS, PROSE, QUERY])


@pytest.mark.parametrize("how", [{}, {"encoding_format": "float"}])
def test_embeddings_are_sentence_transformers(embedder, expected, how):
    create = embedder.client().embeddings.create

    answer = create(model=EMBEDDER, input=[*TEXTS, PROSE], extra_body=CUT, **how)

    assert [item.index for item in answer.data] == list(range(5))
    np.testing.assert_allclose([item.embedding for item in answer.data], expected[:5], atol=5e-4)
    assert create(model=EMBEDDER, input=PROSE, extra_body=CUT).usage.prompt_tokens == 256


def test_ids_packed_floats_and_other_routes_give_the_same_vector(embedder):
    body = {"input": TEXTS[0]}
    [vector] = (item["embedding"] for item in embedder.json("/v1/embeddings", body)["data"])
    ids = embedder.json("/tokenize", {"prompt": TEXTS[0]})["tokens"]
    packed = {"encoding_format": "bytes", "embed_dtype": "float16", "endianness": "big"}

    _, headers, data = embedder.call("/v1/embeddings", {"input": [ids, ids]} | packed)

    assert data == 2 * np.array(vector, ">f2").tobytes()
    assert [item["end"] for item in json.loads(headers["metadata"])["data"]] == [768, 1536]
    assert embedder.json("/invocations", {"input": ids})["data"][0]["embedding"] == vector
    assert embedder.json("/pooling", body)["data"][0]["data"] == vector
    each = embedder.json("/pooling", body | {"task": "token_embed", "use_activation": False})
    rows = np.array(each["data"][0]["data"])
    assert rows.shape == (len(ids), 384)
    np.testing.assert_allclose(rows.mean(0) / np.linalg.norm(rows.mean(0)), vector, atol=1e-5)


def test_an_embedder_scores_by_cosine(embedder, expected):
    answer = embedder.json("/v1/score", {"text_1": QUERY, "text_2": TEXTS})

    scores = [item["score"] for item in answer["data"]]
    np.testing.assert_allclose(scores, expected[:4] @ expected[-1], atol=1e-3)


def test_a_thousand_passages_go_in_one_request(embedder):
    passages = [f"{at}{' ' * 1500}words" for at in range(1000)]

    assert len(embedder.client().embeddings.create(model=EMBEDDER, input=passages).data) == 1000


@pytest.mark.parametrize(
    "path, body, param",
    [
        ("/v1/embeddings", {"input": PROSE}, "input"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [[]]}, "input"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input"),
        ("/v1/embeddings", {"input": [10**6]}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ("/pooling", {"input": "a", "task": "classify"}, "task"),
        ("/score", {"queries": ["a", "b"], "documents": ["a", "b", "c"]}, "queries"),
        ("/rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named(embedder, path, body, param):
    assert embedder.json(path, body, status=400)["error"]["param"] == param


def test_no_request_gives_a_500(embedder):
    fuzz_pooling(embedder)


def test_only_the_models_own_routes_are_served_and_described(embedder):
    paths = embedder.json("/openapi.json")["paths"]

    assert {"/v1/embeddings", "/pooling", "/score", "/v2/rerank"} <= paths.keys()
    assert embedder.json("/v1/models")["data"][0]["max_model_len"] == 256
    embedder.json("/v1/completions", {"prompt": "a"}, status=404)


def test_a_cross_encoder_ranks_as_its_library_does():
    documents = [*TEXTS[:3], PROSE]
    pairs = [(QUERY, text) for text in documents] + [(PROSE[:2000], PROSE)]
    expected = CrossEncoder(RANKER, device="cpu").predict(pairs)

    with server(RANKER, "--threads", 1) as running:
        body = {"query": QUERY, "documents": documents, "top_n": 3} | CUT
        results = running.json("/v2/rerank", body)["results"]
        both = dict(zip(("queries", "documents"), zip(*pairs, strict=True), strict=True))
        scores = [item["score"] for item in running.json("/score", both | CUT)["data"]]
        short = {"query": QUERY, "documents": [f"{TEXTS[1]} {PROSE}"], "max_tokens_per_doc": 8}
        [cut] = running.json("/rerank", short)["results"]
        [label] = running.json("/classify", {"input": QUERY})["data"]

    np.testing.assert_allclose(scores, expected, atol=0.01)
    assert [item["index"] for item in results] == np.argsort(-expected[:4])[:3].tolist()
    assert results[0] == {"index": 1, "document": {"text": TEXTS[1]}, "relevance_score": scores[1]}
    assert cut["relevance_score"] == scores[1]
    assert (label["label"], label["num_classes"]) == ("LABEL_0", 1)


def test_what_todays_library_saves_gives_its_length_and_activation(tmp_path):
    theirs = CrossEncoder(RANKER, device="cpu", max_length=20, activation_fn=torch.nn.Sigmoid())
    theirs.save(str(tmp_path))

    with LLM(tmp_path, threads=1) as llm:
        [result] = llm.score(QUERY, TEXTS[1] * 9, use_tqdm=False, **CUT)

    assert len(result.prompt_token_ids) == 20
    assert result.outputs.score == pytest.approx(
        theirs.predict([(QUERY, TEXTS[1] * 9)])[0], abs=5e-3
    )


def outputs(folder, kind, results):
    network = kind.from_pretrained(folder)
    with torch.no_grad():
        return [network(torch.tensor([result.prompt_token_ids]))[0][0] for result in results]


def test_a_decoder_embeds_its_last_token_in_any_allowed_dimensions(tmp_path):
    folder = tiny_pooler(tmp_path, "Qwen3Model", head_dim=16, is_matryoshka=True)

    with LLM(folder, threads=1, max_num_batched_tokens=64) as llm:
        short = PoolingParams(dimensions=16)
        results = llm.embed([TEXTS[0], PROSE[:600]], pooling_params=short, use_tqdm=False)
        [same, other] = llm.score(TEXTS[0], TEXTS[:2], use_tqdm=False)
        with pytest.raises(RequestError, match="does not generate"):
            llm.generate("a")
        salted = [{"prompt": PROSE[:600], "cache_salt": salt} for salt in "aab"]
        cached = [llm.embed(it, use_tqdm=False)[0].num_cached_tokens > 0 for it in salted]

    for result, rows in zip(results, outputs(folder, transformers.AutoModel, results), strict=True):
        wanted = rows[-1, :16] / rows[-1, :16].norm()
        np.testing.assert_allclose(result.outputs.embedding, wanted, atol=2e-3)
    assert cached == [False, True, False]
    assert other.outputs.score < same.outputs.score == pytest.approx(1)


def test_a_classifier_gives_probabilities(tmp_path):
    folder = tiny_pooler(tmp_path, "XLMRobertaForSequenceClassification", num_labels=3)

    with LLM(folder, threads=1, max_model_len=64) as llm:
        results = llm.classify(TEXTS[:2], use_tqdm=False)
        with pytest.raises(RequestError, match="one label"):
            llm.score("a", "b")

    logits = outputs(folder, transformers.AutoModelForSequenceClassification, results)
    probs = [result.outputs.probs for result in results]
    np.testing.assert_allclose(probs, torch.stack(logits).softmax(-1), atol=2e-3)


def test_a_module_that_would_change_the_vectors_is_refused(tmp_path):
    modules = [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]
    (tiny_pooler(tmp_path) / "modules.json").write_text(json.dumps(modules))

    with pytest.raises(SetupError, match="Dense"):
        LLM(tmp_path, max_model_len=64)
