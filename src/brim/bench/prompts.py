"""The data sets. Each takes the command's flags and yields prompts."""

import base64
import io
import json
import math
import os
import random
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from PIL import Image

from brim.config.declare import Json
from brim.errors import SetupError
from brim.inputs.chat import ChatTemplate, Conversation, template_sources
from brim.inputs.tokenizer import Tokenizer
from brim.weights.files import ModelFiles

_TEXT_COLUMNS = "conversations conversation turns messages prompt question problem instruction"


@dataclass(frozen=True)
class Prompt:
    text: str
    max_tokens: int
    pictures: tuple[str, ...] = ()  # data URLs


class Writer:
    """Counts tokens, and makes up text with a given number of them."""

    def __init__(self, files: ModelFiles, seed: int) -> None:
        self.files, self.tokenizer, self.rng = files, Tokenizer.load(files), random.Random(seed)
        self.special_tokens = len(self.tokenizer.encode_all("", add_special_tokens=True))

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode_all(text))

    @cached_property
    def _words(self) -> list[str]:
        """Those that are one token after a space. Random ids would merge when read back."""
        backend, before = self.tokenizer.backend, self.count("a")
        ids = range(backend.get_vocab_size())
        texts = {backend.decode([i]).strip() for i in ids[:: len(ids) // 16384 + 1]}
        words = [w for w in sorted(texts) if w.isalpha() and self.count(f"a {w}") == before + 1]
        if len(words) < 2:
            raise SetupError(f"The tokenizer of {self.files.model} has no words to make text from.")
        return words

    def text(self, tokens: int, after: str = "") -> str:
        text = after + "".join(f" {word}" for word in self.rng.choices(self._words, k=tokens))
        adds_space = self.count(f" {self._words[0]}") > 1  # as SentencePiece does by itself
        return text.removeprefix(" ") if adds_space else text

    def around(self, middle: int, ratio: float) -> int:
        return self.rng.randint(math.floor(middle * (1 - ratio)), math.ceil(middle * (1 + ratio)))

    def as_chat(self, prompts: Iterable[Prompt]) -> Iterator[Prompt]:
        source = template_sources(self.files, self.tokenizer.config).get("default")
        if source is None:
            raise SetupError(f"{self.files.model} has no chat template. Pass --skip-chat-template.")
        template = ChatTemplate(source, self.tokenizer.special_tokens)
        for prompt in prompts:
            chat = Conversation([{"role": "user", "content": prompt.text}])
            yield replace(prompt, text=template.render(chat).text)


def _random(given: Namespace, writer: Writer) -> Iterator[Prompt]:
    prefix, ratio = writer.text(given.random_prefix_len), given.random_range_ratio
    length = max(given.random_input_len - writer.special_tokens, 1)
    while True:
        text = writer.text(max(writer.around(length, ratio), 1), after=prefix)
        yield Prompt(text, max(writer.around(given.output_len or 128, ratio), 1))


def _random_mm(given: Namespace, writer: Writer) -> Iterator[Prompt]:
    rng, buckets = writer.rng, given.random_mm_bucket_config
    usual, ratio = given.random_mm_base_items_per_request, given.random_mm_num_mm_items_range_ratio
    for prompt in _random(given, writer):
        count = min(writer.around(usual, ratio), given.random_mm_limit_mm_per_prompt.image)
        pictures = []
        for height, width in rng.choices(list(buckets), list(buckets.values()), k=count):
            # Smoothed noise is as large on the wire as a photograph; plain noise is ten times that.
            across, down = width // 8 + 1, height // 8 + 1
            noise = Image.frombytes("RGB", (across, down), rng.randbytes(3 * across * down))
            pictures.append(_data_url(noise.resize((width, height))))
        yield replace(prompt, pictures=tuple(pictures))


def _prefix_repetition(given: Namespace, writer: Writer) -> Iterator[Prompt]:
    length, count = given.prefix_repetition_prefix_len, given.prefix_repetition_num_prefixes
    prefixes = [writer.text(length) for _ in range(count)]
    while True:
        for prefix in writer.rng.sample(prefixes, count):
            text = writer.text(given.prefix_repetition_suffix_len, after=prefix)
            yield Prompt(text, given.output_len or 128)


def _sharegpt(given: Namespace, writer: Writer) -> Iterator[Prompt]:
    """First questions, each with its answer's length, within the bounds that vLLM's tool has."""
    for row in _rows(given, writer):
        match row:
            case {"conversations": [{"value": str(question)}, {"value": str(answer)}, *_]}:
                asked, answered = writer.count(question), given.output_len or writer.count(answer)
                enough = given.output_len or answered >= 4
                if enough and 4 <= asked <= 1024 and asked + answered <= 2048:
                    yield Prompt(question, answered)


def _custom(given: Namespace, writer: Writer) -> Iterator[Prompt]:
    for row in _rows(given, writer):
        if not isinstance(row, dict) or not isinstance(row.get("prompt"), str):
            raise SetupError(f'Each line of {given.dataset_path} needs a "prompt" that is text.')
        tokens = given.output_len or row.get("output_tokens") or 256
        if type(tokens) is not int or tokens < 1:
            raise SetupError(f'{given.dataset_path}: "output_tokens" is {tokens!r}, not a count.')
        yield Prompt(row["prompt"], tokens)


def _hf(given: Namespace, writer: Writer) -> Iterator[Prompt]:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        import datasets
    except ImportError:
        raise SetupError("--dataset-name hf needs brim's bench extra.") from None
    try:  # rows are streamed, so any of them may be the one that cannot be read
        rows = datasets.load_dataset(
            given.dataset_path, given.hf_subset, split=given.hf_split, streaming=True
        )
        for row in rows if given.disable_shuffle else rows.shuffle(seed=given.seed):
            if text := _text_of(row):
                yield Prompt(text, given.output_len or 128, _pictures_of(row))
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot load {given.dataset_path}: {error}") from None


def _text_of(row: Json) -> str | None:
    column = next((name for name in _TEXT_COLUMNS.split() if name in row), None)
    if column is None:
        raise ValueError(f"it needs one of these columns: {_TEXT_COLUMNS}.")
    text = _first(row[column], "content", "value")
    return text if isinstance(text, str) else None


def _pictures_of(row: Json) -> tuple[str, ...]:
    picture = _first(row.get("images") or row.get("image"), "bytes")
    if isinstance(picture, bytes):
        picture = Image.open(io.BytesIO(picture))
    return (_data_url(picture),) if isinstance(picture, Image.Image) else ()


def _first(value: Any, *keys: str) -> Any:
    """The first thing in nested lists, or its entry under one of `keys` if it is a record."""
    while isinstance(value, list):
        value = value[0] if value else None
    return next(filter(None, map(value.get, keys)), None) if isinstance(value, dict) else value


def _data_url(picture: Image.Image) -> str:
    saved = io.BytesIO()
    picture.convert("RGB").save(saved, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(saved.getvalue()).decode()


def _rows(given: Namespace, writer: Writer) -> list[Any]:
    """Of a JSON array, or of a file with a JSON value on each line."""
    try:
        data = Path(given.dataset_path).read_bytes()
        text = data.decode(json.detect_encoding(data)).strip()
        lines = filter(str.strip, text.split("\n"))
        rows: list[Any] = json.loads(text) if text.startswith("[") else list(map(json.loads, lines))
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {given.dataset_path}: {error}") from None
    if not given.disable_shuffle:
        writer.rng.shuffle(rows)
    return rows


Source = Callable[[Namespace, Writer], Iterator[Prompt]]
MADE_UP: dict[str, Source] = {
    "random": _random,
    "random-mm": _random_mm,
    "prefix_repetition": _prefix_repetition,
}
SAVED: dict[str, Source] = {"sharegpt": _sharegpt, "custom": _custom, "hf": _hf}


def choose(given: Namespace, files: ModelFiles, chat: bool) -> list[Prompt]:
    """The warm-up's prompts, then the run's. A data set with too few is repeated."""
    writer = Writer(files, given.seed)
    prompts = (MADE_UP | SAVED)[given.dataset_name](given, writer)
    if given.dataset_name == "custom" and not chat and not given.skip_chat_template:
        prompts = writer.as_chat(prompts)
    chosen = list(islice(cycle(prompts), given.num_warmups + given.num_prompts))
    if not chosen:
        raise SetupError(f"{given.dataset_path} has no prompt that {given.dataset_name} can use.")
    if not chat and any(prompt.pictures for prompt in chosen):
        raise SetupError("These prompts have pictures, so they need --backend openai-chat.")
    return chosen
