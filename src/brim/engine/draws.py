"""Turns each sequence's sampling options into rows of a tile of logits."""

import math
import struct
from array import array

import numpy as np

from brim.engine.sequence import Sequence
from brim.ops.backend import Arrays
from brim.ops.buffers import Buffer, Choices, Draw, Limits, round_up
from brim.ops.parameters import Array

_DRAW = struct.Struct("".join("d" if t is float else "q" for t in Draw.__annotations__.values()))
_FIELDS = len(Draw._fields)
_FORCED, _SEAT, _LOGPROBS, _MASK, _FIRST_EDIT, _EDITS, _TABLE, _LENGTH, _UNIFORM = map(
    Draw._fields.index,
    ("forced", "seat", "logprobs", "mask", "first_edit", "edits", "table", "length", "uniform"),
)
_MASK_64 = (1 << 64) - 1
_LATEST_CLOSING = 16  # tokens after the end of a thinking budget


def mix(seed: int, number: int) -> int:
    """The `number`th output of SplitMix64: randomness with no state to lose on preemption."""
    z = (seed + (number + 1) * 0x9E3779B97F4A7C15) & _MASK_64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK_64
    return z ^ z >> 31


def _edits(sequence: Sequence, position: int) -> dict[int, float]:
    """What is added to single logits when choosing the token after `position`."""
    sampling, generated = sequence.sampling, position + 1 - sequence.prompt_length
    banned = list(sampling.stop_token_ids) if generated < sampling.min_tokens else []
    if words := sampling.bad_words:
        last = sequence.output(generated - 1, generated)[0] if generated else -1
        banned += [
            word[-1]
            for word in words
            if len(word) == 1
            or (
                word[-2] == last
                and sequence.output(generated + 1 - len(word), generated) == word[:-1]
            )
        ]
    return sampling.logit_bias | dict.fromkeys(banned, -math.inf) if banned else sampling.logit_bias


def _forced(sequence: Sequence, position: int) -> int:
    """The token that ends the reasoning, if its budget ends after `position`.

    A grammar refuses it inside a character, so there it may come a few tokens late.
    """
    budget, made = sequence.sampling.thinking, position + 1 - sequence.prompt_length
    if budget is None or not 0 <= made - budget.at <= (_LATEST_CLOSING if sequence.guide else 0):
        return -1
    if sequence.guide:
        mask = sequence.guide.masks[position + 1 - len(sequence.tokens)]
        if not mask[budget.closing // 8] >> budget.closing % 8 & 1:
            return -1
    output, opening = sequence.output(0, made), budget.opening
    opened = not opening or any(output[at : at + len(opening)] == opening for at in range(3))
    closed = budget.closing in output or budget.call in output
    return budget.closing if opened and not closed else -1


def _constant_draw(sequence: Sequence, vocab_size: int) -> bytes:
    s = sequence.sampling
    draw = Draw(
        logprobs=-1 if s.logprobs is None else s.logprobs,
        prompt_length=sequence.prompt_length - sequence.heard,
        top_k=s.top_k if 0 < s.top_k < vocab_size else 0,
        temperature=s.temperature,
        top_p=s.top_p,
        min_p=s.min_p,
        repetition_penalty=s.repetition_penalty,
        frequency_penalty=s.frequency_penalty,
        presence_penalty=s.presence_penalty,
    )
    return _DRAW.pack(*draw)


def logprob_counts(draws: Array) -> Array:
    return draws[:, _LOGPROBS]


class Tile:
    """The inputs of one run of the head. A method that adds a row says whether there was room."""

    def __init__(self, limits: Limits) -> None:
        self.rows = array("i")
        self._limits = limits
        self._draws = memoryview(bytearray(limits.tile_rows * _DRAW.size))
        self._integers, self._floats = self._draws.cast("q"), self._draws.cast("d")
        self._masks: list[bytes] = []
        self._edit_tokens, self._edit_values = array("i"), array("f")

    def score(self, row: int, token: int, logprobs: int) -> bool:
        if (count := len(self.rows)) == self._limits.tile_rows:
            return False
        _DRAW.pack_into(self._draws, count * _DRAW.size, *Draw(forced=token, logprobs=logprobs))
        self.rows.append(row)
        return True

    def guess(self, row: int, sequence: Sequence, position: int) -> bool:
        """With the randomness of the position's sample, but no masks, edits or penalties."""
        if (count := len(self.rows)) == self._limits.tile_rows:
            return False
        if not sequence.draw:
            sequence.draw = _constant_draw(sequence, self._limits.vocab_size)
        self._draws[count * _DRAW.size : (count + 1) * _DRAW.size] = sequence.draw
        if sequence.sampling.temperature:
            self._floats[count * _FIELDS + _UNIFORM] = (mix(sequence.seed, position) >> 11) * 2**-53
        self.rows.append(row)
        return True

    def sample(self, row: int, sequence: Sequence, position: int, table: int) -> bool:
        """`table` is where the sequence's blocks start among the step's."""
        s, at, fields = sequence.sampling, len(self.rows) * _FIELDS, self._integers
        edits = _edits(sequence, position) if s.min_tokens or s.bad_words else s.logit_bias
        if edits and len(self._edit_tokens) + len(edits) > self._limits.vocab_size:  # Extent.EDITS
            return False
        if not self.guess(row, sequence, position):
            return False
        if not sequence.drafts:
            fields[at + _SEAT] = sequence.seat
        if edits:
            fields[at + _FIRST_EDIT], fields[at + _EDITS] = len(self._edit_tokens), len(edits)
            self._edit_tokens.fromlist(list(edits))
            self._edit_values.fromlist(list(edits.values()))
        if s.grammar or s.allowed_token_ids:
            fields[at + _MASK] = len(self._masks)
            self._masks.append(self._mask(sequence, position))
        if s.repetition_penalty != 1 or s.frequency_penalty or s.presence_penalty:
            fields[at + _TABLE] = table + sequence.heard // self._limits.block_size
            fields[at + _LENGTH] = position + 1 - sequence.heard
        if s.thinking:
            fields[at + _FORCED] = _forced(sequence, position)
        return True

    def _mask(self, sequence: Sequence, position: int) -> bytes:
        if sequence.guide:
            return sequence.guide.masks[position + 1 - len(sequence.tokens)]
        if not sequence.mask:
            allowed = np.zeros(round_up(self._limits.vocab_size, 32), np.bool_)
            allowed[sequence.sampling.allowed_token_ids] = True
            sequence.mask = np.packbits(allowed, bitorder="little").tobytes()
        return sequence.mask

    def inputs(self, choices: Choices) -> Arrays:
        inputs: dict[Buffer, Array] = {
            choices.rows: np.frombuffer(self.rows, np.int32),
            choices.draws: np.ndarray((len(self.rows), _FIELDS), np.int64, self._draws),
        }
        if self._masks:
            masks = np.frombuffer(b"".join(self._masks), np.int32)
            inputs[choices.masks] = masks.reshape(len(self._masks), -1)
        if self._edit_tokens:
            inputs[choices.edit_tokens] = np.frombuffer(self._edit_tokens, np.int32)
            inputs[choices.edit_values] = np.frombuffer(self._edit_values, np.float32)
        return inputs
