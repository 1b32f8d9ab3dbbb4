"""The decoders of the five target deployments, as shapes alone, and the kernels that they need."""

from dataclasses import dataclass, field

import torch

from brim.ops.arena import place
from brim.ops.buffers import KVCache, Limits
from brim.ops.cuda import layout
from brim.ops.cuda.backend import BINDERS
from brim.ops.cuda.binding import Binder
from brim.ops.parameters import Constant, Form, Matrix, Norm, Part, Vector
from brim.ops.recorder import record


@dataclass(frozen=True)
class Decoder:
    """One layer is enough: the others use the same kernels."""

    hidden: int
    intermediate: int
    heads: int
    cache: KVCache
    vocab_size: int
    dtype: str = "bfloat16"
    form: Form = field(default_factory=Form)
    rotary: int = 128
    kv_cache_dtype: str = "auto"
    extras: bool = False  # per-head norms and a soft cap

    def _matrix(self, inputs, outputs, **options):
        return Matrix((Part(f"{inputs}x{outputs}", outputs),), inputs, **options)

    def _norm(self, size):
        return Norm(Vector(f"norm{size}", size), 1e-6)

    def body(self, ops, batch):
        hidden, cache, form, norm = self.hidden, self.cache, self.form, self._norm(self.hidden)
        width = (self.heads + cache.heads) * cache.key_dim + cache.heads * cache.value_dim
        head_norm = self._norm(cache.key_dim) if self.extras else None
        x = ops.embed(batch, self._matrix(hidden, self.vocab_size))
        mixed = ops.attention(
            ops.linear(x, self._matrix(hidden, width, bias=True, form=form), norm=norm),
            batch,
            cache,
            heads=self.heads,
            scale=0.1,
            angles=ops.angles(batch.positions, Constant((1.0,) * (self.rotary // 2))),
            query_norm=head_norm,
            key_norm=head_norm,
            soft_cap=50.0 if self.extras else None,
        )
        ops.linear(mixed, self._matrix(mixed.width, hidden, form=form), residual=x)
        gate_up = self._matrix(hidden, 2 * self.intermediate, gated=True, form=form)
        down = self._matrix(self.intermediate, hidden, form=form)
        return ops.linear(ops.linear(x, gate_up, norm=norm), down, residual=x)

    def head(self, ops, hidden, rows):
        table = self._matrix(self.hidden, self.vocab_size)
        return ops.linear(hidden, table, rows=rows, norm=self._norm(self.hidden), precise=True)

    def kernels(self, capability):
        limits = Limits(2048, 256, 32768, 20, layout.BLOCK_UNIT, layout.TILE_ROWS, self.vocab_size)
        recording = record(self, limits)
        arena = place(recording, layout.CudaLayout(self.dtype, self.kv_cache_dtype))
        memory = torch.empty(arena.size_bytes(1), dtype=torch.uint8, device="meta")
        binder = Binder(memory, arena, limits, capability)
        for op in (*recording.body.ops, *recording.head.ops):
            BINDERS[type(op)](op, binder)
        return binder.kernels


_AWQ, _GPTQ, _FP8 = Form("int4", 128, True), Form("int8", 128), Form("fp8", coarse_inputs=True)
DEPLOYMENTS = {
    "qwen2.5-0.5b-awq": Decoder(896, 4864, 14, KVCache(2, 64, 64), 151936, "float16", _AWQ, 64),
    "qwen2-vl-7b-gptq-int8": Decoder(
        3584, 18944, 28, KVCache(4, 128, 128), 152064, "float16", _GPTQ
    ),
    "deepseek-v2-lite": Decoder(2048, 10944, 16, KVCache(16, 192, 128), 102400, rotary=64),
    "qwen2.5-vl-3b": Decoder(2048, 11008, 16, KVCache(2, 128, 128), 151936),
    "qwen2.5-vl-7b-fp8-dynamic": Decoder(3584, 18944, 28, KVCache(4, 128, 128), 152064, form=_FP8),
}
# Between them, these take the branches of the kernels that the deployments do not.
VARIANTS = {
    "act-order-int8-cache": Decoder(
        1176, 3420, 8, KVCache(2, 80, 80, 100), 32001, "bfloat16", Form("int4", 32, True, True),
        40, "int8", True,
    ),
    "block-fp8-fp8-cache": Decoder(
        2048, 4096, 32, KVCache(8, 128, 128), 151936, form=Form("fp8", 128, coarse_inputs=True),
        kv_cache_dtype="fp8",
    ),
    "float32": Decoder(2048, 4096, 16, KVCache(2, 128, 128), 151936, "float32", Form("int8")),
}  # fmt: skip
