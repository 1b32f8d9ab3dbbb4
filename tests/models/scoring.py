"""Log-probabilities of given tokens: from transformers, and from an engine by each of its paths."""

from dataclasses import replace
from itertools import count
from unittest.mock import patch

import numpy as np

from brim.engine.core import Engine
from brim.engine.messages import Sampling, Submit
from brim.models import build_model, record_model
from brim.ops.arena import place
from brim.ops.buffers import Limits
from brim.ops.cpu.backend import CpuBackend
from brim.ops.cpu.layout import CpuLayout
from brim.ops.lanes import split_windows
from brim.ops.opset import operands
from brim.ops.parameters import Matrix, Stack
from brim.ops.tail import narrow_tail
from brim.weights.source import open_source
from brim.weights.tensors import Tensors
from tests.reference import ReferenceBackend
from tests.tiny import read_config

BLOCK = 32
STEP_TOKENS = {"prefill": 1024, "chunked": 24, "decode": 1, "cached": 64}
PATHS = list(STEP_TOKENS)


def parameters(model, kind):
    recording = record_model(model, Limits(8, 1, 32, 0, 32, 8, model.vocab_size, 1))
    used = [x for program in recording.programs for op in program.ops for x in operands(op)]
    used += [matrix for x in used if isinstance(x, Stack) for matrix in x.matrices]
    return list(dict.fromkeys(x for x in used if isinstance(x, kind)))


def matrices(model):
    return parameters(model, Matrix)


def random_tokens(length, vocab_size=512):
    return np.random.default_rng(length).integers(3, vocab_size, length).tolist()


def network_scores(network, tokens):
    """Of each token but the first."""
    import torch

    ids = torch.tensor(tokens)
    with torch.no_grad():
        logprobs = network(ids[None]).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0].numpy()


def transformers_scores(folder, tokens, dtype="float32"):
    from transformers import AutoModelForCausalLM

    return network_scores(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), tokens)


def make_backend(name, recording, blocks):
    if name == "cpu":
        return CpuBackend(recording, place(recording, CpuLayout(2)), blocks)
    return ReferenceBackend(recording, blocks)


class Loaded:
    """A model in an in-process engine. With no folder, its weights are random."""

    def __init__(
        self,
        folder,
        backend="reference",
        *,
        step_tokens=256,
        length=1024,
        quantization=None,
        config=None,
        media_tokens=0,
        seats=1,
        blocks=128,
    ):
        config = config or read_config(folder)
        model = build_model(config, quantization)
        limits = Limits(step_tokens, seats, length, 1, BLOCK, 64, model.vocab_size, snapshots=8)
        if media_tokens:
            each = model.tower.patching.merge**2
            limits = replace(limits, max_media_tokens=media_tokens, patches_per_token=each)
        recording = narrow_tail(split_windows(record_model(model, limits)))
        device = make_backend(backend, recording, blocks)
        device.load(open_source(folder and str(folder), config, 0), lambda done, total: None)
        self.engine, self._requests = Engine(device, recording, blocks), count()

    def run(self, tokens, request=None, **sampling):
        prompt = np.array(tokens, np.int32).tobytes()
        self.engine.submit(
            Submit(next(self._requests), prompt, Sampling(**sampling), **request or {})
        )
        outputs = []
        while self.engine.busy:
            outputs += self.engine.step().outputs
        return outputs

    def crowd(self, prompts, **request):
        """The scores of what each generates, and how often one was preempted."""
        scores, preemptions, sampling = {}, 0, Sampling(100, seed=1, logprobs=0)
        for i, prompt in enumerate(prompts):
            self.engine.submit(Submit(i, np.array(prompt, np.int32).tobytes(), sampling, **request))
        while self.engine.busy:
            report = self.engine.step()
            preemptions += report.stats.preemptions
            for output in report.outputs:
                scores.setdefault(output.request, []).append(output.logprobs.logprobs)
        return scores, preemptions

    def scores(self, tokens, **request):
        outputs = self.run(tokens, request, max_tokens=0, prompt_logprobs=0)
        return _joined(output.prompt_logprobs for output in outputs)

    def cached_scores(self, tokens, places):
        """Each from a request of its own, which finds all of its whole blocks in the cache."""
        outputs = []
        for at in places:
            if at % BLOCK == 1:  # a recurrent state is kept only near the end of a prompt
                self.run(tokens[:at], max_tokens=1)
            only = {"allowed_token_ids": [tokens[at]], "logprobs": 0}
            outputs += self.run(tokens[:at], max_tokens=1, **only)
            assert outputs[-1].cached_tokens == (at - 1) // BLOCK * BLOCK > 0
        return _joined(output.logprobs for output in outputs)


def unread_tensors(folder, **options):
    """Those that loading leaves alone. One that it wants and does not find is an error."""
    with patch.object(Tensors, "read", autospec=True, side_effect=Tensors.read) as read:
        Loaded(folder, **options)
    return read.call_args.args[0].stored.keys() - {call.args[1] for call in read.call_args_list}


def _joined(pieces):
    return np.frombuffer(b"".join(piece.logprobs for piece in pieces if piece), np.float32)


def scores_by(path, folder, tokens, backend, **options):
    """Which of `transformers_scores` this path gives, and brim's values for them."""
    loaded = Loaded(folder, backend, step_tokens=STEP_TOKENS[path], **options)
    if path != "cached":
        return slice(None), loaded.scores(tokens)
    places = [at for at in range(BLOCK + 1, len(tokens)) if 0 < at % BLOCK <= 8]
    return np.array(places) - 1, loaded.cached_scores(tokens, places)


def mean_error(scores, exact):
    assert scores.shape == exact.shape
    return np.abs(scores - exact).mean()
