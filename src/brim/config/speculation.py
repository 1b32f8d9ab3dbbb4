"""The option for speculative decoding."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from brim.config.declare import option
from brim.engine.messages import Speculation

_Length = Annotated[int, Meta(ge=1, le=256)]


class SpeculativeSettings(Struct, frozen=True, forbid_unknown_fields=True):
    method: str | None = None
    model: str | None = None  # vLLM also reads the method from this
    num_speculative_tokens: _Length | None = None
    prompt_lookup_min: _Length = 1
    prompt_lookup_max: _Length | None = None
    rejection_sample_method: Literal["standard", "block"] = "standard"  # both keep the distribution

    def __post_init__(self) -> None:
        if self.prompt_lookup_min > (self.prompt_lookup_max or self.prompt_lookup_min):
            raise ValueError("prompt_lookup_min is more than prompt_lookup_max")
        names = {_method(name) for name in (self.method, self.model) if name}
        if None in names or len(names) != 1:
            raise ValueError('method must be "ngram" or "mtp"; brim runs no separate draft model')

    @property
    def speculation(self) -> Speculation:
        method = _method(self.method or self.model or "") or "ngram"
        return Speculation(
            method,
            self.num_speculative_tokens or (15 if method == "ngram" else 3),
            self.prompt_lookup_min,
            self.prompt_lookup_max or max(self.prompt_lookup_min, 16),
        )


def _method(name: str) -> Literal["ngram", "mtp"] | None:
    """vLLM has an older name for each family's head, such as `deepseek_mtp`."""
    if name in ("ngram", "[ngram]", "ngram_gpu"):
        return "ngram"
    return "mtp" if name == "mtp" or (name.endswith("_mtp") and name.isidentifier()) else None


_SPARE = """
    enforce_eager draft_tensor_parallel_size max_model_len moe_backend attention_backend
    draft_sample_method disable_padded_drafter_batch use_local_argmax_reduction
    disable_by_batch_size num_speculative_tokens_per_batch_size enable_adaptive_verification"""


@dataclass(frozen=True, kw_only=True)
class SpeculationOptions:
    """Speculative decoding"""

    speculative_config: SpeculativeSettings | None = option(
        None,
        "`method` (`ngram` or `mtp`), `num_speculative_tokens`, `prompt_lookup_min` and "
        "`prompt_lookup_max`: see [speculation.md](speculation.md).",
        "-sc",
        spare=tuple(_SPARE.split()),
    )
