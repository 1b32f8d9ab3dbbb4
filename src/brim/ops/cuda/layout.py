"""How tensors are stored on a GPU, and what scratch each op needs there."""

from collections.abc import Mapping
from dataclasses import dataclass

from brim.errors import SetupError
from brim.ops.arena import Tensor
from brim.ops.buffers import Buffer, KVCache, Limits, TokenCache, ceil_div, round_up
from brim.ops.opset import Attention, Experts, Linear, Op, Sample, Score
from brim.ops.parameters import Constant, Matrix, Parameter, Stack, Vector

BLOCK_UNIT = 16
TILE_ROWS = 128  # sampling holds three [TILE_ROWS, vocabulary] arrays of four bytes an entry
DEFAULT_BATCHED_TOKENS = 2048
RUNTIME_BYTES = 896 << 20  # the context, kernels, cuBLAS and graphs: an estimate, not a measurement
NCCL_BYTES = 512 << 20  # what a rank's communicators add to that: an estimate too

PIECE = 64  # inputs decoded at once. A byte of nibbles holds input i of one piece and of the next
NIBBLES = "int4", "fp4"
FEW_ROWS = 256  # up to here a product is too small to fill a card, and is split along its inputs
MAX_PRODUCT_SPLITS = 8
MAX_ATTENTION_SPLITS = 64
NARROW_QUERIES = 16  # a tile of attention for one token
PROGRAMS = 1024  # enough to keep the memory of the largest card busy
CHUNK = 4096  # logits that one program handles
RADIX_BITS = 4  # of a cut-off, found in each pass over the logits
DIGITS = 32 // RADIX_BITS


def uses_cublas(op: Linear) -> bool:
    return op.weight.form.code == "float" and op.out.kind == "activation"


def may_round_inputs(weight: Matrix | Stack) -> bool:
    """Whether FP8 tensor cores can do the product, on a card that has them."""
    form = weight.matrices[0].form
    return form.code == "fp8" and form.coarse_inputs and form.group % (2 * PIECE) == 0


def _partials(rows: int, matrix: Matrix) -> Tensor:
    return Tensor((min(rows * MAX_PRODUCT_SPLITS, 2 * FEW_ROWS), matrix.outputs), "float32")


