"""A checkpoint's modules as parameters, named by their path."""

from dataclasses import dataclass, replace

from brim.errors import SetupError
from brim.ops.opset import Activation
from brim.ops.parameters import Matrix, Norm, Part, Vector
from brim.weights.formats import Format

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise SetupError(
            f"The activation {name!r} is not supported. Supported: {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def head_size(width: int, heads: int, multiple: int = 1) -> int:
    if width % (heads * multiple) or width // heads > 1024:
        raise SetupError(f"A width of {width} cannot be divided among {heads} heads (config.json).")
    return width // heads


@dataclass(frozen=True)
class Scope:
    """One module. `scope / "name"` is a module inside it, with the same kinds of norm and bias."""

    stored: Format
    epsilon: float = 0.0
    layer_norms: bool = False
    biases: bool = False
    name: str = ""
    gain_offset: float = 0.0

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, name=self.path(name))

    def path(self, name: str | int) -> str:
        return f"{self.name}.{name}".lstrip(".")

    def norm(self, name: str, size: int) -> Norm:
        bias = Vector(self.path(f"{name}.bias"), size) if self.layer_norms else None
        return Norm(
            Vector(self.path(f"{name}.weight"), size, offset=self.gain_offset), self.epsilon, bias
        )

    def bare_norm(self, size: int) -> Norm:
        """An RMSNorm that has no weights."""
        return Norm(Vector("", size, offset=1), self.epsilon)

    def matrix(
        self, inputs: int, outputs: dict[str, int], *, bias: bool = False, unit: int = 0
    ) -> Matrix:
        """Linear layers, by name, in whatever form the checkpoint or the options give them."""
        parts = tuple(Part(self.path(name), size, unit) for name, size in outputs.items())
        return self.stored.matrix(parts, inputs, bias or self.biases)

    def floats(
        self, name: str, outputs: int, inputs: int, *, bias: bool = False, unit: int = 0
    ) -> Matrix:
        """What is never quantized: a table, a convolution, a router."""
        return Matrix((Part(self.path(name), outputs, unit),), inputs, bias)
