"""Seeded damage to messages. BRIM_FUZZ_SCALE multiplies the number of rounds."""

import os
import random

import msgspec

from brim.engine.framing import HEADER_BYTES

ODD = None, True, -1, 0, 1, 7, 2**31 - 1, 2**31, 2**60 - 1, 2**64 - 1, 1e300, "", "\0\n", "é" * 300
ODD += [], {}, [[]], [2**31 - 1] * 3, {"type": "Grant"}


def rounds(count):
    return map(random.Random, range(count * int(os.environ.get("BRIM_FUZZ_SCALE", 1))))


def altered(noise, value):
    """With one value in it replaced, dropped or added."""
    if not (isinstance(value, dict | list) and value) or noise.random() < 0.1:
        return noise.choice(ODD)
    value = value.copy()
    key = noise.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if noise.random() < 0.1:
        del value[key]
    else:
        value[key] = altered(noise, value[key])
    return value


def garbled(noise, data, deep=b"[" * 2000):
    """`deep` opens more containers than a parser can recurse into."""
    at = noise.randrange(len(data) + 1)
    put = noise.choice([b"", noise.randbytes(1), noise.randbytes(9), b"\xff\xfe", b"\r\n", deep])
    return data[:at] + put + data[at + noise.choice([0, 1, 1, 4, len(data)]) :]


def framed(body):
    return len(body).to_bytes(HEADER_BYTES, "little") + body


def damaged(noise, message):
    """A frame with a wrong size, wrong bytes, an unknown field too deep, or a wrong value."""
    body = msgspec.msgpack.encode(message)
    match noise.randrange(8):
        case 0:
            return garbled(noise, framed(body))
        case 1 | 2:
            return framed(garbled(noise, body, b"\x91" * 900))
        case 3:
            return framed(b"\x81\xa1?" + b"\x91" * noise.choice([1015, 50_000]) + b"\xc0")
    return framed(msgspec.msgpack.encode(altered(noise, msgspec.msgpack.decode(body))))
