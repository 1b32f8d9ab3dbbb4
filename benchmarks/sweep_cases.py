"""The models and the cases of sweep.py. A case is a function from a size to HTTP requests."""

import json
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))
from tests.frontend.media import asking, clip, part, photo, saved  # noqa: E402

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = (ROOT / "tests/models/prose.txt").read_text("utf-8").split()
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"


@dataclass(eq=False)
class Model:
    """`source` is a name, or writes a checkpoint into a folder. `options` are `LLM`'s keywords."""

    label: str
    source: str | Callable[[Path], object]
    options: dict = field(default_factory=dict)
    adapters: int = 0
    split: bool = False


@dataclass(eq=False)
class Case:
    """It runs at `size` and at ten times that. `needs` is how much more work the larger is.

    `requests` gives (path, body) pairs that are sent together. `prime` sends them once, untimed.
    """

    name: str
    model: Model
    size: int
    unit: str
    requests: Callable[[int], list[tuple[str, dict]]]
    needs: float = 10
    beside: "Case | None" = None
    prime: bool = False
    in_turn: bool = False
    offline: bool = True  # whether `LLM` can do it


def dummy(label, source=SMOL, options=None, **config):
    return Model(label, source, {"load_format": "dummy", "hf_overrides": config} | (options or {}))


def write_adapter(folder):
    """Random, of rank 16, on all of SmolLM2-135M's attention."""
    draw, tensors = partial(np.random.default_rng(0).standard_normal, dtype=np.float32), {}
    for layer in range(30):
        for name, outputs in ("q", 576), ("k", 192), ("v", 192), ("o", 576):
            stem = f"base_model.model.model.layers.{layer}.self_attn.{name}_proj"
            tensors[f"{stem}.lora_A.weight"] = draw((16, 576)) / 100
            tensors[f"{stem}.lora_B.weight"] = draw((outputs, 16)) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 16}))
    return folder


def write_tiny_vision(folder):
    from transformers.utils.logging import disable_progress_bar

    from tests.tiny_vision import tiny_vision_checkpoint

    disable_progress_bar()
    tiny_vision_checkpoint(folder, "qwen2_5_vl", max_position_embeddings=8192)


def ids(count):
    """New every time, so that no cache helps."""
    return random.choices(range(100, 2000), k=count)


def prose(words):
    return " ".join(random.choices(WORDS, k=words))


def generating(tokens):
    return {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}


def streams(count=1, length=8, tokens=16, **fields):
    return [(COMPLETE, {"prompt": ids(length)} | generating(tokens) | fields) for _ in range(count)]


def prompt_of(length, **fields):
    return streams(1, length, 1, stream=False, **fields)


def chats(count, messages=None, path=CHAT, tokens=24, **fields):
    messages = messages or [{"role": "user", "content": "Invent some people, in JSON."}]
    key = "input" if path == "/v1/responses" else "messages"
    return [(path, {key: messages} | generating(tokens) | fields)] * count


def conversation(turns, words):
    said = [prose(words) for _ in range(turns | 1)]
    roles = "user", "assistant"
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(said)]


def sampling_cases(plain, read):
    model = plain.model
    options = {
        "temperature": {},
        "top_k": {"top_k": 50},
        "top_p": {"top_p": 0.95},
        "min_p": {"min_p": 0.05},
        "seed, min_tokens": {"seed": 1, "min_tokens": 16},
        "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "presence_penalty": 0.5},
        "300 of logit_bias": {"logit_bias": dict.fromkeys(range(300), -1.0)},
        "4,000 allowed ids": {"allowed_token_ids": list(range(4000))},
        "200 bad_words": {"bad_words": sorted(set(WORDS))[:200]},
        "4 stop strings": {"stop": [f"never said {at}" for at in range(4)]},
        "5 logprobs": {"logprobs": 5},
        "20 logprobs": {"logprobs": 20},
    }
    yield plain
    for name, fields in options.items():
        requests = partial(streams, temperature=1, **fields)
        yield Case(f"sampling: {name}", model, 3, "streams", requests, beside=plain)
    yield Case(
        "sampling: n", model, 3, "choices", lambda n: streams(n=n, temperature=1), beside=plain
    )
    yield read
    scored = partial(prompt_of, prompt_logprobs=5)
    yield Case("prompt: 5 prompt_logprobs", model, 50, "tokens", scored, beside=read)


