"""The shape of everything that the CPU back end keeps in the arena."""

from dataclasses import dataclass

from brim.errors import SetupError
from brim.ops.arena import Tensor
from brim.ops.buffers import Buffer, Extent, KVCache, Limits, TokenCache, ceil_div, round_up
from brim.ops.cpu.formats import DEPTH_UNIT, FORMATS, LANES, PANEL, STEPS, Format, packing_of
from brim.ops.opset import (
    Attention,
    Blend,
    Convolve,
    Delta,
    Experts,
    Linear,
    Op,
    PerHead,
    Route,
    Sample,
)
from brim.ops.parameters import Constant, Matrix, Parameter, Stack, Vector

BLOCK_UNIT = PANEL  # tokens in a page of the cache; a block is one or more pages
TILE_ROWS = 64  # from here on the output head is bound by multiplies, not by reading its weights
DEFAULT_BATCHED_TOKENS = 512
TALLEST = 12  # rows in a register tile. A tile may read that far past the last row
BLOCK_ROWS = 22 * TALLEST  # rows that stay near the core while the panels stream past
SLAB_CELLS = 1 << 14  # of a strip: a panel's worth, the next and their rows fit the second cache
SLAB_PANELS = 4  # that take a slab of many rows in turn
UNFINISHED = (1 + BLOCK_ROWS) * PANEL  # a panel's crosses, then its sums so far
RUN_ROWS = 4 * TALLEST  # query rows that share one pass over the cache
RUN_FIELDS = 6
SPLIT_FIELDS = 3
STRETCH = 256  # keys whose softmax is taken together
PAGE_SCALES = 2 * BLOCK_UNIT  # a page starts with a scale for each key, then for each value


def head_width(dim: int) -> int:
    return round_up(dim, PANEL)


def _floats(rows: int, width: int) -> Tensor:
    """Kernels work in whole vectors. The extra one keeps rows out of each other's cache sets."""
    return Tensor((rows, round_up(width, DEPTH_UNIT) + LANES), "float32")


