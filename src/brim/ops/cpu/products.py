"""The ops that multiply by weights, as kernel calls."""

from dataclasses import dataclass
from typing import TypeAlias

from brim.ops import opset
from brim.ops.buffers import Routes
from brim.ops.cpu import arguments, calls
from brim.ops.cpu.formats import packing_of
from brim.ops.cpu.memory import Memory
from brim.ops.parameters import Array, Matrix, Norm, Stack

Product: TypeAlias = opset.Linear | opset.PerHead | opset.Experts
CURVES = {
    None: arguments.Curve(0.0),
    "silu": arguments.Curve(1.0),
    "quick_gelu": arguments.Curve(1.702),
    "gelu_tanh": arguments.Curve(1.59576912, 0.07135482),
    "gelu": arguments.Curve(1.59538024, 0.07346163, -5.101997e-4, -1.721521e-5),  # within 1.2e-5
    "tanh": arguments.Curve(2.0, height=2.0, floor=-1.0),
    "sigmoid": arguments.Curve(1.0, height=1.0),
    "clamped": arguments.Curve(1.702, limit=7.0),
}


def first_weights(op: Product) -> Matrix | Stack:
    return next(x for x in opset.operands(op) if isinstance(x, Matrix | Stack))


def routes_of(memory: Memory, routes: Routes) -> arguments.Routes:
    experts = routes.experts
    return arguments.Routes(memory.view(experts), experts.width, *memory.rows(routes.weights))


@dataclass(frozen=True)
class Products:
    memory: Memory
    op: Product
    following: Matrix | Stack  # the weights that the next such op reads

    def lower(self) -> list[calls.Call]:
        match self.op:
            case opset.Linear():
                return self._linear(self.op)
            case opset.PerHead():
                return self._per_head(self.op)
            case opset.Experts():
                return self._experts(self.op)

    def _product(
        self,
        count: Array,
        x: tuple[Array, int],
        rows: Array,
        norm: Norm | None,
        weight: Matrix | Stack,
        out: tuple[Array, int],
        activation: opset.Gate | None = None,
    ) -> tuple[calls.Stage, calls.Multiply]:
        memory, op, matrix = self.memory, self.op, weight.matrices[0]
        packing = packing_of(matrix)
        format, bounds = packing.format, packing.format.inputs
        lines, room = memory.view(op, "staged"), memory.view(op, "room")
        staged = arguments.Staged(
            lines, lines.shape[1], memory.view(op, "scales"), memory.view(op, "crosses")
        )
        following = memory.view(self.following, "strips")[0]
        stage = calls.Stage(
            count,
            *x,
            rows,
            memory.norm(norm),
            memory.optional(weight, "int32", "order"),
            memory.optional(op, "int32", "owners"),
            arguments.Rounding(
                matrix.inputs, packing.depth, bounds.peak, bounds.norm, format.rotated, room
            ),
            staged._replace(lines=lines.view(format.input_dtype)),
        )
        return stage, calls.Multiply(
            count,
            staged,
            memory.strips(weight),
            memory.optional(weight, "float32", "bias"),
            *memory.rows(None),
            1.0,
            CURVES[activation or ("silu" if matrix.gated else None)],
            matrix.width * matrix.gated,
            False,
            *out,
            following,
            following.size,
            memory.optional(op, "int32", "starts"),
            len(weight.matrices),
            *memory.rows(op, "decoded"),
            memory.view(op, "sums"),
        )

    def _linear(self, op: opset.Linear) -> list[calls.Call]:
        memory = self.memory
        count, rows = memory.counts[op.out.rows], memory.optional(op.rows, "int32")
        stage, multiply = self._product(
            count, memory.rows(op.x), rows, op.norm, op.weight, memory.rows(op.out), op.activation
        )
        addend, pitch = memory.rows(op.addend)
        multiply = multiply._replace(
            addend=addend,
            addend_pitch=pitch,
            scale=float(op.scale),
            accumulate=op.accumulate,
        )
        return [stage, multiply]

    def _sorted(self, stack: Stack) -> arguments.Sorted:
        count, sources, starts = (
            self.memory.view(self.op, name) for name in ("count", "sources", "starts")
        )
        return arguments.Sorted(count, sources, starts, len(stack.matrices))

    def _per_head(self, op: opset.PerHead) -> list[calls.Call]:
        memory, order, matrix = self.memory, self._sorted(op.weights), op.weights.matrices[0]
        count, x, results = memory.counts[op.x.rows], memory.rows(op.x), memory.rows(op, "results")
        head_width = op.x.width // order.groups
        widths = matrix.inputs, matrix.outputs, head_width - matrix.inputs
        return [
            calls.SplitHeads(count, x[1], head_width, order),
            *self._product(order.count, (x[0], 1), order.sources, None, op.weights, results),
            calls.JoinHeads(count, order.groups, *widths, *x, *results, *memory.rows(op.out)),
        ]

    def _experts(self, op: opset.Experts) -> list[calls.Call]:
        """The second product overwrites the first's results, once it has staged them."""
        memory, order, routes = self.memory, self._sorted(op.up), routes_of(self.memory, op.routes)
        count, places = memory.counts[op.x.rows], memory.view(op, "places")
        x, results, out = memory.rows(op.x), memory.rows(op, "results"), memory.rows(op.out)
        in_order = memory.optional(None, "int32")
        return [
            calls.Dispatch(count, routes, op.first, places, memory.view(op, "owners"), order),
            *self._product(order.count, x, order.sources, op.norm, op.up, results, op.gate),
            *self._product(order.count, results, in_order, None, op.down, results),
            calls.Combine(count, routes, places, *results, op.out.width, op.accumulate, *out),
        ]
