"""Pooling, adapters and speech through the engine, against their own libraries."""

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModel, AutoModelForCausalLM, WhisperConfig
from transformers import WhisperForConditionalGeneration as Whisper

from brim.engine.adapters import load_adapter
from brim.engine.core import Engine
from brim.models import build_model, record_model
from brim.ops.adapters import adapt
from brim.ops.buffers import Limits
from brim.ops.cuda.layout import CudaLayout
from brim.ops.tail import narrow_tail
from brim.weights.source import open_source
from tests.cuda.rig import cuda_backend, floats, step_inputs
from tests.cuda.test_models import BLOCKS, PROMPTS, generate
from tests.models.scoring import network_scores
from tests.tiny import randomised, read_config, tiny_adapter, tiny_checkpoint, tiny_pooler

SHORT = [PROMPTS[2], PROMPTS[1], PROMPTS[0][:3]]  # three, so that graphs are padded


def start(folder, change=lambda recording: recording):
    config = read_config(folder)
    recording = change(record_model(build_model(config), Limits(32, 4, 64, 0, 16, 32, 512)))
    source = open_source(str(folder), config)
    return cuda_backend(recording, BLOCKS, source, CudaLayout("float32"), cold=True)[0], recording


def test_bert_gives_transformers_hidden_states(tmp_path):
    backend, recording = start(tiny_pooler(tmp_path, "BertModel", num_hidden_layers=1))
    tokens = PROMPTS[0][:20]
    kinds, rows = np.int32(np.arange(20) >= 12), np.arange(20, dtype=np.int32)

    inputs = step_inputs(recording, [(tokens, 0, [1, 0])])
    backend.run(recording.body, inputs | {recording.kinds: kinds})
    got = backend.run(recording.head, {recording.choices.rows: rows})()[recording.vectors]

    ids, kinds = (torch.tensor(x[None]).long() for x in (tokens, kinds))
    expected = AutoModel.from_pretrained(tmp_path, dtype="float32")(ids, token_type_ids=kinds)[0][0]
    np.testing.assert_allclose(got, expected.detach(), atol=1e-4)


def test_requests_with_and_without_an_adapter_share_steps_and_match_peft(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", num_hidden_layers=1)
    adapter = tiny_adapter(tmp_path / "adapter", base)
    backend, recording = start(base, lambda recording: narrow_tail(adapt(recording, 2, 8)))
    load_adapter(backend, recording, 1, str(adapter))
    fields = [{"adapter": 2, "salt": b"a"}, {}, {"adapter": 2, "salt": b"a"}]

    tokens, scores = generate(Engine(backend, recording, BLOCKS), SHORT, fields, max_tokens=2)

    plain, other = (AutoModelForCausalLM.from_pretrained(base, dtype="float32") for _ in range(2))
    adapted = PeftModel.from_pretrained(other, adapter)
    expected = list(map(network_scores, (adapted, plain, adapted), tokens))
    np.testing.assert_allclose(scores, np.concatenate(expected), atol=1e-4)


def test_whisper_decodes_three_sounds_at_once_as_transformers_does(tmp_path):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 40}
    config = WhisperConfig(
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=512,
        d_model=32,
        num_mel_bins=20,
        max_source_positions=19,
    )
    network = randomised(Whisper(config)).eval()
    network.save_pretrained(tmp_path)
    mels = floats(0, 3, 38, 20)
    fields = [dict.fromkeys(("mel", "salt"), mel.tobytes()) for mel in mels]

    engine = Engine(*start(tmp_path), BLOCKS)
    tokens, scores = generate(engine, [SHORT[2]] * 3, fields, max_tokens=3, prompt_logprobs=None)

    ids = torch.tensor(tokens)
    logits = network(torch.tensor(mels).mT, decoder_input_ids=ids).logits.detach()
    expected = logits[:, 2:-1].log_softmax(-1).gather(2, ids[:, 3:, None])
    np.testing.assert_allclose(scores, expected.ravel(), atol=2e-4)
