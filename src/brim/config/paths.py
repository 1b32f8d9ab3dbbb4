"""Finds the options that name something absent, so that a server stops before it downloads."""

import os

from brim.config.declare import flag
from brim.config.options import Options


def absent_paths(options: Options) -> str:
    """A line for each, or nothing. Whoever reads a path still reports what is wrong inside it."""
    template, defaults = options.chat_template or "", options.generation_config
    names = ["allowed_local_media_path", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs"]
    names += ["chat_template"] * ("{{" not in template and "{%" not in template)
    names += ["generation_config"] * (defaults not in ("auto", "vllm"))
    return "\n".join(
        f"{flag(name)}: there is no {path!r} on this machine."
        for name in names
        # pathlib would raise for an unknown user, or for a name that is too long.
        if (path := getattr(options, name)) and not os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
    )
