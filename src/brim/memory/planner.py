"""From options and a checkpoint's small files to a plan, or to a refusal that says what fits."""

from collections.abc import Iterator
from dataclasses import replace

from brim.config.declare import Json
from brim.config.options import Options
from brim.errors import SetupError
from brim.memory import shortfall
from brim.memory.device import Device
from brim.memory.fit import Fit
from brim.memory.plan import Plan
from brim.memory.sizer import Sizer
from brim.memory.subject import Read, Subject, study
from brim.models import ties_head


def make_plan(options: Options, config: Json, device: Device, read: Read = lambda _: None) -> Plan:
    """`config` is the checkpoint's config.json, and `read` gives its other small files."""
    if options.batch_invariant and device.kind == "cuda":
        raise SetupError(
            "VLLM_BATCH_INVARIANT: on a GPU the last bits of an answer depend on its batch. "
            "Unset it, or pass --device cpu."
        )
    subject = study(options, config, read)
    longest = subject.model.max_length
    if (options.max_model_len or 0) > longest and not options.allow_long_max_model_len:
        raise SetupError(
            f"--max-model-len {options.max_model_len} is more than the {longest:,} tokens that "
            "the model was made for. Lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1."
        )
    fit = Fit(options, Sizer(options, subject, device))
    if not (length := fit.context()):
        raise SetupError(shortfall.explain(fit))
    plan = replace(fit.plan(length), heard_tokens=fit.sizer.heard_tokens)
    return replace(plan, notes=tuple(_notes(options, subject, plan)), tied=ties_head(subject.model))


def _notes(options: Options, subject: Subject, plan: Plan) -> Iterator[str]:
    """What was decided for the user."""
    length, limits = plan.max_model_len, plan.blueprint.limits
    on_cpu = plan.blueprint.device == "cpu"
    if not options.max_model_len and length < subject.model.max_length:
        yield (
            f"The context is {length:,} tokens, the longest that fits; "
            f"the model allows {subject.model.max_length:,}."
        )
    if (largest := limits.max_media_tokens) < subject.picture_tokens:
        yield f"Pictures are scaled down to fit the context, to at most {largest:,} tokens."
    step = limits.max_num_batched_tokens
    if step > (options.max_num_batched_tokens or step):
        yield f"--max-num-batched-tokens is raised to {step:,}: the model reads an input whole."
    if options.device_ids and on_cpu:
        yield "--device-ids has no effect on a CPU."
    if options.block_size not in (None, limits.block_size):
        yield f"--block-size {options.block_size} is rounded up to {limits.block_size}."
    if on_cpu and options.dtype != "auto":
        yield (
            f"--dtype {options.dtype}: a CPU uses 16-bit integer weights and float32 "
            "activations, which is closer to float32."
        )
    if on_cpu and options.kv_cache_dtype.startswith("fp8"):
        yield f"--kv-cache-dtype {options.kv_cache_dtype}: a CPU uses scaled 8-bit integers."
    elif options.kv_cache_dtype == "fp8_e5m2":
        yield "--kv-cache-dtype fp8_e5m2: brim uses scaled e4m3, which has one more bit."
