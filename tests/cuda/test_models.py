"""Whole models through the engine and the real runner, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from brim.engine.build import build
from brim.engine.core import Engine
from brim.engine.messages import Blueprint, Sampling, Speculation, Submit
from brim.errors import SetupError
from brim.models import build_model, record_model
from brim.ops.arena import place
from brim.ops.buffers import Limits
from brim.ops.cuda.layout import CudaLayout
from brim.ops.lanes import split_windows
from brim.ops.tail import narrow_tail
from brim.weights.source import open_source
from tests.cuda.rig import ON_GPU, cuda_backend, needs_gpu
from tests.engine.rig import results
from tests.engine.test_mtp import HYBRID, with_head
from tests.engine.toy import FreeRows
from tests.models.scoring import network_scores
from tests.models.test_transformers import SHARING
from tests.models.test_vision import FP8_DECODER, media, noise
from tests.reference import ReferenceBackend
from tests.tiny import edit_config, read_config, tiny_checkpoint
from tests.tiny_quantized import quantize, to_mxfp4
from tests.tiny_vision import tiny_vision_checkpoint

BLOCKS = 16
TWO_GEMMA_LAYERS = {"num_hidden_layers": 2, "num_kv_shared_layers": 0}
TWO_GEMMA_LAYERS |= {"layer_types": ["sliding_attention", "full_attention"]}
PROMPTS = [np.random.default_rng(n).integers(3, 512, n, np.int32) for n in (37, 1, 9)]


def recorded(config, quantization=None):
    model = build_model(config, quantization, round_head=False)
    return split_windows(record_model(model, Limits(16, 5, 64, 3, 16, 8, model.vocab_size)))


def start(folder, dtype, **options):
    config = read_config(folder)
    recording, source = narrow_tail(recorded(config)), open_source(str(folder), config, 0)
    backend, device = cuda_backend(recording, BLOCKS, source, CudaLayout(dtype), **options)
    return Engine(backend, recording, BLOCKS), device


def both_backends(recording, folder):
    """The CUDA one in float32, and the reference."""
    source = open_source(str(folder), read_config(folder), 0)
    reference = ReferenceBackend(recording, BLOCKS)
    reference.load(source)
    return cuda_backend(recording, BLOCKS, source, CudaLayout("float32"), cold=True)[0], reference


def generate(engine, prompts=PROMPTS, fields=({},) * 3, **sampling):
    """For each prompt: all of its tokens, and the log-probabilities of those after the first."""
    settings = Sampling(**{"max_tokens": 4, "logprobs": 0, "prompt_logprobs": 0} | sampling)
    tokens, scores = [prompt.tolist() for prompt in prompts], [[] for _ in prompts]
    for request, prompt in enumerate(prompts):
        engine.submit(Submit(request, prompt.tobytes(), **{"sampling": settings} | fields[request]))
    while engine.busy:
        for output in engine.step().outputs:
            assert output.finish != "error"
            tokens[output.request] += output.tokens
            for rows in filter(None, (output.prompt_logprobs, output.logprobs)):
                scores[output.request] += np.frombuffer(rows.logprobs, np.float32).tolist()
    return tokens, np.concatenate(scores)


def exact_scores(folder, sequences, dtype="float32"):
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return np.concatenate([network_scores(network, tokens) for tokens in sequences])


@pytest.mark.parametrize(
    ("family", "config", "quantized"),
    [
        ("qwen2", {"tie_word_embeddings": True}, None),
        ("granitemoe", {"num_hidden_layers": 1}, None),
        ("deepseek_v3", {}, None),
        ("gemma4_text", SHARING | {"final_logit_softcapping": 3.0}, None),
        ("glm4_moe", {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}, "fp8-block"),
        ("qwen3_5_moe_text", HYBRID, "gptq-int8"),
        ("gpt_oss", {"num_hidden_layers": 1, "intermediate_size": 32}, "mxfp4"),
    ],
)
def test_float32_matches_transformers(tmp_path, family, config, quantized):
    folder = twin = tiny_checkpoint(tmp_path / "model", family, **config)
    if quantized:
        twin = to_mxfp4(folder) if quantized == "mxfp4" else quantize(folder, quantized)
    prompts = [PROMPTS[0][:18], PROMPTS[2][:3], PROMPTS[1]]  # over a step; then padded graphs
    fields = {}, {"sampling": Sampling(2, logprobs=0)}, {}  # two of its rows are not wanted
    tokens, scores = generate(start(folder, "float32", cold=True)[0], prompts, fields, max_tokens=2)
    np.testing.assert_allclose(scores, np.delete(exact_scores(twin, tokens), [19, 20]), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "tower", "text"),
    [
        ("qwen2_5_vl", {"depth": 2, "num_heads": 1, "hidden_size": 24}, {"num_hidden_layers": 1}),
        ("qwen3_vl_moe", {"depth": 1, "deepstack_visual_indexes": [0]}, {"num_hidden_layers": 1}),
        ("gemma4", {"num_hidden_layers": 1}, TWO_GEMMA_LAYERS),
    ],
)
def test_a_picture_matches_the_reference_and_decoding_goes_on(tmp_path, family, tower, text):
    """tests/models/test_vision.py holds the reference to transformers."""
    folder = tiny_vision_checkpoint(tmp_path / "model", family, vision=tower, **text)
    if family.endswith("moe"):
        quantize(folder, "fp8-block")
        edit_config(folder, quantization_config=FP8_DECODER)
    model = build_model(read_config(folder))
    size, merge, axes = (
        model.tower.patching.size,
        model.tower.patching.merge,
        model.tower.position_axes,
    )
    recording = split_windows(record_model(model, Limits(16, 2, 64, 0, 16, 8, 512, 8, merge**2)))
    recording = narrow_tail(recording)
    prompt, picture = PROMPTS[2], noise(1, size * merge, 5 * size * merge)  # over a tile of patches
    fields = {"media": [media(2, picture)]}
    if axes > 1:
        fields["positions"] = np.int32(np.arange(9)[:, None] // [1, 2, 3]).tobytes()

    got, expected = (
        generate(Engine(each, recording, BLOCKS), [prompt], [fields], seed=0, max_tokens=2)
        for each in both_backends(recording, folder)
    )

    assert got[0] == expected[0]
    np.testing.assert_allclose(got[1], expected[1], atol=2e-4)


def test_a_head_drafts_as_on_the_reference(tmp_path):
    """At such a temperature the shared randomness decides, so even a random head can be right."""
    config, mtp = read_config(with_head(tmp_path, "qwen3_5_text")), Speculation("mtp", 2)
    limits = Limits(8, 2, 64, 0, 16, 8, 512, snapshots=4)
    recording, _ = build(Blueprint(config, limits, speculation=mtp))
    submit = Submit(0, PROMPTS[2][:3].tobytes(), Sampling(8, temperature=30.0, seed=1))

    def run(backend):
        engine = Engine(backend, recording, BLOCKS, speculation=mtp)
        engine._speculator._prices = FreeRows()
        return results(engine, [submit])

    got, expected = map(run, both_backends(recording, tmp_path))

    assert got == expected
    assert min(got[1:]) > 0  # drafts that were right, and wrong


def test_bfloat16_is_as_close_to_float32_as_transformers_own_is(tiny_model):
    tokens, scores = generate(start(tiny_model, "bfloat16", cold=True)[0])
    exact, rough = (exact_scores(tiny_model, tokens, dtype) for dtype in ("float32", "bfloat16"))
    assert np.abs(scores - exact).mean() <= np.abs(rough - exact).mean()


def test_padded_graphs_equal_eager_steps(tiny_model):
    sampling = {"temperature": 0.8, "top_k": 9, "repetition_penalty": 1.3, "seed": 1}
    runs = [start(tiny_model, "float32", eager=eager) for eager in (False, True)]
    graphed, eager = (
        generate(
            engine,
            [PROMPTS[2], PROMPTS[1], PROMPTS[0][:3]],
            max_tokens=3,
            prompt_logprobs=None,
            **sampling,
        )
        for engine, _ in runs
    )
    assert graphed[0] == eager[0]
    np.testing.assert_allclose(graphed[1], eager[1], atol=1e-5)
    if not ON_GPU:
        assert [device.replays for _, device in runs] == [3, 0]  # the prompts' step too


def test_weights_rounded_on_load_match_the_reference(tiny_model):
    recording = recorded(read_config(tiny_model), "int8")
    engines = (Engine(each, recording, BLOCKS) for each in both_backends(recording, tiny_model))
    got, expected = (generate(engine, PROMPTS[1:], temperature=0) for engine in engines)
    assert got[0] == expected[0]
    np.testing.assert_allclose(got[1], expected[1], atol=1e-4)


def test_int10_is_refused_by_name(tiny_model):
    with pytest.raises(SetupError, match="int10"):
        place(recorded(read_config(tiny_model), "int10"), CudaLayout("bfloat16"))


def test_a_step_makes_no_tensor_and_compiles_nothing(tiny_model, monkeypatch):
    engine, _ = start(tiny_model, "float16")
    monkeypatch.delattr("triton.compile")
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        generate(engine, PROMPTS[1:], top_p=0.9, presence_penalty=1.0, logit_bias={5: 1.0})
    assert any("addmm" in event.name for event in profile.events())
    assert not [event.name for event in profile.events() if event.cpu_memory_usage > 0]


@needs_gpu
def test_a_step_takes_no_memory_from_the_driver(tiny_model):
    engine, _ = start(tiny_model, "bfloat16")
    before = torch.cuda.memory_reserved()
    generate(engine, top_p=0.9, presence_penalty=1.0)
    assert torch.cuda.memory_reserved() == before


@needs_gpu
def test_a_plan_that_the_card_cannot_hold_says_what_is_free(tiny_model):
    recording = recorded(read_config(tiny_model))
    with pytest.raises(SetupError, match="GiB is free"):
        cuda_backend(recording, 1 << 28, None, CudaLayout("bfloat16"))
