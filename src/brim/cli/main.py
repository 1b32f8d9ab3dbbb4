"""Picks the command, and turns the errors that brim expects into a message and a status."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from brim import __version__
from brim.errors import EngineError, SetupError, UsageError

COMMANDS = {
    "serve": "Serve a model over OpenAI's API, with `vllm serve`'s flags.",
    "plan": "Say whether a model fits and how much it can serve, from its config.json alone.",
    "chat": "Talk to a running server.",
    "router": "Send each request through a prefill server and then a decode server.",
    "bench": "Time a running server under load, with `vllm bench serve`'s flags.",
}
USAGE = "\n".join(
    [
        "usage: brim COMMAND [options]\n",
        *(f"  {name:<8}{summary}" for name, summary in COMMANDS.items()),
        "\n`brim COMMAND --help` lists the options.",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    command, *words = (sys.argv[1:] if arguments is None else arguments) or [""]
    if command in ("-v", "--version", "-h", "--help"):
        print(USAGE if command in ("-h", "--help") else __version__)
        return 0
    if command not in COMMANDS:
        print(f"brim: there is no command {command!r}.\n" * bool(command) + USAGE, file=sys.stderr)
        return 2
    logging.basicConfig(format="%(message)s")
    logging.getLogger("brim").setLevel(logging.INFO)
    try:
        status: int = import_module(f"brim.cli.{command}").run(words)
        sys.stdout.flush()
    except (SetupError, EngineError) as error:
        print(f"brim: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `brim plan | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
