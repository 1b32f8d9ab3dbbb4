"""Activations and norms, for use inside kernels. All take float32."""

import math

import triton.language as tl

from brim.ops.cuda.kernel import jit

ROOT_HALF, ROOT_8_OVER_PI = tl.constexpr(math.sqrt(0.5)), tl.constexpr(math.sqrt(8 / math.pi))


@jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        x *= tl.sigmoid(x)
    elif NAME == "gelu":
        x *= (1 + tl.erf(x * ROOT_HALF)) / 2
    elif NAME == "gelu_tanh":
        x *= tl.sigmoid((x + 0.044715 * x * x * x) * ROOT_8_OVER_PI)
    elif NAME == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif NAME == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    elif NAME == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(NAME is None)
    return x


@jit
def normed(
    x: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    epsilon: tl.tensor,
) -> tl.tensor:
    """Each row of float32 `x`. Lanes that are not `inside` hold zeros, before and after."""
    if shift is not None:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / width, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / width + epsilon)[:, None] * tl.load(gain + columns, inside, 0)
    if shift is not None:
        x += tl.load(shift + columns, inside, 0)
    return x
