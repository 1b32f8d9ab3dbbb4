"""The shape of everything that the CPU back end keeps in the arena."""

from dataclasses import dataclass

from brim.ops.arena import Tensor
from brim.ops.buffers import Buffer, KVCache, Limits, TokenCache, ceil_div, round_up
from brim.ops.cpu.formats import DEPTH_UNIT, FORMATS, LANES, PANEL, Format, packing_of
from brim.ops.opset import Attention, Linear, Op, Sample
from brim.ops.parameters import Matrix, Parameter, Vector

BLOCK_UNIT = PANEL  # tokens in a page of the cache; a block is one or more pages
TILE_ROWS = 64  # from here on the output head is bound by multiplies, not by reading its weights
DEFAULT_BATCHED_TOKENS = 512
TALLEST = 12  # rows in a register tile. A tile may read that far past the last row
RUN_ROWS = 4 * TALLEST  # query rows that share one pass over the cache
PAGE_SCALES = 2 * BLOCK_UNIT  # a page starts with a scale for each key, then for each value


def head_width(dim: int) -> int:
    return round_up(dim, PANEL)


@dataclass(frozen=True)
class CpuLayout:
    threads: int
    kv_cache_dtype: str = "auto"
    alignment_bytes: int = 64

    @property
    def cache_format(self) -> Format:
        """Both 8-bit types are held as integers: with a scale a head, those are more precise."""
        return FORMATS["w16" if self.kv_cache_dtype == "auto" else "kv8"]

    def parameter(self, parameter: Parameter) -> dict[str, Tensor]:
        if not isinstance(parameter, Matrix):
            size = parameter.size if isinstance(parameter, Vector) else len(parameter.values)
            return {"values": Tensor((round_up(size, DEPTH_UNIT),), "float32")}
        packing = packing_of(parameter)
        tensors = {
            "strips": Tensor((packing.columns // LANES, packing.strip_lines, LANES), "int32"),
            "scales": Tensor((packing.columns,), "float32"),
        }
        if parameter.bias:
            tensors["bias"] = Tensor((packing.columns,), "float32")
        if parameter.form.shuffled:
            tensors["order"] = Tensor((parameter.inputs,), "int32")
        return tensors

    def buffer(self, buffer: Buffer, limits: Limits) -> Tensor:
        rows, width = limits.rows(buffer.rows), buffer.width
        if buffer.kind in ("int32", "int64"):
            return Tensor((rows, width), buffer.kind)
        # Kernels work in whole vectors. The extra one keeps rows out of each other's cache sets.
        return Tensor((rows, round_up(width, DEPTH_UNIT) + LANES if width > 1 else 1), "float32")

    def scratch(self, op: Op, limits: Limits) -> dict[str, Tensor]:
        match op:
            case Linear():
                packing = packing_of(op.weight)
                rows = (limits.rows(op.out.rows) + TALLEST) | 1  # odd, for the cache sets again
                return {
                    "staged": Tensor((packing.chunks // 2, rows, LANES), "int32"),
                    "scales": Tensor((rows,), "float32"),
                    "room": Tensor((self.threads, 2 * packing.depth), "float32"),
                }
            case Attention():
                keys, values = head_width(op.cache.key_dim), head_width(op.cache.value_dim)
                queries = limits.max_num_batched_tokens * op.heads // op.cache.heads
                runs = ceil_div(queries, RUN_ROWS) + limits.rows(op.batch.spans.rows)
                return {
                    "head": Tensor((self.threads, 2 * (max(keys, values) + LANES)), "float32"),
                    "queries": Tensor((self.threads, keys // PANEL, RUN_ROWS, LANES), "int32"),
                    "results": Tensor((self.threads, RUN_ROWS, values), "float32"),
                    "runs": Tensor((self.threads, round_up(2 * runs, LANES)), "int32"),
                }
            case Sample():
                width = self.buffer(op.logits, limits).shape[1]
                return {"room": Tensor((self.threads, 2, width), "float32")}
        return {}

    def block(self, cache: KVCache | TokenCache, limits: Limits) -> dict[str, Tensor]:
        if isinstance(cache, TokenCache):
            return {"tokens": Tensor((limits.block_size,), "int32")}
        dims = head_width(cache.key_dim) + head_width(cache.value_dim)
        cells = PAGE_SCALES + dims * self.cache_format.chunk_lines * 2
        return {"pages": Tensor((cache.heads, limits.block_size // BLOCK_UNIT, cells), "int32")}
