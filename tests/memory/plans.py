"""Plans from command lines, for real models' configurations."""

from pathlib import Path

import pytest

from brim.errors import SetupError
from brim.memory.device import find_device
from brim.memory.planner import make_plan
from brim.weights.files import ModelFiles
from tests.config.lines import parse

CONFIGS = Path(__file__).parent / "configs"
PUBLISHED = CONFIGS.parents[1] / "models/configs"
SMALL, LARGE, AWQ = "smollm2-135m", "smollm2-1.7b", "qwen2.5-0.5b-awq"


def plan(model, line="", serving=False):
    options, read = parse(line), ModelFiles(CONFIGS / model).json
    return make_plan(options, read("config.json"), find_device(options, serving), read)


def refusal(model, line, serving=False):
    with pytest.raises(SetupError) as caught:
        plan(model, line, serving)
    return str(caught.value)


def remedies(message):
    _, _, listed = message.partition("Any one of these fits:\n")
    return [line.partition("(")[0].strip() for line in listed.splitlines()]
