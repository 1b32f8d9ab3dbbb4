"""Whether a checkpoint bears out a tie. The front end asks, so this does without NumPy."""

from collections.abc import Iterator
from operator import ne
from pathlib import Path

from brim.weights.names import EMBEDDINGS, HEAD, our_name
from brim.weights.safetensors import Stored, read_header, weight_files

_PIECE_BYTES = 1 << 18


def _pieces(stored: Stored) -> Iterator[bytes]:
    with stored.path.open("rb") as file:
        file.seek(stored.offset_bytes)
        for done in range(0, stored.size_bytes, _PIECE_BYTES):
            yield file.read(min(stored.size_bytes - done, _PIECE_BYTES))


def has_own_head(folder: Path) -> bool:
    """Whether an output head is saved beside the embeddings, and is no exact copy of them."""
    headers = map(read_header, weight_files(folder))
    saved = {our_name(name): stored for header in headers for name, stored in header.items()}
    table = saved.get(f"{EMBEDDINGS}.weight") or saved.get("model.decoder.embed_tokens.weight")
    head = saved.get(f"{HEAD}.weight") or saved.get("proj_out.weight")  # the second is Whisper's
    if not table or not head:
        return f"{HEAD}.qweight" in saved or f"{HEAD}.weight_packed" in saved
    alike = (table.dtype, table.shape) == (head.dtype, head.shape)
    return not alike or any(map(ne, _pieces(table), _pieces(head)))
