"""Command lines, read as `brim serve` reads them."""

import shlex

import pytest

from brim.config.flags import options_from_flags, options_parser
from brim.errors import UsageError

PARSER = options_parser("serve", "")


def parse(line):
    return options_from_flags(PARSER, shlex.split(line))[0]


def refusal(line):
    with pytest.raises(UsageError) as caught:
        parse(line)
    return str(caught.value)
