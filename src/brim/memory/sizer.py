"""Fills in a device's defaults, records the model and lays it out, for any context length."""

from copy import copy
from dataclasses import replace
from typing import Literal

from brim.config.declare import Json
from brim.config.options import Options
from brim.engine.build import build, distinct_ranks, model_for
from brim.engine.messages import Blueprint
from brim.errors import SetupError
from brim.memory import machine
from brim.memory.admission import GIB
from brim.memory.device import Device
from brim.memory.footprint import Footprint, Rank
from brim.memory.subject import Subject
from brim.ops.buffers import Limits, round_up
from brim.ops.cpu import layout as cpu
from brim.ops.cuda import layout as cuda

USUAL_STATES = 24  # where no budget says how many


class Sizer:
    """Footprints under one set of options, whatever those say of the budget."""

    def __init__(self, options: Options, subject: Subject, device: Device) -> None:
        self.options, self.subject, self.device = options, subject, device
        self._layout = cpu if device.kind == "cpu" else cuda
        self.block_size = round_up(options.block_size or 1, self._layout.BLOCK_UNIT)
        # What a speech model has heard takes the first blocks of each sequence.
        self.heard_tokens = round_up(subject.model.heard_rows, self.block_size)
        large = (device.total_bytes or 0) >= 70 * GIB
        self._most_seats = 128 if device.kind == "cpu" else 1024 if large else 256
        self._seats, self._snapshots = options.max_num_seqs or self._most_seats, 0
        self._model = subject.model
        if options.quantization:  # what is rounded on load depends on the device
            self._model = model_for(self._blueprint(subject.model.max_length))
        self._footprints: dict[Limits, Footprint] = {}  # shared with `with_states`

    def under(self, options: Options) -> "Sizer":
        pictures = self.subject.picture_tokens * options.takes_pictures
        return Sizer(options, replace(self.subject, picture_tokens=pictures), self.device)

    def with_states(self, count: int) -> "Sizer":
        """For a recurrent model: about `count` states, a third of them snapshots of prefixes."""
        other = copy(self)
        other._seats = self.options.max_num_seqs or min(max(2 * count // 3, 1), self._most_seats)
        other._snapshots = min(max(count - other._seats, 2), max(other._seats, USUAL_STATES))
        return other

    def footprint(self, length: int) -> Footprint:
        if (limits := self._limits(length)) not in self._footprints:
            ranks = distinct_ranks(self._blueprint(length))
            self._footprints[limits] = Footprint(
                tuple(Rank(each, *build(each, self._model), self.options) for each in ranks)
            )
        return self._footprints[limits]

    def _limits(self, length: int) -> Limits:
        options, model, sequences = self.options, self.subject.model, self._seats
        usual_tokens = max(self._layout.DEFAULT_BATCHED_TOKENS, sequences)
        tokens = min(options.max_num_batched_tokens or usual_tokens, sequences * length)
        tokens = max(tokens, model.heard_rows if model.causal else length)  # these go in whole
        picture_tokens = min(self.subject.picture_tokens, length)
        if model.tower and model.tower.ahead:  # and so does a picture whose tokens see one another
            tokens = max(tokens, picture_tokens)
        logprobs = model.vocab_size if options.max_logprobs < 0 else options.max_logprobs
        pools = self.subject.task in ("embed", "classify")  # so it has no logits to tile
        return Limits(
            max_num_batched_tokens=tokens,
            max_num_seqs=sequences,
            max_model_len=self.heard_tokens + length,
            max_logprobs=min(logprobs, model.vocab_size),
            block_size=self.block_size,
            tile_rows=tokens if pools else self._layout.TILE_ROWS,
            vocab_size=model.vocab_size,
            max_media_tokens=picture_tokens,
            patches_per_token=model.tower.patching.merge**2 if model.tower else 1,
            snapshots=self._snapshots,
        )

    def _blueprint(self, length: int) -> Blueprint:
        options, config, on_cpu = self.options, self.subject.config, self.device.kind == "cpu"
        threads = options.threads or max(machine.usable_threads() // options.local_ranks, 1)
        kv_type = "fp8" if options.kv_cache_dtype == "fp8_e5m2" else options.kv_cache_dtype
        drafts = options.speculative_config
        return Blueprint(
            config,
            self._limits(length),
            self.device.kind,
            dtype=_dtype(options, config, on_cpu),
            quantization=options.quantization,
            kv_cache_dtype=kv_type,
            threads=threads if on_cpu else 1,
            ranks=options.ranks,
            task=self.subject.task,
            max_loras=options.max_loras * options.enable_lora,
            max_lora_rank=options.max_lora_rank * options.enable_lora,
            speculation=drafts.speculation if drafts else None,
        )


def _dtype(
    options: Options, config: Json, on_cpu: bool
) -> Literal["bfloat16", "float16", "float32"]:
    if options.dtype == "float32" and on_cpu:
        raise SetupError(
            "--dtype float32: on a CPU brim holds weights as 16-bit integers, with float32 "
            "activations. That is closer to float32 than either half type, but it is not float32. "
            "Leave out --dtype to accept it."
        )
    if options.dtype != "auto":
        return options.dtype
    stored = config.get("dtype") or config.get("torch_dtype")
    return "float16" if stored == "float16" else "bfloat16"
