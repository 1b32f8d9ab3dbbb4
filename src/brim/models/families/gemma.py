"""Gemma 3 and 4: decoders that norm what each block adds, and whose layers are of two kinds."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from brim.errors import SetupError
from brim.models.attention import GroupedAttention
from brim.models.decoder import Decoder
from brim.models.family import WINDOWS, Family
from brim.models.feedforward import gated_pair, stacks
from brim.models.rope import read_rope
from brim.models.scope import Scope, activation
from brim.models.settings import Settings, check_heads
from brim.ops.buffers import Batch, Buffer, Extent, KVCache
from brim.ops.opset import Routing
from brim.ops.parameters import Norm, Vector
from brim.ops.program import Ops
from brim.weights.fields import Count, Json, Positive, Size, read_fields

_Number = Annotated[str, Meta(pattern="^[0-9]{1,4}$")]  # a layer's, padded with zeros


class _Heads(Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class GemmaSettings(Settings, frozen=True):
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Size = 6
    rope_local_base_freq: Positive = 10_000.0
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal["vision", False] | None = None

    gemma4: bool = False  # the fields below are only for it
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[_Number, _Heads] | None = None  # how transformers saves those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0, lt=2**20)] | None = 0
    pad_token_id: int | None = 0
    enable_moe_block: bool = False
    top_k_experts: Size | None = None

    def window(self, layer: int) -> int | None:
        if self.gemma4 and layer == self.num_hidden_layers - 1:
            return None
        slides = self.layer_types or (layer + 1) % self.sliding_window_pattern
        return super().window(layer) if slides else None

    def of_layer(self, layer: int) -> "GemmaSettings":
        """With this layer's own heads and RoPE."""
        full, heads = not self.window(layer), _Heads()
        if self.per_layer_config is not None:
            heads = {int(at): own for at, own in self.per_layer_config.items()}.get(layer, heads)
        elif self.gemma4 and full:
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            heads = _Heads(self.global_head_dim, count)
        kind = "full_attention" if full else "sliding_attention"
        given, where = self.rope_parameters or {}, "rope_parameters in config.json"
        rope = read_fields(given.get(kind) or {}, Json, where)
        if full:  # what is not given by kind is an override
            rope = rope | {name: x for name, x in given.items() if not name.endswith("_attention")}
        own = msgspec.structs.replace(
            self,
            head_dim=heads.head_dim or self.head_dim,
            num_key_value_heads=heads.num_key_value_heads or self.num_key_value_heads,
            rope_parameters=rope,
            rope_theta=self.rope_theta if full else self.rope_local_base_freq,
            rope_scaling=self.rope_scaling if full else None,
        )
        check_heads(own)
        return own


def _attention(s: GemmaSettings, at: Scope, index: int, shared: KVCache | None) -> GroupedAttention:
    """With a `shared` cache it has only queries, and reads what an earlier layer stored."""
    values = "k_proj" if s.attention_k_eq_v and not s.window(index) else "v_proj"
    attention = GroupedAttention(s, at, index, stored=() if shared else ("k_proj", values))
    attention.scale = 1.0 if s.gemma4 else s.query_pre_attn_scalar**-0.5
    if shared:
        attention.cache = shared
    elif s.gemma4:
        attention.value_norm = at.bare_norm(s.head_size)
    return attention


class _Experts:
    """They run beside the dense MLP, and each side is normed before the two are added."""

    def __init__(self, s: GemmaSettings, at: Scope) -> None:
        hidden, chosen = s.hidden_size, s.top_k_experts or 0
        if not 0 < chosen <= s.experts or not s.moe_intermediate_size:
            raise SetupError(
                "enable_moe_block needs moe_intermediate_size, and top_k_experts up to num_experts."
            )
        self.router_norm = Norm(Vector(at.path("router.scale"), hidden), s.rms_norm_eps)
        self.router = at.floats("router.proj", s.experts, hidden)
        gains = Vector(at.path("router.per_expert_scale"), s.experts)
        self.routing = Routing(chosen, normalise=True, gains=gains)
        self.up, self.down = stacks(at / "experts", s.experts, hidden, s.moe_intermediate_size)
        self.gate = activation(s.hidden_activation)
        self.norm = at.norm("pre_feedforward_layernorm_2", hidden)
        self.after = [at.norm(f"post_feedforward_layernorm_{side}", hidden) for side in (1, 2)]

    def __call__(self, ops: Ops, x: Buffer, dense: Buffer) -> Buffer:
        scale = self.router.inputs**-0.5
        logits = ops.linear(x, self.router, norm=self.router_norm, scale=scale, precise=True)
        routes = ops.route(logits, self.routing)
        sparse = ops.experts(x, routes, self.up, self.down, norm=self.norm, gate=self.gate)
        return ops.blend(sparse, norm=self.after[1], base=ops.blend(dense, norm=self.after[0]))


