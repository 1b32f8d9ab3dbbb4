import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

from brim.errors import RequestError, SetupError
from brim.inputs.tokenizer import PieceCache, Tokenizer
from brim.weights.files import ModelFiles

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()
SCRAPS = [
    "<|im_start|>",
    "</s>",
    "猫が好き。",
    "😊",
    "1234567",
    "it's",
    "e\u0301",
    "\r\n",
    " " * 70,
]


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.floats(0, 1), st.booleans())
def test_a_long_text_in_pieces_gives_the_ids_of_the_whole(tokenizer, seed, odd, special):
    chance, words = random.Random(seed), PROSE.split(" ")
    text = "".join(
        chance.choice(SCRAPS) if chance.random() < odd else " " + chance.choice(words)
        for _ in range(3000)
    )

    runs = list(tokenizer.encode(text, special))

    assert len(runs) > 2
    whole = tokenizer.backend.encode(text, add_special_tokens=special).ids
    assert [token for run in runs for token in run] == whole


@pytest.fixture
def recalling(tokenizer, monkeypatch):
    """Encodes with room for a few pieces. It gives the ids, and how much text the library read."""
    read, ids_of = [], tokenizer._ids
    monkeypatch.setattr(tokenizer, "cache", PieceCache(32_000))
    monkeypatch.setattr(tokenizer, "_ids", lambda text: read.append(len(text)) or ids_of(text))

    def encode(text, salt=""):
        read.clear()
        return [token for run in tokenizer.encode(text, False, salt) for token in run], sum(read)

    return encode


def test_texts_that_part_anywhere_get_their_own_ids(tokenizer, recalling):
    chance = random.Random(0)
    for shared in [*range(1990, 2260, 9), *range(4050, 4400, 13)]:
        text = PROSE[:shared] + chance.choice(SCRAPS) + PROSE[chance.randrange(99) :][:300]
        assert recalling(text)[0] == tokenizer.backend.encode(text, add_special_tokens=False).ids


def test_a_history_is_read_once_for_each_salt_while_there_is_room(recalling):
    history = (PROSE * 9)[:9000]
    recalling(history)

    assert recalling(history + " And then?")[1] < 2048
    assert recalling(history, salt="another")[1] > 9000
    for salt in "abcdefgh":
        recalling(history, salt)
    assert recalling(history)[1] > 9000


@pytest.mark.parametrize("unit", ["a", " ", "7", "😊", "ACGT"])
def test_a_run_with_nowhere_to_cut_is_cut_anyway_and_loses_no_text(tokenizer, unit):
    text = "x" + unit * (40_000 // len(unit.encode()))

    runs = list(tokenizer.encode(text, False))

    assert max(map(len, runs)) <= 16_400
    assert tokenizer.decode([token for run in runs for token in run]) == text


def test_a_vowel_sign_is_not_taken_for_the_end_of_a_word():
    backend = Backend(models.WordPiece({"[UNK]": 0, "a": 1, "क": 2, "##क": 3, "##ि": 4}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    text = "a " * 1020 + "कि" * 100 + " a" * 99  # WordPiece gives up on so long a word

    assert Tokenizer(backend, {}).encode_all(text).tolist() == backend.encode(text).ids


def test_the_bytes_of_tokens_join_to_the_text(tokenizer):
    text = " green 猫😊𓀀 é\n"
    ids = tokenizer.encode_all("red" + text)[len(tokenizer.encode_all("red")) :]

    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()


def test_a_lone_surrogate_is_refused(tokenizer):
    with pytest.raises(RequestError, match="surrogate"):
        tokenizer.encode_all("a\ud800")


def test_saved_truncation_is_ignored_and_tokens_listed_only_in_the_config_are_added(
    tokenizer, tmp_path
):
    saved = json.loads(tokenizer.backend.to_str())
    saved["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved), "utf-8-sig")
    new = tokenizer.backend.get_vocab_size()
    config = {"added_tokens_decoder": {str(new): {"content": "<|new|>", "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    loaded = Tokenizer.load(ModelFiles(str(tmp_path), None, None, None))

    assert loaded.encode_all(PROSE) == tokenizer.encode_all(PROSE)
    assert list(loaded.encode_all("<|new|>")) == [new]


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    files = ModelFiles(str(tmp_path), None, None, None)
    with pytest.raises(SetupError, match="--tokenizer"):
        Tokenizer.load(files)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(SetupError, match=r"tokenizer\.json is not a tokenizer"):
        Tokenizer.load(files)
