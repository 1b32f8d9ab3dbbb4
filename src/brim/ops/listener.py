"""What a model that hears adds to a recording.

One window of sound is encoded in one run. What each decoder layer needs of it is then stored in
the sequence's own first blocks, so the cache's bounds, sharing and eviction all apply to it.
"""

from dataclasses import dataclass

from brim.ops.buffers import Buffer
from brim.ops.program import Program


@dataclass(frozen=True)
class Listener:
    rows: int  # of the encoder's output, one for every two frames
    encode: Program
    store: Program  # run with no spans
    even: Buffer  # [TOKENS] float32: each row's first frame, between its two neighbours
    odd: Buffer  # the same of its second
    previous: Buffer  # [TOKENS] the row before each, or -1

    # Two more inputs of the body, with which it reads those blocks.
    spans: Buffer  # [SEQUENCES] of `Span`, whose length is `rows`
    slots: Buffer  # [TOKENS] all negative
