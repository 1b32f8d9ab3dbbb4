"""From options to a plan, and from a plan to an engine that is loading."""

import logging
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace

from brim.cluster.fleet import Fleet
from brim.config.options import Options
from brim.config.paths import absent_paths
from brim.engine.process import EngineProcess
from brim.errors import SetupError
from brim.memory.device import find_device
from brim.memory.plan import Plan
from brim.memory.planner import make_plan
from brim.memory.process import release_freed
from brim.placement import Placement
from brim.weights.files import ModelFiles
from brim.weights.ties import has_own_head

log = logging.getLogger("brim")
_TIED = "tie_word_embeddings"


class Launch:
    """Starts the replicas that one front end serves."""

    def __init__(
        self, placement: Placement, replicas: range, spare: EngineProcess | None = None
    ) -> None:
        self._placement = placement
        self.options = options = placement.options
        self.files = self.tokenizer_files = model_files(options)
        if options.tokenizer or options.tokenizer_revision:
            name = options.tokenizer or options.model
            self.tokenizer_files = ModelFiles(
                name, options.tokenizer_revision, options.hf_token, options.download_dir
            )
        lends = options.ranks.pools and len(replicas) < options.data_parallel_size
        self.engine = Fleet(placement.start(replicas, spare), options.shutdown_timeout * lends)

    @property
    def plan(self) -> Plan:
        return self._placement.plan

    def replan(self, replicas: int) -> Placement:
        """For another number of replicas. What the front end has promised stays as it is."""
        limits = self.plan.blueprint.limits
        options = replace(
            self.options,
            data_parallel_size=replicas,
            data_parallel_size_local=None,
            max_model_len=limits.max_model_len,
            unused=(),
        )
        plan = _plan(options, self.files, serving=True)
        return Placement(options, plan, self._placement.folder)

    async def restart(self, placement: Placement) -> None:
        """If the new ranks cannot start, the old ones are brought back before that is raised."""
        log.info("%s", placement.plan.table())
        try:
            await self._restart(placement)
        except Exception:
            try:
                await self._restart(self._placement)
            except Exception as error:
                self.engine.fail(f"The ranks did not start again. {error}")
            raise

    async def _restart(self, placement: Placement) -> None:
        await self.engine.restart(lambda: placement.start(placement.options.local_replicas))
        self._placement = placement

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


def _plan(options: Options, files: ModelFiles, serving: bool) -> Plan:
    if options.unused:
        log.info("Accepted, with no effect in brim: %s", ", ".join(options.unused))
    plan = make_plan(options, files.config(), find_device(options, serving), files.json)
    for note in plan.notes:
        log.info("%s", note)
    return plan


def _untied(options: Options, files: ModelFiles, plan: Plan) -> Options | None:
    """As in transformers, a saved head that differs is used, though config.json ties it."""
    if not plan.tied or options.load_format == "dummy" or _TIED in options.hf_overrides:
        return None
    config_path = files.find("config.json")
    if not config_path or not has_own_head(config_path.parent):
        return None
    log.warning(
        "config.json ties the output head to the embeddings, but the checkpoint has a head of its "
        "own, so that is planned for and used. Set its %s to false.",
        _TIED,
    )
    return replace(options, hf_overrides=options.hf_overrides | {_TIED: False}, unused=())


def plan_for(options: Options, files: ModelFiles) -> Plan:
    """What `brim plan` prints. It fetches only small JSON files."""
    plan, untied = _plan(options, files, serving=False), None
    with suppress(SetupError):  # the weights need not be here
        untied = _untied(options, files, plan)
    return _plan(untied, files, serving=False) if untied else plan


def prepare(options: Options) -> Placement:
    """Plan, then fetch the weights."""
    if absent := absent_paths(options):
        raise SetupError(absent)
    files = model_files(options)
    plan = _plan(options, files, serving=True)
    log.info("%s", plan.table())
    folder = None if options.load_format == "dummy" else str(files.weights().absolute())
    if untied := _untied(options, files, plan):
        return prepare(untied)
    return Placement(options, plan, folder)


def launch(options: Options, spare: EngineProcess | None = None) -> Launch:
    """`spare` is a process that the caller spawned early, so that it is importing meanwhile."""
    spare = spare or EngineProcess()
    with ExitStack() as on_failure:
        on_failure.callback(spare.close)
        if options.data_parallel_mode == "multi_port":
            raise SetupError("--data-parallel-multi-port-external-lb is only for `brim serve`.")
        launched = Launch(prepare(options), options.local_replicas, spare)
        on_failure.pop_all()
    return launched
