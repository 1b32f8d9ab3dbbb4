"""A real model behind a real server, through OpenAI's own client."""

import json

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
COUNT = "1, 2, 3, 4,"


def complete(client, prompt, extra=None, **fields):
    fields = {"temperature": 0} | fields
    return client.completions.create(model="smol", prompt=prompt, extra_body=extra, **fields)


def chat(client, messages=FRANCE, extra=None, **fields):
    fields = {"temperature": 0, "max_tokens": 12} | fields
    return client.chat.completions.create(
        model="smol", messages=messages, extra_body=extra, **fields
    )


def test_a_chat_is_answered_and_ends_at_eos(client):
    answer = chat(client, max_tokens=None)

    [choice] = answer.choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    assert answer.id.startswith("chatcmpl-")
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens


def test_a_chat_stream_adds_up_to_the_whole_answer_and_has_usage_only_if_asked(client):
    whole = chat(client)

    plain = list(chat(client, stream=True))
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})

    assert all(chunk.choices for chunk in plain + chunks)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert (deltas[0].role, deltas[0].content) == ("assistant", "")
    assert "".join(delta.content for delta in deltas) == whole.choices[0].message.content
    *early, reason = [chunk.choices[0].finish_reason for chunk in chunks]
    assert (set(early), reason) == ({None}, whole.choices[0].finish_reason)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_the_clients_stream_helper_rebuilds_several_choices_with_their_logprobs(client):
    fields = {"n": 3, "seed": 5, "temperature": 1, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **fields)

    with client.chat.completions.stream(
        model="smol", messages=FRANCE, max_tokens=12, **fields
    ) as stream:
        rebuilt = stream.until_done().current_completion_snapshot

    for ours, theirs in zip(rebuilt.choices, whole.choices, strict=True):
        assert ours.message.content == theirs.message.content
        assert ours.logprobs.content == theirs.logprobs.content
        spelled = b"".join(bytes(entry.bytes) for entry in theirs.logprobs.content)
        assert spelled.decode().removesuffix("<|im_end|>") == theirs.message.content
        assert {len(entry.top_logprobs) for entry in theirs.logprobs.content} == {2}


def test_continuous_usage_counts_in_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}

    chunks = list(complete(client, COUNT, stream=True, stream_options=options))

    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[-2:] == [16, 16]


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings(client, stream):
    def text(**fields):
        answer = complete(client, COUNT, max_tokens=12, stream=stream, **fields)
        choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
        return "".join(c.text for c in choices), choices[-1].finish_reason, choices[-1].stop_reason

    assert text(stop=["8, 9"]) == (" 5, 6, 7, 8,", "length", None)
    assert text(stop=[*"abcdef", "6, 7"]) == (" 5, ", "stop", "6, 7")
    assert text(stop="6", extra={"include_stop_str_in_output": True}) == (" 5, 6", "stop", "6")


def test_stop_token_ids_and_min_tokens(client, smol):
    [comma] = smol.json("/tokenize", {"prompt": ","})["tokens"]
    extra = {"stop_token_ids": [comma], "return_token_ids": True}

    [choice] = complete(client, COUNT, extra).choices
    longer = complete(client, COUNT, extra | {"min_tokens": 6})

    assert (choice.text, choice.stop_reason, choice.token_ids[-1]) == (" 5", comma, comma)
    assert longer.usage.completion_tokens > 6


def test_echo_scores_each_of_two_prompts_as_lm_eval_reads_them(client, smol):
    texts = ["1, 2, 3, 4, 5, 6, 7, 8, 9", "The capital of"]
    prompts = [smol.json("/tokenize", {"prompt": text})["tokens"] for text in texts]

    answer = complete(client, prompts, echo=True, logprobs=1, max_tokens=1)

    for text, ids, choice in zip(texts, prompts, answer.choices, strict=True):
        scores = choice.logprobs
        assert choice.text.startswith(text)
        assert "".join(scores.tokens) == choice.text
        assert len(scores.token_logprobs) == len(scores.top_logprobs) == len(ids) + 1
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())
        placed = zip(scores.text_offset, scores.tokens, strict=True)
        assert all(choice.text.startswith(token, at) for at, token in placed)


