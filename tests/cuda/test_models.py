"""Whole models through the engine and the real runner, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from brim.engine.core import Engine
from brim.engine.messages import Sampling, Submit
from brim.errors import SetupError
from brim.models import build_model, record_model
from brim.ops.arena import place
from brim.ops.buffers import Limits
from brim.ops.cuda.layout import CudaLayout
from brim.ops.lanes import split_windows
from brim.weights.source import open_source
from tests.cuda.rig import ON_GPU, cuda_backend, needs_gpu
from tests.models.test_transformers import SHARING
from tests.models.test_vision import Case
from tests.reference import ReferenceBackend
from tests.tiny import read_config, tiny_checkpoint
from tests.tiny_quantized import to_mxfp4
from tests.tiny_vision import tiny_vision_checkpoint

BLOCKS = 16
HYBRID = ["linear_attention", "full_attention"]
PROMPTS = [np.random.default_rng(n).integers(3, 512, n, np.int32) for n in (37, 1, 9)]


def recorded(config, quantization=None):
    model = build_model(config, quantization, round_head=False)
    return split_windows(record_model(model, Limits(32, 5, 64, 3, 16, 8, model.vocab_size)))


def start(folder, dtype, kv="auto", quantization=None, **options):
    config = read_config(folder)
    recording, source = recorded(config, quantization), open_source(str(folder), config, 0)
    backend, device = cuda_backend(recording, BLOCKS, source, CudaLayout(dtype, kv), **options)
    return Engine(backend, recording, BLOCKS), device


def generate(engine, prompts=PROMPTS, fields=({},) * 3, **sampling):
    """For each prompt: all of its tokens, and the log-probabilities of those after the first."""
    settings = Sampling(**{"max_tokens": 4, "logprobs": 0, "prompt_logprobs": 0} | sampling)
    tokens, scores = [prompt.tolist() for prompt in prompts], [[] for _ in prompts]
    for request, prompt in enumerate(prompts):
        engine.submit(Submit(request, prompt.tobytes(), settings, **fields[request]))
    while engine.busy:
        for output in engine.step().outputs:
            assert output.finish != "error"
            tokens[output.request] += output.tokens
            for rows in filter(None, (output.prompt_logprobs, output.logprobs)):
                scores[output.request] += np.frombuffer(rows.logprobs, np.float32).tolist()
    return tokens, np.concatenate(scores)


def transformers_scores(folder, dtype, sequences):
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        rows = [network(torch.tensor([ids])).logits[0].float().log_softmax(-1) for ids in sequences]
    pairs = zip(rows, sequences, strict=True)
    return np.concatenate([scores[range(len(ids) - 1), ids[1:]] for scores, ids in pairs])


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("granitemoe", {"num_hidden_layers": 1}),
        ("deepseek_v3", {}),
        ("gemma4_text", SHARING | {"final_logit_softcapping": 3.0}),
        ("qwen3_5_moe_text", {"num_hidden_layers": 2, "layer_types": HYBRID}),
        ("gpt_oss", {"num_hidden_layers": 1, "intermediate_size": 32}),
    ],
)
def test_float32_matches_transformers(tmp_path, family, config):
    folder = twin = tiny_checkpoint(tmp_path / "model", family, **config)
    if family == "gpt_oss":
        twin = to_mxfp4(folder)
    prompts = [PROMPTS[0][:33], PROMPTS[1], PROMPTS[2][:2]]  # over a step, and then a padded graph
    tokens, scores = generate(start(folder, "float32", cold=True)[0], prompts, max_tokens=2)
    np.testing.assert_allclose(scores, transformers_scores(twin, torch.float32, tokens), atol=1e-4)


def test_pictures_match_transformers_and_decoding_goes_on_in_graphs(tmp_path):
    tower = {"depth": 2, "num_heads": 1, "hidden_size": 24, "intermediate_size": 28}
    case = Case(tiny_vision_checkpoint(tmp_path, "qwen2_5_vl", vision=tower, num_hidden_layers=1))
    config = read_config(tmp_path)
    model = build_model(config)
    patches = model.tower.patching.merge**2
    recording = record_model(model, Limits(128, 2, 256, 0, 16, 128, model.vocab_size, 64, patches))
    source = open_source(str(tmp_path), config, 0)
    reference = ReferenceBackend(recording, BLOCKS)
    reference.load(source)
    backend, _ = cuda_backend(recording, BLOCKS, source, CudaLayout("float32"), cold=True)

    got, expected = (
        generate(Engine(each, recording, BLOCKS), [np.int32(case.tokens)], [case.request], seed=0)
        for each in (backend, reference)
    )

    np.testing.assert_allclose(got[1][: len(case.words)][case.words], case.exact, atol=2e-4)
    assert got[0] == expected[0]


def test_bfloat16_is_as_close_to_float32_as_transformers_own_is(tiny_model):
    tokens, scores = generate(start(tiny_model, "bfloat16", cold=True)[0])
    exact, rough = (
        transformers_scores(tiny_model, t, tokens) for t in (torch.float32, torch.bfloat16)
    )
    assert np.abs(scores - exact).mean() <= np.abs(rough - exact).mean()


def test_padded_graphs_equal_eager_steps(tiny_model):
    sampling = {"temperature": 0.8, "top_k": 9, "repetition_penalty": 1.3, "seed": 1}
    runs = [start(tiny_model, "float32", eager=eager) for eager in (False, True)]
    graphed, eager = (generate(engine, prompt_logprobs=None, **sampling) for engine, _ in runs)
    assert graphed[0] == eager[0]
    np.testing.assert_allclose(graphed[1], eager[1], atol=1e-5)
    if not ON_GPU:
        assert [device.replays > 0 for _, device in runs] == [True, False]


def test_weights_rounded_on_load_match_the_reference(tiny_model):
    config = read_config(tiny_model)
    recording = recorded(config, "int8")
    reference = ReferenceBackend(recording, BLOCKS)
    reference.load(open_source(str(tiny_model), config, 0))
    engines = (
        start(tiny_model, "float32", quantization="int8", cold=True)[0],
        Engine(reference, recording, BLOCKS),
    )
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
