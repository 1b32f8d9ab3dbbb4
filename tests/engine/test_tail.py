"""Rows that are neither sampled nor scored stop at the last stored key, and no bit changes."""

import pytest

from brim.engine import build
from brim.engine.adapters import load_adapter
from brim.engine.messages import Sampling, Speculation, Submit
from brim.ops.buffers import Extent
from brim.ops.opset import Attention
from tests.engine.rig import cpu_engine, results
from tests.engine.toy import drain, packed
from tests.models.scoring import random_tokens
from tests.models.test_transformers import SHARING
from tests.tiny import tiny_adapter, tiny_checkpoint


@pytest.mark.parametrize(
    ("family", "config"), [("llama", {}), ("gemma4_text", SHARING), ("qwen3_5_moe_text", {})]
)
def test_a_crowd_gets_the_bits_that_it_would_from_every_row(tmp_path, monkeypatch, family, config):
    folder, loras = tiny_checkpoint(tmp_path / "model", family, **config), int(family == "llama")
    adapter = loras and str(tiny_adapter(tmp_path / "adapter", folder))
    submits = [
        Submit(
            i,
            packed(random_tokens(length)),
            Sampling(5, seed=i, logprobs=2, prompt_logprobs=0 if i == 2 else None),
            adapter=loras * i % 2,
        )
        for i, length in enumerate((70, 1, 60, 9, 45))
    ]

    def answers():
        engine = cpu_engine(folder, max_loras=loras, max_lora_rank=8)
        if adapter:
            load_adapter(engine._backend, engine._recording, 0, adapter)
        return results(engine, submits)

    narrowed = answers()
    monkeypatch.setattr(build, "narrow_tail", lambda recording: recording)

    assert narrowed == answers()


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_so_does_one_that_is_preempted_drafted_for_or_pooled(tiny_model, monkeypatch, task):
    def submit(i, length):
        prompt = packed([3 + token % 4 for token in random_tokens(length)])
        if task == "embed":
            return Submit(i, prompt, Sampling(0), pooling=("LAST", "CLS", "MEAN", "ALL")[i % 4])
        scored = 1 if i % 2 else None
        return Submit(i, prompt, Sampling(60, temperature=0, logprobs=1, prompt_logprobs=scored))

    def reports():
        drafting = Speculation("ngram", 5) if task == "generate" else None
        engine = cpu_engine(tiny_model, drafting, blocks=8, task=task)
        for i, length in enumerate((100, 49, 1, 60, 33, 2)):
            engine.submit(submit(i, length))
        return drain(engine)

    def given(reports):
        outputs = (output for report in reports for output in report.outputs)
        return [(o.request, o.tokens, o.logprobs, o.prompt_logprobs, o.pooled) for o in outputs]

    narrowed = reports()
    monkeypatch.setattr(build, "narrow_tail", lambda recording: recording)

    assert given(narrowed) == given(reports())
    for count in ("preemptions", "draft_tokens") if task == "generate" else ():
        assert any(getattr(report.stats, count) for report in narrowed)


def test_layers_that_share_a_cache_take_one_row_of_a_prompt(tmp_path):
    engine = cpu_engine(tiny_checkpoint(tmp_path, "gemma4_text", **SHARING))
    counts, ops = engine._backend.memory.counts, engine._recording.body.ops

    results(engine, [Submit(0, packed(random_tokens(40)), Sampling(1))])

    rows = {(op.stores, counts[op.out.rows][0]) for op in ops if isinstance(op, Attention)}
    assert rows == {(True, 40), (False, 1)} and counts[Extent.WANTED] == 1