def test_text_offsets_count_characters_that_span_tokens_once(client):
    text = "x 猫y😊z"

    [choice] = client.completions.create(
        model="smol", prompt=text, echo=True, logprobs=0, max_tokens=0
    ).choices

    places = dict(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert [places[letter] for letter in "xyz"] == [text.index(letter) for letter in "xyz"]


def test_echo_with_no_new_tokens_gives_the_prompt_alone(client):
    answer = complete(client, COUNT, echo=True, logprobs=1, max_tokens=0)

    [choice] = answer.choices
    assert (choice.text, answer.usage.completion_tokens) == (COUNT, 0)
    assert len(choice.logprobs.tokens) == answer.usage.prompt_tokens


@pytest.mark.parametrize("max_tokens", [0, 11])
def test_an_echoed_stream_of_several_prompts_and_choices_equals_the_whole(client, max_tokens):
    fields = {"echo": True, "logprobs": 2, "n": 2, "seed": 3, "temperature": 1}
    prompts = [COUNT, "Hello"]
    whole = complete(client, prompts, max_tokens=max_tokens, **fields)

    stream = complete(client, prompts, max_tokens=max_tokens, stream=True, **fields)

    parts = [chunk.choices[0] for chunk in stream]
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert choice.text.startswith(prompts[choice.index // 2])
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
            joined = [value for part in own for value in getattr(part.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)


def test_prompt_logprobs_and_token_ids_are_at_the_top_of_a_chat(client, smol):
    answer = chat(client, extra={"prompt_logprobs": 2, "return_token_ids": True})

    ids = answer.prompt_token_ids
    assert ids == smol.json("/tokenize", {"messages": FRANCE})["tokens"]
    assert answer.prompt_logprobs[0] is None
    for token, row in zip(ids[1:], answer.prompt_logprobs[1:], strict=True):
        assert {1, 2} <= {entry["rank"] for entry in row.values()}
        assert len(row) == (2 if row[str(token)]["rank"] <= 2 else 3)
    assert len(answer.choices[0].token_ids) == answer.usage.completion_tokens


def test_a_final_message_is_continued_and_echoed(client):
    messages = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False, "echo": True}

    answer = chat(client, messages, extra, max_tokens=1)

    assert answer.choices[0].message.content == "The capital of France is Paris"


def test_bias_allowed_ids_and_bad_words_steer_the_output(client, smol):
    [cat] = smol.json("/tokenize", {"prompt": " cat"})["tokens"]

    def text(extra=None, **fields):
        return complete(client, COUNT, extra, max_tokens=2, **fields).choices[0].text

    assert text(logit_bias={str(cat): 1e9}) == " cat cat"
    assert text({"allowed_token_ids": [cat]}) == " cat cat"
    assert "5" not in text({"bad_words": ["5"]})


@pytest.mark.parametrize("fields", [{"temperature": 1e-4}, {"temperature": 1, "top_p": 1e-4}])
def test_tiny_temperature_or_top_p_gives_the_greedy_token(client, fields):
    assert complete(client, COUNT, max_tokens=2, **fields).choices[0].text == " 5"


def test_truncation_keeps_either_end_of_a_prompt_of_any_length(client, smol):
    text = "First words. " + "Some words in between. " * 4000 + "Last words"
    ids = smol.json("/tokenize", {"prompt": text})["tokens"]
    extra = {"truncate_prompt_tokens": 5, "return_token_ids": True}

    end = complete(client, text, extra, max_tokens=1)
    start = complete(client, text, extra | {"truncation_side": "right"}, max_tokens=1)

    assert end.choices[0].prompt_token_ids == ids[-5:]
    assert start.choices[0].prompt_token_ids == ids[:5]


def test_only_requests_with_the_same_salt_share_the_cache(client):
    def cached(salt):
        answer = complete(client, "salt " * 80, {"cache_salt": salt}, max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("b"), cached("a")] == [0, 0, 64]


def test_request_ids_names_and_unknown_fields(smol):
    body = {"prompt": "a", "max_tokens": 1, "request_id": "body", "model": "other", "new": [1]}
    body |= {"logprobs": 0, "return_tokens_as_token_ids": True, "stream": None, "n": None}
    body |= {"response_format": {"type": "text"}, "best_of": 1, "use_beam_search": False}

    answer = smol.json("/v1/completions", body)
    named = smol.json("/v1/completions", body, {"X-Request-Id": "head"})

    assert (answer["id"], named["id"], answer["model"]) == ("cmpl-body", "cmpl-head", "smol")
    assert answer["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:")


def test_a_body_saved_with_a_byte_order_mark_is_read(smol):
    body = b"\xef\xbb\xbf" + json.dumps({"prompt": "a"}, indent=1).replace("\n", "\r\n").encode()

    assert smol.json("/tokenize", body)["count"] == 1
    assert smol.json("/scale_elastic_ep", b'\xef\xbb\xbf{"new_data_parallel_size": 1}')["message"]


def test_tokenize_and_detokenize_undo_each_other(smol):
    text = 'x "猫" \\ 😊\n' * 3000

    tokens = smol.json("/tokenize", {"prompt": text, "return_token_strs": True})

    assert tokens["count"] == len(tokens["tokens"]) == len(tokens["token_strs"])
    assert tokens["max_model_len"] == 4096
    assert smol.json("/detokenize", {"tokens": tokens["tokens"]}) == {"prompt": text}


def test_the_server_describes_itself(client, smol):
    models = client.models.list().data
    described = smol.json("/openapi.json")
    memory = smol.json("/memory")

    assert [(m.id, m.max_model_len) for m in models] == [("smol", 4096), ("other", 4096)]
    assert smol.call("/health")[::2] == (200, b"")
    assert smol.json("/version")["version"] == described["info"]["version"]
    assert "top_k" in described["components"]["schemas"]["ChatCompletionRequest"]["properties"]
    assert sum(memory["lines"].values()) <= memory["budget_bytes"] == 900 << 20
    assert memory["lines"]["weights"] < memory["used"]["bytes"] < memory["budget_bytes"]


def test_metrics_count_what_was_done(client, smol):
    expected = {
        "vllm:generation_tokens_total": 10,
        "vllm:prompt_tokens_total": 1,
        "vllm:request_success_total": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 8,
        "vllm:request_generation_tokens_sum": 10,
        "vllm:request_params_n_sum": 2,
    }
    before = {name: smol.metric(name) for name in expected}

    complete(client, "a", {"ignore_eos": True}, n=2, temperature=1, max_tokens=5)

    after = {name: smol.metric(name, model_name="smol", engine="0") for name in expected}
    assert {name: after[name] - before[name] for name in expected} == expected
    assert smol.metric("vllm:cache_config_info", block_size="32") == 1
    assert smol.metric("http_requests_total", handler="/v1/completions", status="2xx") > 0


def test_a_load_balancer_gets_its_header(smol):
    asked = {"endpoint-load-metrics-format": "JSON"}

    _, headers, _ = smol.call("/v1/completions", {"prompt": "a", "max_tokens": 1}, asked)

    report = json.loads(headers["endpoint-load-metrics"].removeprefix("JSON "))
    assert set(report["named_metrics"]) == {"kv_cache_usage_perc", "num_requests_waiting"}
