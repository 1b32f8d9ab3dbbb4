"""From options to a plan, and from a plan to an engine that is loading."""

import logging
import sys
from contextlib import ExitStack
from dataclasses import dataclass

from brim.config.options import Options
from brim.engine.messages import Start
from brim.engine.process import EngineProcess
from brim.errors import SetupError
from brim.memory.device import Device, find_device
from brim.memory.machine import release_freed
from brim.memory.plan import MIB, Plan, show_bytes
from brim.memory.planner import make_plan
from brim.weights.files import ModelFiles

log = logging.getLogger("brim")


@dataclass(frozen=True)
class Launch:
    options: Options
    plan: Plan
    files: ModelFiles
    tokenizer_files: ModelFiles
    engine: EngineProcess

    def wait_ready(self) -> None:
        """Block until the engine can serve. A terminal gets a bar if that takes a while.

        Load the tokenizer first: the plan counts on what that freed being given back here.
        """
        release_freed()
        if not sys.stderr.isatty():
            return self.engine.wait_ready(lambda done, total: None)
        from tqdm import tqdm

        look = "{desc} {percentage:3.0f}% {bar:30} {elapsed}"
        with tqdm(desc="Loading", bar_format=look, delay=1, leave=False) as bar:

            def progress(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            return self.engine.wait_ready(progress)


def model_files(options: Options) -> ModelFiles:
    return ModelFiles(options.model, options.revision, options.hf_token, options.download_dir)


def plan_for(options: Options, files: ModelFiles, device: Device) -> Plan:
    """What `brim plan` prints and `brim serve` runs. It fetches config.json and nothing else."""
    if options.unused:
        log.info("Accepted, with no effect in brim: %s", ", ".join(options.unused))
    config = files.json("config.json")
    if config is None:
        raise SetupError(f"{options.model} has no config.json, so it is not a model brim can read.")
    plan = make_plan(options, config, device)
    for note in plan.notes:
        log.info("%s", note)
    return plan


def launch(options: Options, engine: EngineProcess | None = None) -> Launch:
    """`engine` is one that the caller spawned early, so that it has been importing meanwhile."""
    engine = engine or EngineProcess()
    with ExitStack() as on_failure:
        on_failure.callback(engine.close)
        device, files = find_device(options, serving=True), model_files(options)
        plan = plan_for(options, files, device)
        if device.free_bytes is not None and device.free_bytes < plan.budget_bytes:
            raise SetupError(
                f"The budget is {show_bytes(plan.budget_bytes)}, but other programs have left "
                f"{show_bytes(device.free_bytes)} of the card free. Stop one, or pass "
                f"--memory-budget {device.free_bytes // MIB}MiB."
            )
        log.info("%s", plan.table())
        engine.start(
            Start(
                plan.blueprint,
                plan.blocks,
                folder=None if options.load_format == "dummy" else str(files.weights()),
                seed=options.seed,
                prefix_caching=options.enable_prefix_caching,
                enforce_eager=options.enforce_eager,
            )
        )
        tokenizer_files = files
        if options.tokenizer or options.tokenizer_revision:
            name = options.tokenizer or options.model
            tokenizer_files = ModelFiles(
                name, options.tokenizer_revision, options.hf_token, options.download_dir
            )
        on_failure.pop_all()
    return Launch(options, plan, files, tokenizer_files, engine)
