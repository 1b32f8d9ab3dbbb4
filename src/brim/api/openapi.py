"""The OpenAPI description, made from the routes themselves."""

from collections.abc import Sequence

import msgspec

from brim import __version__
from brim.api.routes import Json, Route

_ANSWERS = {
    "200": {"description": "The answer: JSON, or server-sent events if `stream` is true."},
    "4XX": {"description": "`{error: {message, type, param, code}}`"},
}
_REFUSED = {"default": None}  # a field of any type is there only to be refused
_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}


def describe_routes(routes: Sequence[Route], root_path: str | None, keyed: bool) -> Json:
    types = [route.body for route in routes if route.body]
    bodies, schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    for schema in schemas.values():
        fields = schema.get("properties", {})
        for refused in [name for name in fields if fields[name] == _REFUSED]:
            del fields[refused]
    paths: Json = {}
    for route in routes:
        operation: Json = {"summary": route.summary, "responses": _ANSWERS}
        if "{id}" in route.path:
            operation["parameters"] = [_ID]
        if route.body:
            kind = "multipart/form-data" if route.form else "application/json"
            content = {kind: {"schema": bodies[types.index(route.body)]}}
            operation["requestBody"] = {"required": True, "content": content}
        if keyed and not route.open:
            operation["security"] = [{"key": []}]
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "brim", "version": __version__},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
