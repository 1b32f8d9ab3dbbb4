"""A model's weights as names and shapes, and the forms in which a back end receives them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"  # NumPy has no bfloat16, so uint16 stands for it


@dataclass(frozen=True)
class Form:
    """How a matrix is held. Every checkpoint format comes down to one of these."""

    code: Literal["float", "int4", "int8", "int10", "fp8", "fp4"] = "float"
    group: int = 0  # inputs that share a scale; zero for a whole row. The last may be short
    offsets: bool = False  # whether zero points vary; if not, they are half of the codes' range
    shuffled: bool = False  # whether groups are scattered over the inputs: see `Source.order`
    on_load: bool = False  # the checkpoint holds floats, which the back end rounds to `code`
    coarse_inputs: bool = False  # the format lets inputs be rounded to `code` too


@dataclass(frozen=True)
class Cut:
    """Where a part starts in a layer of which it is only a piece."""

    shape: tuple[int, int]  # the whole layer's outputs and inputs
    row: int = 0
    column: int = 0
    transposed: bool = False  # the part's rows are the layer's columns
    run: int = 0  # if not zero, rows are counted only in every other run of this many:
    phase: int = 0  # in the even runs, or the odd

    def rows(self, start: int, stop: int) -> Sequence[int]:
        """The layer's, for some of the part's."""
        own = range(self.row + start, self.row + stop)
        return [at + (at // self.run + self.phase) * self.run for at in own] if self.run else own


@dataclass(frozen=True)
class Part:
    """One of a checkpoint's linear layers, named without `.weight`, or a piece of one."""

    name: str
    outputs: int
    unit: int = 0  # rows that belong together, such as a head's; zero if all of them do
    cut: Cut | None = None

    @property
    def bias(self) -> Vector:
        first, whole = (self.cut.row, self.cut.shape[0]) if self.cut else (0, 0)
        return Vector(f"{self.name}.bias", self.outputs, first, whole)

    def within(self, inputs: int) -> Cut:
        return self.cut or Cut((self.outputs, inputs))


@dataclass(frozen=True)
class Matrix:
    """Layers that read the same inputs, stacked into one [outputs, inputs] product."""

    parts: tuple[Part, ...]
    inputs: int
    bias: bool = False
    gated: bool = False  # the parts are a gate and what it gates: see `opset.Gate`
    form: Form = Form()

    @property
    def matrices(self) -> Sequence[Matrix]:
        """Back ends hold it as a `Stack` of one."""
        return (self,)

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def width(self) -> int:
        """Of its result."""
        return self.outputs // 2 if self.gated else self.outputs

    @property
    def input_unit(self) -> int:
        """`with_inputs` starts at a multiple of this. Scattered groups cannot be divided."""
        if self.form.shuffled:
            return self.inputs
        return math.gcd(self.form.group, 32) if self.form.group else 1

    def with_outputs(self, rows: Sequence[range]) -> Matrix:
        """Only some rows of each part."""
        parts = []
        for part, kept in zip(self.parts, rows, strict=True):
            cut = part.within(self.inputs)
            parts.append(replace(part, outputs=len(kept), cut=replace(cut, row=cut.row + kept[0])))
        return replace(self, parts=tuple(parts))

    def with_inputs(self, columns: range, bias: bool) -> Matrix:
        """Only some columns. Starting inside a group makes the groups smaller."""
        assert columns.start % self.input_unit == 0
        cuts = ((part, part.within(self.inputs)) for part in self.parts)
        parts = tuple(replace(p, cut=replace(c, column=c.column + columns[0])) for p, c in cuts)
        group = self.form.group and math.gcd(self.form.group, columns.start)
        form = replace(self.form, group=group if group < len(columns) else 0)
        return Matrix(parts, len(columns), self.bias and bias, self.gated, form)


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape and form: a layer's experts, or one for each head."""

    matrices: Sequence[Matrix]

    def __hash__(self) -> int:
        return hash(self.matrices[0])  # a layer may have hundreds


@dataclass(frozen=True)
class Made(Sequence[Matrix]):
    """A stack's matrices, each made when it is asked for: a plan needs only the first."""

    numbers: range
    make: Callable[[int], Matrix]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.numbers[index]
        return Made(chosen, self.make) if isinstance(chosen, range) else self.make(chosen)


@dataclass(frozen=True)
class Vector:
    """A tensor of the checkpoint, by its full name, flattened. With no name it is zeros."""

    name: str
    size: int
    first: int = 0  # where it starts, if it is only a piece of a tensor
    whole: int = 0  # that tensor's size. A single value is repeated
    offset: float = 0.0  # added to each value
    copies: tuple[str, ...] = ()  # other tensors, which must be equal to it
    pieces: tuple[Vector, ...] = ()  # if there are any, it is these, end to end

    @staticmethod
    def joined(vectors: Iterable[Vector]) -> Vector:
        pieces = tuple(vectors)
        return Vector(pieces[0].name, sum(piece.size for piece in pieces), pieces=pieces)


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
    """Quantized rows: weight = (code - zero) * scale, or code * scale for fp8 and fp4."""

    codes: Array  # [rows, inputs] uint8, one for each weight: unsigned, e4m3fn or e2m1
    scales: Array  # [rows, groups] float32
    zeros: Array  # [rows, groups] int16; all zero for fp8 and fp4


class Source(Protocol):
    """Where weights come from. What it returns may be mapped from a file: drop it soon."""

    def vector(self, vector: Vector) -> Array:
        """As float32."""

    def floats(self, matrix: Matrix, part: Part, start: int, stop: int) -> Array:
        """Contiguous rows of a part, as bfloat16, float16 or float32."""

    def codes(self, matrix: Matrix, part: Part, start: int, stop: int) -> Codes:
        """Rows of a part in the matrix's form, rounded from floats if that is `on_load`."""

    def order(self, matrix: Matrix) -> Array:
        """For a shuffled form, int32 [inputs]: column i of the codes multiplies input order[i]."""
