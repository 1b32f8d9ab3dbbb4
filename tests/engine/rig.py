"""A tiny checkpoint in an engine of this process, built as a worker builds it."""

from select import select

from brim.engine.build import build
from brim.engine.core import Engine
from brim.engine.messages import Blueprint
from brim.ops.buffers import Limits
from brim.ops.cpu.backend import CpuBackend
from brim.weights.source import open_source
from tests.engine.toy import FreeRows, drain
from tests.servers import server
from tests.tiny import read_config


def cpu_engine(folder, speculation=None, blocks=64, random_weights=False, **blueprint):
    config = read_config(folder)
    limits = Limits(48, 6, 256, 3, 32, 16, 512, 64, patches_per_token=4, snapshots=12)
    recording, arena = build(Blueprint(config, limits, speculation=speculation, **blueprint))
    backend = CpuBackend(recording, arena, blocks)
    backend.load(
        open_source(None if random_weights else str(folder), config), lambda done, total: None
    )
    engine = Engine(backend, recording, blocks, speculation=speculation)
    if speculation:
        engine._speculator._prices = FreeRows()
    return engine


def results(engine, submits):
    """Each choice's tokens, scores and ending, and how many drafted tokens were right and wrong."""
    for submit in submits:
        engine.submit(submit)
    reports, choices = drain(engine), {}
    while engine._requests:  # a grammar is being built
        assert select([engine.bell], [], [], 30)[0]
        reports += [engine.step(), *drain(engine)]
    for output in (output for report in reports for output in report.outputs):
        choice = choices.setdefault((output.request, output.index), [[], b"", b"", b"", None])
        choice[0] += output.tokens
        for at, name in enumerate(("tokens", "logprobs", "ranks"), 1):
            for scores in output.prompt_logprobs, output.logprobs:
                choice[at] += getattr(scores, name, b"")
        choice[4] = output.finish
    right = sum(sum(report.stats.accepted) for report in reports)
    return choices, right, sum(report.stats.draft_tokens for report in reports) - right


def share_accepted(folder, method, body, *flags):
    """Of a server's drafted tokens, if its answer is that of one with no drafts."""
    flags = *flags, "--max-model-len", 256
    with server(folder, *flags) as plain:
        expected = plain.json("/v1/completions", body)["choices"]
    with server(folder, *flags, "-sc", f'{{"method": "{method}"}}') as drafting:
        assert drafting.json("/v1/completions", body)["choices"] == expected
        counter = "vllm:spec_decode_num_{}_tokens_total".format
        return drafting.metric(counter("accepted")) / drafting.metric(counter("draft"))