class _PerLayerInput:
    """A layer's own small embedding of each token, which the residual gates."""

    def __init__(self, s: GemmaSettings, root: Scope, index: int, size: int) -> None:
        hidden, whole, at = s.hidden_size, s.num_hidden_layers * size, root / "model.layers" / index
        own = range(index * size, (index + 1) * size)
        table = root.floats("model.embed_tokens_per_layer", s.vocab_size, whole)
        projection = root.floats("model.per_layer_model_projection", whole, hidden)
        self.table, self.projection = table.with_inputs(own, False), projection.with_outputs([own])
        self.norm = root.norm("model.per_layer_projection_norm", size)
        self.gate = at.matrix(hidden, {"per_layer_input_gate": size})
        self.out = at.matrix(size, {"per_layer_projection": hidden})
        self.activation = activation(s.hidden_activation)
        self.after = at.norm("post_per_layer_input_norm", hidden)

    def __call__(self, ops: Ops, x: Buffer, batch: Batch, embedded: Buffer) -> Buffer:
        projected = ops.linear(embedded, self.projection, scale=self.projection.inputs**-0.5)
        own = ops.embed(batch, self.table, self.table.inputs**0.5)
        own = ops.blend(projected, norm=self.norm, base=own, scale=0.5**0.5)
        own = ops.blend(own, gate=ops.linear(x, self.gate), activation=self.activation)
        return ops.linear(own, self.out)


class _Layer:
    def __init__(self, s: GemmaSettings, root: Scope, index: int, shared: KVCache | None) -> None:
        at, size = root / "model.layers" / index, s.hidden_size_per_layer_input
        hidden, self.rope = s.hidden_size, read_rope(s)
        self.attention = _attention(s, at, index, shared)
        self.after_attention = at.norm("post_attention_layernorm", hidden)
        self.norm = at.norm("pre_feedforward_layernorm", hidden)
        inner = s.intermediate_size * (2 if shared and s.use_double_wide_mlp else 1)
        self.up, self.down = gated_pair(at / "mlp", hidden, inner)
        self.gate = activation(s.hidden_activation)
        self.experts = _Experts(s, at) if s.enable_moe_block else None
        self.after_mlp = at.norm("post_feedforward_layernorm", hidden)
        self.per_layer = _PerLayerInput(s, root, index, size) if size else None
        self.gain = Vector(at.path("layer_scalar"), hidden, whole=1) if s.gemma4 else None

    def finish(self, ops: Ops, mixed: Buffer, x: Buffer, batch: Batch, embedded: Buffer) -> Buffer:
        x = ops.blend(ops.linear(mixed, self.attention.out), norm=self.after_attention, base=x)
        added = ops.linear(ops.linear(x, self.up, norm=self.norm, activation=self.gate), self.down)
        if self.experts:
            added = self.experts(ops, x, added)
        if not self.per_layer:
            return ops.blend(added, norm=self.after_mlp, base=x, gain=self.gain)
        x = ops.blend(added, norm=self.after_mlp, base=x)
        added = self.per_layer(ops, x, batch, embedded)
        return ops.blend(added, norm=self.per_layer.after, base=x, gain=self.gain)


class Gemma(Decoder):
    fields = GemmaSettings
    settings: GemmaSettings

    def build(self, root: Scope) -> int:
        s, self._layers = self.settings, []
        if self.tower and s.hidden_size_per_layer_input and s.pad_token_id:
            raise SetupError("pad_token_id must be 0: layers embed a picture's tokens as that.")
        if self.tower and s.use_bidirectional_attention:
            self.tower.ahead = Buffer(Extent.TOKENS, 1, "int32")
        caches: dict[int | None, KVCache] = {}
        for index in range(s.num_hidden_layers):
            window, shares = s.window(index), index >= s.num_hidden_layers - s.num_kv_shared_layers
            if shares and window not in caches:
                raise SetupError(f"num_kv_shared_layers leaves layer {index} no cache to read.")
            shared = caches[window] if shares else None
            self._layers.append(_Layer(s.of_layer(index), root, index, shared))
            caches[window] = self._layers[-1].attention.cache
        return s.max_position_embeddings  # its RoPE's scaling is already counted in that

    def body(self, ops: Ops, batch: Batch) -> Buffer:
        scale = self.table.inputs**0.5
        x = ops.embed(batch, self.table, scale, batch.media)
        embedded = (
            ops.embed(batch, self.table, scale, batch.media) if self._layers[0].per_layer else x
        )
        ropes = dict.fromkeys(layer.rope for layer in self._layers)
        angles = {rope: rope.angles(ops, batch) for rope in ropes}
        ahead = self.tower.ahead if self.tower and batch.media else None
        for layer in self._layers:
            reach = ahead if layer.attention.cache.window else None
            mixed = layer.attention(ops, x, batch, angles[layer.rope], reach)
            x = layer.finish(ops, mixed, x, batch, embedded)
        return x

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        if not (cap := self.settings.final_logit_softcapping):
            return super().head(ops, hidden, rows)
        logits = ops.linear(
            hidden,
            self.lm_head,
            rows=rows,
            norm=self.norm,
            scale=1 / cap,
            activation="tanh",
            precise=True,
        )
        return ops.blend(logits, scale=cap)


_GEMMA = (
    Family("Gemma3", Gemma)
    .reads(*WINDOWS, "attention_bias", sliding_window=4096)
    .assumes(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    .assumes(max_position_embeddings=131072, tie_word_embeddings=True, rope_theta=1e6)
    .always(qk_norm=True)
)
_QUARTER = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
GEMMA4 = (
    _GEMMA.called("Gemma4").assumes(vocab_size=262144, rope_parameters=_QUARTER).always(gemma4=True)
)

FAMILIES = {  # Gemma 4's are with their towers, in gemma_vision.py. Gemma 3's tower is left unread
    "gemma3": _GEMMA.sees(lambda *_: None).assumes(vocab_size=262208).always(gain_offset=1.0)
}
