"""The second half of a decoder's layer, which adds to the residual in place."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from brim.errors import SetupError
from brim.models.scope import Scope
from brim.models.settings import Settings
from brim.ops.buffers import Buffer
from brim.ops.opset import Routing
from brim.ops.parameters import Made, Matrix, Stack, Vector
from brim.ops.program import Ops

# How many of a group's best experts make its score. Zero is for no groups.
_GROUP_TOPS = {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}


def gated_pair(
    at: Scope, hidden: int, inner: int, *, bias: bool = False, unit: int = 1
) -> tuple[Matrix, Matrix]:
    up = at.matrix(hidden, {"gate_proj": inner, "up_proj": inner}, bias=bias, unit=unit)
    return replace(up, gated=True), at.matrix(inner, {"down_proj": hidden}, bias=bias)


class Dense:
    def __init__(self, s: Settings, layer: Scope) -> None:
        self.norm = layer.norm("post_attention_layernorm", s.hidden_size)
        self.scale, sizes = s.residual_multiplier, (s.hidden_size, s.intermediate_size)
        self.up, self.down = gated_pair(layer / "mlp", *sizes, bias=s.mlp_bias)

    def __call__(self, ops: Ops, x: Buffer) -> Buffer:
        inner = ops.linear(x, self.up, norm=self.norm)
        return ops.linear(inner, self.down, scale=self.scale, residual=x)


class Mixture:
    """Routed experts and, in DeepSeek, shared ones that every token takes."""

    def __init__(self, s: Settings, layer: Scope) -> None:
        at, hidden = layer / "mlp", s.hidden_size
        inner = s.moe_intermediate_size or s.intermediate_size
        self.norm = layer.norm("post_attention_layernorm", hidden)
        self.router = at.floats("gate", s.experts, hidden)
        self.routing = read_routing(s, at / "gate")
        self.up, self.down = stacks(at / "experts", s.experts, hidden, inner)
        self.shared = None
        if s.n_shared_experts:
            inner *= s.n_shared_experts
            self.shared = gated_pair(at / "shared_experts", hidden, inner, bias=s.mlp_bias)

    def __call__(self, ops: Ops, x: Buffer) -> Buffer:
        routes = ops.route(ops.linear(x, self.router, norm=self.norm, precise=True), self.routing)
        if not self.shared:
            return ops.experts(x, routes, self.up, self.down, norm=self.norm, residual=x)
        inner = ops.linear(x, self.shared[0], norm=self.norm)
        x = ops.experts(x, routes, self.up, self.down, norm=self.norm, residual=x)
        return ops.linear(inner, self.shared[1], residual=x)


def _like(first: Matrix, at: Scope, number: int) -> Matrix:
    """The same matrix of another expert."""
    if not number:
        return first
    names = (at.path(f"{number}.{part.name.rpartition('.')[2]}") for part in first.parts)
    parts = tuple(replace(part, name=name) for part, name in zip(first.parts, names, strict=True))
    if at.stored.matrix(parts, first.inputs).form != first.form:
        raise SetupError(
            f"The checkpoint's quantization_config does not quantize {parts[0].name} like "
            "the layer's other experts, which is not supported."
        )
    return replace(first, parts=parts)


def stacks(at: Scope, experts: int, hidden: int, inner: int, bias: bool = False) -> Iterator[Stack]:
    """The experts' first matrices, then their second."""
    for first in gated_pair(at / 0, hidden, inner, bias=bias):
        yield Stack(Made(range(experts), partial(_like, first, at)))


def read_routing(s: Settings, gate: Scope) -> Routing:
    chosen, top = s.num_experts_per_tok, _GROUP_TOPS[s.topk_method]
    groups, open_groups = (s.n_group or 1, s.topk_group or 1) if top else (1, 1)
    size, rest = divmod(s.experts, groups)
    if rest or open_groups > groups or size < top or chosen > open_groups * size:
        raise SetupError(
            f"Cannot choose {chosen} of {s.experts} experts (num_experts_per_tok) from "
            f"{open_groups} of {groups} equal groups (topk_group, n_group)."
        )
    corrected = s.topk_method == "noaux_tc"
    return Routing(
        chosen,
        s.scoring_func,
        Vector(gate.path("e_score_correction_bias"), s.experts) if corrected else None,
        groups,
        open_groups,
        top or 1,
        normalise=bool(s.norm_topk_prob),
        scale=s.routed_scaling_factor * s.residual_multiplier,
    )
