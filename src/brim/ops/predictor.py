"""The programs of a multi-token-prediction head: one more layer, which guesses at later tokens."""

from dataclasses import dataclass, replace
from functools import cached_property

from brim.ops.buffers import Buffer
from brim.ops.opset import Attention
from brim.ops.program import Program


@dataclass(frozen=True)
class Predictor:
    """At a position, it takes the hidden state there and the next token, and gives the one after.

    The body leaves its hidden states for `layer`, which leaves its own in their place.
    """

    layer: Program  # it takes the body's batch, and these two:
    sources: Buffer  # [TOKENS] which of those hidden states each row takes
    nowhere: Buffer  # [TOKENS] of -1: the slots in which its tokens are noted for penalties
    head: Program

    @cached_property
    def programs(self) -> tuple[Program, Program]:
        """As they are run. The first alone, with no spans, only fills the layer's cache."""
        ops = self.layer.ops
        cut = 1 + next(at for at, op in enumerate(ops) if isinstance(op, Attention))
        return replace(self.layer, ops=ops[:cut]), replace(self.head, ops=ops[cut:] + self.head.ops)
