"""Digests of what decides a cache's contents. Both sides of a pull must have the same ones."""

import hashlib
from pathlib import Path

import msgspec

from brim.engine.messages import Start, Submit
from brim.weights.safetensors import read_header, weight_files

_SAMPLE_BYTES = 1024
_INCIDENTAL = "_name_or_path", "transformers_version"


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(msgspec.msgpack.encode(parts, order="sorted"), digest_size=16).digest()


def model_digest(start: Start) -> bytes:
    """Takes a sample of every tensor, which tells fine-tunes apart without reading them whole."""
    samples: dict[str, bytes] = {}
    for path in weight_files(Path(start.folder)) if start.folder else ():
        with path.open("rb", buffering=0) as file:
            for name, stored in read_header(path).items():
                size = min(stored.size_bytes, _SAMPLE_BYTES)
                file.seek(stored.offset_bytes + (stored.size_bytes - size) // 2)
                samples[name] = _digest(file.read(size))
    config = {k: v for k, v in start.blueprint.config.items() if k not in _INCIDENTAL}
    return _digest(config, start.blueprint.quantization, samples or start.seed)


def prompt_digest(submit: Submit) -> bytes:
    pictures = [(media.start, media.key) for media in submit.media]
    return _digest(submit.prompt, submit.salt, submit.positions, pictures)
