"""Products with a stack of matrices: rows are sorted by matrix before, and put back after."""

import math
from typing import Any

from brim.ops.cpu.arguments import Pointer
from brim.ops.cpu.calls import Combine, Dispatch, JoinHeads, Route, SplitHeads
from brim.ops.cpu.formats import LANES
from brim.ops.cpu.kernels.activations import sigmoid
from brim.ops.cpu.kernels.pointers import inline, outline, present, share
from brim.ops.cpu.kernels.vectors import LOG2_E, exp2, fma, load, splat, store


@outline
def _best(values: Pointer, count: int) -> int:
    """The first of the largest: a valid index even among NaNs."""
    best, top = 0, values[0]
    for i in range(1, count):
        if values[i] > top:
            best, top = i, values[i]
    return best


@inline
def _score(a: Route, logits: Pointer, scores: Pointer) -> Any:
    """Returns the factor that completes a softmax."""
    top = splat(logits[_best(logits, a.experts)])
    for i in range(0, a.experts, LANES):
        v = load(logits + i)
        store(scores + i, sigmoid(v) if a.sigmoid else exp2((v - top) * splat(LOG2_E)))
    mass = 0.0
    for i in range(a.experts):
        mass += scores[i]
    return 1.0 if a.sigmoid else 1 / mass


@inline
def _close_groups(a: Route, merits: Pointer, totals: Pointer) -> None:
    size = a.experts // a.groups
    for group in range(a.groups):
        first = second = -math.inf
        for i in range(group * size, (group + 1) * size):
            first, second = max(first, merits[i]), max(second, min(first, merits[i]))
        totals[group] = first + second if a.group_top == 2 else first
    for _ in range(a.chosen_groups):
        totals[_best(totals, a.groups)] = -math.inf
    for i in range(a.experts):
        if totals[i // size] > -math.inf:
            merits[i] = -math.inf


@inline
def route(a: Route, part: int, parts: int) -> None:
    scores = a.room + 3 * part * a.logits_pitch
    merits = scores + a.logits_pitch
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        factor = _score(a, a.logits + row * a.logits_pitch, scores)
        for i in range(a.experts):
            scores[i] *= factor
            merits[i] = scores[i] + (a.bias[i] if present(a.bias) else 0)
        if a.chosen_groups < a.groups:
            _close_groups(a, merits, merits + a.logits_pitch)
        chosen, weights = a.out.experts + row * a.out.chosen, a.out.weights + row * a.out.pitch
        mass = 1e-20
        for i in range(a.out.chosen):
            chosen[i] = best = _best(merits, a.experts)
            merits[best] = -math.inf
            mass += scores[best]
        for i in range(a.out.chosen):
            weights[i] = scores[chosen[i]] * (a.scale / mass if a.normalise else a.scale)
            if present(a.gains):
                weights[i] *= a.gains[chosen[i]]


@inline
def dispatch(a: Dispatch, part: int, parts: int) -> None:
    """A counting sort, on one thread. `starts` is filled one place on, and advanced into place."""
    if part:
        return
    out, pairs = a.out, a.count[0] * a.routes.chosen
    for group in range(out.groups + 2):
        out.starts[group] = 0
    for pair in range(pairs):
        group = a.routes.experts[pair] - a.first
        if 0 <= group < out.groups:
            out.starts[group + 2] += 1
    for group in range(out.groups):
        out.starts[group + 2] += out.starts[group + 1]
    for pair in range(pairs):
        a.places[pair] = -1
        group = a.routes.experts[pair] - a.first
        if 0 <= group < out.groups:
            a.places[pair] = place = out.starts[group + 1]
            out.sources[place], a.owners[place] = pair // a.routes.chosen, group
            out.starts[group + 1] += 1
    out.count[0] = out.starts[out.groups]


@inline
def combine(a: Combine, part: int, parts: int) -> None:
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        places, weights = a.places + row * a.routes.chosen, a.routes.weights + row * a.routes.pitch
        for i in range(0, a.width, LANES):
            out, total = a.out + row * a.out_pitch + i, splat(0)
            for j in range(a.routes.chosen):
                if places[j] >= 0:
                    result = load(a.results + places[j] * a.results_pitch + i)
                    total = fma(result, splat(weights[j]), total)
            store(out, total + load(out) if a.accumulate else total)


@inline
def split_heads(a: SplitHeads, part: int, parts: int) -> None:
    """Its `sources` count elements, not rows."""
    if part:
        return
    out, count = a.out, a.count[0]
    for head in range(out.groups):
        for row in range(count):
            out.sources[head * count + row] = row * a.x_pitch + head * a.head_width
    for head in range(out.groups + 1):
        out.starts[head] = head * count
    out.count[0] = out.groups * count


@inline
def join_heads(a: JoinHeads, part: int, parts: int) -> None:
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        for head in range(a.heads):
            out = a.out + row * a.out_pitch + head * (a.outputs + a.rest)
            result = a.results + (head * a.count[0] + row) * a.results_pitch
            rest = a.x + row * a.x_pitch + head * (a.inputs + a.rest) + a.inputs
            for i in range(0, a.outputs, LANES):
                store(out + i, load(result + i))
            for i in range(0, a.rest, LANES):
                store(out + a.outputs + i, load(rest + i))
