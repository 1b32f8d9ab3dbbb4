"""Rounds the input rows of a product once, into the layout that its tiles read."""

from brim.ops.cpu.calls import Stage
from brim.ops.cpu.formats import LANES
from brim.ops.cpu.kernels.crosses import row_cross
from brim.ops.cpu.kernels.instructions import INPUT_OFFSET
from brim.ops.cpu.kernels.pointers import holds, inline, prefetch, prefetch_to_write, present, share
from brim.ops.cpu.kernels.rounding import ROTATION_GAIN, fit, rotate, store_lines, take_row


@inline
def stage(a: Stage, part: int, parts: int) -> None:
    r, staged = a.rounding, a.out
    line = 64 if holds(staged.lines, "i1") else 32
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        values, out = r.room + part * 2 * r.depth, staged.lines + row * line
        x = a.x + (a.rows[row] if present(a.rows) else row) * a.x_pitch
        if row + 1 < stop:
            upcoming = a.x + (a.rows[row + 1] if present(a.rows) else row + 1) * a.x_pitch
            for i in range(0, r.depth, LANES):
                prefetch(upcoming + i)
            for i in range(0, r.depth, line):
                prefetch_to_write(out + line + i * staged.rows)
        scale = take_row(values, x, r.width, r.depth, a.norm)
        if present(a.order):
            order = a.order + (a.owners[row] * r.depth if present(a.owners) else 0)
            for i in range(r.depth):
                values[r.depth + i] = values[order[i]]
            values += r.depth
        if r.rotated:
            rotate(values, r.depth)
            scale /= ROTATION_GAIN
        factor = fit(values, r.depth, r.peak, r.norm)
        staged.scales[row] = scale / factor
        store_lines(out, staged.rows, values, r.depth, factor, INPUT_OFFSET * (line == 64))
        if line == 32:
            staged.crosses[row] = row_cross(out, staged.rows, r.depth)