@dataclass(frozen=True)
class CudaLayout:
    dtype: str
    kv_cache_dtype: str = "auto"
    alignment_bytes: int = 256  # what cuBLAS wants for its fastest kernels
    block_unit: int = BLOCK_UNIT

    def parameter(self, parameter: Parameter) -> Mapping[str, Tensor]:
        match parameter:
            case Vector():
                return {"values": Tensor((parameter.size,), "float32")}
            case Constant():
                return {"values": Tensor((len(parameter.values),), "float32")}
            case Matrix() | Stack():
                return self._weights(parameter.matrices[0], len(parameter.matrices))

    def _weights(self, matrix: Matrix, count: int) -> dict[str, Tensor]:
        """A stack is stored as one matrix, with the rows of each of them in turn."""
        form, outputs, inputs = matrix.form, count * matrix.outputs, matrix.inputs
        bias = {"bias": Tensor((outputs,), self.dtype)} if matrix.bias else {}
        if form.code == "float":
            return {"codes": Tensor((outputs, inputs), self.dtype)} | bias
        if form.code == "int10":
            raise SetupError(
                "--quantization int10 is for CPUs. On a GPU use int8 or fp8, or pass --device cpu."
            )
        row_bytes = round_up(inputs, 2 * PIECE) // 2 if form.code in NIBBLES else inputs
        groups = outputs, ceil_div(inputs, form.group or inputs)
        # With groups, checkpoints have 16-bit scales for integers, and exponents for fp4.
        compact = {"fp8": "float32", "fp4": "uint8"}.get(form.code, "float16")
        tensors = {
            "codes": Tensor((outputs, row_bytes), "uint8"),
            "scales": Tensor(groups, compact if form.group else "float32"),
        }
        if form.offsets:
            tensors["zeros"] = Tensor(groups, "int16")
        if form.shuffled:
            tensors["order"] = Tensor((count, inputs), "int32")
        return tensors | bias

    def buffer(self, buffer: Buffer, limits: Limits) -> Tensor:
        dtype = self.dtype if buffer.kind == "activation" else buffer.kind
        return Tensor((limits.rows(buffer.rows), buffer.width), dtype)

    def block(self, cache: KVCache | TokenCache, limits: Limits) -> Mapping[str, Tensor]:
        if isinstance(cache, TokenCache):
            return {"tokens": Tensor((limits.block_size,), "int32")}
        slots = cache.heads, limits.block_size
        held_as = "auto" if cache.transient else self.kv_cache_dtype
        dtype = {"auto": self.dtype, "int8": "int8", "fp8": "uint8"}[held_as]
        key_dim = cache.key_dim - cache.value_dim if cache.latent else cache.key_dim
        tensors = {
            "keys": Tensor((*slots, key_dim), dtype),
            "values": Tensor((*slots, cache.value_dim), dtype),
        }
        if held_as != "auto":
            tensors["scales"] = Tensor((*slots, 2), "float32")  # a key's, then its value's
        return tensors

    def scratch(self, op: Op, limits: Limits) -> Mapping[str, Tensor]:
        match op:
            case Linear():
                return self._linear_scratch(op, limits.rows(op.out.rows))
            case Experts():
                return self._experts_scratch(op, limits.rows(op.out.rows))
            case Attention():
                most = limits.rows(op.out.rows) * MAX_ATTENTION_SPLITS
                tiles = op.cache.heads * ceil_div(op.heads // op.cache.heads, NARROW_QUERIES)
                rows = min(ceil_div(PROGRAMS, tiles), most)  # tokens times splits
                return {
                    "partials": Tensor((rows, op.heads, op.cache.value_dim), "float32"),
                    "masses": Tensor((rows, op.heads), "float32"),
                }
            case Sample() | Score():
                return self._choosing_scratch(op, limits.rows(op.logits.rows))
        return {}

    def _linear_scratch(self, op: Linear, rows: int) -> dict[str, Tensor]:
        weight, tensors = op.weight, {}
        if may_round_inputs(weight):
            tensors["input_scales"] = Tensor((rows,), "float32")
        changed = op.rows or op.norm or weight.form.shuffled or op.x.kind != "activation"
        if may_round_inputs(weight) or changed:
            tensors["inputs"] = Tensor((rows * weight.inputs,), self.dtype)
        if weight.gated or op.activation or op.addend:
            dtype = self.dtype if op.out.kind == "activation" else "float32"
            tensors["products"] = Tensor((rows, weight.outputs), dtype)
        if not uses_cublas(op) and op.rows is None:  # logits are wide enough to fill a card
            tensors["partials"] = _partials(rows, weight)
        return tensors

    def _experts_scratch(self, op: Experts, rows: int) -> dict[str, Tensor]:
        """A row for each route, wherever it goes. The two products use the same room in turn."""
        up, routes = op.up.matrices[0], rows * op.routes.experts.width
        inputs = max(rows * up.inputs, routes * up.width if may_round_inputs(op.down) else 0)
        return {
            "counts": Tensor((len(op.up.matrices),), "int32"),
            "routes": Tensor((routes,), "int32"),
            "inputs": Tensor((inputs,), self.dtype),
            "input_scales": Tensor((routes,), "float32"),
            "partials": _partials(routes, up),
            "hidden": Tensor((routes, up.width), self.dtype),
            "products": Tensor((routes * max(up.outputs, op.out.width),), self.dtype),
        }

    def _choosing_scratch(self, op: Sample | Score, rows: int) -> dict[str, Tensor]:
        chunks = ceil_div(op.logits.width, CHUNK)
        tensors = {
            "tallies": Tensor((rows, DIGITS, chunks, 1 << RADIX_BITS), "float32"),
            "prefixes": Tensor((rows, DIGITS), "int64"),
            "floors": Tensor((rows,), "int32"),
            "peaks": Tensor((rows, chunks), "float32"),
            "masses": Tensor((rows, chunks), "float32"),
        }
        if isinstance(op, Score):
            return tensors | {"counts": Tensor((rows, 3, chunks), "int32")}
        return tensors | {
            "adjusted": Tensor((rows, op.logits.width), "float32"),
            "seen": Tensor((rows, op.logits.width), "int32"),
        }
