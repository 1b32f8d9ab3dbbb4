"""`brim plan`."""

import gc
import json
import logging
from collections.abc import Sequence

from brim.cli.main import COMMANDS
from brim.config.flags import options_from_flags, options_parser
from brim.config.paths import absent_paths
from brim.startup import model_files, plan_for


def run(words: Sequence[str]) -> int:
    gc.disable()  # a large model is many objects and no garbage
    parser = options_parser("plan", COMMANDS["plan"])
    parser.add_argument("--json", action="store_true", help="Print the plan as JSON.")
    options, own = options_from_flags(parser, words)
    logging.getLogger("brim").setLevel(options.logging_level.upper())
    plan = plan_for(options, model_files(options))
    if absent := absent_paths(options):  # they may be where it will serve
        logging.getLogger("brim").warning("%s", absent)
    print(json.dumps(plan.as_json(), indent=2) if own.get("json") else plan.table())
    return 0