def protocol_cases(model):
    person = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
    }
    people = {"type": "array", "items": person, "minItems": 50}  # so that no answer ends early
    yield (plain := Case("protocol: chat", model, 3, "streams", chats))
    for name, fields, offline in (
        ("grammar, JSON schema", {"structured_outputs": {"json": people}}, True),
        ("grammar, regex", {"structured_outputs": {"regex": "([a-z]+ ){50}"}}, True),
        ("tools", {"tools": [{"type": "function", "function": {"name": "f"}}]}, False),
        ("responses", {"path": "/v1/responses"}, False),
        ("messages", {"path": "/v1/messages"}, False),
    ):
        requests = partial(chats, **fields)
        yield Case(
            f"protocol: {name}", model, 3, "streams", requests, beside=plain, offline=offline
        )


def long_cases(model):
    def new_schema(count):
        properties = {f"field{it}": {"type": "string"} for it in ids(count)}
        return streams(structured_outputs={"json": {"type": "object", "properties": properties}})

    def new_choices(count):
        return streams(structured_outputs={"choice": [prose(3) for _ in range(count)]})

    def talk(turns):
        return chats(1, conversation(turns, 230), tokens=4)

    def cut(text):
        return prompt_of(0, prompt=text, truncate_prompt_tokens=8)

    def letters(alphabet):
        return lambda count: cut("".join(random.choices(alphabet, k=count)))

    def short_turns(count):
        return chats(1, conversation(count, 3), tokens=1, truncate_prompt_tokens=8)

    # For each token, a layer multiplies by 3.5 million weights, and by 576 for each one before.
    attention = 10 * (3.5e6 + 576 * 30_000) / (3.5e6 + 576 * 3_000)
    yield Case("conversation: to 30,000 tokens", model, 11, "turns", talk, attention)
    yield Case("conversation: the same, cached", model, 11, "turns", talk, prime=True)
    yield Case("queue", model, 205, "requests", partial(streams, tokens=2))
    yield Case("answer", model, 100, "tokens", lambda count: streams(tokens=count))
    penalised = partial(streams, 1, 8, frequency_penalty=0.5, stop=["never said"])
    yield Case("answer: a penalty and a stop", model, 100, "tokens", penalised)
    yield Case("grammar: a new schema", model, 20, "fields", new_schema)
    yield Case("grammar: new choices", model, 100, "choices", new_choices)
    yield Case("tokenizing: prose", model, 8000, "words", lambda words: cut(prose(words)))
    yield Case("tokenizing: one word", model, 40_000, "letters", letters("ACGT"))
    yield Case("tokenizing: Chinese", model, 8000, "letters", letters("天地人山水，。"))  # noqa: RUF001
    yield Case("tokenizing: a chat template", model, 200, "turns", short_turns)


def media_cases():
    def looking(*files, kind="image"):
        messages = asking(*(part(file, kind) for file in files))
        return chats(1, messages, tokens=1, cache_salt=str(random.random()))

    def jpeg(width, height):
        return saved(photo(width, height, random.getrandbits(32)), "JPEG")

    def pictures(count):
        return looking(*(jpeg(512, 384) for _ in range(count)))

    def photograph(megapixels):
        return looking(jpeg(round(1155 * megapixels**0.5), round(866 * megapixels**0.5)))

    def video(seconds):
        return looking(recorded(seconds), kind="video")

    recorded = cache(lambda seconds: clip(10 * seconds, (320, 240), preset="ultrafast"))
    whole = {"mm_processor_kwargs": {"do_image_splitting": False}, "max_model_len": 2048}
    real = Model("SmolVLM-256M", "HuggingFaceTB/SmolVLM-256M-Instruct", whole)
    tiny = Model("tiny Qwen2.5-VL", write_tiny_vision)
    yield Case("pictures", real, 1, "pictures", pictures)
    yield Case("pictures: many", tiny, 2, "pictures", pictures)
    yield Case("pictures: large", tiny, 2, "megapixels", photograph)
    yield Case("video", tiny, 3, "seconds", video)


