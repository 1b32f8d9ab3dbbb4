"""Activations. All but tanh are x * sigmoid(an odd polynomial of x), so one function serves."""

from brim.ops.cpu.calls import Curve
from brim.ops.cpu.kernels.pointers import inline
from brim.ops.cpu.kernels.vectors import LOG2_E, Vector, exp2, fma, maximum, splat


@inline
def sigmoid(x: Vector) -> Vector:
    return splat(1) / (splat(1) + exp2(maximum(x, splat(-80)) * splat(-LOG2_E)))


@inline
def tanh(x: Vector) -> Vector:
    return fma(sigmoid(x + x), splat(2), splat(-1))


@inline
def activate(x: Vector, curve: Curve) -> Vector:
    square = splat(0) - maximum(x * (splat(0) - x), splat(-36))  # by there, each is flat
    slope = fma(fma(splat(curve.x7), square, splat(curve.x5)), square, splat(curve.x3))
    rise = sigmoid(x * fma(slope, square, splat(curve.x1)))
    return fma(rise, splat(2), splat(-1)) if curve.centred else x * rise
