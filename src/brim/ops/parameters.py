"""A model's weights as names and shapes, and the forms in which a back end receives them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"  # NumPy has no bfloat16, so uint16 stands for it


@dataclass(frozen=True)
class Form:
    """How a matrix is held. Every checkpoint format comes down to one of these."""

    code: Literal["float", "int4", "int8", "int10", "fp8"] = "float"
    group: int = 0  # inputs that share a scale; zero for a whole row. The last may be short
    offsets: bool = False  # whether zero points vary; if not, they are half of the codes' range
    shuffled: bool = False  # whether groups are scattered over the inputs: see `Source.order`
    on_load: bool = False  # the checkpoint holds floats, which the back end rounds to `code`
    coarse_inputs: bool = False  # the format lets inputs be rounded to `code` too


@dataclass(frozen=True)
class Part:
    """One of a checkpoint's linear layers, named without `.weight`."""

    name: str
    outputs: int


@dataclass(frozen=True)
class Matrix:
    """Layers that read the same inputs, stacked into one [outputs, inputs] product."""

    parts: tuple[Part, ...]
    inputs: int
    bias: bool = False
    gated: bool = False  # the parts are a gate and what it gates: the result is silu(a) * b
    form: Form = Form()

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def width(self) -> int:
        """Of its result."""
        return self.outputs // 2 if self.gated else self.outputs


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape and form, and no bias: a layer's experts, or one for each head."""

    matrices: tuple[Matrix, ...]


@dataclass(frozen=True)
class Vector:
    """A one-dimensional tensor of the checkpoint, by its full name."""

    name: str
    size: int


@dataclass(frozen=True)
class Constant:
    """float32 values that follow from the configuration."""

    values: tuple[float, ...]


@dataclass(frozen=True)
class Norm:
    """RMSNorm or, with a bias, LayerNorm, which also subtracts the mean."""

    gain: Vector
    epsilon: float
    bias: Vector | None = None


Parameter: TypeAlias = Matrix | Stack | Vector | Constant


@dataclass(frozen=True)
class Codes:
    """Quantized rows: weight = (code - zero) * scale, or code * scale for fp8."""

    codes: Array  # [rows, inputs] uint8, one for each weight: unsigned integers, or e4m3fn bits
    scales: Array  # [rows, groups] float32
    zeros: Array  # [rows, groups] int16; all zero for fp8


class Source(Protocol):
    """Where weights come from. What it returns may be mapped from a file: drop it soon."""

    def vector(self, vector: Vector) -> Array:
        """As float32. A part's bias is the vector `{part.name}.bias`."""

    def floats(self, matrix: Matrix, part: Part, start: int, stop: int) -> Array:
        """Contiguous rows of a part that the checkpoint has as bfloat16, float16 or float32."""

    def codes(self, matrix: Matrix, part: Part, start: int, stop: int) -> Codes:
        """Rows of a part in the matrix's form, rounded from floats if that is `on_load`."""

    def order(self, matrix: Matrix) -> Array:
        """For a shuffled form, int32 [inputs]: column i of the codes multiplies input order[i]."""
