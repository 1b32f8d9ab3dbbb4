"""The multi-token-prediction head of Qwen3.5, DeepSeek-V3 and GLM-4 MoE."""

from dataclasses import replace
from typing import NamedTuple

from brim.errors import SetupError
from brim.models.architectures import read_architecture
from brim.models.decoder import Decoder
from brim.models.families.qwen3_5 import Qwen35
from brim.ops.buffers import Buffer, Extent
from brim.ops.opset import Linear, Sample
from brim.ops.predictor import Predictor
from brim.ops.program import Ops
from brim.ops.recorder import Recording
from brim.weights.fields import Json


class _Names(NamedTuple):
    field: str  # of config.json, which counts the heads. Only the first is used
    head: str  # these two are modules, where {} is the depth of the model
    layer: str
    token_norm: str  # the rest are inside `head`
    hidden_norm: str
    merge: str
    norm: str


_QWEN = _Names(
    field="mtp_num_hidden_layers",
    head="mtp",
    layer="mtp.layers.0",
    token_norm="pre_fc_norm_embedding",
    hidden_norm="pre_fc_norm_hidden",
    merge="fc",
    norm="norm",
)
_DEEPSEEK = _Names(
    field="num_nextn_predict_layers",
    head="model.layers.{}",
    layer="model.layers.{}",
    token_norm="enorm",
    hidden_norm="hnorm",
    merge="eh_proj",
    norm="shared_head.norm",
)
_NAMES = {"qwen3_5": _QWEN, "qwen3_5_moe": _QWEN, "deepseek_v3": _DEEPSEEK, "glm4_moe": _DEEPSEEK}


def _names(config: Json) -> _Names:
    names = _NAMES.get(read_architecture(config).model_type)
    if names and ((config.get("text_config") or {}) | config).get(names.field):
        return names
    lack = f"config.json has no {names.field}" if names else "this family has none"
    raise SetupError(
        "--speculative-config: mtp needs the multi-token-prediction head of a Qwen3.5, "
        f'DeepSeek-V3 or GLM-4 MoE checkpoint, and {lack}. Any model can use "method": "ngram".'
    )


def with_predictor(recording: Recording, model: object, config: Json) -> Recording:
    """The head shares the model's embeddings and output matrix, and has a cache of its own."""
    names, logits = _names(config), recording.head.ops[0]
    assert isinstance(model, Decoder) and isinstance(logits, Linear)
    width, index = model.settings.hidden_size, model.settings.num_hidden_layers
    at, layer_at = (model.root / name.format(index) for name in (names.head, names.layer))
    if isinstance(model, Qwen35):  # its layer is like those that attend
        index = next((i for i in range(index) if not model.settings.recurrent(i)), 0)
    layer, merge = model.layer(layer_at, index), at.floats(names.merge, width, 2 * width)
    of_token, of_hidden = (merge.with_inputs(range(i, i + width), False) for i in (0, width))

    ops, batch = Ops(), recording.batch
    hidden = ops.norm(logits.x, model.norm)
    body = replace(recording.body, ops=recording.body.ops + ops.program().ops)

    sources, nowhere = Buffer(Extent.TOKENS, 1, "int32"), Buffer(Extent.TOKENS, 1, "int32")
    x = ops.embed(replace(batch, slots=nowhere), model.table, supplied=batch.media)
    x = ops.linear(x, of_token, norm=at.norm(names.token_norm, width))
    earlier = ops.gather(hidden, sources, at.norm(names.hidden_norm, width))
    x = ops.linear(earlier, of_hidden, residual=x)
    angles = model.rope.angles(ops, batch)
    x = ops.linear(layer.mixer(ops, x, batch, angles), layer.mixer.out, residual=x)
    ops.norm(layer.mlp(ops, x), at.norm(names.norm, width), out=hidden)
    indices = batch.tokens, batch.positions, batch.slots, batch.spans, batch.tables
    program = ops.program(*indices, sources, nowhere)

    choices, sampled = recording.choices, recording.sampled
    out = ops.linear(hidden, model.lm_head, rows=choices.rows, precise=True)
    ops.recorded.append(Sample(out, batch, choices, sampled))
    head = ops.program(choices.rows, choices.draws, results=(sampled,))
    return replace(recording, body=body, predictor=Predictor(program, sources, nowhere, head))