@dataclass(frozen=True)
class CpuLayout:
    threads: int
    kv_cache_dtype: str = "auto"
    alignment_bytes: int = 64
    block_unit: int = BLOCK_UNIT

    def cache_format(self, cache: KVCache) -> Format:
        """Both 8-bit types are held as integers: with a scale a head, those are more precise."""
        if self.kv_cache_dtype == "auto" or cache.transient:
            return FORMATS["latent" if cache.latent else "kv16"]
        if cache.latent:
            raise SetupError("On a CPU, this model's latent cache needs --kv-cache-dtype auto.")
        return FORMATS["kv8"]

    def parameter(self, parameter: Parameter) -> dict[str, Tensor]:
        if isinstance(parameter, Vector | Constant):
            size = parameter.size if isinstance(parameter, Vector) else len(parameter.values)
            return {"values": Tensor((round_up(size, DEPTH_UNIT),), "float32")}
        matrix, count = parameter.matrices[0], len(parameter.matrices)
        packing = packing_of(matrix)
        strips = count, packing.columns // LANES, packing.strip_lines, LANES
        tensors = {
            "strips": Tensor(strips, "int32"),
            "scales": Tensor((count, packing.columns), "float32"),
            "crosses": Tensor((count, packing.columns), "int32"),
        }
        if matrix.bias:
            tensors["bias"] = Tensor((count, packing.columns), "float32")
        if matrix.form.shuffled or packing.padded:
            tensors["order"] = Tensor((count, packing.depth), "int32")
        return tensors

    def buffer(self, buffer: Buffer, limits: Limits) -> Tensor:
        rows = limits.rows(buffer.rows)
        if buffer.kind in ("int32", "int64") or buffer.rows is Extent.EDITS:
            return Tensor((rows, buffer.width), buffer.kind)
        return _floats(rows, buffer.width)

    def _staging(self, rows: int, *matrices: Matrix) -> dict[str, Tensor]:
        packings = list(map(packing_of, matrices))
        rows = (rows + TALLEST) | 1  # odd, for the cache sets again
        swept = max(p.chunks for p in packings) * STEPS * LANES
        decoded = 2 * min(swept, SLAB_CELLS) * any(p.format.coded for p in packings)
        return {
            "decoded": Tensor((self.threads, decoded), "int32"),
            "sums": Tensor(
                (self.threads, SLAB_PANELS * UNFINISHED * (swept > SLAB_CELLS)), "int32"
            ),
            "staged": Tensor((max(p.chunks for p in packings) // 2, rows, LANES), "int32"),
            "scales": Tensor((rows,), "float32"),
            "crosses": Tensor((rows,), "int32"),
            "room": Tensor((self.threads, 2 * max(p.depth for p in packings)), "float32"),
        }

    def _sorting(self, rows: int, *stacks: Stack) -> dict[str, Tensor]:
        return self._staging(rows, *(stack.matrices[0] for stack in stacks)) | {
            "count": Tensor((1,), "int64"),
            "sources": Tensor((rows,), "int32"),
            "starts": Tensor((len(stacks[0].matrices) + 2,), "int32"),
            "results": _floats(rows, max(stack.matrices[0].width for stack in stacks)),
        }

    def scratch(self, op: Op, limits: Limits) -> dict[str, Tensor]:
        match op:
            case Linear():
                return self._staging(limits.rows(op.out.rows), op.weight)
            case PerHead():
                return self._sorting(limits.rows(op.x.rows) * len(op.weights.matrices), op.weights)
            case Experts():
                rows = limits.rows(op.x.rows) * op.routes.experts.width
                indices = dict.fromkeys(("places", "owners"), Tensor((rows,), "int32"))
                return self._sorting(rows, op.up, op.down) | indices
            case Blend():
                return {"room": _floats(self.threads, op.out.width)}
            case Convolve():
                taps = op.kernel.size // op.x.width
                return {"room": Tensor((self.threads, 2 * taps, LANES), "float32")}
            case Delta():
                return {"room": Tensor((self.threads, op.key_dim + 1, PANEL), "float32")}
            case Route():
                return {"room": _floats(3 * self.threads, op.logits.width)}
            case Attention():
                keys, values = head_width(op.cache.key_dim), head_width(op.cache.value_dim)
                queries = limits.max_num_batched_tokens * op.heads // op.cache.heads
                spans = limits.rows(op.batch.spans.rows)
                lists = SPLIT_FIELDS + spans + RUN_FIELDS * (ceil_div(queries, RUN_ROWS) + spans)
                # One token at the longest context, or several at a shorter one.
                kept = op.heads * max(ceil_div(limits.max_model_len, STRETCH), 64)
                return {
                    "head": Tensor((self.threads, 2 * (max(keys, values) + LANES)), "float32"),
                    "queries": Tensor((self.threads, keys // PANEL, RUN_ROWS, LANES), "int32"),
                    "results": Tensor((self.threads, RUN_ROWS, values + PANEL), "float32"),
                    "kept": Tensor((kept * (self.threads > 1), values + PANEL), "float32"),
                    "values": Tensor((self.threads, STRETCH * op.cache.latent, values), "int16"),
                    "lists": Tensor((self.threads, round_up(lists, LANES)), "int32"),
                }
            case Sample():
                return {"room": _floats(2 * self.threads, op.logits.width)}
        return {}

    def block(self, cache: KVCache | TokenCache, limits: Limits) -> dict[str, Tensor]:
        if isinstance(cache, TokenCache):
            return {"tokens": Tensor((limits.block_size,), "int32")}
        dims = head_width(cache.key_dim) + (0 if cache.latent else head_width(cache.value_dim))
        cells = PAGE_SCALES + dims * self.cache_format(cache).chunk_lines * 2
        return {"pages": Tensor((cache.heads, limits.block_size // BLOCK_UNIT, cells), "int32")}
