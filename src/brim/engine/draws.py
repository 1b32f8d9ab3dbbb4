"""Turns each sequence's sampling options into rows of a tile of logits."""

import math
import struct
from array import array

import numpy as np

from brim.engine.sequence import Sequence
from brim.ops.backend import Arrays
from brim.ops.buffers import Buffer, Choices, Draw, Extent, Limits, round_up
from brim.ops.parameters import Array

_DRAW = struct.Struct("".join("d" if t is float else "q" for t in Draw.__annotations__.values()))
_MASK_64 = (1 << 64) - 1


def mix(seed: int, number: int) -> int:
    """The `number`th output of SplitMix64: randomness with no state to lose on preemption."""
    z = (seed + (number + 1) * 0x9E3779B97F4A7C15) & _MASK_64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK_64
    return z ^ z >> 31


def _uniform(sequence: Sequence, position: int) -> float:
    return (
        (mix(sequence.seed, position) >> 11) / (1 << 53) if sequence.sampling.temperature else 0.0
    )


def edits_for(sequence: Sequence, position: int) -> dict[int, float]:
    """What is added to single logits when choosing the token after `position`."""
    sampling, generated = sequence.sampling, position + 1 - sequence.prompt_length
    banned = list(sampling.stop_token_ids) if generated < sampling.min_tokens else []
    if sampling.bad_words:
        longest = min(generated, max(map(len, sampling.bad_words)))
        drafted = sequence.drafts[: position + 1 - len(sequence.tokens)]
        recent = sequence.tokens[position + 1 - longest :].tolist() + drafted
        for word in sampling.bad_words:
            if len(word) == 1 or recent[1 - len(word) :] == word[:-1]:
                banned.append(word[-1])
    return sampling.logit_bias | dict.fromkeys(banned, -math.inf) if banned else sampling.logit_bias


def _forced(sequence: Sequence, position: int) -> int:
    """The token that ends the reasoning, if its budget ends after `position`."""
    budget, start = sequence.sampling.thinking, sequence.prompt_length
    if budget is None or position + 1 - start != budget.at:
        return -1
    output = [*sequence.tokens[start:], *sequence.drafts][: budget.at]
    opened = budget.opening is None or budget.opening in output[:4]
    return budget.closing if opened and budget.closing not in output else -1


class Tile:
    """The inputs of one run of the head."""

    def __init__(self, limits: Limits) -> None:
        self.rows: list[int] = []
        self._limits = limits
        self._draws: list[bytes] = []
        self._masks: list[bytes] = []
        self._edit_tokens, self._edit_values = array("i"), array("f")

    def fits(self, edits: int) -> bool:
        if edits and len(self._edit_tokens) + edits > self._limits.rows(Extent.EDITS):
            return False
        return len(self.rows) < self._limits.tile_rows

    def score(self, row: int, token: int, logprobs: int) -> None:
        self.rows.append(row)
        self._draws.append(_DRAW.pack(*Draw(forced=token, logprobs=logprobs)))

    def guess(self, row: int, sequence: Sequence, position: int) -> None:
        """With the randomness of the sample that will check it, so that equal odds agree."""
        s = sequence.sampling
        draw = Draw(
            top_k=s.top_k if 0 < s.top_k < self._limits.vocab_size else 0,
            uniform=_uniform(sequence, position),
            temperature=s.temperature,
            top_p=s.top_p,
            min_p=s.min_p,
        )
        self.rows.append(row)
        self._draws.append(_DRAW.pack(*draw))

    def sample(
        self, row: int, sequence: Sequence, position: int, table: int, edits: dict[int, float]
    ) -> None:
        s = sequence.sampling
        penalised = s.repetition_penalty != 1 or s.frequency_penalty or s.presence_penalty
        draw = Draw(
            forced=_forced(sequence, position),
            seat=-1 if sequence.drafts else sequence.seat,
            logprobs=-1 if s.logprobs is None else s.logprobs,
            mask=self._add_mask(sequence, position) if s.grammar or s.allowed_token_ids else -1,
            first_edit=len(self._edit_tokens),
            edits=len(edits),
            table=table + sequence.heard // self._limits.block_size,
            prompt_length=sequence.prompt_length - sequence.heard,
            length=position + 1 - sequence.heard if penalised else 0,
            top_k=s.top_k if 0 < s.top_k < self._limits.vocab_size else 0,
            uniform=_uniform(sequence, position),
            temperature=s.temperature,
            top_p=s.top_p,
            min_p=s.min_p,
            repetition_penalty=s.repetition_penalty,
            frequency_penalty=s.frequency_penalty,
            presence_penalty=s.presence_penalty,
        )
        self.rows.append(row)
        self._draws.append(_DRAW.pack(*draw))
        if edits:
            self._edit_tokens.extend(edits)
            self._edit_values.extend(edits.values())

    def _add_mask(self, sequence: Sequence, position: int) -> int:
        if sequence.guide:
            sequence.mask = sequence.guide.masks[position + 1 - len(sequence.tokens)]
        elif not sequence.mask:
            allowed = np.zeros(round_up(self._limits.vocab_size, 32), np.bool_)
            allowed[sequence.sampling.allowed_token_ids] = True
            sequence.mask = np.packbits(allowed, bitorder="little").tobytes()
        self._masks.append(sequence.mask)
        return len(self._masks) - 1

    def inputs(self, choices: Choices) -> Arrays:
        draws = np.frombuffer(b"".join(self._draws), np.int64)
        inputs: dict[Buffer, Array] = {
            choices.rows: np.array(self.rows, np.int32),
            choices.draws: draws.reshape(len(self.rows), -1),
        }
        if self._masks:
            masks = np.frombuffer(b"".join(self._masks), np.int32)
            inputs[choices.masks] = masks.reshape(len(self._masks), -1)
        if self._edit_tokens:
            inputs[choices.edit_tokens] = np.frombuffer(self._edit_tokens, np.int32)
            inputs[choices.edit_values] = np.frombuffer(self._edit_values, np.float32)
        return inputs
