"""How matrices are packed for the CPU's integer dot-product instructions.

A matrix is cut into strips of 16 output columns. A strip is a stream of 64-byte lines, each with
one 32-bit cell for each column, read front to back once a step. Every format but `w8` decodes
to 16-bit integers, so one kernel multiplies them all.

Each row of either operand has one scale, chosen so that its Euclidean norm stays under a bound.
By Cauchy-Schwarz no int32 sum can then overflow, and integer sums are the same in any order.

Being exact also allows Winograd's identity, ax + by = (x + b)(y + a) - xy - ab, which trades one
multiply for two additions. The sums of xy for a row and of ab for a column are their "crosses".
"""

from dataclasses import dataclass

from brim.ops.buffers import ceil_div, round_up
from brim.ops.parameters import Form, Matrix

LANES = 16  # cells in a line, columns in a strip, floats in a vector
LINE_BYTES = 4 * LANES
PANEL = 2 * LANES  # the columns of two strips, which are multiplied together
STEPS = 8  # cells of an input row in one chunk, the unit of decoding
DEPTH_UNIT = 64  # inputs are padded to a multiple of this, the size of a rotation
UNBOUNDED = 1 << 40
E2M1_LEVELS = (0, 8, 16, 24, 32, 48, 64, 96)  # sixteenths; a fourth bit negates them


@dataclass(frozen=True)
class Bounds:
    """The largest element and the largest Euclidean norm of a rounded row."""

    peak: int
    norm: int = UNBOUNDED


# Two such elements add up within 16 bits, and 46000 ** 2 leaves room under 2 ** 31 for rounding.
WIDE = Bounds(16383, 46000)


@dataclass(frozen=True)
class Format:
    name: str
    chunk_lines: int
    header_lines: int = 0  # before each group
    weights: Bounds = WIDE
    inputs: Bounds = WIDE
    input_dtype: str = "int16"
    rotated: bool = False  # by Hadamard blocks on both sides, which spreads outliers

    @property
    def coded(self) -> bool:
        """Whether it has to be decoded."""
        return self.chunk_lines < STEPS

    @property
    def chunk_inputs(self) -> int:
        return STEPS * (4 if self.input_dtype == "int8" else 2)


FORMATS = {
    format.name: format
    for format in (
        Format("w16", 8),
        Format("w10", 5, 0, Bounds(511, 16000), Bounds(32256, 130000), rotated=True),
        Format("w8", 8, 1, Bounds(127), Bounds(127), "int8", rotated=True),
        # A checkpoint's own codes. Their header holds each column's scale and zero point.
        Format("q4", 2, 1),
        Format("e2m1", 2, 1),
        Format("q8", 4, 1),
        Format("f8", 4, 1),
        Format("kv8", 4),
        Format("kv16", 8),
        Format("latent", 8),  # kv16 by another name, for which attention is compiled apart
    )
}


def format_of(form: Form) -> Format:
    if form.on_load and form.code == "int8":
        return FORMATS["w8"]
    names = {"float": "w16", "int10": "w10", "int4": "q4", "int8": "q8", "fp4": "e2m1", "fp8": "f8"}
    return FORMATS[names[form.code]]


@dataclass(frozen=True)
class Packing:
    """The shape of one packed matrix. A gated one alternates the strips of its two parts."""

    format: Format
    columns: int
    depth: int
    group_chunks: int
    padded: bool  # whether each group is, to fill whole chunks

    @property
    def chunks(self) -> int:
        return self.depth // self.format.chunk_inputs

    @property
    def strip_lines(self) -> int:
        groups = ceil_div(self.chunks, self.group_chunks)
        return groups * self.format.header_lines + self.chunks * self.format.chunk_lines


def packing_of(matrix: Matrix) -> Packing:
    format, form, width = format_of(matrix.form), matrix.form, matrix.inputs
    group = round_up(form.group, format.chunk_inputs) if 0 < form.group < width else 0
    padded = group not in (0, form.group)
    depth = round_up(ceil_div(width, form.group) * group if padded else width, DEPTH_UNIT)
    columns = round_up(matrix.outputs, PANEL)
    return Packing(format, columns, depth, (group or depth) // format.chunk_inputs, padded)
