"""Incremental text and stop strings, with the engine's outputs written by hand."""

from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from brim.engine.messages import Output, Sampling
from brim.frontend.generation import Generation, Reader
from brim.frontend.params import Prompt, Request
from brim.outputs.text import pieces

quick = settings(max_examples=150)


def continuation(tokenizer, text, prompt="Say:"):
    """The prompt's ids, and the ids that add exactly `text` to them."""
    before, whole = tokenizer.encode_all(prompt + "\n"), tokenizer.encode_all(f"{prompt}\n{text}")
    if whole[: len(before)] != before:  # the line break merged with the text
        spelled = tokenizer.backend.encode(text, add_special_tokens=False).ids
        return before, spelled
    return before, list(whole[len(before) :])


def play(tokenizer, prompt, steps, stop=(), finish="length", include=False, least=0, lag=0):
    """Feed each of `steps` as one output. A reader looks after every `lag + 1` of them."""
    sampling = Sampling(max_tokens=10_000, min_tokens=least)
    request = Request(
        [Prompt(array("i", prompt), None, sampling)],
        n=1,
        stop=list(stop),
        include_stop=include,
        skip_special_tokens=True,
        silent_stop_id=tokenizer.eos_id,
        priority=0,
        salt=b"",
        cost_bytes=0,
    )
    [choice] = Generation(request, tokenizer, 0.0).add(request.prompts[0])
    reader, deltas = Reader(choice), []
    for at, tokens in enumerate(steps):
        choice.add(Output(0, 0, list(tokens), finish if at == len(steps) - 1 else None))
        while reader.behind and (at % (lag + 1) == 0 or choice.finish_reason):
            deltas.append(reader.read(3))
        if choice.finish_reason:
            break
    assert "".join(Reader(choice).rest()) == "".join(deltas)
    return deltas, choice


def singly(ids):
    return [[token] for token in ids]


def test_characters_that_span_tokens_come_out_whole_however_the_tokens_arrive(tokenizer):
    prompt, ids = continuation(tokenizer, "x 猫y😊z")
    splits = [[ids[:at], ids[at:]] for at in range(1, len(ids))]

    for steps in [singly(ids), *splits]:
        assert "".join(play(tokenizer, prompt, steps)[0]) == "x 猫y😊z"


def test_a_stream_never_shows_the_start_of_a_stop_string(tokenizer):
    prompt, ids = continuation(tokenizer, "5, 6, 7, 8")

    deltas, choice = play(tokenizer, prompt, singly(ids), stop=["6, 7"])

    assert "".join(deltas) == "5, "
    assert (choice.finish_reason, choice.stop_reason) == ("stop", "6, 7")


def test_text_held_for_a_stop_string_that_never_comes_is_sent_at_the_end(tokenizer):
    prompt, ids = continuation(tokenizer, "5, 6, 7, 8")

    deltas, choice = play(tokenizer, prompt, singly(ids), stop=["8, 9"])

    assert "".join(deltas) == "5, 6, 7, 8"
    assert deltas[-1].endswith("8")
    assert choice.finish_reason == "length"


def test_a_stop_string_may_begin_inside_a_token(tokenizer):
    prompt, ids = continuation(tokenizer, "red green blue")

    deltas, choice = play(tokenizer, prompt, [ids], stop=["een"])

    assert ("".join(deltas), choice.finish_reason) == ("red gr", "stop")
    assert tokenizer.decode([*prompt, *choice.tokens]).endswith("red green")


def test_stop_strings_wait_for_min_tokens(tokenizer):
    prompt, ids = continuation(tokenizer, "red green blue green red")
    _, first = continuation(tokenizer, "red green")

    deltas, _ = play(tokenizer, prompt, singly(ids), stop=["green"], least=len(first))

    assert "".join(deltas) == "red green blue "


def test_a_stop_token_is_counted_but_adds_no_text_and_only_eos_goes_unnamed(tokenizer):
    prompt, ids = continuation(tokenizer, "red green")
    word = continuation(tokenizer, "a")[1][0]

    for last, reason in ((tokenizer.eos_id, None), (word, word)):
        deltas, choice = play(tokenizer, prompt, singly([*ids, last]), finish="stop")
        assert "".join(deltas) == "red green"
        assert (len(choice.tokens), choice.stop_reason) == (len(ids) + 1, reason)


def test_the_first_token_keeps_its_space_after_any_prompt(tokenizer):
    for start in ("red", "red 😊", "猫猫猫猫猫"):
        prompt, whole = tokenizer.encode_all(start), tokenizer.encode_all(f"{start} green")
        assert "".join(play(tokenizer, prompt, singly(whole[len(prompt) :]))[0]) == " green"


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(tokenizer):
    prompt = tokenizer.encode_all("red blue 𓀀")[:-1]

    deltas, _ = play(tokenizer, prompt, singly(continuation(tokenizer, "green")[1]))

    assert "".join(deltas) == "green"


alphabet = st.sampled_from([*"ab ,\n猫😊é", "red", " green"])
texts = st.lists(alphabet, min_size=1, max_size=40).map("".join)
stops = st.lists(st.lists(alphabet, min_size=1, max_size=3).map("".join), max_size=3)


@quick
@given(texts, stops, st.booleans(), st.integers(1, 4), st.integers(0, 3))
def test_a_stream_is_the_text_up_to_the_stop_that_ends_first(
    tokenizer, text, stop, include, size, lag
):
    text = "x" + text
    prompt, ids = continuation(tokenizer, text)
    steps = [ids[at : at + size] for at in range(0, len(ids), size)]

    deltas, choice = play(tokenizer, prompt, steps, stop, include=include, lag=lag)

    found = [(text.find(s) + len(s), text.find(s)) for s in stop if s in text]
    end, start = min(found, default=(len(text), len(text)))
    assert "".join(deltas) == text[: end if include else start]
    assert choice.finish_reason == ("stop" if found else "length")


@quick
@given(st.data())
def test_any_ids_give_text_and_byte_level_ones_give_what_decoding_at_once_does(tokenizer, data):
    size = tokenizer.backend.get_vocab_size()
    ids = data.draw(st.lists(st.integers(0, min(size, 900) + 2), max_size=60))

    text = "".join(pieces(tokenizer, ids))

    if tokenizer.backend.token_to_id("<0x80>") is None:
        assert text == tokenizer.decode(ids)
    else:  # One bad byte spoils its whole run for this decoder, which a stream cannot take back.
        letters = [c for c in tokenizer.decode(ids) if c.isalpha()]
        rest = iter(text)
        assert all(letter in rest for letter in letters)


def test_a_long_run_of_stray_bytes_is_not_held_back(tokenizer):
    prompt, ids = continuation(tokenizer, "𓀀")

    deltas, _ = play(tokenizer, prompt, singly([ids[-1]] * 1000))

    assert "".join(deltas) == "\ufffd" * 1000
    assert max(map(len, deltas)) <= 64
