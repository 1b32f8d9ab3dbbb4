"""Reads a multipart/form-data body that is already in memory, copying its file only once."""

import email

from brim.api.bodies import HttpError
from brim.api.routes import Json

_MOST_FIELDS, _FIELD_BYTES = 64, 16384


def form_fields(body: bytearray, content_type: str) -> Json:
    """`file` is bytes, and the other fields are short texts. Names that end in [] gather lists."""
    boundary = email.message_from_string(f"Content-Type: {content_type}").get_boundary() or ""
    mark, fields = b"\r\n--" + boundary.encode(errors="replace"), Json()
    at = body.find(mark[2:]) + len(mark) - 2
    for _ in range(_MOST_FIELDS):
        if body.startswith(b"--", at):
            return fields
        start = body.find(b"\r\n\r\n", at, at + _FIELD_BYTES) + 4
        if not boundary or start < 4 or (end := body.find(mark, start)) < 0:
            break
        head = email.message_from_bytes(body[at:start].lstrip())
        name = str(head.get_param("name", "", "Content-Disposition"))
        if name == "file":
            fields[name] = bytes(memoryview(body)[start:end])
        elif end - start > _FIELD_BYTES:
            raise HttpError(f"The field `{name}` is over {_FIELD_BYTES:,} bytes.", name)
        elif name.endswith("[]"):
            earlier = given if isinstance(given := fields.get(name[:-2]), list) else []
            fields[name[:-2]] = [*earlier, body[start:end].decode()]
        elif end > start:
            fields[name] = body[start:end].decode()
        at = end + len(mark)
    raise HttpError(f"The body is not a multipart form of under {_MOST_FIELDS} fields.")
