"""`brim chat`, given streams that brim's own server would not send, or only with a large model."""

import pytest

from brim.cli.main import main
from tests.bench.test_bench import answering


def chat(*events):
    with answering(200, "".join(f"data: {event}\n\n" for event in events)) as port:
        return main(["chat", "--url", f"http://127.0.0.1:{port}", "--model-name", "m", "-q", "Hi"])


def test_reasoning_is_shown_apart_from_the_answer(capsys):
    deltas = '{"reasoning": "Hm."}', '{"content": "Yes."}'
    assert chat(*(f'{{"choices": [{{"delta": {delta}}}]}}' for delta in deltas), "[DONE]") == 0
    assert capsys.readouterr() == ("Yes.\n", "Hm.")


@pytest.mark.parametrize(
    ("event", "words"),
    [
        ("<html>", "other than a chat"),
        ('{"choices": [{"text": "a"}]}', "other than a chat"),
        ('{"error": "it died"}', "it died"),
        ('{"error": {"message": "it died"}}', "it died"),
        ("{}", "in the middle"),
    ],
)
def test_a_broken_stream_gets_one_line(capsys, event, words):
    assert chat(event) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_url_that_is_no_address_is_refused(capsys):
    assert main(["chat", "--url", "http://[::1"]) == 2
    assert "--url" in capsys.readouterr().err
