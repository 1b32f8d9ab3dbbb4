"""Feeds a parser a reply in pieces."""

import json


def read(syntax, *deltas):
    """The reasoning, the text, and each call's name and arguments."""
    parser, prose, calls = syntax.parser(), {"reasoning": "", "text": ""}, []
    for at, delta in enumerate(deltas):
        for kind, text in parser.feed(delta, last=at == len(deltas) - 1):
            if kind == "call":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
            else:
                prose[kind] += text
    return prose["reasoning"], prose["text"], calls


def read_every_way(syntax, reply):
    whole = read(syntax, reply)
    assert read(syntax, *reply, "") == whole
    for cut in range(len(reply)):
        assert read(syntax, reply[:cut], reply[cut:]) == whole
    return whole[0], whole[1], [(name, json.loads(arguments)) for name, arguments in whole[2]]
