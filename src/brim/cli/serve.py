"""`brim serve`."""

import gc
import logging
import signal
import sys
from collections.abc import Sequence
from contextlib import closing

from brim.cli.main import COMMANDS
from brim.engine.process import EngineProcess


def run(words: Sequence[str]) -> int:
    # Until the server takes over. A container's first process ignores a signal with no handler.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    gc.disable()  # also until then: starting makes many objects and little garbage
    # The engine's imports take longest, so they start before even ours are done.
    with closing(EngineProcess()) as engine:
        from brim.cli.sockets import bound
        from brim.config.flags import options_from_flags, options_parser
        from brim.config.split import http_host
        from brim.startup import launch

        options, _ = options_from_flags(options_parser("serve", COMMANDS["serve"]), words)
        logging.getLogger("brim").setLevel(options.logging_level.upper())
        if options.data_parallel_mode == "multi_port":
            from brim.cli.supervisor import supervise

            engine.close()
            return supervise(options)
        with bound(http_host(options), options.port, options.uds) as sockets:
            launched = launch(options, engine)
            from brim.api.server import serve

            return serve(launched, sockets)
