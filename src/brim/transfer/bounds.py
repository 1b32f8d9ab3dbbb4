"""What transfers may hold in host memory. The planner reads this, so it imports nothing."""

BATCH_BYTES = 2 << 20  # moved at a time, or one unit of tokens if that is more
SENDERS = 8  # threads, each with one connection
PULLERS = 4
LEASES_BYTES = 4 << 20  # the table of leases. Past this, the oldest end early
_THREADS_BYTES = 4 << 20  # stacks, messages and ZeroMQ


def transfer_bytes(block_bytes: int, ranks: int, on_gpu: bool) -> int:
    """For the leading rank of `ranks`. One CPU rank copies nothing, so it needs no batches."""
    batches = SENDERS + PULLERS + 1 if on_gpu or ranks > 1 else 0
    return LEASES_BYTES + _THREADS_BYTES + batches * max(BATCH_BYTES, ranks * block_bytes)
