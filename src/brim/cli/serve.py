"""`brim serve`."""

import logging
from collections.abc import Sequence
from contextlib import closing

from brim.cli.main import COMMANDS
from brim.engine.process import EngineProcess


def run(words: Sequence[str]) -> int:
    # The engine's imports take longest, so they start before even ours are done.
    with closing(EngineProcess()) as engine:
        from brim.cli.sockets import bound
        from brim.config.flags import options_from_flags, options_parser
        from brim.startup import launch

        options, _ = options_from_flags(options_parser("serve", COMMANDS["serve"]), words)
        logging.getLogger("brim").setLevel(options.logging_level.upper())
        with bound(options.host, options.port, options.uds) as sockets:
            launched = launch(options, engine)
            from brim.api.server import serve

            return serve(launched, sockets)
