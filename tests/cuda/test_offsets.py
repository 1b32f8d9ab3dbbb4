import numpy as np
import pytest

from brim.ops.arena import place
from brim.ops.buffers import Draw, KVCache
from brim.ops.cuda.layout import CudaLayout
from brim.ops.parameters import Matrix, Part
from tests.cuda.rig import Rig, cuda_backend, draw_rows, floats, step_inputs


@pytest.mark.parametrize("kv", ["auto", "int8"])
def test_a_block_past_two_billion_words_works_as_the_first_does(kv):
    rig = Rig()
    qkv = rig.ops.embed(rig.batch, Matrix((Part("table", 64),), 3 * 128))
    out = rig.ops.attention(qkv, rig.batch, KVCache(1, 128, 128), heads=1, scale=0.1)
    rig.start(rig.recording.body.inputs, [out], "float16", kv)
    recording, layout = rig.recording, CudaLayout("float16", kv)
    far = (8 << 30) // place(recording, layout).block_bytes + 1
    large, _ = cuda_backend(recording, far + 1, rig.source, layout)
    logits = floats(0, 1, 64)
    tokens = np.argsort(-logits[0])[:5]
    draws = draw_rows([Draw(length=5, presence_penalty=99.0)])

    def answers(backend, block):
        hidden = backend.run(recording.body, step_inputs(recording, [(tokens, 0, [block])]))()[out]
        chosen = backend.run(recording.head, {rig.logits: logits, recording.choices.draws: draws})()
        return hidden.tolist(), chosen[recording.sampled].item()

    assert answers(large, far) == answers(rig.cuda, 0)
    assert answers(large, far)[1] not in tokens
