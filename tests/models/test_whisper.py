"""Whisper's scores of a text, given a sound, are transformers'."""

import numpy as np
import pytest
import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration

from brim.engine.listening import listen
from brim.ops.buffers import Span, ceil_div
from brim.weights.ties import has_own_head
from tests.models.programs import Direct
from tests.models.scoring import BLOCK, mean_error, random_tokens
from tests.tiny import randomised

ROWS, BINS, TOKENS = 75, 20, random_tokens(50)
MEL = np.random.default_rng(0).normal(size=(2 * ROWS, BINS)).astype(np.float32)


def expected(folder, dtype):
    network, ids = (
        WhisperForConditionalGeneration.from_pretrained(folder, dtype=dtype),
        torch.tensor([TOKENS]),
    )
    with torch.no_grad():
        logits = network(torch.tensor(MEL.T[None]).to(dtype), decoder_input_ids=ids).logits
    return logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()


def found(folder, backend):
    direct = Direct(folder, backend)
    listener = direct.recording.listener
    listen(direct.backend, direct.recording, MEL.tobytes(), direct.blocks)
    sound = {
        listener.spans: np.array([Span(0, len(TOKENS), ROWS, 0)], np.int32),
        listener.slots: np.full(len(TOKENS), -1, np.int32),
    }
    direct.body(TOKENS, sound, skipped_blocks=ceil_div(ROWS, BLOCK))
    return direct.scores(TOKENS)


@pytest.mark.parametrize("tied", [True, False])
def test_a_tiny_whisper_matches_transformers(tmp_path, tied):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 100}
    config = WhisperConfig(
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=512,
        d_model=48,
        num_mel_bins=BINS,
        max_source_positions=ROWS,
        tie_word_embeddings=tied,
    )
    randomised(WhisperForConditionalGeneration(config)).save_pretrained(tmp_path)
    exact, halved = expected(tmp_path, torch.float32), expected(tmp_path, torch.bfloat16)

    assert has_own_head(tmp_path) != tied
    np.testing.assert_allclose(found(tmp_path, "reference"), exact, atol=2e-4)
    assert mean_error(found(tmp_path, "cpu"), exact) <= mean_error(halved, exact)
