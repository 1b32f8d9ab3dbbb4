import asyncio
import math

from benchmarks.soak import load
from tests.servers import server


def test_the_soak_can_sample_a_server(tiny_model):
    """`make soak` is too long for the suite, but shares its helpers."""
    with server(tiny_model, "--threads", 1) as running:
        _, [sample] = asyncio.run(load(running, running, minutes=0, clients=1))
        budget_bytes = running.json("/memory")["budget_bytes"]

    assert 0 < sample.heap_bytes < sample.size_bytes < budget_bytes
    assert math.isfinite(sample.health_s)