def weight_cases():
    def compressed(layout, weights, inputs=None):
        rule = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        described = {"format": layout, "config_groups": {"all": rule}, "ignore": ["lm_head"]}
        return {"quant_method": "compressed-tensors"} | described

    def wide(options=None, **config):
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 2048}
        options = {"skip_tokenizer_init": True, "max_model_len": 1024} | (options or {})
        return dummy("2 wide layers, random", SMOL, options, **sizes | config)

    def both(name, model, plain=(None, None)):
        return (
            Case(f"{name}, decoding", model, 2, "streams", streams, beside=plain[0]),
            Case(f"{name}, a prompt", model, 50, "tokens", prompt_of, beside=plain[1]),
        )

    gptq, fp8 = {"quant_method": "gptq", "bits": 4}, {"type": "float"}
    saved_formats = {
        "AWQ": {"quant_method": "awq"},
        "GPTQ 4": gptq,
        "GPTQ 4 act-order": gptq | {"desc_act": True},
        "GPTQ 8": gptq | {"bits": 8},
        "FP8 blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "FP8 dynamic": compressed("float-quantized", fp8, fp8),
        "W8A8": compressed("int-quantized", {}, {}),
        "W4A16": compressed("pack-quantized", {"num_bits": 4, "group_size": 32}),
    }
    yield from (plain := both("format: 16 bits", wide()))
    for name in "int10", "int8", "fp8":
        yield from both(f"format: {name} on load", wide({"quantization": name}), plain)
    for name, described in saved_formats.items():
        yield from both(f"format: {name}", wide(quantization_config=described), plain)
    yield from both("format: int8 cache", wide({"kv_cache_dtype": "int8"}), plain)

    options = {"skip_tokenizer_init": True, "max_model_len": 1024}
    granite = "ibm-granite/granite-3.1-1b-a400m-instruct"
    yield from both("experts", dummy("Granite cut, random", granite, options, **few_layers(4)))
    oss = str(ROOT / "tests/models/configs/gpt-oss-20b")
    fewer = few_layers(2) | {"num_local_experts": 8}
    yield from both("experts: MXFP4", dummy("gpt-oss cut, random", oss, options, **fewer))


def few_layers(count):
    return {"num_hidden_layers": count, "vocab_size": 2048}


def pooling_cases():
    def texts(count, words=8):
        return [("/v1/embeddings", {"input": [prose(words) for _ in range(count)]})]

    def queries(count):
        return [request for _ in range(count) for request in texts(1)]

    def pairs(count):
        return [("/score", {"queries": prose(8), "documents": [prose(50) for _ in range(count)]})]

    model = Model("MiniLM-L6", "sentence-transformers/all-MiniLM-L6-v2")
    ranker = Model("MiniLM-L6 reranker", "cross-encoder/ms-marco-MiniLM-L6-v2")
    yield Case("embeddings: in turn", model, 10, "requests", queries, in_turn=True)
    yield Case("embeddings: a batch", model, 50, "texts", texts)
    yield Case("embeddings: longer", model, 15, "words", partial(texts, 16))
    yield Case("embeddings: reranking", ranker, 10, "documents", pairs)


def all_cases():
    real = Model("SmolLM2-135M", SMOL, {"max_model_len": 2048})
    thin = dummy("1 layer, random", num_hidden_layers=1, max_position_embeddings=65536)
    tuned = Model(real.label, SMOL, real.options | {"enable_lora": True, "max_loras": 4}, 4)
    split = Model(real.label, SMOL, real.options, split=True)

    def adapted(count, adapters):
        return [streams(model=f"adapter{at % adapters}")[0] for at in range(count)]

    plain = Case("sampling: greedy", real, 3, "streams", streams)
    read = Case("prompt", real, 50, "tokens", prompt_of)
    return [
        *sampling_cases(plain, read),
        *protocol_cases(real),
        Case("LoRA: none in use", tuned, 3, "streams", streams, beside=plain),
        Case("LoRA: one", tuned, 3, "streams", partial(adapted, adapters=1), beside=plain),
        Case("LoRA: four", tuned, 3, "streams", partial(adapted, adapters=4), beside=plain),
        Case("split: decoding", split, 3, "streams", streams, beside=plain, offline=False),
        Case("split: a prompt", split, 50, "tokens", prompt_of, beside=read, offline=False),
        *long_cases(thin),
        *media_cases(),
        *pooling_cases(),
        *weight_cases(),
    ]


# The larger has 12.7 times the weights.
LOADED = [Model("", name, {"max_model_len": 2048}) for name in (SMOL, SMOL.replace("135M", "1.7B"))]
