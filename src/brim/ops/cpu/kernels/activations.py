"""Activations. Each is made of the sigmoid of an odd polynomial, so one function serves."""

from brim.ops.cpu.arguments import Curve
from brim.ops.cpu.calls import Blend
from brim.ops.cpu.formats import LANES
from brim.ops.cpu.kernels.pointers import inline, present, share
from brim.ops.cpu.kernels.rounding import take_row
from brim.ops.cpu.kernels.vectors import (
    LOG2_E,
    Vector,
    exp2,
    fma,
    load,
    maximum,
    minimum,
    splat,
    store,
)


@inline
def sigmoid(x: Vector) -> Vector:
    return splat(1) / (splat(1) + exp2(maximum(splat(-80), x) * splat(-LOG2_E)))


@inline
def activate(x: Vector, curve: Curve) -> Vector:
    square = minimum(splat(36), x * x)  # by there, each is flat
    slope = fma(fma(splat(curve.x7), square, splat(curve.x5)), square, splat(curve.x3))
    rise = sigmoid(x * fma(slope, square, splat(curve.x1)))
    return fma(rise, splat(curve.height) if curve.height else x, splat(curve.floor))


@inline
def blend(a: Blend, part: int, parts: int) -> None:
    values = a.room + part * a.out_pitch
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        for first in range(0, a.width, a.run):  # each runs into the next, which overwrites that
            run, padded = values + first, (a.run + LANES - 1) // LANES * LANES
            scale = take_row(run, a.x + row * a.x_pitch + first, a.run, padded, a.norm)
            for i in range(0, padded, LANES):
                store(run + i, load(run + i) * splat(scale))
        gate = a.gate + row * a.gate_pitch
        for i in range(0, a.width, LANES):
            v = load(values + i)
            if present(a.gate):
                opening = load(gate + i) if a.gate_width > 1 else splat(gate[0])
                v = v * (activate(opening, a.curve) if a.curve.x1 else opening)
            if present(a.base):
                v += load(a.base + row * a.out_pitch + i)
            if present(a.centre):
                v = v - load(a.centre + i)
            if present(a.gain):
                v = v * load(a.gain + i)
            v = v * splat(a.scale)
            if present(a.least):
                v = minimum(load(a.most + i), maximum(load(a.least + i), v))
            store(a.out + row * a.out_pitch + i, v)
