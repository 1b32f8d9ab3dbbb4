"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from brim.errors import SetupError
from brim.models.attention import GroupedAttention
from brim.models.decoder import Decoder, Layer
from brim.models.family import WINDOWS, Family
from brim.models.feedforward import read_routing, stacks
from brim.models.scope import Scope
from brim.models.settings import Settings
from brim.ops.buffers import Buffer
from brim.ops.parameters import Vector
from brim.ops.program import Ops


class GptOssSettings(Settings, frozen=True):
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.layer_types or layer % 2 == 0 else None


class _Experts:
    def __init__(self, s: Settings, layer: Scope) -> None:
        at, hidden, inner = layer / "mlp", s.hidden_size, s.intermediate_size
        self.norm = layer.norm("post_attention_layernorm", hidden)
        self.router = at.floats("router", s.experts, hidden, bias=True)
        self.routing = read_routing(s, at)
        self.up, self.down = stacks(at / "experts", s.experts, hidden, inner, bias=True)

    def __call__(self, ops: Ops, x: Buffer) -> Buffer:
        routes = ops.route(ops.linear(x, self.router, norm=self.norm, precise=True), self.routing)
        return ops.experts(
            x, routes, self.up, self.down, norm=self.norm, residual=x, gate="clamped"
        )


class GptOss(Decoder):
    fields = GptOssSettings
    settings: GptOssSettings

    def layer(self, at: Scope, index: int) -> Layer:
        s = self.settings
        if (s.swiglu_limit, s.swiglu_alpha) != (7, 1.702):
            raise SetupError("Only a swiglu_limit of 7 and a swiglu_alpha of 1.702 are supported.")
        attention = GroupedAttention(s, at, index)
        attention.sinks = Vector(at.path("self_attn.sinks"), s.num_attention_heads)
        return Layer(attention, _Experts(s, at))


_YARN = {"type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}

FAMILIES = {
    "gpt_oss": (
        Family("GptOss", GptOss)
        .reads(*WINDOWS, attention_bias=True, num_local_experts=128, sliding_window=128)
        .assumes(num_key_value_heads=8, head_dim=64, num_experts_per_tok=4, rms_norm_eps=1e-5)
        .assumes(max_position_embeddings=131072, rope_theta=150e3, rope_parameters=_YARN)
        .always(norm_topk_prob=True)
    )
}
