"""The front end's line in the plan: its size, how it is divided, and what each thing costs."""

import re
from dataclasses import dataclass

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

CONNECTION_BYTES = 19 * KIB  # aiohttp's objects for one request, and the first bytes read
TLS_BYTES = 320 * KIB  # uvloop's read buffer and OpenSSL's state
PARKED_BYTES = 384  # an accepted socket that has not been read
TOKENIZER_BYTES = 5 * MIB  # the worst piece of text: 128 for each byte and 192 for each token
FILE_BYTES = 26 * MIB  # the least limit on one request's files: OpenAI's 25 MiB, and a form
FETCH_BYTES = 1 * MIB  # one fetch's connection, its TLS state and its buffers
HEADER_BYTES = 64 * MIB  # what Pillow lets a file's metadata inflate to
POSITION_BYTES = 128  # a picture's token: its three positions, and the arrays that make them
LISTENER_BYTES = 6 * MIB  # one recording's decoder, a window of its samples, and its transcript
WINDOW_BYTES = 8 * KIB  # the tokens and scores of 30 s of speech
SPECTRUM_BYTES = 24 * MIB  # the arrays that turn one window into a spectrum

_REQUEST_BYTES = 4 * KIB
_CHOICE_BYTES = 2560  # 1 KiB here and the rest in the engine
_TOKEN_BYTES = 5  # an int32 in an array with room to grow
_ENTRY_BYTES = 256  # one id or stop string in the sampling parameters, in both processes
_WRITER_BYTES = 32 * KIB  # the most JSON that waits for one slow reader
# A whole JSON string of base64 or a data URL. No character in it can make Python widen it.
_FILE_STRING = re.compile(
    rb'"(?<!\\")(?=[\w/\\][^"]{1024})(?:[\w+/=,:;.-]++|\\[/nr]|\\u00[2-7][0-9a-fA-F])++"'
)


def front_end_bytes(
    budget_bytes: int, max_model_len: int, seats: int = 0, pools: bool = False
) -> int:
    """About 5% of the budget, and enough for some 64 requests that may each fill the context.

    It can also fill all the engines' `seats` with ordinary requests. A model that `pools` gets
    enough for a thousand passages in one request, as indexers send them.
    """
    share = min(8 * MIB + budget_bytes * 3 // 64, 1024 * MIB)
    ordinary = request_bytes(work_bytes(min(1024, max_model_len), 1, 256, None, None), 0, 0)
    seated = TOKENIZER_BYTES + seats * ordinary * 8 // 3
    return max(share, seated, (160 if pools else 32) * MIB, 2 * KIB * max_model_len)


def media_bytes(budget_bytes: int, pictures: bool, recording_bytes: int = 0) -> int:
    """What a model that sees or hears adds. The least for pictures takes a 24-megapixel one."""
    if not pictures:
        return 8 * FILE_BYTES if recording_bytes < FILE_BYTES else 16 * (recording_bytes + MIB)
    return min(max(budget_bytes // 8, 16 * FILE_BYTES), 4096 * MIB)


@dataclass(frozen=True)
class Shares:
    """A request draws on these in order and never waits for an earlier one, so none deadlocks."""

    connections: int
    bodies: int  # read, and waiting their turn
    parsing: int  # the one body that is being turned into token ids
    work: int  # requests that the engine has, and their answers until they have been read
    stored: int = 0  # answers that are kept for later
    files: int = 0  # the most that one request may bring, and again that it may have fetched
    uploads: int = 0  # bodies that are large enough to hold files, until those are decoded
    downloads: int = 0  # files that were fetched, until they are decoded
    decoded: int = 0  # decoders' scratch, and pixels or spectra in both processes
    pieces: int = 0  # the token ids of recent prompts' text

    @classmethod
    def of(cls, total_bytes: int, media_bytes: int = 0, store: bool = False) -> "Shares":
        """The media's bytes hold the files of two bodies, one being parsed, and two fetched."""
        eighth = (total_bytes - TOKENIZER_BYTES) // 8
        files = max(media_bytes // 16, FILE_BYTES) if media_bytes else 0
        uploads = 2 * files * 9 // 8
        return cls(
            connections=3 * eighth,
            bodies=eighth - eighth // 4,
            pieces=eighth // 4,
            parsing=eighth,
            work=(3 - store) * eighth,
            stored=store * eighth,
            files=files,
            uploads=uploads,
            downloads=2 * files,
            decoded=media_bytes - uploads - 4 * files,
        )

    @property
    def max_text_bytes(self) -> int:
        return self.parsing // 5

    @property
    def max_body_bytes(self) -> int:
        return max(self.max_text_bytes, self.files)


def without_files(body: bytes | bytearray) -> bytes:
    """What is left of a JSON body for `parsing_bytes`, where files have a share of their own."""
    return _FILE_STRING.sub(b'""', body)


def parsing_bytes(body: bytes | bytearray) -> int:
    """An upper bound on a JSON body as Python objects, with a template's copies of its text."""
    width = 1 if body.isascii() and b"\\u" not in body else 4  # one emoji widens a whole string
    count = body.count
    containers = 256 * count(b"{") + 96 * count(b"[")
    return 3 * width * len(body) + containers + 64 * (count(b",") + count(b'":'))


def work_bytes(
    prompt_tokens: int, n: int, max_tokens: int, logprobs: int | None, prompt_logprobs: int | None
) -> int:
    """An upper bound on what one prompt and its choices hold, here and in the engine.

    Only ids and packed scores are kept. Text and JSON are made as the client reads them.
    """
    output = max_tokens * (2 * _TOKEN_BYTES + _row_bytes(logprobs))
    return prompt_tokens * prompt_token_bytes(n, prompt_logprobs) + n * (_CHOICE_BYTES + output)


def prompt_token_bytes(n: int, prompt_logprobs: int | None) -> int:
    return (3 + n) * _TOKEN_BYTES + _row_bytes(prompt_logprobs)


def pooling_bytes(prompt_tokens: int, values: int) -> int:
    """Its floats may be here as they grow, on their way, and being written."""
    return work_bytes(prompt_tokens, 1, 0, None, None) + 3 * 4 * values


def request_bytes(work: int, entries: int, characters: int) -> int:
    """The whole charge: `work`, the parameters' entries, any text kept, and unsent JSON."""
    kept = entries * _ENTRY_BYTES + 4 * characters
    return _REQUEST_BYTES + work + kept + min(work, _WRITER_BYTES)


def _row_bytes(logprobs: int | None) -> int:
    return 0 if logprobs is None else _TOKEN_BYTES * (2 * (1 + logprobs) + 1)
